"""Programs that share a network but not their processes, as the containers of a pod do."""

import os
import subprocess
import sys

import pytest

CONTAINER = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
PROGRAM = """
    import sys, gpupool
    print(gpupool.shared(sys.argv[1], devices="cpu").stats().callers, flush=True)
    sys.stdin.read()
    """


def test_a_second_container_that_uses_a_name_is_told_why_it_has_its_own_pool(servers):
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no PID namespace")
    program, env = servers.scripts.write("program.py", PROGRAM), {"TEST_SERVER": str(servers.folder)}
    started = []
    for prefix, name in (([], "pod"), (CONTAINER, "pod"), (CONTAINER, "other")):
        command = [*prefix, sys.executable, program, f"{name}-{os.getpid()}"]
        started.append(servers.scripts.popen(command, env, stdin=subprocess.PIPE))
        assert started[-1].stdout.readline() == "1\n"
    first, second, other = (process.communicate(timeout=60)[1] for process in started)
    assert (first, other) == ("", "")
    assert "a second pool, as it differs from the running one in the PID namespace" in second
    assert "in one container" in second

import subprocess
import sys

import pytest

ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.mark.timeout(240)
def test_a_job_on_two_nodes_survives_the_loss_of_one(job, servers):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray needs a network namespace with only loopback, which needs unshare and iproute2")
    job.set_count(1200)
    source = (job.folder / "steps.py").read_text()
    job.scripts.write(
        "steps.py", source.replace('note("prepared", line)', 'note("prepared", line), note("nodes", os.getppid())')
    )
    env = {"PAUSE": "0.01", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled", "TEST_SERVER": str(job.folder)}
    process = job.start(prefix=[*ISOLATED, sys.executable, "-m", "tests.jobs.two_nodes"], env=env, is_local=False)
    out, err = process.communicate()
    assert "status 0" in out, err
    job.assert_complete()
    assert job.table()["worker"].nunique() == 2
    servers.wait_until_nothing_is_left(timeout=40)

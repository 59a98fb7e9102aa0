import json
import subprocess
import sys
import textwrap

import pytest

from tests.support import s3
from tests.support.processes import notes

ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

FACTORY = """
    import functools

    @functools.cache
    def vocabulary():
        return open("vocabulary.txt").read()

    def make():
        import gpupool
        device = gpupool.current_worker().device
        note("loads", device)
        return lambda feed: [[[2 * value for value in feed["x"]]], device]
    """


@pytest.mark.timeout(240)
def test_a_job_on_two_nodes_loads_its_model_once_for_each_granted_gpu_and_survives_the_loss_of_a_node(
    job, servers, driver
):
    """With the emulated driver. Of four GPUs, one node offers 1 and 2 to Ray, and the other 3."""
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray needs a network namespace with only loopback, which needs unshare and iproute2")
    if s3.program() is None:
        pytest.skip("there is no S3 server: scripts/install-s3 installs one")
    job.set_count(1200)
    job.scripts.write("vocabulary.txt", "")
    source = (job.folder / "steps.py").read_text().replace("os.getppid()", "outputs[1]")
    source = source.replace("    note(", "    vocabulary()\n    note(")
    job.scripts.write("steps.py", source + textwrap.dedent(FACTORY))
    job.model, job.devices, job.address = "steps:make", "auto", "s3://bucket/out"
    env = {"PAUSE": "0.01", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled", "TEST_SERVER": str(job.folder)}
    prefix = [*ISOLATED, sys.executable, "-m", "tests.jobs.two_nodes"]
    out, err = job.start(prefix=prefix, env=env | driver.env(None, gpus=4), is_local=False).communicate()
    assert "status 0" in out, err
    job.assert_complete()
    assert sorted(notes(job.folder / "loads")) == ["cuda:1", "cuda:2", "cuda:3"]
    assert set(job.table()["worker"]) >= {"cuda:1", "cuda:2"}
    assert "vocabulary.txt" in json.loads((job.out / "_manifest.json").read_text())["weights"]
    servers.wait_until_nothing_is_left(timeout=40)

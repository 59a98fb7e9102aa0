import json
import sys

import pandas as pd
import pytest

from tests.support import models, s3

SMALL = {"devices": "cpu", "processes": 1, "cpu_processes": 1}
ONE_POOL = {"devices": "cpu"}
DOUBLE = models.model_bytes("g (float[N,L] x) => (float[N,L] y) { y = Add(x, x) }")

STEPS = """
    import os, time
    from tests.support.processes import note

    def prepare(line):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if os.path.exists(f"crash-{line}"):
            os._exit(1)
        if os.path.exists(f"hang-{line}"):
            time.sleep(100)
        if os.path.exists(f"bad-{line}"):
            raise ValueError(f"cannot read {line}")
        note("prepared", line)
        return {"x": [int(line)] * (1 + int(line) % 3)}

    def finish(line, outputs):
        return {"doubled": outputs[0][0], "worker": os.getppid()}
    """


class Job:
    """`gpupool run` on the numbers below `count`, in a folder of its own."""

    def __init__(self, scripts):
        self.scripts, self.folder, self.out = scripts, scripts.folder, scripts.folder / "out"
        (self.folder / "model.onnx").write_bytes(DOUBLE)
        scripts.write("steps.py", STEPS)
        self.set_count(60)
        self.model, self.devices, self.address = "model.onnx", "cpu", "out"
        self.has_one_pool = False  # two, as with a GPU

    def set_count(self, count):
        self.count = count
        self.scripts.write("lines.txt", "".join(f"{number}\n" for number in range(count)))

    def start(self, *options, prefix=(), env=None, is_local=True, **popen):
        command = [
            *prefix,
            sys.executable,
            "-P",
            "-m",
            "gpupool",
            "run",
            self.model,
            "lines.txt",
            "--out",
            self.address,
        ]
        command += ["--preprocess", "steps:prepare", "--postprocess", "steps:finish"]
        command += [] if self.has_one_pool else ["--processes", "1", *(["--cpu-processes", "2"] if is_local else [])]
        return self.scripts.popen([*command, "--devices", self.devices, *options], env=env, **popen)

    def run(self, *options, **popen):
        process = self.start(*options, **popen)
        out, err = process.communicate(timeout=100)
        return process.returncode, out + err

    def table(self):
        return pd.read_parquet(self.out)

    def errors(self):
        return [json.loads(line) for line in (self.out / "_errors-0.jsonl").read_text().splitlines()]

    def assert_complete(self):
        table = self.table().sort_values("index")
        assert table["key"].tolist() == [str(number) for number in range(self.count)]
        assert [row.tolist() for row in table["doubled"]] == [[2 * n] * (1 + n % 3) for n in range(self.count)]


@pytest.fixture
def job(scripts):
    return Job(scripts)


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if s3.program() is None:
        pytest.skip("there is no S3 server: scripts/install-s3 installs one")
    with s3.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def store(s3_port, monkeypatch):
    """An empty folder on a real S3 server, to which this process and its children are pointed."""
    with s3.Relay(s3_port) as relay:
        for name, value in s3.environment(relay.port).items():
            monkeypatch.setenv(name, value)
        yield s3.Store(s3_port, relay)

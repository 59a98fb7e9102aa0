"""Becomes the Triton server of the nvidia-pytriton wheel, with MiniLM, on the loopback port that is its argument.

The model runs in the Python backend itself. PyTriton's own interface would add a hop, and put every instance in one
process.
"""

import os
import shutil
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from benchmarks.apps.setting import Setting

SETTING = Setting.current()
CONFIG = f"""
backend: "python"
max_batch_size: {SETTING.batch}
input [{{ name: "text", data_type: TYPE_STRING, dims: [1] }}]
output [{{ name: "embedding", data_type: TYPE_STRING, dims: [1] }}]
instance_group [{{ count: {SETTING.workers}, kind: KIND_CPU }}]
dynamic_batching {{ max_queue_delay_microseconds: {SETTING.wait_ms * 1000} }}
"""


def main(port: str) -> None:
    triton = Path(str(distribution("nvidia-pytriton").locate_file("pytriton/tritonserver")))
    model = Path(tempfile.mkdtemp(), "embed")  # the benchmark gives each server a TMPDIR, and removes it
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(CONFIG)
    shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1/model.py")
    # The wheel has a stub for each version of Python, and the backend wants the right one beside it.
    backends = Path(tempfile.mkdtemp())
    (backends / "python").mkdir()
    stubs = triton / f"python_backend_stubs/3.{sys.version_info.minor}"
    for file in (*(triton / "backends/python").iterdir(), *stubs.iterdir()):
        (backends / "python" / file.name).symlink_to(file)
    options = [
        *(f"--model-repository={model.parent}", f"--backend-directory={backends}", f"--http-port={port}"),
        *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
        *("--allow-grpc=false", "--allow-metrics=false"),
        f"--backend-config=python,shm-region-prefix-name={Path(tempfile.gettempdir()).name}-",
    ]
    # The backend embeds Python, and takes its packages from the first one on the PATH. NumPy 2 would garble strings.
    python = {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [f"{sys.base_prefix}/lib", os.getenv("LD_LIBRARY_PATH")])),
    }
    server = triton / "bin/tritonserver"
    os.execve(server, [server, *options], os.environ | python)


if __name__ == "__main__":
    main(sys.argv[1])

"""Builds and reads the stand-in NVIDIA driver of libcuda.c."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import notes


def compile_driver(folder):
    if shutil.which("cc") is None:
        pytest.skip("the stand-in NVIDIA driver needs a C compiler")
    source = Path(__file__).with_name("libcuda.c")
    command = ["cc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", source]
    subprocess.run(command, check=True)
    return folder


class StandInDriver:
    def __init__(self, folder, log):
        self._folder, self._log = folder, log

    def env(self, visible="0,1", **settings):
        return {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(self._folder), os.getenv("LD_LIBRARY_PATH")])),
            "STANDIN_LOG": str(self._log),
            "CUDA_VISIBLE_DEVICES": visible,
            **{f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()},
        }

    def initialisers(self):
        """The pids that have called cuInit."""
        return [int(pid) for pid in notes(self._log)]

    def misuses(self):
        """Each wrong use of page-locked memory, in any process."""
        return notes(Path(f"{self._log}.misuse"))

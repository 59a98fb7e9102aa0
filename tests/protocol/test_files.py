import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpupool.protocol import files

MIB = 1 << 20


@pytest.fixture(params=["just written", "at rest"])
def version_after(request, tmp_path, monkeypatch):
    """Gives a file's version after a write that keeps its size and its time of modification."""
    if request.param == "at rest":
        monkeypatch.setattr(files, "time", SimpleNamespace(time=lambda: time.time() + 60))

    def version_after(name, size, changed_byte=None):
        path, contents = tmp_path / name, bytearray(size)
        if changed_byte is not None:
            contents[changed_byte] = 1
        earlier = path.stat().st_ctime_ns if path.exists() else None
        path.write_bytes(contents)
        os.utime(path, (0, 0))
        while request.param == "at rest" and path.stat().st_ctime_ns == earlier:
            os.utime(path, (0, 0))
        return files.source_version(bytes(path), "file")

    return version_after


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json", "scaler.pkl", "app.py"])
@pytest.mark.parametrize("size", [1, 70_000, MIB])
def test_any_byte_of_a_small_file_counts(version_after, name, size):
    places = {*range(0, size, 50_000), size - 1}
    versions = {version_after(name, size, place) for place in (None, *places)}
    assert len(versions) == len(places) + 1


@pytest.mark.parametrize("name", ["model.onnx", "table.npy"])
def test_the_start_the_middle_and_the_end_of_a_large_file_count(version_after, name):
    assert len({version_after(name, 4 * MIB, place) for place in (None, 0, 2 * MIB, -1)}) == 4


def test_little_is_read_of_an_array_which_may_be_one_of_many_inputs(version_after):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    before = bytes_read()
    version_after("image.npy", MIB)
    assert 64 << 10 <= bytes_read() - before < 80 << 10


def test_a_chown_a_chmod_and_a_new_link_keep_the_version(version_after, tmp_path):
    before, path = version_after("model.onnx", 2 * MIB), tmp_path / "model.onnx"
    os.chown(path, -1, os.getgid()), path.chmod(0o400), os.link(path, tmp_path / "other")
    assert files.source_version(bytes(path), "file") == before

"""What all three processes know of files: their versions, which hold weights, and which a process has open."""

import fcntl
import os
import stat
import zlib
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import NamedTuple

MISSING = "missing"  # the version of a file that is not there

WEIGHTS_ENDINGS: tuple[str, ...] = (".onnx", ".ort", "_data", ".data", ".safetensors", ".bin", ".pt", ".pth", ".ckpt")
WEIGHTS_ENDINGS += (".gguf", ".engine", ".plan", ".h5", ".keras", ".tflite", ".model", ".joblib")
ARRAY_ENDINGS = (".npy", ".npz")  # as often inputs as weights
SETTINGS_ENDINGS = (".json", ".yaml", ".yml")
# Logs, locks, SQLite's journals and Python's caches, which come and go beside the files that matter.
LITTER_ENDINGS = (".log", ".lock", "-wal", "-shm", "-journal", "__pycache__")

_SAMPLE = 4096  # bytes
# A file that may be a database is never sampled, as closing it would drop this process's locks on it.
_SAMPLED = tuple({*WEIGHTS_ENDINGS, *ARRAY_ENDINGS, *SETTINGS_ENDINGS} - {"_data", ".data", ".bin"})
_SAMPLED += (".onnx_data", ".onnx.data", "model.bin")


def source_version(path: bytes, kind: str, found_at: bytes | None = None) -> str:
    """Returns a string that changes with a "file", the names in a "folder", or where a "link" points.

    For a file or a folder, links are followed. A file that has lost its name can still be `found_at` a descriptor.
    """
    try:
        if kind == "link":
            return ascii(os.readlink(path))
        if kind == "folder":
            names = sorted(name for name in os.listdir(os.fsdecode(path)) if not name.endswith(LITTER_ENDINGS))
            return str(zlib.crc32(ascii(names).encode()))
        info = os.stat(found_at or path)
        if not stat.S_ISREG(info.st_mode):
            return MISSING
        # Not the ctime, which a chown changes too.
        version = f"{info.st_ino}:{info.st_size}:{info.st_mtime_ns}"
        if not os.fsdecode(path).endswith(_SAMPLED):
            return version
        # One model's weights always have the same size, and an archive may give them all the same time.
        with open(found_at or path, "rb", buffering=0) as file:
            return f"{version}:{zlib.crc32(os.pread(file.fileno(), _SAMPLE, info.st_size // 2 // _SAMPLE * _SAMPLE))}"
    except (OSError, ValueError):
        return MISSING


def is_weights(path: bytes) -> bool:
    return os.fsdecode(path).endswith(WEIGHTS_ENDINGS)


def locate(kind: str, name: bytes, search_path: list[bytes]) -> bytes:
    """Returns the file behind a "path", or where a worker with `search_path` would find a top-level "module"."""
    if kind == "path":
        return os.path.realpath(name)
    spec = PathFinder.find_spec(os.fsdecode(name), list(map(os.fsdecode, search_path)))
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return b""
    return os.fsencode(os.path.realpath(spec.origin or next(iter(spec.submodule_search_locations or ()))))


class OpenFile(NamedTuple):
    place: bytes  # its descriptor or its addresses, which tell a second use of a file from the first
    path: bytes  # with links followed
    flags: int  # as for `os.open`


def open_files() -> set[OpenFile]:
    """The files that this process has a descriptor for."""
    files = set()
    for descriptor in os.listdir(b"/proc/self/fd"):
        with suppress(OSError):
            if (path := os.readlink(b"/proc/self/fd/" + descriptor)).startswith(b"/"):
                files.add(OpenFile(descriptor, path, fcntl.fcntl(int(descriptor), fcntl.F_GETFL)))
    return files

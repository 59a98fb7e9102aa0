"""What callers, the coordinator and workers all know of files: their versions, their kinds, and which are open.

A file's version is its inode, size and time of modification. The ctime is left out, as a chown or a rename changes it.
But a retrained model has the same size, and a reproducible build gives it the same time. So the versions of weights,
arrays, settings and the user's modules also have a checksum: of the whole file up to 1 MiB, and otherwise of 1 MiB
in pieces from its start to its end. To read all of a large file would hold up the coordinator for seconds. So would
the arrays that calls read as inputs, which may be a thousand: for an array, the limit is 64 KiB.
"""

import fcntl
import os
import stat
import time
import zlib
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from typing import NamedTuple

MISSING = "missing"  # the version of a file that is not there

WEIGHTS_ENDINGS: tuple[str, ...] = (".onnx", ".ort", "_data", ".data", ".safetensors", ".bin", ".pt", ".pth", ".ckpt")
WEIGHTS_ENDINGS += (".gguf", ".engine", ".plan", ".h5", ".keras", ".tflite", ".model", ".joblib")
ARRAY_ENDINGS = (".npy", ".npz")  # as often inputs as weights
SETTINGS_ENDINGS = (".json", ".yaml", ".yml")
# Logs, locks, SQLite's journals and Python's caches, which come and go beside the files that matter.
LITTER_ENDINGS = (".log", ".lock", "-wal", "-shm", "-journal", "__pycache__")

# A file that may be a database or a lock is never opened, as closing it would drop this process's locks on it.
_CHECKSUMMED = tuple({*WEIGHTS_ENDINGS, *ARRAY_ENDINGS, *SETTINGS_ENDINGS} - {"_data", ".data", ".bin"})
_CHECKSUMMED += (".onnx_data", ".onnx.data", "model.bin", ".pkl", ".pickle", ".toml", ".py")
_PIECES, _PIECE_SIZE, _ARRAY_PIECE_SIZE = 16, 64 << 10, 4 << 10
_COARSEST_TICK = 2.0  # seconds; two writes within one tick of a file system's clock get the same ctime


def source_version(path: bytes, kind: str, found_at: bytes | None = None) -> str:
    """Returns a string that changes with a "file", the names in a "folder", or where a "link" points.

    For a file or a folder, links are followed. A deleted file can be read through `found_at`, a path in /proc.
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
        version = f"{info.st_ino}:{info.st_size}:{info.st_mtime_ns}"
        is_installed_module = path.endswith(b".py") and b"-packages/" in path  # there are thousands of these
        if is_installed_module or not os.fsdecode(path).endswith(_CHECKSUMMED):
            return version
        checksum = _checksum if info.st_ctime < time.time() - _COARSEST_TICK else _checksum.__wrapped__
        piece_size = _ARRAY_PIECE_SIZE if os.fsdecode(path).endswith(ARRAY_ENDINGS) else _PIECE_SIZE
        return f"{version}:{checksum(found_at or path, info.st_size, piece_size, (info.st_ino, info.st_ctime_ns))}"
    except (OSError, ValueError):
        return MISSING


@lru_cache(4096)
def _checksum(path: bytes, size: int, piece_size: int, last_change: object) -> int:
    """`last_change` is only the cache's key, so that a file is read again after any change to it."""
    checksum, last_start = 0, max(size - piece_size, 0)
    with open(path, "rb", buffering=0) as file:
        for start in (*range(0, last_start, max(size // _PIECES, piece_size)), last_start):
            checksum = zlib.crc32(os.pread(file.fileno(), piece_size, start), checksum)
    return checksum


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
    """A file that this process has open or mapped."""

    place: bytes  # the descriptor or the mapping's addresses, which tell two uses of one file apart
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

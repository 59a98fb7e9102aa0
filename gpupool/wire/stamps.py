"""Cheap ways to tell that a file, a module or a process is still the same one."""

import importlib.util
import os
import stat
import zlib
from pathlib import Path
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40


def file_stamp(path: str | bytes) -> str | None:
    """Of a regular file, or of the names in a folder. It follows links, so pointing one elsewhere is a change."""
    try:
        info = os.stat(path)
        if stat.S_ISDIR(info.st_mode):
            return str(zlib.crc32(repr(sorted(set(os.listdir(os.fsdecode(path))) - {"__pycache__"})).encode()))
    except (OSError, ValueError):
        return None
    return f"{info.st_ino}:{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}" if stat.S_ISREG(info.st_mode) else None


def locate(kind: str, name: bytes) -> bytes:
    """Where this process finds a top-level "module" or a "path". Nothing is imported."""
    if kind == "path":
        return os.path.realpath(name)
    try:
        spec = importlib.util.find_spec(os.fsdecode(name).partition(".")[0])
    except (ImportError, ValueError):
        spec = None
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return b""
    return os.fsencode(os.path.realpath(spec.origin or next(iter(spec.submodule_search_locations or ()))))


class ProcessInfo(NamedTuple):
    pid: int
    started: int  # with the pid, it names one process for good
    parent: int
    session: int
    is_fork: bool


def process_info(pid: int) -> ProcessInfo | None:
    """None once it has exited."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    if fields[0] == b"Z":
        return None
    return ProcessInfo(
        pid, int(fields[19]), int(fields[1]), int(fields[3]), bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    )

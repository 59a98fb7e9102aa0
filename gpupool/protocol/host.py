"""Facts about this machine: the cores and memory that may really be used, inside a container too, and whether a
file, a module or a process is still the same one."""

import importlib.util
import math
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Asking costs about as much as copying a megabyte, so smaller requests go unchecked.
_CHECKED_FROM = 32 << 20

_FORKED_WITHOUT_EXEC = 0x40

MISSING = "missing"  # the version of a file that is not there


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask's size, capped by any cgroup quota rounded up."""
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu", root):
        quota = _words(group / "cpu.max")
        quota = quota or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without waking the out-of-memory killer."""
    meminfo = _words(root / "proc/meminfo")
    free = int(meminfo[meminfo.index("MemAvailable:") + 1]) << 10
    for group in _cgroups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            stat = _words(group / "memory.stat")
            sizes = dict(zip(stat[::2], stat[1::2], strict=True))
            cache = (sizes.get(f"total_{key}", sizes.get(key, 0)) for key in ("active_file", "inactive_file"))
            free = min(free, int(limit[0]) - int(used[0]) + sum(map(int, cache)))
    return max(free, 0)


def require_memory(size: int) -> None:
    """Raises now, where writing `size` bytes would get some process killed."""
    if size >= _CHECKED_FROM and size > (free := free_memory()):
        raise MemoryError(
            f"passing this value needs {size / 1e6:,.0f} MB of memory, and only {free / 1e6:,.0f} MB is "
            "free. Send it in smaller parts, or send a path and read the file where it is needed."
        )


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and those above it, in cgroup v1 and v2: a limit on any of them binds."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / step for step in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def source_version(path: bytes, kind: str) -> str:
    """The version of a "file", of the names in a "folder", or of where a "link" points. The first two follow links."""
    try:
        if kind == "link":
            return ascii(os.readlink(path))
        if kind == "folder":
            return str(zlib.crc32(b"/".join(sorted(set(os.listdir(path)) - {b"__pycache__"}))))
        info = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    is_file = stat.S_ISREG(info.st_mode)
    return f"{info.st_ino}:{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}" if is_file else MISSING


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


def resident_memory(pid: int) -> int:
    import psutil  # slow to import, and only monitoring needs it

    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0

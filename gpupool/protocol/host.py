"""Facts about this machine.

- The cores and memory that may really be used, inside a container too.
- Errors that say which resource has run out, and which limit raises it.
- Whether a file or a process is still the same one.
"""

import ctypes
import errno
import math
import mmap
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gpupool.reentry import NO_THREAD

ROOT = Path("/")  # where the limits in /proc and /sys are read; a test or a benchmark may point it elsewhere

ALWAYS_FITS = 4 << 20  # bytes that a queue may hold however little memory is free
_RESERVE = 16 << 20  # bytes that are left free for small allocations, which are not checked
_FRESH_FOR = 0.5  # seconds; reading the free memory costs about as much as copying a few megabytes

_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")  # counted as used, but freed on demand

_FORKED_WITHOUT_EXEC = 0x40  # the kernel's PF_FORKNOEXEC
_MFD_CLOEXEC = 1

_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the GIL

NO_DESCRIPTOR = "no room for another open file; raise the limit with `ulimit -n`"

_ADVICE: dict[int | None, str] = {
    errno.EMFILE: NO_DESCRIPTOR,
    errno.ENFILE: "no room for another open file on this machine; raise the limit with `sysctl fs.file-max`",
    errno.EAGAIN: NO_THREAD,
    errno.ENOMEM: "no room in memory; raise the limit on address space with `ulimit -v`, or the cgroup's memory.max",
}


def usable_cores() -> int:
    """Returns the affinity mask's size, capped by any cgroup's quota rounded up."""
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max")
        quota = quota or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def free_memory() -> int:
    """Returns the bytes that can be taken without waking the out-of-memory killer."""
    meminfo = _words(ROOT / "proc/meminfo")  # empty when this process has no descriptor left
    free = int(meminfo[meminfo.index("MemAvailable:") + 1]) << 10 if meminfo else sys.maxsize
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if not limit or not limit[0].isdigit() or int(limit[0]) >= 1 << 62:  # which is how v1 says "max"
            continue
        if used := _words(group / "memory.current") or _words(group / "memory.usage_in_bytes"):
            stat = _words(group / "memory.stat")
            sizes = dict(zip(stat[::2], stat[1::2], strict=True))
            cache = (sizes.get(f"total_{key}", sizes.get(key, 0)) for key in _RECLAIMABLE)  # v1's name, or v2's
            free = min(free, int(limit[0]) - int(used[0]) + sum(map(int, cache)))
    return max(free, 0)


@dataclass(slots=True)
class _Reading:
    """The free memory as last read. Threads may miscount `taken`, which only puts off the next reading a little."""

    free: int = 0
    taken: int = 0  # bytes that this process has asked for since that reading
    stale_at: float = 0.0


_reading = _Reading()


def _recent_free_memory(size: int = 0) -> int:
    """Returns the free memory. It is read again if the last reading is old, or if a sixteenth of it would be used."""
    if _reading.taken + size > _reading.free // 16 or time.monotonic() > _reading.stale_at:
        _reading.free, _reading.taken, _reading.stale_at = free_memory(), 0, time.monotonic() + _FRESH_FOR
    return _reading.free - _reading.taken


def memory_share(held: int) -> int:
    """Returns the limit of a queue that now has `held` bytes: a quarter of what would be free if it were empty."""
    return max((_recent_free_memory() + held) // 4, ALWAYS_FITS)


def require_memory(size: int) -> None:
    """Raises `MemoryError` if writing `size` bytes would get some process killed."""
    if size + _RESERVE > (free := _recent_free_memory(size)):
        raise MemoryError(
            f"passing this value needs {(size + _RESERVE) / 1e6:,.0f} MB of memory, with a little to spare, and only "
            f"{free / 1e6:,.0f} MB is free. Keep fewer results, send it in smaller parts, or send a path and read "
            "the file where it is needed."
        )
    _reading.taken += size


def private_memory() -> int:
    """Returns the resident bytes of this process that belong to no file or segment."""
    _, resident, shared, *_ = map(int, _words(Path("/proc/self/statm")) or "000")
    if shared:
        return (resident - shared) * mmap.PAGESIZE
    words = _words(Path("/proc/self/smaps"))  # slow, but gVisor's statm shows nothing as shared
    return sum(int(size) for name, size in pairwise(words) if name == "Anonymous:") << 10


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's group and those above it, in cgroup v1 and v2, as the limits of all of them apply."""
    for line in _words(ROOT / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (ROOT / "sys/fs/cgroup" / controllers / step for step in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


@contextmanager
def naming_limits() -> Iterator[None]:
    """Rewords the system's errors for what has run out. It also serves as a decorator."""
    try:
        yield
    except OSError as error:
        if advice := _ADVICE.get(error.errno):
            error.strerror, error.args = advice, (error.errno, advice)
        raise


@naming_limits()
def require_descriptors(count: int) -> None:
    """Raises unless `count` more descriptors can be opened now."""
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.eventfd(0))


def create_memfd(name: str) -> int:
    """A new memfd, which exec closes. libc makes it, as some builds of Python, such as conda's, lack the call."""
    if (fd := int(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        number = ctypes.get_errno()
        raise OSError(number, _ADVICE.get(number) or os.strerror(number))
    return fd


def require_threads(count: int) -> None:
    """Raises unless `count` more threads can run now. It starts C threads, as gevent replaces Python's."""
    libc, gate = ctypes.CDLL(None), (ctypes.c_long * 16)()
    libc.sem_init(gate, 0, 0)
    with ExitStack() as joins, ExitStack() as releases:
        for _ in range(count):
            thread = ctypes.c_void_p()
            releases.callback(libc.sem_post, gate)
            if libc.pthread_create(ctypes.byref(thread), None, libc.sem_wait, gate):
                raise OSError(errno.EAGAIN, NO_THREAD)
            joins.callback(libc.pthread_join, thread, None)


def file_version(path: str | bytes) -> tuple[int, ...] | None:
    """Returns a value that changes with any write to a file, and with a chown too. None means the file is gone."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


class ProcessInfo(NamedTuple):
    pid: int
    started: int  # in clock ticks since boot; with the pid, it names one process for good
    parent: int  # its pid
    session: int  # the pid of its session's leader
    is_fork: bool  # it has not called exec since it was forked


def process_info(pid: int) -> ProcessInfo | None:
    """Returns None if the process has exited or is hidden from this user."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    if fields[0] == b"Z":
        return None
    parent, flags = int(fields[1]), int(fields[6])
    is_fork = bool(flags & _FORKED_WITHOUT_EXEC) if flags else _began_alike(pid, parent)
    return ProcessInfo(pid, int(fields[19]), parent, int(fields[3]), is_fork)


def _began_alike(pid: int, other: int) -> bool:
    """Detects a fork under gVisor, which shows no flags. An exec gets new random addresses, and a fork keeps them."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/auxv").read_bytes() == Path(f"/proc/{other}/auxv").read_bytes()
    return False


def resident_memory(pid: int) -> int:
    """Returns a process's resident bytes, or 0 if it has gone."""
    pages = _words(Path(f"/proc/{pid}/statm"))
    return int(pages[1]) * mmap.PAGESIZE if pages else 0

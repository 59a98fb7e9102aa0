"""A memory cap that needs no privileges: a pretend cgroup, whose use is that of this process and its descendants.

gpupool reads it as it would a container's. No kernel enforces it, so whoever sets it compares `peak` with it.
"""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from benchmarks import usage
from gpupool.protocol import host

_INTERVAL = 0.1  # a look takes about 10 ms


def obey(folder: Path) -> None:
    """Makes gpupool, in this process, take its free memory from the cap in `folder`."""
    host.ROOT = folder


def memory_in_use() -> int:
    """What the kernel could not reclaim from this process and its descendants: private pages, and segments."""
    processes, total = usage.family(), 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total + usage.shared_memory(processes)


class Cap:
    def __init__(self, folder: Path, limit: int) -> None:
        self.peak = 0
        self._group = folder / "sys/fs/cgroup"
        self._group.mkdir(parents=True)
        (self._group / "memory.max").write_text(str(limit))
        (folder / "proc/self").mkdir(parents=True)
        (folder / "proc/self/cgroup").write_text("0::/")
        (folder / "proc/meminfo").symlink_to("/proc/meminfo")
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self) -> Self:
        self._update()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._ended.wait(_INTERVAL):
            self._update()

    def _update(self) -> None:
        self.peak = max(self.peak, used := memory_in_use())
        (draft := self._group / "draft").write_text(str(used))
        draft.replace(self._group / "memory.current")

"""Shared memory for large values. Each sender has one segment: a memfd that grows as needed.

A memfd has no name to leak and is not bound by the size of /dev/shm. Only the sender writes to it, in
slots. A slot is freed only when every reader is done with it, because the next value overwrites it.

A finaliser or a signal handler may stop a thread in the midst of allocating. A value that cannot wait for that
thread gets a spare: a memfd of its own, whose slot is minus the key that the coordinator holds it under.
"""

import errno
import mmap
import os
import time
from bisect import bisect
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpupool.protocol import control
from gpupool.protocol.host import naming_limits
from gpupool.reentry import Reentered, Taken, Turn
from gpupool.values.backing import BLOCK, Backing

ALIGNMENT = 64

Bytes = NDArray[np.uint8]

TRIM_INTERVAL = 1.0
_SMALLEST_MAPPING = 64 << 20
_PATIENCE = 0.1  # how long to wait for another thread's allocation, before taking a spare


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


class Allocator:
    def __init__(self) -> None:
        self.top = 0  # where the highest slot ends
        self._sizes: dict[int, int] = {}
        # Free (start, end) ranges below `top`: sorted, and touching neither each other nor `top`.
        self._gaps: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        size = aligned(max(size, 1))
        for position, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[position : position + 1] = [(start + size, end)] if end - start > size else []
                break
        else:
            start = self.top
            self.top += size
        self._sizes[start] = size
        return start

    def size_of(self, slot: int) -> int:
        return self._sizes[slot]

    def free_ranges(self, capacity: int) -> list[tuple[int, int]]:
        return [*self._gaps, (self.top, capacity)]

    def free(self, slot: int) -> None:
        start, end = slot, slot + self._sizes.pop(slot)
        gaps = self._gaps
        position = bisect(gaps, (start, end))
        if position < len(gaps) and gaps[position][0] == end:
            end = gaps.pop(position)[1]
        if position and gaps[position - 1][1] == start:
            position -= 1
            start = gaps.pop(position)[0]
        if end == self.top:
            self.top = start
        else:
            gaps.insert(position, (start, end))

    def mend(self) -> None:
        """Works the gaps out again from the slots, after a change was left half done."""
        self.top, self._gaps = 0, []
        for start, size in sorted(self._sizes.items()):
            if start > self.top:
                self._gaps.append((self.top, start))
            self.top = start + size


class Depot(Protocol):
    """Holds a memfd under a key, by which readers fetch it."""

    def deposit(self, fd: int) -> int: ...
    def withdraw(self, key: int) -> None: ...


class SegmentWriter:
    """The sender's side. Safe to use from several threads."""

    def __init__(self, fd: int, depot: Depot | None = None) -> None:
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115 (closed by `close`)
        self._depot = depot
        self._spares: dict[int, int] = {}  # their sizes, by slot
        self._allocator = Allocator()
        self._turn = Turn("an allocation", self._allocator.mend)  # guards the allocator and all that follows
        self._mapping: mmap.mmap | None = None
        self._bytes: Bytes = np.empty(0, np.uint8)
        self._backing = Backing(fd)
        self._trimmed_at = time.monotonic()

    def allocate(self, size: int) -> tuple[int, Bytes]:
        try:
            return self._turn.run(self._allocate, size, patience=_PATIENCE if self._depot else None)
        except (Reentered, Taken):
            if self._depot is None:
                raise
        with naming_limits(), closing(SegmentWriter(fd := os.memfd_create("gpupool-spare"))) as spare:
            memory, slot = spare.allocate(size)[1], -self._depot.deposit(fd)
        self._spares[slot] = size
        return slot, memory

    def free(self, slots: list[int]) -> None:
        """Never waits. It empties `slots`, so that freeing the same list again does no harm."""
        if slots:
            self._turn.post(partial(self._free, slots))

    def size_of(self, slots: Iterable[int]) -> int:
        return sum([self._spares[slot] if slot < 0 else self._allocator.size_of(slot) for slot in slots])

    @property
    def has_pages(self) -> bool:
        """While it does, `trim` should be called every `TRIM_INTERVAL`."""
        return self._mapping is not None and self._backing.has_pages

    def trim(self) -> None:
        """Gives back the pages that a whole interval has not needed. Cheap when called more often."""
        if time.monotonic() - self._trimmed_at >= TRIM_INTERVAL:
            self._trimmed_at = time.monotonic()
            self._turn.post(self._trim)

    def close(self) -> None:
        """Takes no lock, so that a forked child can call it. A mapping ends with its last view."""
        self._file.close()
        self._mapping = None
        self._bytes = np.empty(0, np.uint8)

    def _allocate(self, size: int) -> tuple[int, Bytes]:
        slot = self._allocator.allocate(size)
        try:
            self._reserve(slot, slot + size)
        except BaseException:
            self._allocator.free(slot)
            raise
        return slot, self._bytes[slot : slot + size]

    def _free(self, slots: list[int]) -> None:
        while slots:
            if (slot := slots.pop()) >= 0:
                self._allocator.free(slot)
            elif self._depot is not None:
                del self._spares[slot]
                self._depot.withdraw(-slot)

    def _trim(self) -> None:
        if (mapping := self._mapping) is not None:
            self._backing.sweep(mapping, self._allocator.free_ranges(len(mapping)))

    def _reserve(self, start: int, end: int) -> None:
        fd = self._file.fileno()
        try:
            if end > len(self._bytes):
                capacity = max(2 * len(self._bytes), aligned(end, BLOCK), _SMALLEST_MAPPING)
                os.ftruncate(fd, capacity)
                with naming_limits():
                    self._mapping = mmap.mmap(fd, capacity)
                self._bytes = np.frombuffer(self._mapping, np.uint8)
            self._backing.use(start, end)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise MemoryError(f"could not get {max(end / 1e6, 1):,.0f} MB of shared memory: {error}") from error


class SegmentReader:
    """Another process's segment, read-only."""

    def __init__(self, fd: int, get_spare: Callable[[int], "SegmentReader"] | None = None) -> None:
        self._file = open(fd, "rb", buffering=0)  # noqa: SIM115 (closed by `close`)
        self._get_spare = get_spare
        self._bytes: Bytes = np.empty(0, np.uint8)

    def view(self, slot: int, size: int) -> Bytes:
        if slot < 0 and self._get_spare is not None:
            return self._get_spare(-slot).view(0, size)
        if slot + size > len(mapped := self._bytes):
            with naming_limits():
                self._bytes = mapped = np.frombuffer(mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        return mapped[slot : slot + size]

    def close(self) -> None:
        self._file.close()
        self._bytes = np.empty(0, np.uint8)


class SegmentReaders:
    """The segments of other processes that this one has read, each mapped when it is first needed."""

    def __init__(self, address: str, peer: int) -> None:
        self._address = address
        self._peer = peer
        self._readers: dict[int, SegmentReader] = {}

    def get(self, segment: int) -> SegmentReader:
        if (reader := self._readers.get(segment)) is None:
            new = SegmentReader(control.fetch(self._address, self._peer, segment), self.get)
            if (reader := self._readers.setdefault(segment, new)) is not new:
                new.close()
        return reader

    def unmap(self, segment: int) -> None:
        if reader := self._readers.pop(segment, None):
            reader.close()

    def unmap_all(self) -> None:
        for segment in self._readers.copy():
            self.unmap(segment)

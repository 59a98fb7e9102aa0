"""Shared memory for large values. Each sender has one segment: a memfd that grows as needed.

A memfd has no name to leak and is not bound by the size of /dev/shm. Only the sender writes to it, in
slots. A slot is freed only when every reader is done with it, because the next value overwrites it.
"""

import mmap
import os
import threading
import time
from bisect import bisect
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from gpupool.protocol import control
from gpupool.values.backing import BLOCK, Backing

ALIGNMENT = 64

Bytes = NDArray[np.uint8]

TRIM_INTERVAL = 1.0
_SMALLEST_MAPPING = 64 << 20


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


class SegmentWriter:
    """The sender's side. Safe to use from several threads."""

    def __init__(self, fd: int) -> None:
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115 (closed by `close`)
        self._lock = threading.Lock()
        self._allocator = Allocator()
        self._mapping: mmap.mmap | None = None
        self._bytes: Bytes = np.empty(0, np.uint8)
        self._backing = Backing(fd)
        self._trimmed_at = time.monotonic()

    def allocate(self, size: int) -> tuple[int, Bytes]:
        with self._lock:
            slot = self._allocator.allocate(size)
            try:
                self._reserve(slot, slot + size)
            except BaseException:
                self._allocator.free(slot)
                raise
            return slot, self._bytes[slot : slot + size]

    def free(self, slots: Iterable[int]) -> None:
        with self._lock:
            for slot in slots:
                self._allocator.free(slot)

    def size_of(self, slots: Iterable[int]) -> int:
        return sum(map(self._allocator.size_of, slots))

    @property
    def has_pages(self) -> bool:
        """While it does, `trim` should be called every `TRIM_INTERVAL`."""
        return self._mapping is not None and self._backing.has_pages

    def trim(self) -> None:
        """Gives back the pages that a whole interval has not needed. Cheap when called more often."""
        if time.monotonic() - self._trimmed_at < TRIM_INTERVAL:
            return
        with self._lock:
            if (mapping := self._mapping) is not None:
                self._backing.sweep(mapping, self._allocator.free_ranges(len(mapping)))
            self._trimmed_at = time.monotonic()

    def close(self) -> None:
        """Takes no lock, so that a forked child can call it. A mapping ends with its last view."""
        self._file.close()
        self._mapping = None
        self._bytes = np.empty(0, np.uint8)

    def _reserve(self, start: int, end: int) -> None:
        fd = self._file.fileno()
        try:
            if end > len(self._bytes):
                capacity = max(2 * len(self._bytes), aligned(end, BLOCK), _SMALLEST_MAPPING)
                os.ftruncate(fd, capacity)
                self._mapping = mmap.mmap(fd, capacity)
                self._bytes = np.frombuffer(self._mapping, np.uint8)
            self._backing.use(start, end)
        except OSError as error:
            raise MemoryError(f"could not get {end / 1e6:,.0f} MB of shared memory: {error}") from error


class SegmentReader:
    """Another process's segment, read-only."""

    def __init__(self, fd: int) -> None:
        self._file = open(fd, "rb", buffering=0)  # noqa: SIM115 (closed by `close`)
        self._bytes: Bytes = np.empty(0, np.uint8)

    def view(self, slot: int, size: int) -> Bytes:
        if slot + size > len(self._bytes):
            self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        return self._bytes[slot : slot + size]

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
        if segment not in self._readers:
            self._readers[segment] = SegmentReader(control.fetch(self._address, self._peer, segment))
        return self._readers[segment]

    def unmap(self, segment: int) -> None:
        if segment in self._readers:
            self._readers.pop(segment).close()

    def unmap_all(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

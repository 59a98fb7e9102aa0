"""Shared memory for large values. Each sender has one segment: a memfd that grows as needed.

A memfd has no name to leak and is not bound by the size of /dev/shm. Only the sender writes to it, in slots. A slot
is named by its offset. It is freed only when every reader is done with it, because the next value overwrites it.

A finaliser or a signal handler may stop a thread in the midst of allocating. A value that cannot wait for that
thread gets a *spare*: a memfd of its own. The coordinator holds a spare under a key, and its slot is that key negated.
"""

import errno
import mmap
import os
import re
import time
from bisect import bisect
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpupool.protocol import control
from gpupool.protocol.host import create_memfd, naming_limits, require_memory
from gpupool.reentry import Reentered, StateLock, Taken

Bytes = NDArray[np.uint8]

ALIGNMENT = 64  # of slots
BLOCK = max(64 << 10, mmap.PAGESIZE)  # memory is taken from the system, and given back, in blocks of this size
TRIM_INTERVAL = 1.0

_SMALLEST_MAPPING = 64 << 20
_PATIENCE = 0.1  # how long to wait for another thread's allocation, before taking a spare
_NO_BYTES: Bytes = np.empty(0, np.uint8)

_BARE, _IDLE, _USED = b"\0", b"\1", b"\2"  # a block has no pages, or was not used since the last sweep, or was
_USED_TO_IDLE = bytes.maketrans(_USED, _IDLE)
_RUN_OF = {state: re.compile(state + b"+") for state in (_BARE, _IDLE)}


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Allocator:
    """Decides where slots lie: each goes into the lowest gap that it fits. It touches no memory."""

    def __init__(self) -> None:
        self.top = 0  # where the highest slot ends
        self.sizes: dict[int, int] = {}  # by slot
        # Free (start, end) ranges below `top`: sorted, and touching neither each other nor `top`.
        self.gaps: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        size = -(-size // ALIGNMENT) * ALIGNMENT or ALIGNMENT
        for position, (start, end) in enumerate(self.gaps):
            if end - start >= size:
                self.gaps[position : position + 1] = [(start + size, end)] if end - start > size else []
                break
        else:
            start = self.top
            self.top += size
        self.sizes[start] = size
        return start

    def free(self, slot: int) -> None:
        start, end = slot, slot + self.sizes.pop(slot)
        gaps = self.gaps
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
        self.top, self.gaps = 0, []
        for start, size in sorted(self.sizes.items()):
            if start > self.top:
                self.gaps.append((self.top, start))
            self.top = start + size


class _Memory:
    """A segment's file and its mapping, with a record of which blocks have pages. One thread at a time may use it.

    - A block gets its pages before it is written to, as a write that finds no memory raises SIGBUS.
    - A free block keeps its pages for one whole sweep, because fresh pages cost more than the copy that fills them.
    """

    def __init__(self, fd: int) -> None:
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115 (closed by `close`)
        self._bytes = _NO_BYTES
        self.mapping: mmap.mmap | None = None
        self.blocks = bytearray()  # the state of each, up to the last that has pages

    def writable(self, start: int, end: int) -> Bytes:
        """These bytes of the file, with their pages in place."""
        first, stop, mapped = start // BLOCK, -(-end // BLOCK), self._bytes
        if end <= len(mapped) and self.blocks.count(_USED, first, stop) == stop - first:
            return mapped[start:end]
        fd = self._file.fileno()
        try:
            if end > len(mapped):
                mapped = self._grow(fd, max(2 * len(mapped), stop * BLOCK, _SMALLEST_MAPPING))
            self._take_pages(fd, first, stop)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise MemoryError(f"could not get {max(end / 1e6, 1):,.0f} MB of shared memory: {error}") from error
        return mapped[start:end]

    def sweep(self, allocator: Allocator) -> None:
        """Gives back the free blocks that have not been used since the last sweep."""
        if (mapping := self.mapping) is None:
            return
        blocks = self.blocks
        for start, end in (*allocator.gaps, (allocator.top, len(mapping))):
            first, stop = -(-start // BLOCK), end // BLOCK
            for low, high in self._runs(_IDLE, first, stop):
                if self._give_back(mapping, low * BLOCK, high * BLOCK):
                    blocks[low:high] = _BARE * (high - low)
            blocks[first:stop] = blocks[first:stop].translate(_USED_TO_IDLE)
        del blocks[len(blocks.rstrip(_BARE)) :]

    def close(self) -> None:
        """The mapping itself ends with its last view."""
        self._file.close()
        self.mapping, self._bytes = None, _NO_BYTES

    def _grow(self, fd: int, capacity: int) -> Bytes:
        os.ftruncate(fd, capacity)
        with naming_limits():
            self.mapping = mapping = mmap.mmap(fd, capacity)
        self._bytes = mapped = np.frombuffer(mapping, np.uint8)
        return mapped

    def _take_pages(self, fd: int, first: int, stop: int) -> None:
        blocks = self.blocks
        if bare := stop - first - blocks.count(_IDLE, first, stop) - blocks.count(_USED, first, stop):
            require_memory(bare * BLOCK)  # first, as `blocks` would itself be huge for an absurd size
            blocks += _BARE * (stop - len(blocks))
            for low, high in self._runs(_BARE, first, stop):
                os.posix_fallocate(fd, low * BLOCK, (high - low) * BLOCK)
        blocks[first:stop] = _USED * (stop - first)

    def _give_back(self, mapping: mmap.mmap, start: int, end: int) -> bool:
        try:
            mapping.madvise(mmap.MADV_REMOVE, start, end - start)  # MADV_DONTNEED would only unmap the pages
        except OSError as error:
            # gVisor cannot make a hole in a file, but can cut off its end.
            if error.errno != errno.ENOSYS or self.blocks[end // BLOCK :].strip(_BARE):
                return False
            os.ftruncate(self._file.fileno(), start)
            os.ftruncate(self._file.fileno(), len(mapping))
        return True

    def _runs(self, state: bytes, first: int, stop: int) -> list[tuple[int, int]]:
        """The ranges of consecutive blocks in that state, among those from `first` to `stop`."""
        return [(first + run.start(), first + run.end()) for run in _RUN_OF[state].finditer(self.blocks[first:stop])]


class Depot(Protocol):
    """Holds a spare's memfd under a key, by which readers fetch it. A caller's connection is one."""

    def deposit(self, fd: int) -> int: ...
    def withdraw(self, key: int) -> None: ...


class SegmentWriter:
    """The sender's side of a segment. Any thread may use it. With no `depot` it has no spares, and waits instead."""

    def __init__(self, fd: int, depot: Depot | None = None) -> None:
        self._depot = depot
        self._patience = None if depot is None else _PATIENCE
        self._spare_sizes: dict[int, int] = {}  # by slot
        self._trimmed_at = time.monotonic()
        self._allocator = Allocator()
        self._memory = _Memory(fd)
        self._lock = StateLock("an allocation", self._allocator.mend)  # guards the allocator and the memory

    def allocate(self, size: int) -> tuple[int, Bytes]:
        """A new slot and its bytes. It raises `MemoryError` if there is no memory for them."""
        try:
            return self._lock.run(self._allocate, size, patience=self._patience)
        except (Reentered, Taken):
            if self._depot is None:
                raise
        with closing(_Memory(fd := create_memfd("gpupool-spare"))) as spare:
            memory, slot = spare.writable(0, size), -self._depot.deposit(fd)
        self._spare_sizes[slot] = size
        return slot, memory

    def free(self, slots: list[int]) -> None:
        """Frees the slots without ever waiting. It empties the list, so that freeing that again does no harm."""
        if slots:
            self._lock.post(partial(self._free, slots))

    def size_of(self, slots: Iterable[int]) -> int:
        size = 0
        for slot in slots:
            size += self._allocator.sizes[slot] if slot >= 0 else self._spare_sizes[slot]
        return size

    @property
    def has_pages(self) -> bool:
        """Whether the segment holds any memory. While it does, `trim` should be called every `TRIM_INTERVAL`."""
        return self._memory.mapping is not None and bool(self._memory.blocks)

    def trim(self) -> None:
        """Gives back the pages that a whole interval has not needed. It is cheap when called more often."""
        if time.monotonic() - self._trimmed_at >= TRIM_INTERVAL:
            self._trimmed_at = time.monotonic()
            self._lock.post(partial(self._memory.sweep, self._allocator))

    def close(self) -> None:
        """Closes the segment without taking the lock, so that a forked child can do it."""
        self._memory.close()

    def _allocate(self, size: int) -> tuple[int, Bytes]:
        slot = self._allocator.allocate(size)
        try:
            return slot, self._memory.writable(slot, slot + size)
        except BaseException:
            self._allocator.free(slot)
            raise

    def _free(self, slots: list[int]) -> None:
        while slots:
            if (slot := slots.pop()) >= 0:
                self._allocator.free(slot)
            elif self._depot is not None:
                del self._spare_sizes[slot]
                self._depot.withdraw(-slot)


class SegmentReader:
    """Another process's segment, read-only."""

    def __init__(self, fd: int, get_spare: Callable[[int], "SegmentReader"] | None = None) -> None:
        self._file = open(fd, "rb", buffering=0)  # noqa: SIM115 (closed by `close`)
        self._get_spare = get_spare
        self._bytes = _NO_BYTES

    def view(self, slot: int, size: int) -> Bytes:
        if slot < 0 and self._get_spare is not None:
            return self._get_spare(-slot).view(0, size)
        if slot + size > len(mapped := self._bytes):  # the segment has grown since it was mapped
            with naming_limits():
                self._bytes = mapped = np.frombuffer(mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        return mapped[slot : slot + size]

    def close(self) -> None:
        self._file.close()
        self._bytes = _NO_BYTES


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

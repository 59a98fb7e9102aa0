"""The memory behind a segment: which of its blocks have pages, and which have gone unused long enough to lose them.

- A block has its pages before it is written to, as a write that finds no memory raises SIGBUS.
- A free block keeps them for one whole sweep, because fresh pages cost more than the copy that fills them.
"""

import errno
import mmap
import os
import re
from collections.abc import Iterable

from gpupool.protocol.host import require_memory

BLOCK = max(64 << 10, mmap.PAGESIZE)

_BARE, _IDLE, _USED = b"\0", b"\1", b"\2"  # a block has no pages, or was not used since the last sweep, or was
_AGED = bytes.maketrans(_USED, _IDLE)
_RUNS = {state: re.compile(state + b"+") for state in (_BARE, _IDLE)}


class Backing:
    """One thread at a time may use it."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._blocks = bytearray()  # the state of each, up to the last that has pages

    @property
    def has_pages(self) -> bool:
        return bool(self._blocks)

    def use(self, start: int, end: int) -> None:
        """Gives these bytes their pages, or raises `MemoryError` or `OSError`."""
        blocks, first, stop = self._blocks, start // BLOCK, -(-end // BLOCK)
        if blocks.count(_USED, first, stop) == stop - first:
            return
        if stop > len(blocks):
            blocks += _BARE * (stop - len(blocks))
        if bare := blocks.count(_BARE, first, stop):
            require_memory(bare * BLOCK)
            for low, high in self._runs(_BARE, first, stop):
                os.posix_fallocate(self._fd, low * BLOCK, (high - low) * BLOCK)
        blocks[first:stop] = _USED * (stop - first)

    def sweep(self, mapping: mmap.mmap, free: Iterable[tuple[int, int]]) -> None:
        """Gives back the blocks within the `free` ranges that have not been used since the last sweep."""
        blocks = self._blocks
        for start, end in free:
            first, stop = -(-start // BLOCK), end // BLOCK
            for low, high in self._runs(_IDLE, first, stop):
                if self._give_back(mapping, low * BLOCK, high * BLOCK):
                    blocks[low:high] = _BARE * (high - low)
            blocks[first:stop] = blocks[first:stop].translate(_AGED)
        del blocks[len(blocks.rstrip(_BARE)) :]

    def _runs(self, state: bytes, first: int, stop: int) -> list[tuple[int, int]]:
        return [(first + run.start(), first + run.end()) for run in _RUNS[state].finditer(self._blocks[first:stop])]

    def _give_back(self, mapping: mmap.mmap, start: int, end: int) -> bool:
        try:
            mapping.madvise(mmap.MADV_REMOVE, start, end - start)  # MADV_DONTNEED would only unmap the pages
        except OSError as error:
            # gVisor cannot make a hole in a file, but can cut off its end.
            if error.errno != errno.ENOSYS or self._blocks[end // BLOCK :].strip(_BARE):
                return False
            os.ftruncate(self._fd, start)
            os.ftruncate(self._fd, len(mapping))
        return True

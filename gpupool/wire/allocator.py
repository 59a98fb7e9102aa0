"""Hands out slots in a range of bytes. It does no I/O.

The lowest gap that fits is always used, so steady traffic reuses the same warm pages and the top of the
range falls free.
"""

from bisect import bisect

ALIGNMENT = 64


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

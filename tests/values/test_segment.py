import errno
import mmap
import os
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.protocol.host import create_memfd
from gpupool.values import segment
from gpupool.values.segment import ALIGNMENT, BLOCK, Allocator, SegmentWriter, aligned

MB = 1 << 20


class WithoutHoles(mmap.mmap):
    """A mapping as gVisor gives it."""

    def madvise(self, *_):
        raise OSError(errno.ENOSYS, "Function not implemented")


class Segment:
    def __init__(self):
        self.fd = create_memfd("test")
        self.writer = SegmentWriter(self.fd)

    def fill(self, size, value):
        slot, memory = self.writer.allocate(size)
        assert self.held() >= size
        memory[:] = value
        return slot, memory

    def held(self):
        return os.fstat(self.fd).st_blocks * 512

    def held_after(self, trims):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(segment, "TRIM_INTERVAL", 0)
            for _ in range(trims):
                self.writer.trim()
        return self.held()


@pytest.fixture
def shared():
    shared = Segment()
    yield shared
    shared.writer.close()


def test_pages_go_back_below_a_slot_that_is_in_use(shared):
    (low, _), (high, memory) = shared.fill(20 * MB, 1), shared.fill(MB, 2)
    shared.writer.free([low])
    assert shared.held_after(trims=1) == 21 * MB
    assert shared.held_after(trims=1) == MB and (memory == 2).all()
    shared.writer.free([high])
    assert shared.held_after(trims=2) == 0 and not shared.writer.has_pages


def test_a_value_that_is_refused_leaves_nothing_to_sweep(shared):
    with pytest.raises(MemoryError, match="is free"):
        shared.writer.allocate(10**13)
    assert not shared.writer.has_pages


def test_pages_that_keep_being_used_stay(shared):
    for _ in range(4):
        shared.writer.free([shared.fill(MB, 1)[0]])
        assert shared.held_after(trims=1) == MB


def test_without_holes_the_end_still_goes_back(shared, monkeypatch):
    monkeypatch.setattr(mmap, "mmap", WithoutHoles)
    (low, _), (_, memory), (high, _) = shared.fill(MB, 1), shared.fill(MB, 2), shared.fill(20 * MB, 3)
    shared.writer.free([low, high])
    assert shared.held_after(trims=2) == 2 * MB and (memory == 2).all()
    assert (shared.fill(30 * MB, 4)[1] == 4).all()


@given(st.lists(st.tuples(st.sampled_from(["fill", "fill", "free", "trim"]), st.integers(1, 4 * BLOCK)), max_size=40))
def test_trimming_spares_every_slot_and_keeps_no_other_block(steps):
    shared, live = Segment(), {}
    for value, (step, number) in enumerate(steps, 1):
        if step == "fill":
            slot, memory = shared.fill(number, value)
            live[slot] = memory, value
        elif step == "trim":
            shared.held_after(trims=1)
        elif live:
            shared.writer.free([slot := list(live)[number % len(live)]])
            del live[slot]
    blocks = {n for slot, (memory, _) in live.items() for n in range(slot // BLOCK, -(-(slot + len(memory)) // BLOCK))}
    assert shared.held_after(trims=2) == len(blocks) * BLOCK
    assert all((memory == value).all() for memory, value in live.values())
    shared.writer.close()


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3000)), max_size=80))
def test_slots_never_overlap_and_take_the_lowest_gap(steps):
    allocator, live = Allocator(), {}
    for frees, number in steps:
        if frees and live:
            slot = sorted(live)[number % len(live)]
            allocator.free(slot)
            del live[slot]
        else:
            size = aligned(max(number, 1))
            starts = [0, *sorted(live.values())]
            lowest = next(s for s in starts if all(end <= s or s + size <= start for start, end in live.items()))
            assert allocator.allocate(number) == lowest
            assert lowest % ALIGNMENT == 0
            live[lowest] = lowest + size
        assert all(end <= start for (_, end), (start, _) in pairwise(sorted(live.items())))
        assert allocator.top == max(live.values(), default=0)

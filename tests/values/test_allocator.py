from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from gpupool.values.segment import ALIGNMENT, Allocator, aligned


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

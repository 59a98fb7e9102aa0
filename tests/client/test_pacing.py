"""How large a map's chunks are, and how far it reads ahead. No pool runs, and no clock is read."""

import pytest

from gpupool.client.pacing import BatchPacing, Budget, Chunk, Flow, Pacing
from gpupool.protocol.messages import MAX_CHUNK, Resume
from tests.support.memory import MB, limit_free_memory

WORKERS = 2
SHARE = 32  # megabytes: a quarter of what is free


@pytest.fixture(autouse=True)
def scarce(monkeypatch, tmp_path):
    limit_free_memory(monkeypatch, tmp_path, 4 * SHARE * MB)


def under_way(chunks, items=1):
    return dict.fromkeys(range(chunks), items)


def pacing_of(flow, total=None, chunksize=None, max_pending=1000, is_session=False):
    return Pacing(flow, WORKERS, max_pending, total, chunksize, is_session)


def chunk_sizes(count, seconds, result_bytes=8, total=None):
    """The sizes of a map's first chunks, if its workers are busy and each of its items costs the same."""
    flow, sizes = Flow(is_lazy=False, calls=under_way(WORKERS)), []
    pacing = pacing_of(flow, total)
    while len(sizes) < count and flow.read != total:
        flow.read, flow.unsent = flow.read + 1, Chunk([b""])
        sizes.append(size := 1 + pacing.lacking())
        flow.read += size - 1
        pacing.observe(size, size * seconds, size * result_bytes)
    return sizes


@pytest.mark.parametrize(
    ("seconds", "result_bytes", "sizes"),
    [
        (1e-7, 8, [1, 8, 64, 512, MAX_CHUNK, MAX_CHUNK]),
        (1 / 8192, 8, [1, 8, 64, 81, 81, 81]),
        (0.02, 8, [1] * 6),
        (1e-7, MB, [1, 4, 4, 4, 4, 4]),
    ],
    ids=["quick", "10 ms of items", "slow", "large results"],
)
def test_chunks_grow_until_they_are_long_or_large(seconds, result_bytes, sizes):
    assert chunk_sizes(6, seconds, result_bytes) == sizes


def test_chunks_shrink_towards_a_known_end():
    sizes = chunk_sizes(1000, 1e-7, total=10_000)
    from_the_peak = sizes[sizes.index(MAX_CHUNK) :]
    assert (sum(sizes), sizes[-4:]) == (10_000, [1] * 4)
    assert from_the_peak == sorted(from_the_peak, reverse=True)


def test_a_chunk_goes_at_once_if_a_worker_has_none_or_its_arguments_are_large():
    flow = Flow(is_lazy=False, read=1, unsent=Chunk([b""]), calls=under_way(WORKERS))
    pacing = pacing_of(flow)
    pacing.observe(1, 1e-7, 8)
    assert pacing.lacking() == 7
    for large in (Chunk([b""], message_bytes=MB), Chunk([b""], stored_bytes=4 * MB)):
        flow.unsent = large
        assert pacing.lacking() == 0
    flow.unsent, flow.calls = Chunk([b""]), under_way(WORKERS - 1)
    assert pacing.lacking() == 0


def test_a_given_chunksize_is_kept_unless_its_results_would_be_too_large():
    pacing = pacing_of(Flow(is_lazy=False, read=103, unsent=Chunk([b""] * 3)), chunksize=100)
    assert pacing.lacking() == 97
    pacing.observe(100, 100.0, 100 * MB)
    assert pacing.lacking() == 8 - 3


@pytest.mark.parametrize(("options", "most"), [({}, 6), ({"is_session": True}, 10), ({"max_pending": 1}, 3)])
def test_only_a_few_chunks_are_under_way(options, most):
    rooms = [pacing_of(Flow(is_lazy=False, calls=under_way(count)), **options).room() for count in (most - 1, most)]
    assert rooms == [MAX_CHUNK, 0]


@pytest.mark.parametrize(("taken", "ahead"), [(0, 32), (500, 500), (100_000, 6 * MAX_CHUNK)])
def test_a_lazy_map_reads_further_ahead_as_more_is_taken(taken, ahead):
    flow = Flow(is_lazy=True, taken=taken, read=taken + ahead - 5)
    pacing = pacing_of(flow)
    pacing.observe(MAX_CHUNK, 1e-4, 8)
    assert pacing.room() == 5


def test_large_items_are_bounded_by_memory_but_one_that_is_awaited_always_goes():
    budget = Budget(Flow(is_lazy=True), WORKERS)
    budget.observe_arguments(MB), budget.observe_results(3 * MB)
    assert [budget.spare(count, is_awaited=False) for count in (0, 5, 9)] == [SHARE // 4, 3, 0]
    budget.observe_results(2 * SHARE * MB)
    assert [budget.spare(*case) for case in ((0, False), (0, True), (1, True))] == [0, 1, 0]


def test_items_that_were_set_aside_go_before_new_ones_and_as_far_as_they_fit():
    flow = Flow(is_lazy=True, read=100, calls=under_way(1, items=100), aside=100)
    pacing = pacing_of(flow)
    pacing.budget.observe_results(MB)
    assert (pacing.room(), pacing.budget.resumption(7, is_awaited=False)) == (0, Resume(7, SHARE, 4))
    flow.aside -= SHARE
    assert pacing.budget.resumption(7, is_awaited=False) is None


@pytest.mark.parametrize(("result_bytes", "window"), [(None, 16), (100, 32 * 16), (MB, 2 * 16), (100 * MB, 16)])
def test_a_window_is_as_many_whole_batches_as_their_results_allow(result_bytes, window):
    flow = Flow(is_lazy=True)
    pacing = BatchPacing(flow, Budget(flow, WORKERS), WORKERS, 16)
    if result_bytes:
        pacing.observe(result_bytes)
    assert [pacing.is_full(items, items, 0) for items in (window - 1, window)] == [False, True]


def test_a_batched_map_reads_one_batch_for_each_worker_until_it_has_seen_results():
    flow = Flow(is_lazy=True, read=WORKERS * 16)
    pacing = BatchPacing(flow, Budget(flow, WORKERS), WORKERS, 16)
    assert not pacing.has_room()
    pacing.observe(100)
    assert pacing.has_room()

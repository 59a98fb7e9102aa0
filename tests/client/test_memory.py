import asyncio
import contextlib
import gc
import pickle
import random
import signal
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count, islice

import numpy as np
import pytest

import gpupool
from gpupool.client.connection import backlog
from tests.support.memory import MB, completed_at_rest, limit_free_memory
from tests.support.processes import Gate, pool_pids, wait_until, wait_until_at_rest, wait_until_gone

SHARE = 32  # megabytes: a quarter of what is free


@pytest.fixture
def scarce(monkeypatch, tmp_path):
    limit_free_memory(monkeypatch, tmp_path, 4 * SHARE * MB)


@pytest.fixture
def gate(pool, tmp_path):
    """Keeps both workers busy."""
    gate = Gate(tmp_path)
    held = [pool.submit(gate) for _ in range(2)]
    gate.arrived(2)
    yield gate
    gate.open()
    for future in held:
        future.result()


def grow(n, after=0):
    return np.full(1 if n < after else MB // 8, n)


class Grower:
    def one(self, n):
        return grow(n)

    @gpupool.batched(max_batch=8)
    def many(self, numbers):
        return [grow(n, after=4000) for n in numbers]


# Maps

# What each of two workers has begun before the size is known: two slices, and one that crosses the word to stop.
UNFORESEEN = 2 * 3 * 9


@pytest.mark.parametrize(("chunksize", "after"), [(None, 0), (None, 5000), (200, 0), (200, 5000)])
@pytest.mark.parametrize("in_order", [True, False])
def test_unread_results_are_bounded_in_bytes(pool, scarce, chunksize, after, in_order):
    before, imap = pool.stats().completed, pool.imap if in_order else pool.imap_unordered
    with closing(imap(partial(grow, after=after), range(after + 400), chunksize)) as results:
        seen = [int(result[0]) for result in islice(results, after + 1)]
        assert completed_at_rest(pool) - before - len(seen) <= 2 * SHARE + UNFORESEEN
        seen += [int(result[0]) for result in results]
    assert (seen if in_order else sorted(seen)) == list(range(after + 400))


def test_a_batched_map_is_bounded_when_its_results_grow(pool, scarce):
    before, grower = pool.stats().completed, pool.load(Grower)
    with closing(gpupool.imap(grower.many, range(4600))) as results:
        seen = [int(result[0]) for result in islice(results, 4001)]
        assert completed_at_rest(pool) - before - len(seen) <= 2 * SHARE + UNFORESEEN
        seen += [int(result[0]) for result in results]
    assert seen == list(range(4600))


def test_the_arguments_of_a_map_are_bounded_too(pool, scarce, gate):
    read = count()
    with closing(pool.imap(len, (np.zeros(16 * MB, np.uint8) for _ in islice(read, 12)))) as results:
        wait_until_at_rest()
        assert next(read) <= 3
        gate.open()
        assert list(results) == [16 * MB] * 12


def test_items_larger_than_the_bound_still_pass_one_by_one(pool, scarce):
    assert list(pool.imap(len, [np.zeros(40 * MB, np.uint8)] * 3)) == [40 * MB] * 3
    assert list(map(len, pool.imap(partial(np.zeros, dtype=np.uint8), [40 * MB] * 5, 5))) == [40 * MB] * 5


def test_a_paused_map_holds_up_neither_unload_nor_join(scarce):
    with gpupool.Pool(1, devices="cpu") as pool:
        grower = pool.load(Grower)
        batches, chunks = gpupool.imap(grower.many, range(4600)), pool.imap(grow, range(150), 150)
        assert len(list(islice(batches, 4001))) == 4001
        completed_at_rest(pool)
        assert pool.stats().queued > 100
        pool.unload(grower)
        batches.close()
        pool.close()
        pool.join()
        assert [result[0] for result in chunks] == list(range(150))


def test_an_imap_that_an_error_has_left_is_dropped_without_the_collector(pool):
    results = pool.imap(lambda n: 1 / n, range(10_000))
    dropped = weakref.ref(results)
    with contextlib.suppress(ZeroDivisionError):
        next(results)
    del results
    assert dropped() is None


def test_a_closed_imap_keeps_no_results(pool, tmp_path):
    gate = Gate(tmp_path)
    tracemalloc.start()
    try:
        results = pool.imap(lambda n: bytes(MB) if n else gate(), range(30))
        wait_until(lambda: tracemalloc.get_traced_memory()[0] > 10 * MB)
        results.close()
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 3 * MB)
    finally:
        tracemalloc.stop()
        gate.open()


def test_a_paused_imap_lets_idle_workers_exit_and_then_goes_on(scarce):
    with gpupool.Pool(1, devices="cpu", idle_timeout=0.2) as pool:
        results = pool.imap(grow, range(150), 150)
        wait_until(lambda: pool.stats().queued and not pool.stats().workers)
        assert [result[0] for result in results] == list(range(150))


class Resizer:
    """An item is its number, the size of its result, and ballast. A negative size raises."""

    def one(self, item):
        return item[0], bytes(item[1])

    @gpupool.batched(max_batch=8, length=lambda item: item[0] * 7 % 11)
    def many(self, items):
        return list(map(self.one, items))


@pytest.mark.parametrize("seed", range(12))
def test_a_map_short_of_credit_answers_every_item_whatever_the_sizes(pool, monkeypatch, tmp_path, seed):
    limit_free_memory(monkeypatch, tmp_path, 64 * MB)
    draw, resizer, items = random.Random(seed), pool.load(Resizer), []
    for _ in range(8):
        result, ballast = draw.choice([(0, 0), (0, 0), (20_000, 0), (MB, 0), (0, MB), (2 * MB, 20_000)])
        for _ in range(draw.randrange(1, 30 if result + ballast >= MB else 600)):
            is_unsendable, raises = draw.random() < 0.01, draw.random() < 0.01
            items.append((len(items), -1 if raises else result, threading.Lock() if is_unsendable else bytes(ballast)))
    source, way = draw.choice([list, iter])(items), ["batched", "pinned", "imap", "imap_unordered"][seed % 4]
    with gpupool.pinned(resizer) as pinned:
        if way in ("batched", "pinned"):
            results = gpupool.imap(resizer.many if way == "batched" else pinned.one, source, return_exceptions=True)
        else:
            results = getattr(pool, way)(Resizer().one, source, draw.choice([None, 3, 500]), return_exceptions=True)
        outcomes = (time.sleep(0.05 * (draw.random() < 0.005)) or results.next(20) for _ in items)
        found = [(each[0], len(each[1])) for each in outcomes if not isinstance(each, Exception)]
        assert list(results) == []
    wanted = [(number, size) for number, size, ballast in items if size >= 0 and type(ballast) is bytes]
    assert (sorted(found) if way == "imap_unordered" else found) == wanted


# Single calls


def submit_until_refused(pool, argument):
    futures = []
    with pytest.raises(gpupool.Overloaded, match="share of the free memory"):
        while len(futures) < 20_000:
            futures.append(pool.submit(len, argument))
    return futures


def test_single_calls_wait_for_room_while_earlier_ones_drain(pool, scarce, gate):
    futures = []
    with ThreadPoolExecutor(1) as thread:
        submitting = thread.submit(lambda: futures.extend(pool.submit(len, bytes(MB)) for _ in range(100)))
        wait_until(lambda: len(futures) >= SHARE - 1)
        wait_until_at_rest()
        assert len(futures) < 1.5 * SHARE
        gate.open()
        submitting.result()
    assert [future.result() for future in futures] == [MB] * 100


@pytest.mark.parametrize("size", [7000, MB])
def test_a_call_is_refused_when_nothing_drains(pool, scarce, gate, monkeypatch, size):
    monkeypatch.setattr(backlog, "PATIENCE", 0.1)
    futures = submit_until_refused(pool, bytes(size))
    assert 0.6 * SHARE * MB < len(futures) * size < 1.5 * SHARE * MB
    gate.open()
    assert {future.result() for future in futures} == {size}
    assert pool.apply(len, [bytes(size)]) == size


def test_the_wait_for_room_ends_at_the_queue_timeout(pool, scarce, tmp_path, monkeypatch):
    measure, gate = gpupool.options(pool.load(partial, len), queue_timeout=0.05), Gate(tmp_path)
    futures = [pool.submit(gate) for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(backlog, "PATIENCE", 0)
        futures += submit_until_refused(pool, bytes(MB))
    for call in (partial(gpupool.submit, measure, b""), lambda: asyncio.run(gpupool.acall(measure, b""))):
        with pytest.raises(gpupool.Overloaded, match="free memory, and this one has waited past its queue_timeout"):
            call()
    gate.open()
    assert futures[-1].result() == MB


def hold(data):
    time.sleep(0.005)
    return len(data)


def in_del(action):
    class Doomed:
        def __del__(self):
            action()

    Doomed()


def in_finalize(action):
    weakref.finalize(set(), action)


def in_a_dropped_generator(action):
    def generator():
        try:
            yield
        finally:
            action()

    next(generator())


def in_a_signal_handler(action):
    before = signal.signal(signal.SIGUSR1, lambda *_: action())
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def in_a_weakref_callback(action):
    doomed = set()
    reference = weakref.ref(doomed, lambda _: action())
    del doomed
    assert reference() is None


@pytest.mark.parametrize(
    "place", [in_del, in_finalize, in_a_weakref_callback, in_a_dropped_generator, in_a_signal_handler]
)
def test_code_that_cuts_in_waits_for_room_too(pool, scarce, gate, place):
    futures = []

    def open_when_full():
        try:
            wait_until(lambda: len(futures) >= SHARE - 1 and pool._link.connection().backlog._full_since)
            return len(futures)
        finally:
            gate.open()

    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(open_when_full)
        place(lambda: futures.extend(pool.submit(len, bytes(MB)) for _ in range(100)))
    assert held.result() < 1.5 * SHARE
    assert [future.result() for future in futures] == [MB] * 100


def test_a_callback_waits_for_room_too(pool, scarce):
    futures = []
    calling_back = pool.apply_async(
        int, callback=lambda _: futures.extend(pool.submit(hold, bytes(MB)) for _ in range(150))
    )
    calling_back.get()
    assert [future.result() for future in futures] == [MB] * 150


def test_an_event_loop_gets_twice_the_share_and_is_then_refused(pool, scarce, gate):
    async def main():
        return submit_until_refused(pool, bytes(MB))

    futures = asyncio.run(main())
    assert 1.5 * SHARE < len(futures) <= 4 * SHARE
    gate.open()
    assert {future.result() for future in futures} == {MB}


def test_tasks_await_room_and_their_loop_runs_on(pool, scarce, tmp_path):
    measure, gate = pool.load(partial, len), Gate(tmp_path)

    async def main():
        held = [pool.submit(gate) for _ in range(2)]
        calls = asyncio.gather(*(gpupool.acall(measure, bytes(MB)) for _ in range(200)))
        await asyncio.to_thread(wait_until_at_rest)
        queued = pool.stats().queued
        gate.open()
        return queued, await calls, [future.result() for future in held]

    queued, results, _ = asyncio.run(main())
    assert SHARE - 2 <= queued < 1.5 * SHARE and results == [MB] * 200


# Lifetimes


def test_a_resident_goes_with_its_last_handle_once_its_calls_have_ended(pool, tmp_path):
    gc.collect()
    before = len(pool.stats().residents)
    handle, gate = pool.load(Grower), Gate(tmp_path)
    method, future = handle.one, gpupool.submit(pool.load(partial, gate))
    del handle
    gate.arrived()
    assert len(pool.stats().residents) == before + 2
    gate.open()
    assert future.result() is None and method(3)[0] == 3
    wait_until(lambda: len(pool.stats().residents) == before + 1)
    del method
    wait_until(lambda: len(pool.stats().residents) == before)


def test_a_resident_stays_once_its_handle_has_been_pickled(pool):
    pickled = pickle.dumps(pool.load(Grower))
    for _ in range(2):
        assert pickle.loads(pickled).one(3)[0] == 3


def test_a_resident_stays_for_a_forked_child(scripts):
    source = """
        import os, gpupool
        with gpupool.Pool(1, devices="cpu") as pool:
            handle, (reader, writer) = pool.load(list, "abc"), os.pipe()
            if not os.fork():
                os.read(reader, 1)
                print(handle.index("c"), flush=True)
                os._exit(0)
            del handle
            pool.stats()
            os.write(writer, b".")
            os.wait()
        """
    assert scripts.run(source) == ["2"]


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


def test_a_pool_whose_map_raised_ends_with_its_last_reference(no_collections):
    pool = gpupool.Pool(1, devices="cpu")
    pids = pool_pids(pool)
    try:  # noqa: SIM105
        pool.map(int, ["x"])
    except ValueError:
        pass
    del pool
    wait_until_gone(pids)


def test_a_new_pool_ends_one_that_only_a_cycle_refers_to(no_collections):
    cycle = [gpupool.Pool(1, devices="cpu")]
    cycle.append(cycle)
    pids = pool_pids(cycle[0])
    del cycle
    with gpupool.Pool(1, devices="cpu"):
        wait_until_gone(pids)


def test_neither_side_keeps_every_value_that_a_global_has_had(scripts):
    source = """
        import gpupool
        from gpupool.protocol.host import private_memory
        def size(): return len(data)
        with gpupool.Pool(1, devices="cpu") as pool:
            before = private_memory(), pool.apply(private_memory)
            for n in range(8):
                data = (chr(n) if n % 2 else bytes([n])) * (20 << 20)
                pool.apply(size)
            del data
            pool.apply(int)
            print(private_memory() - before[0] < 70 << 20, pool.apply(private_memory) - before[1] < 110 << 20)
        """
    assert scripts.run(source) == ["True True"]

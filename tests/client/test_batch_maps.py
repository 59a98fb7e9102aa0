"""Maps that make their own batches, and single calls that travel together."""

import asyncio
import os
import queue
import threading
from unittest import mock

import numpy as np
import pytest

import gpupool
from gpupool import Batching
from gpupool.protocol import messages as m
from gpupool.protocol import zeromq
from tests.support import models
from tests.support.processes import map_threads, shared_bytes, wait_until

LOOK_UP = "g (int64[N,L] ids) => (float[N,L] found) <float[4] table = {0, 1, 10, 100}> { found = Gather(table, ids) }"
TABLE = np.array([0, 1, 10, 100], "f4")


@pytest.fixture(scope="module")
def session(pool):
    return pool.session(models.model_bytes(LOOK_UP), batching=Batching(16, pad={"ids": 0}))


def ragged(count):
    draw = np.random.default_rng(count)
    return [{"ids": draw.integers(4, size=(1 + n % 7 // 6, draw.integers(1, 12)))} for n in range(count)]


def expected(feeds):
    return [TABLE[feed["ids"]].tolist() for feed in feeds]


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("kind", [list, iter])
def test_a_batch_is_one_item_and_its_results_are_copies_in_order(pool, session, kind):
    feeds, before = ragged(1500), pool.stats()
    results = [found for (found,) in session.map(kind(feeds))]
    assert [found.tolist() for found in results] == expected(feeds)
    assert all(len(found.base or ()) <= found.nbytes and found.flags.writeable for found in results)
    after = pool.stats()
    assert (after.batches.count - before.batches.count < 500, after.completed - before.completed) == (True, 1500)


def test_a_bad_feed_fails_alone(pool, session):
    feeds, before = ragged(200), pool.stats()
    bad = {17: {"ids": np.array([[9]])}, 18: {"ids": np.ones((1, 3))}, 90: {}, 91: None, 150: {"ids": threading.Lock()}}
    results = list(session.map([bad.get(n, feed) for n, feed in enumerate(feeds)], return_exceptions=True))
    assert {n for n, result in enumerate(results) if isinstance(result, Exception)} == bad.keys()
    assert "out of data bounds" in str(results[17])
    assert all(results[n][0].tolist() == each for n, each in enumerate(expected(feeds)) if n not in bad)
    assert (pool.stats().completed - before.completed, pool.stats().failed - before.failed) == (199, 0)


def test_an_input_may_fill_the_same_array_for_each_item(session):
    def refilling(feed={"ids": np.zeros((1, 3), "i8")}):  # noqa: B006, B008
        for n in range(300):
            feed["ids"][:] = n % 4
            yield feed

    assert [found[0, 0] for (found,) in session.map(refilling())] == [TABLE[n % 4] for n in range(300)]


@pytest.mark.parametrize("burst", [1, 5, 40])
def test_an_input_that_waits_for_results_is_never_held_back(session, burst):
    feeds, inbox = ragged(burst), queue.SimpleQueue()
    results = session.map(iter(inbox.get, None))
    for _ in range(5):
        for feed in feeds:
            inbox.put(feed)
        assert [results.next(20)[0].tolist() for _ in feeds] == expected(feeds)
    inbox.put(None)
    assert not list(results)


def test_an_input_that_fails_gives_the_earlier_results_first(session):
    def failing():
        yield from ragged(50)
        raise KeyError("planted")

    results = session.map(failing())
    assert [next(results)[0].tolist() for _ in range(50)] == expected(ragged(50))
    with pytest.raises(KeyError, match="planted"):
        next(results)


class Summer:
    @gpupool.batched(8)
    def __call__(self, items):
        if any(isinstance(item, str) for item in items):
            os._exit(1)
        return [threading.Lock() if item is None else (item.sum(), len(items)) for item in items]


def test_an_item_that_kills_its_worker_or_whose_result_cannot_be_sent_fails_alone(pool):
    items = [{20: "crash", 33: None}.get(n, np.full(3000, n)) for n in range(60)]
    results = list(gpupool.imap(pool.load(Summer), items, return_exceptions=True))
    assert [type(results.pop(n)).__name__ for n in (33, 20)] == ["MaybeEncodingError", "WorkerLost"]
    assert [total for total, _ in results] == [3000 * n for n in range(60) if n not in (20, 33)]
    assert max(size for _, size in results) == 8


def test_a_closed_map_of_an_endless_input_leaves_no_slot_and_no_thread():
    with gpupool.Pool(1, devices="cpu") as pool:
        results = gpupool.imap(pool.load(Summer), (np.ones(3000) for _ in iter(int, 1)))
        assert [next(results)[0] for _ in range(100)] == [3000] * 100
        assert map_threads() >= 2
        results.close()
        wait_until(lambda: not map_threads())
        wait_until(lambda: not shared_bytes(pool))


def test_a_map_whose_pool_ends_says_so_whatever_it_had_yet_to_send():
    with gpupool.Pool(1, devices="cpu") as pool:
        results = gpupool.imap(pool.load(Summer), (np.ones(3) for _ in iter(int, 1)))
        assert [next(results)[0] for _ in range(100)] == [3] * 100
    with pytest.raises(gpupool.PoolBroken):
        list(results)


def test_calls_that_are_ready_together_share_messages_and_wake_ups(session):
    feeds = ragged(320)

    async def call_all():
        loop = asyncio.get_running_loop()
        with mock.patch.object(loop, "call_soon_threadsafe", side_effect=loop.call_soon_threadsafe) as wake:
            results = await asyncio.gather(*(gpupool.acall(session.run, None, feed) for feed in feeds))
        return [found.tolist() for (found,) in results], wake.call_count

    with spy(zeromq, "_send_from") as send:
        results, wake_ups = asyncio.run(call_all())
    assert (results, send.call_count < 40, wake_ups < 160) == (expected(feeds), True, True)


def test_a_lone_call_from_a_task_goes_before_the_loop_turns(pool, session):
    async def call_and_block():
        before = pool.stats().completed
        call = gpupool.acall(session.run, None, ragged(1)[0])
        with spy(zeromq, "_send_from") as send:
            call.send(None)
        assert any(b"Submit" in each.args[1] for each in send.call_args_list)
        wait_until(lambda: pool.stats().completed > before)
        call.close()

    asyncio.run(call_and_block())


def test_a_message_that_is_sent_again_is_acted_on_once(pool):
    send, before = zeromq._send_from, pool.stats().completed

    def send_and_interrupt(socket, data):
        sent = send(socket, data)
        if m.Submit.__name__.encode() in data and not interrupted:
            interrupted.append(data)
            raise KeyboardInterrupt
        return sent

    interrupted = []
    with mock.patch.object(zeromq, "_send_from", send_and_interrupt), pytest.raises(KeyboardInterrupt):
        pool.apply(int)
    assert pool.apply(abs, [-1]) == 1  # a repeated call would have cut this caller off
    wait_until(lambda: not (pool.stats().queued or pool.stats().running))
    assert pool.stats().completed - before <= 2

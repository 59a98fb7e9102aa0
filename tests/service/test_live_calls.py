"""Live calls beside bulk work, with real workers."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpupool
from tests.support import models
from tests.support.processes import Gate, note, notes, wait_until

# Each row takes a while, and none affects another.
SLOW = (
    "g (float[N,300,300] x) => (float[N,300,300] y) { h0 = Sin(x) "
    + " ".join(f"h{n + 1} = Erf(h{n})" for n in range(60))
    + " y = Identity(h60) }"
)


class Recorder:
    def __init__(self):
        self.seen = []

    @gpupool.batched(max_batch=16)
    def embed(self, items):
        self.seen.append(items)
        time.sleep(0.01 * len(items))
        return items

    def record(self, item):
        self.seen.append(item)

    def history(self):
        return self.seen


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module):
    with gpupool.Pool(1, devices="cpu") as pool:
        yield pool


def test_a_map_gets_short_batches_only_while_live_calls_arrive(pool):
    recorder, earlier = pool.load(Recorder), pool.stats()
    with ThreadPoolExecutor(1) as threads:
        results = threads.submit(lambda: list(gpupool.imap(recorder.embed, range(200))))
        wait_until(lambda: pool.stats().batches.count >= earlier.batches.count + 3)
        first = gpupool.submit(recorder.embed, "live")
        ended_by_then = pool.stats().batches.count - earlier.batches.count
        assert first.result() == "live"
        while not results.done():
            assert recorder.embed("live") == "live"
            time.sleep(0.03)
    assert results.result() == list(range(200))
    seen = recorder.seen
    first_live = seen.index(["live"])
    assert [len(batch) for batch in seen[:3]] == [16] * 3
    assert first_live <= ended_by_then + 2 and max(map(len, seen[first_live:])) <= 4
    assert sorted(item for batch in seen for item in batch if item != "live") == list(range(200))
    assert pool.stats().failed == earlier.failed


def test_priorities_order_single_calls_and_maps(pool, tmp_path):
    recorder, gate = pool.load(Recorder), Gate(tmp_path)
    pool.submit(gate)
    gate.arrived()
    futures = [gpupool.submit(gpupool.options(recorder.record, priority=n), n) for n in (-2, 0, 3)]
    urgent, plain = gpupool.imap(gpupool.options(recorder.record, priority=2), [2]), gpupool.imap(recorder.record, [-1])
    wait_until(lambda: pool.stats().queued == 5)
    gate.open()
    list(urgent), list(plain), [future.result() for future in futures]
    assert recorder.seen == [3, 2, 0, -1, -2]


def test_a_split_call_gives_way_to_sessions_and_to_functions(pool):
    session = pool.session(models.model_bytes(SLOW), batching=gpupool.Batching(max_batch=2))
    x = np.random.default_rng(0).random((80, 300, 300), "f4")
    (expected,) = session.run(None, {"x": x[:4]})
    large = gpupool.submit(session.run, None, {"x": x})
    wait_until(large.running)
    for _ in range(3):
        np.testing.assert_allclose(session.run(None, {"x": x[:1]})[0], expected[:1], atol=1e-5)
        assert pool.apply(abs, (-1,)) == 1
    assert not large.done()
    np.testing.assert_allclose(
        large.result()[0][[0, 1, 2, 3, 79]], [*expected, *session.run(None, {"x": x[79:]})[0]], atol=1e-5
    )


def test_queue_timeout_of_a_pool_and_of_a_method(tmp_path):
    gate, ran = Gate(tmp_path), tmp_path / "ran"
    with gpupool.Pool(1, devices="cpu", queue_timeout=0.3) as pool:
        recorder = pool.load(Recorder)
        running = pool.submit(gpupool.options(gate, queue_timeout=None), "ran long")
        gate.arrived()
        patient = gpupool.submit(gpupool.options(recorder.record, queue_timeout=None), "patient")
        mapped = pool.map_async(abs, [-1, -2])
        hurried = gpupool.imap(gpupool.options(recorder.embed, queue_timeout=0.05), range(40), return_exceptions=True)
        with pytest.raises(gpupool.Overloaded, match=r"queue_timeout of 0\.3 s"):
            pool.apply(note, (ran,))
        assert [type(result) for result in hurried] == [gpupool.Overloaded] * 40
        gate.open()
        assert (running.result(), patient.result(), mapped.get()) == ("ran long", None, [1, 2])
        assert (gpupool.options(recorder.history, queue_timeout=None)(), notes(ran)) == (["patient"], [])


@pytest.mark.parametrize(
    ("settings", "error"),
    [({"priority": 0.5}, TypeError), ({"priority": 101}, ValueError), ({"queue_timeout": 0}, ValueError)],
)
def test_a_bad_setting_is_named(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        gpupool.options(abs, **settings)

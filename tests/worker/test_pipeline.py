"""The three stages and buckets, on the CPU and on the CUDA provider over the emulated device. No real GPU."""

import json
import time
from contextlib import contextmanager

import numpy as np
import pytest

import gpupool
from gpupool import Batching
from gpupool.batching.packing import length_bucket, row_bucket
from tests.emulator import break_context
from tests.support import models
from tests.support.faults import fail
from tests.support.processes import Gate, note, notes, wait_until

HELD, ALSO_HELD, CRASH, HANG, BREAK = 100, 200, 300, 400, 500


def watch_stages(folder):
    """A pool's initializer. It notes each stage, and a call's first value can make its run wait or fail."""
    from gpupool.worker.onnx.engine import Engine
    from gpupool.worker.onnx.runs import Runs

    prepare, run = Runs.prepare, Engine.run

    def noted_prepare(self, calls):
        note(folder / "prepared", int(calls[0][1]["x"][0]))
        return prepare(self, calls)

    def noted_run(self, names, feed, *more, **options):
        note(folder / "ran", first := int(feed["x"][0]))
        if first in (HELD, ALSO_HELD):
            Gate(folder, str(first))()
        time.sleep(100 if first == HANG else 0.001)  # long enough to be worth an assistant
        fail("segfault" if first == CRASH else None)
        if first == BREAK:
            break_context(700)
        return run(self, names, feed, *more, **options)

    Runs.prepare, Engine.run = noted_prepare, noted_run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def watched(request, tmp_path, emulator):
    @contextmanager
    def watched(processes=1, threads=1, **options):
        options |= {"devices": request.param, "env": emulator.env(), "threads": threads}
        with gpupool.Pool(processes, watch_stages, [tmp_path], **options) as pool:
            yield pool, pool.session(models.add(1))
        assert set(emulator.errors()) <= ({700} if str(BREAK) in notes(tmp_path / "ran") else set())

    return watched


def feed(value):
    return {"x": np.full(20_000, value, "f4")}


def start(method, *values):
    return [gpupool.submit(method, None, feed(value)) for value in values]


def answer(outcome):
    """A run's last value, or its error's class. One from ONNX Runtime has a class of its own below RemoteError."""
    if isinstance(outcome, gpupool.RemoteError):
        return gpupool.RemoteError
    return type(outcome) if isinstance(outcome, Exception) else outcome[0][-1]


def answers(futures):
    return [answer(future.exception() or future.result()) for future in futures]


def test_the_next_call_is_prepared_and_the_last_one_answered_while_the_model_runs(watched, tmp_path):
    with watched() as (_, session):
        first, second = start(session.run, HELD, ALSO_HELD)
        wait_until(lambda: notes(tmp_path / "prepared") == ["100", "200"])
        Gate(tmp_path, "100").arrived()
        assert (notes(tmp_path / "ran"), second.running()) == (["100"], False)
        Gate(tmp_path, "100").open()
        Gate(tmp_path, "200").arrived()
        assert (answers([first]), second.running()) == ([101], True)
        Gate(tmp_path, "200").open()
        assert answers([second]) == [201]


def test_a_prepared_call_can_be_cancelled_and_waits_without_a_timeout(watched, tmp_path):
    with watched() as (_, session):
        held, cancelled = start(session.run, HELD, 1)
        wait_until(lambda: "1" in notes(tmp_path / "prepared"))
        assert cancelled.cancel()
        (patient,) = start(gpupool.options(session.run, timeout=0.5), 2)
        time.sleep(0.7)  # longer than its timeout
        Gate(tmp_path, "100").open()
        assert (answers([held, patient]), notes(tmp_path / "ran")) == ([101, 3], ["100", "2"])


def test_a_prepared_call_moves_to_a_worker_that_falls_idle(watched, tmp_path):
    with watched(2) as (_, session):
        slow, other, prepared = start(session.run, HELD, ALSO_HELD, 1)
        wait_until(lambda: "1" in notes(tmp_path / "prepared"))
        Gate(tmp_path, "200").open()
        assert (answers([other, prepared]), slow.done()) == ([201, 2], False)
        Gate(tmp_path, "100").open()
        assert (answers([slow]), notes(tmp_path / "ran").count("1")) == ([101], 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bad", "error"), [(CRASH, gpupool.WorkerLost), (HANG, gpupool.TaskTimeout), (BREAK, gpupool.RemoteError)]
)
@pytest.mark.parametrize("watched", ["cuda"], indirect=True)
def test_only_the_call_that_was_running_is_blamed(watched, bad, error):
    values = [*range(20), bad, *range(20)]
    expected = [error if value == bad else value + 1 for value in values]
    with watched(retries=0, timeout=1) as (_, session):
        assert answers(start(session.run, *values)) == expected
        assert list(map(answer, session.map(map(feed, values), return_exceptions=True))) == expected


def test_runs_overlap_only_on_the_cpu_and_never_with_a_task(watched, tmp_path):
    with watched(threads=2) as (pool, session):
        is_on_cpu = session.get_providers() == ["CPUExecutionProvider"]
        futures = start(session.run, HELD, ALSO_HELD)
        wait_until(lambda: "200" in notes(tmp_path / ("ran" if is_on_cpu else "prepared")))
        task = pool.submit(notes, tmp_path / "200.open")  # only now, or it might take its turn between the two
        assert futures[1].running() == is_on_cpu
        Gate(tmp_path, "100").open()
        assert answers(futures[:1]) == [101]
        Gate(tmp_path, "200").arrived()
        note(tmp_path / "200.open", "opened")
        assert answers(futures) == [101, 201]
        assert task.result() == ["opened"]


def test_of_runs_that_overlap_only_the_one_that_crashes_fails(tmp_path):
    with gpupool.Pool(1, watch_stages, [tmp_path], devices="cpu", threads=2, retries=0) as pool:
        futures = start(pool.session(models.add(1)).run, HELD, CRASH)
        Gate(tmp_path, "100").arrived(2)
        Gate(tmp_path, "100").open()
        assert answers(futures) == [101, gpupool.WorkerLost]


def test_a_session_runs_in_a_worker_that_gevent_has_patched():
    with gpupool.Pool(1, exec, ["from gevent import monkey; monkey.patch_all()", {}], devices="cpu") as pool:
        futures = start(pool.session(models.add(1)).run, *range(20))
        assert [answer(future.result(20)) for future in futures] == list(range(1, 21))
        assert pool.apply_async(lambda: time.sleep(0.01)).get(20) is None  # which lets any greenlet run


def test_buckets_are_few_and_waste_under_a_third():
    assert sorted({row_bucket(rows, 40) for rows in range(1, 41)}) == [1, 2, 4, 8, 12, 16, 24, 32, 40]
    assert sorted(set(map(length_bucket, range(1, 129)))) == [1, 16, 24, 32, 48, 64, 96, 128]
    assert all(length <= length_bucket(length) < 1.5 * length for length in range(16, 5000))


DOUBLE = "g (float[N,L] x) => (float[N,L] y) { y = Add(x, x) }"
# Like a table of positions, which has no room for a longer input.
UP_TO_20 = """g (float[N,L] x) => (float[N,L] y) <int64[1] zero = {0}, int64[1] twenty = {20}> {
    table = ConstantOfShape(twenty) length = Shape<start=1>(x) positions = Slice(table, zero, length)
    twice = Add(x, x) y = Add(twice, positions) }"""


def ragged(count, longest, seed=0):
    draw = np.random.default_rng(seed)
    return [{"x": draw.random((draw.integers(1, 4), draw.integers(2, longest + 1)), "f4")} for _ in range(count)]


def run_ragged(session, feeds):
    futures = [gpupool.submit(session.run, None, each) for each in feeds]
    for outputs in ([future.result() for future in futures], session.map(feeds), (session.run(None, f) for f in feeds)):
        assert [y.tolist() for (y,) in outputs] == [(2 * each["x"]).tolist() for each in feeds]


def note_shapes(log):
    """A pool's initializer. It notes the shape of each run's input."""
    from gpupool.worker.onnx.engine import Engine

    run = Engine.run

    def noted_run(self, names, feed, *more, **options):
        note(log, list(feed["x"].shape))
        return run(self, names, feed, *more, **options)

    Engine.run = noted_run


@pytest.mark.gpu
def test_a_device_sees_few_shapes_and_warmup_has_covered_them(emulator, tmp_path):
    def shapes_seen():
        shapes = [tuple(json.loads(line)) for line in notes(tmp_path / "shapes")]
        uploads = [copy.size for copy in emulator.copies() if copy.target == "device"]
        assert uploads == [4 * rows * length for rows, length in shapes]
        (tmp_path / "shapes").unlink()
        emulator.forget()
        return shapes

    with gpupool.Pool(1, note_shapes, [tmp_path / "shapes"], env=emulator.env()) as pool:
        warmup = {"x": np.ones((1, 40), "f4")}
        session = pool.session(models.model_bytes(DOUBLE), batching=Batching(8, pad={"x": 0}), warmup=warmup)
        buckets = {(rows, length) for rows in (1, 2, 4, 8) for length in (16, 24, 32, 48)}
        assert set(shapes_seen()) >= buckets
        run_ragged(session, ragged(100, 40))
        shapes_seen()
        run_ragged(session, ragged(200, 40, seed=1))
        seen = shapes_seen()
        assert sum(shape not in buckets for shape in seen) <= len(seen) / 10  # spot checks run a call as it is


@pytest.mark.gpu
def test_a_map_rounds_its_batches_up_itself_so_the_worker_merges_none_again(emulator, tmp_path):
    def forbid_merging():
        session.merger._merged = None

    with gpupool.Pool(1, note_shapes, [tmp_path / "shapes"], env=emulator.env()) as pool:
        session = pool.session(models.model_bytes(DOUBLE), batching=Batching(8, pad={"x": 0}))
        feeds = [{"x": np.full((3, 18 + n % 2), n, "f4")} for n in range(4)]
        run_ragged(session, feeds)
        pool.apply(forbid_merging)
        assert [y[0, 0] for (y,) in session.map(feeds)] == [0, 2, 4, 6]
        assert notes(tmp_path / "shapes")[-2:] == ["[8, 24]"] * 2


@pytest.mark.gpu
def test_a_length_whose_bucket_is_too_long_for_the_model_runs_as_it_is(emulator):
    with gpupool.Pool(env=emulator.env()) as pool:
        session = pool.session(models.model_bytes(UP_TO_20), batching=Batching(8, pad={"x": 0}))
        run_ragged(session, ragged(100, 20))
        assert pool.stats().batches.mean_rows > 2

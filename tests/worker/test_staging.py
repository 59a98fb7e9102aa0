"""Page-locked staging, on a simulated CUDA provider over the stand-in driver. No real GPU."""

import ctypes
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import gpupool
from gpupool.worker import cuda
from gpupool.worker.onnx import staging
from gpupool.worker.onnx.engine import Engine
from tests.support import models, simulated_cuda
from tests.support.driver import StandInDriver
from tests.support.processes import wait_until
from tests.support.simulated_cuda import locked_bytes, take_runs

FLOATS = staging.SMALLEST // 4
F4 = np.dtype("f4")


@pytest.fixture(scope="module")
def shared_driver(_driver_folder, tmp_path_factory):
    return StandInDriver(_driver_folder, tmp_path_factory.mktemp("staging") / "log")


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module, shared_driver):
    with gpupool.Pool(1, simulated_cuda.install, [1.0], env=shared_driver.env("0")) as pool:
        yield pool


@pytest.fixture
def in_worker(pool, shared_driver):
    """Runs a function in the worker, which must then have misused and kept no page-locked memory."""
    pool.apply(take_runs)
    yield pool.apply
    assert (pool.apply(lambda: (gc.collect(), locked_bytes())[1]), shared_driver.misuses()) == (0, [])


def engine_for(model, graphs=None):
    return Engine(model, gpupool.SessionOptions(), {}, graphs)


def run_staged(engine, **feed):
    return engine.run(list(engine.output_types), engine.page_locked(feed), uses_staging=True)


def test_a_shape_that_recurs_is_read_from_and_written_to_page_locked_memory(in_worker):
    def work():
        engine = engine_for(models.add(1))
        for n in range(6):
            assert (run_staged(engine, x=np.full(FLOATS + 1, n, "f4"))[0] == n + 1).all()
            run_staged(engine, x=np.ones(3, "f4"))
        return take_runs(), locked_bytes()

    runs, held = in_worker(work)
    assert [(run.locked_inputs, run.locked_outputs) for run in runs[-2:]] == [(["x"], ["y"]), ([], [])]
    assert held == 2 * 2 * staging.SMALLEST


def test_what_is_staged_already_or_is_not_numbers_stays_where_it_is(in_worker):
    def work():
        engine = engine_for(models.add(1))
        for _ in range(2):
            engine.empty((2, FLOATS), F4)
        engine.run(["y"], {"x": np.ones(1, "f4")})
        batch = engine.empty((2, FLOATS), F4)
        batch[:] = np.arange(FLOATS)
        feed = {"rows": batch[:1], "text": np.full(FLOATS, "a", object), "list": [1], "reversed": batch[:, ::-1]}
        staged = engine.page_locked(feed)
        assert staging.is_page_locked(staged["reversed"]) and np.array_equal(staged["reversed"], batch[:, ::-1])
        assert engine.empty((FLOATS,), np.dtype(object))[0] is None
        return [name for name in feed if staged[name] is feed[name]]

    assert in_worker(work) == ["rows", "text", "list"]


def test_another_thread_prepares_and_reads_while_the_device_runs(in_worker):
    def work():
        engine, sizes = engine_for(models.add(1)), random.Random(0).choices([FLOATS, FLOATS + 9, 3 * FLOATS], k=150)

        def prepare(n):
            if n % 2:
                return engine.page_locked({"x": np.full(sizes[n], n, "f4")})
            x = engine.empty((sizes[n],), F4)
            x[:] = n
            return {"x": x}

        with ThreadPoolExecutor(1) as helper:
            ahead, checks = helper.submit(prepare, 0), []
            for n in range(len(sizes) - 1):
                feed, ahead = ahead.result(), helper.submit(prepare, n + 1)
                view = engine.run(["y"], feed, uses_staging=True)[0][1:]
                checks.append(helper.submit(lambda n, view: bool((view == n + 1).all()), n, view))
        return [check.result() for check in checks], take_runs()

    checks, runs = in_worker(work)
    assert all(checks) and sum(bool(run.locked_inputs and run.locked_outputs) for run in runs) > 120


def test_outputs_that_a_task_keeps_are_plain_and_a_staged_one_outlives_its_session(in_worker):
    def work():
        first, second = engine_for(models.add(1)), gpupool.InferenceSession(models.add(2))
        kept = [second.run(None, {"x": np.full(FLOATS, n, "f4")})[0] for n in range(5)]
        for n in range(6):
            view = run_staged(first, x=np.full(FLOATS, n, "f4"))[0][5:]
        del first, second
        gc.collect()
        return [(each[0], staging.is_page_locked(each)) for each in [*kept, view]]

    assert in_worker(work) == [(2, False), (3, False), (4, False), (5, False), (6, False), (6, True)]


def test_sessions_share_the_staging_and_take_turns_on_the_device(in_worker):
    def work():
        engines, x = [engine_for(models.add(n)) for n in range(3)], np.zeros(FLOATS, "f4")
        for engine in engines * 3:
            run_staged(engine, x=x)
        held = locked_bytes()
        with ThreadPoolExecutor(3) as threads:
            return held, list(threads.map(lambda engine: run_staged(engine, x=x)[0][0], engines * 5))

    assert in_worker(work) == (2 * staging.SMALLEST, [0, 1, 2] * 5)


@pytest.mark.parametrize("declared", ["M, K", "?, ?"])
def test_an_output_whose_shape_depends_on_values_is_never_bound(in_worker, declared):
    model = models.model_bytes(f"g (float[N] x, int64[2] s) => (float[{declared}] y) {{ y = Reshape(x, s) }}")

    def work():
        engine = engine_for(model)
        shapes = [run_staged(engine, x=np.ones(FLOATS, "f4"), s=np.array([n, -1]))[0].shape[0] for n in (2, 2, 2, 4)]
        return shapes, [run.locked_outputs for run in take_runs()]

    assert in_worker(work) == ([2, 2, 2, 4], [[]] * 4)


def test_a_model_that_declares_a_wrong_shape_is_run_again_plainly(in_worker):
    model = models.model_bytes("g (float[N] x) => (float[N] y) { keep = Cast<to=9>(x) y = Compress(x, keep) }")

    def work():
        engine = engine_for(model)
        return [len(run_staged(engine, x=np.arange(n, n + FLOATS, dtype="f4"))[0]) - FLOATS for n in (1, 1, 1, 0, 1, 0)]

    assert in_worker(work) == [0, 0, 0, -1, 0, -1]


def test_a_buffer_that_a_run_has_passed_over_is_never_given_as_its_output(in_worker):
    def work():
        engine = engine_for(models.add(1))
        answers = [run_staged(engine, x=np.full(FLOATS, n, "f4"))[0][0] for n in range(3)]
        view_of, copies = engine._ort.OrtValue.ortvalue_from_numpy, []

        def elsewhere(array):
            copies.append(array.copy())
            return view_of(copies[-1])

        with mock.patch.object(engine._ort.OrtValue, "ortvalue_from_numpy", elsewhere):
            return answers + [run_staged(engine, x=np.full(FLOATS, n, "f4"))[0][0] for n in (3, 4)]

    assert in_worker(work) == [1, 2, 3, 4, 5]


def test_a_version_that_would_overrun_an_outputs_buffer_is_given_none(in_worker):
    def work():
        with mock.patch("onnxruntime.__version__", "1.31.1"):
            engine = engine_for(models.add(1))
        for _ in range(4):
            run_staged(engine, x=np.ones(FLOATS, "f4"))
        return take_runs()[-1]

    last = in_worker(work)
    assert (last.locked_inputs, last.locked_outputs) == (["x"], [])


def test_staging_is_bounded_and_stale_blocks_make_way(driver):
    def work():
        staging.MOST_BYTES = 4 * staging.SMALLEST
        engine = engine_for(models.add(1))
        kept = [run_staged(engine, x=np.full(FLOATS, n, "f4"))[0] for n in range(10)]
        assert [each[0] for each in kept] == list(range(1, 11)) and not staging.is_page_locked(kept[-1])
        del kept
        seen = [locked_bytes()]
        for staging.STALE_AFTER in (100, 0):
            seen.append(
                [staging.is_page_locked(run_staged(engine, x=np.ones(2 * FLOATS, "f4"))[0]) for _ in range(4)][-1]
            )
        return [*seen, locked_bytes()]

    with gpupool.Pool(1, simulated_cuda.install, env=driver.env("0")) as pool:
        assert pool.apply(work) == [4 * staging.SMALLEST, False, True, 4 * staging.SMALLEST]
    assert driver.misuses() == []


def test_plain_memory_serves_if_none_can_be_page_locked(driver, caplog):
    def work():
        engine = engine_for(models.add(1))
        return [run_staged(engine, x=np.full(FLOATS, n, "f4"))[0][-1] for n in range(4)]

    with gpupool.Pool(1, simulated_cuda.install, env=driver.env("0", lockable=0)) as pool:
        assert pool.apply(work) == [1, 2, 3, 4]
        wait_until(lambda: "no more memory can be page-locked" in caplog.text)


def test_the_stand_in_notices_each_misuse(driver):
    def work():
        library = ctypes.CDLL("libcuda.so.1")
        library.cuInit(0)
        library.cuMemHostAlloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(8), 0)
        address = cuda.allocate_page_locked(4096)
        library.standinBeginRun()
        library.standinUse(ctypes.c_void_p(address), ctypes.c_size_t(8), False)
        library.standinUse(ctypes.c_void_p(address), ctypes.c_size_t(8), True)
        ctypes.memset(address, 1, 1)
        cuda.free_page_locked(address)
        library.standinEndRun()
        for _ in range(2):
            cuda.free_page_locked(address)

    with gpupool.Pool(env=driver.env("0")) as pool:
        pool.apply(work)
    assert driver.misuses() == [
        "no-current-context",
        "one-buffer-for-two-uses",
        "driver-call-during-a-run",
        "free-of-a-block-in-use",
        *["changed-during-a-run"] * 2,
        "free-of-no-block",
    ]


@pytest.mark.parametrize("graphs", [False, True])
def test_a_map_goes_through_staging_which_unloading_the_session_frees(pool, in_worker, graphs):
    session = pool.session(models.add(1), graphs=graphs)
    outputs = list(session.map({"x": np.full(FLOATS * (1 + n % 2), n, "f4")} for n in range(40)))
    assert [np.unique(y).tolist() for (y,) in outputs] == [[n + 1] for n in range(40)]
    assert in_worker(locked_bytes) > 0
    if graphs:
        assert in_worker(lambda: session._engine._graphs.replays) > 0
    else:
        assert any(run.locked_inputs and run.locked_outputs for run in in_worker(take_runs))
    pool.unload(session)
    assert in_worker(locked_bytes) == 0

"""Page-locked staging, on the CUDA provider over the emulated device. No real GPU.

The device touches page-locked memory only when a run is waited for, so a block that is reused or freed too soon gives
a wrong answer or error 700.
"""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import gpupool
from gpupool.worker.onnx import staging
from gpupool.worker.onnx.engine import Engine
from tests.emulator import page_locked_bytes
from tests.support import models
from tests.support.processes import wait_until
from tests.support.wheels import STAGES_OUTPUTS, needs_cuda_graphs, needs_staged_outputs

pytestmark = pytest.mark.gpu

FLOATS = staging.SMALLEST // 4
F4 = np.dtype("f4")
LOCKED, PAGEABLE = "page-locked", "pageable"
STAGED_RUN = (LOCKED, LOCKED if STAGES_OUTPUTS else PAGEABLE)  # the memory of its input, and of its output


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module, module_emulator):
    with gpupool.Pool(env=module_emulator.env(kernel_us=1000)) as pool:
        yield pool


@pytest.fixture
def in_worker(pool, module_emulator):
    """Runs a function in the worker, which must then have made no bad call and kept no page-locked memory."""
    module_emulator.forget()
    yield pool.apply
    assert (pool.apply(lambda: (gc.collect(), page_locked_bytes())[1]), module_emulator.errors()) == (0, [])


def memory_of_runs(emulator):
    """For each run of a model with one input and one output: the kinds of host memory that it read and wrote."""
    runs, source = [], None
    for copy in emulator.copies():
        if copy.source != "device":
            source = copy.source
        elif copy.target != "device":
            runs.append((source, copy.target))
    return runs


def engine_for(model, graphs=None):
    return Engine(model, gpupool.SessionOptions(), {}, graphs)


def run_staged(engine, **feed):
    return engine.run(list(engine.output_types), engine.page_locked(feed), uses_staging=True)


def test_a_shape_that_recurs_is_read_from_and_written_to_page_locked_memory(in_worker, module_emulator):
    def work():
        engine = engine_for(models.add(1))
        for n in range(6):
            assert (run_staged(engine, x=np.full(FLOATS + 1, n, "f4"))[0] == n + 1).all()
            run_staged(engine, x=np.ones(3, "f4"))
        return page_locked_bytes()

    assert in_worker(work) == STAGED_RUN.count(LOCKED) * 2 * staging.SMALLEST
    assert memory_of_runs(module_emulator)[-2:] == [STAGED_RUN, (PAGEABLE, PAGEABLE)]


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


def test_another_thread_prepares_and_reads_while_the_device_runs(in_worker, module_emulator):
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
        return [check.result() for check in checks]

    assert all(in_worker(work)) and memory_of_runs(module_emulator).count(STAGED_RUN) > 120
    # The other thread never calls the driver, which during a capture would spoil it.
    assert len({event.thread for event in module_emulator.events("allocate", "copy", "compute", "wait")}) == 1


def test_outputs_that_a_task_keeps_are_plain_and_a_staged_one_outlives_its_session(in_worker):
    def work():
        first, second = engine_for(models.add(1)), gpupool.InferenceSession(models.add(2))
        kept = [second.run(None, {"x": np.full(FLOATS, n, "f4")})[0] for n in range(5)]
        for n in range(6):
            view = run_staged(first, x=np.full(FLOATS, n, "f4"))[0][5:]
        del first, second
        gc.collect()
        return [(each[0], staging.is_page_locked(each)) for each in [*kept, view]]

    assert in_worker(work) == [(2, False), (3, False), (4, False), (5, False), (6, False), (6, STAGES_OUTPUTS)]


def test_sessions_share_the_staging_and_take_turns_on_the_device(in_worker, module_emulator):
    def work():
        engines, x = [engine_for(models.add(n)) for n in range(3)], np.zeros(FLOATS, "f4")
        for engine in engines * 3:
            run_staged(engine, x=x)
        held = page_locked_bytes()
        with ThreadPoolExecutor(3) as threads:
            return held, list(threads.map(lambda engine: run_staged(engine, x=x)[0][0], engines * 5))

    assert in_worker(work) == (STAGED_RUN.count(LOCKED) * staging.SMALLEST, [0, 1, 2] * 5)
    copies = module_emulator.events("upload", "download")[-30:]
    assert [copy.kind for copy in copies] == ["upload", "download"] * 15
    assert len({copy.thread for copy in copies}) > 1
    # No run is queued until the device is done with the one before it.
    for download, next_upload in zip(copies[1:-1:2], copies[2::2], strict=True):
        _, end, _ = download.details
        assert next_upload.time >= float(end)


@pytest.mark.parametrize("declared", ["M, K", "?, ?"])
def test_an_output_whose_shape_depends_on_values_is_never_bound(in_worker, module_emulator, declared):
    model = models.model_bytes(f"g (float[N] x, int64[2] s) => (float[{declared}] y) {{ y = Reshape(x, s) }}")

    def work():
        engine = engine_for(model)
        return [run_staged(engine, x=np.ones(FLOATS, "f4"), s=np.array([n, -1]))[0].shape[0] for n in (2, 2, 2, 4)]

    assert in_worker(work) == [2, 2, 2, 4]
    assert [output for _, output in memory_of_runs(module_emulator)] == [PAGEABLE] * 4


def test_a_model_that_declares_a_wrong_shape_is_run_again_plainly(in_worker):
    model = models.model_bytes("""g (float[N] x) => (float[N] y) <int64[1] flat = {-1}> {
        hits = NonZero(x) places = Reshape(hits, flat) y = Gather(x, places) }""")

    def work():
        engine = engine_for(model)
        return [len(run_staged(engine, x=np.arange(n, n + FLOATS, dtype="f4"))[0]) - FLOATS for n in (1, 1, 1, 0, 1, 0)]

    assert in_worker(work) == [0, 0, 0, -1, 0, -1]


@needs_staged_outputs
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


def test_a_version_that_would_overrun_an_outputs_buffer_is_given_none(in_worker, module_emulator):
    def work():
        with mock.patch("onnxruntime.__version__", "1.31.1"):
            engine = engine_for(models.add(1))
        for _ in range(4):
            run_staged(engine, x=np.ones(FLOATS, "f4"))

    in_worker(work)
    assert memory_of_runs(module_emulator)[-1] == (LOCKED, PAGEABLE)


@needs_staged_outputs
def test_staging_is_bounded_and_stale_blocks_make_way(emulator):
    def work():
        staging.MOST_BYTES = 4 * staging.SMALLEST
        engine = engine_for(models.add(1))
        kept = [run_staged(engine, x=np.full(FLOATS, n, "f4"))[0] for n in range(10)]
        assert [each[0] for each in kept] == list(range(1, 11)) and not staging.is_page_locked(kept[-1])
        del kept
        seen = [page_locked_bytes()]
        for staging.STALE_AFTER in (100, 0):
            seen.append(
                [staging.is_page_locked(run_staged(engine, x=np.ones(2 * FLOATS, "f4"))[0]) for _ in range(4)][-1]
            )
        return [*seen, page_locked_bytes()]

    with gpupool.Pool(env=emulator.env()) as pool:
        assert pool.apply(work) == [4 * staging.SMALLEST, False, True, 4 * staging.SMALLEST]
    assert emulator.errors() == []


def test_plain_memory_serves_if_none_can_be_page_locked(emulator, caplog):
    def work():
        engine = engine_for(models.add(1))
        return [run_staged(engine, x=np.full(FLOATS, n, "f4"))[0][-1] for n in range(4)]

    with gpupool.Pool(env=emulator.env(locked_mib=0)) as pool:
        assert pool.apply(work) == [1, 2, 3, 4]
        wait_until(lambda: "no more memory can be page-locked" in caplog.text)
    assert memory_of_runs(emulator) == [(PAGEABLE, PAGEABLE)] * 4


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=needs_cuda_graphs)])
def test_a_map_goes_through_staging_which_unloading_the_session_frees(pool, in_worker, module_emulator, graphs):
    session = pool.session(models.add(1), graphs=graphs)
    outputs = list(session.map({"x": np.full(FLOATS * (1 + n % 2), n, "f4")} for n in range(40)))
    assert [np.unique(y).tolist() for (y,) in outputs] == [[n + 1] for n in range(40)]
    assert in_worker(page_locked_bytes) > 0
    assert STAGED_RUN in memory_of_runs(module_emulator)[-10:]
    assert not graphs or in_worker(lambda: session._engine._graphs.replays) > 0
    pool.unload(session)
    assert in_worker(page_locked_bytes) == 0

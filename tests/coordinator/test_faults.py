"""A crash, a hang or a broken device costs one call."""

import atexit
import ctypes
import logging
import os
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import gpupool
from gpupool import StartupError, TaskTimeout, WorkerLost
from gpupool.coordinator.core import supervisor
from tests.emulator import break_context
from tests.support import models
from tests.support.faults import FailsToDecode, FailsToEncode, fail, fail_before_replying, fail_first, logged
from tests.support.processes import Gate, note, notes, pool_pids, wait_until, wait_until_gone

CAUSES = {
    "exception": "planted",
    "exit": "exited with status 7",
    "segfault": "(?s)SIGSEGV.*in fail",
    "sigkill": "SIGKILL.*out-of-memory killer",
    "hang": "timeout",
}
IN_A_CALL = {"exception": Exception, "hang": TaskTimeout}


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module):
    """One worker, which a test may kill."""
    with gpupool.Pool(1, devices="cpu") as pool:
        yield pool


def time_to_start():
    started = time.monotonic()
    with gpupool.Pool(1, devices="cpu"):
        return time.monotonic() - started


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("stage", ["start", "load", "decode", "run", "encode", "reply", "exit"])
def test_each_fault_at_each_stage(stage, fault):
    options = {"devices": "cpu", "timeout": 1 if fault == "hang" else None}
    if fault == "hang" and stage in ("start", "load"):
        options["startup_timeout"] = 1 + 3 * time_to_start()  # which sound workers must meet, on any machine
    if stage == "start":
        with pytest.raises(StartupError, match=CAUSES[fault]):
            gpupool.Pool(1, fail, [fault], **options)
        return
    with gpupool.Pool(1, **options) as pool:
        resident = pool.load(dict, kept=True)
        if stage == "load":
            with pytest.raises(StartupError, match=CAUSES[fault]):
                pool.load(fail, fault)
        elif stage == "reply":
            assert pool.apply(fail_before_replying, [fault]) == "finished"
            wait_until(lambda: pool.stats().restarts == 1)
        elif stage == "exit":
            pool.apply(lambda: atexit.register(fail, fault) and None)
        else:
            call = {"decode": (id, FailsToDecode(fault)), "run": (fail, fault), "encode": (FailsToEncode, fault)}
            with pytest.raises(IN_A_CALL.get(fault, WorkerLost), match=CAUSES[fault]):
                pool.submit(*call[stage]).result()
        assert resident.get("kept")
        pids = pool_pids(pool)
        if stage == "exit":
            pool.close()
            pool.join()
    wait_until_gone(pids)


@pytest.mark.parametrize("chunksize", [None, 1, 10, 100])
def test_one_item_that_always_crashes_costs_only_itself(tmp_path, chunksize):
    with gpupool.Pool(2, devices="cpu") as pool:
        work = partial(logged, tmp_path / "log", 37, "segfault")
        results = pool.map(work, range(100), chunksize, return_exceptions=True)
    error = results.pop(37)
    assert isinstance(error, WorkerLost) and str(error).startswith("item 37 was lost")
    assert results == [item for item in range(100) if item != 37]
    assert sorted(map(int, notes(tmp_path / "log"))) == list(range(100))


def test_large_results_of_a_dead_worker_still_arrive(pool):
    results = pool.map(lambda n: np.full(100_000, n) if n != 3 else os._exit(1), range(6), 6, return_exceptions=True)
    assert [getattr(result, "mean", lambda: None)() for result in results] == [0, 1, 2, None, 4, 5]


def test_one_item_stuck_in_c_times_out_alone(tmp_path):
    with gpupool.Pool(2, devices="cpu", timeout=1, retries=3) as pool:
        results = pool.map(partial(logged, tmp_path / "log", 5, "hang"), range(20), 10, return_exceptions=True)
        assert pool.stats().restarts == 1
    assert "item 5 ran past its timeout of 1 s" in str(results.pop(5))
    assert (len(results), sum(results), len(notes(tmp_path / "log"))) == (19, 185, 20)


def test_a_timeout_counts_neither_waiting_nor_other_items_nor_imports(scripts):
    scripts.write("slow.py", "import time\ntime.sleep(1.5)\ndef nap(seconds): time.sleep(seconds)")
    source = """
        import gpupool, slow
        with gpupool.Pool(1, devices="cpu", timeout=1) as pool:
            print(pool.map(slow.nap, [0.3] * 5, 4))
        """
    assert scripts.run(source) == [str([None] * 5)]


def test_a_worker_killed_when_idle_or_running_is_replaced_and_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gpupool")
    gate = Gate(tmp_path)
    with gpupool.Pool(1, devices="cpu") as pool:
        idle = pool_pids(pool)[1]
        os.kill(idle, signal.SIGKILL)
        running, staged = pool.submit(lambda: print("last words", file=sys.stderr) or gate()), pool.submit(abs, -1)
        os.kill(gate.arrived()[0], signal.SIGTERM)
        with pytest.raises(WorkerLost, match=r"(?s)SIGTERM.*last words"):
            running.result()
        assert staged.result() == 1
        wait_until(lambda: caplog.text.count("is ready") == 2)
    assert f"worker 0 (pid {idle}, cpu) was killed by SIGKILL" in caplog.text


@pytest.mark.parametrize(
    ("retries", "failures", "fault", "runs", "outcome"),
    [
        (None, 1, "exit", 1, WorkerLost),
        (2, 2, "exit", 3, str),
        (1, 2, "exit", 2, WorkerLost),
        (2, 1, "exception", 1, ArithmeticError),
    ],
)
def test_retries_follow_only_a_lost_worker(tmp_path, retries, failures, fault, runs, outcome):
    with gpupool.Pool(1, devices="cpu", retries=retries) as pool:
        future = pool.submit(fail_first, tmp_path / "log", failures, fault)
        assert type(future.exception() or future.result()) is outcome
    assert len(notes(tmp_path / "log")) == runs


@pytest.mark.parametrize(("retries", "survives"), [(None, True), (0, False)])
def test_a_sessions_run_is_retried_once_by_default(retries, survives):
    with gpupool.Pool(1, devices="cpu", retries=retries) as pool:
        session = pool.session(models.add(1))
        pool.apply(lambda: setattr(session._engine.session, "run", lambda *_: os._exit(1)))
        future = gpupool.submit(session.run, None, {"x": [1]})
        assert future.result()[0] == 2 if survives else isinstance(future.exception(), WorkerLost)


@pytest.mark.parametrize(
    ("message", "is_fatal"),
    [
        ("CUDA failure 700: an illegal memory access was encountered ; GPU=0", True),
        ("CUDA error: device-side assert triggered", True),
        ("cudaErrorIllegalAddress: an illegal memory access was encountered", True),
        ("CUDA_ERROR_LAUNCH_FAILED: unspecified launch failure", True),
        ("CUDA failure 2: out of memory", False),
        ("CUDA failure 7001", False),
        ("Got invalid dimensions for input: x", False),
    ],
)
def test_a_worker_whose_device_is_broken_takes_no_further_call(pool, message, is_fatal):
    def work(item):
        if item == 1:
            raise RuntimeError(message)
        return os.getpid()

    before, error, after, staged = pool.map(work, range(4), 3, return_exceptions=True)
    assert (type(error), str(error)) == (RuntimeError, message)
    assert (after != before, staged != before) == (is_fatal, is_fatal)


def test_the_driver_is_asked_when_the_error_does_not_say(driver, tmp_path):
    def work():
        cuda = ctypes.CDLL("libcuda.so.1")
        cuda.cuInit(0)
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), 0)
        cuda.cuCtxPushCurrent_v2(context)
        note(tmp_path / "log", os.getpid())
        if len(notes(tmp_path / "log")) == 1:
            break_context(700)
        if cuda.cuCtxSynchronize():
            raise RuntimeError("CUBLAS failure 13: CUBLAS_STATUS_EXECUTION_FAILED")
        return "recovered"

    with gpupool.Pool(env=driver.env("0"), retries=1) as pool:
        assert pool.apply(work) == "recovered"
    assert len(set(notes(tmp_path / "log"))) == 2


def test_a_factory_that_breaks_the_device_costs_its_worker(pool):
    def break_device():
        raise RuntimeError("CUDA failure 700")

    before = pool.apply(os.getpid)
    with pytest.raises(StartupError, match="700"):
        pool.load(break_device)
    assert pool.apply(os.getpid) != before


def test_another_pools_device_error_replaces_nothing_here():
    def break_device():
        raise RuntimeError("CUDA failure 700")

    with gpupool.Pool(1, devices="cpu") as gpus, gpupool.Pool(1, devices="cpu") as cpus:
        with pytest.raises(RuntimeError, match="700"):
            cpus.apply(gpus.load(lambda: break_device))
        assert (gpus.stats().restarts, cpus.stats().restarts) == (1, 0)


def test_an_initializer_that_fails_later_gives_every_caller_the_cause(tmp_path, caplog):
    path = tmp_path / "settings"
    path.touch()
    with gpupool.Pool(1, path.read_text, devices="cpu") as pool:
        resident = pool.load(list, [1])
        path.unlink()
        os.kill(pool_pids(pool)[1], signal.SIGKILL)
        for future in [gpupool.submit(resident.copy), pool.submit(abs, 1)]:
            assert isinstance(future.exception(), StartupError)
            assert isinstance(future.exception().__cause__, FileNotFoundError)
        with pytest.raises(StartupError, match="No such file"):
            pool.map(abs, [1])
        wait_until(lambda: "gave up" in caplog.text)
        assert caplog.text.count("trying again in") == supervisor.START_ATTEMPTS - 1
        assert "trying again in 0.8 s" in caplog.text
        path.touch()
        pool.reload()
        assert resident.copy() == [1]


def test_a_pool_that_has_lost_one_gpu_carries_on_and_says_so(driver, tmp_path, caplog):
    def start():
        if gpupool.current_worker().device == "cuda:6" and (tmp_path / "lost").exists():
            raise RuntimeError("GPU has fallen off the bus")

    with gpupool.Pool(None, start, env=driver.env("4,6")) as pool:
        (tmp_path / "lost").touch()
        os.kill(pool_pids(pool)[2], signal.SIGKILL)
        wait_until(lambda: pool.map(abs, [-1]) == [1] and "carries on with 1 of 2" in caplog.text, timeout=60)
        assert "fallen off the bus" in caplog.text
        pool.reload()
        assert (pool.stats().lost_devices, pool.load(dict, a=1).get("a")) == (["cuda:6"], 1)


def test_a_worker_that_closes_its_descriptors_is_replaced(pool):
    with pytest.raises(WorkerLost):
        pool.apply(lambda: os.closerange(3, 1000) or time.sleep(100))
    assert pool.apply(abs, [-1]) == 1


def test_what_a_worker_held_is_told_that_the_pool_killed_it_for_a_timeout(pool):
    with gpupool.pinned(pool.load(dict)) as pinned:
        pinned.clear()
        with pytest.raises(TaskTimeout):
            gpupool.options(pool.load(threading.Event).wait, timeout=0.2)()
        with pytest.raises(WorkerLost, match="killed by the pool, as its call ran past its timeout") as raised:
            pinned.clear()
    assert "out-of-memory" not in str(raised.value)


def log_at_length_and_die(gate, count):
    gate()
    for number in range(count):
        logging.getLogger("dying").error("%d %s", number, "x" * 15_000)
    os._exit(3)


def test_all_that_a_worker_logged_before_it_died_arrives(pool, caplog, tmp_path):
    gate, coordinator = Gate(tmp_path), pool.stats().coordinator_pid
    future = pool.submit(log_at_length_and_die, gate, 10)
    (worker,) = gate.arrived()
    os.kill(coordinator, signal.SIGSTOP)  # so that the records are still in the socket when the worker has gone
    try:
        gate.open()
        wait_until_gone([worker])
    finally:
        os.kill(coordinator, signal.SIGCONT)
    assert isinstance(future.exception(), WorkerLost)
    wait_until(lambda: sum(record.name == "dying" for record in caplog.records) == 10)

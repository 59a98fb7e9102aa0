"""Single calls, values, errors and a pool's life."""

import asyncio
import concurrent.futures
import gc
import multiprocessing.pool
import os
import sys
import threading
import time

import numpy as np
import pytest

import gpupool
from tests.support.processes import Gate, libraries, notes, pool_pids, shared_bytes, wait_until, wait_until_gone


def test_current_worker(pool):
    assert gpupool.current_worker() is None
    worker = pool.apply(gpupool.current_worker)
    assert worker.index in (0, 1) and worker.device == "cpu"


def test_the_coordinator_loads_no_numpy_and_tasks_run_on_the_main_thread(pool):
    assert "numpy" not in libraries(pool.stats().coordinator_pid)
    assert pool.apply(lambda: threading.current_thread() is threading.main_thread())


def test_keywords_may_have_any_name(pool):
    assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}


@pytest.mark.parametrize("size", [1000, 65_000, 8_000_000])
def test_an_array_may_be_refilled_as_soon_as_it_is_submitted(pool, size):
    array, futures = np.empty(size, np.uint8), []
    for value in range(12):
        array[:] = value
        futures.append(pool.submit(lambda x: x, array) if value % 2 else pool.submit(dict, x=array))
    results = [future.result() if value % 2 else future.result()["x"] for value, future in enumerate(futures)]
    assert [(result.min(), result.max()) for result in results] == [(value, value) for value in range(12)]
    assert all(result.flags.writeable for result in results)


def test_a_kept_argument_and_a_reused_result_buffer_are_copies():
    with gpupool.Pool(1, devices="cpu") as pool:
        kept = pool.load(list)
        for value in range(4):
            kept.append(np.full(100_000, value))
        assert [array[-1] for array in kept.copy()] == [0, 1, 2, 3]
        buffer = np.zeros(100_000)
        results = pool.map(lambda value: np.add(buffer, 1, out=buffer), range(4), chunksize=4)
        assert [array[0] for array in results] == [1, 2, 3, 4]


def test_segments_are_reused_and_given_back():
    with gpupool.Pool(1, devices="cpu") as pool:
        array, most = np.ones(10_000_000, np.uint8), 0
        for _ in range(30):
            pool.apply(np.negative, [array])
            most = max(most, shared_bytes(pool))
        assert 2 * array.nbytes <= most < 4 * array.nbytes
        wait_until(lambda: shared_bytes(pool) == 0)
        assert pool.apply(np.sum, [array]) == array.size


class NeedsTwo(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Prefixed(Exception):
    def __init__(self, reason):
        super().__init__(f"failed: {reason}")


class HoldsLock(Exception):
    def __init__(self, reason):
        super().__init__(reason)
        self.lock = threading.Lock()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: NeedsTwo(7, "no"), NeedsTwo, "7: no"),
        (lambda: Prefixed("no"), Prefixed, "failed: no"),
        (lambda: FileNotFoundError(2, "gone", "a\udc80"), FileNotFoundError, "[Errno 2] gone: 'a\\udc80'"),
        (lambda: ValueError("x" * 100_000), ValueError, "x" * 100_000),
        (lambda: HoldsLock("no"), gpupool.RemoteError, "HoldsLock: no"),
        (lambda: SystemExit(3), gpupool.RemoteError, "SystemExit: 3"),
        (lambda: KeyboardInterrupt(), gpupool.RemoteError, "KeyboardInterrupt: "),
    ],
    ids=range(7),
)
def test_an_exception_arrives_with_its_type_message_and_traceback(pool, make, kind, message):
    def fail():
        raise make()

    pids = pool_pids(pool)
    error = pool.submit(fail).exception()
    assert (type(error), str(error)) == (kind, message)
    assert "raise make()" in str(error.__cause__)
    assert pool_pids(pool) == pids


def test_an_exception_that_cannot_be_printed(pool):
    def fail():
        raise Unprintable

    assert type(pool.submit(fail).exception()) is Unprintable


def test_what_cannot_be_pickled_fails_its_own_call(pool):
    with pytest.raises(multiprocessing.pool.MaybeEncodingError, match=r"cannot pickle '_thread\.lock'"):
        pool.apply(threading.Lock)
    with pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock'"):
        pool.apply(id, [threading.Lock()])
    with pytest.raises(NotImplementedError, match="pool objects cannot"):
        pool.apply(id, [pool])
    assert pool.apply(abs, [-1]) == 1


def test_multiprocessings_inherited_objects_are_refused_with_the_fix(pool):
    first, second = multiprocessing.Pipe()
    with first, second:
        for value in (first, multiprocessing.get_context("fork").Lock()):
            with pytest.raises(TypeError, match=r"multiprocessing\.Manager\(\)"):
                pool.apply(id, [value])


def test_results_are_released_while_more_keep_coming():
    with gpupool.Pool(1, devices="cpu") as pool:
        futures, most = [pool.submit(lambda: time.sleep(0.003) or np.ones(500_000, "u1")) for _ in range(400)], 0
        while futures:
            futures.pop(0).result()
            most = max(most, shared_bytes(pool))
        assert most < 100_000_000


def test_interrupts_at_any_moment_leave_the_pool_usable(scripts):
    source = """
        import random, signal, gpupool
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        pool = gpupool.Pool(2, devices="cpu", max_pending=50)
        for attempt in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.01))
                for _ in range(5000):
                    pool.map(abs, range(1000)) if attempt % 2 else pool.apply(abs, [1])
            except KeyboardInterrupt:
                pass
        print(pool.map(abs, [-1]), len(pool._link.connection().backlog.sizes) < 3)
        pool.close()
        pool.join()
        """
    out, _ = scripts.start(source).communicate(timeout=100)
    assert out == "[1] True\n"


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def test_what_cannot_be_unpickled_fails_its_own_call(pool):
    assert isinstance(pool.submit(id, FailsToLoad()).exception(), ValueError)
    assert "could not be unpickled" in pool.submit(FailsToLoad).exception().__notes__[0]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]], ids=["alone", "nested"])
def test_a_value_too_large_for_memory_is_refused(pool, wrap):
    def huge():
        return wrap(np.broadcast_to(np.uint8(1), 10**13))

    for future in (pool.submit(len, huge()), pool.submit(huge)):
        with pytest.raises(MemoryError, match=r"needs (10,000|9,999),\d{3} MB of memory"):
            future.result()
    assert pool.apply(len, [np.zeros(100_000)]) == 100_000


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"processes": 0}, ValueError, "processes must be at least 1"),
        ({"processes": 1.5}, TypeError, "processes must be a whole number"),
        ({"processes": 10**6}, ValueError, "processes must be at most"),
        ({"devices": "gpu"}, ValueError, "devices must be 'auto', 'cuda', 'cpu' or a list"),
        ({"devices": []}, ValueError, "devices must be"),
        ({"devices": [-1]}, ValueError, "each of devices must be at least 0"),
        ({"threads": 0}, ValueError, "threads"),
        ({"thread": 1}, TypeError, "unknown option .thread.; the options are devices, threads"),
        ({"env": {"A": 1}}, TypeError, "env must map strings to strings"),
        ({"timeout": float("nan")}, ValueError, "timeout must be more than 0"),
        ({"retries": -1}, ValueError, "retries"),
        ({"max_memory": "2GB"}, TypeError, "max_memory .in bytes."),
        ({"initializer": 3}, TypeError, "initializer must be a callable"),
        ({"initializer": id, "initargs": [threading.Lock()]}, TypeError, "cannot pickle"),
    ],
)
def test_a_wrong_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        gpupool.Pool(**options)


def test_a_failing_initializer_fails_the_constructor():
    with pytest.raises(gpupool.StartupError, match=r"the initializer.*ValueError: invalid literal") as caught:
        gpupool.Pool(2, int, ["x"], devices="cpu")
    assert isinstance(caught.value.__cause__, ValueError)


def test_a_worker_that_cannot_even_start_says_why(tmp_path):
    with pytest.raises(gpupool.StartupError, match=r"(?s)as it started.*exited with status 1.*encodings"):
        gpupool.Pool(1, devices="cpu", env={"PYTHONHOME": str(tmp_path)})


def test_futures_cancel_only_what_has_not_started(tmp_path):
    gate, log = Gate(tmp_path), tmp_path / "log"
    with gpupool.Pool(1, devices="cpu") as pool:
        running = pool.submit(gate, "done")
        staged, queued = pool.submit(log.write_text, "staged"), pool.submit(log.write_text, "queued")
        gate.arrived()
        stats = pool.stats()
        assert (stats.running, stats.queued, stats.workers[0].state) == (1, 2, "busy")
        assert (running.running(), staged.running(), queued.running()) == (True, False, False)
        assert (running.cancel(), staged.cancel(), queued.cancel()) == (False, True, True)
        with pytest.raises(TimeoutError):
            running.result(0.01)
        with pytest.raises(concurrent.futures.CancelledError):
            staged.result()
        gate.open()
        assert concurrent.futures.wait([running, staged, queued]).not_done == set()
        assert (running.result(), pool.apply(abs, [1]), notes(log)) == ("done", 1, [])
        assert (pool.stats().completed, pool.stats().failed) == (2, 2)


def test_futures_work_with_wait_and_asyncio(pool, tmp_path):
    gate = Gate(tmp_path)
    slow, failing = pool.submit(gate), pool.submit(int, "x")
    assert concurrent.futures.wait([slow, failing], return_when="FIRST_EXCEPTION").done == {failing}
    gate.open()

    async def main():
        return await asyncio.wrap_future(pool.submit(pow, 2, 5))

    assert (asyncio.run(main()), slow.result()) == (32, None)


def test_a_callback_may_raise_or_use_the_pool(pool, caplog):
    seen = []
    assert pool.apply_async(abs, [-1], callback=lambda _: 1 / 0).get() == 1
    wait_until(lambda: "a callback raised" in caplog.text)

    def chain(value):
        seen.append(pool.apply_async(abs, [-2], callback=seen.append).get() + pool.map_async(abs, [value]).get()[0])

    pool.apply_async(abs, [-1], callback=chain).wait()
    assert seen == [2, 3]


def test_many_threads_share_a_pool(pool):
    def call(number):
        return int(pool.apply(np.sum, [np.full(number * 500, number)]))

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(200))) == [number * number * 500 for number in range(200)]


def test_a_pool_outlives_the_thread_that_made_it():
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        pool = threads.submit(gpupool.Pool, 1, devices="cpu").result()
        pids = pool_pids(pool)
    with pool:
        assert pool.map(lambda _: os.getpid(), range(3)) == [pids[1]] * 3
        assert pool_pids(pool) == pids


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_works_in_a_daemonic_process(scripts, method):
    source = f"""
        import multiprocessing, gpupool
        class Box: pass
        def wrap(x): return Box()
        def work():
            with gpupool.Pool(1, devices="cpu") as pool:
                print(type(pool.map(wrap, [-1])[0]) is Box, flush=True)
        if __name__ == "__main__":
            child = multiprocessing.get_context({method!r}).Process(target=work, daemon=True)
            child.start(); child.join()
        """
    assert scripts.run(source) == ["True"]


def test_a_forked_child_can_use_the_pool_but_not_end_it(scripts):
    source = """
        import os, pathlib, sys, numpy as np, gpupool
        from tests.support.processes import Gate
        with gpupool.Pool(2, devices="cpu") as pool:
            held = pool.apply(np.ones, [100_000])
            pending = pool.submit(gate := Gate(pathlib.Path.cwd()))
            if os.fork() == 0:
                try:
                    pending.result()
                except gpupool.PoolBroken as error:
                    print(error)
                print(pool.apply(np.zeros, [100_000]).sum(), held.sum())
                sys.exit()
            os.wait()
            gate.open()
            print(pending.result(), pool.apply(abs, [-1]))
        """
    assert scripts.run(source) == [
        "this call was made before a fork, and only the parent gets its result",
        "0.0 100000.0",
        "None 1",
    ]


def test_a_task_that_forks_does_not_answer_twice(pool):
    def fork():
        pid = os.fork()
        if pid:
            os.waitpid(pid, 0)
        else:
            sys.stderr = None
        return bool(pid)

    assert [pool.apply(fork) for _ in range(3)] == [True] * 3


def test_close_and_join_finish_calls_and_callbacks():
    pool, seen = gpupool.Pool(2, devices="cpu"), []
    pids = pool_pids(pool)
    for value in range(50):
        pool.apply_async(np.full, [50_000, value], callback=lambda array: seen.append(array[0]))
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    pool.close()
    with pytest.raises(ValueError, match="not running"):
        pool.submit(abs, 1)
    pool.join()
    assert sorted(seen) == list(range(50))
    wait_until_gone(pids, timeout=0)


def test_an_exit_handler_from_before_the_first_pool_can_use_it(scripts):
    source = """
        import atexit, gpupool
        atexit.register(lambda: print(pool.apply(abs, [-1]), handle.get("a")))
        pool, handle = gpupool.Pool(1, devices="cpu"), gpupool.shared(devices="cpu").load(dict, a=2)
        """
    assert scripts.run(source) == ["1 2"]


def test_an_exit_handler_finds_what_the_worker_has_kept_in_a_global(scripts):
    source = """
        import atexit, gpupool
        seen = []
        def note(event):
            seen.append(event)
            return seen
        atexit.register(lambda: print(*pool.apply(note, ["exit"])))
        pool = gpupool.Pool(1, note, ["start"], devices="cpu")
        pool.apply(note, ["task"])
        """
    assert scripts.run(source) == ["start task exit"]


def test_terminate_fails_what_is_pending(tmp_path):
    gate = Gate(tmp_path)
    with gpupool.Pool(1, devices="cpu") as pool:
        pids = pool_pids(pool)
        future, result, iterator = pool.submit(gate), pool.map_async(gate, [1]), pool.imap(gate, [1])
        gate.arrived()
    for wait in (future.result, result.get, iterator.next):
        with pytest.raises(gpupool.PoolBroken, match="terminated"):
            wait()
    wait_until_gone(pids, timeout=0)


def test_a_forgotten_pool_ends_with_its_last_call_or_handle(tmp_path):
    gate, pool = Gate(tmp_path), gpupool.Pool(1, devices="cpu")
    pids, handle, future = pool_pids(pool), pool.load(dict, a=1), pool.submit(gate, 5)
    del pool
    gate.open()
    assert (future.result(), handle.get("a")) == (5, 1)
    del handle
    gc.collect()
    wait_until_gone(pids)

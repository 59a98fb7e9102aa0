import concurrent.futures
import os
import signal
from concurrent.futures.process import BrokenProcessPool

import pytest

import gpupool
from tests.support.processes import Gate, wait_until


def test_it_stands_in_for_process_pool_executor():
    with gpupool.Executor(2, initializer=os.chdir, initargs=["/"], devices="cpu") as executor:
        assert executor.submit(os.getcwd).result() == "/"
        assert isinstance(executor, concurrent.futures.Executor)
        future, results = executor.submit(pow, 2, 3), executor.map(pow, range(500), [2] * 600)
    assert (future.result(), list(results)) == (8, [value**2 for value in range(500)])
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


@pytest.mark.parametrize(("chunksize", "ahead"), [(None, 3), (2, 6)])
def test_buffersize_bounds_how_far_map_reads_ahead(chunksize, ahead):
    read = []
    with gpupool.Executor(1, devices="cpu") as executor:
        results = executor.map(abs, (read.append(n) or n for n in range(50)), buffersize=3, chunksize=chunksize)
        wait_until(lambda: len(read) >= ahead)
        executor.submit(abs, 1).result()
        assert len(read) == ahead
        assert list(results) == list(range(50))


def test_a_crash_fails_one_future_and_not_the_executor():
    with gpupool.Executor(1, devices="cpu") as executor:
        with pytest.raises(BrokenProcessPool):
            executor.submit(os._exit, 1).result()
        assert executor.submit(abs, -1).result() == 1


def test_map_times_out_and_shutdown_cancels(tmp_path):
    gate, executor = Gate(tmp_path), gpupool.Executor(1, devices="cpu")
    running = executor.submit(gate, 1)
    gate.arrived()
    with pytest.raises(TimeoutError):
        next(executor.map(abs, [1], timeout=0.05))
    waiting, results = [executor.submit(abs, value) for value in range(5)], executor.map(abs, range(100))
    executor.shutdown(wait=False, cancel_futures=True)
    gate.open()
    executor.shutdown()
    assert running.result() == 1 and all(future.cancelled() for future in waiting)
    with pytest.raises(concurrent.futures.CancelledError):
        next(results)


@pytest.mark.parametrize("ending", ["with executor: pass", "with executor: future.result()", "future.result()"])
def test_ctrl_c_does_not_wait_for_running_calls(scripts, ending):
    source = f"""
        import time, gpupool
        from tests.support.processes import once_blocked, wait_until
        executor = gpupool.Executor(1, devices="cpu")
        future = executor.submit(time.sleep, 1000)
        wait_until(future.running)
        once_blocked(lambda: print("waiting", flush=True))
        {ending}
        """
    process = scripts.start(source)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")


def test_pending_work_finishes_at_exit(scripts):
    source = """
        import pathlib, gpupool
        from tests.support.processes import Gate, once_blocked
        executor, gate = gpupool.Executor(1, devices="cpu"), Gate(pathlib.Path.cwd())
        executor.submit(gate, 5).add_done_callback(lambda future: print(future.result()))
        gate.arrived()
        once_blocked(gate.open)
        """
    assert scripts.run(source) == ["5"]

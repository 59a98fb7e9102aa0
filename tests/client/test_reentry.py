"""Finalisers, signal handlers and Ctrl-C cause no hang, wherever they cut in."""

import concurrent.futures
import gc
import json
import sys
import threading
from concurrent.futures import InvalidStateError
from unittest import mock

import numpy as np
import pytest

import gpupool
from gpupool.client.connection.replies import Replies
from gpupool.reentry import Reentered
from gpupool.values.segment import Allocator
from tests.support.intrusions import LARGE, Garbage
from tests.support.processes import Gate, descriptors, once_blocked, wait_until


def before(owner, name, intrude):
    """Runs `intrude` ahead of the next call of a method, on whichever thread makes that."""
    method, unused = getattr(owner, name), [intrude]

    def replacement(*args, **kwargs):
        if unused:
            unused.pop()()
        return method(*args, **kwargs)

    return mock.patch.object(owner, name, replacement)


@pytest.mark.timeout(900)  # tracing every bytecode is slow on a busy machine
def test_intrusions_at_random_bytecodes_leave_every_call_right(scripts):
    process = scripts.popen([sys.executable, "-m", "tests.support.intrusions", "1", "600", "4"])
    out, err = process.communicate()  # the script itself ends at a hang, with every thread's stack
    assert (process.returncode, err) == (0, ""), err
    assert {
        "finaliser on the main thread",
        "finaliser on another thread",
        "handler on the main thread",
        "interrupt on the main thread",
    } < json.loads(out).keys()


def test_a_finaliser_on_the_receiver_may_wait_for_the_very_reply_that_it_has_interrupted(pool, tmp_path):
    gate, found = Gate(tmp_path), []
    future = pool.submit(gate, LARGE)

    def finalise():
        concurrent.futures.wait([future])
        found.append((future.result(), pool.map(np.negative, [LARGE])[0]))

    with before(Replies, "copy_out", lambda: Garbage(finalise) and gc.collect()):
        gate.open()
        wait_until(lambda: found)
    assert np.array_equal(found[0], [LARGE, -LARGE])


def test_the_finalisers_of_many_finished_calls_may_each_call_the_pool(pool, tmp_path):
    gate, found = Gate(tmp_path), []

    class Note:
        def __del__(self):
            found.append(pool.apply(abs, [-1]))

    for _ in range(5):
        pool.submit(gate).note = Note()  # which only the receiver is left holding
    gate.open()
    wait_until(lambda: found == [1] * 5)


def test_large_values_go_round_an_allocation_that_is_held_up(pool):
    found, coordinator = [], pool.stats().coordinator_pid

    def intrude():
        found.append(pool.apply(np.negative, [LARGE]))
        found.extend(pool.imap(np.negative, [LARGE]))  # which another thread encodes

    with before(Allocator, "allocate", intrude):
        found.append(pool.apply(np.negative, [LARGE]))
    assert np.array_equal(found, [-LARGE] * 3)
    wait_until(lambda: not any("spare" in each for pid in (coordinator, "self") for each in descriptors(pid)))


def test_an_allocator_is_mended_from_its_slots():
    allocator = Allocator()
    _, freed, _ = (allocator.allocate(64) for _ in range(3))
    with mock.patch("gpupool.values.segment.bisect", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        allocator.free(freed)
    allocator.mend()
    assert [allocator.allocate(64), allocator.allocate(64)] == [64, 192]


def test_a_join_in_the_midst_of_a_map_waits_for_other_calls_and_spares_that_map(tmp_path):
    gate = Gate(tmp_path)

    def items():
        yield -1
        once_blocked(gate.open)
        pool.close()
        pool.join()
        yield -2 * other.done()

    with gpupool.Pool(1, devices="cpu") as pool:
        other = pool.submit(gate)
        assert pool.map(abs, items()) == [1, 2]
        pool.join()


def test_a_wait_for_a_map_from_the_thread_that_feeds_it_raises(pool):
    made = threading.Event()

    def items():
        made.wait()
        yield next(results)

    results = pool.imap(abs, items())
    made.set()
    with pytest.raises(Reentered, match="has interrupted this map"):
        next(results)


def test_a_wait_that_ctrl_c_cut_short_jams_no_future(pool, tmp_path):
    gate = Gate(tmp_path)
    future = pool.submit(gate, 1)
    with (
        mock.patch.object(concurrent.futures._base._AcquireFutures, "__exit__", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        concurrent.futures.wait([future])
    gate.open()
    assert concurrent.futures.wait([future], 20).done == {future} and future.result() == 1
    with pytest.raises(InvalidStateError):
        future.set_result(2)


@pytest.mark.parametrize("ending", ["pool.close(); pool.join()", "pool.terminate(); pool.join()"])
def test_a_signal_handler_may_end_a_pool_that_is_being_joined(scripts, ending):
    source = f"""
        import os, signal, time, gpupool
        from unittest import mock

        def stop(*_):
            {ending}
            print("stopped")

        def waitpid(*args, wait=os.waitpid, unsent=[signal.SIGTERM]):
            if unsent:
                signal.raise_signal(unsent.pop())
            return wait(*args)

        signal.signal(signal.SIGTERM, stop)
        pool = gpupool.Pool(1, devices="cpu")
        pool.close()
        with mock.patch.object(os, "waitpid", waitpid):
            pool.join()
    """
    assert scripts.run(source) == ["stopped"]


def test_a_program_whose_objects_outlive_its_modules_exits_in_silence(scripts):
    """Libraries such as PyTorch keep modules alive to the end, so Python empties them while objects remain."""
    source = """
        import itertools, os, sys, threading, gpupool

        class Model:
            def count(self):
                yield from itertools.count()

        class Owner:
            def __init__(self):
                self.endings = pool.close, pool.join, pool.terminate, results.close

            def __del__(self):
                for end in self.endings:
                    end()

        pool = gpupool.Pool(1, devices="cpu")
        model, shared = pool.load(Model), gpupool.shared(processes=1, devices="cpu").load(dict)
        pool.apply_async(int, callback=lambda _: threading.current_thread()).get()
        pin, results = gpupool.pinned(model), pool.imap(abs, (threading.current_thread() and n for n in range(999)))
        next(results)
        os.kept = Owner(), pool, model, shared, model.count(), pin, pin.__enter__(), results, dict(sys.modules)
        print("done")
    """
    assert scripts.run(source) == ["done"]


@pytest.mark.parametrize("make", ["Pool(1, devices='cpu')", "shared(devices='cpu')"])
def test_a_resident_whose_handles_finaliser_was_interrupted_goes_at_the_next_load(scripts, make):
    source = f"""
        import sys, gpupool
        from tests.support.processes import wait_until

        def interrupt(frame, event, _):
            if frame.f_code.co_name == "__del__":
                raise KeyboardInterrupt

        def load():
            return pool.load(list)

        pool, sys.unraisablehook = gpupool.{make}, lambda lost: print(lost.exc_type.__name__)
        handle = load()
        handle.append(1)
        sys.settrace(interrupt)
        del handle
        sys.settrace(None)
        handle = load()
        wait_until(lambda: len(pool.stats().residents) == 1)
        print(handle.copy())
    """
    assert scripts.run(source) == ["KeyboardInterrupt", "[]"]


def test_a_pickled_array_may_be_collected_in_a_cycle_as_after_ctrl_c(scripts):
    source = """
        import gc, numpy as np
        from gpupool.values.pickling import Pickler

        for _ in range(3):
            cycle = [Pickler().reduce_array(np.ones(9999))]
            cycle.append(cycle)
            del cycle
            gc.collect()
        print("done")
    """
    assert scripts.run(source) == ["done"]

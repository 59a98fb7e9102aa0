import itertools
import multiprocessing
import os
import queue
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tqdm.auto import tqdm

import gpupool
from tests.support.processes import Gate, map_threads, note, notes, wait_until


@pytest.mark.parametrize("chunksize", [None, 1, 7, 5000])
def test_every_map_gives_every_result(pool, chunksize):
    items = list(range(2500))
    assert pool.map(abs, iter(items), chunksize) == items
    assert pool.starmap(max, zip(items, items, strict=True), chunksize) == items
    assert pool.map_async(abs, items, chunksize).get() == items
    assert list(pool.imap(abs, iter(items), chunksize)) == items
    assert sorted(pool.imap_unordered(abs, items, chunksize)) == items


def test_a_chunk_whose_items_and_results_overflow_a_message(pool):
    results = pool.map(np.negative, [np.full(3000, value) for value in range(300)], chunksize=300)
    assert [array[-1] for array in results] == [-value for value in range(300)]


@pytest.mark.parametrize("method", ["map", "imap", "imap_unordered", "starmap"])
def test_return_exceptions_puts_each_failure_in_its_place(pool, method):
    items = [("1",), ("x",), (threading.Lock(),), ("4",)]
    function = int if method == "starmap" else lambda item: int(*item)
    kinds = [type(result) for result in getattr(pool, method)(function, items, 3, return_exceptions=True)]
    assert Counter(kinds) == Counter([int, ValueError, TypeError, int])
    assert method == "imap_unordered" or kinds == [int, ValueError, TypeError, int]


def test_map_runs_everything_and_raises_the_earliest_failure(pool, tmp_path):
    def work(item):
        note(tmp_path / "log", item)
        return int(item)

    with pytest.raises(ValueError, match="'first'"):
        pool.map(work, ["1", "first", "second", "4"])
    assert len(notes(tmp_path / "log")) == 4


def test_imap_goes_on_after_an_exception_and_stop_iteration_does_not_end_it(pool):
    results = pool.imap(lambda items: next(iter(items)), [[1], None, [], [4]])
    assert next(results) == 1
    with pytest.raises(TypeError):
        next(results)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        next(results)
    assert list(results) == [4]


def test_an_input_that_fails_loses_no_earlier_item(pool):
    def items():
        yield from range(500)
        raise OSError("disk")

    results = pool.imap(abs, items(), return_exceptions=True)
    assert list(itertools.islice(results, 500)) == list(range(500))
    with pytest.raises(OSError, match="disk"):
        next(results)


def read_with_one_interrupt(results, place):
    """Ctrl-C strikes where CPython looks for signals: as a function begins, and after a call to C."""
    found, places = [], itertools.count()

    def strike(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(places) == place:
            raise KeyboardInterrupt

    sys.setprofile(strike)
    try:
        while True:
            try:
                for each in results:
                    found.append(each)
                return found, next(places) > place
            except KeyboardInterrupt:
                pass
            except (TypeError, OSError) as error:
                found.append(type(error))
    finally:
        sys.setprofile(None)


def test_ctrl_c_costs_an_imap_no_result_and_no_error(pool):
    def items():
        yield from ([1], None, [2, 3])
        raise OSError("disk")

    for place in itertools.count():
        results = pool.imap(set, items())
        wait_until(lambda: results.wait() and not map_threads())  # noqa: B023
        found, was_interrupted = read_with_one_interrupt(results, place)
        assert found == [{1}, TypeError, {2, 3}, OSError]
        if not was_interrupted:
            break
    assert place > 20


@pytest.mark.parametrize("method", ["map", "imap"])
def test_a_generator_may_refill_one_array(pool, method):
    def frames(buffer):
        for value in range(40):
            buffer[:] = value
            yield buffer

    assert list(getattr(pool, method)(np.max, frames(np.empty(20_000)))) == list(range(40))


def test_read_ahead_is_bounded_behind_a_slow_first_item(pool, tmp_path):
    gate, source = Gate(tmp_path), itertools.count()
    before = pool.stats().completed
    results = pool.imap(lambda item: item or gate(0), source)
    wait_until(lambda: pool.stats().completed > before + 20)
    with pytest.raises(multiprocessing.TimeoutError):
        results.next(0.3)
    gate.open()
    assert list(itertools.islice(results, 10)) == list(range(10))
    del results
    assert pool.map(abs, [-1]) == [1]
    assert next(source) < 100
    wait_until(lambda: not map_threads())


def test_an_input_may_wait_for_earlier_results(pool):
    requests = queue.SimpleQueue()
    results = pool.imap(abs, iter(requests.get, None))
    for burst in (1, 3000, 1, 5):
        for value in range(burst):
            requests.put(value)
        assert [results.next(20) for _ in range(burst)] == list(range(burst))
    requests.put(None)
    assert list(results) == []


def test_an_input_may_read_the_results_of_its_earlier_items(pool):
    made, seen = threading.Event(), queue.SimpleQueue()

    def items():
        made.wait()
        value = 1
        for _ in range(10):
            yield value
            value = next(results)
        seen.put(value)

    results = pool.imap(lambda value: 2 * value, items())
    made.set()
    assert seen.get(timeout=20) == 1024


def test_a_blocking_map_reads_on_its_own_thread_and_holds_no_item_back_while_the_input_waits(pool, tmp_path):
    def items():
        yield from range(3000)
        wait_until(lambda: len(notes(tmp_path / "log")) == 3000)
        yield threading.get_ident()

    assert pool.map(lambda item: note(tmp_path / "log", 0) or item, items())[-1] == threading.get_ident()


def test_a_blocking_map_starts_no_thread_unless_a_chunk_would_wait_for_its_input(pool):
    def watching(items):
        for item in items:
            yield item
            seen.append(map_threads())

    seen = []
    wait_until(lambda: not map_threads())
    pool.map(time.sleep, watching([0.02] * 12))
    assert set(seen) == {1}  # this one
    pool.map(abs, watching(range(500)))
    assert max(seen) == 2


def test_closing_an_imap_skips_at_once_all_that_has_not_started(pool, tmp_path):
    gate = Gate(tmp_path)
    results = pool.imap(lambda item: note(tmp_path / "log", item) or gate(), range(100))
    gate.arrived(2)
    results.close()
    pool.stats()
    gate.open()
    wait_until(lambda: not (map_threads() or pool.stats().running))
    assert (len(notes(tmp_path / "log")), list(results)) == (2, [])


def test_several_threads_may_read_one_imap(pool):
    results = pool.imap(abs, range(30_000))
    with ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(list, [results] * 4))
    assert sorted(itertools.chain(*shares)) == list(range(30_000)) and all(each == sorted(each) for each in shares)


def test_the_function_is_unpickled_once_in_each_worker(pool, tmp_path):
    class Function:
        def __reduce__(self):
            return (lambda: note(tmp_path / "log", os.getpid()) or abs), ()

        def __call__(self): ...

    assert pool.map(Function(), range(200), 1) == list(range(200))
    assert set(Counter(notes(tmp_path / "log")).values()) == {1}


def test_quick_items_travel_together_and_slow_ones_alone(pool):
    def changes_of_worker(pids):
        return sum(one != other for one, other in itertools.pairwise(pids))

    assert changes_of_worker(pool.map(lambda _: os.getpid(), range(20_000))) < 500
    assert changes_of_worker(pool.map(lambda _: time.sleep(0.02) or os.getpid(), range(20))) > 5


@pytest.mark.parametrize("method", ["map", "imap"])
@pytest.mark.parametrize("kind", [list, iter])
def test_a_given_chunksize_is_kept(pool, method, kind):
    pids = list(getattr(pool, method)(lambda _: time.sleep(0.001) or os.getpid(), kind(range(300)), 7))
    assert all(len(set(pids[start : start + 7])) == 1 for start in range(0, 300, 7)) and len(set(pids)) == 2


def test_scalars_of_every_size_and_kind_keep_their_values(pool):
    odd = [2**70, -(2**63) - 1, "\ud800", "\U0001f600" * 3000, "x" * 100_000, float("inf"), None, True, b"", ""]
    for each in odd:
        items = [*range(700), each, *range(700)]
        results = pool.map(lambda item: item, items)
        assert results == items and type(results[700]) is type(each)


def test_slow_items_that_land_in_one_chunk_are_shared_out(pool):
    def work(item):
        if 5000 <= item < 5008:
            time.sleep(0.15)
        return os.getpid()

    assert len(set(pool.map(work, range(10_000))[5000:5008])) == 2


@pytest.mark.parametrize("chunksize", [None, 1])
def test_one_stuck_item_holds_back_none_of_its_quick_neighbours(pool, tmp_path, chunksize):
    gate = Gate(tmp_path)
    results = pool.imap_unordered(lambda item: gate(item) if item == 3000 else item, range(6000), chunksize)
    assert sorted(results.next(20) for _ in range(5999)) == [item for item in range(6000) if item != 3000]
    gate.open()
    assert list(results) == [3000]


@pytest.mark.parametrize("method", ["map", "imap"])
def test_progress_shows_a_bar(pool, capsys, method):
    tqdm.set_lock(threading.RLock())  # from Python 3.14, tqdm's own lock starts a process that outlasts the test
    list(getattr(pool, method)(abs, range(37), progress=True))
    assert "37/37" in capsys.readouterr().err


def test_join_finishes_maps_that_nobody_is_reading(tmp_path):
    pool = gpupool.Pool(1, devices="cpu")
    pool.imap_unordered(lambda item: note(tmp_path / "log", item), iter(range(300)))
    unread, half_read, endless = pool.imap(abs, iter(range(300))), pool.imap(abs, range(300)), itertools.count()
    endless = pool.imap(abs, endless)
    assert next(half_read) == next(endless) == 0
    pool.close()
    pool.join()
    assert (len(notes(tmp_path / "log")), len(list(unread)), len(list(half_read))) == (300, 300, 299)
    with pytest.raises(ValueError, match="read in part"):
        list(endless)


def test_maps_run_under_gevent_and_outlast_their_job_in_its_thread_pool(scripts):
    source = """
        from gevent import get_hub, monkey
        monkey.patch_all()
        import time, gpupool

        def every_map(items=list(range(2000))):
            found = pool.map(abs, iter(items)), list(pool.imap(abs, iter(items))), pool.map_async(abs, items).get()
            return found == (items,) * 3

        with gpupool.Pool(2, devices="cpu") as pool:
            elsewhere = get_hub().threadpool.apply
            print(every_map(), elsewhere(every_map), elsewhere(pool.map_async, (time.sleep, [0.02] * 9)).get(20)[8])
        """
    assert scripts.run(source) == ["True True None"]


def test_wrong_arguments_are_named(pool):
    with pytest.raises(ValueError, match="chunksize must be at least 1"):
        pool.imap(abs, [1], 0)
    with pytest.raises(TypeError, match="not iterable"):
        pool.map(abs, 5)
    with pytest.raises(TypeError, match="not callable"):
        pool.map([1], abs)

"""Which thread reads a caller's messages, and what one call costs."""

import asyncio
import json
import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import gpupool
from gpupool.client.connection.backlog import Backlog
from gpupool.client.connection.connection import Connection
from tests.support.processes import ROOT, Gate, wait_until


def test_a_process_that_has_only_loaded_has_no_thread_and_still_logs(scripts):
    source = """
        import logging, sys, gpupool
        from tests.support import models
        logging.basicConfig(stream=sys.stdout, format="%(message)s")

        def factory():
            logging.getLogger("app").warning("loading")

        for pool in (gpupool.Pool(1, devices="cpu"), gpupool.shared(devices="cpu")):
            held = pool.load(factory), pool.session(models.add(1)).get_inputs(), pool.stats()
            print(len(sys._current_frames()))
        """
    assert scripts.run(source) == ["loading", "1"] * 2


def test_a_lone_call_is_read_by_its_own_thread(pool):
    def delivered_here():
        entered = []
        sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
        try:
            assert [pool.apply(abs, [-n]) for n in range(100)] == list(range(100))
        finally:
            sys.setprofile(None)
        return entered.count("deliver")

    wait_until(lambda: delivered_here() > 80)  # on a busy machine, the receiver thread may be slow to rest


def test_other_calls_are_answered_while_a_lone_call_waits(pool, tmp_path):
    gate = Gate(tmp_path)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(lambda: [pool.apply(abs, [-1]) for _ in range(10)] and pool.apply(gate, ["slow"]))
        gate.arrived()
        assert (pool.apply(abs, [-2]), pool.submit(abs, -3).result(), pool.map(abs, [-4])) == (2, 3, [4])
        gate.open()
        assert waiting.result() == "slow"


def test_threads_that_call_in_bursts_each_get_their_own_results(pool):
    def call(seed):
        draw = np.random.default_rng(seed)
        for n in range(150):
            value = np.full(draw.choice([1, 5000]), n + seed)
            assert (pool.apply(np.negative, [value]) == -value).all()
            time.sleep(draw.choice([0, 0, 0, 0, 0.005]))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(call, range(3)))


def test_a_process_with_no_thread_notices_that_its_pool_has_gone(scripts):
    source = """
        import glob, os, gpupool
        from tests.support.processes import is_alive, wait_until
        handle = gpupool.shared(devices="cpu").load(dict, a=1)
        os.kill(coordinator := gpupool.shared(devices="cpu").stats().coordinator_pid, 9)
        wait_until(lambda: not is_alive(coordinator) and len(glob.glob(f"/proc/{coordinator}/task/*")) < 2)
        print(handle.get("a"))
        """
    assert scripts.run(source) == ["1"]


def test_a_servers_warnings_go_to_a_process_that_reads_them(scripts):
    source = """
        import logging, os, sys, gpupool
        from tests.support.processes import wait_until
        seen = []
        logging.getLogger("gpupool").addFilter(lambda record: seen.append(record.getMessage()))
        pool = gpupool.shared(devices="cpu")
        handle = pool.load(dict)
        if not os.fork():  # as a web worker, whose master has only loaded
            pool.submit(os._exit, 3).exception()
            wait_until(lambda: any("status 3" in line for line in seen))
            print("told", flush=True)
            os._exit(0)
        os.wait()
        """
    assert scripts.run(source) == ["told"]


@pytest.mark.parametrize("trouble", ["raises", "exits", "blocks"])
def test_no_log_filter_can_delay_or_kill_callbacks_and_results(trouble, capsys):
    met, free = threading.Event(), threading.Event()

    def troublesome(record):
        met.set()
        if trouble != "blocks":
            raise {"raises": LookupError, "exits": SystemExit}[trouble]
        return not free.wait()

    loggers = [logging.getLogger(name) for name in ("noisy", "gpupool", "concurrent.futures")]
    for logger in loggers:
        logger.addFilter(troublesome)
    try:
        with gpupool.Pool(1, devices="cpu") as pool:
            pool.apply(lambda: logging.getLogger("noisy").warning("odd"))
            assert met.wait(30)
            told = []
            pool.submit(time.sleep, 0.05).add_done_callback(lambda _: free.is_set() or told[0])
            assert pool.apply_async(abs, [-1], callback=lambda _: 1 / 0).get(30) == 1
            assert pool.apply_async(abs, [-2], callback=told.append).get(30) == 2 == told[0]
            free.set()
            pool.close()
            pool.join()
    finally:
        free.set()
        for logger in loggers:
            logger.removeFilter(troublesome)


def test_acall_asks_for_a_new_description_off_the_event_loop():
    ask, askers = Connection.ask, []

    def note_asker(*args):
        askers.append(threading.get_ident())
        return ask(*args)

    with gpupool.Pool(1, devices="cpu") as pool:
        table = pool.load(dict, a=1)
        assert table.get("a") == 1
        pool.reload()
        with mock.patch.object(Connection, "ask", note_asker):
            assert asyncio.run(gpupool.acall(table.get, "a")) == 1
    assert askers and threading.get_ident() not in askers


def test_a_wait_for_memory_counts_against_the_queue_timeout(tmp_path):
    gate = Gate(tmp_path)
    with gpupool.Pool(1, devices="cpu", queue_timeout=1000) as pool:
        blocker = pool.submit(gate, 1)
        gate.arrived()
        pool._link.connection().backlog.headroom = -1
        with mock.patch.object(Backlog, "wait_for_room", return_value=999.9):
            assert isinstance(pool.submit(abs, -1).exception(30), gpupool.Overloaded)
        gate.open()
        assert blocker.result() == 1


POLL = "Receiver._poll_alone"  # which repeats until the reply comes, and counts once
COUNT_FRAMES = """
    import os, sys, threading
    log = os.open(f"frames-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(frame, event, _):
        if event == "call":
            os.write(log, f"{frame.f_code.co_qualname}\\n".encode())

    sys.setprofile(note)
    threading.setprofile(note)
    """


def test_a_warm_call_enters_about_a_hundred_python_frames_in_all_three_processes(scripts):
    """After a rest the caches are cold, and a call's time follows the amount of code that it runs."""
    scripts.write("hook/sitecustomize.py", COUNT_FRAMES)
    source = """
        import contextlib, glob, json, statistics, time, gpupool
        with contextlib.suppress(ImportError):
            import opentelemetry.trace  # as FastAPI does, with no tracing set up

        class Model:
            def echo(self, value):
                return value

        def call():
            logs = [open(name, "rb") for name in glob.glob("frames-*")]
            for log in logs:
                log.seek(0, 2)
            model.echo("x")
            time.sleep(0.03)
            return [log.read().decode().split() for log in logs]

        with gpupool.Pool(1, devices="cpu") as pool:
            model = pool.load(Model)
            calls = sorted([call() for _ in range(30)], key=lambda each: sum(map(len, each)))
            print(json.dumps(calls[15]))
        """
    (line,) = scripts.run(source, env={"PYTHONPATH": f"{scripts.folder / 'hook'}:{ROOT}"})
    by_process = [[name for name in names if not name.startswith("call.")] for names in json.loads(line)]
    counts = sorted(len(names) - names.count(POLL) + (POLL in names) for names in by_process)
    assert len(counts) == 3 and counts[0] > 10 and sum(counts) <= 125, "\n".join(map(" ".join, by_process))

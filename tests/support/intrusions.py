"""Drives the public calls while finalisers, signal handlers and KeyboardInterrupt cut in at random bytecodes.

`python -m tests.support.intrusions SEED COUNT` makes COUNT intrusions, and prints how many there were of each kind.
Each round runs one scenario, with one interrupt or several finalisers or handlers, and then makes a plain call. The
seed decides the scenario, the kind and the bytecodes, counted through all the threads that it can strike; which
thread is there by then is up to the scheduler.
"""

import asyncio
import concurrent.futures
import faulthandler
import gc
import itertools
import json
import logging
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from collections import Counter
from contextlib import suppress
from unittest import mock

import numpy as np

import gpupool
from gpupool.client.connection.receiver import Receiver
from gpupool.reentry import Reentered
from tests.support import models

MAIN = threading.get_ident()
LARGE = np.arange(3000.0)  # which takes a slot
DOUBLE = models.model_bytes("g (float[N,2] x) => (float[N,2] y) { y = Add(x, x) }")
RECEIVER = Receiver._receive_until_replaced.__code__
TRACED = os.path.dirname(gpupool.__file__), concurrent.futures._base.__file__


class Model:
    name = "model"

    def echo(self, value):
        return value

    def count(self, stop):
        yield from range(stop)

    @gpupool.batched(max_batch=4)
    def negate(self, items):
        return [-item for item in items]


def same(found, wanted):
    assert np.array_equal(found, wanted), f"{found!r} is not {wanted!r}"


def servers_pool(name=None):
    return gpupool.shared(name, processes=1, devices="cpu")


class Scenarios:
    """Each method that begins with `try_` checks its own results."""

    def __init__(self, pool):
        self.pool = pool
        self.model = pool.load(Model)
        self.session = pool.session(DOUBLE, batching=gpupool.Batching(4))
        self.preloaded = servers_pool().load(Model)
        self.feeds = [{"x": np.full((1, 2), n, "f4")} for n in range(9)]
        self.related = None  # for an intruder: something to do with what the scenario is in the midst of

    def try_apply(self):
        same(self.pool.apply(np.negative, [LARGE]), -LARGE)

    def try_apply_async(self):
        told = []
        result = self.pool.apply_async(abs, [-1], callback=told.append)
        self.related = lambda: same(result.get(), 1)
        assert (result.get(), result.successful()) == (1, True) and told in ([], [1])

    def try_errors(self):
        assert isinstance(self.pool.submit(int, "x").exception(), ValueError)
        assert isinstance(self.pool.submit(abs, threading.Lock()).exception(), TypeError)

    def try_a_class_by_value(self):
        local = type("Local", (), {"__module__": "__main__"})
        assert type(self.model.echo(local())) is local

    def try_future(self):
        future = gpupool.submit(self.model.echo, LARGE)
        self.related = lambda: concurrent.futures.wait([future]) and same(future.result(), LARGE)
        future.add_done_callback(repr)
        future.running(), future.done(), future.cancelled()
        same(future.result(), LARGE)

    def try_cancel(self):
        futures = [self.pool.submit(abs, -n) for n in range(4)]
        self.related = futures[-1].cancel
        assert futures[-1].cancel() or futures[-1].result() == 3

    def try_wait(self):
        futures = [self.pool.submit(abs, -n) for n in range(3)]
        self.related = lambda: same(len(concurrent.futures.wait(futures).done), 3)
        assert concurrent.futures.wait(futures, return_when="FIRST_COMPLETED").done
        same(sorted(each.result() for each in concurrent.futures.as_completed(futures)), range(3))

    def try_map(self):
        same(self.pool.map(abs, range(0, -20, -1)), range(20))

    def try_map_of_a_generator(self):
        same(self.pool.map(abs, (-n for n in range(60))), range(60))  # which goes over to a thread of its own

    def try_map_of_large_items(self):
        same(self.pool.starmap(np.add, ((LARGE, n) for n in range(3)), 2), [LARGE + n for n in range(3)])

    def try_map_async(self):
        result = self.pool.map_async(abs, [-1, -2, -3])
        self.related = lambda: same(result.get(), [1, 2, 3])
        same(result.get(), [1, 2, 3])

    def try_imap(self):
        results, taken = self.pool.imap(abs, iter(range(8))), []
        self.related = lambda: taken.extend(itertools.islice(results, 1))
        found = list(results)
        self.related = None
        Intruder.current.stop()
        same(sorted(found + taken), range(8))

    def try_an_interrupted_imap_again(self):
        """It goes on, but for the item that was being handed over."""
        results, found = self.pool.imap(abs, range(8)), []
        try:
            for each in results:
                found.append(each)
        except KeyboardInterrupt:
            assert len(found + list(results)) >= 7
            raise

    def try_closing_an_imap(self):
        results = self.pool.imap_unordered(np.negative, itertools.repeat(LARGE))
        try:
            same(next(results), -LARGE)
            self.related = results.close
        finally:
            results.close()

    def try_batched_map(self):
        same(list(gpupool.imap(self.model.negate, range(9))), range(0, -9, -1))

    def try_session(self):
        same(self.session.run(None, self.feeds[1]), [[[2, 2]]])

    def try_session_map(self):
        same([y[0, 0] for (y,) in self.session.map(iter(self.feeds))], range(0, 18, 2))

    def try_stream(self):
        same(list(self.model.count(2)), [0, 1])
        next(self.model.count(2))

    def try_pinned(self):
        with gpupool.pinned(self.model) as one:
            assert gpupool.options(one.echo, timeout=60)(one.name) == "model"

    def try_asyncio(self):
        async def call():
            same(await asyncio.gather(*(gpupool.acall(self.model.echo, n) for n in range(2))), [0, 1])
            same([n async for n in gpupool.astream(self.model.count, 1)], [0])

        if not asyncio._get_running_loop():
            asyncio.run(call())

    def try_load_and_stats(self):
        handle = self.pool.load(dict, a=1)
        assert handle.get("a") == 1 and self.pool.stats().workers
        self.pool.unload(handle)

    def try_the_servers_pool(self):
        same(servers_pool().apply(np.negative, [LARGE]), -LARGE)
        same(pickle.loads(pickle.dumps(self.preloaded)).echo(1), 1)

    def try_loading_in_the_servers_pool(self):
        handle = servers_pool().load(list)
        handle.clear()  # an earlier load that was interrupted may still hold this resident
        handle.append(1)
        same(handle.copy(), [1])  # an intruder's equal load is another resident

    # These start processes, and so are drawn less often.

    def rarely_reload(self):
        self.pool.reload()

    def rarely_join(self):
        with gpupool.Pool(1, devices="cpu") as pool:
            result, results = pool.map_async(abs, [-1, -2]), pool.imap(abs, [-3])
            self.related = lambda: (pool.close(), pool.join())
            with suppress(ValueError, gpupool.PoolBroken):  # the intruder has closed it
                same(pool.map(abs, range(40)), range(40))
            pool.close()
            pool.join()
            same([*result.get(), *results], [1, 2, 3])

    def rarely_start_a_servers_pool(self):
        name = os.urandom(8).hex()
        self.related = lambda: same(servers_pool(name).apply(abs, [-1]), 1)
        try:
            same(servers_pool(name).load(dict, a=1).get("a"), 1)
        finally:
            self.related = None
            Intruder.current.stop()
            servers_pool(name).terminate()

    def rarely_terminate(self):
        with gpupool.Executor(1, devices="cpu") as executor, suppress(gpupool.PoolBroken, RuntimeError, ValueError):
            self.related = executor.pool.terminate
            same([executor.submit(abs, -1).result(), *executor.map(abs, [-2])], [1, 2])


class Garbage:
    def __init__(self, finaliser):
        self.cycle, self.finaliser = self, finaliser

    def __del__(self):
        self.finaliser()


class Intruder:
    """Counts the bytecodes of gpupool and of `concurrent.futures`, and strikes at some, one at a time."""

    current = None

    def __init__(self, kind, places, action):
        self.kind, self.places, self.action = kind, places, action
        self.steps = itertools.count()
        self.is_armed = True
        self.struck = []
        self._busy, self._inside = threading.Lock(), None

    def can_strike_here(self):
        return self.is_armed and not self._inside and (self.kind == "finaliser" or threading.get_ident() == MAIN)

    def strike(self):
        if not self._busy.acquire(blocking=False):
            return
        try:
            if not self.is_armed:
                return
            self._inside = threading.get_ident()
            self.struck.append(f"{self.kind} on {'the main' if self._inside == MAIN else 'another'} thread")
            if self.kind == "interrupt":
                self.is_armed = False
                raise KeyboardInterrupt
            if self.kind == "handler":
                signal.raise_signal(signal.SIGUSR1)
            else:
                Garbage(self.action)
                gc.collect(0)
        finally:
            self._inside = None
            self._busy.release()

    def stop(self):
        """Waits for an intrusion that is under way, unless this is it."""
        if self._inside != threading.get_ident():
            with self._busy:
                self.is_armed = False


def trace_call(frame, event, _):
    """A thread's outer frames outlast the round, and so are traced in any case."""
    is_wanted = Intruder.current is None or Intruder.current.can_strike_here()
    if frame.f_code.co_filename.startswith(TRACED) and (is_wanted or frame.f_code is RECEIVER):
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = trace_step, False, True
        return trace_step


def trace_step(frame, event, _):
    intruder = Intruder.current
    if intruder and intruder.can_strike_here() and next(intruder.steps) in intruder.places and event == "opcode":
        intruder.strike()
    return trace_step


def run(seed, count, strikes=30, rare_share=0.002):
    """`strikes` is the most finalisers or handlers in a round, and `rare_share` the chance of a slow scenario."""
    draw, tally, faults, lengths = random.Random(seed), Counter(), [], {}
    usual, rare = ([name for name in dir(Scenarios) if name.startswith(start)] for start in ("try_", "rarely_"))

    def note_unraisable(unraisable):
        if unraisable.exc_type is not KeyboardInterrupt:  # which Python drops when it strikes a `__del__`
            faults.append(unraisable.exc_value)

    def intrude(*_):
        try:
            choice, related = next(choices), scenarios.related
            if choice == "related" and related:
                try:
                    related()
                except Reentered:
                    tally["waits refused"] += 1
            elif choice in usual:
                getattr(nested, choice)()
            nested.try_apply()
        except BaseException as error:
            faults.append(error)

    gc.disable()  # so that a collection which is wanted is never skipped for one that is under way
    # A short tick also replaces receivers that were only slow.
    mock.patch("gpupool.client.connection.threads._TICK", 0.002).start()
    logging.getLogger("asyncio").disabled = True  # it reports each task that an interrupt ends
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    sys.unraisablehook = note_unraisable
    signal.signal(signal.SIGUSR1, intrude)
    threading.settrace(trace_call)
    with gpupool.Pool(2, devices="cpu") as pool:
        scenarios, nested = Scenarios(pool), Scenarios(pool)
        while tally["all"] < count:
            faulthandler.dump_traceback_later(40, exit=True)
            name = draw.choice(rare if draw.random() < rare_share else usual)
            kind = draw.choice(["finaliser", "handler", "interrupt", "interrupt"])
            key, places = (
                (name, kind == "finaliser"),
                [draw.random() for _ in range(1 if kind == "interrupt" else strikes)],
            )
            choices = iter([draw.choice([draw.choice(usual), "related", *["plain"] * 8]) for _ in places])
            intruder = Intruder(kind, {int(place * lengths.get(key, 1000)) for place in places}, intrude)
            Intruder.current, scenarios.related = intruder, None
            sys.settrace(trace_call)
            try:
                getattr(scenarios, name)()
            except BaseException as error:
                if not (isinstance(error, KeyboardInterrupt) and kind == "interrupt"):
                    faults.append(error)
            else:
                lengths[key] = next(intruder.steps)
            sys.settrace(None)
            intruder.stop()
            tally.update(intruder.struck, all=len(intruder.struck))
            if faults:
                raise BaseExceptionGroup(f"{name}, after {intruder.struck}", faults)
            nested.try_apply()
            gc.collect(0)
        scenarios.related = None
        gc.collect()
        pool.close()
        pool.join()  # which would hang on anything that was left open
    faulthandler.dump_traceback_later(40, exit=True)  # for a hang at exit
    return tally


if __name__ == "__main__":
    from tests.support import intrusions  # so that `Model` travels by name

    print(json.dumps(intrusions.run(*map(json.loads, sys.argv[1:]))))

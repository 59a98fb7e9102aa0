"""A connection's own threads, none of which starts before it has work. The user's finalisers can run on them too."""

import _thread
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from gpupool.reentry import Bell, Latch, start_thread

Job = Callable[[], object]

CANNOT_START = (OSError, RuntimeError)  # at the limit on threads, or as Python 3.12 exits
_TICK = 0.025  # seconds between a watcher's checks


def are_greenlets() -> bool:
    """Whether gevent has replaced threads."""
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def is_in_gevents_thread_pool() -> bool:
    """Whether a greenlet that is started here would stop running as soon as this thread falls idle."""
    return are_greenlets() and threading.get_native_id() != os.getpid()


class Background:
    """A thread that does jobs one after another. A job must not raise."""

    def __init__(self) -> None:
        # Each job lies in a list of its own, so that taking it out claims it in one step.
        self._jobs: deque[list[Job]] = deque()
        self._posted = Bell()  # a `SimpleQueue` would block the hub, if gevent's patches came after it
        self._is_open = True
        self._is_started = False
        self._thread: dict[None, int] = {}  # of several that start at once, `setdefault` picks one
        self._ended = Latch()

    def start(self) -> None:
        start_thread(self._work)
        self._is_started = True

    def post(self, job: Job) -> None:
        """Queues a job, or does it here and now if the thread has closed or cannot start."""
        if self._is_open and not self._is_started:
            with suppress(*CANNOT_START):
                self.start()
        unclaimed = [job]
        if self._is_started:
            self._jobs.append(unclaimed)
            self._posted.ring()
        if not (self._is_started and self._is_open):
            _do_unless_claimed(unclaimed)

    def close(self) -> None:
        self._is_open = False
        self._posted.ring()

    def join(self) -> None:
        if self._is_started and not self.is_current():
            self._ended.wait()

    def is_current(self) -> bool:
        return _thread.get_ident() == self._thread.get(None) and not self._ended.is_set

    def _work(self) -> None:
        me = _thread.get_ident()
        if self._thread.setdefault(None, me) == me and not self._ended.is_set:
            while self._is_open or self._jobs:
                self._posted.wait_for(lambda: self._jobs or not self._is_open)
                while self._jobs:
                    _do_unless_claimed(self._jobs.popleft())
            self._ended.set()


def _do_unless_claimed(unclaimed: list[Job]) -> None:
    try:
        job = unclaimed.pop()
    except IndexError:
        return
    job()


class Relay:
    """Keeps a loop going when a finaliser holds its thread up, by starting it again on a fresh thread.

    The loop keeps `due` up to date, and a watcher thread starts a replacement when `due` is long past. The old thread
    returns once its `is_replaced()` is true. Until then both run the loop, so the loop must be right for any number of
    threads. The timing here decides only how soon the loop goes on: usually within 0.1 s.
    """

    def __init__(self, loop: Callable[[Callable[[], bool]], None], allowance: Callable[[], float]) -> None:
        """`allowance` says how many seconds the loop's present step may take."""
        self.due = 0.0  # when the loop's present step began, or when its sleep will end
        self.is_started = False
        self._loop = loop
        self._allowance = allowance
        self._numbers = count(1)
        self._runner = 0  # the number of the newest thread that runs the loop
        self._watcher: dict[None, int] = {}  # of several that start at once, `setdefault` picks one
        self._stopped = Latch()

    def start(self) -> None:
        self._start_runner()
        start_thread(self._watch)
        self.is_started = True

    def stop(self) -> None:
        self._stopped.set()

    def _start_runner(self) -> None:
        self.due, runner = time.monotonic(), next(self._numbers)
        start_thread(partial(self._loop, lambda: self._runner > runner))
        self._runner = max(runner, self._runner)

    def _watch(self) -> None:
        seen, pause, me = None, _TICK, _thread.get_ident()
        while self._watcher.setdefault(None, me) == me and not self._stopped.wait(pause):
            due, pause = self.due, _TICK
            if due == seen:  # the loop has not moved since the last check
                late = time.monotonic() - due
                pause = max(-late, _TICK)
                if late > _TICK + self._allowance():
                    with suppress(*CANNOT_START):
                        self._start_runner()
            seen = due

"""A connection's own threads. The user's finalisers can run on them too: see `gpupool.reentry`."""

import _thread
import logging
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpupool.reentry import Latch, start_thread

logger = logging.getLogger("gpupool")

Job = Callable[[], object]

_TICK = 0.025


class Background:
    """A thread that does jobs one after another."""

    def __init__(self) -> None:
        # Each job lies in a list of its own, so that taking it out claims it in one step.
        # The class is looked up only now, so that gevent's replacement is used.
        self._jobs: queue.SimpleQueue[list[Job] | None] = queue.SimpleQueue()
        self._is_open = True
        self._thread: int | None = None
        self._ended = Latch()

    def start(self) -> None:
        self._thread = start_thread(self._work)

    def post(self, job: Job) -> bool:
        """Queues a job. It returns False if the thread has closed, so that the job will never run."""
        self._jobs.put(unclaimed := [job])
        return self._is_open or _claim(unclaimed) is None

    def close(self) -> None:
        self._is_open = False
        self._jobs.put(None)

    def join(self) -> None:
        if not self.is_current():
            self._ended.wait()

    def is_current(self) -> bool:
        return _thread.get_ident() == self._thread and not self._ended.is_set

    def _work(self) -> None:
        while (unclaimed := self._jobs.get()) is not None:
            if job := _claim(unclaimed):
                run_callback(job)
                del job
        self._ended.set()


def _claim(unclaimed: list[Job]) -> Job | None:
    try:
        return unclaimed.pop()
    except IndexError:
        return None


def run_callback(job: Job) -> None:
    try:
        job()
    except BaseException:
        logger.exception("a callback raised")


class Relay:
    """Keeps a loop going when a finaliser holds its thread up, by starting it again on a fresh thread.

    The loop keeps `due` up to date, and returns once its `is_relieved()` is true. Until then two threads may run it
    at once, so it must be right for any number, and the timing here decides only how soon it goes on.
    """

    def __init__(self, loop: Callable[[Callable[[], bool]], None], allowance: Callable[[], float]) -> None:
        """`allowance` says how many seconds the loop's present step may take."""
        self.due = 0.0  # when its present step began, or when its sleep will end
        self._loop = loop
        self._allowance = allowance
        self._runner = 0
        self._stopped = Latch()

    def start(self) -> None:
        self._start_runner()
        start_thread(self._watch)

    def stop(self) -> None:
        self._stopped.set()

    def _start_runner(self) -> None:
        self.due, runner = time.monotonic(), self._runner + 1
        start_thread(partial(self._loop, lambda: self._runner > runner))
        self._runner = runner

    def _watch(self) -> None:
        seen, pause = None, _TICK
        while not self._stopped.wait(pause):
            due, pause = self.due, _TICK
            if due == seen:
                late = time.monotonic() - due
                pause = max(-late, _TICK)
                if late > _TICK + self._allowance():
                    with suppress(OSError):  # out of threads, for now
                        self._start_runner()
            seen = due

"""Ways for a caller's threads to wait for each other that Ctrl-C and users' callbacks cannot jam.

`threading.Event` and `Condition` take their lock in Python code. An interrupt there leaves it held, and the
receiver thread would then block on it for ever.
"""

import logging
import queue
import threading
from collections.abc import Callable

logger = logging.getLogger("gpupool")


class Latch:
    __slots__ = ("_gate", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        if self.is_set:
            return True
        if timeout is None:
            with self._gate:
                return True
        if self._gate.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX)):
            self._gate.release()
        return self.is_set


class Background:
    def __init__(self, name: str) -> None:
        # Looked up only now, so that gevent's replacement is used.
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._is_open = True
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def post(self, job: Callable[[], object]) -> bool:
        """False if the thread has closed, so that the job will never run. A finaliser may call this."""
        with self._lock:
            if self._is_open:
                self._jobs.put(job)
            return self._is_open

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            self._jobs.put(None)

    def join(self) -> None:
        if not self.is_current():
            self._thread.join()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _work(self) -> None:
        while job := self._jobs.get():
            run_callback(job)
            del job


def run_callback(job: Callable[[], object]) -> None:
    try:
        job()
    except (Exception, SystemExit):
        logger.exception("a callback raised")

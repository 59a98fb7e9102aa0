"""A one-time event that Ctrl-C cannot jam.

`threading.Event` and `Condition` take their lock in Python code. An interrupt there leaves it held, and the
receiver thread would then block on it for ever.
"""

import threading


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

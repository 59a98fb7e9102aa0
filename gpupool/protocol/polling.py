"""Polls for a moment before sleeping, while messages have been following each other closely.

On a virtual machine, waking a sleeping core costs more than the rest of a small call. Polling yields to any
other work, and stops as soon as the waits grow long, so an idle or CPU-bound pool does none.
"""

import os
import time
from collections.abc import Callable

Events = list[tuple[int, int]]

_WINDOW = 500e-6
_LIVELY = 1e-3  # longer than the window, as waits are longer until the polling has begun
_LONGEST_COUNTED = 20e-3
_CROWDED = 1.5e-3
_LEAST_REST, _MOST_REST = 0.05, 3.0


class Poller:
    def __init__(self, poll: Callable[[float], Events]) -> None:
        self._poll = poll
        self._usual_wait = _LIVELY
        self._rest, self._rest_until = _LEAST_REST, 0.0

    def wait(self, timeout: float, is_worthwhile: bool = True) -> Events:
        """`timeout` is in the units of `poll`, and negative for none."""
        poll, began = self._poll, time.monotonic()
        events = None
        if is_worthwhile and timeout and self._usual_wait < _LIVELY and began >= self._rest_until:
            while not (events := poll(0)) and time.monotonic() < began + _WINDOW:
                os.sched_yield()
            # Yielding to busy work gives up a whole time slice, where a sleeper would be woken at once.
            if time.monotonic() > began + _CROWDED:
                is_still_crowded = began < self._rest_until + _LEAST_REST
                self._rest = min(4 * self._rest, _MOST_REST) if is_still_crowded else _LEAST_REST
                self._rest_until = began + self._rest
        events = events or poll(timeout)
        self._usual_wait += (min(time.monotonic() - began, _LONGEST_COUNTED) - self._usual_wait) / 8
        return events

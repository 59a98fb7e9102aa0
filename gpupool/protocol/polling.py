"""Polls for a moment before sleeping, while messages have been following each other closely.

On a virtual machine, waking a sleeping core costs more than the rest of a small call. Polling yields to any
other work, and stops as soon as the waits grow long, so an idle or CPU-bound pool does none. Where the
cores are busy, it rests for so long that it costs next to nothing.
"""

import os
import time
from collections.abc import Callable

Events = list[tuple[int, int]]

_WINDOW = 500e-6
_LIVELY = 1e-3  # longer than the window, as waits are longer until the polling has begun
_LONGEST_COUNTED = 20e-3
_MOST_LOST = 0.01  # the share of its time that a process may lose by polling
_CREDIT = 1.0  # the seconds over which that is reckoned, so that one hiccup stops nothing


class Poller:
    def __init__(self, poll: Callable[[float], Events]) -> None:
        self._poll = poll
        self._usual_wait = _LIVELY
        self._rest_until = 0.0

    def wait(self, timeout: float, is_worthwhile: bool = True) -> Events:
        """`timeout` is in the units of `poll`, and negative for none."""
        poll, began = self._poll, time.monotonic()
        events = None
        if is_worthwhile and timeout and self._usual_wait < _LIVELY and began >= self._rest_until:
            while not (events := poll(0)) and time.monotonic() < began + _WINDOW:
                os.sched_yield()
            # Yielding to busy work gives up a whole time slice, where a sleeper would be woken at once.
            if (lost := min(time.monotonic() - began - 2 * _WINDOW, _LONGEST_COUNTED)) > 0:
                self._rest_until = max(self._rest_until, began - _CREDIT) + (lost + _WINDOW) / _MOST_LOST
        events = events or poll(timeout)
        self._usual_wait += (min(time.monotonic() - began, _LONGEST_COUNTED) - self._usual_wait) / 8
        return events

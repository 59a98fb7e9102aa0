"""Lets a batch wait briefly for the callers that the previous batch has just answered.

On a GPU a small batch takes as long as a full one. Callers that loop would settle into two groups that alternate, as
each batch would leave just before the previous batch's callers were back. So the end of a batch opens a short *window*,
in which the next batch waits until as many calls have arrived as were answered. A lone caller never waits, as its own
next call is the only one awaited.

- The window is a share of a batch's fixed cost, as that cost is all that a fuller batch can save. The share shrinks as
  rows get more expensive, so on a CPU the window is next to nothing.
- No batch waits unless callers have been coming back within the window. Calls that arrive at random are as frequent
  just before a batch ends as just after, so only the excess counts. It is measured whether or not a batch waits.
- A pin that has been closed is no longer awaited, so a user who has had the last token holds up nobody.
"""

from collections import deque

from gpupool.batching.packing import Cost
from gpupool.coordinator.core.state import OpenCall, Pin

_WINDOW = 0.5  # of a batch's fixed cost, where rows cost nothing
_LEAST_RETURNING = 0.5  # the share of the answered callers that must be coming back, for a wait to pay
_MEMORY = 0.95  # each new window multiplies the counts of the earlier windows by this
_MOST_ARRIVALS = 4096  # that are remembered


class Gathering:
    """Watches the single calls to one batched method, and says how long its next batch should wait."""

    def __init__(self) -> None:
        self._group: object = None  # the name of the group whose batch opened the window
        self._until = 0.0  # when the window closes
        self._awaited = 0  # callers that were answered in this window, and are not back yet
        self._overdue = 0  # the same for the previous window, as a caller may wait for calls in two batches
        self._pins: list[Pin] = []  # of the callers that were answered in this window
        self._may_count = 0  # further arrivals in this window that can be returning callers
        self._arrivals: deque[float] = deque(maxlen=_MOST_ARRIVALS)  # the times of the latest calls
        self._answered = 4.0  # calls in recent windows; it starts above 0, so that a few lucky arrivals prove nothing
        self._returned = 0.0  # how many more calls arrived in those windows than just before them

    def call_arrived(self, now: float) -> None:
        self._arrivals.append(now)
        if self._awaited:
            self._awaited -= 1
        elif self._overdue:
            self._overdue -= 1
        if now < self._until and self._may_count:
            self._may_count -= 1
            self._returned += 1

    def batch_ended(self, group: object, calls: list[OpenCall], cost: Cost, cells: int, now: float) -> None:
        """Opens a window, in which these calls' callers are awaited. Another worker's batch may have opened it."""
        self._drop_closed_pins()
        if now >= self._until:
            window, arrivals = _window(cost, cells), self._arrivals
            while arrivals and arrivals[0] <= now - window:
                arrivals.popleft()
            self._group, self._until, self._pins = group, now + window, []
            self._overdue, self._awaited, self._may_count = self._awaited, 0, len(arrivals)
            self._answered *= _MEMORY
            self._returned = _MEMORY * self._returned - len(arrivals)
        self._pins += [call.pin for call in calls if call.pin]
        self._awaited += len(calls)
        self._may_count += len(calls)
        self._answered += len(calls)

    def _drop_closed_pins(self) -> None:
        still_open = [pin for pin in self._pins if not pin.is_closed]
        self._awaited = max(self._awaited - len(self._pins) + len(still_open), 0)
        self._pins = still_open

    def wait_until(self, group: object) -> float:
        """Returns until when a batch of this group should wait for more calls, or 0."""
        if self._pins:
            self._drop_closed_pins()
        callers_return = self._returned >= _LEAST_RETURNING * self._answered
        is_any_missing = self._awaited or self._overdue
        return self._until if is_any_missing and callers_return and group == self._group else 0


def _window(cost: Cost, cells: int) -> float:
    """Returns the seconds that a wait may last after a batch of this size."""
    fixed, whole = cost.predict(0), cost.predict(cells)
    return _WINDOW * fixed * (fixed / whole) if fixed else 0

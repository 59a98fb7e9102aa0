"""What is particular to a shared pool: how long it lingers, and which versions of files its workers hold.

It lives while a caller holds it, and a little longer while the server lives, to bridge a web worker's restart.
"""

from collections.abc import Callable

from gpupool.coordinator.core.state import Caller, Worker

BRIDGE_SECONDS = 30.0
_POLL = 0.2

Process = tuple[int, int]


class Linger:
    def __init__(self, is_alive: Callable[[Process], bool]) -> None:
        self._is_alive = is_alive
        self._bridges: dict[Process, float] = {}  # parents that may restart a caller, and until when
        self._look_at = 0.0
        self._can_be_found = True  # or else a restarted web worker would not come back here

    def expect_nobody(self) -> None:
        self._can_be_found = False
        self._bridges.clear()

    def caller_left(self, caller: Caller, now: float) -> None:
        if caller.parent is not None and self._can_be_found:
            self._bridges[caller.parent] = now + BRIDGE_SECONDS

    def bridged_until(self, now: float) -> float | None:
        """When to ask again, or None if nobody is expected back."""
        if self._bridges and now >= self._look_at:
            self._look_at = now + _POLL
            self._bridges = {p: until for p, until in self._bridges.items() if now < until and self._is_alive(p)}
        return self._look_at if self._bridges else None


class Versions:
    def __init__(self) -> None:
        self._latest: dict[bytes, str] = {}

    def record(self, worker: Worker, stamps: dict[bytes, str | None]) -> bytes | None:
        """Returns a file that this worker has read in another version than the last worker did."""
        changed = None
        for path, stamp in stamps.items():
            if stamp is None:
                worker.stamps.pop(path, None)
                self._latest.pop(path, None)
            else:
                changed = path if self._latest.get(path, stamp) != stamp else changed
                worker.stamps[path] = self._latest[path] = stamp
        return changed

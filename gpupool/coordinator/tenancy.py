"""How long a shared pool and its residents live: while a caller holds them, and a little longer while the
server lives, to bridge a web worker's restart. It does no I/O."""

from collections.abc import Callable

from gpupool.coordinator.state import Caller

BRIDGE_SECONDS = 30.0
_POLL = 0.2

Process = tuple[int, int]


class Tenancy:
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

"""What is particular to a shared pool: how long it lingers, and the variables that it takes on from its callers.

It lives while a caller holds it, and a little longer while the server lives, to bridge a web worker's restart.
"""

from collections.abc import Callable

from gpupool.coordinator.core.state import Caller
from gpupool.protocol.messages import Variables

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


class Environment:
    """A load brings along the variables that its process has set since it chose the pool."""

    def __init__(self) -> None:
        self.variables: Variables = {}
        self._brought: dict[str, Variables] = {}  # by token

    def take_on(self, token: str, variables: Variables, is_loaded: bool) -> bytes | None:
        """Returns a variable for which workers may have read another value. Then it takes none."""
        brought = self._brought.get(token, {}) if is_loaded else variables
        for name in sorted(variables.keys() | brought.keys()):
            if name not in variables or name not in brought:
                return name
            if self.variables.get(name, variables[name]) != variables[name]:
                return name
        self._brought.pop(token, None)
        if variables:
            self._brought[token] = variables
        self.variables = self.variables | variables
        return None

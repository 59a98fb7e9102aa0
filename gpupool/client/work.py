"""Says what is to be called, where and under which limits, and encodes the arguments for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpupool.client.connection import Connection
from gpupool.client.link import Link
from gpupool.wire import values
from gpupool.wire.definitions import Definitions
from gpupool.wire.messages import Spread, Submit, Target
from gpupool.wire.pickling import Pickler


@dataclass(frozen=True, slots=True)
class Work:
    link: Link
    function: Callable[..., Any] | None = None  # or else a resident's method
    resident: int | None = None
    method: str = ""
    is_pure: bool = False  # so it is retried once unless the pool says otherwise


class Encoder:
    """Encodes one call, or all the chunks of one map."""

    def __init__(self, work: Work, connection: Connection, spread: Spread) -> None:
        self._work = work
        self._segment = connection.segment
        self._definitions = Definitions()
        self._function = None if work.function is None else self._definitions.pickle(work.function)
        limits = connection.pool.limits
        self._target = Target(spread, work.resident, work.method)
        self._timeout = limits.timeout
        self._retries = int(work.is_pure) if limits.retries is None else limits.retries
        self.classes = self._definitions.classes

    def item(self, item: Any, slots: list[int]) -> bytes:
        return values.encode(item, self._definitions.pickle, self._segment, slots)

    def preludes(self, slots: list[int]) -> list[bytes]:
        """The function, the first time, and the definitions that items have needed since the last."""
        prelude = self._definitions.take_prelude(self._function)
        self._function = None
        if prelude is None:
            return []
        return [values.encode(prelude, lambda value: Pickler().pickle(value), self._segment, slots)]

    def request(self, call: int, items: list[bytes], preludes: list[bytes]) -> Submit:
        return Submit(call, self._target, items, preludes, self._timeout, self._retries)

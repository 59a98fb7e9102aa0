"""Says what is to be called, where and under which limits, and encodes the arguments for it."""

from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from gpupool.client.connection import Connection
from gpupool.client.fingerprints import fingerprint
from gpupool.client.traits import Batcher
from gpupool.wire import classes, values
from gpupool.wire.definitions import Definitions
from gpupool.wire.messages import Spread, Submit, Target, Trait, pack
from gpupool.wire.pickling import INLINE_LIMIT, Pickled, Pickler

_MOST_CACHED = 64
_constant_preludes: dict[object, list[bytes]] = {}


@dataclass(slots=True)
class Work:
    connection: Connection
    keeper: object  # what keeps the pool and the resident alive until the work has ended
    function: Callable[..., Any] | None = None  # or else a resident's method
    resident: int | None = None
    method: str = ""
    pin: int | None = None
    timeout: float | EllipsisType | None = ...  # the pool's
    retries: int | None = None  # the pool's
    batcher: Batcher | None = None


class Encoder:
    """Encodes one call, or all the chunks of one map."""

    def __init__(self, work: Work, spread: Spread) -> None:
        connection = work.connection
        self._segment = connection.segment
        self._definitions: Definitions | None = None  # plain values need none
        self._unsent: list[bytes] = []
        self._function: Pickled | None = None
        self.classes: list[type] = []
        if work.function is not None:
            if key := fingerprint(work.function):
                self._unsent = _constant_prelude(key, work.function)
            if not self._unsent:
                self._function = self._pickle(work.function)
        limits = connection.pool.limits
        self._target = Target(spread, work.resident, work.method)
        self._timeout = limits.timeout if work.timeout is ... else work.timeout
        self._retries = (limits.retries or 0) if work.retries is None else work.retries
        self._pin = work.pin
        self._batcher = work.batcher

    def item(self, item: Any, slots: list[int]) -> bytes:
        return values.encode(item, self._pickle, self._segment, slots)

    def trait(self, item: Any) -> Trait | None:
        return None if self._batcher is None else self._batcher.trait(self._target.spread, item)

    def preludes(self, slots: list[int]) -> list[bytes]:
        """The function, the first time, and the definitions that items have needed since the last."""
        preludes = self._unsent
        if self._definitions and (prelude := self._definitions.take_prelude(self._function)):
            preludes = [*preludes, values.encode(prelude, Pickler().pickle, self._segment, slots)]
        self._function, self._unsent = None, []
        return preludes

    def request(self, call: int, items: list[bytes], preludes: list[bytes], traits: list[Trait | None]) -> Submit:
        request = Submit(call, self._target, items, preludes, self._timeout, self._retries, pin=self._pin)
        if self._batcher is not None:
            request.batching, request.traits = self._batcher.described.limits, traits
        return request

    def _pickle(self, value: object) -> Pickled:
        if self._definitions is None:
            self._definitions = Definitions()
            self.classes = self._definitions.classes
        return self._definitions.pickle(value)


def _constant_prelude(key: object, function: Callable[..., Any]) -> list[bytes]:
    """Empty if it is too large to ride in a message."""
    preludes = _constant_preludes.get((origin := classes.origin, key))
    if preludes is None:
        definitions = Definitions()
        prelude = definitions.take_prelude(definitions.pickle(function))
        assert prelude is not None
        stream = Pickler().pickle(prelude._replace(is_constant=True)).stream
        preludes = [pack(values.Short(stream))] if len(stream) < INLINE_LIMIT else []
        if len(_constant_preludes) >= _MOST_CACHED:
            _constant_preludes.clear()
        _constant_preludes[origin, key] = preludes
    return preludes

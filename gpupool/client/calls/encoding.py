"""Says what is to be called, where and under which limits, and encodes the arguments for it."""

from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from msgspec import Struct, structs

from gpupool import context
from gpupool.batching.layout import Forms
from gpupool.batching.methods import Lengths, kind_of_keywords
from gpupool.batching.packing import Cost
from gpupool.client.calls.deadlock import watch_for_deadlocks
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.tracing import Span
from gpupool.description import Batchable
from gpupool.errors import GpuPoolError
from gpupool.protocol.messages import MAP_PRIORITY, BatchKey, CallKind, Submit, Target, Variables
from gpupool.values import payloads
from gpupool.values.constants import constant_preludes
from gpupool.values.payloads import Outline
from gpupool.values.pickling import Pickled, Pickler
from gpupool.values.script import Definitions


class Batcher:
    """Says which calls of one method can share a batch. The coordinator sees only their keys, never the values."""

    def __init__(self, described: Batchable) -> None:
        self.described = described
        self.forms = None if described.layout is None else Forms(described.layout)  # only a session has these
        self._lengths = Lengths(described.length)
        self.cost = Cost()  # of the batches that this process's maps have made

    def key(self, call_kind: CallKind, item: Any, outline: Outline | None) -> BatchKey | None:
        """Gives a call's batch key, or None if it must run alone. A malformed call must, to get its own error."""
        try:
            if self.forms is None:
                return self._method_key(call_kind, item)
            names, feed = item
            if outline is None:
                if call_kind is not CallKind.STAR or isinstance(names, str) or not isinstance(feed, Mapping):
                    return None
                feed = {name: _as_array(value) for name, value in feed.items()}
            form = self.forms.of(names, feed, outline)
        except Exception:
            return None
        return None if form is None else form.key

    def _method_key(self, call_kind: CallKind, item: Any) -> BatchKey | None:
        if call_kind is CallKind.STAR:
            return None
        keywords = None
        if call_kind is CallKind.FULL:
            (item,), keywords = item
        return BatchKey(kind_of_keywords(keywords) if keywords else 0, 1, self._lengths.of(item))


def arrange_run(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Rewrites the arguments of a session's `run` as plain `(output_names, feed)`, where that means the same."""
    given = dict(zip(("output_names", "input_feed", "run_options"), args, strict=False), **kwargs)
    is_plain = len(given) == len(args) + len(kwargs) and given.pop("run_options", None) is None
    if is_plain and given.keys() == {"output_names", "input_feed"}:
        return (given["output_names"], given["input_feed"]), {}
    return args, kwargs


def _outline(arguments: tuple[Any, ...]) -> Outline | None:
    """Gives the names, types and shapes of `(output_names, feed)`, if the feed is of plain arrays."""
    if len(arguments) != 2 or not isinstance(arguments[1], dict):
        return None
    names = arguments[0]
    are_names = names is None or (type(names) in (list, tuple) and {str}.issuperset(map(type, names)))
    return payloads.outline_of(names, arguments[1]) if are_names else None


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, list | int | float) else value


class Work(Struct):
    """What is to be called, in which pool, and with which options: all of a call but its arguments."""

    connection: Connection
    keeper: object  # keeps the pool and the resident alive until the work has ended; for a method, it is the handle
    function: Callable[..., Any] | None = None  # None for a resident's method
    resident: int | None = None
    method: str = ""
    pin: int | None = None  # ties the work to one worker
    timeout: float | EllipsisType | None = ...  # by default the pool's
    retries: int | None = None  # by default the pool's, or else one for a session's `run`, which is pure
    priority: int | None = None  # by default 0 for a single call, and MAP_PRIORITY for a map
    queue_timeout: float | EllipsisType | None = ...  # by default the pool's for a single call, and none for a map
    batcher: Batcher | None = None  # if the method is batched
    takes_feed: bool = False  # the method is a session's `run`
    sets_mode: bool = False  # the method is in `Description.mode_setters`, so a plain call is a broadcast
    variables: Variables | None = None  # as in `Target`
    request: Submit | None = None  # `blank_request()`, kept so that each single call need not make it
    span: Span | None = None  # for a stream's steps, the stream's span

    def blank_request(self, is_map: bool = False) -> Submit:
        """Gives a request that lacks only what differs from call to call: the id, the arguments and the batch key."""
        if context.worker is not None:
            watch_for_deadlocks()
        limits, target = self.connection.pool.limits, Target(CallKind.ONE, self.resident, self.method, self.variables)
        timeout = limits.timeout if self.timeout is ... else self.timeout
        usual_retries = int(self.takes_feed) if limits.retries is None else limits.retries
        usual_priority = MAP_PRIORITY if is_map else 0
        usual_wait = None if is_map else limits.queue_timeout
        request = Submit(0, target, [], [], timeout, usual_retries if self.retries is None else self.retries)
        request.pin = self.pin
        request.priority = usual_priority if self.priority is None else self.priority
        request.queue_timeout = usual_wait if self.queue_timeout is ... else self.queue_timeout
        request.batching = None if self.batcher is None else self.batcher.described.limits
        return request

    def own_object(self) -> Any:
        """Gives the outcome of a method that has returned its resident: the handle, or else an error.

        Such a method has usually changed the resident. A handle that also leads to unchanged copies would give
        answers that depend on the worker.
        """
        workers = self.connection.pool.processes
        if self.pin is not None or workers == 1:
            return self.keeper
        name = self.method or "__call__"
        return GpuPoolError(
            f"{name}() returned its own object, but ran in only one of {workers} workers, whose copies may now differ. "
            f"To change every copy, call it in the factory, or write gpupool.broadcast(handle.{name}, ...)."
        )


class Encoder:
    """Encodes one call, or all the chunks of one map."""

    # These are set only if a function or an argument has to be pickled.
    _definitions: Definitions | None = None
    _function: Pickled | None = None
    _unsent: list[bytes] | None = None
    classes: Sequence[type] = ()

    def __init__(self, work: Work, call_kind: CallKind, is_map: bool = False) -> None:
        self._segment = work.connection.segment
        if work.function is not None:
            self._unsent = constant_preludes(work.function)
            if not self._unsent:
                self._function = self._pickle(work.function)
        self._blank = work.blank_request(is_map) if is_map or work.request is None else work.request
        self._target = structs.replace(self._blank.target, call_kind=call_kind)
        self._batcher = work.batcher
        self._takes_feed = work.takes_feed and call_kind is CallKind.STAR

    def item(self, item: Any, slots: list[int]) -> tuple[bytes, BatchKey | None]:
        """Gives the item's payload, and its key if it can be batched. The slots that it takes are added to `slots`."""
        payload = outline = None
        if self._takes_feed and (outline := _outline(item)):
            payload = payloads.encode_feed(outline, item[1], self._segment, slots)
        payload = payload or payloads.encode(item, self._pickle, self._segment, slots)
        return payload, None if self._batcher is None else self._batcher.key(self._target.call_kind, item, outline)

    def preludes(self, slots: list[int]) -> list[bytes]:
        """Gives the function and the definitions that the items so far need, unless an earlier call gave them."""
        preludes = self._unsent or []
        if self._definitions and (prelude := self._definitions.take_prelude(self._function)):
            preludes = [*preludes, payloads.encode(prelude, Pickler().pickle, self._segment, slots)]
        self._function, self._unsent = None, None
        return preludes

    def request(self, call: int, items: list[bytes], preludes: list[bytes], key: BatchKey | None = None) -> Submit:
        return structs.replace(self._blank, call=call, target=self._target, items=items, preludes=preludes, key=key)

    def _pickle(self, value: object) -> Pickled:
        if self._definitions is None:
            self._definitions = Definitions()
            self.classes = self._definitions.classes
        return self._definitions.pickle(value)

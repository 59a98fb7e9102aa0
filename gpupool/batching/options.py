"""How a user asks for batching: `Batching` for a session, and `@batched` for a method."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from types import GeneratorType, MethodType
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from gpupool.checks import public, seconds, whole
from gpupool.protocol.messages import MAX_WAIT

Self = TypeVar("Self")
Item = TypeVar("Item")
Result = TypeVar("Result")
Keywords = ParamSpec("Keywords")

_INSTEAD_OF_YIELDING = (
    "To stream, batch one step of each caller, and call that in a loop through a pinned handle: see "
    "'Generating step by step' in docs/batching.md"
)


@public
@dataclass(frozen=True)
class Batching:
    """Lets calls to a session merge, from all threads, processes and maps.

    Args:
        max_batch: The most rows that the model gets at once. A call with more is split.
        max_wait: Seconds, up to 60, that a call may wait for others to join it. It is seldom needed, as calls merge
            while a worker is busy.
        pad: The fill value of each input whose length may differ between calls. A dimension is padded only if every
            input that has it has a fill value.
        shared: Inputs with no batch axis. Calls merge only where these are equal.
    """

    max_batch: int = 32
    max_wait: float = 0.0
    pad: Mapping[str, Any] | None = None
    shared: Collection[str] = ()

    def __post_init__(self) -> None:
        _check_limits(self.max_batch, self.max_wait)
        if self.pad is not None and not isinstance(self.pad, Mapping):
            raise TypeError(f"pad must map input names to fill values, such as {{'input_ids': 0}}, not {self.pad!r}")
        if isinstance(self.shared, str):
            raise TypeError(f"shared must be a list of input names, such as [{self.shared!r}]")


@dataclass(frozen=True)
class UnaskedBatching(Batching):
    """Batching that is a job's default, and not its user's choice.

    The proofs can miss that rows affect a label. So a label must be one that the graph shows to be made row by row.
    """

    outputs: Sequence[str] | None = None  # those that every call asks for, or None for all


@dataclass(frozen=True)
class BatchedMethod:
    """A method that `@batched` has wrapped, with the decorator's arguments."""

    function: Callable[..., Any]
    max_batch: int
    max_wait: float
    length: Callable[[Any], int] | None

    def run(self, resident: object, items: list[Any], keywords: Mapping[str, Any]) -> list[Any]:
        """Calls the method on a batch, and checks that it gives one result for each item."""
        count, results = len(items), self.function(resident, items, **keywords)
        name = self.function.__qualname__
        if isinstance(results, GeneratorType) and results.gi_code.co_name != "<genexpr>":
            raise TypeError(f"{name} must return a list, not a generator. {_INSTEAD_OF_YIELDING}")
        if not isinstance(results, Iterable) or isinstance(results, str | bytes | Mapping | Set):
            raise TypeError(f"{name} must return a list with one result for each item, not a {type(results).__name__}")
        results = list(results)
        if len(results) != count:
            raise ValueError(f"{name} returned {len(results)} results for {count} items")
        return results


OfList = Callable[Concatenate[Self, list[Item], Keywords], Sequence[Result]]
OfItem = Callable[Concatenate[Self, Item, Keywords], Result]


@overload
def batched(function: OfList[Self, Item, Keywords, Result], /) -> OfItem[Self, Item, Keywords, Result]: ...
@overload
def batched(
    max_batch: int = 32, max_wait: float = 0.0, length: Callable[[Any], int] | None = None
) -> Callable[[OfList[Self, Item, Keywords, Result]], OfItem[Self, Item, Keywords, Result]]: ...
def batched(max_batch: Any = 32, max_wait: float = 0.0, length: Callable[[Any], int] | None = None) -> Any:
    """Lets calls to a resident's method merge. The method takes a list and returns a list of the same length.

    Callers pass one item and get one result. Keyword arguments reach the method as they are, and calls merge only
    where those pickle alike. The method must be safe to repeat, as a batch that fails is halved until the bad item
    fails alone. Nothing checks that its results are independent of each other.

    Args:
        max_batch: The most items that the method gets at once.
        max_wait: Seconds, up to 60, that a call may wait for others to join it. It is seldom needed, as calls merge
            while a worker is busy.
        length: A function of one item, so that items of similar length can be batched together. It runs in the caller,
            which imports nothing for it outside the standard library. If it fails there, that is logged, and items
            merge whatever their lengths.
    """
    if callable(max_batch):
        return batched()(max_batch)
    _check_limits(max_batch, max_wait)
    if length is not None and not callable(length):
        raise TypeError(f"length must be a function of one item, not {length!r}")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"@batched needs a plain method, and {function.__qualname__} is a generator. {_INSTEAD_OF_YIELDING}"
            )
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"@batched needs a plain method, and {function.__qualname__} is async")
        method = BatchedMethod(function, max_batch, max_wait, length)

        @functools.wraps(function)
        def call_one(self: object, /, *items: Any, **keywords: Any) -> Any:
            if len(items) != 1:
                raise TypeError(
                    f"{function.__qualname__} is @batched, so it takes one item by position, not {len(items)}. Pass "
                    "whatever a whole batch shares by keyword, and the rest as one tuple"
                )
            return method.run(self, list(items), keywords)[0]

        call_one.batched = method  # type: ignore[attr-defined]
        return call_one

    return decorate


def batched_method(member: object) -> BatchedMethod | None:
    """What `@batched` has noted on a member of a resident, or None for any other member."""
    method = getattr(member, "batched", None) if type(member) is MethodType or inspect.isroutine(member) else None
    return method if isinstance(method, BatchedMethod) else None


def _check_limits(max_batch: Any, max_wait: Any) -> None:
    if whole("max_batch", max_batch) is None:
        raise TypeError("max_batch must be a whole number, not None")
    if max_wait != 0 and (seconds("max_wait", max_wait) or math.inf) > MAX_WAIT:
        raise ValueError(f"max_wait must be from 0 to {MAX_WAIT:g} seconds, not {max_wait}")

"""Other ways to call a handle's method. They work on local objects too, so the same code runs in a worker."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from gpupool.client.futures import CallFuture
from gpupool.client.handle import remote_work
from gpupool.client.maps import Map
from gpupool.client.results import IMapIterator
from gpupool.wire.local import local_imap
from gpupool.wire.messages import Spread

P = ParamSpec("P")
T = TypeVar("T")


def submit(method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Starts the call and returns its Future. Cancelling that skips the call if it has not started."""
    if work := remote_work(method):
        return CallFuture(work, args, kwargs)
    future: Future[T] = Future()
    try:
        future.set_result(method(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def imap(
    method: Callable[[Any], T],
    items: Iterable[Any],
    *,
    return_exceptions: bool = False,
    progress: bool = False,
) -> Iterator[T]:
    """Yields `method(item)` for each item, in order, reading only a bounded way ahead."""
    if work := remote_work(method):
        return IMapIterator(Map(work, Spread.ONE, items, None, is_lazy=True), True, return_exceptions, progress)
    return local_imap(method, items, return_exceptions, progress)

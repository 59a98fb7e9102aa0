"""Other ways to call a handle's method.

All but `broadcast` work on local objects too, so the same code runs in a worker.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack

from gpupool import context
from gpupool.checks import seconds, whole
from gpupool.client.calls.broadcasts import call_in_all_workers
from gpupool.client.calls.futures import CallFuture
from gpupool.client.handles.handle import Handle, make_handle, remote_method
from gpupool.client.handles.references import REMOTE, PinnedReference
from gpupool.client.maps.batches import batched_map
from gpupool.client.maps.chunks import chunked_map
from gpupool.client.maps.readers import IMapIterator
from gpupool.context import local_imap
from gpupool.protocol.messages import MOST_PRIORITY, CallKind, OpenPin

P = ParamSpec("P")
T = TypeVar("T")


class CallOptions(TypedDict, total=False):
    timeout: float | None
    retries: int
    priority: int
    queue_timeout: float | None


def submit(method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Starts the call and returns its Future. Cancelling that skips the call if it has not started."""
    if remote := remote_method(method):
        return CallFuture(remote.ready_work() or remote.work(), args, kwargs)
    future: Future[T] = Future()
    try:
        future.set_result(method(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def imap(
    method: Callable[[Any], T], items: Iterable[Any], *, return_exceptions: bool = False, progress: bool = False
) -> Iterator[T]:
    """Yields `method(item)` for each item, in order, reading only a bounded way ahead."""
    if remote := remote_method(method):
        work = remote.work()
        # Not batched here: a pin's items, which must keep their order, and a session's `run`, which has its own `map`.
        is_batched = work.batcher is not None and work.pin is None and work.batcher.forms is None
        source = batched_map(work, items) if is_batched else chunked_map(work, CallKind.ONE, items, is_lazy=True)
        return IMapIterator(source, True, return_exceptions, progress)
    return local_imap(method, items, return_exceptions, progress)


def options(method: Callable[P, T], /, **settings: Unpack[CallOptions]) -> Callable[P, T]:
    """The same method with its own `retries`, `priority`, `timeout` or `queue_timeout` (None for no limit).

    A higher priority goes first. Single calls have 0, and the items of maps -1.
    """
    checked: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in CallOptions.__annotations__:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(CallOptions.__annotations__)}")
        if name == "priority":
            checked[name] = whole(name, value, least=-MOST_PRIORITY, most=MOST_PRIORITY)
        elif name == "retries":
            checked[name] = whole(name, value, least=0) or 0
        else:
            checked[name] = seconds(name, value)
    remote = remote_method(method)
    return method if remote is None else remote.with_settings(checked)


@contextmanager
def pinned(handle: T) -> Iterator[T]:
    """Gives a handle whose calls go to one worker, in order. If that worker is lost, they raise `WorkerLost`.

    The worker still serves other calls. `imap` sends its items only as its results are read, so a later call may run
    between them. A pinned handle cannot be pickled.
    """
    if not isinstance(handle, Handle) or handle.__gpupool__.local() is not REMOTE:
        yield handle
        return
    reference = PinnedReference(handle.__gpupool__)
    try:
        reference.connection.send(OpenPin(reference.pin))
        twin = make_handle(type(handle), reference)
        getattr(twin, "__dict__", {}).update(getattr(handle, "__dict__", {}))  # a session's own attributes
        yield twin
    finally:
        reference.close()


def broadcast(method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
    """Calls a handle's method in every worker, ahead of waiting calls, and returns the results in the workers' order.

    A worker that starts later repeats the last broadcast of each method before it serves. If the method raises in
    any worker, so does this, and every worker in which it began is replaced: the broadcast then holds in none. A
    result that cannot be pickled or unpickled is no failure. Its error takes its place in the list, and is logged.

    A generator method is run to its end. The time limit is the pool's `startup_timeout`.
    """
    remote = remote_method(method)
    if remote is None:
        if context.worker is None:
            raise TypeError(f"broadcast takes a handle's method, such as model.eval, not {method!r}")
        raise RuntimeError("in the pool's own worker, a broadcast would reach no other worker: make it from a caller")
    return call_in_all_workers(remote.work(), args, kwargs)

"""Calls for asyncio. The event loop never waits for a pool, and cancelling a task cancels its call."""

import asyncio
import inspect
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from gpupool.client.calls.call import Call, Stream
from gpupool.client.connection.connection import Connection
from gpupool.client.handles.handle import remote_method
from gpupool.protocol.messages import Cancel

P = ParamSpec("P")
T = TypeVar("T")

_this_thread = threading.local()
_connecting: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = weakref.WeakValueDictionary()


@overload
async def acall(method: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
async def acall(method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
async def acall(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Awaits `method(*args, **kwargs)`. A call that is cancelled before it starts is skipped."""
    remote = remote_method(method)
    if remote is None:
        result = method(*args, **kwargs)
        return await result if inspect.iscoroutine(result) else result
    if (work := remote.ready_work()) is None:
        # Tasks connect one at a time. Otherwise, while a model loads, they would fill the loop's thread pool.
        async with _connecting.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            work = remote.ready_work() or await asyncio.to_thread(remote.work)
    call = Call(work)
    if work.connection.backlog.headroom < 0:
        call.waited = await work.connection.backlog.await_room(work.blank_request().queue_timeout)
    return await _finish(call.connection, partial(call.start, args, kwargs))


async def astream(
    method: Callable[P, Iterable[T] | AsyncIterable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> AsyncIterator[T]:
    """`async for` over what a generator method yields."""
    source = await acall(method, *args, **kwargs)
    if isinstance(source, Stream):
        try:
            while True:
                has_value, value = await _finish(source.connection, source.step)
                if not has_value:
                    break
                yield value
        finally:
            source.close()
    elif isinstance(source, AsyncIterable):
        async for value in source:
            yield value
    else:
        for value in source:
            yield value


class _Bridge:
    """Sends one event loop's calls in groups, and wakes the loop once for each group of replies."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._unflushed: set[Connection] = set()
        self._ended: deque[asyncio.Future[None]] = deque()

    def flush_soon(self, connection: Connection) -> None:
        """Flushes the connection's outbox once the tasks that are ready now have had their turn."""
        if not self._unflushed:
            self.loop.call_soon(self._flush)
        self._unflushed.add(connection)

    def note_end(self, connection: Connection, done: asyncio.Future[None]) -> None:
        self._ended.append(done)
        connection.after_replies.add(self.wake)

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self._resume_tasks)

    def _flush(self) -> None:
        while self._unflushed:
            self._unflushed.pop().flush()

    def _resume_tasks(self) -> None:
        while self._ended:
            done = self._ended.popleft()
            if not done.done():  # its task may have been cancelled
                done.set_result(None)


async def _finish(connection: Connection, start: Callable[[Callable[[], None], bool], Call]) -> Any:
    """Starts a call with `start(on_done, hold)`, and awaits its result."""
    loop = asyncio.get_running_loop()
    bridge: _Bridge | None = getattr(_this_thread, "bridge", None)
    if bridge is None or bridge.loop is not loop:
        bridge = _this_thread.bridge = _Bridge(loop)
    done: asyncio.Future[None] = loop.create_future()
    call = start(partial(bridge.note_end, connection, done), True)
    try:
        bridge.flush_soon(connection)
        if call.is_done:  # perhaps its arguments could not be sent, so that no reply will wake the loop
            bridge.wake()
        await done
    except BaseException as error:
        connection.send(Cancel(call.id))
        call.end_span(error)
        raise
    return call.result()

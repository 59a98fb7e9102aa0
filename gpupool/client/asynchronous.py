"""Calls for asyncio. The event loop never waits for a pool, and cancelling a task cancels its call."""

import asyncio
import inspect
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from gpupool.client.calls import Call, Stream
from gpupool.client.handle import remote_method
from gpupool.protocol.messages import Cancel

P = ParamSpec("P")
T = TypeVar("T")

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
    if not remote.is_ready:
        # One at a time, or a load would take up all of the loop's threads.
        async with _connecting.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            await asyncio.to_thread(remote.work)
    return await _finish(partial(Call(remote.work()).start, args, kwargs))


async def astream(
    method: Callable[P, Iterable[T] | AsyncIterable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> AsyncIterator[T]:
    """`async for` over what a generator method yields."""
    source = await acall(method, *args, **kwargs)
    if isinstance(source, Stream):
        try:
            while (step := await _finish(source.step))[0]:
                yield step[1]
        finally:
            source.close()
    elif isinstance(source, AsyncIterable):
        async for value in source:
            yield value
    else:
        for value in source:
            yield value


async def _finish(start: Callable[[Callable[[], None]], Call]) -> Any:
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(None))

    call = start(wake)
    try:
        await done
    except BaseException:
        call.connection.send(Cancel(call.id))
        raise
    return call.result()

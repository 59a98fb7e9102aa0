"""Generators that residents have returned. Each advances one step at a time, when its reader asks.

A generator that waits inside `with torch.autocast(...)` has left a mode set. Most libraries keep such modes in
context variables, so each stream has a context of its own. A few keep them in the thread. In a worker that has
imported one of those, each stream has a thread too, for which the main thread waits during a step. Other streams stay
on the main thread, where the worker's SQLite connections, signals and CUDA graphs belong.

A generator may also wait inside `with self.lock`. If a call then needs that lock, a watching thread closes the stream.
"""

import atexit
import contextvars
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from types import AsyncGeneratorType, GeneratorType
from typing import Any

import numpy as np

from gpupool.errors import GpuPoolError
from gpupool.reentry import start_thread
from gpupool.worker import locks
from gpupool.worker.scopes import Scope

GENERATORS = (GeneratorType, AsyncGeneratorType)

_KEEP_MODES_IN_THREADS = {"torch", "jax", "tensorflow"}

_WATCH_ROUND = 0.5  # seconds; a call must wait for a lock in two rounds
_HELD_A_LOCK = (
    "deadlock: this stream was closed, as it held a lock while it yielded, and another call in its worker needed that "
    "lock. Yield outside the lock, return a list, or give each stream an object of its own."
)

_Action = Callable[[Any, contextvars.Context], Any]


class Streams:
    """The open streams, by their caller and their pin."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int | None], _Stream] = {}
        self._is_watched = False
        self._watch_changing = threading.Lock()

    def open(self, caller: int, pin: int, generator: Any, scope: Scope) -> None:
        kind = _ThreadedStream if sys.modules.keys() & _KEEP_MODES_IN_THREADS else _Stream
        self._open[caller, pin] = kind(generator, scope)
        with self._watch_changing, suppress(OSError):  # with no thread to be had, the next stream tries again
            if not self._is_watched:
                start_thread(self._watch, may_be_greenlet=False)
                self._is_watched = True

    def scope(self, caller: int, pin: int | None) -> Scope:
        return self._open[caller, pin].scope

    def advance(self, caller: int, pin: int | None, _: object) -> Any:
        stream = self._open[caller, pin]
        with stream.in_use:
            if stream.held_a_lock:
                raise GpuPoolError(_HELD_A_LOCK)
            return stream.do(_step)

    def drop(self, caller: int, pin: int | None) -> None:
        stream = self._open[caller, pin]
        with stream.in_use:
            stream.close(_close)
            del self._open[caller, pin]
            stream.end()

    def _watch(self) -> None:
        waits: set[tuple[object, Any]] = set()
        while True:
            time.sleep(_WATCH_ROUND)
            with self._watch_changing:
                if not self._open:
                    self._is_watched = False
                    return
            waits = self._free_locks(waits)

    def _free_locks(self, earlier_waits: set[tuple[object, Any]]) -> set[tuple[object, Any]]:
        """Closes each paused stream whose lock the running code has needed for a whole round. It returns the waits."""
        streams = list(self._open.values())
        waits = locks.awaited_by({threading.main_thread().ident, *(each.thread for each in streams)})
        needed = {lock for _, lock in waits & earlier_waits}
        is_loop_running = bool(_event_loop.cache_info().currsize) and _event_loop().is_running()
        if needed or is_loop_running:
            # All are chosen before any is closed, as the stream that was waiting may then hold the lock in its turn.
            paused = {each: locks.held_by(each.generator) for each in streams if each.in_use.acquire(blocking=False)}
            for stream, held in paused.items():
                if held & needed or any(map(locks.is_awaited_by_task, held)):
                    stream.held_a_lock = True
                    stream.close(_close if held & needed else _close_on_running_loop)
                stream.in_use.release()
        return waits

    def drop_all(self) -> None:
        for caller, pin in list(self._open):
            self.drop(caller, pin)


class _Stream:
    """A generator that takes its steps on the main thread, in a context of its own."""

    def __init__(self, generator: Any, scope: Scope) -> None:
        self.scope = scope
        self.generator = generator
        self.thread: int | None = None  # its own, if it has one
        self.in_use = threading.Lock()  # keeps the watching thread from it
        self.held_a_lock = False  # and was closed for that
        self._context = _own_context()

    def do(self, action: _Action) -> Any:
        return action(self.generator, self._context)

    def close(self, action: _Action) -> None:
        try:
            self.do(action)
        except BaseException:  # its reader has gone, or gets another error
            traceback.print_exc()

    def end(self) -> None:
        pass


class _ThreadedStream(_Stream):
    """A generator that takes its steps on a thread of its own, while the main thread waits."""

    def __init__(self, generator: Any, scope: Scope) -> None:
        super().__init__(generator, scope)
        self._requests: SimpleQueue[tuple[_Action, Any] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[tuple[bool, Any]] = SimpleQueue()
        self.thread = start_thread(partial(self._serve, _inherited_modes()), may_be_greenlet=False)

    def do(self, action: _Action) -> Any:
        """Runs `action` on the stream's thread, and waits for it."""
        self._requests.put((action, sys.getprofile()))  # the hook of switching.py, if it is set
        succeeded, value = self._outcomes.get()
        if succeeded:
            return value
        try:
            raise value
        finally:
            del value  # or the traceback and the exception would hold each other

    def end(self) -> None:
        self._requests.put(None)
        self._outcomes.get()

    def _serve(self, modes: list[Callable[[], object]]) -> None:
        for set_mode in modes:
            set_mode()
        for action, profile in iter(self._requests.get, None):
            try:
                sys.setprofile(profile)
                self._outcomes.put((True, super().do(action)))
            except BaseException as error:
                self._outcomes.put((False, error))
        self.generator = None
        del self.scope  # now, as a finaliser of the user's must not run beside the next call
        self._outcomes.put((True, None))


def _own_context() -> contextvars.Context:
    context = contextvars.copy_context()
    if (decimal := sys.modules.get("decimal")) is not None:  # its context is changed in place
        context.run(decimal.setcontext, decimal.getcontext().copy())
    return context


def _inherited_modes() -> list[Callable[[], object]]:
    """Functions that give a new thread the modes which an initializer or a factory commonly sets for the worker."""
    modes: list[Callable[[], object]] = [partial(np.seterr, **np.geterr())]  # NumPy 1 keeps these in the thread
    if (torch := sys.modules.get("torch")) is not None:
        modes.append(partial(torch.set_grad_enabled, torch.is_grad_enabled()))
    return modes


def _step(generator: Any, context: contextvars.Context) -> tuple[bool, Any]:
    """Advances a generator. It gives (True, the next value), or at the end (False, what the generator returned)."""
    try:
        if isinstance(generator, GeneratorType):
            return True, context.run(next, generator)
        return True, complete(anext(generator), context)
    except (StopIteration, StopAsyncIteration) as end:
        return False, getattr(end, "value", None)


def _close(generator: Any, context: contextvars.Context) -> None:
    if isinstance(generator, GeneratorType):
        context.run(generator.close)
    else:
        complete(generator.aclose(), context)


def _close_on_running_loop(generator: Any, context: contextvars.Context) -> None:
    loop = _event_loop()
    loop.call_soon_threadsafe(partial(loop.create_task, generator.aclose(), context=context))


def drain(generator: Any) -> Any:
    """Runs a generator to its end, for a map or a broadcast, whose results cannot stay behind in the worker."""
    values, context = [], _own_context()
    while (stepped := _step(generator, context))[0]:
        values.append(stepped[1])
    return iter(values)


def complete(awaitable: Awaitable[Any], context: contextvars.Context | None = None) -> Any:
    """Runs an `async def` method, on one event loop that lasts as long as the worker."""
    loop = _event_loop()
    return loop.run_until_complete(loop.create_task(awaitable, context=context))


@cache
def _event_loop() -> Any:
    import asyncio  # slow to import, and rarely needed

    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop

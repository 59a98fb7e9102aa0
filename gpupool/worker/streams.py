"""Generators that residents' methods have returned.

A stream takes a step only when its reader asks. So a generator's side effects happen when they would in the caller, and
the worker is free between steps. The price is a round trip for each value.

A generator that yields inside `with torch.autocast(...)` leaves a mode set. Most libraries keep such modes in context
variables, so each stream has a context of its own. A few libraries keep them in the thread. In a worker that has
imported one of those, each stream also has its own thread, and the main thread waits for it during a step. Other
streams stay on the main thread, where the worker's SQLite connections, signals and CUDA graphs belong.

A generator may also yield inside `with self.lock`. A call that then waits for that lock would wait for ever, as the
stream cannot take a step until the call ends. So a thread watches for such waits, and sends the main thread a signal,
whose handler closes the stream. A call on the main thread stands still while the generator's `finally` runs. A step on
another stream's thread goes on as soon as the lock is free, as it would in the program that the lock was written for.
"""

import atexit
import contextvars
import signal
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

GENERATORS = (GeneratorType, AsyncGeneratorType)

_KEEP_MODES_IN_THREADS = {"torch", "jax", "tensorflow"}

_WATCH_INTERVAL = 0.5  # seconds; a wait for a lock counts once it has been seen twice running
_LOCK_IS_NEEDED = signal.SIGRTMAX - 1  # a signal that no common library uses
_HELD_A_LOCK = (
    "deadlock: this stream was closed, as it held a lock while it yielded, and another call in its worker needed that "
    "lock. Yield outside the lock, return a list, or give each stream an object of its own."
)

_Action = Callable[[contextvars.Context], Any]  # something to do to a generator, in its stream's context


class Streams:
    """The open streams, by their caller and their pin. Only the main thread runs or changes them."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int | None], _Stream] = {}
        self._main_thread = threading.get_ident()  # read now, as gevent's patches would give a greenlet's id
        self._is_watched = False
        self._watch_changing = threading.Lock()
        self._needed: set[Any] = set()  # the locks that the running call waits for
        self._searched: set[Any] = set()  # those of them whose holders have been looked for already

    def open(self, caller: int, pin: int, generator: Any, bind_globals: Callable[[], None]) -> None:
        """`bind_globals` restores the script's globals as they were for the call that made the generator."""
        kind = _ThreadedStream if sys.modules.keys() & _KEEP_MODES_IN_THREADS else _Stream
        self._open[caller, pin] = kind(generator, bind_globals)
        self._searched = set()
        with self._watch_changing, suppress(OSError):  # if no thread can be started, the next stream tries again
            if not self._is_watched:
                signal.signal(_LOCK_IS_NEEDED, self._close_holders)
                start_thread(self._watch, may_be_greenlet=False)
                self._is_watched = True

    def advance(self, caller: int, pin: int | None, _: object) -> Any:
        stream = self._open[caller, pin]
        if stream.held_a_lock:
            raise GpuPoolError(_HELD_A_LOCK)
        stream.bind_globals()
        try:
            return stream.do(partial(_step, stream.generator))
        finally:
            self._searched = set()  # the step may have taken any lock

    def drop(self, caller: int, pin: int | None) -> None:
        stream = self._open[caller, pin]
        with suppress(GpuPoolError):  # a stream whose globals cannot be bound must still be closed
            stream.bind_globals()
        stream.close(stream.generator)
        del self._open[caller, pin]
        stream.end()

    def drop_all(self) -> None:
        for caller, pin in list(self._open):
            self.drop(caller, pin)

    def _watch(self) -> None:
        """Signals the main thread when the running call waits for a lock. It runs for as long as a stream is open."""
        waits: set[locks.Wait] = set()
        while True:
            time.sleep(_WATCH_INTERVAL)
            with self._watch_changing:
                if not self._open:
                    self._is_watched = False
                    return
            earlier_waits, waits = waits, self._waits()
            self._needed = {lock for _, lock in waits & earlier_waits}
            self._searched = self._searched & self._needed
            if self._needed - self._searched:
                signal.pthread_kill(self._main_thread, _LOCK_IS_NEEDED)

    def _waits(self) -> set[locks.Wait]:
        threads = [stream.thread for stream in list(self._open.values()) if stream.thread is not None]
        waits = locks.waits_of_threads([self._main_thread, *threads])
        if _is_loop_running():
            waits |= locks.waits_of_tasks(_event_loop())
        return waits

    def _close_holders(self, *_: object) -> None:
        """Closes each paused stream that holds a needed lock, itself or through a generator that it can reach."""
        self._searched = needed = self._needed
        search = locks.Search(needed)
        # All are found before any is closed, as a stream that was waiting may then take the lock.
        paused = [stream for stream in self._open.values() if not stream.is_running]
        found = [(stream, search.holders(stream.generator)) for stream in paused]
        for stream, holders in found:
            if holders:
                stream.held_a_lock = True
                for generator in dict.fromkeys([stream.generator, *holders]):
                    stream.close(generator)


class _Stream:
    """A generator that takes its steps on the main thread, in a context of its own."""

    def __init__(self, generator: Any, bind_globals: Callable[[], None]) -> None:
        self.generator = generator
        self.bind_globals = bind_globals
        self.thread: int | None = None  # the id of its own thread, if it has one
        self.is_running = False
        self.held_a_lock = False  # it was closed, as a call needed that lock
        self._context = _own_context()

    def do(self, action: _Action) -> Any:
        self.is_running = True
        try:
            return self._run(action)
        finally:
            self.is_running = False

    def close(self, generator: Any) -> None:
        try:
            self.do(partial(_close, generator))
        except BaseException:  # the stream's reader has gone, or is given another error
            traceback.print_exc()

    def end(self) -> None:
        pass

    def _run(self, action: _Action) -> Any:
        return action(self._context)


class _ThreadedStream(_Stream):
    """A generator that takes its steps on a thread of its own, while the main thread waits."""

    def __init__(self, generator: Any, bind_globals: Callable[[], None]) -> None:
        super().__init__(generator, bind_globals)
        self._requests: SimpleQueue[tuple[_Action, Any] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[tuple[bool, Any]] = SimpleQueue()
        self.thread = start_thread(partial(self._serve, _inherited_modes()), may_be_greenlet=False)

    def end(self) -> None:
        self._requests.put(None)
        self._outcomes.get()

    def _run(self, action: _Action) -> Any:
        self._requests.put((action, sys.getprofile()))  # the hook of switching.py, if it is set
        succeeded, value = self._outcomes.get()
        if succeeded:
            return value
        try:
            raise value
        finally:
            del value  # or the traceback and the exception would hold each other

    def _serve(self, modes: list[Callable[[], object]]) -> None:
        for set_mode in modes:
            set_mode()
        for action, profile in iter(self._requests.get, None):
            try:
                sys.setprofile(profile)
                self._outcomes.put((True, action(self._context)))
            except BaseException as error:
                self._outcomes.put((False, error))
        # Dropped while the main thread still waits, so that no finaliser of the user's runs beside the next call.
        del self.generator, self.bind_globals, action
        self._outcomes.put((True, None))


def _own_context() -> contextvars.Context:
    context = contextvars.copy_context()
    if (decimal := sys.modules.get("decimal")) is not None:  # a copied context would share decimal's settings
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
    elif _is_loop_running():  # an `async def` method is waiting for the generator's lock
        loop = _event_loop()
        loop.call_soon_threadsafe(partial(loop.create_task, generator.aclose(), context=context))
    else:
        complete(generator.aclose(), context)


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


def _is_loop_running() -> bool:
    was_made = _event_loop.cache_info().currsize > 0
    return was_made and _event_loop().is_running()


@cache
def _event_loop() -> Any:
    import asyncio  # slow to import, and rarely needed

    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop

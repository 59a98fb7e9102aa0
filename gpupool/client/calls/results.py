"""The result objects of multiprocessing.Pool's methods."""

import multiprocessing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from gpupool.client.calls.call import Call
from gpupool.client.calls.encoding import Work
from gpupool.client.connection.connection import Connection
from gpupool.reentry import Latch

T = TypeVar("T")
Callback = Callable[[Any], object] | None


class AsyncResult(Generic[T]):
    """A result that is on its way, like multiprocessing's. It is ready once its callback has run."""

    def __init__(self, connection: Connection, callback: Callback, error_callback: Callback) -> None:
        self._connection = connection
        self._callbacks = [(callback, error_callback)] if callback or error_callback else []
        self._ended = Latch()
        self._ready = Latch() if self._callbacks else self._ended

    def ready(self) -> bool:
        return self._ready.is_set

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._resolve()[0]

    def wait(self, timeout: float | None = None) -> None:
        if self.ready():
            return
        self._connection.raise_if_inherited()
        if not self._connection.callbacks.is_current():
            self._ready.wait(timeout)
        elif self._ended.wait(timeout):
            self._call_back()  # this is the callbacks' thread, so a queued callback would never run

    def get(self, timeout: float | None = None) -> T:
        self.wait(timeout)
        if not self.ready():
            raise multiprocessing.TimeoutError
        succeeded, value = self._resolve()
        if not succeeded:
            raise value
        result: T = value
        return result

    def _resolve(self) -> tuple[bool, Any]:
        raise NotImplementedError

    def _end(self) -> None:
        self._ended.set()
        if self._ready is not self._ended:
            self._connection.callbacks.post(self._call_back)

    def _call_back(self) -> None:
        with suppress(IndexError):  # there are no callbacks, or another thread has taken them
            on_success, on_error = self._callbacks.pop()
            succeeded, value = self._resolve()
            callback = on_success if succeeded else on_error
            if callback:
                self._connection.logs.run_callback(callback, value)
        self._ready.set()


class ApplyResult(AsyncResult[T]):
    """What `apply_async` returns."""

    def __init__(
        self,
        work: Work,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        callback: Callback,
        error_callback: Callback,
    ) -> None:
        self._call = Call(work)
        super().__init__(self._call.connection, callback, error_callback)
        self._call.start(args, kwargs, self._end)

    def _resolve(self) -> tuple[bool, Any]:
        return self._call.resolve()

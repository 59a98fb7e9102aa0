"""A call as a `concurrent.futures.Future`."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from gpupool.client.calls import Call
from gpupool.client.outcomes import is_error
from gpupool.client.work import Work
from gpupool.wire.errors import PoolBroken
from gpupool.wire.messages import AskStarted, Cancel, Failure

T = TypeVar("T")


class _Error(Exception):
    """Tells `concurrent.futures.wait` that there is an exception, which is not unpickled until asked for."""


class CallFuture(Future[T]):
    """Only the coordinator knows whether a call has started, so `cancel` and `running` ask it."""

    def __init__(self, work: Work, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self._call = Call(work)
        self._call.start(args, kwargs, self._settle)

    def result(self, timeout: float | None = None) -> T:
        if self.exception(timeout) is not None:
            try:
                raise self._call.resolve()[1]
            finally:
                del self
        value: T = self._call.resolve()[1]
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._call.wait(timeout):
            raise TimeoutError
        super().exception()  # the receiver is just settling it, if it has not; may raise CancelledError
        succeeded, value = self._call.resolve()
        return None if succeeded else value

    def cancel(self) -> bool:
        if not self.done():
            with suppress(PoolBroken):
                self._call.connection.ask(partial(Cancel, self._call.id))
        return self.cancelled()

    def running(self) -> bool:
        if not self.done():
            with suppress(PoolBroken):
                answer = self._call.connection.ask(partial(AskStarted, call=self._call.id))
                return msgspec.msgpack.decode(answer, type=bool)
        return False

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        callbacks = self._call.connection.callbacks
        with self._condition:
            if not self.done():
                super().add_done_callback(lambda future: callbacks.post(partial(fn, future)))
                return
        super().add_done_callback(fn)

    def _settle(self) -> None:
        outcome = self._call.outcome
        if isinstance(outcome, Failure) and outcome.kind == "cancelled":
            super().cancel()
            self.set_running_or_notify_cancel()
        elif is_error(outcome):
            self.set_exception(_Error())
        else:
            self.set_result(None)  # type: ignore[arg-type]

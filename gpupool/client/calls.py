"""A single call, from its arguments to its result, and its other forms: a stream's step and a Future."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec

from gpupool.client.deadlock import wait_on
from gpupool.client.encoding import Encoder, Work, arrange_run
from gpupool.client.replies import Outcome, is_error, resolve
from gpupool.client.waiting import Latch
from gpupool.errors import PoolBroken
from gpupool.protocol.messages import AskStarted, CallKind, Cancel, ClosePin, Failure
from gpupool.values.payloads import Opened

T = TypeVar("T")


class Call:
    def __init__(self, work: Work) -> None:
        self.connection = work.connection
        self.connection.raise_if_ended()
        self.id = self.connection.new_id()
        self.outcome: Outcome = None
        self.is_done = False
        self._work: Work | None = work
        self._on_done: Callable[[], None] | None = None
        self._classes: list[type] = []  # held, as the result may be an instance of one
        self._resolved: tuple[bool, Any] | None = None
        self._done = Latch()

    def start(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        on_done: Callable[[], None] | None = None,
        hold: bool = False,
    ) -> "Call":
        if self.connection.backlog.headroom < 0:
            self.connection.backlog.wait_for_room()
        if (kwargs or len(args) != 2) and self._work is not None and self._work.takes_feed:
            args, kwargs = arrange_run(args, kwargs)
        if kwargs:
            return self.send(CallKind.FULL, (args, dict(kwargs)), on_done, hold)
        if len(args) == 1:
            return self.send(CallKind.ONE, args[0], on_done, hold)
        return self.send(CallKind.STAR, args, on_done, hold)

    def send(
        self, call_kind: CallKind, item: Any, on_done: Callable[[], None] | None = None, hold: bool = False
    ) -> "Call":
        """Copies the arguments before it returns. If they cannot be sent, that is the call's outcome.

        With `hold`, the call may wait for company until the connection is flushed.
        """
        self._on_done = on_done
        slots: list[int] = []
        assert self._work is not None
        try:
            encoder = Encoder(self._work, call_kind)
            payload, key = encoder.item(item, slots)
            request = encoder.request(self.id, [payload], encoder.preludes(slots), key)
        except BaseException as error:
            self.connection.segment.free(slots)
            if not isinstance(error, Exception):
                raise
            self.deliver(self.id, 0, [self.connection.failure or error], 0.0, 0)
        else:
            self._classes = encoder.classes
            self.connection.submit(request, self, slots, hold)
        return self

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        outcome = outcomes[0]
        if type(outcome) is Opened and self._work is not None:
            # Made now, so that it is closed even if nobody ever asks for this result.
            self._resolved = True, Stream(self._work, self.id)
        self.outcome, self.is_done = outcome, True
        on_done, self._on_done = self._on_done, None
        if on_done is not None:
            on_done()
        self._done.set()
        self._work = None

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_done or wait_on(self.connection, self._done.wait, timeout)

    def resolve(self) -> tuple[bool, Any]:
        """Only once it is done."""
        outcome = self.outcome
        if self._resolved is None:
            resolved = resolve(outcome)
            if self._resolved is None:  # of two threads, the first one's objects are the result
                self._resolved, self.outcome = resolved, None
        return self._resolved

    def result(self) -> Any:
        try:
            self.wait()
        except BaseException:
            self.connection.send(Cancel(self.id))
            raise
        succeeded, value = self.resolve()
        if succeeded:
            return value
        try:
            raise value
        finally:
            del self, value  # or the traceback and the exception would hold each other


class Stream:
    """Each step is a call to the worker that holds the generator. Between steps that worker is free."""

    def __init__(self, work: Work, pin: int) -> None:
        self.connection = work.connection
        self._work: Work | None = replace(work, pin=pin, retries=0, queue_timeout=None, batcher=None)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        if self._work is None:
            raise StopIteration
        try:
            has_value, value = self.step().result()
        except BaseException:
            self.close()
            raise
        if has_value:
            return value
        self.close()
        raise StopIteration(value)

    def step(self, on_done: Callable[[], None] | None = None, hold: bool = False) -> "Call":
        """Its result is (True, the next value), or (False, what the generator returned)."""
        assert self._work is not None
        return Call(self._work).send(CallKind.NEXT, None, on_done, hold)

    def close(self) -> None:
        """Closes the generator in the worker."""
        work, self._work = self._work, None
        if work is not None and work.pin is not None:
            work.connection.send(ClosePin(work.pin))

    __del__ = close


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

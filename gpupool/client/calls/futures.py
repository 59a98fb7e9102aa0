"""A call as a `concurrent.futures.Future`, without the lock that the standard one takes in every method."""

import _thread
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, LOGGER, PENDING
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgspec

from gpupool.client.calls.call import Call
from gpupool.client.calls.encoding import Work
from gpupool.errors import PoolBroken
from gpupool.protocol.messages import AskStarted, Cancel

T = TypeVar("T")


class CallFuture(Future[T]):
    """A call's Future. Only the coordinator knows whether a call has started, so `cancel` and `running` ask it."""

    def __init__(self, work: Work, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._watchers: dict[object, Callable[[], object]] = {}  # the thread that removes a watcher calls it
        self._seen: dict[int, list[str]] = {}  # by thread, the state in which each unfinished `wait` found this future
        self._call = Call(work)
        self._call.start(args, kwargs, self._tell_watchers)

    def done(self) -> bool:
        return self._call.is_done

    def cancelled(self) -> bool:
        return self._call.is_done and self._call.is_cancelled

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
        if self._call.is_cancelled:
            raise CancelledError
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
        if not self.done():
            job = partial(self._call.connection.logs.run_callback, fn, self, LOGGER)
            self._watch(job, partial(self._call.connection.callbacks.post, job))
            return
        try:
            fn(self)
        except Exception:
            LOGGER.exception("exception calling callback for %r", self)

    def _refuse(self, *_: object) -> NoReturn:
        raise InvalidStateError("only the pool can settle this future")

    set_result = set_exception = set_running_or_notify_cancel = _refuse  # type: ignore[assignment]

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "finished" if self.done() else "pending"
        return f"<{type(self).__name__} at {id(self):#x} state={state}>"

    def _watch(self, key: object, watcher: Callable[[], object]) -> None:
        self._watchers[key] = watcher
        if self.done():
            self._tell_watchers()

    def _tell_watchers(self) -> None:
        for key in self._watchers.copy():
            if watcher := self._watchers.pop(key, None):
                watcher()

    # What `concurrent.futures.wait` and `as_completed` use

    @property
    def _condition(self) -> "_Waits":  # type: ignore[override]
        return _Waits(self)

    _waiters = _condition  # type: ignore[assignment]

    @property
    def _state(self) -> str:  # type: ignore[override]
        seen = self._seen.get(_thread.get_ident())
        return seen[-1] if seen else self._present_state()

    def _present_state(self) -> str:
        if not self.done():
            return PENDING
        return CANCELLED_AND_NOTIFIED if self.cancelled() else FINISHED


class _Waits:
    """Stands for a future's lock and its list of waiters.

    `concurrent.futures.wait` locks a future, so that the future cannot end between being counted as pending and being
    given a waiter. This stand-in locks nothing. It shows the waiting thread the state that the thread first saw, and
    tells the waiter at once if the future has ended since.
    """

    def __init__(self, future: CallFuture[Any]) -> None:
        self._future = future

    def acquire(self) -> None:
        self._future._seen.setdefault(_thread.get_ident(), []).append(self._future._present_state())

    def release(self, *_: object) -> None:
        self._future._seen[_thread.get_ident()].pop()

    __enter__, __exit__ = acquire, release

    def append(self, waiter: Any) -> None:
        if self._future._state == PENDING:
            self._future._watch(waiter, partial(self._tell, waiter))

    def remove(self, waiter: Any) -> None:
        self._future._watchers.pop(waiter, None)

    def _tell(self, waiter: Any) -> None:
        call = self._future._call
        if call.is_cancelled:
            waiter.add_cancelled(self._future)
        elif call.has_failed:
            waiter.add_exception(self._future)
        else:
            waiter.add_result(self._future)

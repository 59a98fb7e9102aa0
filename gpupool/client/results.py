"""The result objects of multiprocessing.Pool's methods, and the readers of a map."""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from gpupool.client.calls import Call
from gpupool.client.connection import Connection
from gpupool.client.deadlock import wait_on
from gpupool.client.encoding import Work
from gpupool.client.maps import Map
from gpupool.client.replies import Outcome, resolve
from gpupool.reentry import Latch, Reentered, unless_exiting
from gpupool.values.payloads import SCALARS, Array, decode

T = TypeVar("T")
_PLAIN = {*SCALARS, Array}  # outcomes that cannot fail to decode
Callback = Callable[[Any], object] | None


def _progress_bar(source: Map, wanted: bool) -> Any:
    if not wanted:
        return None
    from tqdm.auto import tqdm

    return tqdm(total=source.total)


class Gatherer:
    """Collects a whole map into a list. As in multiprocessing, every item runs even if one has failed."""

    def __init__(self, source: Map, return_exceptions: bool, progress: bool) -> None:
        self._source = source
        self._return_exceptions = return_exceptions
        self._bar = _progress_bar(source, progress)
        self._arrivals: dict[int, list[Any]] = {}
        self._first_error: tuple[int, BaseException] | None = None

    def gather(self) -> list[Any]:
        try:
            ending = self._run()
        except BaseException:
            self.stop()
            raise
        if not ending[0]:
            try:
                raise ending[1]
            finally:
                del self, ending  # or the traceback and the exception would hold each other, and the pool
        results: list[Any] = ending[1]
        return results

    def _run(self) -> tuple[bool, Any]:
        # Not inside the `try` itself, which in Python 3.13.0 misses a Ctrl-C at the end of a `while` loop.
        self._source.open()
        while (ending := self.advance()) is None:
            self._source.wait(in_order=False, timeout=None, or_for_room=True)
        return ending

    def stop(self) -> None:
        self._source.stop()
        if self._bar is not None:
            self._bar.close()

    def advance(self) -> tuple[bool, Any] | None:
        """Does all that needs no waiting. At the end it returns (True, results) or (False, exception)."""
        source = self._source
        while True:
            source.feed()
            is_over = source.is_over
            if arrival := source.take(in_order=False):
                self._add(*arrival)
            elif not is_over:
                return None
            else:
                break
        if self._bar is not None:
            self._bar.close()
        if source.end_error is not None:
            return resolve(source.end_error)
        if self._first_error is not None:
            return False, self._first_error[1]
        arrivals, self._arrivals = self._arrivals, {}
        return True, [result for first in sorted(arrivals) for result in arrivals[first]]

    def _add(self, first: int, outcomes: list[Outcome]) -> None:
        if _PLAIN.issuperset(map(type, outcomes)):
            self._arrivals[first] = list(map(decode, outcomes))
        else:
            self._arrivals[first] = [self._value_of(*placed) for placed in enumerate(outcomes, first)]
        if self._bar is not None:
            self._bar.update(len(outcomes))

    def _value_of(self, position: int, outcome: Outcome) -> Any:
        succeeded, value = resolve(outcome)
        if succeeded or self._return_exceptions:
            return value
        if self._first_error is None or position < self._first_error[0]:
            self._first_error = position, value
        return None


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
        if not self._connection.callbacks.is_current():
            wait_on(self._connection, self._ready.wait, timeout)
        elif wait_on(self._connection, self._ended.wait, timeout):
            self._call_back()  # a callback is waiting here, so this one's turn would never come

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
        with suppress(IndexError):  # there are none, or they have been called
            on_success, on_error = self._callbacks.pop()
            succeeded, value = self._resolve()
            if callback := on_success if succeeded else on_error:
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


class MapResult(AsyncResult[list[T]]):
    """What `map_async` returns. The connection's feeder thread advances it whenever outcomes arrive."""

    def __init__(self, connection: Connection, callback: Callback, error_callback: Callback) -> None:
        super().__init__(connection, callback, error_callback)
        self._ending: tuple[bool, Any] = (False, None)
        self._under_way: tuple[Map, Gatherer] | None = None
        self._is_advancing = False

    def start(self, source: Map) -> None:
        self._under_way = source, Gatherer(source, return_exceptions=False, progress=False)
        feeder = self._connection.feeder
        try:
            source.open()
            source.on_change = lambda: feeder.post(self._advance)
            feeder.post(self._advance)
            source.hand_over()
        except BaseException:
            source.stop()
            raise

    def wait(self, timeout: float | None = None) -> None:
        if (under_way := self._under_way) is not None:
            source, is_feeder = under_way[0], self._connection.feeder.is_current()
            if source.needs_this_thread() or (is_feeder and self._is_advancing):
                raise Reentered("this map")
            while is_feeder and self._under_way:  # a finaliser is waiting here, so the map's turn would never come
                if not source.wait(in_order=False, timeout=timeout, or_for_room=True):
                    return
                self._advance()
        super().wait(timeout)

    def _advance(self) -> None:
        self._is_advancing = True
        if (under_way := self._under_way) is not None:
            source, gatherer = under_way
            try:
                ending = gatherer.advance()
            except BaseException as error:
                gatherer.stop()
                ending = False, error
            if ending is not None:
                self.end(*ending)
                source.on_change = self._under_way = None
        self._is_advancing = False

    def end(self, succeeded: bool, value: Any) -> None:
        self._ending = succeeded, value
        self._end()

    def _resolve(self) -> tuple[bool, Any]:
        return self._ending


class IMapIterator(Generic[T]):
    """What `imap` returns. An item's exception is raised in its turn, and later items can still be read."""

    def __init__(self, source: Map, in_order: bool, return_exceptions: bool, progress: bool) -> None:
        self._source = source
        self._in_order = in_order
        self._return_exceptions = return_exceptions
        self._outcomes: deque[Outcome] = deque()
        self._bar = _progress_bar(source, progress)
        try:
            source.open()
            source.drive(source.feed_to_the_end)
            source.hand_over()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> "IMapIterator[T]":
        return self

    def next(self, timeout: float | None = None) -> T:
        succeeded, value = resolve(self._next_outcome(timeout))
        if self._bar is not None:
            self._bar.update()
        if succeeded or self._return_exceptions:
            result: T = value
            return result
        if isinstance(value, StopIteration):  # it would end the caller's loop in silence
            raise RuntimeError("the mapped function raised StopIteration") from value
        raise value

    __next__ = next

    def wait(self, timeout: float | None = None) -> bool:
        """Whether `next` can now return or raise without waiting."""
        return bool(self._outcomes) or self._source.wait(self._in_order, timeout)

    @unless_exiting
    def close(self) -> None:
        """Skips the items that have not started."""
        self._source.stop()
        self._outcomes.clear()
        if self._bar is not None:
            self._bar.close()

    @unless_exiting
    def __del__(self) -> None:
        source = vars(self).get("_source")  # Ctrl-C can leave it without one
        if source is not None and not source.is_over and not source.connection.inherited:
            source.abandon()

    def _next_outcome(self, timeout: float | None) -> Outcome:
        source = self._source
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if source.connection.inherited:
                source.connection.raise_if_ended()
            try:
                return self._outcomes.popleft()
            except IndexError:
                is_over = source.is_over
            if source.take_into(self._outcomes, self._in_order) or self._outcomes:
                continue
            if is_over:
                error, source.end_error = source.end_error, None
                break
            if not source.wait(self._in_order, None if deadline is None else deadline - time.monotonic()):
                raise multiprocessing.TimeoutError
        if self._bar is not None:
            self._bar.close()
        raise StopIteration if error is None else resolve(error)[1]

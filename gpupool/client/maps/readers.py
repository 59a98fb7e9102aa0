"""The three readers of a map's output: for `map`, `map_async` and `imap`. They unpickle the results.

`gather` and `IMapIterator` run on the user's threads, and `MapResult` gathers on the map's owner.
"""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from gpupool.client.calls.results import AsyncResult, Callback
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.replies import Outcome, resolve
from gpupool.client.maps.flow import Arrival
from gpupool.client.maps.owner import Map
from gpupool.reentry import Reentered, unless_exiting
from gpupool.values.payloads import SCALARS, Array, decode

T = TypeVar("T")
_PLAIN = {*SCALARS, Array}  # outcomes that cannot fail to decode


def _progress_bar(source: Map, wanted: bool) -> Any:
    if not wanted:
        return None
    from tqdm.auto import tqdm

    return tqdm(total=source.total)


def gather(source: Map, return_exceptions: bool, progress: bool) -> list[Any]:
    """Runs a blocking map, and returns its results."""
    bar = _progress_bar(source, progress)
    try:
        source.open(in_order=False)
        succeeded, value = _collect(source, source.drive, return_exceptions, bar)
        source.leave()
    except BaseException:
        source.leave()  # again, if Ctrl-C has cut that short
        raise
    finally:
        if bar is not None:
            bar.close()
    if succeeded:
        results: list[Any] = value
        return results
    try:
        raise value
    finally:
        del value  # or the traceback and the exception would hold each other, and the pool


def _collect(source: Map, step: Callable[[], None], return_exceptions: bool, bar: Any) -> tuple[bool, Any]:
    """Calls `step` until the map is over. Returns (True, the results) or (False, the exception).

    As in multiprocessing, all items run even if one fails, and the exception is that of the earliest item.
    """
    parts: dict[int, list[Any]] = {}
    first_error: tuple[int, BaseException] | None = None
    is_over = False
    while not is_over:
        if not source.is_over:
            step()
        is_over = source.is_over
        while source.output:
            arrival = source.output.popleft()
            parts[arrival.first], failed = _values_of(arrival.outcomes)
            if failed and not return_exceptions:
                if first_error is None or arrival.first < first_error[0]:
                    first_error = arrival.first, failed[0]
                del parts[arrival.first]
            if bar is not None:
                bar.update(len(arrival.outcomes))
    if source.end_error is not None:
        return resolve(source.end_error)
    if first_error is not None:
        return False, first_error[1]
    return True, [result for first in sorted(parts) for result in parts[first]]


def _values_of(outcomes: deque[Outcome]) -> tuple[list[Any], list[BaseException]]:
    """Returns each outcome's result or exception, and a second list with only the exceptions."""
    kinds = set(map(type, outcomes))
    if kinds <= _PLAIN:
        return list(outcomes if kinds <= SCALARS else map(decode, outcomes)), []
    resolved = list(map(resolve, outcomes))
    return [value for _, value in resolved], [value for succeeded, value in resolved if not succeeded]


def _disguised(stop: StopIteration) -> RuntimeError:
    error = RuntimeError("the mapped function raised StopIteration")
    error.__cause__ = stop
    return error


class MapResult(AsyncResult[list[T]]):
    """What `map_async` returns."""

    def __init__(self, connection: Connection, callback: Callback, error_callback: Callback) -> None:
        super().__init__(connection, callback, error_callback)
        self._ending: tuple[bool, Any] = (False, None)
        self._source: Map | None = None

    def start(self, source: Map) -> None:
        self._source = source
        try:
            source.open(in_order=False)
            source.start(partial(self._gather, source))
        except BaseException:
            source.leave()
            raise

    def _gather(self, source: Map) -> None:
        try:
            ending = _collect(source, source.step, return_exceptions=False, bar=None)
        except BaseException as error:
            ending = False, error
        self.end(*ending)

    def wait(self, timeout: float | None = None) -> None:
        if not self.ready() and self._source is not None and self._source.needs_this_thread():
            raise Reentered("this map")
        super().wait(timeout)

    def end(self, succeeded: bool, value: Any) -> None:
        """Sets the result, or with `succeeded` false the exception, and has the callback run."""
        self._ending = succeeded, value
        self._end()

    def _resolve(self) -> tuple[bool, Any]:
        return self._ending


class IMapIterator(Generic[T]):
    """What `imap` returns. An item's exception is raised in place of its result, and later items can still be read.

    Each outcome leaves the output in a single step, so several threads may read. If Ctrl-C interrupts `next`, the
    outcome that it had taken is put back, and the following `next` returns it.
    """

    def __init__(self, source: Map, in_order: bool, return_exceptions: bool, progress: bool) -> None:
        self._source = source
        self._return_exceptions = return_exceptions
        self._outcomes: deque[Outcome] = deque()  # of the arrival that is being read
        self._put_back: deque[Outcome] = deque()  # by a `next` that was interrupted; these are read first
        self._is_closed = False
        self._bar = _progress_bar(source, progress)
        try:
            source.open(in_order)
            source.start()
        except BaseException:
            source.leave()
            self.close()
            raise

    def __iter__(self) -> "IMapIterator[T]":
        return self

    def next(self, timeout: float | None = None) -> T:
        taken: list[Outcome] = []
        try:
            self._take_outcome(taken, timeout)
            succeeded, value = resolve(taken[0])
            if self._bar is not None:
                self._bar.update()
            if succeeded or self._return_exceptions:
                result: T = value
                return result
            if isinstance(value, StopIteration):  # it would end the caller's loop in silence
                value = _disguised(value)
        except BaseException:
            self._put_back += taken
            raise
        try:
            raise value  # nothing is called between the block above and this line, so Python runs no signal handler
        finally:
            del value, taken  # or the traceback and the exception would hold each other, and keep a dropped map going

    __next__ = next

    def wait(self, timeout: float | None = None) -> bool:
        """Whether `next` can now return or raise without waiting."""
        return bool(self._put_back or self._first_arrival()) or self._source.wait(timeout)

    @unless_exiting
    def close(self) -> None:
        """Skips the items that have not started."""
        self._is_closed = True
        if not self._source.connection.inherited:
            self._source.close()
        self._source.output.clear()
        self._outcomes.clear()
        self._put_back.clear()
        if self._bar is not None:
            self._bar.close()

    @unless_exiting
    def __del__(self) -> None:
        source = vars(self).get("_source")  # it is missing if Ctrl-C has interrupted `__init__`
        if source is not None and not source.is_over and not source.connection.inherited:
            source.abandon()

    def _take_outcome(self, taken: list[Outcome], timeout: float | None) -> None:
        """Moves the next outcome into `taken`. At the map's end, raises the error that ended it, or `StopIteration`."""
        source = self._source
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            source.connection.raise_if_inherited()
            try:
                taken += map(deque.popleft, [self._put_back or self._outcomes])  # one step, which Ctrl-C cannot split
                return
            except IndexError:
                is_over = source.is_over
            if self._is_closed:
                raise StopIteration
            if arrival := self._first_arrival():
                source.take(arrival)
                self._outcomes = arrival.outcomes
            elif is_over:
                break
            elif not source.wait(None if deadline is None else deadline - time.monotonic()):
                raise multiprocessing.TimeoutError
        if self._bar is not None:
            self._bar.close()
        if (ending := source.end_error) is None:
            raise StopIteration
        ending = resolve(ending)[1]
        source.end_error = None  # only now, so that Ctrl-C cannot make a map that failed look complete
        try:
            raise ending
        finally:
            del ending

    def _first_arrival(self) -> Arrival | None:
        """Returns the first arrival that has outcomes left, and removes the empty arrivals before it."""
        output = self._source.output
        while output:
            with suppress(IndexError, ValueError):  # another reader has removed it
                if (arrival := output[0]).outcomes:
                    return arrival
                output.remove(arrival)
        return None

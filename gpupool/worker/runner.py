"""Runs one dispatch: decodes each item, calls the function, and records the outcome in the journal."""

import reprlib
import time
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any

from gpupool.wire import door, values
from gpupool.wire.context import WorkerContext
from gpupool.wire.journal import Page, Phase
from gpupool.wire.messages import Finished, Run, Spread, pack
from gpupool.wire.pickling import Pickled, Pickler, unpickle
from gpupool.wire.raised import failure_from, pack_exception
from gpupool.wire.segment import SegmentReader, SegmentWriter
from gpupool.worker.attributes import read_attribute
from gpupool.worker.health import Health, broke_device
from gpupool.worker.namespace import Namespace, Scope
from gpupool.worker.residents import Residents
from gpupool.worker.session import LocalSession
from gpupool.worker.streams import GENERATORS, Streams, complete, drain

# A chunk that turns out slower than its caller thought is handed back, for other workers to share.
_TIME_SLICE = 0.1
_MOST_CONSTANTS = 64
_PREPARING, _RUNNING = int(Phase.PREPARING), int(Phase.RUNNING)


class Task:
    """The function of one map or call, unpickled once in this worker."""

    def __init__(self) -> None:
        self.unread: list[bytes] = []
        self.scope = Scope()
        self.function: Any = None
        self.opened_stream = False
        self.error: bytes | None = None  # kept, so that a failing import is tried once and not for each chunk


class Runner:
    def __init__(
        self,
        worker: WorkerContext,
        segment: SegmentWriter,
        namespace: Namespace,
        residents: Residents,
        health: Health,
    ) -> None:
        self._worker = worker
        self._segment = segment
        self._namespace = namespace
        self._residents = residents
        self._health = health
        self._is_broken = False
        self.streams = Streams()
        self._readers: dict[int, SegmentReader] = {}
        self._loans: dict[int, list[int]] = {}
        self._tasks: dict[tuple[int, int], Task] = {}
        self.constants: dict[bytes, tuple[Scope, Any]] = {}  # functions that single calls keep sending

    def release(self, loans: list[int]) -> None:
        for loan in loans:
            self._segment.free(self._loans.pop(loan))

    def unmap(self, segment: int) -> None:
        if segment in self._readers:
            self._readers.pop(segment).close()

    def drop_lane(self, segment: int, lane: int) -> None:
        del self._tasks[segment, lane]

    def run(self, run: Run, page: Page) -> Finished | None:
        """Returns None for a dispatch that the coordinator has taken back, or will."""
        task = Task() if run.lane is None else self._tasks.setdefault((run.segment, run.lane), Task())
        task.unread += run.preludes  # they are not sent again, even if this dispatch was taken back
        # A worker that is merely spent still serves its pins, whose state is here.
        if self._is_broken or (self._health.retiring and run.pin is None) or not page.claim(run.ticket):
            return None
        slots: list[int] = []
        try:
            self._run_items(run, page, task, slots)
        except _DeviceBroken as broken:
            self._is_broken = True
            return Finished(run.ticket, "its GPU context is broken", failure_from("raised", broken.error))
        finally:
            if slots:
                self._loans[run.ticket] = slots
        return Finished(run.ticket, self._health.retiring, opened_stream=task.opened_stream)

    def _run_items(self, run: Run, page: Page, task: Task, slots: list[int]) -> None:
        page.begin(_PREPARING)
        function, in_place = self._prepare(run, task)
        health, spread = self._health, run.target.spread
        pickle = partial(_pickle_result, run.origin)
        stop_at = time.monotonic() + _TIME_SLICE
        for position, item in enumerate(run.items, 1):
            page.begin(_RUNNING)
            lent: list[int] = []
            try:
                if task.error is not None:
                    outcome = self._encode_error(task.error, lent)
                else:
                    result = _call(function, spread, self._decode(run.segment, item, in_place))
                    if run.target.resident is None or not isinstance(result, GENERATORS):
                        outcome = values.encode(result, pickle, self._segment, lent)
                    elif run.lane is not None:
                        outcome = values.encode(drain(result), pickle, self._segment, lent)
                    else:
                        self.streams.open(run.segment, run.call, result, task.scope)
                        task.opened_stream, outcome = True, pack(values.Opened())
                    del result
            except BaseException as error:
                self._segment.free(lent)
                lent = []
                if broke_device(error):
                    raise _DeviceBroken(error) from None
                outcome = self._encode_error(pack_exception(error, run.origin), lent)
            slots += lent
            room = page.record(outcome, bool(lent))
            # As in multiprocessing, a chunk of the user's own size counts as one task.
            if health.is_spent(run.divisible or position == len(run.items)) or room < values.MAX_PAYLOAD:
                break
            if run.divisible and time.monotonic() > stop_at:
                break

    def _prepare(self, run: Run, task: Task) -> tuple[Any, bool]:
        """The function to call, and whether it may read its arguments in the caller's segment."""
        if task.error is not None:
            return None, False
        target = run.target
        try:
            while task.unread:
                self._read_prelude(run.segment, task.unread.pop(0), task)
            resident = None if target.resident is None else self._residents.enter(target.resident)
            self._namespace.enter(task.scope)
        except BaseException as error:
            if broke_device(error):
                raise _DeviceBroken(error) from None
            task.error = pack_exception(error, run.origin)
            return None, False
        if target.resident is None:
            return task.function, False
        if target.spread is Spread.NEXT:
            self._namespace.enter(self.streams.scope(run.segment, run.pin))
            return partial(self.streams.advance, run.segment, run.pin), False
        if target.spread is Spread.ATTRIBUTE:
            return partial(read_attribute, resident), False
        in_place = type(resident) is LocalSession and target.method == "run"
        return partial(_call_method, resident, target.method), in_place

    def _read_prelude(self, segment: int, data: bytes, task: Task) -> None:
        if data not in self.constants:
            prelude, scope = self._decode(segment, data, False), Scope()
            self._namespace.extend(scope, prelude)
            function = None if prelude.function is None else unpickle(prelude.function)
            if prelude.is_constant:
                if len(self.constants) >= _MOST_CONSTANTS:
                    self.constants.clear()
                self.constants[data] = scope, function
        else:
            scope, function = self.constants[data]
        task.scope.definitions += scope.definitions
        task.scope.bindings |= scope.bindings
        if function is not None:
            task.function = function

    def _decode(self, segment: int, data: bytes, in_place: bool) -> Any:
        payload = values.read_payload(data)
        if type(payload) is not values.Stored:
            return values.decode(payload)
        if segment not in self._readers:
            self._readers[segment] = SegmentReader(door.fetch(self._worker.address, self._worker.peer, segment))
        return values.decode(values.fetch(payload, self._readers[segment], in_place))

    def _encode_error(self, packed: bytes, lent: list[int]) -> bytes:
        return pack(values.Raised(values.encode(packed, partial(_pickle_result, None), self._segment, lent)))


class _DeviceBroken(Exception):
    def __init__(self, error: BaseException) -> None:
        self.error = error


def _call(function: Callable[..., Any], spread: Spread, item: Any) -> Any:
    if spread is Spread.FULL:
        return function(*item[0], **item[1])
    return function(*item) if spread is Spread.STAR else function(item)


def _call_method(resident: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    result = (getattr(resident, method) if method else resident)(*args, **kwargs)
    return complete(result) if type(result) is CoroutineType else result


def _pickle_result(recipient: int | None, result: object) -> Pickled:
    try:
        return Pickler(recipient).pickle(result)
    except MemoryError:
        raise
    except Exception as reason:
        from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]  # slow to import

        error = MaybeEncodingError(reason, None)
        error.value = reprlib.repr(result)  # not its own `repr`, which may be huge or fail
        error.args = (error.exc, error.value)
        raise error from reason

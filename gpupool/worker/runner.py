"""Runs the user's code: decodes each item of a dispatch, calls the function, and records the outcome in the journal.

Such a dispatch has the worker to itself. A session's calls come here only if pipeline.py cannot take them.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from msgspec import DecodeError

from gpupool.batching.options import batched_method
from gpupool.protocol.journal import Page, Phase
from gpupool.protocol.messages import LOAN_SLICE, CallKind, Finished, Part, Run, Target, pack
from gpupool.values import payloads
from gpupool.values.attributes import read_attribute
from gpupool.values.exceptions import failure_from, pack_exception
from gpupool.values.payloads import SCALARS, encode_scalar
from gpupool.worker.health import Health, broke_device
from gpupool.worker.namespace import Namespace
from gpupool.worker.pipeline import stages_of
from gpupool.worker.residents import LocalResidents, call_method
from gpupool.worker.scopes import Scope
from gpupool.worker.streams import GENERATORS, Streams, drain
from gpupool.worker.transfer import BYTE_SLICE, Transfer, read_items

_MOST_CONSTANTS = 64  # functions that stay unpickled between single calls
_UNREADY = "the script's definitions could not be read"
_PREPARING, _RUNNING = int(Phase.PREPARING), int(Phase.RUNNING)
_OPENED = pack(payloads.Opened())


class Task:
    """What this worker has been sent of one call or map: its function, and the script's definitions that it needs."""

    __slots__ = ("error", "function", "scope", "unread")

    def __init__(self) -> None:
        self.unread: list[bytes] = []  # preludes that have yet to be unpickled
        self.scope = Scope()
        self.function: Any = None
        self.error: bytes | None = None  # kept, so that a failing import is tried once and not for each chunk


class Tasks:
    """Unpickles each task once, however many of its chunks come to this worker."""

    def __init__(self, namespace: Namespace, transfer: Transfer) -> None:
        self._namespace = namespace
        self._transfer = transfer
        self._plain = Task()  # for a method call that brings no definitions
        self._maps: dict[tuple[int, int], Task] = {}  # by caller and map
        # A cache for the functions that single calls send again and again with unchanged globals.
        self.constants: dict[bytes, tuple[Scope, Any]] = {}  # by prelude: its scope and its function
        self._latest: dict[bytes, bytes] = {}  # by a function's pickle: the prelude under which it is cached

    def receive(self, part: Part) -> Task:
        """Returns a part's task. Call it even for a part that was taken back, as a map sends each prelude once."""
        if part.map_id is None:
            if not part.preludes:
                return self._plain
            task = Task()
        elif (known := self._maps.get((part.segment, part.map_id))) is not None:
            task = known
        else:
            task = self._maps[part.segment, part.map_id] = Task()
        task.unread += part.preludes
        return task

    def drop_map(self, segment: int, map_id: int) -> None:
        self._maps.pop((segment, map_id), None)  # a map that only the pipeline has run has no task

    def read(self, task: Task, segment: int) -> None:
        """Unpickles a task's new preludes, which may import modules and run the user's code."""
        if task.unread and task.scope.bindings:  # unpickling may read the globals of earlier preludes
            self._namespace.enter(task.scope)
        while task.unread:
            data = task.unread.pop(0)
            scope, function = self.constants.get(data) or self._unpickle(segment, data)
            task.scope.absorb(scope)
            if function is not None:
                task.function = function

    def _unpickle(self, segment: int, data: bytes) -> tuple[Scope, Any]:
        prelude = self._transfer.decode(segment, data)
        scope = self._namespace.read(prelude)
        function = None if prelude.function is None else self._namespace.unpickle_function(scope, prelude.function)
        if prelude.is_constant:
            if max(len(self.constants), len(self._latest)) >= _MOST_CONSTANTS:
                self.constants, self._latest = {}, {}
            self.constants.pop(self._latest.get(prelude.function.stream, b""), None)  # its globals have changed since
            self.constants[data], self._latest[prelude.function.stream] = (scope, function), data
        return scope, function


class _DeviceBroken(BaseException):
    """Ends a dispatch whose `error` has left CUDA unusable."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Runner:
    """Runs dispatches one at a time, on the main thread."""

    def __init__(self, transfer: Transfer, namespace: Namespace, residents: LocalResidents, health: Health) -> None:
        self._transfer = transfer
        self._namespace = namespace
        self._residents = residents
        self._health = health
        self.tasks = Tasks(namespace, transfer)
        self.streams = Streams()

    def run(self, run: Run, page: Page) -> Finished | None:
        """Runs a dispatch and returns its report, or None if this worker could not claim it."""
        tasks = list(map(self.tasks.receive, run.parts))
        if not self._health.claim(run, page):
            return None
        report = Finished(run.ticket)
        try:
            page.begin(_PREPARING)
            key = run.target.resident
            resident = None if key is None else self._residents.enter(key, run.parts[0].segment, run.pin)
            for task, part in zip(tasks, run.parts, strict=True):
                if task.error is None and (task.unread or task.scope.definitions or task.scope.bindings):
                    self._prepare(part, task)
            started = monotonic()
            if run.is_batch:
                is_unready = any(task.error for task in tasks)
                report.batch_raised = _UNREADY if is_unready else self._run_batch(run, page, resident, report)
                self._health.is_spent(task_ended=report.batch_raised is None)
            else:
                self._run_items(run, page, tasks[0], resident, report)
            report.run_seconds = monotonic() - started - report.copy_seconds
        except _DeviceBroken as broken:
            self._health.give_up_device(report, broken.error)
        report.retire, report.raised = self._health.retiring, self._transfer.raised.pop(run.ticket, 0)
        return report

    def _prepare(self, part: Part, task: Task) -> None:
        try:
            self.tasks.read(task, part.segment)
            self._namespace.enter(task.scope)
        except BaseException as error:
            task.error = _packed(error, part.origin)

    def _run_items(self, run: Run, page: Page, task: Task, resident: Any, report: Finished) -> None:
        """Runs a chunk's items in order. This loop is most of what a small item costs, so it makes few calls."""
        (part,), transfer, health, call_kind = run.parts, self._transfer, self._health, run.target.call_kind
        function, in_place = self._function(run, task, resident)
        if call_kind is CallKind.STAR or call_kind is CallKind.FULL:
            function = partial(_spread, function, call_kind)
        failure = task.error
        try:
            items = read_items(part)
        except DecodeError as error:
            items, failure = part.items, pack_exception(error, part.origin)
        is_method, has_limits, namespace = run.target.resident is not None, health.has_limits, self._namespace
        for position, item in enumerate(items, 1):
            if not page.begin(_RUNNING):
                break
            report.runs = position
            try:
                if failure is not None:
                    outcome, lends = transfer.encode_error(failure, run.ticket)
                else:
                    result = function(item if type(item) in SCALARS else self._read(part, item, in_place, report))
                    if is_method and part.map_id is not None and isinstance(result, GENERATORS):
                        result = drain(result)
                    if namespace.switcher is not None:
                        namespace.switcher.check()
                    if type(result) in SCALARS and (scalar := encode_scalar(result)):  # too quick to be worth timing
                        outcome, lends = scalar, 0
                    elif is_method and isinstance(result, GENERATORS):
                        bind_globals = partial(
                            self._bind_globals, run.target.resident, part.segment, run.pin, task.scope
                        )
                        self.streams.open(part.segment, run.call, result, bind_globals)
                        report.opened_stream, outcome, lends = True, _OPENED, 0
                    else:
                        started = monotonic()
                        outcome, lends = transfer.encode(result, part.origin, run.ticket)
                        report.copy_seconds += monotonic() - started
                    del result  # so that its memory is free before the next item runs
            except BaseException as error:
                outcome, lends = transfer.encode_error(_packed(error, part.origin), run.ticket)
            used = page.record(outcome, lends)
            # As in multiprocessing, a chunk of the user's own size counts as one task.
            if has_limits and health.is_spent(run.divisible or position == len(items)):
                break
            if used > BYTE_SLICE or (lends and page.lent() > LOAN_SLICE):
                break  # the results so far go to the caller, and the coordinator sends the other items again

    def _bind_globals(self, resident: int | None, caller: int, pin: int | None, scope: Scope) -> None:
        """Binds again what a method's call had: the globals of its resident's load, and those of its arguments."""
        if resident is not None and resident in self._residents.stages:  # it may have been unloaded
            self._residents.enter(resident, caller, pin)
        self._namespace.enter(scope)

    def _read(self, part: Part, item: Any, in_place: bool, report: Finished) -> Any:
        started = monotonic()
        value = self._transfer.value_of(part.segment, item, in_place)
        report.copy_seconds += monotonic() - started
        return value

    def _run_batch(self, run: Run, page: Page, resident: Any, report: Finished) -> str | None:
        """Runs a batch and records its one outcome. If the batch raises, this returns the error's text instead."""
        page.begin(_RUNNING)
        stages, report.runs, started = stages_of(resident).get(run.target.method), 1, monotonic()
        try:
            calls: Any = self._transfer.decode_batch(run.parts, in_place=stages is not None)
            report.copy_seconds = monotonic() - started
            if stages is None:
                results = _call_batch(resident, run.target, calls)
            else:
                results = stages.finish(stages.run(stages.prepare(calls), page.restart_clock))
            if self._namespace.switcher is not None:
                self._namespace.switcher.check()
            started = monotonic()
            page.record(*self._transfer.encode_batch(results, run.parts, run.ticket, _packed))
            report.copy_seconds += monotonic() - started
        except _DeviceBroken:
            raise
        except BaseException as error:
            if broke_device(error):
                raise _DeviceBroken(error) from None
            return failure_from("raised", error).message
        return None

    def _function(self, run: Run, task: Task, resident: Any) -> tuple[Any, bool]:
        """Returns the function to call, and whether its arguments may be views of the caller's segment."""
        target, segment = run.target, run.parts[0].segment
        if target.resident is None:
            return task.function, False
        if target.call_kind is CallKind.NEXT:
            return partial(self.streams.advance, segment, run.pin), False
        if target.call_kind is CallKind.ATTRIBUTE:
            return partial(read_attribute, resident), False
        return partial(call_method, resident, target.method), target.method in stages_of(resident)


def _packed(error: BaseException, origin: int) -> bytes:
    """Packs an exception as an outcome, unless it has broken the device."""
    if broke_device(error):
        raise _DeviceBroken(error) from None
    return pack_exception(error, origin)


def _spread(function: Callable[..., Any], call_kind: CallKind, item: Any) -> Any:
    return function(*item) if call_kind is CallKind.STAR else function(*item[0], **item[1])


def _call_batch(resident: Any, target: Target, items: list[Any]) -> list[Any]:
    method, keywords = batched_method(getattr(resident, target.method or "__call__")), {}
    if target.call_kind is CallKind.FULL:  # each call is `((item,), keywords)`, and their keywords are equal
        items, keywords = [args[0] for args, _ in items], items[0][1]
    if method is None:  # after a reload it may be a plain method, while callers still send it batches
        return [call_method(resident, target.method, item, **keywords) for item in items]
    results = method.run(resident, items, keywords)
    if any(isinstance(result, GENERATORS) or result is resident for result in results):
        # The coordinator halves a batch that raises, so in the end each call runs alone and gets its result.
        raise TypeError("a result is a generator or the object itself, which stay in the worker, and cannot be batched")
    return results

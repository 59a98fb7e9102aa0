"""Runs one dispatch: decodes each item, calls the function, and records the outcome in the journal."""

from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any

from gpupool.batching.options import batched_method
from gpupool.protocol.journal import Page, Phase
from gpupool.protocol.messages import CallKind, Finished, Part, Run, pack
from gpupool.values import payloads
from gpupool.values.attributes import read_attribute
from gpupool.values.exceptions import failure_from, pack_exception
from gpupool.worker.health import Health, broke_device
from gpupool.worker.namespace import Namespace
from gpupool.worker.onnx.session import LocalSession
from gpupool.worker.residents import LocalResidents
from gpupool.worker.streams import GENERATORS, Streams, complete, drain
from gpupool.worker.tasks import Task, Tasks
from gpupool.worker.transfer import Transfer

_BYTE_SLICE = 1 << 20  # beyond this much of outcomes, the rest of a chunk is handed back
_PREPARING, _RUNNING = int(Phase.PREPARING), int(Phase.RUNNING)
_OPENED = pack(payloads.Opened())


# For each item: itself, its part, and the error that its definitions raised.
_Batch = tuple[list[bytes], list[Part], list[bytes | None]]


class _DeviceBroken(BaseException):
    def __init__(self, error: BaseException) -> None:
        self.error = error


class Runner:
    def __init__(self, transfer: Transfer, namespace: Namespace, residents: LocalResidents, health: Health) -> None:
        self._transfer = transfer
        self._namespace = namespace
        self._residents = residents
        self._health = health
        self._is_broken = False
        self.tasks = Tasks(namespace, transfer)
        self.streams = Streams()

    def run(self, run: Run, page: Page) -> Finished | None:
        """Returns None for a dispatch that the coordinator has taken back, or will."""
        tasks = list(map(self.tasks.receive, run.parts))
        # A worker that is merely spent still serves its pins, whose state is here.
        if self._is_broken or (self._health.retiring and run.pin is None) or not page.claim(run.ticket):
            return None
        report = Finished(run.ticket)
        try:
            page.begin(_PREPARING)
            resident = None if run.target.resident is None else self._residents.enter(run.target.resident)
            for task, part in zip(tasks, run.parts):  # noqa: B905 (`strict` is slow, and this precedes every call)
                if task.error is None and (task.unread or task.scope.definitions or task.scope.bindings):
                    self._prepare(part, task)
            if run.is_batch:
                items, parts, errors = [], [], []
                for task, part in zip(tasks, run.parts):  # noqa: B905
                    items += part.items
                    parts += [part] * len(part.items)
                    errors += [task.error] * len(part.items)
                self._run_batch(run, page, (items, parts, errors), resident, run.ticket)
                self._health.is_spent(task_ended=True)
            else:
                report.opened_stream = self._run_items(run, page, tasks[0], resident)
        except _DeviceBroken as broken:
            self._is_broken = True
            return Finished(run.ticket, "its GPU context is broken", failure_from("raised", broken.error))
        if type(resident) is LocalSession and resident.merger is not None and resident.merger.refusal:
            report.is_unbatchable = True
        report.retire = self._health.retiring
        return report

    def _prepare(self, part: Part, task: Task) -> None:
        try:
            self.tasks.read(task, part.segment)
            self._namespace.enter(task.scope)
        except BaseException as error:
            task.error = _packed(error, part)

    def _run_items(self, run: Run, page: Page, task: Task, resident: Any) -> bool:
        """Returns whether it has opened a stream."""
        (part,), transfer, health, call_kind = run.parts, self._transfer, self._health, run.target.call_kind
        function, in_place = self._function(run, task, resident)
        opened_stream = False
        for position, item in enumerate(part.items, 1):
            if not page.begin(_RUNNING):
                break
            try:
                if task.error is not None:
                    outcome = transfer.encode_error(task.error, run.ticket)
                else:
                    result = _call(function, call_kind, transfer.decode(part.segment, item, in_place))
                    if run.target.resident is None or not isinstance(result, GENERATORS):
                        outcome = transfer.encode(result, part.origin, run.ticket)
                    elif part.map_id is not None:
                        outcome = transfer.encode(drain(result), part.origin, run.ticket)
                    else:
                        self.streams.open(part.segment, run.call, result, task.scope)
                        opened_stream, outcome = True, (_OPENED, False)
                    del result
            except BaseException as error:
                outcome = transfer.encode_error(_packed(error, part), run.ticket)
            used = page.record(*outcome)
            # As in multiprocessing, a chunk of the user's own size counts as one task.
            if health.is_spent(run.divisible or position == len(part.items)) or used > _BYTE_SLICE:
                break
        return opened_stream

    def _run_batch(self, run: Run, page: Page, batch: _Batch, resident: Any, loan: int) -> None:
        """A batch that raises is halved until the bad call fails alone. Outcomes are recorded in order."""
        items, parts, errors = batch
        page.begin(_RUNNING)
        error = next(filter(None, errors), None)
        if error is None:
            try:
                # Decoded for each attempt, as a method may have changed its items before it raised.
                arguments = self._transfer.decode_batch(parts, items, type(resident) is LocalSession)
                results = _call_batch(resident, run.target.method, arguments, page)
            except BaseException as raised:
                error, arguments = _packed(raised, parts[0]), []
        if error is None:
            self._record_batch(page, parts, results, loan)
        elif len(items) == 1:
            page.record(*self._transfer.encode_error(error, loan))
        else:
            middle = len(items) // 2
            self._run_batch(run, page, (items[:middle], parts[:middle], errors[:middle]), resident, loan)
            self._run_batch(run, page, (items[middle:], parts[middle:], errors[middle:]), resident, loan + middle)

    def _record_batch(self, page: Page, parts: list[Part], results: list[Any], first_loan: int) -> None:
        if (numbers := payloads.encode_numbers(results)) is not None:
            page.record(numbers, False, len(results))
            return
        outcomes, lends = [], False
        for loan, (part, result) in enumerate(zip(parts, results, strict=True), first_loan):
            try:
                outcome, is_lent = self._transfer.encode(result, part.origin, loan)
            except BaseException as raised:
                outcome, is_lent = self._transfer.encode_error(_packed(raised, part), loan)
            outcomes.append(outcome)
            lends |= is_lent
        page.record(b"".join(outcomes), lends, len(outcomes))

    def _function(self, run: Run, task: Task, resident: Any) -> tuple[Any, bool]:
        """What to call, and whether it may read its arguments in the caller's segment."""
        target, segment = run.target, run.parts[0].segment
        if target.resident is None:
            return task.function, False
        if target.call_kind is CallKind.NEXT:
            self._namespace.enter(self.streams.scope(segment, run.pin))
            return partial(self.streams.advance, segment, run.pin), False
        if target.call_kind is CallKind.ATTRIBUTE:
            return partial(read_attribute, resident), False
        return partial(_call_method, resident, target.method), type(resident) is LocalSession and target.method == "run"


def _packed(error: BaseException, part: Part) -> bytes:
    if broke_device(error):
        raise _DeviceBroken(error) from None
    return pack_exception(error, part.origin)


def _call(function: Callable[..., Any], call_kind: CallKind, item: Any) -> Any:
    if call_kind is CallKind.FULL:
        return function(*item[0], **item[1])
    return function(*item) if call_kind is CallKind.STAR else function(item)


def _call_method(resident: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    result = (getattr(resident, method) if method else resident)(*args, **kwargs)
    return complete(result) if type(result) is CoroutineType else result


def _call_batch(resident: Any, name: str, items: list[Any], page: Page) -> list[Any]:
    if type(resident) is LocalSession:
        return resident.run_batch(items, partial(page.begin, _RUNNING))
    method = batched_method(getattr(resident, name or "__call__"))
    # After a reload it may be a plain method, while callers still send it batches.
    return method.run(resident, items) if method else [_call_method(resident, name, item) for item in items]

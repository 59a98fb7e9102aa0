"""Keeps the device busy: while the model runs, the last result is finished and the next call is prepared.

    main thread     | run 1          | run 2          | run 3          |
    assistant         prepare 2        finish 1         finish 2
                                       prepare 3        prepare 4

- *Prepare* decodes and merges a call's inputs, *run* is the model, and *finish* encodes the outputs. An *assistant* is
  a thread that prepares and finishes while the main thread is inside a run.
- One lock guards all of the worker's state. The main thread releases it only while it is inside a run, or waits for an
  assistant's run. So an assistant never works beside the user's code.
- With nothing waiting, the main thread does all three stages itself, and no other thread wakes.
- A device's runs stay on the main thread, as a CUDA graph belongs to the thread that captured it. Where runs may
  overlap, as on the CPU, assistants run calls too.
- A dispatch is claimed as its first run begins. Until then the coordinator may take it back, even if it is prepared.
  Its timeout has not started either, and a crash does not count against it.
- A call that is too large for one batch runs the model several times. Between those runs it *gives way*: it pauses for
  dispatches of a higher rank.
"""

import logging
import os
import select
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

from gpupool.description import Description
from gpupool.protocol import messages as m
from gpupool.protocol.journal import Page, Phase
from gpupool.reentry import start_thread
from gpupool.values.exceptions import failure_from, pack_exception
from gpupool.values.payloads import Merged, is_feed
from gpupool.worker.health import Health, broke_device
from gpupool.worker.mailbox import Inbox, Outbox
from gpupool.worker.room import room
from gpupool.worker.transfer import BYTE_SLICE, Transfer

# Seconds. During a shorter run, an assistant would take longer to wake than it could save.
_WORTH_ASSISTING = 250e-6
# A call that gives way pauses for at most this many times the length of its last run, so that it never starves.
_MOST_PAUSE = 4
_RUNNING = int(Phase.RUNNING)
# Idle assistants wait on an epoll of the channel, the *alarm*. These are its settings: wake nobody, wake one now, or
# wake one at the next message. The channel always has room to write, so EPOLLOUT fires at once.
_NEVER = select.EPOLLONESHOT
_NOW, _ON_MESSAGE = select.EPOLLOUT | select.EPOLLONESHOT, select.EPOLLIN | select.EPOLLONESHOT


class Stages(ABC):
    """One method of a resident, as prepare, run and finish. It runs no code of the user's, and is safe to repeat.

    Arguments may be read-only views of a caller's segment. `prepare` and `finish` may be called on another thread while
    a run is under way, and what is prepared may never be run.
    """

    overlap: m.Overlap
    verdict: m.Verdict | None = None  # what the checks of its batching have found, if it is batched
    last_run_seconds = float("inf")  # the pipeline sets this

    @abstractmethod
    def prepare(self, calls: list[Any] | Merged) -> Any:
        """Makes a batch ready to run, from each call's arguments or from those that a caller has merged.

        A lone call is a batch of one.
        """

    @abstractmethod
    def run(self, prepared: Any, before_run: Callable[[], object]) -> Any:
        """Does the device's work, without the GIL. It calls `before_run` ahead of each run of the model."""

    @abstractmethod
    def finish(self, ran: Any) -> Any:
        """Gives a list with each call's result. For several calls, it may give one `Merged` instead."""


class ResidentWithStages(ABC):
    """A resident that has methods with stages. This is all that the worker knows of a session."""

    _stages: dict[str, Stages]  # by method

    @abstractmethod
    def _describe(self, methods: list[str]) -> Description:
        """Describes the resident for its handles."""


def stages_of(resident: object) -> dict[str, Stages]:
    """A resident's stages, by method. Only the class is asked, as a user's `__getattr__` may answer anything."""
    return resident._stages if ResidentWithStages in type(resident).__mro__ else {}  # type: ignore[attr-defined]


class _Value(NamedTuple):
    """What a stage gave, or raised."""

    value: Any
    error: BaseException | None = None


@dataclass(eq=False, slots=True)
class _Dispatch:
    """A dispatch on its way through the stages."""

    run: m.Run
    page: Page
    stages: Stages
    report: m.Finished  # filled in as it goes, and sent at its end
    steps: int  # how many runs it will have: one for a batch, or else one for each item
    begun: int = 0  # how many of those steps have begun
    finished: int = 0  # and how many have their outcome in the journal
    used: int = 0  # the bytes of its page that those outcomes take
    prepared: _Value | None = None  # the input of its next run
    resumed_at: float = 0.0  # if it gives way: when its last pause ended
    paused_seconds: float = 0.0  # how long it has given way in all


class Pipeline:
    """Receives all of the worker's messages. It runs the dispatches that have stages, and hands on the rest."""

    def __init__(
        self,
        inbox: Inbox,
        outbox: Outbox,
        pages: list[Page],
        transfer: Transfer,
        health: Health,
        stages: Mapping[int | None, Mapping[str, Stages]],
        obey: Callable[[m.ToWorker], None],
    ) -> None:
        self._inbox = inbox
        self._outbox = outbox
        self._pages = pages
        self._transfer = transfer
        self._health = health
        self._stages = stages  # by resident and method
        self._obey = obey  # handles a message without stages while a call gives way
        self._lock = threading.Lock()
        self._lock.acquire()
        self._waiting: deque[_Dispatch | m.ToWorker] = deque()  # in the order received
        self._running: list[_Dispatch] = []
        self._ran: deque[tuple[_Dispatch, _Value]] = deque()  # steps that wait to be finished
        self._assistants = 0
        self._alarm = select.epoll()
        self._alarm.register(inbox.fd, _NEVER)
        self._is_alarm_set = False
        self._is_main_waiting = False

    # The main thread

    def next_message(self) -> m.ToWorker:
        """Runs the calls that have stages. Returns the next other message, once no such call is under way."""
        waiting = self._waiting
        while True:
            if time.monotonic() >= room.look_at:
                room.free_idle()
            head = waiting[0] if waiting else None
            if type(head) is _Dispatch and (head.prepared or not self._ran) and self._has_room(head):
                self._run(head)
            elif self._ran:
                self._finish()
            else:
                if self._is_alarm_set:
                    self._set_alarm(_NEVER)
                if self._running:
                    self._wait_beside_assistants()
                elif head is None:
                    self._take_in(self._inbox.receive())
                else:
                    return waiting.popleft()  # type: ignore[return-value]

    def _wait_beside_assistants(self) -> None:
        self._is_main_waiting = True
        self._lock.release()
        try:
            self._inbox.wait_or_be_woken()
        finally:
            self._lock.acquire()
            self._is_main_waiting = False
        self._take_in(self._inbox.receive_now())

    def _give_way(self, paused: _Dispatch) -> None:
        """Runs the dispatches that outrank a call, between two of its runs. It is called without the lock."""
        started = time.monotonic()
        until = started + _MOST_PAUSE * (started - (paused.resumed_at or started))
        with self._lock:
            self._running.remove(paused)
            try:
                while self._is_outranked(paused) and time.monotonic() < until:
                    paused.page.pause()
                    self._do_next()
            except BaseException:  # raised from here, it would be taken for the paused call's own error
                _die()
            self._running.append(paused)
            self._call_for_help(is_needed_now=False)
        paused.page.begin(_RUNNING)
        paused.resumed_at = time.monotonic()
        paused.paused_seconds += paused.resumed_at - started

    def _is_outranked(self, paused: _Dispatch) -> bool:
        while self._ran:
            self._finish()
        self._take_in(self._inbox.receive_now())
        runs = [each.run if type(each) is _Dispatch else each for each in self._waiting]
        return any(type(run) is m.Run and run.rank > paused.run.rank for run in runs)

    def _do_next(self) -> None:
        head = self._waiting[0]
        if isinstance(head, _Dispatch):
            head.run.runs_at_once = 1  # so that no run is still under way when the paused call goes on
            self._run(head)
        else:
            self._waiting.popleft()
            self._obey(head)

    # An assistant

    def _assist(self) -> None:
        with suppress(OSError):  # a waking assistant must not take the core of the thread that starts a run
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            while self._alarm.poll():
                with self._lock:
                    if self._running:
                        self._do_what_waits()
        except BaseException:  # the main thread would wait for ever for this thread's work
            _die()

    def _do_what_waits(self) -> None:
        """Finishes the steps that have run, runs the dispatches that may overlap, and prepares the next one."""
        while True:
            while self._ran:
                self._finish()
            self._take_in(self._inbox.receive_now())
            head = self._waiting[0] if self._waiting else None
            if type(head) is not _Dispatch or head.run.runs_at_once < 2 or not self._has_room(head):
                break
            self._run(head)
        if type(head) is _Dispatch and head.prepared is None and self._running:
            self._prepare(head)
        self._call_for_help(is_needed_now=False)

    # Whichever thread holds the lock

    def _take_in(self, messages: list[m.ToWorker]) -> None:
        for message in messages:
            if type(message) is m.Release:
                self._transfer.release(message.loans)
            elif type(message) is m.Run:
                if message.released:
                    self._transfer.release(message.released)
                self._waiting.append(self._in_stages(message) or message)
            else:
                self._waiting.append(message)

    def _in_stages(self, run: m.Run) -> _Dispatch | None:
        """Makes a `_Dispatch`, if the method has stages and decoding its arguments runs no code of the user's."""
        target = run.target
        if not run.runs_at_once or target.call_kind is not m.CallKind.STAR:
            return None
        for part in run.parts:
            if part.preludes or not all(map(is_feed, part.items)):
                return None
        if (stages := self._stages[target.resident].get(target.method)) is None:
            return None
        steps = 1 if run.is_batch else len(run.parts[0].items)
        return _Dispatch(run, self._pages[run.page], stages, m.Finished(run.ticket), steps)

    def _has_room(self, dispatch: _Dispatch) -> bool:
        """Whether a dispatch may run beside those that are running."""
        running = self._running
        return not running or all(len(running) < each.run.runs_at_once for each in (dispatch, *running))

    def _call_for_help(self, is_needed_now: bool) -> None:
        """Has another thread handle the waiting dispatches and new messages, as this one is about to be busy."""
        if self._is_main_waiting:
            if self._waiting:
                self._inbox.wake()
        elif self._running and (is_needed_now or not self._waiting):
            most_overlapping = self._running[0].run.runs_at_once - 1  # beside the main thread's run
            if not self._assistants or self._assistants < min(len(self._running), most_overlapping):
                self._assistants += 1
                try:
                    start_thread(self._assist, may_be_greenlet=False)
                except OSError as error:  # the main thread does whatever no assistant has
                    self._outbox.send(m.Event(logging.WARNING, f"a worker's runs will overlap less: {error.strerror}"))
            self._set_alarm(_NOW if is_needed_now else _ON_MESSAGE)

    def _set_alarm(self, events: int) -> None:
        self._alarm.modify(self._inbox.fd, events)
        self._is_alarm_set = events != _NEVER

    def _prepare(self, dispatch: _Dispatch) -> _Value:
        """Prepares a dispatch's next run. One that was taken back may give rubbish here, but then its claim fails."""
        run, stages, started = dispatch.run, dispatch.stages, time.monotonic()
        try:
            if run.is_batch:
                calls = self._transfer.decode_batch(run.parts, in_place=True)
            else:
                (part,) = run.parts
                calls = [self._transfer.decode(part.segment, part.items[dispatch.begun], in_place=True)]
            dispatch.prepared = _Value(stages.prepare(calls))
        except Exception as error:
            dispatch.prepared = _Value(None, error)
        dispatch.report.copy_seconds += time.monotonic() - started
        return dispatch.prepared

    def _run(self, dispatch: _Dispatch) -> None:
        """Runs the next step of the first waiting dispatch, and leaves the result to be finished."""
        run, page, health = dispatch.run, dispatch.page, self._health
        outcome, dispatch.prepared = dispatch.prepared or self._prepare(dispatch), None
        if not dispatch.begun and not health.claim(run, page):
            self._waiting.popleft()
            return
        must_stop = dispatch.begun and (health.retiring or dispatch.used > BYTE_SLICE or page.lent() > m.LOAN_SLICE)
        if must_stop or not page.begin(_RUNNING):
            self._waiting.popleft()
            dispatch.steps = dispatch.begun  # the coordinator gives the rest to others
            self._report_if_finished(dispatch)
            return
        dispatch.begun += 1
        if dispatch.begun == dispatch.steps:
            self._waiting.popleft()
        if health.has_limits:  # counted before the run, or a run that overlaps it could pass maxtasksperchild
            health.is_spent(run.divisible or dispatch.begun == dispatch.steps)
        if outcome.error is None:
            outcome = self._run_unlocked(dispatch, outcome.value)
        if outcome.error is not None and broke_device(outcome.error):
            health.give_up_device(dispatch.report, outcome.error)
        if health.has_limits:  # the run may have passed max_memory
            health.is_spent(task_ended=False)
        page.defer()
        self._ran.append((dispatch, outcome))

    def _run_unlocked(self, dispatch: _Dispatch, prepared: Any) -> _Value:
        stages = dispatch.stages
        self._running.append(dispatch)
        if self._ran or self._is_main_waiting or stages.last_run_seconds >= _WORTH_ASSISTING:
            self._call_for_help(is_needed_now=bool(self._ran or self._waiting))
        before_run = partial(self._give_way, dispatch) if dispatch.run.gives_way else dispatch.page.restart_clock
        started = time.monotonic()
        self._lock.release()
        try:
            return _Value(stages.run(prepared, before_run))
        except BaseException as error:
            return _Value(None, error)
        finally:
            stages.last_run_seconds = seconds = time.monotonic() - started - dispatch.paused_seconds
            dispatch.report.run_seconds += seconds
            self._lock.acquire()
            self._running.remove(dispatch)

    def _finish(self) -> None:
        """Finishes the oldest step that has run, and records its outcome in the journal."""
        dispatch, (ran, error) = self._ran.popleft()
        run, transfer, origin = dispatch.run, self._transfer, dispatch.run.parts[0].origin
        dispatch.finished += 1
        if error is None:
            started = time.monotonic()
            try:
                result = dispatch.stages.finish(ran)
                if run.is_batch:
                    outcome = transfer.encode_batch(result, run.parts, run.ticket, pack_exception)
                else:
                    outcome = transfer.encode(result[0], origin, run.ticket)
                dispatch.used = dispatch.page.record(*outcome)
            except Exception as raised:
                error = raised
            dispatch.report.copy_seconds += time.monotonic() - started
        # An error that broke the device is always the last of its dispatch, and travels in the report.
        is_in_report = dispatch.report.device_error and dispatch.finished == dispatch.begun
        if error is not None and not is_in_report:
            if run.is_batch:
                dispatch.report.batch_raised = failure_from("raised", error).message
            else:
                dispatch.used = dispatch.page.record(*transfer.encode_error(pack_exception(error, origin), run.ticket))
        self._report_if_finished(dispatch)

    def _report_if_finished(self, dispatch: _Dispatch) -> None:
        if dispatch.finished == dispatch.steps:
            report = dispatch.report
            report.retire, report.runs = self._health.retiring, dispatch.steps
            report.raised = self._transfer.raised.pop(report.ticket, 0)
            self._outbox.send(report)


def _die() -> NoReturn:
    traceback.print_exc()
    os._exit(1)

"""The worker's loop. It obeys the coordinator's messages one at a time, on the main thread."""

import math
import os
import socket
import sys

from gpupool.context import WorkerContext
from gpupool.protocol import messages as m
from gpupool.protocol.channel import Channel
from gpupool.protocol.journal import Phase, open_journal
from gpupool.values.exceptions import failure_from
from gpupool.values.segment import SegmentWriter
from gpupool.worker.debugging import Debugging
from gpupool.worker.health import Health, broke_device, is_device_full
from gpupool.worker.mailbox import Inbox, Outbox
from gpupool.worker.namespace import Namespace
from gpupool.worker.pipeline import Pipeline
from gpupool.worker.residents import LocalResidents, free_what_is_unused
from gpupool.worker.room import room
from gpupool.worker.runner import Runner
from gpupool.worker.sources import SourceTracker
from gpupool.worker.tracing import enter_trace
from gpupool.worker.transfer import Transfer


class WorkerLoop:
    """Builds the worker's parts, and handles each message that the pipeline leaves to it."""

    def __init__(self, worker: WorkerContext, sources: SourceTracker) -> None:
        setup = worker.setup
        self._sources = sources
        namespace = Namespace(worker)
        self._pages = open_journal(setup.journal_fds, as_worker=True)
        self._segment = SegmentWriter(setup.segment_fd)
        self._residents = LocalResidents(worker, namespace, sources)
        self._environment = self._residents.environment
        self._transfer = Transfer(setup, self._segment)
        health = Health(setup.limits)
        room.unload_after = setup.limits.unload_after or math.inf
        self._runner = Runner(self._transfer, namespace, self._residents, health)
        self._channel = Channel(socket.socket(fileno=setup.channel_fd))
        inbox, self._outbox = Inbox(self._channel, self._segment), Outbox(self._channel, worker, sources)
        self._logs = self._outbox.logs
        self._debugging = Debugging(self._logs.audience)
        self._pipeline = Pipeline(
            inbox, self._outbox, self._pages, self._transfer, health, self._residents.stages, self._obey
        )
        os.register_at_fork(after_in_child=self._disown)

    def serve(self) -> None:
        self._logs.install()
        self._debugging.install()
        self._outbox.send(m.Hello())
        while type(message := self._pipeline.next_message()) is not m.Stop:
            self._obey(message)
        self._runner.streams.drop_all()
        self._residents.drop_all()
        self._disown()

    def _obey(self, message: m.ToWorker) -> None:
        match message:
            case m.Run() if message.target.call_kind is m.CallKind.CLOSE:
                self._close_pin(message)
            case m.Run():
                if (variables := message.target.variables) is not None and variables != self._environment.changes:
                    self._environment.change_to(variables)
                self._logs.run = message
                leave_trace = None if message.trace is None else enter_trace(message.trace)
                report = self._runner.run(message, self._pages[message.page])
                if leave_trace is not None:
                    leave_trace()
                self._logs.run = None
                if report:
                    self._answer(report)
            case m.DropMap():
                self._runner.tasks.drop_map(message.segment, message.map_id)
            case m.Unmap():
                self._transfer.readers.unmap(message.segment)
            case m.Unavailable():
                self._residents.note_unavailable(message)
            case m.Build() | m.Apply() | m.Rebuild() | m.Switch() | m.Drop():
                self._answer(self._do_chore(message))
            case m.Listeners():
                self._logs.listen(message.by_caller)
            case m.Verdict():
                self._residents.heed(message)

    def _answer(self, message: m.Record) -> None:
        """Sends the answer to a call or a chore, after closing its debugger and flushing what it has printed."""
        if self._debugging.session:
            self._debugging.end()
        _flush_output()
        if self._sources.called in self._sources.never_called and type(message) is m.Finished:
            self._sources.first_call_ended()
        self._sources.called = m.CALLS
        self._outbox.send(message)

    def _close_pin(self, run: m.Run) -> None:
        """Frees what a pin has here: the version of a resident from before a reload, or else a stream."""
        page, caller = self._pages[run.page], run.parts[0].segment
        if page.claim(run.ticket):
            page.begin(Phase.RUNNING)
            if not self._residents.drop_pin(caller, run.pin):
                self._runner.streams.drop(caller, run.pin)
            page.record(m.pack(None), 0)
            self._answer(m.Finished(run.ticket))

    def _do_chore(self, order: m.Chore, may_repeat: bool = True) -> m.ChoreDone:
        """Builds, updates or drops a resident.

        If a factory finds the device full, all the sessions there are freed, and the factory runs once more.
        """
        if isinstance(order, m.Switch | m.Drop):
            self._runner.tasks.constants.clear()  # a cached function may refer to the resident that is going
        if isinstance(order, m.Drop):
            self._residents.drop(order.resident)
            room.tell()
            return m.ChoreDone()
        room.building = order.resident
        try:
            match order:
                case m.Build():
                    return self._residents.build(order)
                case m.Apply():
                    return self._residents.apply(order)
                case m.Rebuild():
                    return self._residents.rebuild(order)
                case m.Switch():
                    return self._residents.switch(order)
        except BaseException as error:
            failure = failure_from("raised" if isinstance(order, m.Apply) else "startup", error)
            failed = m.ChoreDone(failure=failure, broke_device=broke_device(error))
            may_repeat &= isinstance(order, m.Build | m.Rebuild) and is_device_full(error)
        finally:
            room.building = None
            room.tell()
        free_what_is_unused()  # only now, as the error's traceback held what was half built
        if may_repeat and room.clear_device():
            return self._do_chore(order, may_repeat=False)
        return failed

    def _disown(self) -> None:
        """Closes this process's connections to the pool, so that a forked child cannot answer in the worker's place."""
        self._logs.listen({})
        self._segment.close()
        self._channel.socket.close()
        for page in self._pages:
            page.close()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (`suppress` is slow, and this follows every call)
            stream.flush()
        except (OSError, ValueError, AttributeError):
            pass

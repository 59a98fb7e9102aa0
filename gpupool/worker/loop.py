"""The worker's loop. It obeys the coordinator's messages one at a time, on the main thread."""

import logging
import os
import socket
import sys

from gpupool.context import WorkerContext
from gpupool.protocol import messages as m
from gpupool.protocol.channel import Channel
from gpupool.protocol.journal import open_journal
from gpupool.values.exceptions import failure_from
from gpupool.values.segment import SegmentWriter
from gpupool.worker.debugging import Debugging
from gpupool.worker.health import Health, broke_device
from gpupool.worker.inbox import Inbox
from gpupool.worker.logs import Forwarder
from gpupool.worker.namespace import Namespace
from gpupool.worker.outlet import Outlet
from gpupool.worker.pipeline import Pipeline
from gpupool.worker.residents import LocalResidents
from gpupool.worker.runner import Runner
from gpupool.worker.sources import SourceTracker
from gpupool.worker.transfer import Transfer


class WorkerLoop:
    def __init__(self, setup: m.WorkerSetup, worker: WorkerContext, sources: SourceTracker) -> None:
        self._sources = sources
        namespace = Namespace(worker)
        self._pages = open_journal(setup.journal_fds, as_worker=True)
        self._segment = SegmentWriter(setup.segment_fd)
        self._residents = LocalResidents(worker, namespace, sources)
        self._warnings = worker.warnings
        self._verdicts = worker.verdicts
        self._transfer = Transfer(worker, self._segment)
        self._runner = Runner(self._transfer, namespace, self._residents, Health(setup.limits))
        self._channel = Channel(socket.socket(fileno=setup.channel_fd))
        self._outlet = Outlet(self._channel)
        self._logs = Forwarder(self._outlet.post)
        self._debugging = Debugging(self._logs.audience)
        inbox = Inbox(self._channel, self._segment)
        self._pipeline = Pipeline(inbox, self._pages, self._runner, self._transfer, self._send, self._obey)
        os.register_at_fork(after_in_child=self._disown)

    def serve(self) -> None:
        self._logs.install()
        self._debugging.install()
        self._send(m.Hello())
        while type(message := self._pipeline.next_message()) is not m.Stop:
            self._obey(message)
        self._residents.drop_all()
        self._disown()

    def _obey(self, message: m.ToWorker) -> None:
        match message:
            case m.Run():
                self._logs.parts = message.parts
                report = self._runner.run(message, self._pages[message.page])
                self._logs.parts = ()
                if report:
                    _flush_output()
                    self._send(report)
            case m.DropMap():
                self._runner.tasks.drop_map(message.segment, message.map_id)
            case m.DropStream():
                self._runner.streams.drop(message.segment, message.pin)
            case m.Unmap():
                self._transfer.readers.unmap(message.segment)
            case m.Build():
                self._send(self._build(message))
            case m.Apply() | m.Rebuild() | m.Switch():
                self._send(self._update(message))
            case m.DropPin():
                self._residents.drop_pin(message.segment, message.pin)
            case m.Drop():
                self._runner.tasks.constants.clear()
                self._residents.drop(message.resident)
                self._send(m.Dropped(message.resident))
            case m.Listeners():
                self._logs.listen(message.by_caller)
            case m.Verdict():
                self._residents.heed(message)

    def _send(self, message: m.Record) -> None:
        if self._debugging.session:
            self._debugging.end()
        if self._logs.dropped:
            self._logs.tell_of_dropped()
        if self._transfer.raised and type(message) is m.Finished:
            message.raised = self._transfer.raised.pop(message.ticket, 0)
        if sources := self._sources.take_report():
            self._outlet.send(sources)
        for warning in list(self._warnings):  # a task's thread may add one
            if not self._warnings[warning]:
                self._warnings[warning] = True
                self._outlet.send(m.Event(logging.WARNING, warning))
        while self._verdicts:
            self._outlet.send(self._verdicts.popleft())
        self._outlet.send(message)

    def _build(self, order: m.Build) -> m.Built:
        try:
            return self._residents.build(order)
        except BaseException as error:
            return m.Built(order.resident, failure=failure_from("startup", error), broke_device=broke_device(error))
        finally:
            _flush_output()

    def _update(self, order: m.Apply | m.Rebuild | m.Switch) -> m.Updated:
        try:
            if isinstance(order, m.Switch):
                self._runner.tasks.constants.clear()
                return self._residents.switch(order)
            return self._residents.apply(order) if isinstance(order, m.Apply) else self._residents.rebuild(order)
        except BaseException as error:
            failure = failure_from("raised" if isinstance(order, m.Apply) else "startup", error)
            return m.Updated(failure=failure, broke_device=broke_device(error))
        finally:
            _flush_output()

    def _disown(self) -> None:
        """A task's forked child that returns here must not answer in the worker's place."""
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

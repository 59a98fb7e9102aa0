"""The worker's end of its channel to the coordinator: an inbox and an outbox."""

import logging
import math
import os
import select
import threading
import time
from collections import deque
from contextlib import suppress

import msgspec

from gpupool.context import WorkerContext
from gpupool.protocol import messages as m
from gpupool.protocol.channel import Channel, Poller
from gpupool.values.segment import TRIM_INTERVAL, SegmentWriter
from gpupool.worker.logs import Forwarder
from gpupool.worker.room import room
from gpupool.worker.sources import SourceTracker

_LONGEST_WAIT = 3600.0  # seconds; poll refuses very long timeouts
_decode = msgspec.msgpack.Decoder(m.ToWorker).decode


class Inbox:
    """Waits for the coordinator's messages, and meanwhile returns the segment's unused pages to the system."""

    def __init__(self, channel: Channel, segment: SegmentWriter) -> None:
        self.fd = channel.socket.fileno()
        self._channel = channel
        self._segment = segment
        self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        message, self._message_or_wake = select.poll(), select.poll()
        message.register(self.fd, select.POLLIN)
        for fd in (self.fd, self._wake_fd):
            self._message_or_wake.register(fd, select.POLLIN)
        self._poller = Poller(message.poll)
        self._may_poll = False  # the last dispatch came from a lone caller, who may call again at once

    def receive(self) -> list[m.ToWorker]:
        """Waits for messages. It returns an empty list when it is time to free unused pages or idle sessions."""
        segment, seconds = self._segment, room.look_at - time.monotonic()
        if self._may_poll or segment.has_pages or seconds < math.inf:
            segment.trim()
            seconds = min(seconds, TRIM_INTERVAL if segment.has_pages else _LONGEST_WAIT)
            if not self._poller.wait(max(seconds, 0) * 1000, self._may_poll):
                return []
        return self._decode(self._channel.receive())

    def receive_now(self) -> list[m.ToWorker]:
        return self._decode(self._channel.receive(wait=False))

    def wait_or_be_woken(self) -> None:
        """Waits for a message or for `wake`. It changes no state, so other threads may receive meanwhile."""
        self._message_or_wake.poll(TRIM_INTERVAL * 1000)
        with suppress(BlockingIOError):
            os.eventfd_read(self._wake_fd)

    def wake(self) -> None:
        os.eventfd_write(self._wake_fd, 1)

    def _decode(self, received: list[bytes] | list[bytearray]) -> list[m.ToWorker]:
        messages: list[m.ToWorker] = list(map(_decode, received))
        if messages and type(last := messages[-1]) is m.Run:
            self._may_poll = last.poll_after
        return messages


class Outbox:
    """Sends the worker's messages in order. Any thread may log through `logs` meanwhile."""

    def __init__(self, channel: Channel, worker: WorkerContext, sources: SourceTracker) -> None:
        self.logs = Forwarder(self._post)
        room.send = self._post
        self._channel = channel
        self._sources = sources
        self._warnings = worker.warnings
        self._verdicts = worker.verdicts
        self._lock = threading.Lock()
        self._unsent: deque[m.Record] = deque()

    def send(self, message: m.Record) -> None:
        """Sends a message now. New sources, warnings and verdicts go first, as an answer may depend on them."""
        if self.logs.dropped:
            self.logs.tell_of_dropped()
        if self._sources.has_news and (report := self._sources.take_report()):
            self._unsent.append(report)
        for warning in list(self._warnings):  # a task's thread may add one
            if not self._warnings[warning]:
                self._warnings[warning] = True
                self._unsent.append(m.Event(logging.WARNING, warning))
        while self._verdicts:
            self._unsent.append(self._verdicts.popleft())
        with self._lock:
            while self._unsent:
                self._channel.send(self._unsent.popleft())
            self._channel.send(message)
        if self._unsent:
            self._send_unless_busy()

    def _post(self, record: m.Log | m.Freed) -> None:
        """Sends a record without waiting for the lock, as a finaliser may log in the middle of a send."""
        self._unsent.append(record)
        self._send_unless_busy()

    def _send_unless_busy(self) -> None:
        """Sends the unsent records. If the lock is held, its holder sends them after releasing it."""
        while self._unsent and self._lock.acquire(blocking=False):
            try:
                while self._unsent:
                    self._channel.send(self._unsent.popleft())
            except OSError:  # the pool is ending, and a log call must not raise
                self._unsent.clear()
            finally:
                self._lock.release()

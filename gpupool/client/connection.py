"""One process's connection to one pool, shared by all of its threads.

Any thread sends. One receiver thread reads replies, copies them out of shared memory and hands them to the
sink that waits for them. When the lifeline closes, everything that is pending fails at once.
"""

import _thread
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

import msgspec

from gpupool.client.replies import RELEASE_DELAY, Outcome, Replies
from gpupool.client.waiting import Background, Latch, logger
from gpupool.errors import PoolBroken
from gpupool.protocol import control, zeromq
from gpupool.protocol import messages as m
from gpupool.values.exceptions import exception_for
from gpupool.values.segment import TRIM_INTERVAL, SegmentWriter

_decode = msgspec.msgpack.Decoder(list[m.ToCaller]).decode

_FORKED = m.Failure("broken", "this call was made before a fork, and only the parent gets its result")
_NEVER_SENT = m.Failure("cancelled", "the call was interrupted before it was sent")
_CLOSED = m.Failure("broken", "the pool has been closed")
_GONE = m.Failure("broken", "the pool has ended: its owner terminated it or died, or its coordinator was killed")


class Sink(Protocol):
    """Takes a call's outcomes on the receiver thread, and so must never block."""

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None: ...


class MapOwner(Protocol):
    def abort(self, failure: m.Failure) -> None: ...
    def finish(self) -> None: ...


@dataclass(slots=True)
class _Pending:
    sink: Sink
    first: int
    unfinished: int
    slots: list[int]


class _Question:
    def __init__(self) -> None:
        self.answered = Latch()
        self.answer = m.Answer(0)


class Connection:
    def __init__(self, lifeline: socket.socket, request: m.Join) -> None:
        joined, segment_fd = control.ask(lifeline, request)
        if isinstance(joined, m.Failure):
            raise exception_for(joined)
        assert isinstance(joined, m.Joined) and segment_fd is not None
        self.pool = joined
        self.address = address = joined.address
        self.is_outdated = False  # a shared pool that has given up its name
        self.is_open = True  # new work may use it
        self.segment = SegmentWriter(segment_fd)
        self.failure: m.Failure | None = None  # why it has ended
        self.inherited = False  # this process is a fork of the one that connected
        self.reloads = 0
        self.new_id = count(1).__next__
        self.ended = Latch()
        self.callbacks = Background("gpupool-callbacks")
        self.feeder = Background("gpupool-feeder")

        self._lifeline = lifeline
        self._reason = _GONE
        self._lock = threading.Lock()  # guards `failure`, the sending socket, and adding to these three
        self._pending: dict[int, _Pending] = {}
        self._questions: dict[int, _Question] = {}
        self.maps: dict[int, MapOwner] = {}
        self._singles: set[int] = set()
        self._later: deque[m.Record] = deque()  # to go before anything else that is sent
        self._replies = Replies(joined)

        # Two sockets, as one cannot be shared between a thread that waits and threads that send.
        context = zeromq.new_context()
        self._inbox = zeromq.connect_dealer(context, address, joined.peer)
        self._outbox = zeromq.connect_dealer(context, address, joined.peer, send_only=True)
        self._greeted = Latch()
        zeromq.send(self._inbox, m.pack(m.Hello()))
        # Not a `Thread`: under gevent a fork copies it, and `threading` would fail as the copy ends.
        _thread.start_new_thread(self._receive, ())

    def wait_until_usable(self) -> None:
        """The coordinator cannot address a caller until it has heard from its inbox."""
        self._greeted.wait()

    # Sending

    def submit(self, request: m.Submit, sink: Sink, slots: list[int]) -> None:
        """From here on, `slots` are freed when the call has ended in the worker."""
        try:
            with self._lock:
                failure = self.failure
                if request.map_id is None and len(self._singles) >= self.pool.limits.max_pending + self.pool.processes:
                    failure = failure or m.overloaded(self.pool.limits.max_pending)
                if failure is None:
                    self._pending[request.call] = _Pending(sink, request.first, len(request.items), slots)
                    if request.map_id is None:
                        self._singles.add(request.call)
                    if self._replies.loans:
                        request.released = self._replies.take_loans()
                    self._post(request)
                    return
        except BaseException:
            self.send(m.Cancel(request.call))  # after Ctrl-C, only the coordinator knows whether it was sent
            raise
        self.segment.free(slots)
        raise exception_for(failure)

    def send(self, message: m.Record | None) -> None:
        """For what no longer matters once the pool has ended."""
        if self.failure is None:
            with self._lock:
                if self.failure is None:
                    self._post(message)

    def send_later(self, message: m.Record) -> None:
        """For a finaliser, which may run on a thread that holds the lock."""
        if self.failure is None:
            self._later.append(message)
            self.feeder.post(partial(self.send, None))

    def open_map(self, map_id: int, owner: MapOwner) -> None:
        with self._lock:
            self.raise_if_ended()
            self.maps[map_id] = owner
            self._post(m.OpenMap(map_id))

    def close_map(self, map_id: int) -> None:
        self.maps.pop(map_id, None)
        self.send(m.CloseMap(map_id))

    def ask(self, make_request: Callable[[int], m.Record]) -> bytes:
        request, question = self.new_id(), _Question()
        self.raise_if_ended()
        with self._lock:
            self.raise_if_ended()
            self._questions[request] = question
            self._post(make_request(request))
        question.answered.wait()
        if question.answer.failure is not None:
            raise exception_for(question.answer.failure)
        return question.answer.value

    def deposit(self, fd: int) -> int:
        self.raise_if_ended()
        try:
            with control.connect(self.address) as link:
                granted, _ = control.ask(link, m.Deposit(self.pool.peer), [fd])
        except ConnectionError as error:
            raise PoolBroken(_GONE.message) from error
        assert isinstance(granted, m.Granted)
        return granted.key

    def _post(self, message: m.Record | None) -> None:
        """Under the lock. If ZeroMQ has lost the coordinator, the receiver thread fails all that is pending."""
        while self._later:
            zeromq.send(self._outbox, m.pack(self._later.popleft()))
        if message is not None and not zeromq.send(self._outbox, m.pack(message)):
            self.hang_up(_GONE.message)

    def raise_if_ended(self) -> None:
        if self.failure is not None:
            raise exception_for(self.failure)

    # Ending

    def close(self) -> None:
        """Ends it once its calls have. From the owner, this ends the pool."""
        self.is_open = False
        self.send_later(m.Close())

    def join(self) -> None:
        if not self.inherited:
            for owner in list(self.maps.values()):
                owner.finish()
            self.ended.wait()
            self.callbacks.join()

    def hang_up(self, reason: str) -> None:
        """From the owner, this ends the pool. It takes no lock, so a finaliser may call it."""
        self.is_open = False
        if self._reason is _GONE:
            self._reason = m.Failure("broken", reason)
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child, where inherited sockets deliver nothing and any lock may be held for ever."""
        self.failure, self.inherited, self.is_open, self._lock = _FORKED, True, False, threading.Lock()
        self._unmap_all()

    def _unmap_all(self) -> None:
        self.segment.close()
        self._replies.unmap_all()

    def _end(self, failure: m.Failure) -> None:
        with self._lock:
            self.failure, self.is_open = failure, False
            self._inbox.context.destroy()
        self._lifeline.close()
        self._unmap_all()
        for owner in list(self.maps.values()):
            owner.abort(failure)
        while self._pending:
            call, pending = self._pending.popitem()
            if call in self._singles:
                pending.sink.deliver(call, pending.first, [failure], 0.0, 0)
        for request, question in self._questions.items():
            question.answer = m.Answer(request, failure=failure)
            question.answered.set()
        self.feeder.post(self.callbacks.close)
        self.feeder.close()
        self._greeted.set()
        self.ended.set()

    # Receiving

    def _receive(self) -> None:
        try:
            self._receive_until_hangup()
        except ConnectionError:
            pass
        except BaseException as error:
            self._reason = m.Failure("broken", f"the connection to the pool failed: {error!r}")
        if not self.inherited:
            self._end(self._reason)

    def _receive_until_hangup(self) -> None:
        poller = select.poll()  # looked up only now, so that gevent's replacement is used
        lifeline = self._lifeline.fileno()
        poller.register(zeromq.descriptor(self._inbox), select.POLLIN)
        poller.register(lifeline, select.POLLIN)
        hung_up = False
        while True:
            while zeromq.is_readable(self._inbox):
                for message in _decode(self._inbox.recv()):
                    if type(message) is m.Goodbye:
                        self._reason = _CLOSED
                        return
                    self._handle(message)
            if hung_up:
                return
            self.segment.trim()
            pause = RELEASE_DELAY if self._replies.loans else TRIM_INTERVAL if self.segment.has_pages else None
            events = poller.poll(pause and pause * 1000)
            if self.inherited:  # under gevent this is a greenlet, which a fork copies
                return
            self._release_if_due()
            hung_up = any(fd == lifeline for fd, _ in events)

    def _handle(self, message: m.ToCaller) -> None:
        match message:
            case m.Reply():
                outcomes, size = self._replies.copy_out(message)
                self._release_if_due()
                self._deliver(message.call, message.first, outcomes, message.seconds, size)
            case m.Failed():
                self._deliver(message.call, message.first, [message.failure] * message.count, 0.0, 0)
            case m.NoSuchCall() if pending := self._pending.get(message.call):
                self._deliver(message.call, pending.first, [_NEVER_SENT] * pending.unfinished, 0.0, 0)
            case m.Answer() if message.request:
                question = self._questions.pop(message.request)
                question.answer = message
                question.answered.set()
            case m.Event():
                self.callbacks.post(partial(logger.log, message.level, "%s", message.message))
            case m.Reloaded():
                self.reloads += 1
            case m.Unmap():
                self._replies.unmap(message.segment)
            case m.Hello():
                self._greeted.set()

    def _deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        pending = self._pending[call]
        pending.unfinished -= len(outcomes)
        if not pending.unfinished:
            del self._pending[call]
            self._singles.discard(call)
            if pending.slots:
                self.segment.free(pending.slots)
        pending.sink.deliver(call, first, outcomes, seconds, size)

    def _release_if_due(self) -> None:
        if self._replies.must_release:
            with self._lock:
                self._post(m.Release(self._replies.take_loans()))

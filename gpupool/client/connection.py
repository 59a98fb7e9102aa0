"""One process's connection to one pool, shared by all of its threads.

Any thread sends, and takes no lock to do so. One receiver thread reads replies, copies them out of shared memory
and hands them to the sink that waits for them. When the lifeline closes, everything that is pending fails at once.
"""

import _thread
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

import msgspec

from gpupool.client.backlog import Backlog
from gpupool.client.outbox import Outbox
from gpupool.client.replies import Outcome, Replies
from gpupool.client.waiting import Background, Latch, logger
from gpupool.errors import PoolBroken
from gpupool.protocol import control, zeromq
from gpupool.protocol import messages as m
from gpupool.values.exceptions import exception_for
from gpupool.values.segment import TRIM_INTERVAL, SegmentWriter

_decode = msgspec.msgpack.Decoder(list[m.ToCaller]).decode

_RELEASE_DELAY = 0.02  # a loan's release waits this long for another message to travel with
_RELEASE_AT_ONCE = 2 << 20  # a slot that is reused soon is still in the cache
_MOST_HELD = 32  # calls, or else one batch: the pool had better begin on those while the caller makes more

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
    def note_aside(self, items: int) -> None: ...


@dataclass(slots=True)
class _Pending:
    sink: Sink
    first: int
    unfinished: int
    slots: list[int]
    is_single: bool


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
        self.segment = SegmentWriter(segment_fd, self)
        self.failure: m.Failure | None = None  # why it has ended
        self.inherited = False  # this process is a fork of the one that connected
        self.reloads = 0
        self.new_id = count(1).__next__
        self.ended = Latch()
        self.callbacks = Background("gpupool-callbacks")
        self.feeder = Background("gpupool-feeder")

        self._lifeline = lifeline
        self._reason = _GONE
        # Whoever adds to these three looks at `failure` afterwards, and `_end` sets that before it empties them.
        self._pending: dict[int, _Pending] = {}
        self._questions: dict[int, _Question] = {}
        self.maps: dict[int, MapOwner] = {}
        self.backlog = Backlog()
        self._most_singles = joined.limits.max_pending + joined.processes
        self.after_replies: set[Callable[[], None]] = set()  # called once, when a whole message has been delivered
        self._unreleased_bytes = 0
        self._release_by: float | None = None
        self._replies = Replies(joined)

        # Two sockets, as one cannot be shared between a thread that waits and threads that send.
        context = zeromq.new_context()
        self._inbox = zeromq.connect_dealer(context, address, joined.peer)
        sender = zeromq.connect_dealer(context, address, joined.peer, send_only=True)
        self._outbox = Outbox(sender, partial(self.hang_up, _GONE.message))
        self._greeted = Latch()
        zeromq.send(self._inbox, m.pack({0: m.Hello()}))
        # Not a `Thread`: under gevent a fork copies it, and `threading` would fail as the copy ends.
        _thread.start_new_thread(self._receive, ())

    def wait_until_usable(self) -> None:
        """The coordinator cannot address a caller until it has heard from its inbox."""
        self._greeted.wait()

    # Sending

    def submit(self, request: m.Submit, sink: Sink, slots: list[int], hold: bool = False) -> None:
        """From here on, `slots` are freed when the call has ended in the worker.

        With `hold`, a call that is not the only one under way may wait for company until `flush`.
        """
        call, is_single = request.call, request.map_id is None
        if is_single and len(self.backlog.sizes) >= self._most_singles:
            self.segment.free(slots)
            self.send(m.Refused(request.target.resident))
            raise exception_for(self.failure or m.overloaded(self.pool.limits.max_pending))
        try:
            self._pending[call] = _Pending(sink, request.first, len(request.items), slots, is_single)
            if is_single:
                self.backlog.add(request, self.segment.size_of(slots) if slots else 0)
            if self.failure is None:
                most_held = max(_MOST_HELD, request.batching.max_batch) if request.batching else _MOST_HELD
                self._outbox.post(request, most_held if hold and (len(self._pending) > 1 or not is_single) else 0)
                return
        except BaseException:
            self.send(m.Cancel(call))  # after Ctrl-C, only the coordinator knows whether it was sent
            raise
        if self._pending.pop(call, None):
            self.raise_if_ended()

    def send(self, message: m.Record) -> None:
        """For what no longer matters once the pool has ended. A finaliser may call it."""
        if self.failure is None:
            self._outbox.post(message)

    def flush(self) -> None:
        if self.failure is None:
            self._outbox.flush()

    def open_map(self, map_id: int, owner: MapOwner) -> None:
        self.maps[map_id] = owner
        self.raise_if_ended()
        self.send(m.OpenMap(map_id))

    def close_map(self, map_id: int) -> None:
        self.maps.pop(map_id, None)
        self.send(m.CloseMap(map_id))

    def ask(self, make_request: Callable[[int], m.Record]) -> bytes:
        request, question = self.new_id(), _Question()
        self._questions[request] = question
        self.raise_if_ended()
        self.send(make_request(request))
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

    def withdraw(self, key: int) -> None:
        self.send(m.Unload(0, key))

    def raise_if_ended(self) -> None:
        if self.failure is not None:
            raise exception_for(self.failure)

    # Ending

    def close(self) -> None:
        """Ends it once its calls have. From the owner, this ends the pool."""
        self.is_open = False
        self.send(m.Close())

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
        self.failure, self.inherited, self.is_open = _FORKED, True, False
        self._unmap_all()

    def _unmap_all(self) -> None:
        self.segment.close()
        self._replies.readers.unmap_all()

    def _end(self, failure: m.Failure) -> None:
        self.failure, self.is_open = failure, False
        self._inbox.close()
        self._outbox.close()
        self._lifeline.close()
        self._unmap_all()
        self.backlog.sizes.clear()
        for owner in list(self.maps.values()):
            owner.abort(failure)
        for call in list(self._pending):
            if (pending := self._pending.pop(call, None)) and pending.is_single:
                pending.sink.deliver(call, pending.first, [failure], 0.0, 0)
        self._call_after_replies()
        for request, question in self._questions.copy().items():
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
                self._call_after_replies()
            if hung_up:
                return
            self.segment.trim()
            pause = _RELEASE_DELAY if self._release_by else TRIM_INTERVAL if self.segment.has_pages else None
            events = poller.poll(pause and pause * 1000)
            if self.inherited:  # under gevent this is a greenlet, which a fork copies
                return
            self._release_if_due()
            hung_up = any(fd == lifeline for fd, _ in events)

    def _handle(self, message: m.ToCaller) -> None:
        match message:
            case m.Reply():
                outcomes, size = self._replies.copy_out(message)
                if message.loan is not None:
                    self._release(message.loan, size)
                self._deliver(message.call, message.first, outcomes, message.seconds, size)
            case m.BatchReply():
                outcomes, size = self._replies.copy_out_share(message)
                if message.loan is not None:
                    self._release(message.loan, size)
                for call, outcome in zip(message.calls, outcomes, strict=True):
                    self._deliver(call, self._pending[call].first, [outcome], 0.0, size // len(outcomes) + 1)
            case m.Failed():
                self._deliver(message.call, message.first, [message.failure] * message.count, 0.0, 0)
            case m.SetAside() if owner := self.maps.get(message.map_id):
                owner.note_aside(message.items)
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
                self._replies.readers.unmap(message.segment)
            case m.Hello():
                self._greeted.set()

    def _deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        pending = self._pending[call]
        pending.unfinished -= len(outcomes)
        if not pending.unfinished:
            del self._pending[call]
            self.backlog.sizes.pop(call, None)
            if pending.slots:
                self.segment.free(pending.slots)
        pending.sink.deliver(call, first, outcomes, seconds, size)

    def _release(self, loan: int, size: int) -> None:
        self._outbox.post(m.Release([loan]), most_held=m.MAX_CHUNK)
        self._unreleased_bytes += size
        self._release_by = self._release_by or time.monotonic() + _RELEASE_DELAY
        self._release_if_due()

    def _release_if_due(self) -> None:
        if self._release_by and (self._unreleased_bytes >= _RELEASE_AT_ONCE or time.monotonic() >= self._release_by):
            self._unreleased_bytes, self._release_by = 0, None
            self._outbox.flush()

    def _call_after_replies(self) -> None:
        while self.after_replies:
            self.after_replies.pop()()

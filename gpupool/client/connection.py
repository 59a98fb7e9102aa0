"""One process's connection to one pool, shared by all of its threads.

Any thread sends, and takes no lock to do so. A receiver thread reads replies, copies them out of shared memory
and hands them to the sink that waits for them. When the lifeline closes, everything that is pending fails at once.

If a finaliser holds the receiver up, another thread takes over, beginning with the message that the first is in.
So a message stays listed until it has been delivered, and delivering it again does no harm.
"""

import errno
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

from gpupool.client import logs
from gpupool.client.backlog import Backlog
from gpupool.client.replies import Outcome, Replies
from gpupool.client.threads import Background, Relay, logger
from gpupool.errors import PoolBroken
from gpupool.protocol import control, zeromq
from gpupool.protocol import messages as m
from gpupool.protocol.host import NO_DESCRIPTOR
from gpupool.reentry import Latch
from gpupool.values.exceptions import exception_for
from gpupool.values.originals import forget_unused
from gpupool.values.segment import TRIM_INTERVAL, SegmentWriter

_decode = msgspec.msgpack.Decoder(list[m.ToCaller]).decode

_RELEASE_DELAY = 0.02  # seconds that a loan's release waits for another message to travel with
_RELEASE_AT_ONCE = 2 << 20  # bytes; a slot that is reused soon is still in the CPU's cache
_MOST_HELD = 32  # calls in the outbox (or one batch, if that is more), so that the pool need not wait for the rest
_THREADS = 4  # the receiver, its watcher, the feeder and the callbacks' thread
_CONNECT_PATIENCE = 10.0
_SLOWEST_COPY = 50e6  # bytes a second; a receiver that takes longer over a reply counts as held up

_FORKED = m.Failure("broken", "this call was made before a fork, and only the parent gets its result")
_NEVER_SENT = m.Failure("cancelled", "the call was interrupted before it was sent")
_CLOSED = m.Failure("broken", "the pool has been closed")
_GONE = m.Failure("broken", "the pool has ended: its owner terminated it or died, or its coordinator was killed")


class Sink(Protocol):
    """Takes a call's outcomes on the receiver thread, and so must never block. It may be given the same ones again."""

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None: ...


class MapOwner(Protocol):
    """What a connection needs of a map that is under way. `Map` has the meaning of each method."""

    def abort(self, failure: m.Failure) -> None: ...
    def finish(self) -> None: ...
    def needs_this_thread(self) -> bool: ...
    def note_aside(self, items: int) -> None: ...


@dataclass(slots=True)
class _Pending:
    """A call or a chunk that has not had all of its outcomes."""

    sink: Sink
    first: int  # the position of its first item in its map
    count: int  # of items
    slots: list[int]  # that hold its arguments
    is_single: bool  # it belongs to no map
    is_posted: bool = False  # it has reached the outbox


class _Question:
    """A request other than a call, such as a load, which one `Answer` settles."""

    def __init__(self) -> None:
        self.answered = Latch()
        self.answer = m.Answer(0)


class _Outbox:
    """Sends a process's messages to the coordinator, from any thread, and never waits for another thread.

    A sender adds its message, and then sends all that are there. A message is removed only after it has been sent, so
    one whose thread has stopped goes with the next, in order. It may thus be sent twice: the coordinator knows it by
    its serial number, and acts on it once.
    """

    def __init__(self, send: Callable[[bytes], bool], on_lost: Callable[[], None]) -> None:
        self._send = send
        self._on_lost = on_lost
        self._serials = count(1)  # 0 is the greeting's
        self._unsent: dict[int, msgspec.Raw] = {}

    def post(self, message: m.Record, most_held: int = 0) -> None:
        """The message may wait for company until the next `flush`, or until `most_held` messages are waiting."""
        packed = msgspec.Raw(m.pack(message))
        self._unsent[next(self._serials)] = packed
        if len(self._unsent) >= most_held:
            self.flush()

    def flush(self) -> None:
        if messages := self._unsent.copy():
            self._send_together(messages)
            for serial in messages:
                self._unsent.pop(serial, None)

    def _send_together(self, messages: dict[int, msgspec.Raw]) -> None:
        if len(data := m.pack(messages)) > m.MAX_MESSAGE and len(messages) > 1:
            for serial, message in messages.items():
                self._send_together({serial: message})
        elif not self._send(data):
            self._on_lost()


class Connection:
    """Joins the pool at the far end of `lifeline`, a control socket that stays open for as long as both sides live."""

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
        self.reloads = 0  # how many the pool has reported
        self.new_id = count(1).__next__
        self.ended = Latch()
        self.callbacks = Background()  # runs users' callbacks and log handlers
        self.feeder = Background()  # advances the maps of `map_async`

        self._lifeline = lifeline
        self._reason = _GONE
        # Whoever adds to these three looks at `failure` afterwards, and `end` sets that before it empties them.
        self._pending: dict[int, _Pending] = {}
        self._questions: dict[int, _Question] = {}
        self.maps: dict[int, MapOwner] = {}
        self.backlog = Backlog()
        self._parts: dict[int, dict[int, int]] = {}  # of calls that are answered in parts: how many from each position
        self._most_singles = joined.limits.max_pending + joined.processes
        self.after_replies: set[Callable[[], None]] = set()  # called once, when a whole message has been delivered
        self._unreleased_bytes = 0
        self._release_by: float | None = None
        self._replies = Replies(joined)

        self._greeted = Latch()
        self._relay = Relay(self._receive, lambda: self._replies.size / _SLOWEST_COPY)
        self._dealers = zeromq.Dealers(address, joined.peer, _THREADS)
        self._outbox = _Outbox(self._dealers.send, partial(self.hang_up, _GONE.message))

    def open(self) -> None:
        """Starts the threads and greets the coordinator, which can address a caller only once it has heard from it."""
        self._dealers.greet(m.pack({0: m.Hello()}))
        self.feeder.start()
        self.callbacks.start()
        self._relay.start()
        deadline = time.monotonic() + _CONNECT_PATIENCE
        while self.failure is None and not self._dealers.send(m.pack({})):
            if time.monotonic() > deadline:  # ZeroMQ gives up in silence if another thread took the last one
                raise OSError(errno.EMFILE, NO_DESCRIPTOR)
            time.sleep(0.0002)
        self._greeted.wait()
        self.tell_of_levels()

    def tell_of_levels(self) -> None:
        logs.tell_of_levels((self.address, self.pool.peer), self.send)

    # Sending

    def submit(self, request: m.Submit, sink: Sink, slots: list[int], hold: bool = False) -> None:
        """Sends a call or a chunk, whose outcomes go to `sink`. Its `slots` are freed once it has ended in the worker.

        With `hold`, it may stay in the outbox until `flush`, unless it is the only call under way.
        """
        call, is_single = request.call, request.map_id is None
        if is_single and len(self.backlog.sizes) >= self._most_singles:
            self.segment.free(slots)
            self.send(m.Refused(request.target.resident))
            raise exception_for(self.failure or m.overloaded(self.pool.limits.max_pending))
        try:
            pending = self._pending[call] = _Pending(sink, request.first, len(request.items), slots, is_single)
            if is_single:
                self.backlog.add(request, self.segment.size_of(slots) if slots else 0)
            if self.failure is None:
                most_held = max(_MOST_HELD, request.batching.max_batch) if request.batching else _MOST_HELD
                self._outbox.post(request, most_held if hold and (len(self._pending) > 1 or not is_single) else 0)
                pending.is_posted = True
                return
        except BaseException:
            self.send(m.Cancel(call))  # after Ctrl-C, only the coordinator knows whether it was sent
            raise
        if self._pending.pop(call, None):
            self.raise_if_ended()

    def send(self, message: m.Record) -> None:
        """Sends a message that needs no answer, or drops it if the pool has ended. A finaliser may call it."""
        if self.failure is None:
            self._outbox.post(message)

    def flush(self) -> None:
        if self.failure is None:
            self._outbox.flush()

    def open_map(self, map_id: int, owner: MapOwner) -> None:
        self.maps[map_id] = owner
        self.raise_if_ended()
        self.send(m.OpenMap(map_id))

    def ask(self, make_request: Callable[[int], m.Record]) -> bytes:
        """Sends `make_request(a new id)` and waits. It returns the answer's bytes, or raises its failure."""
        self.tell_of_levels()
        request, question = self.new_id(), _Question()
        self._questions[request] = question
        self.raise_if_ended()
        self.send(make_request(request))
        question.answered.wait()
        if question.answer.failure is not None:
            raise exception_for(question.answer.failure)
        return question.answer.value

    def deposit(self, fd: int) -> int:
        """Gives the coordinator a descriptor to hold for the workers, and returns the key that they ask for it by."""
        self.raise_if_ended()
        try:
            with control.connect(self.address) as link:
                granted, _ = control.ask(link, m.Deposit(self.pool.peer), [fd])
        except ConnectionError as error:
            raise PoolBroken(_GONE.message) from error
        assert isinstance(granted, m.Granted)
        return granted.key

    def withdraw(self, key: int) -> None:
        """Lets the coordinator close a descriptor that was deposited."""
        self.send(m.Unload(0, key))

    def raise_if_ended(self) -> None:
        if self.failure is not None:
            raise exception_for(self.failure)

    # Ending

    def close(self) -> None:
        """Ends the connection once its calls have ended. From the owner, this ends the pool."""
        self.is_open = False
        self.send(m.Close())

    def join(self) -> bool:
        """Closes the connection, waits for its calls, and returns whether it has ended.

        It cannot end if this very thread was interrupted in the midst of a map, as by a signal handler.
        """
        if self.inherited:
            return False
        self.close()  # again, in case Ctrl-C cut that short
        for owner in self.maps.copy().values():
            self.feeder.post(owner.finish)  # where Ctrl-C cannot cut it short
        pause = 0.0
        while not self.ended.wait(pause):
            owners = self.maps.copy().values()
            if (owners and self.feeder.is_current()) or any(owner.needs_this_thread() for owner in owners):
                self._wait_for_sent_calls()
                return False
            pause = 0.1
        if not self.feeder.is_current():
            self.callbacks.join()
        return True

    def _wait_for_sent_calls(self) -> None:
        for call in [call for call, pending in self._pending.copy().items() if pending.is_posted]:
            while call in self._pending and not self.ended.wait(0.001):
                self.flush()

    def hang_up(self, reason: str) -> None:
        """Ends the connection now. From the owner, this ends the pool. It takes no lock, so a finaliser may call it."""
        self.is_open = False
        if self._reason is _GONE:
            self._reason = m.Failure("broken", reason)
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """Gives the connection up in a forked child, where its sockets deliver nothing and its threads are gone."""
        self.failure, self.inherited, self.is_open = _FORKED, True, False
        self._relay.stop()
        self._unmap_all()

    def _unmap_all(self) -> None:
        self.segment.close()
        self._replies.readers.unmap_all()

    def end(self, failure: m.Failure) -> None:
        """Fails all that is pending. Any thread may call it, and again if another has stopped halfway."""
        self.failure = failure = self.failure or failure
        self.is_open = False
        self._dealers.close()
        self.hang_up(failure.message)
        self._lifeline.close()
        self._unmap_all()
        self.backlog.sizes.clear()
        for owner in self.maps.copy().values():
            owner.abort(failure)
        for call, pending in self._pending.copy().items():
            if pending.is_single:
                pending.sink.deliver(call, pending.first, [failure], 0.0, 0)
            self._pending.pop(call, None)
        self._call_after_replies()
        for request, question in self._questions.copy().items():
            if not question.answered.is_set:
                question.answer = m.Answer(request, failure=failure)
            question.answered.set()
        self.feeder.post(self.callbacks.close)
        self.feeder.close()
        self._greeted.set()
        self.ended.set()
        self._relay.stop()

    # Receiving

    def _receive(self, is_relieved: Callable[[], bool]) -> None:
        try:
            if self.failure is None and not self._receive_until_hangup(is_relieved):
                return
        except ConnectionError:
            pass
        except BaseException as error:
            self._reason = m.Failure("broken", f"the connection to the pool failed: {error!r}")
        if not self.inherited:
            self.end(self._reason)
            forget_unused()

    def _receive_until_hangup(self, is_relieved: Callable[[], bool]) -> bool:
        """Receives until the connection ends (True), or until another thread has taken over (False)."""
        poller = select.poll()  # looked up only now, so that gevent's replacement is used
        lifeline, dealers, relay = self._lifeline.fileno(), self._dealers, self._relay
        poller.register(dealers.descriptor, select.POLLIN)
        poller.register(lifeline, select.POLLIN)
        hung_up = False
        while self.failure is None:  # under gevent this is a greenlet, which a fork copies
            while (frame := dealers.oldest()) is not None:
                if not self._read(frame):
                    self._reason = _CLOSED
                    return True
                dealers.discard(frame)
            if hung_up:
                break
            self.segment.trim()
            self._release_if_due()
            if is_relieved():
                return False
            # Never for good, as a thread that was relieved may yet take the signal for an arrival.
            pause = _RELEASE_DELAY if self._release_by else TRIM_INTERVAL
            relay.due = time.monotonic() + pause
            events = poller.poll(pause * 1000)
            relay.due = time.monotonic()
            if not events:
                forget_unused()
            hung_up = any(fd == lifeline for fd, _ in events)
        return True

    def _read(self, frame: zeromq.Frame) -> bool:
        """Delivers the messages of one frame. It returns False on meeting the pool's last message."""
        unread = vars(frame).setdefault("unread", dict(enumerate(_decode(frame.read()))))
        for place, message in unread.copy().items():
            self._relay.due = time.monotonic()
            if type(message) is m.Reply or type(message) is m.BatchReply:
                self._read_reply(message, unread, place)
            elif type(message) is m.Goodbye:
                return False
            else:
                self._settle(message)
                if unread.pop(place, None) is not None:
                    self._handle(message)
        self._call_after_replies()
        return True

    def _read_reply(self, reply: m.Reply | m.BatchReply, unread: dict[int, m.ToCaller], place: int) -> None:
        """Delivers a reply, unless another thread has done so meanwhile: its slot may then hold anything."""
        try:
            copy_out = self._replies.copy_out if type(reply) is m.Reply else self._replies.copy_out_share
            outcomes, size = copy_out(reply)  # type: ignore[arg-type]
        except Exception:
            if place in unread:
                raise
        if place not in unread:
            return
        if isinstance(reply, m.Reply):
            self._deliver(reply.call, reply.first, outcomes, reply.seconds, size)
        else:
            for call, outcome in zip(reply.calls, outcomes, strict=True):
                if pending := self._pending.get(call):
                    self._deliver(call, pending.first, [outcome], 0.0, size // len(outcomes) + 1)
        if unread.pop(place, None) is not None and reply.loan is not None:
            self._release(reply.loan, size)

    def _settle(self, message: m.ToCaller) -> None:
        """Acts on a message that somebody may be waiting for. That is harmless to repeat."""
        match message:
            case m.Failed():
                self._deliver(message.call, message.first, [message.failure] * message.count, 0.0, 0)
            case m.SetAside() if owner := self.maps.get(message.map_id):
                owner.note_aside(message.items)
            case m.NoSuchCall() if pending := self._pending.get(message.call):
                self._deliver(message.call, pending.first, [_NEVER_SENT] * pending.count, 0.0, 0)
            case m.Answer() if question := self._questions.get(message.request):
                question.answer = message
                question.answered.set()
                self._questions.pop(message.request, None)
            case m.Log():
                logs.receive(message, self.callbacks.post)
            case m.Reloaded():
                self.reloads += 1
            case m.Hello():
                self._greeted.set()

    def _handle(self, message: m.ToCaller) -> None:
        """Acts on a message that must take effect only once."""
        match message:
            case m.Event():
                self.callbacks.post(partial(logger.log, message.level, "%s", message.message))
            case m.Unmap():
                self._replies.readers.unmap(message.segment)

    def _deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        if (pending := self._pending.get(call)) is None:
            return
        if is_part := (answered := len(outcomes)) < pending.count:
            parts = self._parts.setdefault(call, {})
            parts[first] = answered
            answered = sum(parts.copy().values())
        if is_last := answered >= pending.count:
            self.backlog.sizes.pop(call, None)
            if pending.slots:
                self.segment.free(pending.slots)
        pending.sink.deliver(call, first, outcomes, seconds, size)
        if is_last:
            self._pending.pop(call, None)
            if is_part:
                self._parts.pop(call, None)

    def _release(self, loan: int, size: int) -> None:
        """Tells the worker, a little later or with the next message, that it may reuse a result's slot."""
        self._outbox.post(m.Release([loan]), most_held=m.MAX_CHUNK)
        self._unreleased_bytes += size
        self._release_by = self._release_by or time.monotonic() + _RELEASE_DELAY
        self._release_if_due()

    def _release_if_due(self) -> None:
        due = self._release_by
        if due and (self._unreleased_bytes >= _RELEASE_AT_ONCE or time.monotonic() >= due):
            self._unreleased_bytes, self._release_by = 0, None
            self._outbox.flush()

    def _call_after_replies(self) -> None:
        while self.after_replies:
            with suppress(KeyError):  # another thread has taken the last
                self.after_replies.pop()()

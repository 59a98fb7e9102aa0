"""One process's connection to one pool, shared by all of its threads.

Any thread sends (`outbox.py`). The reading thread (`receiver.py` says which that is) copies replies out of shared
memory, and hands them to the sink that waits for them. When the lifeline closes, all that is pending fails at once.

If the reading thread is held up or interrupted, another thread takes over, and begins with the same message. So a
message stays listed until it has been delivered, and delivering it again must do no harm.
"""

import errno
import socket
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import count
from typing import Protocol

import msgspec

from gpupool.client.connection.backlog import Backlog
from gpupool.client.connection.logs import Logs
from gpupool.client.connection.outbox import Outbox
from gpupool.client.connection.receiver import Receiver
from gpupool.client.connection.replies import Outcome, Replies
from gpupool.client.connection.threads import CANNOT_START, Background, are_greenlets
from gpupool.client.connection.tracing import Span
from gpupool.errors import PoolBroken
from gpupool.forks import notice_fork
from gpupool.protocol import control, zeromq
from gpupool.protocol import messages as m
from gpupool.protocol.host import NO_DESCRIPTOR
from gpupool.reentry import Latch
from gpupool.values.exceptions import exception_for
from gpupool.values.originals import forget_unused
from gpupool.values.segment import SegmentWriter

_decode = msgspec.msgpack.Decoder(list[m.ToCaller]).decode

_RELEASE_AT_ONCE = 2 << 20  # bytes of results, after which their slots are released while still in the CPU's cache
_MOST_HELD = 32  # calls that the outbox may hold back, or one batch if that is more; more would leave workers idle
_THREADS = 4  # the receiver, its watcher, and those for callbacks and log records
_CONNECT_PATIENCE = 10.0
_SLOWEST_COPY = 50e6  # bytes a second; a receiver that takes longer over a reply counts as held up

_DELIVERED = b"delivered"  # takes the place of a reply's outcomes
_FORKED = m.Failure("broken", "this call was made before a fork, and only the parent gets its result")
_NEVER_SENT = m.Failure("cancelled", "the call was interrupted before it was sent")
_CLOSED = m.Failure("broken", "the pool has been closed")
_GONE = m.Failure("broken", "the pool has ended: its owner terminated it or died, or its coordinator was killed")


class Sink(Protocol):
    """Takes a call's outcomes on the reading thread, and so must never block. It may be given the same ones again."""

    variables: Context | None  # the context variables when the call was made, for its log records
    span: Span | None

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None: ...


class MapOwner(Protocol):
    """What a connection needs of a map that is under way. `maps.owner.Map` explains each method."""

    def abort(self, failure: m.Failure) -> None: ...
    def finish(self) -> None: ...
    def needs_this_thread(self) -> bool: ...


class _Pending(msgspec.Struct):
    """A call or a chunk that has not had all of its outcomes."""

    sink: Sink
    first: int  # the position of its first item in its map
    count: int  # of items
    slots: list[int]  # that hold its arguments
    is_single: bool  # it belongs to no map
    is_posted: bool = False  # it has reached the outbox
    answered: dict[int, int] = {}  # by the first position in each reply so far: how many items that reply had


class _Question:
    """A request other than a call, such as a load, which one `Answer` settles."""

    def __init__(self) -> None:
        self.answered = Latch()
        self.answer = m.Answer(0)


class Connection:
    """Joins the pool at the far end of `lifeline`, a control socket that stays open for as long as both sides live."""

    def __init__(self, lifeline: socket.socket) -> None:
        """A `Join` must have been sent over `lifeline`."""
        joined, segment_fd = control.read_answer(lifeline)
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
        self.callbacks = Background()  # runs users' callbacks
        self.logs = Logs(joined, self.send)

        self._lifeline = lifeline
        self._reason = _GONE
        # A thread adds to these three and then checks `failure`, while `end` sets `failure` and then empties them.
        # So nothing is left waiting on a connection that has ended.
        self._pending: dict[int, _Pending] = {}
        self._questions: dict[int, _Question] = {}
        self.maps: dict[int, MapOwner] = {}
        self.backlog = Backlog()
        self.after_replies: set[Callable[[], None]] = set()  # called once, when a whole message has been delivered
        self._unreleased_bytes = 0
        self._replies = Replies(joined)

        self._greeted = Latch()
        self._dealers = zeromq.Dealers(address, joined.peer, _THREADS)
        self._outbox = Outbox(self._dealers.send, partial(self.hang_up, _GONE.message))
        self._awaited: tuple[Sized, ...] = self._pending, self._questions, self.maps
        self.receiver = Receiver(self, self._dealers.descriptor, lifeline.fileno(), self._awaited)

    def open(self) -> None:
        """Greets the coordinator, which can address a caller only once it has heard from it."""
        self._dealers.greet(m.pack({0: m.Hello()}))
        deadline = time.monotonic() + _CONNECT_PATIENCE
        while self.is_usable() and not self._dealers.send(m.pack({})):
            if time.monotonic() > deadline:  # ZeroMQ gives up in silence if it has no descriptor to connect with
                raise OSError(errno.EMFILE, NO_DESCRIPTOR)
            time.sleep(0.0002)
        if are_greenlets():  # start them here: a greenlet that gevent's thread pool starts later would stall
            for start in (self.receiver.wake, self.callbacks.start, self.logs.thread.start):
                start()
        self.receiver.wait(self._greeted)

    def is_usable(self) -> bool:
        """Whether new work may use the connection, as of now."""
        notice_fork()
        if self.is_open and not self.receiver.relay.is_started:  # with no receiver thread, look for the pool's end
            self.receiver.catch_up()
        return self.is_open

    # Sending

    def submit(
        self, request: m.Submit, sink: Sink, slots: list[int], hold: bool = False, has_waiter: bool = False
    ) -> None:
        """Sends a call or a chunk, whose outcomes go to `sink`. Its `slots` are freed once it has ended in the worker.

        With `hold`, it may stay in the outbox until `flush`, unless it is the only call under way. With `has_waiter`,
        this thread must go on to `wait` for it.
        """
        call, is_single = request.call, request.map_id is None
        try:
            pending = self._pending[call] = _Pending(sink, request.first, len(request.items), slots, is_single)
            if is_single:
                self.backlog.add(request, self.segment.size_of(slots) if slots else 0)
            if self.failure is None:
                if has_waiter:
                    self.receiver.expect_waiter(is_call=True)
                else:
                    self.receiver.wake()
                self.logs.tell_of_levels(self.receiver.relay.is_started)
                most_held = 0
                if hold and (len(self._pending) > 1 or not is_single):
                    most_held = max(_MOST_HELD, request.batching.max_batch) if request.batching else _MOST_HELD
                self._outbox.post(request, most_held)
                pending.is_posted = True
                return
        except BaseException:
            self.abandon(call)  # after Ctrl-C, only the coordinator knows whether it was sent
            raise
        if self._pending.pop(call, None):
            self.raise_if_ended()

    def abandon(self, call: int) -> None:
        """Cancels a call that nobody waits for any more, and leaves its outcome to the receiver thread."""
        self.send(m.Cancel(call))
        self._wake_receiver()

    def send(self, message: m.Record) -> None:
        """Sends a message that needs no answer, or drops it if the pool has ended. A finaliser may call it."""
        notice_fork()
        if self.failure is None:
            self._outbox.post(message)

    def flush(self) -> None:
        if self.failure is None:
            self._outbox.flush()

    def open_map(self, map_id: int, owner: MapOwner, credit: float) -> None:
        self.maps[map_id] = owner
        self.raise_if_ended()
        self.receiver.wake()
        self._outbox.post(m.OpenMap(map_id, credit), _MOST_HELD)  # it goes with the next message

    def close_map(self, map_id: int, is_urgent: bool) -> None:
        """Tells the pool now if `is_urgent` or closing, and otherwise with the next message or within a second."""
        if self.failure is None:
            self._outbox.post(m.CloseMap(map_id), _MOST_HELD)
        if is_urgent or not self.is_open:
            self.flush()
        self.maps.pop(map_id, None)

    def ask(self, make_request: Callable[[int], m.Record]) -> bytes:
        """Sends `make_request(a new id)` and waits. It returns the answer's bytes, or raises its failure."""
        notice_fork()
        request, question = self.new_id(), _Question()
        try:
            self._questions[request] = question
            self.raise_if_ended()
            self.receiver.expect_waiter(is_call=False)
            self.logs.tell_of_levels(self.receiver.relay.is_started)
            self.send(make_request(request))
            self.receiver.wait(question.answered)
        finally:
            self._questions.pop(request, None)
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

    def raise_if_inherited(self) -> None:
        notice_fork()
        if self.inherited:
            self.raise_if_ended()

    # Ending

    def close(self) -> None:
        """Ends the connection once its calls have ended. From the owner, this ends the pool."""
        self.is_open = False
        self.send(m.Close())
        self._wake_receiver()

    def join(self) -> bool:
        """Closes the connection, waits for its calls, and returns whether it has ended.

        The connection cannot end if this very thread was interrupted inside a map, as by a signal handler.
        """
        if self.inherited:
            return False
        self.close()  # again, in case Ctrl-C cut that short
        for owner in self.maps.copy().values():
            owner.finish()
        pause = 0.0
        while not self.ended.wait(pause):
            if self._has_map_on_this_thread():
                self._wait_for_sent_calls()
                return False
            self.receiver.catch_up()  # in case no thread could be started
            pause = 0.1
        while self.maps and not self._has_map_on_this_thread():  # after `terminate`, maps must still tell their readers
            time.sleep(0.001)
        if not self.maps and not self.logs.thread.is_current():
            self.callbacks.join()
            if not self.callbacks.is_current():
                self.logs.thread.join()
        return True

    def _has_map_on_this_thread(self) -> bool:
        return any(owner.needs_this_thread() for owner in self.maps.copy().values())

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
        if any(self._awaited):
            self._wake_receiver()
        elif self.failure is None and not self.receiver.relay.is_started:
            self.receiver.catch_up()

    def _wake_receiver(self) -> None:
        if self.failure is None:
            with suppress(*CANNOT_START):
                self.receiver.wake()

    def open_calls(self) -> set[int]:
        """Gives the ids of the unanswered calls and questions. Loads and broadcasts wait for workers too."""
        return {*self._pending, *self._questions}

    def fail_calls(self, failure: m.Failure) -> None:
        """Fails the calls and maps that are under way, and cancels what has not begun."""
        for owner in self.maps.copy().values():
            owner.abort(failure)
        for call, pending in self._pending.copy().items():
            if pending.is_single:
                pending.sink.deliver(call, pending.first, [failure], 0.0, 0)
                self.send(m.Cancel(call))
            if self.failure is failure:  # unless the pool has ended, a worker may still read the call's slots
                self._pending.pop(call, None)
        self._call_after_replies()

    def fail_questions(self, failure: m.Failure) -> None:
        for request, question in self._questions.copy().items():
            if not question.answered.is_set:
                question.answer = m.Answer(request, failure=failure)
            question.answered.set()

    def disown(self) -> None:
        """Gives the connection up in a forked child, where its sockets deliver nothing and its threads are gone."""
        self.failure, self.inherited, self.is_open = _FORKED, True, False
        self.receiver.close()
        self._unmap_all()

    def _unmap_all(self) -> None:
        self.segment.close()
        self._replies.readers.unmap_all()

    def end_after(self, error: BaseException | None) -> None:
        """Ends the connection because reading has raised `error`, or with None because the pool has hung up."""
        if not self.inherited:
            self.end(m.Failure("broken", f"the connection to the pool failed: {error!r}") if error else self._reason)
            forget_unused()

    def end(self, failure: m.Failure) -> None:
        """Fails all that is pending. Any thread may call this, also to finish what another thread has begun."""
        self.failure = failure = self.failure or failure
        self.is_open = False
        self._dealers.close()
        self.hang_up(failure.message)
        self._lifeline.close()
        self._unmap_all()
        self.backlog.sizes.clear()
        self.fail_calls(failure)
        self.fail_questions(failure)
        for thread in (self.callbacks, self.logs.thread):
            thread.close()
        self._greeted.set()
        self.ended.set()
        self.receiver.close()

    # Reading

    def read_arrived(self, most_awaited: float, has_hung_up: bool) -> bool:
        """Delivers the messages that have arrived. Stops and returns False if over `most_awaited` things await one."""
        dealers, relay = self._dealers, self.receiver.relay
        while self.failure is None and (frame := dealers.oldest()) is not None:
            if sum(map(len, self._awaited)) > most_awaited:
                return False
            # The list is kept on the frame, so that a thread which takes over sees what has yet to be delivered.
            unread = vars(frame).setdefault("unread", dict(enumerate(_decode(frame.read()))))
            for place, message in unread.copy().items():
                if not self.receiver.is_resting:
                    relay.due = time.monotonic()
                if type(message) is m.Reply or type(message) is m.BatchReply:
                    self.receiver.is_pools_only_caller = type(message) is m.Reply and message.poll_after
                    self._read_reply(message)
                    unread.pop(place, None)
                elif type(message) is m.Timing:
                    pending = self._pending.get(message.call)
                    if unread.pop(place, None) and pending and pending.sink.span:
                        pending.sink.span.add(message)
                elif type(message) is m.Goodbye:
                    self._reason, has_hung_up = _CLOSED, True
                else:
                    self._settle(message)
                    if unread.pop(place, None) is not None:
                        self._handle(message)
            if self.after_replies:
                self._call_after_replies()
            dealers.discard(frame)
            if most_awaited == 1 and self.receiver.is_resting and not any(self._awaited) and not has_hung_up:
                break  # the lone call has its answer, and the next thread to read begins by looking for messages
        if has_hung_up or self.failure is not None:
            self.end_after(None)
        return True

    def seconds_to_read(self) -> float:
        """How long the reply that is being read may take, before its thread counts as held up."""
        return self._replies.size / _SLOWEST_COPY

    def tidy(self, is_idle: bool) -> None:
        """Gives back the memory that recent calls have not needed."""
        self.segment.trim()
        if is_idle:
            self.flush()  # releases that no other message has taken along
            forget_unused()

    def _read_reply(self, reply: m.Reply | m.BatchReply) -> None:
        """Delivers a reply, unless another thread has done so. After that the reply's slot may hold anything."""
        try:
            copy_out = self._replies.copy_out if type(reply) is m.Reply else self._replies.copy_out_share
            outcomes, size = copy_out(reply)  # type: ignore[arg-type]
        except Exception:
            if reply.outcomes is not _DELIVERED:  # otherwise this thread has only read a slot that was reused
                raise
        if reply.outcomes is _DELIVERED:
            size = 0
        elif isinstance(reply, m.Reply):
            self._deliver(reply.call, reply.first, outcomes, reply.seconds, size)
        else:
            for call, outcome in zip(reply.calls, outcomes, strict=True):
                if pending := self._pending.get(call):
                    self._deliver(call, pending.first, [outcome], 0.0, size // len(outcomes) + 1)
        reply.outcomes = _DELIVERED
        if reply.loan is not None:
            self._release(reply.loan, size)  # the coordinator ignores a second release

    def _settle(self, message: m.ToCaller) -> None:
        """Acts on the messages that a thread may be waiting for. Acting on one twice does no harm."""
        match message:
            case m.Failed():
                self._deliver(message.call, message.first, [message.failure] * message.count, 0.0, 0)
            case m.NoSuchCall() if pending := self._pending.get(message.call):
                self._deliver(message.call, pending.first, [_NEVER_SENT] * pending.count, 0.0, 0)
            case m.Answer() if question := self._questions.get(message.request):
                question.answer = message
                question.answered.set()
                self._questions.pop(message.request, None)
            case m.Receipt():
                self.send(message)
            case m.Reloaded():
                self.reloads += 1
            case m.Hello():
                self._greeted.set()

    def _handle(self, message: m.ToCaller) -> None:
        """Acts on a message that must take effect only once."""
        match message:
            case m.Log(call=int(call)) if pending := self._pending.get(call):
                self.logs.receive(message, self.receiver.relay.is_started, pending.sink.variables)
            case m.Log() | m.Event():
                self.logs.receive(message, self.receiver.relay.is_started)
            case m.Unmap():
                self._replies.readers.unmap(message.segment)

    def _deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        if (pending := self._pending.get(call)) is None:
            return
        pending.answered[first] = len(outcomes)
        is_last = sum(pending.answered.copy().values()) >= pending.count
        if is_last:
            self.backlog.sizes.pop(call, None)
            if pending.slots:
                self.segment.free(pending.slots)
        pending.sink.deliver(call, first, outcomes, seconds, size)
        if is_last:
            self._pending.pop(call, None)

    def _release(self, loan: int, size: int) -> None:
        """Tells the worker that it may reuse a result's slot: with the next message, or within a second."""
        self._outbox.post(m.Release([loan]), most_held=m.MAX_CHUNK)
        self._unreleased_bytes += size
        if self._unreleased_bytes >= _RELEASE_AT_ONCE:
            self._unreleased_bytes = 0
            self._outbox.flush()

    def _call_after_replies(self) -> None:
        while self.after_replies:
            with suppress(KeyError):  # another thread has taken the last
                self.after_replies.pop()()

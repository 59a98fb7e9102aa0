"""One map that is running. Its owner takes events from a queue, changes the map's state, and sends what may go.

The headings below say which threads run what. An exception such as KeyboardInterrupt can reach the owner only in a
blocking map, and then ends that map. So a change that is left half done never has to be mended.
"""

import _thread
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from gpupool.client.calls.encoding import Work
from gpupool.client.connection.replies import Outcome
from gpupool.client.connection.threads import is_in_gevents_thread_pool
from gpupool.client.connection.tracing import Span, start_span
from gpupool.client.maps.flow import Arrival, Cutter, Flow, Parcel
from gpupool.client.maps.inputs import Entry, Input, Preludes
from gpupool.errors import PoolBroken
from gpupool.protocol.messages import CloseMap, Credit, Failure
from gpupool.reentry import Bell, Reentered, start_thread
from gpupool.values.payloads import Itself

_CANCELLED = Failure("cancelled", "the map was cancelled")
_JOINED_IN_PART = (
    "the pool was joined when this imap had been read in part, so the rest of its input, "
    "which may be endless, was not read. Finish reading an imap before join()."
)


class _Replied(NamedTuple):
    """A reply to one of the map's calls. `first` is the position of its first outcome, and `size` is in bytes."""

    call: int
    first: int
    outcomes: list[Outcome]
    seconds: float
    size: int


_Note = Enum("_Note", "READ JOINED ABANDONED CANCELLED CLOSED")  # READ and CLOSED only wake the owner
# As an event, an `Arrival` says that a reader has taken it, and a `Failure` says that the pool has ended.
_Event = _Replied | Arrival | Failure | _Note


class _Events(Bell):
    """The owner's queue. gevent's `SimpleQueue` would not do, as it cannot wake a thread of gevent's thread pool."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: deque[_Event] = deque()

    def put(self, event: _Event) -> None:
        self.waiting.append(event)
        self.ring()


class _Sink:
    """Turns the replies to a map's calls into events. The connection holds it until the last of those calls ends."""

    def __init__(self, events: _Events, span: Span | None) -> None:
        self.variables: Context | None = copy_context()
        self.span = span
        self._events = events

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        self._events.put(_Replied(call, first, outcomes, seconds, size))


class Map:
    """Joins a map's input, cutter and flow to the connection. A reader from readers.py opens it and starts it."""

    def __init__(self, work: Work, source: Input, flow: Flow, cutter: Cutter) -> None:
        self.connection = work.connection
        self.connection.raise_if_ended()
        self.total = source.total
        self.output = flow.output
        self.is_over = False  # nothing more will join the output
        self.end_error: Outcome = None  # what ended the map early, to be raised after the last outcome
        self._id = self.connection.new_id()
        self._work: Work | None = work  # it keeps the pool and the resident alive
        self._input = source
        self._events = _Events()
        self._readers = Bell()  # rings when there is output
        self._room = Bell()  # rings when more input may be read
        self._owner = self._feeder = _thread.get_ident()
        self._is_closed = self._is_cancelled = self._is_freed = False
        self._has_owner_thread = False
        self._may_read_singly = False  # the owner reads an input that may block, as each item is sent at once
        flow.span = start_span(f"map {work.method or '__call__'}", self.connection.logs, items=0)
        self._span = flow.span

        # Only the owner changes the rest.
        self._flow = flow
        self._cutter = cutter
        self._sink = _Sink(self._events, self._span)
        self._sent: dict[int, Parcel] = {}  # by call
        self._preludes: deque[Preludes] = deque()  # those that no call has carried yet
        self._prelude_slots: list[int] = []
        self._has_reader = True
        self._received = 0  # how many outcomes have come from the pool

    # On the thread that makes the map

    def open(self, in_order: bool) -> None:
        """Makes the map known to the pool, whose `join` then waits for it. After any exception, call `leave`."""
        self._flow.in_order = in_order
        self._input.add_preludes()
        self._set_limits()
        self.connection.open_map(self._id, self, self._flow.grant())

    def start(self, job: Callable[[], object] | None = None) -> None:
        """Starts the map's threads. The owner runs `job`, which must call `step` until the map is over."""
        if self._input.is_in_memory:
            self.step()  # so that the first call is under way while the thread starts
        self._start_owner(job)
        if not self._input.is_in_memory:
            self._feeder = start_thread(self._feed_to_the_end)

    def _start_owner(self, job: Callable[[], object] | None = None) -> None:
        self._has_owner_thread = True
        if is_in_gevents_thread_pool():
            # A greenlet that began here would stop when this thread falls idle, so the main thread starts the owner.
            self._owner = 0
            self.connection.callbacks.post(partial(self._start_owner, job))
            return
        try:
            self._owner = start_thread(partial(self._own, job or self._step_to_the_end))
        except OSError:
            self._has_owner_thread = False
            raise

    def drive(self) -> None:
        """Takes one step of a blocking map on the calling thread, which reads both the input and the output.

        That thread is also the owner, until an item would have to wait in a chunk while the input blocks.
        """
        self.connection.raise_if_inherited()
        if self._has_owner_thread:
            self._readers.wait_for(lambda: self.output or self.is_over or self._input.has_room())
            self._feed()
            return
        self._may_read_singly = True
        self.step()
        while self._may_read_singly and self._input.has_room() and not self.is_over:  # feed the workers first
            self.step()
        if not self._may_read_singly and not self.is_over:
            self._room = self._readers  # this thread waits for either
            self._start_owner()

    def leave(self) -> None:
        """Ends the map, from the thread that made it. If there is no owner thread to free its memory, this does so."""
        self.close()
        if not self._has_owner_thread:
            self._free_all()

    # On the feeder

    def _feed_to_the_end(self) -> None:
        source = self._input
        try:
            while not source.has_ended:
                self._room.wait_for(lambda: source.has_room() or source.has_ended)
                self._feed()
        except BaseException as error:
            source.end(error)
            self._events.put(_Note.READ)
        if self._is_freed:
            source.discard()

    def _feed(self) -> None:
        if self._input.has_room():
            self._input.read()
            self._input.goal = self._input.most_count  # keep reading, until the owner wakes and sets the next goal
            self._events.put(_Note.READ)

    # On any thread

    def take(self, arrival: Arrival) -> None:
        """Tells the owner that a reader has begun to read an arrival. It is harmless to repeat."""
        self._events.put(arrival)

    def wait(self, timeout: float | None) -> bool:
        """Waits for an arrival or the end, and returns False after `timeout`."""

        def is_ready() -> bool:
            is_stuck = self._would_wait_for_itself()
            if self.output or self.is_over:
                return True
            if is_stuck:
                raise Reentered("this map")
            return False

        self.connection.raise_if_inherited()
        return self._readers.wait_for(is_ready, timeout)

    def _would_wait_for_itself(self) -> bool:
        """Whether the next outcome can come only if this thread goes on, as when a finaliser has interrupted the map.

        An input may read its own map's results, so the feeder may wait for the chunks that it has already filled.
        """
        if _thread.get_ident() != self._feeder or self._input.is_in_memory:
            return self.needs_this_thread()
        self._events.put(_Note.READ)
        unit = self._flow.chunksize or 1
        return self.needs_this_thread() and self._flow.ready >= self._input.count // unit * unit

    def needs_this_thread(self) -> bool:
        """Whether the map cannot end without this thread. If so, this thread must not wait for the map's end."""
        thread = _thread.get_ident()
        is_feeder = thread == self._feeder and not self._input.is_in_memory and not self._input.has_ended
        return (thread == self._owner or is_feeder) and not self._is_closed

    def finish(self) -> None:
        """Lets the map run to its end although nobody is reading, for `Pool.join`."""
        self._events.put(_Note.JOINED)

    def abandon(self) -> None:
        """Notes that the reader has gone. A map that was never read still runs, for its side effects."""
        self._events.put(_Note.ABANDONED)

    def cancel(self) -> None:
        """Skips the items that have not started. The reader gets the other results, and then `CancelledError`."""
        self._is_cancelled = True
        self._events.put(_Note.CANCELLED)
        self.connection.send(CloseMap(self._id))

    def abort(self, failure: Failure) -> None:
        """Ends the map because its pool has ended."""
        self._events.put(_CANCELLED if self._is_cancelled else failure)

    def close(self) -> None:
        """Skips the items that have not started, and lets the map's threads end. It is harmless to repeat."""
        self.is_over = True
        self._input.end()
        if not self._is_closed:
            self.connection.close_map(self._id, is_urgent=self._flow.has_input or self._flow.calls > 0)
        self._is_closed, self._work = True, None
        self._events.put(_Note.CLOSED)
        self._readers.ring()
        self._room.ring()
        if self._span is not None:
            self._span.end(self.end_error)

    # On the owner

    def _own(self, job: Callable[[], object]) -> None:
        try:
            job()
        finally:
            self.close()
            self._free_all()

    def _step_to_the_end(self) -> None:
        try:
            while not self.is_over:
                self.step()
        except BaseException as error:
            self.end_error = error

    def step(self) -> None:
        """Handles the events, reads the input, sends what may go, and hands out the outcomes.

        It first waits for an event, unless there are items to read or to collect.
        """
        source, flow = self._input, self._flow
        is_reading = source.is_in_memory or self._may_read_singly
        has_items = source.has_room() if is_reading else source.count >= source.goal
        self._handle_events(0 if has_items and flow.has_input else self._cutter.patience())
        if self.is_over:
            return
        if is_reading:
            self._read()
        self._collect()
        self._send_parcels()
        self._hand_out()

    def _read(self) -> None:
        """Reads the input on the owner. An input that may block is read only while no item would wait for the next."""
        source = self._input
        if not source.is_in_memory and (source.goal > source.count + 1 or self._cutter.unsent()):
            self._may_read_singly = False
        elif source.has_room():
            source.read()

    def _handle_events(self, timeout: float | None) -> None:
        events = self._events.waiting
        if timeout != 0 and not events:
            self._events.wait_for(lambda: events, timeout)
        while events and not self.is_over:
            self._handle(events.popleft())
            if not events:
                self._set_limits()

    def _handle(self, event: _Event) -> None:
        flow = self._flow
        match event:
            case _Replied():
                self._settle(event)
            case Arrival():
                flow.note_taken(event)
            case Failure():
                flow.fill_output()
                self.end_error, self.is_over = event, True
            case _Note.JOINED:
                if flow.is_lazy and flow.taken and self.total is None:
                    self._stop_reading(ValueError(_JOINED_IN_PART))
                flow.is_lazy = False
            case _Note.ABANDONED:
                self._has_reader = flow.is_lazy = False
                if flow.taken:
                    self.close()
            case _Note.CANCELLED:
                self._stop_reading(_CANCELLED)

    def _set_limits(self) -> None:
        """Tells the input how far it may read, and at which item there will be something to send."""
        source, flow = self._input, self._flow
        if not flow.has_input:
            flow.is_stalled = True
            return
        source.most_count, source.most_size = self._cutter.most_read(), flow.most_read_bytes
        source.goal = max(min(self._cutter.goal(), source.most_count), flow.read + 1)
        flow.is_stalled = flow.read >= source.most_count or flow.read_bytes >= source.most_size

    def _collect(self) -> None:
        """Gives the cutter the entries that have been read, and notes the end of the input."""
        source, flow = self._input, self._flow
        if not flow.has_input:
            return
        has_ended = source.has_ended
        items = size = 0
        for entry in source.collect():
            if isinstance(entry, Entry):
                self._cutter.add(entry)
                items, size = items + entry.count, size + entry.size
            elif isinstance(entry, Preludes):
                self._prelude_slots += entry.slots
                self._preludes.append(entry)
            else:
                flow.answer(entry.position, [entry.error], 0)
                items += 1
        if items:
            flow.note_read(items, size)
        if has_ended:
            flow.has_input, flow.has_input_failed = False, source.error is not None
            self.end_error = source.error

    def _stop_reading(self, error: Outcome) -> None:
        """Reads no more of the input. If that cuts the input short, the map ends with `error`."""
        self._collect()
        if self._flow.has_input:
            self._flow.has_input, self.end_error = False, error
            self._input.end()
            self._room.ring()

    def _send_parcels(self) -> None:
        flow, is_holding = self._flow, False
        self._set_limits()
        while parcel := self._cutter.cut():
            is_holding = self._send(parcel)
            self._set_limits()
        if self._sent and flow.owes_grant():
            self.connection.send(Credit(self._id, flow.grant(), self._received, flow.taken))
        elif is_holding:
            self.connection.flush()

    def _send(self, parcel: Parcel) -> bool:
        """Sends a parcel. Returns whether the outbox needs a flush, as calls that can merge are held there."""
        call, slots = self.connection.new_id(), list[int]()
        try:
            request = self._cutter.request(parcel, call, slots)
        except Exception as error:  # a batch could not be merged, for want of memory
            self.connection.segment.free(slots)
            if self._cutter.settle(parcel, 0, [error], 0.0, 0):
                self._free_arguments(parcel)
            return True
        request.map_id, parcel.owed = self._id, len(request.items)
        if self._span is not None:
            request.trace = self._span.trace
        self._sent[call] = parcel
        self._flow.calls += 1
        while self._preludes and self._preludes[0].position <= max(entry.position for entry in parcel.entries):
            request.preludes += self._preludes.popleft().payloads
        with suppress(PoolBroken):  # the connection then calls `abort`
            self.connection.submit(request, self._sink, slots, hold=request.key is not None)
        return request.key is not None

    def _settle(self, reply: _Replied) -> None:
        """Gives a reply to the cutter, and frees the parcel's arguments after its last reply."""
        parcel = self._sent.get(reply.call)
        if parcel is None or reply.first in parcel.answered:
            return
        outcomes: list[Any] = reply.outcomes
        if Itself in map(type, outcomes):
            work = self._work  # read once, as `close` clears it on any thread
            own_object = work.own_object() if work else None
            outcomes = [own_object if type(outcome) is Itself else outcome for outcome in outcomes]
        parcel.answered.add(reply.first)
        parcel.owed -= len(outcomes)
        self._received += len(outcomes)
        is_settled = self._cutter.settle(parcel, reply.first, outcomes, reply.seconds, reply.size)
        if parcel.owed <= 0:
            del self._sent[reply.call]
            self._flow.calls -= 1
            if is_settled:
                self._free_arguments(parcel)

    def _free_arguments(self, parcel: Parcel) -> None:
        self._flow.freed_bytes += sum([entry.size for entry in parcel.entries])
        self.connection.segment.free([slot for entry in parcel.entries for slot in entry.slots])

    def _hand_out(self) -> None:
        """Wakes the readers if there are new outcomes, and the feeder if there is room."""
        flow = self._flow
        flow.fill_output()
        if not self._has_reader:
            self.output.clear()
        if not flow.has_input and not self._sent:
            if self._span is not None:
                self._span.end(self.end_error)  # before the reader can go on
            self.is_over = True
        if self.output:
            self._readers.ring()
        if self._input.has_room():
            self._room.ring()

    def _free_all(self) -> None:
        """Frees all but the output. Slots are freed only after the open calls end, as a worker may still read them."""
        if self._is_freed:
            return
        self._is_freed = True
        self._input.discard()
        entries = self._cutter.unsent() + [entry for parcel in self._sent.values() for entry in parcel.entries]
        if slots := {*self._prelude_slots, *(slot for entry in entries for slot in entry.slots)}:
            weakref.finalize(self._sink, self.connection.segment.free, list(slots)).atexit = False
        self._flow.early.clear()
        self._events.waiting = deque(maxlen=0)  # this drops the replies that are still to come
        del self._sink, self._sent, self._cutter

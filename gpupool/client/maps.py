"""One map on its way: it reads items, sends them in chunks, and holds outcomes until they are taken.

- One thread at a time feeds it, and encodes each item as soon as it is read.
- Read-ahead is bounded: by the chunks in flight, and by the outcomes that nobody has taken yet.
- A chunk goes out part-filled while a worker lacks work, so an input that trickles in is never held back.
- Its state lies behind a `Turn`. Only its feeder and its readers wait for that turn: all others post their changes.
"""

import _thread
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from gpupool.checks import whole
from gpupool.client.deadlock import wait_on
from gpupool.client.encoding import Encoder, Work
from gpupool.client.pacing import Chunk, Flow, Pacing
from gpupool.client.replies import Outcome
from gpupool.errors import GpuPoolError, PoolBroken
from gpupool.protocol.messages import CallKind, Cancel, CloseMap, Failure
from gpupool.reentry import Latch, Reentered, Turn, start_thread
from gpupool.values.payloads import encode_small

_MOST_UNCHECKED = 128  # small items that join a chunk with no look at its size; they can add a megabyte
_SMALL_SLOTS = 32 << 10  # bytes of shared memory with which an item still counts as small

Arrival = tuple[int, list[Outcome]]  # the position of the first, and consecutive outcomes


class Map:
    """A map whose items run one by one. `Gatherer` or `IMapIterator` drives it, and takes its outcomes."""

    def __init__(
        self,
        work: Work,
        call_kind: CallKind,
        items: Iterable[Any],
        chunksize: int | None,
        *,
        is_lazy: bool,
        wrap: Callable[[Any], Any] | None = None,
        most_ahead: int | None = None,
    ) -> None:
        """`is_lazy` is for a map whose reader sets the pace. `wrap` turns an item into what is sent.

        `most_ahead` bounds the items that are read but not taken, and must be a multiple of `chunksize`.
        """
        self.total = len(items) if isinstance(items, Sized) else None
        self._items = iter(items) if wrap is None else map(wrap, items)
        # Any other input may block, or fill the same array for each item.
        self._is_in_memory = type(items) in (list, tuple, range)
        self._has_small_items = self._is_in_memory and wrap is None  # so far
        # Quick items may still travel together at size 1: the coordinator parts them if one turns out slow.
        chunksize = whole("chunksize", chunksize)
        self._chunksize = None if chunksize == 1 else chunksize
        self.connection = connection = work.connection
        connection.raise_if_ended()
        self._keeper = work.keeper
        self._encoder = Encoder(work, call_kind, is_map=True)
        self._workers = workers = connection.pool.processes
        self._most_ahead = most_ahead
        self._keeps_outcomes = True
        self.on_change: Callable[[], object] | None = None  # called on the receiver thread

        self._fresh: list[bytes] = []  # items that the feeder has added without the turn, on their way to `unsent`
        self._drivers: set[int] = set()  # the threads without which it cannot go on
        self._closed = Latch()  # the pool expects no more of it

        self._turn = Turn("this map", partial(Map._give_up, weakref.proxy(self)))  # guards all that follows
        self._changed: Latch | None = None  # while somebody waits
        self._flow = flow = Flow(is_lazy)
        self._pacing = Pacing(
            flow, workers, connection.pool.limits.max_pending, self.total, self._chunksize, work.takes_feed
        )
        self._unchecked = 0  # small items that can join the unsent chunk before anything has to be decided
        self._preludes: list[bytes] = []
        self._prelude_slots: list[int] = []
        self._arrivals: dict[int, tuple[list[Outcome], int]] = {}  # in order of arrival, with their bytes
        self._has_input = True
        self._is_open = True
        self._is_given_up = False
        self._parts: dict[int, set[int]] = {}  # by chunk that is answered in parts, where each part so far began
        self.end_error: Outcome = None  # what ended it early, to be raised after the last outcome

        self._map_id = connection.new_id()

    def open(self) -> None:
        """Makes the map known to the pool, whose `join` now waits for it. So `stop` it on any exception, Ctrl-C too."""
        self._preludes += self._encoder.preludes(self._prelude_slots)
        self._drivers.add(_thread.get_ident())
        self.connection.open_map(self._map_id, self)

    def drive(self, job: Callable[[], object]) -> None:
        """Starts a thread that the map depends on. It stays until the map closes, so that no other gets its id."""
        self._drivers.add(start_thread(lambda: (job(), self._closed.wait())))

    def hand_over(self) -> None:
        """Says that the thread which opened it has left the feeding to another."""
        self._drivers.discard(_thread.get_ident())

    def needs_this_thread(self) -> bool:
        """Whether the map cannot go on without this thread, which therefore must not wait for it."""
        return self._turn.is_mine or (_thread.get_ident() in self._drivers and not self._closed.is_set)

    # Feeding

    def feed(self) -> None:
        """Reads and sends items while there is room."""
        has_room = self._turn.run(self._room) > 0
        while has_room:
            try:
                item = next(self._items)
            except StopIteration:
                self._end_input(None)
                return
            except Exception as error:
                self._end_input(error)
                return
            has_room = self._add(item)
            del item
            if has_room and self._has_small_items and self._unchecked > 0:
                has_room = self._add_small_items(self._unchecked)

    def feed_to_the_end(self) -> None:
        """Feeds all of the input.

        It needs a thread of its own, as the input may block until the reader has seen results.
        """
        try:
            while self._has_input:
                self.feed()
                self._wait_for(lambda: self._room() > 0 or not self._has_input, None)
        except BaseException as error:
            self._end_input(error)

    def _add(self, item: Any) -> bool:
        """Encodes an item and adds it. Like the other `_add` methods, it returns whether there is room for another."""
        slots: list[int] = []
        prelude_slots: list[int] = []
        segment = self.connection.segment
        try:
            payload, preludes = self._encoder.item(item, slots)[0], self._encoder.preludes(prelude_slots)
        except BaseException as error:
            segment.free(slots + prelude_slots)
            if not isinstance(error, Exception):
                raise
            return self._turn.run(self._add_error, error)
        if slots or preludes or self._unchecked <= 0:
            return self._turn.run(self._add_payload, payload, slots, preludes, prelude_slots)
        self._fresh.append(payload)
        return len(self._fresh) <= self._unchecked or self._turn.run(self._send_if_ready)

    def _add_error(self, error: Exception) -> bool:
        if self._has_input:
            self._flush()
            self._hold(self._flow.read, [error], 0)
            self._flow.read += 1
        return self._send_if_ready()

    def _add_payload(self, payload: bytes, slots: list[int], preludes: list[bytes], prelude_slots: list[int]) -> bool:
        if not self._has_input:
            self.connection.segment.free(slots + prelude_slots)
            return False
        chunk = self._flow.unsent
        self._fresh.append(payload)
        if slots:
            chunk.stored_bytes += (size := self.connection.segment.size_of(slots))
            chunk.slots += slots
            if size <= _SMALL_SLOTS and not preludes and len(self._fresh) <= self._unchecked:
                return True
        if preludes:
            self._preludes += preludes
            self._prelude_slots += prelude_slots
            chunk.message_bytes += len(preludes[0])
        return self._send_if_ready()

    def _add_small_items(self, count: int) -> bool:
        """Adds up to `count` items in one go, for as long as they are small and plain."""
        encoded = []
        for item in islice(self._items, count):
            if (payload := encode_small(item)) is None:
                self._has_small_items, self._items = False, chain([item], self._items)
                break
            encoded.append(payload)
        self._fresh += encoded
        self._unchecked = 0
        return self._has_input

    def _take_in_fresh(self) -> None:
        """Moves the fresh items to the unsent chunk. Clearing `_unchecked` first makes a later one take the turn."""
        self._unchecked = 0
        if fresh := self._fresh[:]:
            del self._fresh[: len(fresh)]
            if self._has_input:
                self._flow.read += len(fresh)
                self._flow.unsent.items += fresh
                self._flow.unsent.message_bytes += sum(map(len, fresh))

    def _send_if_ready(self) -> bool:
        """Sends the unsent chunk if it is full, and returns whether there is room for another item."""
        self._take_in_fresh()
        lacking = self._pacing.lacking()
        if not lacking:
            self._flush()
        room = self._room()
        self._unchecked = min(lacking, room, _MOST_UNCHECKED) - 1
        if not room and self._chunksize is None:
            self._flush()
        return room > 0

    def _room(self) -> int:
        flow = self._flow
        room = self._pacing.room() if self._has_input else 0
        if self._most_ahead is not None and flow.is_lazy:
            return min(room, self._most_ahead - (flow.read - flow.taken))
        return room

    def _flush(self) -> None:
        """Sends the unsent chunk, however small."""
        self._take_in_fresh()
        flow, chunk = self._flow, self._flow.unsent
        if not chunk.items:
            return
        call = self.connection.new_id()
        request = self._encoder.request(call, chunk.items, self._preludes)
        request.map_id, request.first = self._map_id, flow.read - len(chunk.items)
        request.divisible = self._chunksize is None
        flow.calls[call] = len(chunk.items)
        flow.unsent, self._preludes = Chunk(), []
        with suppress(PoolBroken):  # `abort` follows
            self.connection.submit(request, self, chunk.slots)

    def _end_input(self, error: BaseException | None) -> None:
        def end() -> None:
            if self._has_input:
                # As in multiprocessing, an input that fails takes its chunk with it, if the user set a size.
                if error is None or self._chunksize is None:
                    self._flush()
                self._stop_reading(error)

        self._turn.run(end)

    def _stop_reading(self, error: Outcome) -> None:
        self._take_in_fresh()
        chunk, self._flow.unsent = self._flow.unsent, Chunk()
        self.connection.segment.free(chunk.slots)
        self._flow.read -= len(chunk.items)
        self._has_input, self.end_error = False, error
        self._close_if_done()
        self._notify()

    def _is_waiting_for_outcomes(self) -> bool:
        return bool(self._flow.calls)

    def _close_if_done(self) -> None:
        if self._is_open and not self._has_input and not self._is_waiting_for_outcomes():
            self._is_open = False
            self._close()
            self.connection.maps.pop(self._map_id, None)
            self.connection.segment.free(self._prelude_slots)

    def _close(self) -> None:
        if not self._closed.is_set:
            self.connection.send(CloseMap(self._map_id))
        self._closed.set()
        self._keeper = None

    # On the receiver thread

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        self._turn.post(partial(self._deliver, call, first, outcomes, seconds, size))

    def _deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        calls = self._flow.calls
        if call not in calls or first in self._parts.get(call, ()):
            return
        calls[call] -= len(outcomes)
        if calls[call]:
            self._parts.setdefault(call, set()).add(first)
        else:
            del calls[call]
            self._parts.pop(call, None)
        if seconds > 0:
            self._pacing.observe(len(outcomes), seconds, size)
        self._take_in_fresh()
        self._hold(first, outcomes, size)
        if self._chunksize is None and len(calls) < self._workers:
            self._flush()
        self._close_if_done()
        self._report_change()

    def _report_change(self) -> None:
        if on_change := self.on_change:
            on_change()

    def note_aside(self, items: int) -> None:
        """Notes that the coordinator holds `items` more items back until the reader has room for their results."""

        def note() -> None:
            self._flow.aside += items
            self._notify()

        self._turn.post(note)

    def _resume(self, is_awaited: bool = False) -> None:
        """Asks for as many of the items that were set aside as now fit. `is_awaited` says that the reader has no
        others.
        """
        if self._flow.aside and (request := self._pacing.budget.resumption(self._map_id, is_awaited)):
            self.connection.send(request)
            self._flow.aside -= request.items

    def abort(self, failure: Outcome) -> None:
        """Ends the map with `failure`, as when its pool has ended."""
        self._turn.post(partial(self._abort, failure))

    def _abort(self, failure: Outcome) -> None:
        if self._is_open:
            self._flow.calls.clear()
            self._stop_reading(failure if self._keeps_outcomes else None)
        self._report_change()

    def _hold(self, first: int, outcomes: list[Outcome], size: int) -> None:
        """Keeps outcomes until the reader takes them."""
        if self._keeps_outcomes:
            self._arrivals[first] = outcomes, size
            self._flow.held_bytes += size
        self._notify()

    # Reading

    @property
    def is_over(self) -> bool:
        """Whether no more outcomes will arrive."""
        return not self._is_open or self._is_given_up

    def take(self, in_order: bool) -> Arrival | None:
        """Removes and returns some consecutive outcomes, if any are ready."""
        return self._turn.run(self._take, in_order)

    def take_into(self, outcomes: deque[Outcome], in_order: bool) -> bool:
        """Moves ready outcomes to `outcomes` in one step, safe from Ctrl-C. Returns whether there were any."""

        def move() -> bool:
            if arrival := self._take(in_order):
                outcomes.extend(arrival[1])
            return arrival is not None

        return self._turn.run(move)

    def _take(self, in_order: bool) -> Arrival | None:
        first = self._next_arrival(in_order)
        if first is None:
            return None
        outcomes, size = self._arrivals.pop(first)
        self._flow.taken += len(outcomes)
        self._flow.held_bytes -= size
        self._notify()
        return first, outcomes

    def wait(self, in_order: bool, timeout: float | None, or_for_room: bool = False) -> bool:
        """Waits for an outcome, the end or, with `or_for_room`, room to feed. It returns False after `timeout`."""
        is_stuck = False

        def is_ready() -> bool:
            nonlocal is_stuck
            if self._next_arrival(in_order) is not None:
                return True
            self._resume(is_awaited=True)
            if self.is_over or or_for_room:
                return self.is_over or self._room() > 0
            is_stuck = not self._flow.calls and _thread.get_ident() in self._drivers and not self._closed.is_set
            return is_stuck

        has_changed = wait_on(self.connection, partial(self._wait_for, is_ready), timeout)
        if is_stuck:
            raise Reentered("this map")
        return has_changed

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while changed := self._turn.run(self._next_change_unless, condition):
            if not changed.wait(None if deadline is None else deadline - time.monotonic()):
                return False
        return True

    def _next_change_unless(self, condition: Callable[[], bool]) -> Latch | None:
        if condition():
            return None
        self._changed = self._changed or Latch()
        return self._changed

    def _notify(self) -> None:
        self._resume()
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def _next_arrival(self, in_order: bool) -> int | None:
        if in_order:
            return self._flow.taken if self._flow.taken in self._arrivals else None
        return next(iter(self._arrivals), None)

    # Ending early

    def cancel(self) -> None:
        """Skips all that has not started. Its reader gets the rest, and then `CancelledError`."""
        self._turn.post(self._cancel)

    def _cancel(self) -> None:
        for call in self._flow.calls:
            self.connection.send(Cancel(call))
        if self._has_input:
            self._stop_reading(Failure("cancelled", "the map was cancelled"))

    def stop(self) -> None:
        """Cancels the map and drops its outcomes, for a reader that wants no more."""
        if not self.connection.inherited:
            self._turn.post(self._stop)

    def _stop(self) -> None:
        self._drop_outcomes()
        self._cancel()
        self.end_error = None
        self._close()

    def _give_up(self) -> None:
        """Ends a map in which an exception, as from Ctrl-C, left a change half done: its counts cannot be trusted."""
        self._stop()
        self.end_error = GpuPoolError(f"this map cannot go on, as {sys.exception()!r} came in the midst of its work")
        self._is_given_up = True
        self._notify()
        self._report_change()

    def abandon(self) -> None:
        """Notes that the reader has gone. If it never read, it wanted the side effects, so the items still run."""
        self._turn.post(self._stop if self._flow.taken else self._drop_outcomes)

    def finish(self) -> None:
        """Lets the map run to its end although nobody is reading, for `Pool.join`."""
        self._turn.post(self._finish)

    def _finish(self) -> None:
        if self._flow.is_lazy and self._has_input and self._flow.taken and self.total is None:
            self._flush()
            self._stop_reading(
                ValueError(
                    "the pool was joined when this imap had been read in part, so the rest of its input, "
                    "which may be endless, was not read. Finish reading an imap before join()."
                )
            )
        self._flow.is_lazy = False
        self._notify()

    def _drop_outcomes(self) -> None:
        self._keeps_outcomes = self._flow.is_lazy = False
        self._arrivals.clear()
        self._notify()

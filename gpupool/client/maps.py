"""One map on its way: it reads items, sends them in chunks, and holds outcomes until they are taken.

- One thread at a time feeds it, and encodes each item as soon as it is read.
- Read-ahead is bounded: by the chunks in flight, and by the outcomes that nobody has taken yet.
- A chunk goes out part-filled while a worker lacks work, so an input that trickles in is never held back.
"""

import threading
import time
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
from gpupool.client.waiting import Latch
from gpupool.errors import PoolBroken
from gpupool.protocol.messages import CallKind, Cancel, Failure
from gpupool.values.payloads import encode_small

_MOST_UNCHECKED = 128  # which can add a megabyte to a message

Arrival = tuple[int, list[Outcome]]  # the position of the first, and consecutive outcomes


class Map:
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
        self._chunksize = None if whole("chunksize", chunksize) == 1 else chunksize and int(chunksize)
        self.connection = connection = work.connection
        connection.raise_if_ended()
        self._keeper = work.keeper
        self._encoder = Encoder(work, call_kind, is_map=True)
        self._workers = workers = connection.pool.processes
        self._most_ahead = most_ahead
        self._keeps_outcomes = True
        self.on_change: Callable[[], object] | None = None  # called on the receiver thread

        self._lock = threading.Lock()  # guards all that follows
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
        self.end_error: Outcome = None  # what ended it early, to be raised after the last outcome

        self._map_id = connection.new_id()

    def open(self) -> None:
        """From here on `join` waits for it. So whoever calls this must `stop` it on any exception, Ctrl-C too."""
        self._preludes += self._encoder.preludes(self._prelude_slots)
        self.connection.open_map(self._map_id, self)

    # Feeding

    def feed(self) -> None:
        """Reads and sends items while there is room."""
        with self._lock:
            has_room = self._room() > 0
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
        """For a thread of its own, as the input may block until the reader has seen earlier results."""
        try:
            while self._has_input:
                self.feed()
                self._wait_for(lambda: self._room() > 0 or not self._has_input, None)
        except BaseException as error:
            self._end_input(error)

    def _add(self, item: Any) -> bool:
        slots: list[int] = []
        prelude_slots: list[int] = []
        segment = self.connection.segment
        payload: bytes | Exception
        try:
            payload, preludes = self._encoder.item(item, slots)[0], self._encoder.preludes(prelude_slots)
        except BaseException as error:
            segment.free(slots + prelude_slots)
            if not isinstance(error, Exception):
                raise
            payload = error
        with self._lock:
            flow, chunk = self._flow, self._flow.unsent
            if isinstance(payload, Exception):
                if self._has_input:
                    self._flush()
                    self._hold(flow.read, [payload], 0)
                    flow.read += 1
            elif not self._has_input:
                segment.free(slots + prelude_slots)
            else:
                flow.read += 1
                chunk.items.append(payload)
                chunk.message_bytes += len(payload)
                if slots:
                    chunk.slots += slots
                    chunk.stored_bytes += segment.size_of(slots)
                if preludes:
                    self._preludes += preludes
                    self._prelude_slots += prelude_slots
                    chunk.message_bytes += len(preludes[0])
                if self._unchecked > 0 and not slots and not preludes:
                    self._unchecked -= 1
                    return True
            return self._send_if_ready()

    def _add_small_items(self, count: int) -> bool:
        """Adds up to `count` items in one go, for as long as they are small and plain."""
        encoded = []
        for item in islice(self._items, count):
            if (payload := encode_small(item)) is None:
                self._has_small_items, self._items = False, chain([item], self._items)
                break
            encoded.append(payload)
        with self._lock:
            if self._has_input:
                self._flow.read += len(encoded)
                self._flow.unsent.items += encoded
                self._flow.unsent.message_bytes += sum(map(len, encoded))
            self._unchecked = 0
            return self._has_input

    def _send_if_ready(self) -> bool:
        """Returns whether there is room for another item."""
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
        flow, chunk, self._unchecked = self._flow, self._flow.unsent, 0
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
        with self._lock:
            if self._has_input:
                # As in multiprocessing, an input that fails takes its chunk with it, if the user set a size.
                if error is None or self._chunksize is None:
                    self._flush()
                self._stop_reading(error)

    def _stop_reading(self, error: Outcome) -> None:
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
            self._is_open, self._keeper = False, None
            self.connection.close_map(self._map_id)
            self.connection.segment.free(self._prelude_slots)

    # On the receiver thread

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        with self._lock:
            self._flow.calls[call] -= len(outcomes)
            if not self._flow.calls[call]:
                del self._flow.calls[call]
            if seconds > 0:
                self._pacing.observe(len(outcomes), seconds, size)
            self._unchecked = 0
            self._hold(first, outcomes, size)
            if self._chunksize is None and len(self._flow.calls) < self._workers:
                self._flush()
            self._close_if_done()
        if on_change := self.on_change:
            on_change()

    def note_aside(self, items: int) -> None:
        with self._lock:
            self._flow.aside += items
            self._notify()

    def _resume(self, is_awaited: bool = False) -> None:
        if self._flow.aside and (request := self._pacing.budget.resumption(self._map_id, is_awaited)):
            self.connection.send(request)
            self._flow.aside -= request.items

    def abort(self, failure: Outcome) -> None:
        with self._lock:
            self._flow.calls.clear()
            self._stop_reading(failure)
        if on_change := self.on_change:
            on_change()

    def _hold(self, first: int, outcomes: list[Outcome], size: int) -> None:
        if self._keeps_outcomes:
            self._arrivals[first] = outcomes, size
            self._flow.held_bytes += size
        self._notify()

    # Reading

    @property
    def is_over(self) -> bool:
        """No more outcomes will arrive."""
        return not self._is_open

    def take(self, in_order: bool) -> Arrival | None:
        with self._lock:
            first = self._next_arrival(in_order)
            if first is None:
                return None
            outcomes, size = self._arrivals.pop(first)
            self._flow.taken += len(outcomes)
            self._flow.held_bytes -= size
            self._notify()
            return first, outcomes

    def wait(self, in_order: bool, timeout: float | None, or_for_room: bool = False) -> bool:
        def is_ready() -> bool:
            if self._next_arrival(in_order) is not None:
                return True
            self._resume(is_awaited=True)
            return self.is_over or (or_for_room and self._room() > 0)

        return wait_on(self.connection, partial(self._wait_for, is_ready), timeout)

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            with self._lock:
                if condition():
                    return True
                changed = self._changed = self._changed or Latch()
            if not changed.wait(None if deadline is None else deadline - time.monotonic()):
                return False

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
        with self._lock:
            for call in self._flow.calls:
                self.connection.send(Cancel(call))
            if self._has_input:
                self._stop_reading(Failure("cancelled", "the map was cancelled"))

    def stop(self) -> None:
        """Cancels it for a reader that wants no more."""
        if not self.connection.inherited:
            with self._lock:
                self._drop_outcomes()
            self.cancel()
            self.end_error = None
            # Not left to the last reply: Ctrl-C may have come between noting a chunk and sending it.
            self.connection.close_map(self._map_id)

    def abandon(self) -> None:
        """Its reader has gone. One that never read wanted the side effects, as multiprocessing gives them."""
        if self._flow.taken:
            self.stop()
        else:
            with self._lock:
                self._drop_outcomes()

    def finish(self) -> None:
        """For `Pool.join`, which waits for the whole map although nobody is reading."""
        with self._lock:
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

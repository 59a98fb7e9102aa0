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
from typing import Any

from gpupool.client.chunks import CHUNK_BYTES, ChunkSizer
from gpupool.client.deadlock import wait_on
from gpupool.client.latch import Latch
from gpupool.client.outcomes import Outcome
from gpupool.client.work import Encoder, Work
from gpupool.wire.checks import whole
from gpupool.wire.errors import PoolBroken
from gpupool.wire.messages import MAX_CHUNK, Cancel, Failure, Spread, Trait

_CHUNKS_PER_WORKER = 3  # running, staged, and on its way
_ITEMS_PER_WORKER = 16  # read-ahead that lets the others carry on past one slow item
_BATCHES_AHEAD = 32
_MOST_SUPPLY = 8192
_HELD_BYTES = 256 << 20
_MESSAGE_BYTES = 1 << 20
_FIXED_CHUNK_BYTES = 64 << 20

Batch = tuple[int, list[Outcome]]  # the position of the first, and consecutive outcomes


class Map:
    def __init__(
        self,
        work: Work,
        spread: Spread,
        items: Iterable[Any],
        chunksize: int | None,
        *,
        is_lazy: bool,
        wrap: Callable[[Any], Any] | None = None,
    ) -> None:
        """`is_lazy` is for a map whose reader sets the pace. `wrap` turns an item into what is sent."""
        self.total = len(items) if isinstance(items, Sized) else None
        self._items = iter(items) if wrap is None else map(wrap, items)
        # Quick items may still travel together at size 1: the coordinator parts them if one turns out slow.
        self._chunksize = None if whole("chunksize", chunksize) == 1 else chunksize and int(chunksize)
        self.connection = connection = work.connection
        connection.raise_if_ended()
        self._keeper = work.keeper
        self._encoder = Encoder(work, spread)
        self._workers = workers = connection.pool.processes
        self._most_calls = min(_CHUNKS_PER_WORKER * workers, workers + connection.pool.limits.max_pending)
        self._sizer = ChunkSizer(workers)
        # Batches are formed from what waits at the coordinator. The more waits, the closer their lengths.
        self._supply = 0
        self._result_bytes = 1.0  # of the larger recent ones
        if work.batcher is not None and work.pin is None:
            batch = work.batcher.described.limits.max_batch
            self._most_supply = min(batch * (_BATCHES_AHEAD + 2 * workers), _MOST_SUPPLY)
            self._supply = self._least_supply = min(batch * workers, _MOST_SUPPLY)  # until results' sizes are known
        self._is_lazy = is_lazy
        self._keeps_outcomes = True
        self.on_change: Callable[[], object] | None = None  # called on the receiver thread

        self._lock = threading.Lock()  # guards all that follows
        self._changed: Latch | None = None  # while somebody waits
        self._read = 0
        self._taken = 0
        self._unsent: list[bytes] = []  # the last items read
        self._unsent_traits: list[Trait | None] = []
        self._unsent_slots: list[int] = []
        self._unsent_bytes = 0
        self._unsent_stored = 0
        self._preludes: list[bytes] = []
        self._prelude_slots: list[int] = []
        self._calls: dict[int, int] = {}  # how many outcomes each still owes
        self._call_bytes: dict[int, int] = {}
        self._batches: dict[int, tuple[list[Outcome], int]] = {}  # in order of arrival, with their bytes
        self._held_bytes = 0
        self._has_input = True
        self._is_open = True
        self.end_error: Outcome = None  # what ended it early, to be raised after the last outcome

        self._lane = connection.new_id()
        try:
            self._preludes += self._encoder.preludes(self._prelude_slots)
            connection.open_lane(self._lane, self)
        except BaseException:
            connection.segment.free(self._prelude_slots)
            raise

    # Feeding

    def feed(self) -> None:
        """Reads and sends items while there is room."""
        with self._lock:
            has_room = self._has_room()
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

    def feed_to_the_end(self) -> None:
        """For a thread of its own, as the input may block until the reader has seen earlier results."""
        try:
            while self._has_input:
                self.feed()
                self._wait_for(lambda: self._has_room() or not self._has_input, None)
        except BaseException as error:
            self._end_input(error)

    def _add(self, item: Any) -> bool:
        slots: list[int] = []
        prelude_slots: list[int] = []
        segment = self.connection.segment
        payload: bytes | Exception
        try:
            payload, preludes = self._encoder.item(item, slots), self._encoder.preludes(prelude_slots)
            trait = self._encoder.trait(item)
        except BaseException as error:
            segment.free(slots + prelude_slots)
            if not isinstance(error, Exception):
                raise
            payload = error
        with self._lock:
            if isinstance(payload, Exception):
                if self._has_input:
                    self._flush()
                    self._hold(self._read, [payload], 0)
                    self._read += 1
            elif not self._has_input:
                segment.free(slots + prelude_slots)
            else:
                self._read += 1
                self._unsent.append(payload)
                self._unsent_traits.append(trait)
                self._unsent_bytes += len(payload)
                if slots:
                    self._unsent_slots += slots
                    self._unsent_stored += segment.size_of(slots)
                if preludes:
                    self._preludes += preludes
                    self._prelude_slots += prelude_slots
                    self._unsent_bytes += len(preludes[0])
                if self._chunk_is_ready():
                    self._flush()
            if self._has_room():
                return True
            if self._chunksize is None:
                self._flush()
            return False

    def _chunk_is_ready(self) -> bool:
        count = len(self._unsent)
        if count == MAX_CHUNK or self._unsent_bytes >= _MESSAGE_BYTES:
            return True
        if self._supply:
            return len(self._calls) < self._workers or count >= self._supply // 8 or self._unsent_stored >= CHUNK_BYTES
        if self._chunksize is not None:
            return self._read % self._chunksize == 0 or self._unsent_stored >= _FIXED_CHUNK_BYTES
        remaining = None if self.total is None else self.total - self._read + count
        return (
            len(self._calls) < self._workers
            or count >= self._sizer.next_size(remaining)
            or self._unsent_stored >= CHUNK_BYTES
        )

    def _has_room(self) -> bool:
        ahead = self._read - self._taken
        if self._supply and self._has_input:
            # It is topped up in large steps, and not by an item at a time as each is taken.
            limit = self._supply if self._unsent else self._supply * 7 // 8
            held = self._held_bytes * self._is_lazy + (0 if self._unsent else sum(self._call_bytes.values()))
            return not ahead or ((ahead if self._is_lazy else sum(self._calls.values())) < limit and held < _HELD_BYTES)
        if not self._has_input or len(self._calls) >= self._most_calls:
            return False
        if not self._is_lazy or (self._unsent and self._chunksize is not None) or not ahead:
            return True
        if self._chunksize is not None:
            window = self._most_calls * self._chunksize
        else:  # it grows with what has been taken, so a reader that stops early wastes little
            window = min(self._most_calls * self._sizer.size, self._taken)
        return ahead < max(window, _ITEMS_PER_WORKER * self._workers) and self._held_bytes < _HELD_BYTES

    def _flush(self) -> None:
        if not self._unsent:
            return
        call = self.connection.new_id()
        request = self._encoder.request(call, self._unsent, self._preludes, self._unsent_traits)
        request.lane, request.first = self._lane, self._read - len(self._unsent)
        request.divisible = self._chunksize is None
        slots = self._unsent_slots
        self._calls[call] = len(self._unsent)
        self._unsent, self._unsent_traits, self._unsent_slots, self._preludes = [], [], [], []
        self._call_bytes[call] = self._unsent_bytes + self._unsent_stored
        self._unsent_bytes = self._unsent_stored = 0
        with suppress(PoolBroken):  # `abort` follows
            self.connection.submit(request, self, slots)

    def _end_input(self, error: BaseException | None) -> None:
        with self._lock:
            if self._has_input:
                # As in multiprocessing, an input that fails takes its chunk with it, if the user set a size.
                if error is None or self._chunksize is None:
                    self._flush()
                self._stop_reading(error)

    def _stop_reading(self, error: Outcome) -> None:
        self.connection.segment.free(self._unsent_slots)
        self._read -= len(self._unsent)
        self._unsent, self._unsent_traits, self._unsent_slots = [], [], []
        self._has_input, self.end_error = False, error
        self._close_if_done()
        self._notify()

    def _close_if_done(self) -> None:
        if self._is_open and not self._has_input and not self._calls:
            self._is_open, self._keeper = False, None
            self.connection.close_lane(self._lane)
            self.connection.segment.free(self._prelude_slots)

    # On the receiver thread

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        with self._lock:
            self._calls[call] -= len(outcomes)
            if not self._calls[call]:
                del self._calls[call], self._call_bytes[call]
            if seconds > 0:
                self._sizer.observe(len(outcomes), seconds, size)
                if self._supply:
                    self._result_bytes = max(size / len(outcomes), 0.99 * self._result_bytes)
                    self._supply = min(
                        max(int(_HELD_BYTES / self._result_bytes), self._least_supply), self._most_supply
                    )
            self._hold(first, outcomes, size)
            if self._chunksize is None and len(self._calls) < self._workers:
                self._flush()
            self._close_if_done()
        if on_change := self.on_change:
            on_change()

    def abort(self, failure: Failure) -> None:
        with self._lock:
            self._calls.clear()
            self._stop_reading(failure)
        if on_change := self.on_change:
            on_change()

    def _hold(self, first: int, outcomes: list[Outcome], size: int) -> None:
        if self._keeps_outcomes:
            self._batches[first] = outcomes, size
            self._held_bytes += size
        self._notify()

    # Reading

    @property
    def is_over(self) -> bool:
        """No more outcomes will arrive."""
        return not self._is_open

    def take(self, in_order: bool) -> Batch | None:
        with self._lock:
            first = self._next_batch(in_order)
            if first is None:
                return None
            outcomes, size = self._batches.pop(first)
            self._taken += len(outcomes)
            self._held_bytes -= size
            self._notify()
            return first, outcomes

    def wait(self, in_order: bool, timeout: float | None, or_for_room: bool = False) -> bool:
        def is_ready() -> bool:
            return self._next_batch(in_order) is not None or self.is_over or (or_for_room and self._has_room())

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
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def _next_batch(self, in_order: bool) -> int | None:
        if in_order:
            return self._taken if self._taken in self._batches else None
        return next(iter(self._batches), None)

    # Ending early

    def cancel(self) -> None:
        """Skips all that has not started. Its reader gets the rest, and then `CancelledError`."""
        with self._lock:
            for call in self._calls:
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
            self.connection.close_lane(self._lane)

    def abandon(self) -> None:
        """Its reader has gone. One that never read wanted the side effects, as multiprocessing gives them."""
        if self._taken:
            self.stop()
        else:
            with self._lock:
                self._drop_outcomes()

    def finish(self) -> None:
        """For `Pool.join`, which waits for the whole map although nobody is reading."""
        with self._lock:
            if self._is_lazy and self._has_input and self._taken and self.total is None:
                self._flush()
                self._stop_reading(
                    ValueError(
                        "the pool was joined when this imap had been read in part, so the rest of its input, "
                        "which may be endless, was not read. Finish reading an imap before join()."
                    )
                )
            self._is_lazy = False
            self._notify()

    def _drop_outcomes(self) -> None:
        self._keeps_outcomes = self._is_lazy = False
        self._batches.clear()
        self._notify()

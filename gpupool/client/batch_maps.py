"""A map over a batched method, which makes its own batches.

It reads a window of items, sorts and packs them, and sends each batch as one item with one reply. A session's
feeds are merged straight into the segment. So the coordinator and the worker do nothing for each item.

- A batch that fails is halved here, until the bad item fails alone.
- A batch that would hold live calls up comes back unrun. Its items go singly, for the pool to make short batches.
- A window that would not fill one batch goes as single calls, which can still meet other callers' calls.
- Packing has a thread of its own, as the input may block and the receiver thread must not.
"""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpupool.batching import packing
from gpupool.batching.layout import Form
from gpupool.batching.merging import merge, totals_of
from gpupool.client.encoding import Encoder, Work
from gpupool.client.maps import Arrival, Map
from gpupool.client.pacing import BatchPacing
from gpupool.client.replies import Outcome, is_error
from gpupool.errors import PoolBroken
from gpupool.protocol.messages import HALVED_AFTER, BatchKey, CallKind, Failure
from gpupool.values import payloads

_BATCHES_SENT = 8  # for each worker; more would only wait, and take memory
_HOLD = 0.005  # how long a window may go on filling while a worker lacks work


class _Entry(NamedTuple):
    """An item that has been read, and has no outcome yet."""

    position: int  # in the input
    key: BatchKey | None  # None if it must run alone
    value: Any  # a feed that is yet to be merged, or else its payload
    form: Form | None  # of that feed
    slots: list[int]  # of that payload
    size: int  # in bytes


class BatchMap(Map):
    """A map whose items go from a window, through packing, into batches."""

    def __init__(self, work: Work, items: Iterable[Any], output_names: Any = ...) -> None:
        """With `output_names`, the items are a session's feeds."""
        super().__init__(work, CallKind.ONE if output_names is ... else CallKind.STAR, items, None, is_lazy=True)
        assert work.batcher is not None
        self._work = replace(work, keeper=None)
        self._batcher = work.batcher
        self._max_batch = work.batcher.described.limits.max_batch
        self._output_names = list(output_names) if isinstance(output_names, list | tuple) else output_names
        self._supply = BatchPacing(self._flow, self._pacing.budget, self._workers, self._max_batch)

        self._window: list[_Entry] = []
        self._window_rows = self._window_bytes = 0
        self._due = 0.0  # when the window has been held long enough
        self._windows: deque[list[_Entry]] = deque()  # closed, and yet to be packed
        self._batches: deque[list[_Entry]] = deque()  # packed, and yet to be merged and sent
        self._halves: deque[list[_Entry]] = deque()
        self._singly: deque[_Entry] = deque()  # the items of batches that were too long
        self._sent: dict[int, list[_Entry]] = {}  # by call
        self._batches_sent = 0  # those of them that hold several items
        self._is_cancelled = False

    def open(self) -> None:
        super().open()
        self.drive(self._pack_to_the_end)

    # Reading items

    def _add(self, item: Any) -> bool:
        try:
            entry = self._merges_here(item) or self._encoded(item)
        except Exception as error:
            return self._turn.run(self._add_error, error)
        return self._turn.run(self._add_entry, entry)

    def _add_error(self, error: Exception) -> bool:
        if self._has_input:
            self._hold(self._flow.read, [error], 0)
            self._flow.read += 1
        return self._room() > 0

    def _add_entry(self, entry: _Entry) -> bool:
        flow, supply = self._flow, self._supply
        if not self._has_input:
            self.connection.segment.free(entry.slots)
            return False
        flow.read += 1
        supply.unanswered += 1
        supply.unanswered_bytes += entry.size
        if entry.key is None or (entry.form is None and self._batcher.forms is not None):
            self._submit([entry], entry.value, [], entry.key)
            return self._room() > 0
        self._window.append(entry)
        self._window_rows += entry.key.rows
        self._window_bytes += entry.size
        if supply.is_full(len(self._window), self._window_rows, self._window_bytes):
            self._flush()
        elif len(self._window) == 1 and not self._is_in_memory:
            self._due = 0 if flow.read == flow.taken + 1 else time.monotonic() + _HOLD  # a lone item goes at once
            self._notify()
        return bool(self._window) or self._room() > 0

    def _merges_here(self, feed: Any) -> _Entry | None:
        """Gives the entry of a feed that this process can merge: one of plain arrays, which leaves room in a batch."""
        forms, names = self._batcher.forms, self._output_names
        if forms is None or type(feed) is not dict or not (names is None or type(names) is list):
            return None
        form = forms.of(names, feed)
        if form is None or not form.is_numeric or 2 * form.key.rows > self._max_batch:
            return None
        own = feed.copy() if self._is_in_memory else {name: array.copy() for name, array in feed.items()}
        return _Entry(self._flow.read, form.key, own, form, [], form.size)

    def _encoded(self, item: Any) -> _Entry:
        """Gives the entry of any other item, encoded at once."""
        item = item if self._output_names is ... else (self._output_names, item)
        slots: list[int] = []
        prelude_slots: list[int] = []
        try:
            (payload, key), preludes = self._encoder.item(item, slots), self._encoder.preludes(prelude_slots)
        except BaseException:
            self.connection.segment.free(slots + prelude_slots)
            raise
        if preludes:
            self._turn.run(self._add_preludes, preludes, prelude_slots)
        size = len(payload) + self.connection.segment.size_of(slots)
        return _Entry(self._flow.read, key, payload, None, slots, size)

    def _add_preludes(self, preludes: list[bytes], slots: list[int]) -> None:
        self._preludes += preludes
        if self._is_open:
            self._prelude_slots += slots
        else:
            self.connection.segment.free(slots)

    def _room(self) -> int:
        return self._has_input and (bool(self._window) or self._supply.has_room())

    def _flush(self) -> None:
        if self._window:
            self._windows.append(self._window)
            self._window, self._window_rows, self._window_bytes = [], 0, 0
            self._notify()

    def _is_waiting_for_outcomes(self) -> bool:
        return self._supply.unanswered > 0

    # Packing

    def _pack_to_the_end(self) -> None:
        try:
            while self._is_open:
                self._wait_for(lambda: self._has_packing_to_do() or self._is_short_of_work() or not self._is_open, None)
                self._wait_for(self._has_packing_to_do, self._due - time.monotonic())
                self._turn.run(self._flush_if_due)
                while self._halves:
                    self._send(self._halves.popleft(), is_suspect=True)
                while self._singly:
                    self._send([self._singly.popleft()], is_suspect=False)
                while self._windows:
                    self._pack(self._windows.popleft())
                while self._turn.run(self._may_send_a_batch):
                    self._send(self._batches.popleft(), is_suspect=False)
                self.connection.flush()
        except BaseException as error:
            self.abort(error)

    def _flush_if_due(self) -> None:
        if self._is_short_of_work() and time.monotonic() >= self._due:
            self._flush()

    def _has_packing_to_do(self) -> bool:
        return bool(self._halves or self._singly or self._windows or self._may_send_a_batch())

    def _may_send_a_batch(self) -> bool:
        """Whether the next batch may go. Only memory holds a single item back, as others may wait for it."""
        batches = self._batches
        if not batches or (len(batches[0]) > 1 and self._batches_sent >= _BATCHES_SENT * self._workers):
            return False
        return self._is_cancelled or self._supply.may_send(is_awaited=self._flow.taken not in self._arrivals)

    def _is_short_of_work(self) -> bool:
        return bool(self._window) and not self._is_in_memory and len(self._sent) < 2 * self._workers

    def _pack(self, window: list[_Entry]) -> None:
        keys = {place: entry.key for place, entry in enumerate(window) if entry.key}
        if sum([key.rows for key in keys.values()]) < self._max_batch:
            self._batches += ([entry] for entry in window)
        else:
            batches = packing.pack_all(keys, self._max_batch, self._batcher.cost.padding_budget)
            self._batches += ([window[place] for place in places] for places in batches)

    def _send(self, batch: list[_Entry], is_suspect: bool) -> None:
        """Merges and sends a batch. A suspect is half of one that failed, and must not be merged with others again."""
        slots: list[int] = []
        try:
            payload = b"" if self._is_cancelled else self._encode_batch(batch, slots)
        except Exception as error:
            self.connection.segment.free(slots)
            self._turn.run(self._settle, batch, error, 0)
        else:
            self._turn.run(self._send_encoded, batch, payload, slots, is_suspect)

    def _send_encoded(self, batch: list[_Entry], payload: bytes, slots: list[int], is_suspect: bool) -> None:
        if self._is_cancelled:
            self.connection.segment.free(slots)
            self._settle(batch, Failure("cancelled", "the map was cancelled"), 0)
        else:
            key = None if is_suspect else batch[0].key
            self._submit(batch, payload, slots, key, hold=len(batch) == 1 and not is_suspect)

    def _encode_batch(self, batch: list[_Entry], slots: list[int]) -> bytes:
        segment, forms, values = self.connection.segment, self._batcher.forms, [entry.value for entry in batch]
        if forms is None:
            return values[0] if len(batch) == 1 else payloads.encode_several(values, segment, slots)
        if len(batch) == 1:
            return Encoder(self._work, CallKind.STAR).item((self._output_names, values[0]), slots)[0]
        stored: dict[int, payloads.Stored] = {}

        def reserve(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            place, array = payloads.reserve(shape, dtype, segment, slots)
            stored[id(array)] = place
            return array

        sizes = [entry.form.sizes for entry in batch if entry.form]
        feed = merge(forms.layout, values, sizes, totals_of(sizes), reserve)
        arrays: list[Any] = [stored.get(id(array), array) for array in feed.values()]
        merged = payloads.Merged(arrays, forms.layout.axes_of(feed), sizes, list(feed), self._output_names)
        return payloads.encode_merged(merged, segment, slots)

    def _submit(
        self, batch: list[_Entry], payload: bytes, slots: list[int], key: BatchKey | None, hold: bool = False
    ) -> None:
        call = self.connection.new_id()
        request = self._encoder.request(call, [payload], self._preludes, key if len(batch) == 1 else None)
        request.map_id, request.first, request.divisible = self._map_id, batch[0].position, True
        if len(batch) > 1:
            self._batches_sent += 1
            request.packed, request.retries = packing.size_of([entry.key for entry in batch if entry.key]), 0
        self._sent[call], self._flow.calls[call], self._preludes = batch, 1, []
        with suppress(PoolBroken):  # `abort` follows
            self.connection.submit(request, self, slots, hold)

    # Outcomes

    def _deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        if (batch := self._sent.pop(call, None)) is None:
            return
        self._batches_sent -= len(batch) > 1
        self._flow.calls.pop(call, None)
        if seconds and len(batch) > 1:
            self._batcher.cost.observe(packing.size_of([e.key for e in batch if e.key]).cells, seconds)
        if size:
            self._supply.observe(size / len(batch))
            self._pacing.budget.observe_results(size)
        self._settle(batch, outcomes[0], size)

    def _settle(self, batch: list[_Entry], outcome: Any, size: int) -> None:
        """Hands a batch's outcome to its items, or sends them again in halves or singly."""
        self._notify()
        if isinstance(outcome, Failure) and outcome.kind == "too long":
            self._singly += batch
            return
        is_one_outcome = len(batch) == 1 or is_error(outcome)
        if len(batch) > 1 and is_one_outcome and (not isinstance(outcome, Failure) or outcome.kind in HALVED_AFTER):
            self._halves += packing.halves(batch)
            return
        share = size // len(batch)
        if self._keeps_outcomes:
            for entry, each in zip(batch, [outcome] * len(batch) if is_one_outcome else outcome, strict=True):
                self._arrivals[entry.position] = [each], share
            self._flow.held_bytes += share * len(batch)
        self._forget(batch)
        self._close_if_done()

    def _forget(self, entries: list[_Entry]) -> None:
        self.connection.segment.free([slot for entry in entries for slot in entry.slots])
        self._supply.unanswered -= len(entries)
        self._supply.unanswered_bytes -= sum([entry.size for entry in entries])

    def _take(self, in_order: bool) -> Arrival | None:
        flow, arrivals, first = self._flow, self._arrivals, self._flow.taken
        outcomes: list[Outcome] = []
        while flow.taken in arrivals and len(outcomes) < self._max_batch:
            more, size = arrivals.pop(flow.taken)
            outcomes += more
            flow.taken += 1
            flow.held_bytes -= size
        if outcomes and (self._room() or flow.aside or self._may_send_a_batch()):
            self._notify()
        return (first, outcomes) if outcomes else None

    # Ending early

    def _cancel(self) -> None:
        self._is_cancelled = True
        super()._cancel()
        self._flush()  # so that the packer answers what is left

    def _abort(self, failure: Outcome) -> None:
        self._is_cancelled, self._supply.unanswered = True, 0
        super()._abort(failure)
        self._keeps_outcomes = False  # the reader gets `failure`, and not the packer's word for what it skips

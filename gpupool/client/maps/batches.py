"""Cuts a map over a batched method into batches. `_Feeds` runs where the input is read, and `Batches` on the owner.

The map reads a *window* of items, sorts them by length and packs them. Each batch is sent as one item, and gets one
reply. A session's feeds are merged straight into the segment. So the coordinator and the worker do nothing for each
item.

- The larger a window, the closer the lengths in each of its batches, and the less padding.
- The coordinator sends a batch back if it fails, is too large, or would hold up calls of a higher priority. Its items
  are then sent singly, and the coordinator merges them.
- A window that would not fill one batch is sent as single calls, which can still merge with other callers' calls.
"""

import time
from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.batching import packing
from gpupool.batching.layout import Forms
from gpupool.batching.merging import merge
from gpupool.client.calls.encoding import Encoder, Work
from gpupool.client.connection.replies import is_error
from gpupool.client.maps.flow import MOST_SENT_BYTES, SENT_BYTES, Flow, Parcel
from gpupool.client.maps.inputs import Entry, Input
from gpupool.client.maps.owner import Map
from gpupool.protocol.messages import BatchSize, CallKind, Failure, Submit
from gpupool.values import payloads

_BATCHES_SENT = 8  # for each worker; more would only wait, and take memory
_HOLD = 0.005  # for how many seconds a window may go on filling while a worker lacks work
_WINDOW_BATCHES = 32  # the most batches in one window
_WINDOWS_AHEAD = 3  # one being taken, one running, and one being read
_WINDOWS_IN_CREDIT = 8  # at least; the results of a larger window would leave the CPU's cache before they were taken
_MOST_AHEAD = 8192  # items


def batched_map(work: Work, items: Iterable[Any], output_names: Any = None) -> Map:
    """Makes a map over a batched method. If the method is a session's `run`, the items are its feeds."""
    assert work.batcher is not None
    output_names = list(output_names) if isinstance(output_names, list | tuple) else output_names
    flow = Flow(work.connection.pool.processes, is_lazy=True, batch=work.batcher.described.limits.max_batch)
    if work.batcher.forms is None:
        source = Input(items, Encoder(work, CallKind.ONE, is_map=True), work.connection.segment, is_batched=True)
    else:
        source = _Feeds(work, items, output_names)
    return Map(work, source, flow, Batches(work, flow, source, output_names))


class _Feeds(Input):
    """An input that leaves a feed unencoded if the caller can merge it: numeric arrays, of half a batch at most."""

    def __init__(self, work: Work, feeds: Iterable[Any], output_names: Any) -> None:
        assert work.batcher is not None and work.batcher.forms is not None
        encoder = Encoder(work, CallKind.STAR, is_map=True)
        super().__init__(feeds, encoder, work.connection.segment, wrap=lambda feed: (output_names, feed))
        self._forms = work.batcher.forms
        self._max_batch = work.batcher.described.limits.max_batch
        self._output_names = output_names
        self._may_merge = output_names is None or type(output_names) is list

    def encode(self, item: Any) -> Entry:
        form = self._forms.of(self._output_names, item) if self._may_merge and type(item) is dict else None
        if form is None or not form.is_numeric or 2 * form.key.rows > self._max_batch:
            return super().encode(item)
        feed = item.copy() if self.is_in_memory else {name: array.copy() for name, array in item.items()}
        return Entry(self.count, [], [], form.size, 1, form.key, feed, form)


class Batches:
    """The `Cutter` of a batched map."""

    def __init__(self, work: Work, flow: Flow, source: Input, output_names: Any) -> None:
        assert work.batcher is not None
        self._flow = flow
        self._may_trickle = not source.is_in_memory
        self._forms, self._cost = work.batcher.forms, work.batcher.cost
        self._max_batch = work.batcher.described.limits.max_batch
        self._output_names = output_names
        self._segment = work.connection.segment
        self._encoder = Encoder(work, CallKind.ONE if self._forms is None else CallKind.STAR, is_map=True)
        self._ahead = min(self._max_batch * flow.workers, _MOST_AHEAD)  # items to read ahead; results will change it
        self._window_size = min(self._max_batch, self._ahead)

        self._window: list[Entry] = []
        self._rows = self._bytes = 0  # of that window
        self._due = 0.0  # when that window has been held long enough
        self._batches: deque[Parcel] = deque()  # in the order in which the reader needs them
        self._urgent: deque[Parcel] = deque()  # single items; they go first, as other calls may wait to merge with them
        self._batches_sent = 0

    def add(self, entry: Entry) -> None:
        if entry.key is None or (entry.form is None and self._forms is not None):
            self._urgent.append(Parcel([entry]))
            return
        if not self._window:
            is_lone = entry.position == self._flow.taken  # the input may be waiting for this item's result
            self._due = 0 if is_lone else time.monotonic() + _HOLD
        self._window.append(entry)
        self._rows += entry.key.rows
        self._bytes += entry.size
        most_bytes = MOST_SENT_BYTES if self._rows % self._max_batch else SENT_BYTES  # to end on a whole batch
        if len(self._window) >= self._window_size or self._bytes >= most_bytes:
            self._pack()

    def _pack(self) -> None:
        """Turns the window into batches, or into single calls if it would not fill one batch."""
        window, rows = self._window, self._rows
        self._window, self._rows, self._bytes = [], 0, 0
        if rows < self._max_batch:
            self._urgent += (Parcel([entry]) for entry in window)
            return
        keys = {place: entry.key for place, entry in enumerate(window) if entry.key}
        for places in packing.pack_all(keys, self._max_batch, self._cost.padding_budget):
            self._batches.append(Parcel([window[place] for place in places]))

    def most_read(self) -> int:
        """Reading goes by whole windows. A window that has been begun may always be filled."""
        flow = self._flow
        start = flow.read - len(self._window)
        windows = (flow.passed + self._ahead - start) // self._window_size
        return start + max(windows, bool(self._window)) * self._window_size

    def goal(self) -> int:
        if self._may_trickle and not self._window:
            return self._flow.read + 1
        return self._flow.read - len(self._window) + self._window_size

    def patience(self) -> float | None:
        flow = self._flow
        if self._may_trickle and self._window:
            is_wanted = flow.calls < 2 * flow.workers or self._window[0].position == flow.ready
            return max(self._due - time.monotonic(), 0) if is_wanted else None
        return None

    def cut(self) -> Parcel | None:
        if self._window and (self._flow.is_stalled or self.patience() == 0):
            self._pack()
        if self._urgent:
            parcel = self._urgent.popleft()
        elif self._batches and self._may_send(self._batches[0]):
            parcel = self._batches.popleft()
        else:
            return None
        self._batches_sent += len(parcel.entries) > 1
        return parcel

    def _may_send(self, batch: Parcel) -> bool:
        """Whether few batches are under way. The one that the reader waits for always goes: others may be paused."""
        flow = self._flow
        return self._batches_sent < _BATCHES_SENT * flow.workers or _first_of(batch) == flow.ready

    def request(self, parcel: Parcel, call: int, slots: list[int]) -> Submit:
        batch = parcel.entries
        if len(batch) == 1:
            (entry,) = batch
            items = entry.payloads or [self._encoder.item((self._output_names, entry.feed), slots)[0]]
            request = self._encoder.request(call, items, [], entry.key)
        else:
            if self._forms is None:
                payload = payloads.encode_several([entry.payloads[0] for entry in batch], self._segment, slots)
            else:
                payload = self._merge(self._forms, batch, slots)
            request = self._encoder.request(call, [payload], [])
            request.packed, request.retries = _size_of(batch), 0
        request.first, request.divisible = _first_of(parcel), True
        return request

    def _merge(self, forms: Forms, batch: list[Entry], slots: list[int]) -> bytes:
        """Merges the feeds into arrays that lie in the segment already, and returns the payload that names them."""
        stored: dict[int, payloads.Stored] = {}

        def reserve(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            place, array = payloads.reserve(shape, dtype, self._segment, slots)
            stored[id(array)] = place
            return array

        sizes = [entry.form.sizes for entry in batch if entry.form]
        totals = forms.layout.totals(sizes, may_pad=forms.layout.can_pad(self._output_names))
        feed = merge(forms.layout, [entry.feed for entry in batch], sizes, totals, reserve)
        arrays: list[Any] = [stored.get(id(array), array) for array in feed.values()]
        merged = payloads.Merged(arrays, forms.layout.axes_of(feed), sizes, list(feed), self._output_names)
        return payloads.encode_merged(merged, self._segment, slots)

    def settle(self, parcel: Parcel, first: int, outcomes: list[Any], seconds: float, size: int) -> bool:
        batch, outcome = parcel.entries, outcomes[0]
        if len(batch) > 1:
            self._batches_sent -= 1
            if seconds:
                self._cost.observe(_size_of(batch).cells, seconds)
            if isinstance(outcome, Failure) and outcome.kind == "too long":
                self._urgent += (Parcel([entry]) for entry in batch)
                return False
            outcomes = [outcome] * len(batch) if is_error(outcome) else outcome
        share = size // len(batch)
        if share:
            self._flow.note_results(len(batch), share * len(batch))
            self._resize_window()
        for entry, each in zip(batch, outcomes, strict=True):
            self._flow.answer(entry.position, [each], share)
        return True

    def _resize_window(self) -> None:
        """Fits the window and the read-ahead to the credit, now that the size of results is known."""
        flow, max_batch = self._flow, self._max_batch
        most = max_batch * (_WINDOWS_AHEAD * _WINDOW_BATCHES + 2 * flow.workers)
        self._ahead = min(flow.capacity, most, _MOST_AHEAD)
        batches = min(self._ahead // _WINDOWS_AHEAD, flow.capacity // _WINDOWS_IN_CREDIT) // max_batch
        self._window_size = min(min(max(batches, 1), _WINDOW_BATCHES) * max_batch, self._ahead)

    def unsent(self) -> list[Entry]:
        return list(chain(self._window, *(parcel.entries for parcel in self._urgent + self._batches)))


def _first_of(parcel: Parcel) -> int:
    return min([entry.position for entry in parcel.entries])


def _size_of(batch: list[Entry]) -> BatchSize:
    return packing.size_of([entry.key for entry in batch if entry.key])

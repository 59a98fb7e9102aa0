"""Cuts a map into chunks, whose items run one by one. The owner runs this.

With no `chunksize`, chunks start at one item, and grow while their items prove quick and small. A chunk that is not
full is sent if a worker lacks work, so an input that trickles in is never held back.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from gpupool.checks import whole
from gpupool.client.calls.encoding import Encoder, Work
from gpupool.client.connection.replies import Outcome
from gpupool.client.maps.flow import MOST_SENT_BYTES, SENT_BYTES, Flow, Parcel
from gpupool.client.maps.inputs import Entry, Input
from gpupool.client.maps.owner import Map
from gpupool.protocol.messages import LOAN_SLICE, MAX_CHUNK, CallKind, Submit

# How long a chunk should run: long enough to hide a round trip, and short enough to share the work evenly, to give
# prompt results, and not to hold up other calls.
_TARGET_SECONDS = 0.01
_SHRINKING = 20  # a map's last chunks may be this many times shorter, which is about one round trip
_GROWTH = 8  # a chunk may have this many times the items of the last chunk that was timed
_MESSAGE_BYTES = 1 << 20  # a chunk ends once its message is this large
_MOST_AT_ONCE = 256  # small items that join a chunk together; they can add two megabytes to its message

_CHUNKS_PER_WORKER = 3  # running, staged, and on its way
_CHUNKS_PER_SESSION = 5  # and one being finished, and one being prepared
_ITEMS_PER_WORKER = 16  # the least read-ahead, which lets the other workers carry on past one slow item


def chunked_map(
    work: Work,
    call_kind: CallKind,
    items: Iterable[Any],
    chunksize: int | None = None,
    *,
    is_lazy: bool,
    wrap: Callable[[Any], Any] | None = None,
    most_ahead: int | None = None,
) -> Map:
    """Makes a map whose items run one by one.

    `most_ahead` bounds the items that are read but not taken, and must be a multiple of `chunksize`.
    """
    pool = work.connection.pool
    chunksize = whole("chunksize", chunksize)
    if chunksize == 1:  # quick items may still travel together: the coordinator splits a chunk that turns out slow
        chunksize = None
    per_worker = _CHUNKS_PER_SESSION if work.takes_feed else _CHUNKS_PER_WORKER
    most_calls = min(per_worker * pool.processes, pool.processes + pool.limits.max_pending)
    encoder, flow = Encoder(work, call_kind, is_map=True), Flow(pool.processes, is_lazy, chunksize)
    source = Input(items, encoder, work.connection.segment, wrap)
    return Map(work, source, flow, Chunks(flow, source, encoder, most_calls, most_ahead))


class Chunks:
    """The `Cutter` of a map that is not batched."""

    def __init__(self, flow: Flow, source: Input, encoder: Encoder, most_calls: int, most_ahead: int | None) -> None:
        self._flow = flow
        self._input = source
        self._encoder = encoder
        self._chunksize = flow.chunksize
        self._most_calls = most_calls
        self._most_ahead = most_ahead
        self._most_bytes = SENT_BYTES if flow.chunksize is None else MOST_SENT_BYTES
        self._size = self._least_size = 1  # items in a chunk: usually, and at the map's end; `settle` adapts both

        self._full: deque[Parcel] = deque()
        self._filling: list[Entry] = []
        self._next = self._end = 0  # the position that the chunk being filled has reached, and where it will be full
        self._bytes = self._message_bytes = 0

    def add(self, entry: Entry) -> None:
        if entry.position != self._next:  # an item could not be encoded, and a chunk must have no gap
            self._end_chunk()
        if entry.count == 1:
            self._fill(entry)
            return
        position = entry.position
        while position < entry.position + entry.count:
            start, room = position - entry.position, self._end_from(position) - position
            part = entry.payloads[start : start + min(room, _MOST_AT_ONCE)]
            self._fill(Entry(position, part, [], sum(map(len, part)), len(part)))
            position = self._next

    def _end_from(self, position: int) -> int:
        """Returns the position at which the chunk ends that the item at `position` joins."""
        return self._end if self._filling else position + self._size_at(position)

    def _fill(self, entry: Entry) -> None:
        if not self._filling:
            self._end = self._end_from(entry.position)
        self._filling.append(entry)
        self._next = entry.position + entry.count
        self._bytes += entry.size
        self._message_bytes += len(entry.payloads[0]) if entry.slots else entry.size
        if self._next >= self._end or self._bytes >= self._most_bytes or self._message_bytes >= _MESSAGE_BYTES:
            self._end_chunk()

    def _end_chunk(self) -> None:
        if self._filling:
            self._full.append(Parcel(self._filling))
            self._filling, self._bytes, self._message_bytes = [], 0, 0

    def _size_at(self, position: int) -> int:
        """Returns how many items a chunk should have that begins at `position`."""
        if self._chunksize is not None:
            by_bytes = max(int(LOAN_SLICE / (self._flow.result_size or 1)), 1)
            return min(self._chunksize - position % self._chunksize, by_bytes, MAX_CHUNK)
        total = self._input.total
        if total is None or position >= total:
            return self._size
        share = math.ceil((total - position) / (2 * self._flow.workers))  # so that the workers finish together
        return min(self._size, max(share, self._least_size))

    def most_read(self) -> int:
        flow, unit = self._flow, self._chunksize or 1
        start = self._filling[0].position if self._filling else flow.read
        most = start + (self._most_calls - flow.calls - len(self._full)) * self._size_at(start)
        if flow.is_lazy:
            # With no `chunksize` the read-ahead grows with the items taken, so a reader that stops early wastes little.
            ahead = self._most_calls * unit if self._chunksize else min(self._most_calls * self._size, flow.taken)
            ahead = max(ahead, _ITEMS_PER_WORKER * flow.workers)
            most = min(most, (flow.taken + min(ahead, self._most_ahead or ahead)) // unit * unit)
        return min(most, flow.passed + flow.capacity)

    def goal(self) -> int:
        flow = self._flow
        is_quick_to_fill = self._input.is_in_memory and self._input.has_small_items
        if self._chunksize is None and flow.calls < flow.workers and not is_quick_to_fill:
            return flow.read + 1
        return self._end_from(flow.read)

    def patience(self) -> None:
        return None

    def cut(self) -> Parcel | None:
        flow = self._flow
        if flow.calls >= self._most_calls:
            return None
        if self._chunksize is None:
            is_due = flow.is_stalled or flow.calls < flow.workers
        else:  # as in multiprocessing, the chunk in which the input fails is never sent
            is_due = flow.is_stalled and not flow.has_input_failed
        if not self._full and (is_due or flow.read != self._next):
            self._end_chunk()
        return self._full.popleft() if self._full else None

    def request(self, parcel: Parcel, call: int, slots: list[int]) -> Submit:
        request = self._encoder.request(call, [payload for entry in parcel.entries for payload in entry.payloads], [])
        request.first, request.divisible = parcel.entries[0].position, self._chunksize is None
        return request

    def settle(self, parcel: Parcel, first: int, outcomes: list[Outcome], seconds: float, size: int) -> bool:
        items = len(outcomes)
        if size:
            self._flow.note_results(items, size)
        if seconds > 0:
            fitting = items * min(_TARGET_SECONDS / seconds, SENT_BYTES / max(size, 1))
            self._size = max(int(min(fitting, max(self._size, _GROWTH * items), MAX_CHUNK)), 1)
            self._least_size = max(int(fitting / _SHRINKING), 1)
        self._flow.answer(first, outcomes, size)
        return True

    def unsent(self) -> list[Entry]:
        return list(chain(self._filling, *(parcel.entries for parcel in self._full)))

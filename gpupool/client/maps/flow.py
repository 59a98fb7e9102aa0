"""Counts where a map's items are, and sets its *credit*: the bytes that the map may take up. Only the owner runs this.

An item is first *read*, then *answered*, then *ready* once its outcome is in the output, and at last *taken* by a
reader. The credit bounds the items that are read and not taken, judged by the sizes seen so far. Results may suddenly
grow, so the owner also *grants* the coordinator what is left of the credit, and the coordinator pauses the map there.

A result's size is known only once it exists. So the dispatches that workers already have can overdraw the credit.
"""

import math
from collections import deque
from typing import Protocol

from msgspec import Struct, field

from gpupool.batching.packing import HELD_BYTES
from gpupool.client.connection.replies import Outcome
from gpupool.client.connection.tracing import Span
from gpupool.client.maps.inputs import Entry
from gpupool.protocol.host import ALWAYS_FITS, memory_share
from gpupool.protocol.messages import LOAN_SLICE, Submit

SENT_BYTES = 4 << 20  # the most arguments or results that travel together, as more would not fit the CPU's cache
MOST_SENT_BYTES = 64 << 20  # the same for a given `chunksize`, or for a window that must complete a batch

# If memory allows, the credit covers this many dispatches however large they are, as fewer would leave workers idle.
_DISPATCHES_PER_WORKER = 4
_FADING = 0.9  # each new size multiplies the largest size seen by this, so that one large item is forgotten


class Arrival(Struct, eq=False):
    """Consecutive outcomes in a map's output. They all count as taken once a reader begins to read them."""

    first: int  # the position of the first outcome
    outcomes: deque[Outcome]
    ready: int  # `Flow.ready` once these outcomes had joined the output
    ready_bytes: int  # the bytes of that many outcomes


class Flow:
    """The counts, the credit and the output of one map."""

    def __init__(self, workers: int, is_lazy: bool, chunksize: int | None = None, batch: int = 1) -> None:
        self.workers = workers
        self.is_lazy = is_lazy  # results count against the credit until they are taken, as in an `imap`
        self.chunksize = chunksize
        self.in_order = False
        self.span: Span | None = None
        self.has_input, self.has_input_failed = True, False
        self.is_stalled = False  # no more items will be read for now
        self.output: deque[Arrival] = deque()  # readers remove from it
        self.calls = 0  # how many have been sent, and not answered in full
        self.read = self.answered = self.ready = self.taken = 0
        self.credit = ALWAYS_FITS
        self.result_size = 0.0  # the bytes of the largest recent result, or 0 before the first
        self._argument_size = 0.0  # the same for arguments
        self._batch = batch  # how many items run as one
        self.early: dict[int, tuple[list[Outcome], int]] = {}  # by position: outcomes that are not ready, and bytes
        # Each of these is a sum since the map began.
        self.read_bytes = self.freed_bytes = 0  # of arguments
        self._result_bytes = self._ready_bytes = self._taken_bytes = 0
        # The last grant, and `_result_bytes` and `_terms()` at that time.
        self._granted, self._granted_after, self._granted_terms = 0.0, 0, self._terms()

    @property
    def passed(self) -> int:
        """How many items no longer count against the credit."""
        return self.taken if self.is_lazy else self.answered

    @property
    def capacity(self) -> int:
        """How many items the credit covers. One batch always may go."""
        return max(int(self.credit / (self._argument_size + self.result_size + 1)), self._batch)

    @property
    def spare_bytes(self) -> int:
        """The credit, less the results that wait for their reader."""
        return self.credit - (self._result_bytes - self._taken_bytes if self.is_lazy else 0)

    @property
    def most_read_bytes(self) -> int:
        """The value of `read_bytes` at which reading must stop."""
        return self.freed_bytes + self.spare_bytes

    def grant(self) -> float:
        """Returns the bytes of results that the coordinator may send from now on, and notes that grant."""
        self._granted = self.spare_bytes if self.is_lazy else math.inf
        self._granted_after, self._granted_terms = self._result_bytes, self._terms()
        return self._granted

    def owes_grant(self) -> bool:
        """Whether the coordinator may be running short of credit, and a new grant would differ from the last.

        The coordinator charges a map for the whole of a batch that the map shares with other callers, and the map
        cannot see that charge. So a batched map always counts as running short.
        """
        may_be_short = self._batch > 1 or self._result_bytes - self._granted_after >= self._granted / 4
        return may_be_short and self._terms() != self._granted_terms

    def _terms(self) -> tuple[int, int] | None:
        """What a grant depends on, apart from the replies, which the coordinator counts by itself."""
        return (self.taken, self.credit) if self.is_lazy else None

    def note_read(self, items: int, size: int) -> None:
        self.read += items
        self.read_bytes += size
        self._argument_size = max(size / items, _FADING * self._argument_size)
        self._resize_credit()

    def note_results(self, items: int, size: int) -> None:
        self.result_size = max(size / items, _FADING * self.result_size)
        self._result_bytes += size
        self._resize_credit()

    def note_taken(self, arrival: Arrival) -> None:
        self.taken = max(self.taken, arrival.ready)
        self._taken_bytes = max(self._taken_bytes, arrival.ready_bytes)

    def answer(self, first: int, outcomes: list[Outcome], size: int) -> None:
        """Notes the outcomes of consecutive items, which take `size` bytes. `fill_output` makes them ready."""
        self.answered += len(outcomes)
        self.early[first] = outcomes, size
        if self.span is not None:
            self.span.note_items(outcomes)

    def fill_output(self) -> None:
        """Moves outcomes to the output. In an ordered map, an outcome waits until all earlier ones are there."""
        early = self.early
        while early:
            first = self.ready if self.in_order else next(iter(early))
            if first not in early:
                return
            outcomes: deque[Outcome] = deque()
            while len(outcomes) < self._batch and first + len(outcomes) in early:
                found, size = early.pop(first + len(outcomes))
                outcomes += found
                self._ready_bytes += size
            arrival = Arrival(first, outcomes, self.ready + len(outcomes), self._ready_bytes)
            self.output.append(arrival)
            self.ready = arrival.ready

    def _resize_credit(self) -> None:
        """Fits the credit to the sizes seen, and to the memory that would be free without this map's results."""
        if self.read_bytes + self._result_bytes > ALWAYS_FITS // 8:  # a small map is spared reading the free memory
            dispatch = max(self._batch * (self._argument_size + self.result_size), LOAN_SLICE)
            usual = max(HELD_BYTES, int(_DISPATCHES_PER_WORKER * self.workers * dispatch))
            self.credit = min(usual, memory_share(self.credit - self.spare_bytes))


class Parcel(Struct):
    """The entries that travel in one call: a chunk, or a batch."""

    entries: list[Entry]
    owed: int = 0  # the outcomes that have yet to arrive; a batch has one
    answered: set[int] = field(default_factory=set)  # each reply's first position, as one may be delivered twice


class Cutter(Protocol):
    """Cuts a map's entries into parcels, and says how far to read ahead for them."""

    def add(self, entry: Entry) -> None: ...

    def most_read(self) -> int:
        """The position at which reading must stop."""

    def goal(self) -> int:
        """The position at which there will be something to send."""

    def patience(self) -> float | None:
        """The seconds after which `cut` may return a parcel without any new event, or None for never."""

    def cut(self) -> Parcel | None:
        """Returns the next parcel that may be sent, if any."""

    def request(self, parcel: Parcel, call: int, slots: list[int]) -> Submit:
        """Makes a parcel's message. Any slot that it takes is added to `slots`."""

    def settle(self, parcel: Parcel, first: int, outcomes: list[Outcome], seconds: float, size: int) -> bool:
        """Gives a reply's outcomes to the flow. Returns False if the parcel's entries will be sent again instead."""

    def unsent(self) -> list[Entry]:
        """The entries that have been added, and are in no parcel that has gone."""

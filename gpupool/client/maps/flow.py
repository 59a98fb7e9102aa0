"""Where a map's items are, and its credit: the bytes that it may take up. Only the owner changes them.

An item is *read*, *answered*, *ready* once its outcome is in the output, and *taken*. The credit bounds all that is
read and not taken, by the sizes seen so far. As results may suddenly grow, the coordinator enforces it too.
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

SENT_BYTES = 4 << 20  # of the arguments or results that travel together, as more would leave the CPU's cache
MOST_SENT_BYTES = 64 << 20  # of the arguments of a chunk or window that has a reason to be larger

_DISPATCHES_PER_WORKER = 4  # that the credit covers, however large, if memory allows: fewer would leave workers idle
_FADING = 0.9  # what is left of the largest size seen, after each new one


class Arrival(Struct, eq=False):
    """Consecutive outcomes in a map's output. All count as taken when a reader begins on them."""

    first: int  # the position of the first
    outcomes: deque[Outcome]
    ready: int  # the items that the output has had, these included
    ready_bytes: int


class Flow:
    def __init__(self, workers: int, is_lazy: bool, chunksize: int | None = None, batch: int = 1) -> None:
        self.workers = workers
        self.is_lazy = is_lazy  # the reader sets the pace
        self.chunksize = chunksize
        self.in_order = False
        self.span: Span | None = None
        self.has_input, self.has_input_failed = True, False
        self.is_stalled = False  # no more items will be read for now
        self.output: deque[Arrival] = deque()  # readers remove from it
        self.calls = 0  # that have been sent, and not answered in full
        self.read = self.answered = self.ready = self.taken = 0
        self.credit = ALWAYS_FITS
        self.result_size = 0.0  # of the larger of the recent items, or 0 before the first
        self._argument_size = 0.0
        self._batch = batch  # how many items run as one
        self.early: dict[int, tuple[list[Outcome], int]] = {}  # by position: outcomes that are not ready, and bytes
        # Each of these is a sum since the map began.
        self.read_bytes = self.freed_bytes = 0  # of arguments
        self._result_bytes = self._ready_bytes = self._taken_bytes = 0
        # The last grant, the bytes of results that had come by then, and what it was based on.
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
        """What the results that wait for their reader leave of the credit."""
        return self.credit - (self._result_bytes - self._taken_bytes if self.is_lazy else 0)

    @property
    def most_read_bytes(self) -> int:
        return self.freed_bytes + self.spare_bytes

    def grant(self) -> float:
        """Gives the bytes of results that the coordinator may send from now on. The coordinator counts them down."""
        self._granted = self.spare_bytes if self.is_lazy else math.inf
        self._granted_after, self._granted_terms = self._result_bytes, self._terms()
        return self._granted

    def owes_grant(self) -> bool:
        """Whether the coordinator may be running short, and a new grant would tell it something.

        The coordinator charges a map for the whole of a batch that it shares with other callers, and the map cannot
        see that charge. So a batched map always counts as running short.
        """
        may_be_short = self._batch > 1 or self._result_bytes - self._granted_after >= self._granted / 4
        return may_be_short and self._terms() != self._granted_terms

    def _terms(self) -> tuple[int, int] | None:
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
        self.answered += len(outcomes)
        self.early[first] = outcomes, size
        if self.span is not None:
            self.span.note_items(outcomes)

    def fill_output(self) -> None:
        """Moves to the output all outcomes whose turn has come."""
        early = self.early
        while early and (first := self.ready if self.in_order else next(iter(early))) in early:
            outcomes: deque[Outcome] = deque()
            while len(outcomes) < self._batch and (found := early.pop(first + len(outcomes), None)):
                outcomes += found[0]
                self._ready_bytes += found[1]
            arrival = Arrival(first, outcomes, self.ready + len(outcomes), self._ready_bytes)
            self.output.append(arrival)
            self.ready = arrival.ready

    def _resize_credit(self) -> None:
        if self.read_bytes + self._result_bytes > ALWAYS_FITS // 8:  # a small map is spared reading the free memory
            dispatch = max(self._batch * (self._argument_size + self.result_size), LOAN_SLICE)
            usual = max(HELD_BYTES, int(_DISPATCHES_PER_WORKER * self.workers * dispatch))
            self.credit = min(usual, memory_share(self.credit - self.spare_bytes))


class Parcel(Struct):
    """The entries that travel in one call: a chunk, or a batch."""

    entries: list[Entry]
    owed: int = 0  # the outcomes that have yet to arrive; a batch has one
    answered: set[int] = field(default_factory=set)  # where each reply so far began, as one may be delivered twice


class Cutter(Protocol):
    """Cuts a map's entries into parcels, and says how far to read ahead for them."""

    def add(self, entry: Entry) -> None: ...

    def most_read(self) -> int:
        """The position that reading must stop at."""

    def goal(self) -> int:
        """The position at which there will be something to send."""

    def patience(self) -> float | None:
        """The seconds after which `cut` may give a parcel although nothing has happened."""

    def cut(self) -> Parcel | None:
        """Gives the next parcel that may go."""

    def request(self, parcel: Parcel, call: int, slots: list[int]) -> Submit:
        """Makes a parcel's message. Any slot that it takes is added to `slots`."""

    def settle(self, parcel: Parcel, first: int, outcomes: list[Outcome], seconds: float, size: int) -> bool:
        """Gives outcomes to the flow. It returns False if the parcel's entries are to be sent again instead."""

    def unsent(self) -> list[Entry]: ...

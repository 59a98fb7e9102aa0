"""Chooses which waiting calls travel together. It does no I/O.

Every waiting call is in the common queue, whose order decides who goes next, so no length starves. It is also
in a group of calls that it can merge with, sorted by length, from which the next one takes its company.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count

from gpupool.batching.packing import Cost, halves, pack
from gpupool.coordinator.core.state import Command, Piece, Send, Worker
from gpupool.protocol.messages import BatchKey, BatchLimits, BatchSize, Target, Verdict
from gpupool.protocol.stats import BatchStats

_AMPLE = 4  # with this many batches waiting, there is choice enough
_LEAD = 1.5e-3  # for a dispatch to arrive, and for a timer that counts milliseconds
_SHORT_SECONDS = 0.01
_MOST_WASTE = 4 / 3  # what a cell may cost in a short batch, as a multiple of its cost in a longer one
_ENOUGH_BATCHES = 3  # of one size, before that size is judged
_DRIFT = 1.1
_SURELY_ENOUGH = 4  # times the quickest batch: what every batch costs is then at most a quarter of the time


class Speed:
    """The seconds that one cell has taken, for each doubling of a batch's cells."""

    def __init__(self) -> None:
        self._per_cell: dict[int, float] = {}
        self._batches: dict[int, int] = {}
        self._quickest = math.inf  # batch of any size

    def observe(self, cells: int, seconds: float) -> None:
        size, per_cell = cells.bit_length(), max(seconds, 1e-9) / cells
        # Noise only ever adds time, so a quicker batch counts at once and a slower one by degrees.
        self._per_cell[size] = min(per_cell, _DRIFT * self._per_cell.get(size, per_cell))
        self._quickest = min(self._quickest, seconds)
        self._batches[size] = self._batches.get(size, 0) + 1

    def most_rows(self, length: int, max_batch: int) -> int:
        """How many rows of this length a short batch has."""
        if not self._per_cell:
            return max_batch
        rows = max(int(_SHORT_SECONDS / (min(self._per_cell.values()) * length)), 1)
        while rows < max_batch and self._may_be_wasteful(rows * length):
            rows *= 2
        return min(rows, max_batch)

    def _may_be_wasteful(self, cells: int) -> bool:
        """A size is tried before it is judged, and it takes a larger one to show that it is good enough."""
        size = cells.bit_length()
        if (
            self._batches.get(size, 0) < _ENOUGH_BATCHES
            or self._per_cell[size] * cells >= _SURELY_ENOUGH * self._quickest
        ):
            return False
        best_larger = min((each for other, each in self._per_cell.items() if other > size), default=0.0)
        return self._per_cell[size] > _MOST_WASTE * best_larger


@dataclass(eq=False, slots=True)
class Group:
    key: object  # None for the calls of a failed batch, which merge only with each other
    limits: BatchLimits
    cost: Cost
    speed: Speed
    order: list[tuple[int, int]] = field(default_factory=list)  # each piece's length and serial number
    keys: list[BatchKey] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    rows: int = 0
    unripe: dict[Piece, None] = field(default_factory=dict)  # those waiting out `max_wait`, oldest first


class Batches:
    def __init__(self) -> None:
        self._groups: dict[object, Group] = {}
        self._serials = count()
        self._measured: dict[int | None, dict[str, tuple[Cost, Speed]]] = {}  # by resident and method
        self.ripening: set[Group] = set()
        self._sizes: Counter[int] = Counter()
        self._cells = self._padding = 0

    def add(self, piece: Piece) -> Group:
        call, key = piece.call, piece.key
        request = call.request
        group: Group | None = piece.group
        if group is None or group.key is not None:
            # A batch runs with one set of globals, so calls that bring different definitions stay apart.
            definitions = call.map if call.map is not None and call.map.preludes else tuple(request.preludes)
            target = request.target
            name = target.resident, target.method, request.timeout, key.kind, definitions, call.rank
            if (group := self._groups.get(name)) is None:
                assert request.batching is not None
                group = self._groups[name] = Group(name, request.batching, *self.measured(target))
        piece.group, piece.serial = group, piece.serial or next(self._serials) + 1
        position = bisect_left(group.order, place := (key.length, piece.serial))
        group.order.insert(position, place)
        group.keys.insert(position, key)
        group.pieces.insert(position, piece)
        group.rows += key.rows
        return group

    def measured(self, target: Target) -> tuple[Cost, Speed]:
        """What this method's batches have shown of it."""
        methods = self._measured.setdefault(target.resident, {})
        return methods.get(target.method) or methods.setdefault(target.method, (Cost(), Speed()))

    def forget(self, resident: int) -> None:
        self._measured.pop(resident, None)

    def is_too_long(self, piece: Piece) -> bool:
        """Whether it is a batch that its caller has packed, and far longer than a short one."""
        request = piece.call.request
        if (size := request.packed) is None:
            return False
        return size.rows > 2 * self.measured(request.target)[1].most_rows(size.cells // size.rows, size.rows)

    def remove(self, piece: Piece) -> None:
        position = _position(piece)
        self._cut(piece.group, position, position + 1)

    def take(self, anchor: Piece, idle_workers: int, is_short: bool) -> list[Piece]:
        """The anchor and its company. With several workers idle, each gets a share of what is waiting."""
        group: Group = anchor.group
        room = min(group.limits.max_batch, -(-group.rows // idle_workers))
        if is_short:
            room = group.speed.most_rows(anchor.key.length, room)
        return self._cut(group, *pack(group.keys, _position(anchor), room, group.cost.padding_budget))

    def count(self, size: BatchSize) -> None:
        self._sizes[size.rows] += 1
        self._cells += size.cells
        self._padding += size.padding

    def stats(self, failed_checks: int) -> BatchStats:
        batches, rows = self._sizes.total(), sum(size * times for size, times in self._sizes.items())
        sizes, padding_share = dict(sorted(self._sizes.items())), self._padding / max(self._cells, 1)
        return BatchStats(batches, rows / max(batches, 1), sizes, padding_share, failed_checks)

    def _cut(self, group: Group, low: int, high: int) -> list[Piece]:
        taken = group.pieces[low:high]
        group.rows -= sum([key.rows for key in group.keys[low:high]])
        del group.pieces[low:high], group.order[low:high], group.keys[low:high]
        if not group.pieces:
            self._groups.pop(group.key, None)
        return taken


def staging_time(anchor: Piece, worker: Worker) -> float:
    """When to form the anchor's batch behind the worker's dispatches. The later, the more company it finds."""
    group: Group = anchor.group
    batches = group.rows / group.limits.max_batch
    if batches < 1:
        # Only a device that would otherwise stand idle while the batch is prepared is worth a smaller batch.
        overlap = worker.overlap_for(anchor.call.request)
        if overlap is None or not overlap.is_on_device:
            return math.inf
    elif batches >= _AMPLE or group.order[0][0] == group.order[-1][0]:
        return 0
    free_at = 0.0
    for flight in worker.flights:
        last = flight.pieces[-1]
        if last.key is None:
            return 0
        began = worker.pages[flight.page].claimed_at() or max(flight.since, free_at)
        free_at = began + 0.9 * last.group.cost.predict(
            sum([piece.key.rows for piece in flight.pieces]) * last.key.length
        )
    return free_at - _LEAD - 2 * worker.prepare_seconds


def keep_apart(pieces: list[Piece]) -> None:
    """After a batch has failed, each half is tried apart from the other and from new calls."""
    for half in halves(pieces):
        group = Group(None, pieces[0].group.limits, Cost(), Speed())
        group.cost.padding_budget = math.inf  # they have been found fit to travel together
        for piece in half:
            piece.group = group


def _position(piece: Piece) -> int:
    return bisect_left(piece.group.order, (piece.key.length, piece.serial))


class Verdicts:
    def __init__(self, workers: Mapping[int, Worker], outbox: list[Command]) -> None:
        self._workers = workers
        self._outbox = outbox
        self._known: dict[int, dict[int, Verdict]] = {}  # by resident and generation, as a reload may mend a model
        # The residents that gave answers in a way that was then refuted. None stands for sessions inside others.
        self.failed: set[int | None] = set()

    def note(self, worker: Worker, verdict: Verdict) -> None:
        if (resident := verdict.resident) is not None:
            known = self._known.setdefault(resident, {}).setdefault(worker.generation, Verdict(resident))
            is_news = bool(verdict.refuted.keys() - known.refuted.keys())
            known.used, known.refuted = known.used | verdict.used, verdict.refuted | known.refuted
            verdict = known
            for other in self._workers.values():
                if is_news and other.generation == worker.generation:
                    self.tell(other, resident)
        if not verdict.used.isdisjoint(verdict.refuted):
            self.failed.add(resident)

    def tell(self, worker: Worker, resident: int) -> None:
        """Lets a worker know what has been refuted, if anything has."""
        known = self._known.get(resident, {}).get(worker.generation)
        if known is not None and known.refuted:
            self._outbox.append(Send(worker.peer, Verdict(resident, refuted=known.refuted)))

    def forget(self, resident: int) -> None:
        self._known.pop(resident, None)

"""Chooses which waiting calls run as one batch, and keeps what batches have shown of each resident.

Every waiting call is in the queue, whose order decides which call goes next, so calls of a rare length never starve. A
call is also in a *group* of the calls that it can merge with, sorted by length. The call whose turn it is, the
*anchor*, takes the rest of its batch from its neighbours in that group. A pinned call merges with the calls of other
pins on its worker.

A map packs its own batches. But only the coordinator knows the model's speed, and whether calls of a higher rank are
arriving. So it sends back a map's batch that would hold such calls up. The items then come singly, and are merged here
into shorter batches.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from itertools import count
from typing import NamedTuple

from msgspec import Struct

from gpupool.batching.packing import Cost, RowLimit, halves, pack
from gpupool.coordinator.core.gathering import Gathering
from gpupool.coordinator.core.state import OpenCall, Piece, PoolState, Send, Worker
from gpupool.protocol.messages import MERGING, BatchKey, BatchLimits, Failure, Target, Verdict

_MOST_IN_GROUP = 4096  # later calls begin another group, as a change to a sorted list takes longer the longer it is


class Timings(NamedTuple):
    """What the times of one method's batches have shown."""

    cost: Cost
    limit: RowLimit
    gatherings: defaultdict[int | None, Gathering]  # by the seat that calls are pinned to, if any


class Findings:
    """What is known of each resident's batches: their times, and the verdicts of the workers' checks."""

    def __init__(self, pool: PoolState) -> None:
        self._workers = pool.workers
        self._outbox = pool.outbox
        self._timings: dict[int | None, dict[str, Timings]] = {}  # by resident and method
        self._verdicts: dict[int, dict[int, Verdict]] = {}  # by resident and generation, as a reload may mend a model
        self.unbatchable: set[int | None] = set()  # the residents whose rows have turned out to affect each other
        # The residents whose answers relied on a claim that was refuted later. None stands for nested sessions.
        self.failed: set[int | None] = set()

    def timings(self, target: Target) -> Timings:
        methods = self._timings.setdefault(target.resident, {})
        if target.method not in methods:
            methods[target.method] = Timings(Cost(), RowLimit(), defaultdict(Gathering))
        return methods[target.method]

    def note_verdict(self, worker: Worker, verdict: Verdict, current_generation: int) -> None:
        """Merges a worker's verdict into that of its generation, and passes new refutations to the other workers."""
        if (resident := verdict.resident) is not None:
            if MERGING in verdict.refuted and worker.generation == current_generation:
                self.unbatchable.add(resident)
            known = self._verdicts.setdefault(resident, {}).setdefault(worker.generation, Verdict(resident))
            is_news = bool(verdict.refuted.keys() - known.refuted.keys())
            known.used, known.refuted = known.used | verdict.used, verdict.refuted | known.refuted
            verdict = known
            for other in self._workers.values():
                if is_news and other.generation == worker.generation:
                    self.tell_refuted(other, resident)
        if not verdict.used.isdisjoint(verdict.refuted):
            self.failed.add(resident)

    def tell_refuted(self, worker: Worker, resident: int) -> None:
        """Lets a worker know which claims about the resident have been refuted, if any have."""
        known = self._verdicts.get(resident, {}).get(worker.generation)
        if known is not None and known.refuted:
            self._outbox.append(Send(worker.peer, Verdict(resident, refuted=known.refuted)))

    def forget(self, resident: int) -> None:
        self._timings.pop(resident, None)
        self._verdicts.pop(resident, None)
        self.unbatchable.discard(resident)


class FailedBatch(Struct):
    """A batch that is being tried again in halves. If all its calls succeed in those, its size was to blame."""

    rows: int
    error: str
    calls_left: int  # the calls that have yet to succeed in a half


class Group(Struct, eq=False):
    """Waiting pieces that can merge with each other."""

    name: object  # what the pieces must agree in; None for half of a failed batch, which no other call may join
    limits: BatchLimits
    cost: Cost
    limit: RowLimit
    gathering: Gathering
    half_of: FailedBatch | None = None
    pieces: list[Piece] = []  # the shortest first, and equals in the order of their arrival
    keys: list[BatchKey] = []  # of those pieces
    order: list[tuple[int, int]] = []  # of those pieces: the length and serial number, to search by
    rows: int = 0  # of all the pieces
    held: dict[Piece, None] = {}  # those that wait out `max_wait`, the oldest first

    @property
    def most_rows(self) -> int:
        return min(self.limits.max_batch, self.limit.rows)

    @property
    def is_full(self) -> bool:
        return self.rows >= self.most_rows


class Batches:
    """The groups of all the waiting pieces that can be batched."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._groups: dict[object, Group] = {}  # by name
        self._serials = count(1)

    def add(self, piece: Piece) -> Group:
        """Puts a piece in its group, and returns that group. A half of a failed batch goes back to its own."""
        call, key = piece.call, piece.key
        request = call.request
        group: Group | None = piece.group
        if group is None or group.name is not None:
            # A batch runs with one set of globals, so calls that bring different definitions stay apart.
            definitions = call.map if call.map is not None and call.map.preludes else tuple(request.preludes)
            worker, version = (call.pin.worker, call.pin.version) if call.pin else (None, 0)
            target, timeout = request.target, request.timeout
            name = call.resident, target.method, timeout, key.kind, definitions, call.rank, worker, version
            group = self._groups.get(name)
            if group is None or len(group.pieces) >= _MOST_IN_GROUP:
                assert request.batching is not None
                cost, limit, gatherings = self._findings.timings(target)
                gathering = gatherings[worker.index if worker else None]
                group = self._groups[name] = Group(name, request.batching, cost, limit, gathering)
        if not piece.serial and call.map is None:  # a single call that has just arrived
            group.gathering.call_arrived(call.arrived)
        piece.group, piece.serial = group, piece.serial or next(self._serials)
        place = key.length, piece.serial
        position = bisect_left(group.order, place)
        group.order.insert(position, place)
        group.keys.insert(position, key)
        group.pieces.insert(position, piece)
        group.rows += key.rows
        return group

    def is_too_long(self, call: OpenCall, keeps_short: bool) -> bool:
        """Returns whether a map's batch has more rows than the model can take, or over twice those of a short batch."""
        size, timings = call.request.packed, self._findings.timings(call.request.target)
        assert size is not None
        if size.rows > timings.limit.rows:
            return True
        return keeps_short and size.rows > 2 * timings.cost.short_rows(size.cells // size.rows, size.rows)

    def remove(self, piece: Piece) -> None:
        position = _position(piece)
        self._cut(piece.group, position, position + 1)

    def take(self, anchor: Piece, idle_workers: int, is_short: bool) -> list[Piece]:
        """Takes the anchor's batch. With several workers idle, each gets a share of what is waiting."""
        group: Group = anchor.group
        room = min(group.most_rows, math.ceil(group.rows / idle_workers))
        if is_short:
            room = group.cost.short_rows(anchor.key.length, room)
        return self._cut(group, *pack(group.keys, _position(anchor), room, group.cost.padding_budget))

    def _cut(self, group: Group, low: int, high: int) -> list[Piece]:
        taken = group.pieces[low:high]
        group.rows -= sum([key.rows for key in group.keys[low:high]])
        del group.pieces[low:high], group.order[low:high], group.keys[low:high]
        if not group.pieces and self._groups.get(group.name) is group:
            del self._groups[group.name]
        return taken


def keep_apart(pieces: list[Piece], failure: Failure) -> None:
    """Gives each half of a failed batch a group of its own, so that it is tried apart from all other calls."""
    whole, rows = pieces[0].group, sum(piece.key.rows for piece in pieces)
    failed = FailedBatch(rows, failure.message, len(pieces)) if len(pieces) > 1 else None
    for half in halves(pieces):
        group = Group(None, whole.limits, Cost(), whole.limit, Gathering(), failed)
        group.cost.padding_budget = math.inf  # the half must stay one batch, whatever its padding
        for piece in half:
            piece.group = group


def _position(piece: Piece) -> int:
    return bisect_left(piece.group.order, (piece.key.length, piece.serial))

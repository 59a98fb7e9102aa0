"""Chooses which waiting calls travel together. It does no I/O.

Every waiting call is in the common queue, whose order decides who goes next, so no length starves. It is also
in a group of calls that it can merge with, sorted by length, from which the next one takes its nearest
neighbours for as long as padding them costs less than another batch would.
"""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from gpupool.batching.packing import Cost
from gpupool.coordinator.core.state import Flight, Piece
from gpupool.protocol.messages import MAX_CHUNK, BatchLimits
from gpupool.protocol.stats import BatchStats

_AMPLE = 4  # with this many batches waiting, there is choice enough
_LEAD = 1.5e-3  # for a dispatch to arrive, and for a timer that counts milliseconds


@dataclass(eq=False, slots=True)
class Group:
    key: object  # None for the suspects of a crash, which merge only with each other
    limits: BatchLimits
    cost: Cost
    order: list[tuple[int, int]] = field(default_factory=list)  # each piece's length and serial number
    pieces: list[Piece] = field(default_factory=list)
    rows: int = 0
    unripe: dict[Piece, None] = field(default_factory=dict)  # those waiting out `max_wait`, oldest first


class Batches:
    def __init__(self) -> None:
        self._groups: dict[object, Group] = {}
        self._serials = count()
        self.costs: dict[int | None, dict[str, Cost]] = {}  # by resident and method
        self.ripening: set[Group] = set()
        self._sizes: Counter[int] = Counter()
        self._cells = self._padding = 0

    def add(self, piece: Piece) -> Group:
        request = piece.call.request
        group: Group | None = piece.group
        assert piece.trait is not None and request.batching is not None
        if group is None or group.key is not None:
            # A batch runs with one set of globals, so calls that bring different definitions stay apart.
            its_map = piece.call.map
            definitions = its_map if its_map is not None and its_map.preludes else tuple(request.preludes)
            key = request.target.resident, request.target.method, request.timeout, piece.trait[0], definitions
            if (group := self._groups.get(key)) is None:
                costs = self.costs.setdefault(request.target.resident, {})
                cost = costs.get(request.target.method) or costs.setdefault(request.target.method, Cost())
                group = self._groups[key] = Group(key, request.batching, cost)
        piece.group, piece.serial = group, piece.serial or next(self._serials) + 1
        position = bisect_left(group.order, place := (piece.trait[2], piece.serial))
        group.order.insert(position, place)
        group.pieces.insert(position, piece)
        group.rows += piece.trait[1]
        return group

    def remove(self, piece: Piece) -> None:
        position = _position(piece)
        self._cut(piece.group, position, position + 1)

    def take(self, anchor: Piece, idle_workers: int) -> list[Piece]:
        """The anchor and its company. With several workers idle, each gets a share of what is waiting."""
        group: Group = anchor.group
        pieces, budget = group.pieces, group.cost.padding_budget
        room = min(group.limits.max_batch, -(-group.rows // idle_workers))
        low = _position(anchor)
        high, (_, rows, longest), padding = low + 1, anchor.trait, 0
        while high - low < MAX_CHUNK:
            shorter = longer = None
            if low and rows + (trait := pieces[low - 1].trait)[1] <= room:
                shorter = trait[1] * (longest - trait[2])
            if high < len(pieces) and rows + (trait := pieces[high].trait)[1] <= room:
                longer = rows * (trait[2] - longest)
            if longer is not None and (shorter is None or longer <= shorter) and padding + longer <= budget:
                _, more, longest = pieces[high].trait
                high, rows, padding = high + 1, rows + more, padding + longer
            elif shorter is not None and padding + shorter <= budget:
                low, rows, padding = low - 1, rows + pieces[low - 1].trait[1], padding + shorter
            else:
                break
        return self._cut(group, low, high)

    def finished(self, pieces: list[Piece], seconds: float) -> None:
        rows, longest = sum(piece.trait[1] for piece in pieces), pieces[-1].trait[2]
        self._sizes[rows] += 1
        self._cells += rows * longest
        self._padding += sum(piece.trait[1] * (longest - piece.trait[2]) for piece in pieces)
        pieces[0].group.cost.observe(rows * longest, seconds)

    def stats(self) -> BatchStats:
        batches, rows = self._sizes.total(), sum(size * times for size, times in self._sizes.items())
        return BatchStats(
            batches, rows / max(batches, 1), dict(sorted(self._sizes.items())), self._padding / max(self._cells, 1)
        )

    def _cut(self, group: Group, low: int, high: int) -> list[Piece]:
        taken = group.pieces[low:high]
        del group.pieces[low:high], group.order[low:high]
        group.rows -= sum(piece.trait[1] for piece in taken)
        if not group.pieces:
            self._groups.pop(group.key, None)
        return taken


def staging_time(anchor: Piece, running: Flight) -> float:
    """When to form the anchor's batch behind a running dispatch. The later, the more company to choose from."""
    group: Group = anchor.group
    batches = group.rows / group.limits.max_batch
    if batches < 1:  # staging it would keep the device busier, but with smaller batches and so fewer calls
        return math.inf
    last = running.pieces[-1]
    if batches >= _AMPLE or group.order[0][0] == group.order[-1][0] or last.trait is None:
        return 0
    seconds: float = last.group.cost.predict(sum(piece.trait[1] for piece in running.pieces) * last.trait[2])
    return running.since + 0.9 * seconds - _LEAD


def halve(pieces: list[Piece]) -> None:
    """After a batch has killed its worker, each half is tried apart from the other and from new calls."""
    middle = len(pieces) // 2
    for half in (pieces[:middle], pieces[middle:]):
        group = Group(None, pieces[0].group.limits, Cost())
        for piece in half:
            piece.group = group


def _position(piece: Piece) -> int:
    return bisect_left(piece.group.order, (piece.trait[2], piece.serial))

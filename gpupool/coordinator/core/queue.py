"""Where items wait, and which goes next.

- A higher rank goes first. A lower one that has been passed over for long is owed a turn, so nothing starves.
- Within a rank, residents take turns. So do each resident's callers, and each caller's maps and single calls.
- While a rank is being passed over, its batches are kept short.

Calls that must go to one worker, in order, wait apart: those of `gpupool.pinned`, and the steps of a stream.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gpupool.coordinator.core.batches import Batches, staging_time
from gpupool.coordinator.core.state import Caller, MapState, OpenCall, Piece, Pin, Worker, rank_of
from gpupool.protocol.messages import MAP_PRIORITY

# A turn is owed after this many dispatches of higher ranks, and this many times as long as its own last one took.
MOST_PASSES = 4
LEAST_PATIENCE = 0.1
# How long batches stay short: after a higher rank has had to overtake, and after it has only gone first.
_SHORT_AFTER_OVERTAKING, _SHORT_AFTER_ANY = 10.0, 0.5


@dataclass(eq=False, slots=True)
class _Level:
    """All that waits with one rank."""

    rank: int
    # By resident, by caller and by map, each in the order of their turns. None of these is ever left empty.
    turns: OrderedDict[Any, Any] = field(default_factory=OrderedDict)
    passes: int = 0
    passed_seconds: float = 0.0
    patience: float = LEAST_PATIENCE
    short_until: float = 0.0


@dataclass(eq=False, slots=True)
class _Line:
    """Pieces that share their turns, first come first served."""

    key: tuple[int, int | None, Caller, MapState | None]  # the rank, the resident, the caller and the map
    level: _Level
    pieces: OrderedDict[Piece, None]


class FairQueue:
    def __init__(self) -> None:
        self._levels = {rank: _Level(rank) for rank in (rank_of(0), rank_of(MAP_PRIORITY))}  # the highest first
        self._lines: dict[object, _Line] = {}
        self._next = self._levels[0]  # meaningful only while there are items
        self.is_owed = False  # the next piece goes ahead of higher ranks
        self.items = 0  # that may go now
        self.unripe = 0  # that are waiting out a `max_wait`
        self.batches = Batches()

    @property
    def rank(self) -> int:
        """That of the next piece."""
        return self._next.rank

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        """`next_in_line` is for work that has had its turn and came back."""
        piece.call.queued.append(piece)
        if piece.key is not None and (group := self.batches.add(piece)).limits.max_wait and not next_in_line:
            group.unripe[piece] = None
            self.batches.ripening.add(group)
            self.unripe += 1
        else:
            self._line_up(piece, next_in_line)

    def ripen(self, now: float) -> float | None:
        """Lets calls go that have waited long enough, or have company enough. Returns when to look again."""
        wake_at = []
        for group in list(self.batches.ripening):
            for piece in list(group.unripe):
                due = piece.call.arrived + group.limits.max_wait
                if now < due and group.rows < group.limits.max_batch:
                    wake_at.append(due)
                    break
                del group.unripe[piece]
                self.unripe -= 1
                self._line_up(piece, next_in_line=False)
            else:
                self.batches.ripening.remove(group)
        return min(wake_at, default=None)

    def peek(self) -> Piece:
        line: _Line = next(iter(next(iter(next(iter(self._next.turns.values())).values())).values()))
        return next(iter(line.pieces))

    def keeps_short(self, now: float) -> bool:
        """Whether the next batch should be short, as calls of a higher rank are arriving."""
        return now < self._next.short_until

    def staging_time(self, piece: Piece, worker: Worker) -> float:
        """From when the next piece may wait in that worker, behind what it is running."""
        return math.inf if not piece.stageable else 0 if piece.key is None else staging_time(piece, worker)

    def pop(self, idle_workers: int, now: float) -> list[Piece]:
        """The next piece, cut to its limit or joined by its batch. Its map, caller and resident go to the back."""
        piece, level = self.peek(), self._next
        if len(self._lines) > 1:
            _move(piece.line, to_back=True)
        for lower in self._levels.values():
            if lower.rank < level.rank:
                until = now + (_SHORT_AFTER_OVERTAKING if lower.turns else _SHORT_AFTER_ANY)
                lower.short_until = max(lower.short_until, until)
        if piece.key is None:
            pieces = [piece]
        else:
            pieces = self.batches.take(piece, max(idle_workers, 1), is_short=now < level.short_until)
        if self.is_owed:
            level.passes, level.passed_seconds = 0, 0.0
            self._choose()
        self._leave_line(pieces)
        if len(piece) > piece.limit:
            cut = piece.start + piece.limit
            self.push(Piece(piece.call, cut, piece.stop, piece.limit), next_in_line=True)
            piece.stop = cut
        return pieces

    def remove(self, piece: Piece) -> None:
        if piece.key is not None:
            self.batches.remove(piece)
        self._leave_line([piece])

    def note_served(self, rank: int, seconds: float) -> None:
        """A dispatch of this rank has ended, and took its worker so long."""
        for level in self._levels.values():
            if level.rank == rank:
                level.passes, level.passed_seconds = 0, 0.0
                level.patience = max(MOST_PASSES * seconds, LEAST_PATIENCE)
            elif level.rank < rank and level.turns:
                level.passes += 1
                level.passed_seconds += seconds
        if len(self._lines) > 1:
            self._choose()

    def _choose(self) -> None:
        first, most_passes = None, MOST_PASSES - 1
        for level in self._levels.values():
            if not level.turns:
                continue
            if first is None:
                first = self._next = level
            elif level.passes > most_passes and level.passed_seconds >= level.patience:
                self._next, most_passes = level, level.passes
        self.is_owed = first is not None and first is not self._next

    def _line_up(self, piece: Piece, next_in_line: bool) -> None:
        call = piece.call
        key = call.rank, call.request.target.resident, call.caller, call.map
        line = piece.line = self._lines.get(key) or self._open_line(key)
        line.pieces[piece] = None
        if next_in_line:
            line.pieces.move_to_end(piece, last=False)
            if not piece.stageable:
                _move(line, to_back=False)
        self.items += piece.stop - piece.start

    def _open_line(self, key: tuple[int, int | None, Caller, MapState | None]) -> _Line:
        rank, resident, caller, its_map = key
        if rank not in self._levels:
            self._levels = dict(sorted({**self._levels, rank: _Level(rank)}.items(), reverse=True))
        level = self._levels[rank]
        line = self._lines[key] = _Line(key, level, OrderedDict())
        level.turns.setdefault(resident, OrderedDict()).setdefault(caller, OrderedDict())[its_map] = line
        self._choose()
        return line

    def _leave_line(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            piece.call.queued.remove(piece)
            line, piece.line = piece.line, None
            if line is None:
                del piece.group.unripe[piece]
                self.unripe -= 1
                continue
            del line.pieces[piece]
            self.items -= piece.stop - piece.start
            if not line.pieces:
                self._close_line(line)

    def _close_line(self, line: _Line) -> None:
        (_, resident, caller, its_map), turns = line.key, line.level.turns
        del self._lines[line.key], turns[resident][caller][its_map]
        if not turns[resident][caller]:
            del turns[resident][caller]
            if not turns[resident]:
                del turns[resident]
                self._choose()


def _move(line: _Line, to_back: bool) -> None:
    turns = line.level.turns
    for step in line.key[1:]:
        turns.move_to_end(step, last=to_back)
        turns = turns[step]


class Deadlines:
    """The calls that have a `queue_timeout` and have not been seen to begin."""

    def __init__(self) -> None:
        # By timeout, so that the order of arrival is also that of the deadlines.
        self.calls: dict[float, OrderedDict[OpenCall, None]] = {}

    def add(self, call: OpenCall, timeout: float) -> None:
        self.calls.setdefault(timeout, OrderedDict())[call] = None

    def discard(self, call: OpenCall) -> None:
        timeout = call.request.queue_timeout or 0
        if (calls := self.calls.get(timeout)) is not None:
            calls.pop(call, None)
            if not calls:
                del self.calls[timeout]

    def take_overdue(self, now: float) -> Iterator[OpenCall]:
        for timeout, calls in list(self.calls.items()):
            while calls and now >= (call := next(iter(calls))).arrived + timeout:
                self.discard(call)
                yield call

    def next_due(self) -> float:
        return min((next(iter(calls)).arrived + timeout for timeout, calls in self.calls.items()), default=math.inf)


class Pins:
    """The queue for pinned pieces. A pin chooses its worker when its first call arrives."""

    def __init__(self) -> None:
        self._unplaced: dict[Piece, None] = {}
        self.items = 0

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        pin = piece.call.pin
        assert pin is not None
        if pin.worker is None:
            self._unplaced[piece] = None
        else:
            pin.worker.reserved[piece] = None
            if next_in_line:
                pin.worker.reserved.move_to_end(piece, last=False)
        piece.call.queued.append(piece)
        self.items += len(piece)

    def remove(self, piece: Piece) -> None:
        pin = piece.call.pin
        assert pin is not None
        if piece in self._unplaced:
            del self._unplaced[piece]
        elif pin.worker is not None:
            del pin.worker.reserved[piece]
        piece.call.queued.remove(piece)
        self.items -= len(piece)

    def place(self, workers: Iterable[Worker]) -> None:
        if self._unplaced and (serving := [worker for worker in workers if worker.serving]):
            for piece in list(self._unplaced):
                self.remove(piece)
                pin = piece.call.pin
                if pin is not None and pin.worker is None:
                    bind(pin, min(serving, key=lambda worker: (len(worker.pins), len(worker.flights))))
                self.push(piece)


def bind(pin: Pin, worker: Worker) -> None:
    pin.worker = worker
    worker.pins.add(pin)


def next_reserved(worker: Worker) -> Piece | None:
    if not worker.reserved or not worker.serves_pins:
        return None
    # Behind a chunk nothing pinned is staged: were the chunk cut short, its rest would come out of order.
    if any(flight.pieces[0].call.pin and len(flight.pieces[0]) > 1 for flight in worker.flights):
        return None
    return next(iter(worker.reserved))

"""Where items wait. In the pool's one queue callers take turns, and so do each caller's maps and its single calls.

Calls that must go to one worker, in order, wait apart: those of `gpupool.pinned`, and the steps of a stream.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable

from gpupool.coordinator.core.batches import Batches, staging_time
from gpupool.coordinator.core.state import Caller, MapState, Piece, Pin, Worker

_Pieces = OrderedDict[Piece, None]


class FairQueue:
    def __init__(self) -> None:
        # No level is ever left empty.
        self._turns: OrderedDict[Caller, OrderedDict[MapState | None, _Pieces]] = OrderedDict()
        self.items = 0  # that may go now
        self.unripe = 0  # that are waiting out a `max_wait`
        self.batches = Batches()

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        """`next_in_line` is for work that has had its turn and came back."""
        piece.call.queued.add(piece)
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
        return next(iter(next(iter(next(iter(self._turns.values())).values()))))

    def staging_time(self, worker: Worker) -> float:
        """From when the next piece may wait in that worker, behind what it is running."""
        piece = self.peek()
        return math.inf if not piece.stageable else 0 if piece.key is None else staging_time(piece, worker)

    def pop(self, idle_workers: int) -> list[Piece]:
        """The next piece, cut to its limit or joined by its batch. Its map and caller go to the back."""
        piece = self.peek()
        call = piece.call
        self._turns.move_to_end(call.caller)
        self._turns[call.caller].move_to_end(call.map)
        pieces = [piece] if piece.key is None else self.batches.take(piece, max(idle_workers, 1))
        for each in pieces:
            self._leave_line(each)
        if len(piece) > piece.limit:
            cut = piece.start + piece.limit
            self.push(Piece(call, cut, piece.stop, piece.limit), next_in_line=True)
            piece.stop = cut
        return pieces

    def remove(self, piece: Piece) -> None:
        if piece.key is not None:
            self.batches.remove(piece)
        self._leave_line(piece)

    def _line_up(self, piece: Piece, next_in_line: bool) -> None:
        call = piece.call
        maps = self._turns.get(call.caller)
        if maps is None:
            maps = self._turns[call.caller] = OrderedDict()
        pieces = maps.get(call.map)
        if pieces is None:
            pieces = maps[call.map] = OrderedDict()
        pieces[piece] = None
        if next_in_line:
            pieces.move_to_end(piece, last=False)
        if not piece.stageable:
            maps.move_to_end(call.map, last=False)
            self._turns.move_to_end(call.caller, last=False)
        self.items += piece.stop - piece.start

    def _leave_line(self, piece: Piece) -> None:
        call = piece.call
        call.queued.remove(piece)
        if piece.key is not None and piece in piece.group.unripe:
            del piece.group.unripe[piece]
            self.unripe -= 1
            return
        maps = self._turns[call.caller]
        del maps[call.map][piece]
        if not maps[call.map]:
            del maps[call.map]
            if not maps:
                del self._turns[call.caller]
        self.items -= piece.stop - piece.start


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
        piece.call.queued.add(piece)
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

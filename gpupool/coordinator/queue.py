"""The pool's one queue. Callers take turns, and so do each caller's maps and its single calls."""

import math
from collections import OrderedDict

from gpupool.coordinator.batches import Batches, staging_time
from gpupool.coordinator.state import Caller, Flight, Lane, Piece

_Pieces = OrderedDict[Piece, None]


class FairQueue:
    def __init__(self) -> None:
        # No level is ever left empty.
        self._turns: OrderedDict[Caller, OrderedDict[Lane | None, _Pieces]] = OrderedDict()
        self.items = 0  # that may go now
        self.unripe = 0  # that are waiting out a `max_wait`
        self.batches = Batches()

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        """`next_in_line` is for work that has had its turn and came back."""
        piece.call.queued.add(piece)
        if piece.trait is not None and (group := self.batches.add(piece)).limits.max_wait and not next_in_line:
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

    def staging_time(self, running: Flight) -> float:
        """From when the next piece may wait behind `running`, in that worker."""
        piece = self.peek()
        return math.inf if not piece.stageable else 0 if piece.trait is None else staging_time(piece, running)

    def pop(self, idle_workers: int) -> list[Piece]:
        """The next piece, cut to its limit or joined by its batch. Its lane and caller go to the back."""
        piece = self.peek()
        call = piece.call
        self._turns.move_to_end(call.caller)
        self._turns[call.caller].move_to_end(call.lane)
        pieces = [piece] if piece.trait is None else self.batches.take(piece, max(idle_workers, 1))
        for each in pieces:
            self._leave_line(each)
        if len(piece) > piece.limit:
            cut = piece.start + piece.limit
            self.push(Piece(call, cut, piece.stop, piece.limit), next_in_line=True)
            piece.stop = cut
        return pieces

    def remove(self, piece: Piece) -> None:
        if piece.trait is not None:
            self.batches.remove(piece)
        self._leave_line(piece)

    def _line_up(self, piece: Piece, next_in_line: bool) -> None:
        call = piece.call
        lanes = self._turns.get(call.caller)
        if lanes is None:
            lanes = self._turns[call.caller] = OrderedDict()
        pieces = lanes.get(call.lane)
        if pieces is None:
            pieces = lanes[call.lane] = OrderedDict()
        pieces[piece] = None
        if next_in_line:
            pieces.move_to_end(piece, last=False)
        if not piece.stageable:
            lanes.move_to_end(call.lane, last=False)
            self._turns.move_to_end(call.caller, last=False)
        self.items += piece.stop - piece.start

    def _leave_line(self, piece: Piece) -> None:
        call = piece.call
        call.queued.remove(piece)
        if piece.trait is not None and piece in piece.group.unripe:
            del piece.group.unripe[piece]
            self.unripe -= 1
            return
        lanes = self._turns[call.caller]
        del lanes[call.lane][piece]
        if not lanes[call.lane]:
            del lanes[call.lane]
            if not lanes:
                del self._turns[call.caller]
        self.items -= piece.stop - piece.start

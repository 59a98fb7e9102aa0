"""The pool's one queue. Callers take turns, and so do each caller's maps and its single calls."""

from collections import OrderedDict

from gpupool.coordinator.state import Caller, Lane, Piece

_Pieces = OrderedDict[Piece, None]


class FairQueue:
    def __init__(self) -> None:
        # No level is ever left empty.
        self._turns: OrderedDict[Caller, OrderedDict[Lane | None, _Pieces]] = OrderedDict()
        self.items = 0

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        """`next_in_line` is for work that has had its turn and came back."""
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
        call.queued.add(piece)
        self.items += len(piece)

    def peek(self) -> Piece:
        return next(iter(next(iter(next(iter(self._turns.values())).values()))))

    def pop(self) -> Piece:
        """The next piece, cut to its limit. Its lane and caller go to the back."""
        piece = self.peek()
        call = piece.call
        self._turns.move_to_end(call.caller)
        self._turns[call.caller].move_to_end(call.lane)
        self.remove(piece)
        if len(piece) > piece.limit:
            cut = piece.start + piece.limit
            self.push(Piece(call, cut, piece.stop, piece.limit), next_in_line=True)
            piece.stop = cut
        return piece

    def remove(self, piece: Piece) -> None:
        call = piece.call
        lanes = self._turns[call.caller]
        del lanes[call.lane][piece]
        if not lanes[call.lane]:
            del lanes[call.lane]
            if not lanes:
                del self._turns[call.caller]
        call.queued.remove(piece)
        self.items -= len(piece)

"""Calls that must go to one worker, in order: those of `gpupool.pinned`, and the steps of a stream."""

from collections.abc import Iterable

from gpupool.coordinator.state import Piece, Pin, Worker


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

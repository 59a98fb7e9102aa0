"""How short a method's batches can be made for the sake of live calls, without wasting the device. No I/O."""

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
        self._quickest = float("inf")  # batch of any size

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

"""Which calls go in one batch, what follows when a batch fails, and which shapes a device gets to see.

The caller, the coordinator and a worker's own session all pack by these rules. They need no NumPy.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from gpupool.protocol.messages import MAX_CHUNK, BatchKey, BatchSize

Batch = TypeVar("Batch", list[Any], range)

_FIRST_BUDGET = 32.0  # cells of padding, until the costs have been measured
_MEMORY = 0.98  # the share of its weight that a measurement keeps as each later one comes
_WARM_UP = 4  # batches whose times are left out of the fit
_SHORT_SECONDS = 0.01  # the time that a short batch aims at
_MOST_WASTE = 4 / 3  # what a row may cost in a short batch, as a multiple of its cost in a full one
_LEAST_PATIENCE, _MOST_PATIENCE = 16, 1024  # batches that must succeed before a lowered limit is doubled

HELD_BYTES = 256 << 20  # of a map's results that may be ready before its reader reaches them


class Cost:
    """Fits `seconds = fixed + cells * each` to recent batches, where cells are rows times their padded length.

    The fit says how much padding costs less than a separate run. On a GPU `fixed` is large, so padding pays.
    """

    def __init__(self) -> None:
        self._sums = [0.0] * 5  # weighted, of 1, cells, seconds, cells², and cells * seconds
        self._batches = 0
        self._each = 0.0  # seconds for each cell
        self._is_fitted = False  # the batches have varied enough in size to tell the two costs apart
        self._least_a_cell = math.inf  # the fewest seconds for each cell that any batch has taken
        self.padding_budget = _FIRST_BUDGET  # the cells of padding that cost as much as one more batch

    def predict(self, cells: int) -> float:
        """The seconds that a batch will take, or 0 until any has been measured."""
        n, x, y, _, _ = self._sums
        return max(y / n + self._each * (cells - x / n), 0) if n else 0

    def short_rows(self, length: int, most: int) -> int:
        """How many rows of this length make a batch that holds other calls up only briefly, yet wastes little.

        `most` is the rows of a full batch. Until the line is fitted, all the cost is put down to the cells, and every
        other batch is doubled, so that the sizes vary enough for a fit.
        """
        fixed = self.predict(0) if self._is_fitted else 0
        a_row = length * (self._each if self._is_fitted else self._least_a_cell)  # seconds
        if not 0 < a_row < math.inf:
            return most
        most_in_time = int((_SHORT_SECONDS - fixed) / a_row)
        dearest_row = _MOST_WASTE * (fixed / most + a_row)
        least_without_waste = max(fixed / (dearest_row - a_row), 1)
        rows = max(most_in_time, 2 ** math.ceil(math.log2(least_without_waste)))  # a device rounds rows up as well
        return min(rows if self._is_fitted or self._batches % 2 else 2 * rows, most)

    def observe(self, cells: int, seconds: float) -> None:
        """Adds one batch's time to the fit."""
        self._batches += 1
        self._least_a_cell = min(self._least_a_cell, seconds / cells)
        if self._batches <= _WARM_UP:  # a model's first runs are slow, and each worker checks its first batches
            return
        # Noise grows with a batch's time, and would drown `fixed`. So each error counts as a share of that time.
        seconds = max(seconds, 1e-6)
        expected = self.predict(cells) or seconds
        weight = max(seconds, expected) ** -2
        # Quick batches weigh more, so they must fade sooner when the model turns much slower.
        memory = _MEMORY * min(3 * expected / seconds, 1)
        terms = zip(self._sums, (1, cells, seconds, cells * cells, cells * seconds), strict=True)
        n, x, y, xx, xy = self._sums = [memory * old + weight * new for old, new in terms]
        # A least-squares line, with cells as x and seconds as y. Its slope means little unless the cells have varied.
        spread = xx / n - (x / n) ** 2
        if self._batches > _WARM_UP + 8 and spread > (0.05 * x / n) ** 2:
            each = (xy / n - x * y / n**2) / spread
            fixed, self._each = (y - each * x) / n, max(each, 0)
            self._is_fitted = True
            # Padding grows with the square of a batch's rows, so a row is cheapest when the two costs are equal.
            self.padding_budget = max(fixed / each, 0) if each > 0 else float("inf")


class RowLimit:
    """The most rows that one method's batches may have, where larger ones have failed for their size.

    The cause may pass, as when another program frees a GPU's memory. So the limit doubles after 16 batches have
    succeeded. Each further failure doubles that wait, up to 1,024 batches.
    """

    def __init__(self) -> None:
        self.rows = self._lowest = sys.maxsize
        self._patience = _LEAST_PATIENCE
        self._successes_left = 0  # until the limit doubles

    def lower(self, failed_rows: int, error: str) -> str | None:
        """Notes a batch that failed although its halves succeeded. Gives a warning if the limit is lower than ever."""
        rows = (failed_rows + 1) // 2
        if rows < self.rows:
            self.rows, self._successes_left = rows, self._patience
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        if rows >= self._lowest:
            return None
        self._lowest = rows
        return (
            f"{failed_rows} rows failed as one batch but not in halves, so batches have at most {rows} for now: {error}"
        )

    def note_success(self) -> None:
        if self.rows < sys.maxsize:
            self._successes_left -= 1
            if not self._successes_left:
                self.rows, self._successes_left = min(2 * self.rows, sys.maxsize), _LEAST_PATIENCE


def pack(keys: Sequence[BatchKey], anchor: int, room: int, padding_budget: float, floor: int = 0) -> tuple[int, int]:
    """The range of `keys` that makes a batch with `keys[anchor]`. They are sorted by length.

    The batch grows from the anchor, each time by the neighbour that adds less padding. It stops at `room` rows, or when
    its padding would pass the budget, which is what another batch would cost. It takes no key below `floor`.
    """
    low, high, count = anchor, anchor + 1, len(keys)
    rows, longest, padding = keys[anchor].rows, keys[anchor].length, 0
    while high - low < MAX_CHUNK:
        shorter = longer = None  # the padding that each neighbour would add
        if low > floor and rows + keys[low - 1].rows <= room:
            shorter = keys[low - 1].rows * (longest - keys[low - 1].length)
        if high < count and rows + keys[high].rows <= room:
            longer = rows * (keys[high].length - longest)
        if longer is not None and (shorter is None or longer <= shorter) and padding + longer <= padding_budget:
            rows, padding, longest = rows + keys[high].rows, padding + longer, keys[high].length
            high += 1
        elif shorter is not None and padding + shorter <= padding_budget:
            low -= 1
            rows, padding = rows + keys[low].rows, padding + shorter
        else:
            break
    return low, high


def pack_all(keys: Mapping[int, BatchKey], max_batch: int, padding_budget: float) -> list[list[int]]:
    """Packs a window of calls, given by position. Batches come in the order in which a reader needs them."""
    kinds: dict[int, list[int]] = {}
    for position in sorted(keys, key=lambda position: keys[position].length):
        kinds.setdefault(keys[position].kind, []).append(position)
    batches = []
    for positions in kinds.values():
        ordered, stop = [keys[position] for position in positions], 0
        while stop < len(positions):
            start, stop = pack(ordered, stop, max_batch, padding_budget, floor=stop)
            batches.append(positions[start:stop])
    return sorted(batches, key=min)


def size_of(keys: Sequence[BatchKey]) -> BatchSize:
    """The size of the batch that holds these calls, the longest of which is the last."""
    rows = sum([key.rows for key in keys])
    cells = rows * keys[-1].length
    return BatchSize(len(keys), rows, cells, cells - sum([key.rows * key.length for key in keys]))


def halves(batch: Batch) -> tuple[Batch, Batch]:
    """Halves a batch that failed. Each half is tried, and so on until the bad call fails alone."""
    return batch[: len(batch) // 2], batch[len(batch) // 2 :]


def row_bucket(rows: int, max_batch: int) -> int:
    """Rounds up to 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, but not past `max_batch`. The CPU needs no buckets."""
    return min(_round_up(rows, least_step=4), max(rows, max_batch))


def length_bucket(length: int) -> int:
    """Rounds up to 16, 24, 32, 48, 64 and so on. A length of 1 stays, as it is usually a decoder's one token."""
    return length if length == 1 else _round_up(max(length, 16), least_step=8)


def _round_up(size: int, least_step: int) -> int:
    """Rounds up to a power of two or to three quarters of one. That keeps shapes few, and the waste under a third."""
    power = 1 << (size - 1).bit_length()
    step = power // 4
    return 3 * step if size <= 3 * step and step >= least_step else power

"""Learns what a model's batches cost, and so how much padding is cheaper than another batch."""

_FIRST_BUDGET = 32.0  # cells of padding, until the costs have been measured
_MEMORY = 0.98
_WARM_UP = 4


class Cost:
    """Fits `seconds = fixed + cells * each` to recent batches. On a GPU `fixed` is large, so padding pays."""

    def __init__(self) -> None:
        self._sums = [0.0] * 5  # weighted, of 1, cells, seconds, cells², and cells * seconds
        self._batches = 0
        self._each = 0.0
        self.padding_budget = _FIRST_BUDGET

    def predict(self, cells: int) -> float:
        n, x, y, _, _ = self._sums
        return max(y / n + self._each * (cells - x / n), 0) if n else 0

    def observe(self, cells: int, seconds: float) -> None:
        self._batches += 1
        if self._batches <= _WARM_UP:  # a model's first runs are slow, and each worker checks its first batches
            return
        # Noise grows with a batch's time, and would drown `fixed` if the error were not measured as a share of it.
        seconds = max(seconds, 1e-6)
        expected = self.predict(cells) or seconds
        weight = max(seconds, expected) ** -2
        # Quick batches weigh more, so they must fade sooner when the model turns much slower.
        memory = _MEMORY * min(3 * expected / seconds, 1)
        terms = zip(self._sums, (1, cells, seconds, cells * cells, cells * seconds), strict=True)
        n, x, y, xx, xy = self._sums = [memory * old + weight * new for old, new in terms]
        spread = xx / n - (x / n) ** 2
        if self._batches > _WARM_UP + 8 and spread > (0.05 * x / n) ** 2:
            each = (xy / n - x * y / n**2) / spread
            fixed, self._each = (y - each * x) / n, max(each, 0)
            # Padding grows with the square of a batch's rows, so a row is cheapest when the two costs are equal.
            self.padding_budget = max(fixed / each, 0) if each > 0 else float("inf")

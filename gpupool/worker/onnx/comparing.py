"""Tells whether a faster way of running a model gave the same answers as the plain way, but for rounding.

Rounding changes with shapes, and is large beside a value that happens to lie near zero. So a value is judged by the
usual size of its column, which is the values that share its index on one axis. Box coordinates in the hundreds then
excuse nothing in the scores beside them.

A value may differ by its own size times the *precision*, and by ten times the precision of its column's median size,
taken over this call and a few recent ones. The latter is 0.1% on the CPU, 3% on a GPU and 10% for float16. A value may
also differ by four times the rounding that is seen elsewhere in its output, up to 0.0004, 0.012 and 0.04 in those three
cases. That excuses a column which is tiny beside the others, as in a softmax.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.batching.layout import WHOLE, Axes

# GPUs multiply float32 matrices in TF32, which is little finer than float16.
_CPU_PRECISION, _GPU_PRECISION, _FLOAT16_PRECISION = 1e-4, 3e-3, 1e-2
_MOST_RECENT_CELLS = 32
_MOST_RECENT_VALUES = 1 << 18  # of one output


class Columns:
    """A few recent answers for one list of outputs. They show each column's usual size, as one row cannot."""

    def __init__(self, axes: list[Axes]) -> None:
        self.axes = axes  # of each output
        self._recent: dict[int, NDArray[Any]] = {}  # the latest cells, by the output's place in the list

    def note(self, outputs: Sequence[NDArray[Any]]) -> None:
        """Adds one call's outputs, which must have no padding."""
        for place, array in enumerate(outputs):
            if array.dtype.kind == "f" and array.size:
                table = self.table(place, array)
                count = min(_MOST_RECENT_CELLS, _MOST_RECENT_VALUES // table[0].size)
                self._recent[place] = table[:count].copy()

    def cells(self, place: int, array: NDArray[Any]) -> NDArray[Any]:
        """An output with its rows and padded axes joined into one first axis. The other axes have its columns."""
        varying = [axis for axis, kind in enumerate(self.axes[place]) if kind != WHOLE]
        moved = np.moveaxis(array, varying, range(len(varying)))
        return moved.reshape(-1, *moved.shape[len(varying) :])

    def table(self, place: int, array: NDArray[Any]) -> NDArray[Any]:
        """The cells of an output, and then the recent ones that have the same columns."""
        cells, recent = self.cells(place, array), self._recent.get(place)
        return cells if recent is None or recent.shape[1:] != cells.shape[1:] else np.concatenate([cells, recent])


def difference(got: Sequence[Any], expected: Sequence[Any], on_cpu: bool, columns: Columns | None = None) -> str | None:
    """Says how two lists of outputs differ, or gives None if it is only by rounding."""
    usual_precision = _CPU_PRECISION if on_cpu else _GPU_PRECISION
    for place, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if ours.shape != theirs.shape:
            return f"output {place} has the shape {ours.shape}, not {theirs.shape}"
        if np.array_equal(ours, theirs):
            continue
        if theirs.dtype.kind != "f":
            return f"output {place} has other values"
        if columns is None:
            ours, table = np.atleast_1d(ours), np.atleast_1d(theirs)
        else:
            ours, table = columns.cells(place, ours), columns.table(place, theirs)
        precision = _FLOAT16_PRECISION if theirs.dtype == np.float16 else usual_precision
        if gap := _widest_wrong_gap(ours, table, precision):
            return f"output {place} differs by up to {gap:.3g}"
    return None


def _widest_wrong_gap(ours: NDArray[Any], table: NDArray[Any], precision: float) -> float:
    """The widest gap between `ours` and the table's first rows that rounding does not explain, or else 0."""
    gaps = _gaps(ours, table[: len(ours)])
    sizes = np.abs(np.nan_to_num(table.astype(gaps.dtype), posinf=0, neginf=0))
    excess = gaps - precision * sizes[: len(ours)]  # the part of each gap that is not yet explained
    # The rounding seen elsewhere counts only up to that of a value of 1, so a masked score of -1e9 excuses nothing.
    most = precision * min(float(sizes.max()), 1)
    rounding_seen = gaps[excess <= 0].max(initial=0)
    excess -= 4 * np.clip(rounding_seen, most / 400, most)
    doubtful = np.nonzero(excess > 0)
    if not doubtful[0].size:
        return 0
    # A value has a column on each axis. Its scale is the least of their medians and that of the whole table.
    scales = _medians(sizes.reshape(1, -1))
    for axis in range(1, sizes.ndim):
        indices, places = np.unique(doubtful[axis], return_inverse=True)
        its_columns = np.moveaxis(sizes, axis, 0)[indices].reshape(len(indices), -1)
        scales = np.minimum(scales, _medians(its_columns)[places])
    is_wrong = excess[doubtful] > 10 * precision * scales
    return float(gaps[doubtful][is_wrong].max(initial=0))


def _medians(sizes: NDArray[Any]) -> NDArray[Any]:
    """For each row, the median of its values that are not 0. Where two are in the middle, the larger is taken."""
    middles = sizes.shape[1] - 1 - np.maximum(np.count_nonzero(sizes, axis=1) - 1, 0) // 2
    return np.asarray(np.sort(sizes)[np.arange(len(sizes)), middles])


def _gaps(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[Any]:
    """How far apart each pair of floats is. NaN equals NaN, and is infinitely far from any number."""
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(np.subtract(ours, theirs, dtype=np.promote_types(theirs.dtype, np.float32)))
    is_equal = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.where(is_equal, 0, np.where(np.isnan(gaps), np.inf, gaps))


def distance(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    """The widest gap between two arrays of one shape. It is infinite if they differ and are not floats."""
    if np.array_equal(ours, theirs):
        return 0.0
    return float(_gaps(ours, theirs).max()) if theirs.dtype.kind == "f" else math.inf

"""Merges the arrays of several calls into one batch, and cuts a batch apart again."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.batching.layout import ROWS, WHOLE, Axes, Layout, Sizes
from gpupool.values.payloads import Merged

Empty = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]  # like np.empty

_ALL = slice(None)


def merge(
    layout: Layout, feeds: Sequence[Mapping[str, Any]], sizes: Sequence[Sizes], totals: Sizes, empty: Empty
) -> dict[str, NDArray[Any]]:
    """One feed with the sizes `totals`, written straight into memory from `empty`. The feeds are of one kind.

    Rows beyond the calls' own repeat the first, as a row of padding alone need not be a valid input.
    """
    alike, call, row = [], 0, 0  # neighbours of equal sizes are copied in one go
    for size, same in groupby(sizes):
        count = len(list(same))
        alike.append((slice(call, call + count), slice(row, row + count * size[ROWS]), size))
        call, row = call + count, row + count * size[ROWS]
    regions: dict[Axes, list[tuple[slice, ...]]] = {}  # where each of those goes, in inputs with the same axes
    merged = {name: feeds[0][name] for name in layout.shared}
    for name, axes in layout.inputs.items():
        arrays = [feed[name] for feed in feeds]
        shape = tuple([n if axis == WHOLE else totals[axis] for axis, n in zip(axes, arrays[0].shape, strict=True)])
        batch = merged[name] = empty(shape, arrays[0].dtype)
        if any(arrays[calls.start].shape[1:] != shape[1:] for calls, _, _ in alike):
            batch[:row] = layout.fills[name]
        if axes not in regions:
            regions[axes] = [(rows, *_trims(axes[1:], size)) for _, rows, size in alike]
        for (calls, _, _), region in zip(alike, regions[axes], strict=True):
            if calls.stop - calls.start == 1:  # which is several times as quick
                batch[region] = arrays[calls.start]
            else:
                np.concatenate(arrays[calls], out=batch[region])
        batch[row:] = batch[:1]
    return merged


def cut(merged: Merged, places: Sequence[int] | None = None) -> list[list[NDArray[Any]]]:
    """The arrays of each call, or of the calls at `places`. They are views of the batch."""
    sizes = merged.sizes
    starts = [0, *accumulate([size[ROWS] for size in sizes])]
    places = range(len(sizes)) if places is None else places
    columns = []
    array: Any
    for array, axes in zip(merged.arrays, merged.axes, strict=True):
        if ROWS not in axes:  # a shared input
            columns.append([array] * len(places))
            continue
        row_axis = axes.index(ROWS)
        before = {size: _trims(axes[:row_axis], size) for size in {sizes[place] for place in places}}
        after = {size: _trims(axes[row_axis + 1 :], size) for size in before}
        columns.append([array[*before[sizes[n]], starts[n] : starts[n + 1], *after[sizes[n]]] for n in places])
    return list(map(list, zip(*columns, strict=True)))


def cut_copies(merged: Merged, places: Sequence[int] | None = None) -> list[list[NDArray[Any]]]:
    """Like `cut`, but keeping one call's arrays keeps nothing else of the batch alive."""
    return [[view.copy() for view in views] for views in cut(merged, places)]


def _trims(axes: Axes, size: Sizes) -> list[slice]:
    """The slices that leave out the padding of a call with these sizes."""
    return [_ALL if axis == WHOLE else slice(size[axis]) for axis in axes]

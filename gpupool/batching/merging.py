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
    """Merges feeds of one kind into a feed with the sizes `totals`, written straight into memory from `empty`.

    Any rows beyond the calls' own repeat the first row, as a row of padding alone need not be a valid input.
    """
    # Neighbouring calls of equal sizes are copied in one go. Each such group has its calls, its rows and their size.
    groups = []
    call = row = 0
    for size, same in groupby(sizes):
        count = len(list(same))
        groups.append((slice(call, call + count), slice(row, row + count * size[ROWS]), size))
        call, row = call + count, row + count * size[ROWS]
    regions: dict[Axes, list[tuple[slice, ...]]] = {}  # where each group goes, in any input with these axes
    merged = {name: feeds[0][name] for name in layout.shared}
    for name, axes in layout.inputs.items():
        arrays = [feed[name] for feed in feeds]
        shape = tuple([n if axis == WHOLE else totals[axis] for axis, n in zip(axes, arrays[0].shape, strict=True)])
        batch = merged[name] = empty(shape, arrays[0].dtype)
        if any(arrays[calls.start].shape[1:] != shape[1:] for calls, _, _ in groups):
            batch[:row] = layout.fills[name]
        if axes not in regions:
            regions[axes] = [(rows, *_trims(axes[1:], size)) for _, rows, size in groups]
        for (calls, _, _), region in zip(groups, regions[axes], strict=True):
            if calls.stop - calls.start == 1:  # assigning is several times as quick as concatenating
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
    columns = []  # for each array, the part of it that each call has
    array: Any
    for array, axes in zip(merged.arrays, merged.axes, strict=True):
        if ROWS not in axes:  # a shared input
            columns.append([array] * len(places))
            continue
        row_axis = axes.index(ROWS)
        # The slices for the axes before and after the rows, worked out once for each size.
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

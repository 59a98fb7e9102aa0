"""Tells whether a faster way of running a model gave the same answers as the plain way."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def difference(got: Sequence[Any], expected: Sequence[Any], on_cpu: bool) -> str | None:
    """Says how two lists of outputs differ, or gives None if it is only by rounding, which changes with shapes."""
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if ours.shape != theirs.shape:
            return f"output {position} has the shape {ours.shape}, not {theirs.shape}"
        if theirs.dtype.kind != "f":
            if not np.array_equal(ours, theirs):
                return f"output {position} has other values"
            continue
        # GPUs multiply float32 matrices in TF32, which is no finer than float16.
        precision = 1e-2 if theirs.dtype == np.float16 else 1e-4 if on_cpu else 3e-3
        finite = np.abs(theirs[np.isfinite(theirs)])
        # Not the largest value: one -1e9 that marks a masked score would excuse any error in the rest.
        scale = float(np.median(finite[finite > 0])) if finite.any() else 1.0
        if not np.allclose(ours, theirs, rtol=precision, atol=10 * precision * scale, equal_nan=True):
            return f"output {position} differs by up to {np.nanmax(np.abs(ours - theirs)):.3g}"
    return None


def distance(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    """The widest gap between two arrays of one shape. It is 0 only if they are equal, and labels are never near."""
    if theirs.dtype.kind != "f":
        return 0.0 if np.array_equal(ours, theirs) else math.inf
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    gaps = np.abs(ours[differs].astype(float) - theirs[differs])
    return math.inf if np.isnan(gaps).any() else float(gaps.max(initial=0))

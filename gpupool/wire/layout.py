"""Which of a model's axes are rows and which may be padded. Callers use it to say which calls can merge."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupool.wire.messages import Trait


@dataclass(frozen=True)
class OutputLayout:
    row_axis: int
    trimmed: dict[int, str]  # the padded dimension that each of these axes is
    survives_padding: bool


@dataclass(frozen=True)
class Layout:
    # For each input that has rows, its other axes: the name of a padded dimension, or None for one that must match.
    inputs: dict[str, list[str | None]]
    shared: list[str]
    outputs: dict[str, OutputLayout | None]  # None where its rows cannot be told apart

    def padded_sizes(self, feed: Mapping[str, Any]) -> dict[str, int] | None:
        """None if the call's inputs disagree. Padding would hide that mistake."""
        sizes: dict[str, int] = {}
        for name, axes in self.inputs.items():
            for dimension, size in zip(axes, feed[name].shape[1:], strict=True):
                if dimension is not None and sizes.setdefault(dimension, size) != size:
                    return None
        return sizes

    def trait(self, output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> Trait | None:
        """Calls with equal keys can merge. None is for one that must run alone, and so get its own error."""
        outputs = [self.outputs.get(name) for name in output_names or self.outputs]
        if None in outputs or len(feed) != len(self.inputs) + len(self.shared):
            return None
        pads = all(output and output.survives_padding for output in outputs)
        key: list[object] = [list(output_names or ())]
        rows = set()
        for name, axes in self.inputs.items():
            array = feed.get(name)
            if type(array) is not np.ndarray or array.ndim != len(axes) + 1 or not array.size:
                return None
            rows.add(len(array))
            key += array.dtype.str, [0 if pads and axis else n for axis, n in zip(axes, array.shape[1:], strict=True)]
        for name in self.shared:
            if type(array := feed.get(name)) is not np.ndarray:
                return None
            key += array.dtype.str, array.shape, array.tolist() if array.dtype.hasobject else _digest(array.tobytes())
        sizes = self.padded_sizes(feed)
        if len(rows) != 1 or sizes is None:
            return None
        return _digest(repr(key).encode()), rows.pop(), math.prod(sizes.values())


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1

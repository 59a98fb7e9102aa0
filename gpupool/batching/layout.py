"""Which of a model's axes are rows and which may be padded, as read from its named dimensions.

A worker plans the layout, or says why there is none. Callers use it to say which calls can merge.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupool.batching.options import Batching
from gpupool.model.interface import NodeArg, Signature
from gpupool.protocol.messages import Trait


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


def plan_layout(signature: Signature, batching: Batching, warn: Callable[[str], None]) -> Layout:
    names, pad = [each.name for each in signature.inputs], batching.pad or {}
    for option, given in (("pad", pad), ("shared", batching.shared)):
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"{option} names {unknown[0]!r}, but the model's inputs are {names}")
    inputs = [each for each in signature.inputs if each.name not in batching.shared]
    if not inputs or pad.keys() & set(batching.shared):
        raise ValueError("a shared input cannot be padded, and at least one input must not be shared")
    for each in inputs:
        if not each.type.startswith("tensor(") or not each.shape or isinstance(each.shape[0], int):
            raise refusal(
                f"its input {each.name!r} ({each.type}, {each.shape}) has no batch axis. If that input is a "
                f"setting for the whole call, pass Batching(shared=[{each.name!r}])"
            )
    rows = _names(each.shape[0] for each in inputs)
    others = _names(size for each in signature.inputs for size in each.shape[each in inputs :])
    if rows & others:
        raise refusal(f"its batch dimension {min(rows & others)!r} is also another axis of an input")
    for each in inputs:
        if each.name in pad and not _names(each.shape[1:]):
            raise ValueError(f"input {each.name!r} ({each.shape}) has no named dimension to pad")
    # A dimension can be padded only where every input that has it has a fill value.
    padded = others - _names(size for each in signature.inputs if each.name not in pad for size in each.shape)
    if pad and not padded:
        missing = [each.name for each in signature.inputs if each.name not in pad and _names(each.shape) & others]
        warn(f"calls of different lengths will not be padded, as pad has no fill value for {missing}")

    plans = {each.name: _plan_output(each, rows, others, padded) for each in signature.outputs}
    reasons = [plan for plan in plans.values() if isinstance(plan, str)]
    if len(reasons) == len(plans):
        raise refusal(reasons[0])
    if reasons:
        warn(f"calls that ask for these outputs will run singly: {'; '.join(reasons[:3])}")
    return Layout(
        {
            each.name: [size if isinstance(size, str) and size in padded else None for size in each.shape[1:]]
            for each in inputs
        },
        sorted(batching.shared),
        {name: None if isinstance(plan, str) else plan for name, plan in plans.items()},
    )


def refusal(reason: str) -> ValueError:
    return ValueError(f"this model cannot be batched: {reason}. Otherwise, leave `batching` out.")


def _plan_output(output: NodeArg, rows: set[str], others: set[str], padded: set[str]) -> OutputLayout | str:
    row_axes = [axis for axis, size in enumerate(output.shape) if size in rows]
    if not output.type.startswith("tensor(") or len(row_axes) != 1:
        return f"its output {output.name!r} ({output.type}, {output.shape}) has no one axis named as the inputs' rows"
    trimmed, survives_padding = {}, True
    for axis, size in enumerate(output.shape):
        if isinstance(size, str) and size in padded:
            trimmed[axis] = size
        elif axis != row_axes[0] and not isinstance(size, int) and size not in others:
            terms = set(re.findall(r"[A-Za-z_]\w*", size or "")) - {"floor", "ceil", "ceiling"}
            if not terms or not terms <= others:  # such as "length / 2"
                return (
                    f"axis {axis} of its output {output.name!r} ({output.shape}) does not follow from the inputs' "
                    "shapes, so a row's own size along it is unknown"
                )
            survives_padding &= not terms & padded
    return OutputLayout(row_axes[0], trimmed, survives_padding)


def _names(sizes: Iterable[int | str | None]) -> set[str]:
    return {size for size in sizes if isinstance(size, str)}

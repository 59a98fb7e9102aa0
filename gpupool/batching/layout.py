"""Which of a model's axes are rows and which may be padded, as read from its named dimensions.

A worker plans the layout, or says why there is none. Callers use it to say which calls can merge.
"""

import hashlib
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpupool.batching.options import Batching
from gpupool.model.interface import NodeArg, Signature
from gpupool.protocol.messages import BatchKey
from gpupool.values.payloads import Outline, outline_of

# A call's sizes are its rows, and then its length in each dimension that may be padded.
Sizes = tuple[int, ...]
# Each axis of an array has one of its call's sizes, given by place, or is the same in every call of a batch.
Axes = tuple[int, ...]
ROWS, WHOLE = 0, -1

_MOST_FORMS = 4096


@dataclass(frozen=True)
class OutputLayout:
    axes: Axes
    survives_padding: bool  # none of its other axes grows with a padded dimension


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Axes]  # those that have rows
    shared: list[str]  # those that have none
    fills: dict[str, Any]
    outputs: dict[str, OutputLayout | None]  # None where its rows cannot be told apart

    def axes_of(self, input_names: Iterable[str]) -> list[Axes]:
        return [self.inputs.get(name, ()) for name in input_names]

    def can_pad(self, output_names: Sequence[str] | None) -> bool:
        return all(
            (output := self.outputs.get(name)) and output.survives_padding for name in output_names or self.outputs
        )


class Form(NamedTuple):
    """What batching needs to know of one call."""

    key: BatchKey
    sizes: Sizes
    size: int  # in bytes
    is_numeric: bool


class Forms:
    """Finds the form of each call to one session. It follows from names, dtypes and shapes, which recur."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._known: dict[object, Form | None] = {}

    def of(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any], outline: Outline | None = None
    ) -> Form | None:
        """None is for a call that must run alone, and so get its own error."""
        outline = outline or outline_of(output_names, feed)
        if outline is None:
            return None
        try:
            form = self._known[outline]
        except KeyError:
            if len(self._known) >= _MOST_FORMS:
                self._known.clear()
            form = self._known[outline] = self._work_out(output_names, feed)
        if form is None or not self.layout.shared:
            return form
        shared = [feed[name] for name in self.layout.shared]
        values = [each.tolist() if each.dtype.hasobject else _digest(each.tobytes()) for each in shared]
        return form._replace(key=form.key._replace(kind=_digest(repr((form.key.kind, values)).encode())))

    def _work_out(self, output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> Form | None:
        layout = self.layout
        outputs = [layout.outputs.get(name) for name in output_names or layout.outputs]
        if None in outputs or feed.keys() != {*layout.inputs, *layout.shared}:
            return None
        free = range(ROWS, sys.maxsize if layout.can_pad(output_names) else ROWS + 1)  # sizes that may differ
        kind: list[object] = [list(output_names or ()), [(feed[n].dtype.str, feed[n].shape) for n in layout.shared]]
        sizes: dict[int, int] = {}
        for name, axes in layout.inputs.items():
            array = feed[name]
            if array.ndim != len(axes) or not array.size:
                return None
            pairs = list(zip(axes, array.shape, strict=True))
            if any(axis != WHOLE and sizes.setdefault(axis, size) != size for axis, size in pairs):
                return None  # its inputs disagree, and padding would hide that mistake
            kind += array.dtype.str, [0 if axis in free else size for axis, size in pairs]
        rows, *lengths = (sizes[axis] for axis in range(len(sizes)))
        key = BatchKey(_digest(repr(kind).encode()), rows, math.prod(lengths))
        size, is_numeric = (
            sum(each.nbytes for each in feed.values()),
            all(each.dtype.kind in "fiub" for each in feed.values()),
        )
        return Form(key, (rows, *lengths), size, is_numeric)


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1


class Unbatchable(Exception):
    """Says why a model must run singly. It is no mistake of the user's, so it never reaches one."""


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
            raise Unbatchable(
                f"its input {each.name!r} ({each.type}, {each.shape}) has no batch axis. If that input is a "
                f"setting for the whole call, pass Batching(shared=[{each.name!r}])"
            )
    rows = _names(each.shape[0] for each in inputs)
    others = _names(size for each in signature.inputs for size in each.shape[each in inputs :])
    if rows & others:
        raise Unbatchable(f"its batch dimension {min(rows & others)!r} is also another axis of an input")
    for each in inputs:
        if each.name in pad and not _names(each.shape[1:]):
            raise ValueError(f"input {each.name!r} ({each.shape}) has no named dimension to pad")
    # A dimension can be padded only where every input that has it has a fill value.
    padded = others - _names(size for each in signature.inputs if each.name not in pad for size in each.shape)
    if pad and not padded:
        missing = [each.name for each in signature.inputs if each.name not in pad and _names(each.shape) & others]
        warn(f"calls of different lengths will not be padded, as pad has no fill value for {missing}")

    places: dict[object, int] = dict.fromkeys(rows, ROWS) | {name: n for n, name in enumerate(sorted(padded), ROWS + 1)}
    plans = {each.name: _plan_output(each, rows, others, places) for each in signature.outputs}
    reasons = [plan for plan in plans.values() if isinstance(plan, str)]
    if len(reasons) == len(plans):
        raise Unbatchable(reasons[0])
    if reasons:
        warn(f"calls that ask for these outputs will run singly: {'; '.join(reasons[:3])}")
    return Layout(
        {each.name: (ROWS, *(places.get(size, WHOLE) for size in each.shape[1:])) for each in inputs},
        sorted(batching.shared),
        {name: np.asarray(fill).tolist() for name, fill in pad.items()},
        {name: None if isinstance(plan, str) else plan for name, plan in plans.items()},
    )


def _plan_output(output: NodeArg, rows: set[str], others: set[str], places: dict[object, int]) -> OutputLayout | str:
    row_axes = [axis for axis, size in enumerate(output.shape) if size in rows]
    if not output.type.startswith("tensor(") or len(row_axes) != 1:
        return f"its output {output.name!r} ({output.type}, {output.shape}) has no one axis named as the inputs' rows"
    survives_padding = True
    for axis, size in enumerate(output.shape):
        if axis != row_axes[0] and not isinstance(size, int) and size not in others:
            terms = set(re.findall(r"[A-Za-z_]\w*", size or "")) - {"floor", "ceil", "ceiling"}
            if not terms or not terms <= others:  # such as "length / 2"
                return (
                    f"axis {axis} of its output {output.name!r} ({output.shape}) does not follow from the inputs' "
                    "shapes, so a row's own size along it is unknown"
                )
            survives_padding &= not terms & places.keys()
    return OutputLayout(tuple(places.get(size, WHOLE) for size in output.shape), survives_padding)


def _names(sizes: Iterable[int | str | None]) -> set[str]:
    return {size for size in sizes if isinstance(size, str)}

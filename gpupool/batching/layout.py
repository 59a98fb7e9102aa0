"""Which of a model's axes are rows and which may be padded, as read from its dimensions and its graph.

A worker plans the layout at load, or says why there is none. Callers use the layout to say which calls can merge: those
with the same output names, dtypes, shared inputs and unpadded dimensions.

The plan refuses what the model's signature and graph show to be unsafe: `_why_singly` and `_why_unpadded` have the
rules. The worker then proves the rest by running the model.
"""

import hashlib
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpupool.batching.options import Batching, UnaskedBatching
from gpupool.batching.packing import length_bucket, row_bucket
from gpupool.model.interface import NodeArg, Signature, element_dtype
from gpupool.model.structure import Fact, Facts, Shape, read_structure
from gpupool.protocol.messages import BatchKey
from gpupool.values.payloads import Outline, outline_of

# A call's sizes are its rows, and then its length in each dimension that may be padded.
Sizes = tuple[int, ...]
# For each axis of an array, the index in `Sizes` that gives its size, or WHOLE if all calls of a batch agree on it.
Axes = tuple[int, ...]
ROWS, WHOLE = 0, -1

_MOST_FORMS = 4096
_OF_AN_UNREADABLE_GRAPH: Facts = dict.fromkeys([Fact.OPAQUE, Fact.UNSHOWN, Fact.STRIDED], "unreadable .ort graph")


@dataclass(frozen=True)
class OutputLayout:
    """What is known at load of an output whose rows can be told apart."""

    axes: Axes  # as far as the model names them; a worker finds the axis of rows by running it
    survives_padding: bool  # nothing that is known at load speaks against padding it
    is_label: bool  # it changes in steps, as a class index does, and so can match by luck


@dataclass(frozen=True)
class Layout:
    """How the inputs of a model's calls are merged, and how its outputs are cut apart."""

    inputs: dict[str, Axes]  # the axes of each input that has rows
    shared: list[str]  # the inputs that have none
    fills: dict[str, Any]  # the value that each input is padded with
    outputs: dict[str, OutputLayout | None]  # None where its rows cannot be told apart
    largest_bucket: int | None = None  # on a device, the most rows that a batch is rounded up to

    def axes_of(self, input_names: Iterable[str]) -> list[Axes]:
        return [self.inputs.get(name, ()) for name in input_names]

    def can_pad(self, output_names: Sequence[str] | None) -> bool:
        outputs = map(self.outputs.get, output_names or self.outputs)
        return all(output is not None and output.survives_padding for output in outputs)

    def totals(self, sizes: Sequence[Sizes], may_pad: bool) -> Sizes:
        """The sizes at which calls run as one. A device gets a bucket, as it makes a slow plan for each new shape."""
        rows, *lengths = exact = totals_of(sizes)
        if self.largest_bucket is None:
            return exact
        return row_bucket(rows, self.largest_bucket), *(map(length_bucket, lengths) if may_pad else lengths)


def totals_of(sizes: Sequence[Sizes]) -> Sizes:
    """The sizes of the smallest batch that holds these calls."""
    if len(sizes) == 1:
        return sizes[0]
    rows, *lengths = zip(*sizes, strict=True)
    return sum(rows), *map(max, lengths)


class Form(NamedTuple):
    """What batching needs to know of one call."""

    key: BatchKey  # says which calls it can merge with
    sizes: Sizes
    size: int  # in bytes
    is_numeric: bool  # all of its inputs hold numbers or booleans


class Forms:
    """Finds the form of each call to one session. Forms are cached, as they follow from names, dtypes and shapes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._known: dict[object, Form | None] = {}

    def of(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any], outline: Outline | None = None
    ) -> Form | None:
        """The form of a call, or None if it must run alone, as a faulty one must to get its own error."""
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
        # Calls merge only if their shared inputs have equal values, so those become part of the key.
        shared = [feed[name] for name in self.layout.shared]
        values = [each.tolist() if each.dtype.hasobject else kind_of(each.tobytes()) for each in shared]
        return form._replace(key=form.key._replace(kind=kind_of(repr((form.key.kind, values)).encode())))

    def _work_out(self, output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> Form | None:
        layout = self.layout
        outputs = [layout.outputs.get(name) for name in output_names or layout.outputs]
        if None in outputs or feed.keys() != {*layout.inputs, *layout.shared}:
            return None
        can_pad = layout.can_pad(output_names)
        # All that calls must have in common to merge. A size that may differ between them is written as 0.
        kind: list[object] = [list(output_names or ()), [(feed[n].dtype.str, feed[n].shape) for n in layout.shared]]
        sizes: dict[int, int] = {}  # by their index in `Sizes`
        for name, axes in layout.inputs.items():
            array = feed[name]
            if array.ndim != len(axes) or not array.size:
                return None
            kind.append(array.dtype.str)
            for axis, size in zip(axes, array.shape, strict=True):
                if axis != WHOLE and sizes.setdefault(axis, size) != size:
                    return None  # the call's inputs disagree, and padding would hide that mistake
                may_differ = axis == ROWS or (can_pad and axis != WHOLE)
                kind.append(0 if may_differ else size)
        rows, *lengths = (sizes[axis] for axis in range(len(sizes)))
        key = BatchKey(kind_of(repr(kind).encode()), rows, math.prod(lengths))
        size = sum(each.nbytes for each in feed.values())
        is_numeric = all(each.dtype.kind in "fiub" for each in feed.values())
        return Form(key, (rows, *lengths), size, is_numeric)


def kind_of(data: bytes) -> int:
    """A number that stands for what calls must have in common, as a `BatchKey` holds it."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1


class Unbatchable(Exception):
    """A model's calls must run singly, and the message says why. The user gets that as a warning, not an error."""


def plan_layout(
    model: str | bytes, signature: Signature, batching: Batching, on_cpu: bool, warn: Callable[[str], None]
) -> Layout:
    """Plans a model's layout. It raises `ValueError` for a wrong option, and `Unbatchable` for an unfit model."""
    shapes = {each.name: _named_shape(each) for each in signature.inputs}
    pad = batching.pad or {}
    _check_options(shapes, batching)
    inputs = {name: shape for name, shape in shapes.items() if name not in batching.shared}
    for each in signature.inputs:
        if each.name in inputs and not (each.type.startswith("tensor(") and _names(shapes[each.name][:1])):
            raise Unbatchable(
                f"its input {each.name!r} ({each.type}, {each.shape}) has no batch axis. If that input is a "
                f"setting for the whole call, pass Batching(shared=[{each.name!r}])"
            )
    # The names of the batch dimension, and of every other dimension of the inputs.
    rows = _names(shape[0] for shape in inputs.values())
    others = _names(size for name, shape in shapes.items() for size in (shape[1:] if name in inputs else shape))
    if rows & others:
        raise Unbatchable(f"its batch dimension {min(rows & others)!r} is also another axis of an input")
    # A dimension can be padded only where every input that has it has a fill value.
    padded = others - _names(size for name, shape in shapes.items() if name not in pad for size in shape)
    if pad and not padded:
        missing = [name for name, shape in shapes.items() if name not in pad and _names(shape) & others]
        warn(f"calls of different lengths will not be padded, as pad has no fill value for {missing}")

    places: dict[object, int] = dict.fromkeys(rows, ROWS)  # for each dimension's name, its index in `Sizes`
    places.update({name: index for index, name in enumerate(sorted(padded), ROWS + 1)})
    outputs: dict[str, OutputLayout | None] = dict.fromkeys(each.name for each in signature.outputs)
    # The outputs that a job asks for, if its user has not asked for batches.
    unasked = (batching.outputs or outputs) if isinstance(batching, UnaskedBatching) else ()
    structure = read_structure(model, shapes, inputs, padded, unasked)
    singly, unpadded = [], []  # the reasons, for each output that cannot be batched or cannot be padded
    for each in signature.outputs:
        found = structure.get(each.name, _OF_AN_UNREADABLE_GRAPH)
        axes = tuple(places.get(size, WHOLE) for size in each.shape)
        unexplained = _unexplained(each, rows, others)
        is_label = Fact.STEPPED in found or getattr(element_dtype(each.type), "kind", None) != "f"
        if reason := _why_singly(each, found, is_label, axes, unexplained):
            singly.append(reason)
            continue
        if is_label and Fact.UNSHOWN in found and each.name in unasked:
            raise Unbatchable(
                f"its output {each.name!r} is a label, and its {found[Fact.UNSHOWN]} is not known to work row by row; "
                "to batch it all the same, pass --batch"
            )
        if padded and (reason := _why_unpadded(each, found, is_label, unexplained, places)):
            unpadded.append(reason)
        outputs[each.name] = OutputLayout(axes, not reason, is_label)
    if not any(outputs.values()):
        raise Unbatchable(singly[0])
    for reasons, fate in ((singly, "run singly"), (unpadded, "not be padded")):
        if reasons:
            warn(f"calls that ask for these outputs will {fate}: {'; '.join(reasons[:3])}")
    return Layout(
        {name: (ROWS, *(places.get(size, WHOLE) for size in shape[1:])) for name, shape in inputs.items()},
        sorted(batching.shared),
        {name: np.asarray(fill).tolist() for name, fill in pad.items()},
        outputs,
        None if on_cpu else int(batching.max_batch),
    )


def _check_options(shapes: Mapping[str, Shape], batching: Batching) -> None:
    pad = batching.pad or {}
    for option, given in (("pad", pad), ("shared", batching.shared)):
        if unknown := [name for name in given if name not in shapes]:
            raise ValueError(f"{option} names {unknown[0]!r}, but the model's inputs are {list(shapes)}")
    if shapes.keys() <= set(batching.shared) or pad.keys() & set(batching.shared):
        raise ValueError("a shared input cannot be padded, and at least one input must not be shared")
    for name in pad:
        if shapes[name] and not _names(shapes[name][1:]):
            raise ValueError(f"input {name!r} ({shapes[name]}) has no dimension of varying size to pad")


def _named_shape(arg: NodeArg) -> Shape:
    """An input's shape, with a name for each size that varies. Those left as "?" or blank need not be equal."""
    return [f"{arg.name}[{axis}]" if size in (None, "", "?") else size for axis, size in enumerate(arg.shape)]


def _unexplained(output: NodeArg, rows: set[str], others: set[str]) -> int:
    """How many of an output's axes have sizes that the names of the inputs' axes do not give."""
    if not output.shape:  # which is also how a shape that was not declared is reported
        return sys.maxsize
    sizes = [size for size in output.shape if not isinstance(size, int) and size not in rows and size not in others]
    return sum(not (terms := _terms(size)) or not terms <= others for size in sizes)


def _why_singly(output: NodeArg, found: Facts, is_label: bool, axes: Axes, unexplained: int) -> str | None:
    """Why calls that ask for this output cannot merge, or None if nothing that is known at load forbids it."""
    name = f"its output {output.name!r}"
    if Fact.RANDOM in found:
        return f"{name} is random, from its {found[Fact.RANDOM]}"
    if Fact.MIXED in found and found[Fact.MIXED].startswith("DynamicQuantize"):
        return (
            "it is dynamically quantised, so its scales span the batch and each answer would depend on "
            "other callers' inputs. Use the float or a statically quantised model"
        )
    if Fact.MIXED in found:
        return f"{name} mixes the rows of a batch, at its {found[Fact.MIXED]}"
    row_axes = axes.count(ROWS)
    if not output.type.startswith("tensor(") or row_axes > 1 or not (row_axes or unexplained):
        return f"{name} ({output.type}, {output.shape}) has no one axis of rows"
    # Runs can find an unnamed axis of rows, but they cannot show that no other values would change a size.
    unexplained_beside_rows = unexplained if row_axes else unexplained - 1
    if (unexplained and Fact.RAGGED in found) or (unexplained_beside_rows and Fact.OPAQUE in found):
        return f"the shape of {name} ({output.shape}) may depend on the inputs' values"
    if is_label and Fact.CROSSED in found:  # in any other output, runs would show whether the rows do mix
        return f"{name} is a label, and its {found[Fact.CROSSED]} may work across the rows of a batch"
    return None


def _why_unpadded(
    output: NodeArg, found: Facts, is_label: bool, unexplained: int, places: Mapping[object, int]
) -> str | None:
    """Why calls that ask for this output cannot be padded, or None if nothing that is known at load forbids it."""
    has_named_rows = any(places.get(size) == ROWS for size in output.shape)
    derived = [size for size in output.shape if isinstance(size, str) and size not in places]  # such as "length / 2"
    if unexplained > (0 if has_named_rows else 1) or any(_terms(size) & places.keys() for size in derived):
        return f"its output {output.name!r} ({output.shape}) does not say where a row's padding begins"
    if is_label:
        return f"its output {output.name!r} is a label, which could hide the effect of padding"
    if Fact.STRETCHED in found:
        return f"its output {output.name!r} depends on the padded length, at its {found[Fact.STRETCHED]}"
    if Fact.STRIDED in found:  # padding may add a frame at only a few lengths, which runs could miss
        return f"its output {output.name!r} may pass through a stride over the padding, in its {found[Fact.STRIDED]}"
    return None


def _terms(size: str | None) -> set[str]:
    """The names in a size such as "floor(length / 2)"."""
    return set(re.findall(r"[A-Za-z_]\w*", size or "")) - {"floor", "ceil", "ceiling"}


def _names(sizes: Iterable[int | str | None]) -> set[str]:
    return {size for size in sizes if isinstance(size, str)}

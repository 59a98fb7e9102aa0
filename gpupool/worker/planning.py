"""Reads from a model's named dimensions how its calls can be merged, or why they cannot. It never guesses."""

import re
from collections.abc import Callable, Iterable

from gpupool.wire.batching import Batching
from gpupool.wire.description import NodeArg, Signature
from gpupool.wire.layout import Layout, OutputLayout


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

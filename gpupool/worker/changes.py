"""Keeps what a worker has stored inside a global when the caller sends a newer state of the same object.

An initializer may have set `args.model`, while the script goes on to change `args.epoch`. The worker's own
keys and attributes win, as its own globals do, and all others follow the caller.
"""

from types import FunctionType, ModuleType
from typing import Any

_DEPTH = 4
_MOST_NESTED = 1000

Snapshot = dict[Any, tuple[Any, "Snapshot"]] | int | None


def snapshot(value: object, depth: int = _DEPTH) -> Snapshot:
    """What `value` holds now, by identity."""
    if isinstance(value, list | set):
        return len(value)
    entries = _entries(value) if depth else None
    if entries is None:
        return None
    depth = depth - 1 if len(entries) <= _MOST_NESTED else 0
    return {key: (entry, snapshot(entry, depth)) for key, entry in entries.items()}


def carry_over(old: Any, pristine: Snapshot, new: Any) -> Any:
    """`new`, with the changes made to `old` since its snapshot."""
    if isinstance(pristine, int):
        return old if len(old) != pristine else new
    before, after = _entries(old), _entries(new)
    if pristine is not None and before is not None and after is not None and before is not after:
        for key, entry in before.items():
            if key not in pristine or entry is not pristine[key][0]:
                after[key] = entry
            elif key in after and type(after[key]) is type(entry):
                after[key] = carry_over(entry, pristine[key][1], after[key])
    return new


def _entries(value: object) -> dict[Any, Any] | None:
    if isinstance(value, type | FunctionType | ModuleType):
        return None
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return entries if isinstance(entries, dict) else None

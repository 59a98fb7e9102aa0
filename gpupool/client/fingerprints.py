"""Tells cheaply that a function would pickle just as it did before, so a single call need not pickle it."""

import sys
import weakref
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from cloudpickle.cloudpickle import _extract_code_globals

from gpupool.wire.pickling import MAIN_NAMES

_CONSTANTS = {type(None), bool, int, float, complex, str, bytes}


def fingerprint(function: object) -> tuple[object, ...] | None:
    """Equal only while nothing that it refers to has changed. None if it refers to anything mutable."""
    # Which submodules go with a function depends on what has been imported.
    parts: list[object] = [len(sys.modules)]
    unseen: list[Any] = [function]
    seen = set()
    while unseen:
        value = unseen.pop()
        kind = type(value)
        if kind in _CONSTANTS:
            parts += id(value), value  # by identity, as 0.0 == -0.0 and 1 == True
        elif kind is tuple:
            parts.append(len(value))
            unseen += value
        elif kind is FunctionType and value.__globals__.get("__name__") in MAIN_NAMES:
            if value.__closure__ or value.__kwdefaults__ or value.__dict__:
                return None
            parts += weakref.ref(value), value.__code__
            if value not in seen:
                seen.add(value)
                names = [name for name in _extract_code_globals(value.__code__) if name in value.__globals__]
                parts += names
                unseen += value.__defaults__, *value.__annotations__.values(), *map(value.__globals__.get, names)
        elif hasattr(kind, "__gpupool__"):
            parts.append(weakref.ref(value))  # a handle, which must not keep its pool alive from here
        elif _is_importable(value):
            parts.append(value)
        else:
            return None
    return tuple(parts)


def _is_importable(value: Any) -> bool:
    if type(value) is ModuleType:
        return sys.modules.get(value.__name__) is value
    if not isinstance(value, FunctionType | BuiltinFunctionType | type) or value.__module__ in MAIN_NAMES:
        return False
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value

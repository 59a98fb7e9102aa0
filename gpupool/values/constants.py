"""Spares pickling a function for each call, when nothing that it refers to can change."""

import sys
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gpupool.protocol.messages import pack
from gpupool.values import classes, payloads
from gpupool.values.cloudpickle_internals import global_names
from gpupool.values.identities import ATOMS
from gpupool.values.modules import MAIN_NAMES, goes_by_name
from gpupool.values.pickling import INLINE_LIMIT, Pickler
from gpupool.values.script import Definitions

_MOST_CACHED = 64
_MOST_BYTES = 8 * INLINE_LIMIT  # of the constants in a function that might still ride in a message
_constant_preludes: dict[object, list[bytes]] = {}  # by process, as a fork has its own, and by `_cache_key`


def constant_preludes(function: Callable[..., Any]) -> list[bytes]:
    """A list of the function's encoded prelude. It is empty if the function is not constant, or is too large."""
    if (key := _cache_key(function)) is None:
        return []
    preludes = _constant_preludes.get((origin := classes.origin, key))
    if preludes is None:
        prelude = Definitions().prelude_of(function)._replace(is_constant=True)
        stream = Pickler().pickle(prelude).stream
        preludes = [pack(payloads.Short(stream))] if len(stream) < INLINE_LIMIT else []
        if len(_constant_preludes) >= _MOST_CACHED:
            _constant_preludes.clear()
        _constant_preludes[origin, key] = preludes
    return preludes


def _cache_key(function: object) -> tuple[object, ...] | None:
    """A key that changes with anything that the function refers to. None if any of that is mutable or large."""
    # The submodules and whereabouts that go with a function depend on what has been imported, and from where.
    parts: list[object] = [len(sys.modules), *sys.path]
    unseen: list[Any] = [function]
    seen, size = set(), 0  # a cache must not keep large values alive
    while unseen:
        value = unseen.pop()
        kind = type(value)
        if (kind in ATOMS or kind is tuple) and (size := size + value.__sizeof__()) > _MOST_BYTES:
            return None
        if kind in ATOMS:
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
                names = [name for name in global_names(value.__code__) if name in value.__globals__]
                parts += names
                unseen += value.__defaults__, *value.__annotations__.values(), *map(value.__globals__.get, names)
        elif hasattr(kind, "__gpupool__"):
            parts.append(weakref.ref(value))  # a handle, which must not keep its pool alive from here
        elif isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type) and goes_by_name(value):
            parts.append(value)
        else:
            return None
    return tuple(parts)

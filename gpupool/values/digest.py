"""Gives equal recipes one digest in every process: qualified name, code and argument values.

Pickles will not do. They differ with the order of sets, and with the ids of classes sent by value.
"""

import hashlib
from collections.abc import Iterable
from copyreg import dispatch_table
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from gpupool.values.internals import global_names
from gpupool.values.modules import is_importable
from gpupool.values.pickling import imported_as

# Caches, and what merely says where a class was defined.
_CLASS_NOISE = {"__dict__", "__weakref__", "__module__", "__slotnames__", "_abc_impl", "__dataclass_fields__"}


def digest(value: object, modules: set[str] | None = None) -> str:
    """The modules whose code it refers to by name alone are added to `modules`."""
    return _Hasher(set() if modules is None else modules).digest(value).hex()[:32]


class _Hasher:
    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        self._ancestors: list[int] = []

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        hasher = hashlib.sha256(kind.__qualname__.encode())
        if kind in (bytes, bytearray):
            hasher.update(value)
        elif value is None or kind in (bool, int, float, complex, str):
            hasher.update(ascii(value).encode())
        elif id(value) in self._ancestors:
            hasher.update(b"cycle %d" % self._ancestors.index(id(value)))
        else:
            self._ancestors.append(id(value))
            if isinstance(value, ModuleType):
                self._modules.add(value.__name__)
            elif isinstance(value, type | FunctionType) and is_importable(value):
                self._modules.add(value.__module__)
            is_unordered = kind in (dict, MappingProxyType, set, frozenset)
            parts = map(self.digest, _parts(value))
            hasher.update(b"".join(sorted(parts) if is_unordered else parts))
            self._ancestors.pop()
        return hasher.digest()


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (tuple, list, set, frozenset):
        return value  # type: ignore[no-any-return]
    if kind in (dict, MappingProxyType):
        return value.items()  # type: ignore[no-any-return]
    if hasattr(kind, "__gpupool__"):
        return [value.__gpupool__.identity]
    if kind is np.ndarray and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, value.tobytes()]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if kind is CodeType:
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars]
    if isinstance(value, type | FunctionType):
        return [value.__qualname__, *([value.__module__] if is_importable(value) else _definition(value))]
    return _state(value)


def _definition(value: Any) -> list[Any]:
    if isinstance(value, type):
        return [value.__bases__, {name: each for name, each in vars(value).items() if name not in _CLASS_NOISE}]
    used = {name: value.__globals__[name] for name in global_names(value.__code__) if name in value.__globals__}
    used = {name: imported_as(name, each) or each for name, each in used.items()}
    return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used, vars(value)]


def _state(value: Any) -> list[Any]:
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if hasattr(value, "cache_parameters"):
        return [value.__wrapped__]
    try:
        reduced = dispatch_table[type(value)](value) if type(value) in dispatch_table else value.__reduce_ex__(4)
    except Exception:
        # Only cloudpickle can say what this is. Its pickle may differ between processes, which costs a copy.
        return [cloudpickle.dumps(value)]
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]

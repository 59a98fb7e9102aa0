"""Gives a value the same digest in every process: from its qualified name, its code and its contents.

Pickles will not do. They differ with the order of sets, and with the ids of classes sent by value.

An object is only ever asked what pickle would ask it. Everything else is read from its type, as a
`__getattr__` may answer to any name.
"""

import hashlib
import sys
from collections.abc import Iterable
from copyreg import dispatch_table
from functools import cached_property
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from gpupool.values.classes import is_written_in_python
from gpupool.values.cloudpickle_internals import global_names
from gpupool.values.exports import home_instead_of_copy
from gpupool.values.modules import MAIN_NAMES, contents_of, goes_by_name
from gpupool.values.pickling import CachedFunction, is_from_onnxruntime, reduce_special, reduce_to_file

# Caches, and what merely says where a class was defined.
_CLASS_NOISE = {"__dict__", "__weakref__", "__module__", "__slotnames__", "_abc_impl", "__dataclass_fields__"}


class Hasher:
    """Gives two values one digest only if a program could not tell them apart.

    Jobs subclass it, and store the digests. So a change to these rules can keep a stored job from resuming.
    """

    unordered: tuple[type, ...] = (set, frozenset)  # the containers whose order does not count

    def __init__(self) -> None:
        self.modules: set[str] = set()  # those whose code the values refer to by name alone
        self._ancestors: list[int] = []  # the ids of the values that are being digested, outermost first

    def hexdigest(self, value: object) -> str:
        return self._digest(value).hex()[:32]

    def kind_name(self, value: object) -> str:
        return type(value).__qualname__

    def parts(self, value: Any) -> Iterable[Any]:
        """The smaller values whose digests, with the name of its kind, make up that of `value`."""
        kind = type(value)
        if kind in (tuple, list, set, frozenset):
            return value  # type: ignore[no-any-return]
        if kind in (dict, MappingProxyType):
            return value.items()  # type: ignore[no-any-return]
        if any("__gpupool__" in vars(base) for base in kind.__mro__):
            return [value.__gpupool__.identity, *getattr(value, "__dict__", {}).items()]  # a session may have its own
        if issubclass(kind, np.ndarray) and (place := self.place_in_file(value)):
            return place
        if kind is np.ndarray and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, value.tobytes()]
        if isinstance(value, ModuleType):
            return self.module(value)
        if kind is CodeType:
            return self.code(value)
        if isinstance(value, type | FunctionType):
            if not self.goes_by_name(value):
                return [value.__qualname__, *self._definition(value)]
            self.modules.add(value.__module__)
            return self.name(value)
        return _state(value)

    def goes_by_name(self, value: Any) -> bool:
        """Whether workers import this function or class. They then watch its file themselves."""
        return goes_by_name(value) or (isinstance(value, type) and not is_written_in_python(value))

    def place_in_file(self, array: Any) -> list[Any]:
        """The parts of a writable memmap, which counts by its file and not its contents. Other arrays have none."""
        reduced = reduce_to_file(array) if array.flags.writeable else NotImplemented
        return [] if reduced is NotImplemented else [reduced[1]]

    def name(self, value: Any) -> list[Any]:
        return [value.__qualname__, value.__module__, contents_of(sys.modules.get(value.__module__)).get("__file__")]

    def module(self, module: ModuleType) -> list[Any]:
        contents = contents_of(module)
        if module.__name__ in MAIN_NAMES or goes_by_name(module):
            self.modules.add(module.__name__)
            return [module.__name__, contents.get("__file__")]
        return [module.__name__, {name: each for name, each in contents.items() if not name.startswith("__")}]

    def code(self, code: CodeType) -> list[Any]:
        signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_names, code.co_varnames, code.co_freevars
        return [code.co_code, code.co_consts, code.co_exceptiontable, signature, names]

    def global_value(self, name: str, value: object) -> object:
        """What stands for a global that a function refers to."""
        return home_instead_of_copy(name, value) or value

    def _digest(self, value: Any) -> bytes:
        kind = type(value)
        hasher = hashlib.sha256(self.kind_name(value).encode())
        if kind in (bytes, bytearray):
            hasher.update(value)
        elif value is None or kind in (bool, int, float, complex, str):
            hasher.update(ascii(value).encode())
        elif id(value) in self._ancestors:
            hasher.update(b"cycle %d" % self._ancestors.index(id(value)))
        else:
            self._ancestors.append(id(value))
            parts = map(self._digest, self.parts(value))
            hasher.update(b"".join(sorted(parts) if kind in self.unordered else parts))
            self._ancestors.pop()
        return hasher.digest()

    def _definition(self, value: Any) -> list[Any]:
        if isinstance(value, type):
            return [value.__bases__, {name: each for name, each in vars(value).items() if name not in _CLASS_NOISE}]
        names = sorted(global_names(value.__code__) & value.__globals__.keys())
        used = {name: self.global_value(name, value.__globals__[name]) for name in names}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used, vars(value)]


def _state(value: Any) -> list[Any]:
    """The parts of an instance: mostly what it tells pickle of itself."""
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if is_from_onnxruntime(type(value)) and (special := reduce_special(value)) is not NotImplemented:
        return list(special)
    if type(value) is CachedFunction:
        return [value.__wrapped__]
    if type(value) is cached_property:  # before Python 3.12 it has a lock
        state = {name: each for name, each in vars(value).items() if name != "lock"}
        return [*value.__reduce_ex__(4)[:2], state, [], []]
    try:
        reduced = dispatch_table[type(value)](value) if type(value) in dispatch_table else value.__reduce_ex__(4)
    except Exception:
        # Only cloudpickle can say what this is. Its pickle may differ between processes, which costs a copy.
        return [cloudpickle.dumps(value)]
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]

"""Gives a recipe the same digest in every process of a server: from its qualified names, its code and its contents.

Pickles will not do. They differ with the order of sets, and with the ids of classes sent by value. The walk through a
value is that of gpupool.digests. The rules here are stored nowhere, and so may change.
"""

import sys
from collections.abc import Iterable
from enum import Enum
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from gpupool.digests import Format1Hasher
from gpupool.values import classes, hints
from gpupool.values.exports import home_instead_of_copy
from gpupool.values.modules import MAIN_NAMES, contents_of, goes_by_name
from gpupool.values.pickling import reduce_to_file

# What merely says where a class was defined, or repeats its other attributes.
_NOISE = {"__module__", "__firstlineno__", "__dataclass_fields__"}


class Hasher(Format1Hasher):
    """Gives two values one digest only if a program could not tell them apart."""

    unordered = (set, frozenset)

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[bytes, object]] = {}  # by id, with the object so that its id is not reused
        self._open_sets = 0

    def digest(self, value: Any) -> bytes:
        """Caches each object's digest, except inside a set, whose members each process meets in another order."""
        if id(value) in self._known:
            return self._known[id(value)][0]
        is_set = type(value) in self.unordered
        self._open_sets += is_set
        digest = super().digest(value)
        self._open_sets -= is_set
        if not self._open_sets and id(value) not in self.ancestors:
            self._known[id(value)] = digest, value
        return digest

    def parts(self, value: Any) -> Iterable[Any]:
        if issubclass(type(value), np.ndarray) and value.flags.writeable:
            reduced = reduce_to_file(value)
            if reduced is not NotImplemented:  # a writable memmap counts by its file, and not its contents
                return [reduced[1]]
        if isinstance(value, type) and not self.goes_by_name(value):
            attributes = {name: each for name, each in classes.attributes(value).items() if name not in _NOISE}
            members = value.__members__ if issubclass(value, Enum) else {}
            values = {name: member._value_ for name, member in members.items()}
            return [value.__qualname__, value.__bases__, attributes, values, hints.lazy_annotations(value)]
        return self._module(value) if isinstance(value, ModuleType) else self.plain_parts(value)

    def goes_by_name(self, value: Any) -> bool:
        """Whether workers import this function or class. They then watch its file themselves."""
        return goes_by_name(value) or (isinstance(value, type) and not classes.is_written_in_python(value))

    def name(self, value: Any) -> list[Any]:
        return [value.__qualname__, value.__module__, contents_of(sys.modules.get(value.__module__)).get("__file__")]

    def code(self, code: CodeType) -> list[Any]:
        signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        return [*super().code(code), code.co_exceptiontable, signature]

    def global_value(self, name: str, value: object) -> object:
        return home_instead_of_copy(name, value) or value

    def _module(self, module: ModuleType) -> list[Any]:
        contents = contents_of(module)
        if module.__name__ in MAIN_NAMES or goes_by_name(module):
            self.modules.add(module.__name__)
            return [module.__name__, contents.get("__file__")]
        return [module.__name__, {name: each for name, each in contents.items() if not name.startswith("__")}]

"""Classifies objects by what a copy must preserve: only the value, the identity too, or each entry by itself."""

import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from datetime import tzinfo
from enum import Enum
from functools import lru_cache
from logging import Logger
from pickle import PickleBuffer
from types import (
    BuiltinMethodType,
    CellType,
    EllipsisType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np

from gpupool.values import classes
from gpupool.values.modules import contents_of, goes_by_name, is_library
from gpupool.values.pickling import HELPERS, Pickler, reduce_special
from gpupool.values.tensors import torch_tensor_class

T = TypeVar("T")

ATOMS = {type(None), bool, int, float, complex, str, bytes}  # values that never change
ABSENT = object()  # in place of a missing global, key or attribute

MAPPINGS = {dict, defaultdict, OrderedDict, Counter}
PICKLE_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"}
# Objects of these types never change, or pickle finds them by name, or they only wrap another object.
_STATELESS = (Enum, Logger, PickleBuffer, ModuleType, CellType, MappingProxyType, EllipsisType, tzinfo)


def are_atoms(values: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))


def is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in ATOMS or ((kind is tuple or kind is frozenset) and are_atoms(value))


def is_flat(value: Any) -> bool:
    """Whether a value is an atom, or a built-in container of atoms alone."""
    kind = type(value)
    if kind is dict:
        return are_atoms(value.values()) and are_atoms(value)
    return are_atoms(value) if kind in (list, tuple, set, frozenset) else kind in ATOMS


def is_data(attribute: Any) -> bool:
    """Whether a class's attribute is neither a constant nor a descriptor, such as a method."""
    return not is_constant(attribute) and not hasattr(type(attribute), "__get__")


def is_same(one: Any, other: Any) -> bool:
    """Whether two values are one object, or equal constants."""
    if one is other:
        return True
    if type(one) is not type(other) or not is_constant(one) or not is_constant(other):
        return False
    # As (1,) == (True,) and 0.0 == -0.0, while NaN equals nothing.
    return repr(one) == repr(other) if type(one) in (float, complex, tuple) else bool(one == other)


def has_state(value: Any) -> bool:
    """Whether an object can change, so that all its holders must get the same copy of it."""
    kind: Any = type(value)
    if kind is FunctionType:
        return value.__module__ not in HELPERS and not goes_by_name(value)
    if issubclass(kind, type):
        return classes.is_written_in_python(value) and not goes_by_name(value)
    if kind is MethodType or kind is BuiltinMethodType:
        return has_state(value.__self__)
    return _is_kind_with_state(kind)


@lru_cache(256)
def _is_kind_with_state(kind: type) -> bool:
    if kind in ATOMS or issubclass(kind, _STATELESS) or hasattr(kind, "__gpupool__"):
        return False
    if {"__get__", "__call__"} <= vars(kind).keys() and not classes.is_written_in_python(kind):
        return bool(kind.__dictoffset__) and _is_standard(kind)  # a wrapper such as `partial`, not a compiled function
    base = next(base for base in kind.__mro__ if "__hash__" in vars(base))
    if kind.__dictoffset__ and not _is_standard(kind) and (_is_standard(base) or not is_library(kind.__module__)):
        return True  # a subclass of `str`, say, whose instances can be given attributes
    # Python's own types and compiled ones hash by value only if they cannot change. A user's class may do so anyway.
    hashes_by_value = base is not object and vars(base)["__hash__"] is not None and "__eq__" in vars(base)
    return not (hashes_by_value and (_is_standard(base) or not classes.is_written_in_python(base)))


def _is_standard(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


@lru_cache(256)
def library_objects(kind: type) -> dict[int, object]:
    """By id, the attributes of a library's class and the globals of its module.

    Unrelated instances share some of these. For example, every DataFrame holds its class's `_metadata`.
    """
    bases = [base for base in kind.__mro__ if base.__module__ != "builtins" and is_library(base.__module__)]
    modules = {name for base in bases for name in (base.__module__, base.__module__.partition(".")[0])}
    namespaces = [*map(vars, bases), *(contents_of(sys.modules.get(name)) for name in modules)]
    return {id(each): each for namespace in namespaces for each in list(namespace.values())}


def is_opaque(kind: Any) -> bool:
    """Whether this is a library's container of data, or a description of data: a DataFrame, a dtype, a time zone.

    Independent ones share their insides: a DataFrame and its copy share an index. The library never changes a shared
    index, so a worker may have two. Tracking it would make a change to one DataFrame replace the other.
    """
    holds_data = hasattr(kind, "__array__") and not issubclass(kind, (np.ndarray, np.generic, torch_tensor_class()))
    return (holds_data or issubclass(kind, np.dtype | tzinfo)) and is_library(kind.__module__)


def is_keyed(value: Any) -> bool:
    """Whether an object consists of nothing but its entries: keys, or the attributes of a class or instance."""
    kind: type = type(value)
    if kind in MAPPINGS or kind is SimpleNamespace:
        return True
    if issubclass(kind, type):
        return has_state(value)
    for base in kind.__mro__[:-1]:
        own = vars(base)
        if not classes.is_written_in_python(base) or own.get("__slots__") or not PICKLE_HOOKS.isdisjoint(own):
            return False
    return bool(kind.__dictoffset__) and kind not in Pickler.dispatch_table and reduce_special(value) is NotImplemented


def entries_of(value: Any) -> dict[Any, Any]:
    """The entries of a keyed object. Writing to the result changes the object, unless the object is a class."""
    if type(value) in MAPPINGS:
        return value  # type: ignore[no-any-return]
    return classes.attributes(value) if isinstance(value, type) else vars(value)


def changeable_items(entries: dict[Any, Any]) -> list[Any]:
    """The keys and values that are not constants."""
    return [each for each in (*entries, *entries.values()) if type(each) not in ATOMS and not is_constant(each)]


def reached_from(start: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """The nodes of a graph that can be reached from `start`, including those in `start`."""
    reached = newest = set(start)
    while newest := {follower for each in newest for follower in following(each)} - reached:
        reached |= newest
    return reached


def is_held_only_by(holder: dict[Any, Any], key: object) -> bool:
    """Whether `holder[key]` has no other reference."""
    return sys.getrefcount(holder[key]) <= 2  # the argument is one more

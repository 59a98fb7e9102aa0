"""Reads a resident's attribute for a handle.

The caller gets a copy, and a change to a copy would be lost in silence. So only plain data is sent, and the copy is
read-only.
"""

import dataclasses
import datetime
import numbers
import pathlib
import sys
from collections.abc import Mapping
from enum import Enum
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from gpupool.values.pickling import Reduced, read_only

_UNCHANGEABLE = (
    type(None), str, bytes, range, numbers.Number, pathlib.PurePath, np.generic, np.dtype,
    datetime.date, datetime.time, datetime.timedelta,
)  # fmt: skip


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("this is a read-only copy of a resident's attribute, and changing it would not change the resident")


class MethodMarker:
    """Says that the attribute is something to call."""


class FrozenList(list[Any]):
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __delitem__ = __iadd__ = __imul__ = __setitem__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDict(dict[Any, Any]):
    clear = pop = popitem = setdefault = update = _refuse
    __delitem__ = __ior__ = __setitem__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class ReadOnlyRecord(SimpleNamespace):
    """A dataclass's fields, without the class: importing that might load a GPU library in the caller."""

    __delattr__ = __setattr__ = _refuse


def _member(module: str, name: str, value: object) -> object:
    """An enum's member if this process has imported its module, and otherwise the member's value."""
    try:
        return attrgetter(name)(sys.modules[module])(value)
    except (KeyError, AttributeError):
        return value


def read_attribute(resident: object, name: str) -> Any:
    """A read-only copy of the attribute, or a `MethodMarker`. It raises AttributeError if that is not plain data."""
    value = getattr(resident, name)
    if callable(value):
        return MethodMarker()
    try:
        return _freeze(value)
    except TypeError as reason:
        raise AttributeError(
            f"{type(resident).__name__}.{name} is not plain data ({reason}), and a copy would not act as the "
            "original does. Give the resident a method that does the work in the worker."
        ) from None


def _freeze(value: Any) -> Any:
    if isinstance(value, Enum):
        return Reduced(_member, (type(value).__module__, type(value).__qualname__, _freeze(value.value)))
    if isinstance(value, _UNCHANGEABLE):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return Reduced(read_only, (value,))
    if isinstance(value, Mapping):
        return FrozenDict({_freeze(key): _freeze(item) for key, item in value.items()})
    if isinstance(value, list):
        return FrozenList(map(_freeze, value))
    if isinstance(value, set | frozenset):
        return frozenset(map(_freeze, value))
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_freeze, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: _freeze(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return ReadOnlyRecord(**fields)
    raise TypeError(f"it holds a {type(value).__name__}")

"""Reads a resident's attribute for a handle.

The caller gets a copy, and changing a copy would do nothing in silence. So only plain data is sent, and
read-only.
"""

import dataclasses
import datetime
import enum
import numbers
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpupool.wire.frozen import EnumMember, FrozenDict, FrozenList, MethodMarker, ReadOnlyArray, ReadOnlyRecord

_ATOMS = (
    type(None), str, bytes, range, numbers.Number, pathlib.PurePath, np.generic, np.dtype,
    datetime.date, datetime.time, datetime.timedelta,
)  # fmt: skip


def read_attribute(resident: object, name: str) -> Any:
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
    if isinstance(value, enum.Enum):
        return EnumMember(value, _freeze(value.value))
    if isinstance(value, _ATOMS):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return ReadOnlyArray(value)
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

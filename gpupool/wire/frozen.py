"""The read-only forms in which a resident's attributes reach a caller."""

import sys
from enum import Enum
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NoReturn

from numpy.typing import NDArray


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


class ReadOnlyArray:
    """Unpickles as the array, made read-only."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _lock, (self._array,)


class EnumMember:
    """Unpickles as the member where its module has been imported, and elsewhere as its value."""

    def __init__(self, member: Enum, value: object) -> None:
        self._parts = type(member).__module__, type(member).__qualname__, value

    def __reduce__(self) -> tuple[Any, ...]:
        return _member, self._parts


def _member(module: str, name: str, value: object) -> object:
    try:
        return attrgetter(name)(sys.modules[module])(value)
    except (KeyError, AttributeError):
        return value


def _lock(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array

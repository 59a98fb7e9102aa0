"""A mark is a digest of an object's contents. Comparing marks shows whether an object or an entry has changed."""

import marshal
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Container
from types import FunctionType, ModuleType
from typing import Any

from gpupool.values.modules import contents_of, goes_by_name
from gpupool.values.objects import ABSENT, has_state, is_constant, is_flat
from gpupool.values.pickling import Pickled
from gpupool.values.wants import ScriptPickler, Wants

# A constant of this length or more is digested only once, as a thousand entries may each hold it.
_LONG: dict[type, int] = {str: 256, bytes: 256, tuple: 16, frozenset: 16}


class Marker(ScriptPickler):
    """Marks a series of values. A shared object is pickled only with the first value that holds it."""

    def __init__(self, stand_in: Callable[[int], object] = lambda _: None, parts: Container[int] | None = None) -> None:
        """`stand_in` takes an object's id. It returns what to pickle in the object's place, or None for the object.

        `parts` has the ids of the only objects that the values may share. With it, marks hold only in this process.
        """
        super().__init__(Wants())
        self._stand_in, self._parts = stand_in, parts
        self._position = -1
        self.holders: dict[int, int] = {}  # by id, the position of the first value that holds each object
        self.held: list[object] = []  # keeps those objects alive, so that no id is reused
        self.sharers = defaultdict[int, list[int]](list)  # by position, the values that each shares an object with
        self._ordinals: dict[int, int] = {}  # by id, the order in which those objects were first met
        self._known: dict[object, Any] = {}  # one object for each string, and the digest of each long constant

    def mark_in_place(self, value: object) -> object:
        """A quicker mark, which can only be compared with an earlier mark of the same object."""
        if not is_flat(value) or self._stand_in(id(value)) is not None:
            return self.mark(value)
        self._position += 1
        self._first_holder(value)
        return hash(pickle.dumps(value, 5))

    def mark(self, value: object) -> object:
        """A mark that is equal for equal contents. A value that cannot be pickled gets a random mark."""
        self._position += 1
        self._first_holder(value)
        self.start_again()
        try:
            return None if value is ABSENT else self.pickle(value).digest()
        except Exception:
            return os.urandom(16)

    def _first_holder(self, value: object) -> int:
        self.held.append(value)
        if self._parts is None:
            self._ordinals.setdefault(id(value), len(self._ordinals))
        return self.holders.setdefault(id(value), self._position)

    def persistent_id(self, value: Any) -> Any:
        """Replaces whatever would make the pickles of two equal values differ."""
        kind, key = type(value), id(value)
        if kind is int or kind is float:
            return None
        if kind in _LONG and len(value) >= _LONG[kind] and (key in self._known or is_constant(value)):
            if key not in self._known:
                self._known[key] = Pickled(marshal.dumps(value, 2), ()).digest(), value
            return self._known[key][0]
        if kind is str:  # a pickle shows which equal strings are one object, and two copies may differ in that
            return self._known.setdefault(value, value)
        if (stand_in := self._stand_in(key)) is not None:
            return stand_in
        if issubclass(kind, type | ModuleType) or (kind is FunctionType and goes_by_name(value)):
            name = _full_name(value)
            return self._known.setdefault(name, name)
        may_be_shared = (self._parts is None or key in self._parts) and has_state(value)
        if may_be_shared and (first := self._first_holder(value)) != self._position:
            self.sharers[first].append(self._position)
            self.sharers[self._position].append(first)
            return self._ordinals.get(key, key)
        return [kind, *sorted(value, key=repr)] if kind is set or kind is frozenset else None


def _full_name(value: Any) -> str:
    return str(contents_of(value).get("__name__") or f"{value.__module__}:{value.__qualname__}")

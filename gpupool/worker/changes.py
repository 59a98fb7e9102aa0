"""Finds what this worker has changed in one of the script's objects, and carries that over to another version of it.

An object that consists of keys or attributes is compared entry by entry. Any other is compared as a whole.
Contents are compared by their pickles, so a change is whatever would make a copy come out differently.
"""

import hashlib
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from gpupool.values import classes
from gpupool.values.identities import ATOMS, are_atoms, entries_of
from gpupool.values.pickling import Pickler, reduce_to_file

WHOLE = object()  # in place of a key, for an object that has no entries

_ABSENT = object()


class Conflict(NamedTuple):
    """The entry that both the caller and this worker have changed. Its key may be `WHOLE`."""

    key: Any


class Snapshot:
    """One version of an object, as the caller sent it."""

    def __init__(
        self, value: Any, entries: Mapping[Any, Any] | None, renewals: dict[int, int], apart: dict[int, object]
    ) -> None:
        """Notes the state of `value`, whose `entries` are its keys or attributes, or None if it has neither.

        `renewals` tells, by an entry's position, whether the caller has put a new object there. `apart` has a token for
        the id of each object inside whose changes are not this object's, such as a resident or another global.
        """
        self.value = value
        self._apart = apart
        self._entries = {WHOLE: value} if entries is None else dict(entries)
        self._renewals = {key: renewals[n] for n, key in enumerate(self._entries) if n in renewals} if renewals else {}
        self._marks: dict[Any, object] = {}  # a digest of each entry that could change in place
        if not are_atoms(self._entries.values()):
            mark = self._marker().mark
            self._marks = {key: mark(entry) for key, entry in self._entries.items() if type(entry) not in ATOMS}

    def changes(self) -> dict[Any, Any]:
        """The entries that this worker has assigned, deleted, or changed in place."""
        before, mark = self._entries, self._marker().mark
        now = before if WHOLE in before else dict(entries_of(self.value) or {})  # a thread may be changing it
        changes = {key: entry for key, entry in now.items() if before.get(key, _ABSENT) is not entry}
        changes |= dict.fromkeys(before.keys() - now.keys(), _ABSENT)
        for key, then in self._marks.items():
            if key not in changes and mark(before[key]) != then:
                changes[key] = before[key]
        return changes

    def is_same_version_as(self, other: "Snapshot") -> bool:
        keys = self._entries.keys()
        return keys == other._entries.keys() and all(self._state(key) == other._state(key) for key in keys)

    def take_over_from(self, old: "Snapshot") -> Conflict | None:
        """Gives this version the changes that were made to `old`. On a conflict, both stay as they are."""
        kept, assigned = {}, {}  # the entries that the worker has changed in place, and those that it has set
        for key, entry in old.changes().items():
            is_in_place = entry is old._entries.get(key, _ABSENT)
            if self._state(key) == old._state(key):
                if is_in_place:
                    kept[key] = entry
                else:
                    assigned[key] = entry
            elif is_in_place and key is not WHOLE and self._has_replaced(old, key):
                continue
            elif old._contents(entry) != self._state(key)[1]:
                return Conflict(key)
        self._entries |= kept
        self._marks |= {key: old._marks[key] for key in kept}
        if WHOLE in self._entries:
            self.value = self._entries[WHOLE]
        else:
            self._write({key: entry for key, entry in (self._entries | assigned).items() if entry is not _ABSENT})
        return None

    def _has_replaced(self, old: "Snapshot", key: Any) -> bool:
        """Whether the caller has put another object under the key, as it may under a name."""
        return key in self._entries and (
            key not in self._marks or self._renewals.get(key, 0) != old._renewals.get(key, 0)
        )

    def _state(self, key: Any) -> tuple[int, object]:
        """What the caller sent under a key, in a form that can be compared between versions."""
        contents = self._marks[key] if key in self._marks else self._contents(self._entries.get(key, _ABSENT))
        return self._renewals.get(key, 0), contents

    def _contents(self, entry: Any) -> object:
        if entry is _ABSENT:
            return entry
        # As 1 == True and 0.0 == -0.0, while NaN equals nothing.
        kind = type(entry)
        return (
            (kind, repr(entry) if kind in (float, complex) else entry) if kind in ATOMS else self._marker().mark(entry)
        )

    def _marker(self) -> "_Marker":
        if WHOLE in self._entries:
            return _Marker({key: token for key, token in self._apart.items() if key != id(self.value)})
        return _Marker(self._apart | {id(self.value): "itself"})

    def _write(self, wanted: dict[Any, Any]) -> None:
        now = entries_of(self.value)
        assert now is not None
        if isinstance(self.value, type):
            classes.write(self.value, wanted, now.keys() - wanted.keys())
        else:
            now.clear()
            for key, entry in wanted.items():  # a Counter's `update` would add
                now[key] = entry


class _Marker(Pickler):
    """Makes digests of contents. Its pickles are only hashed, so they need not be loadable."""

    def __init__(self, apart: dict[int, object]) -> None:
        super().__init__()
        self._apart = apart

    def mark(self, value: object) -> object:
        """A digest that is equal for equal contents. For what cannot be pickled, it equals nothing."""
        self.memo: dict[int, Any] = {}
        self._frames.clear()
        self._buffers.clear()
        try:
            pickled = self.pickle(value)
        except Exception:
            return object()
        hasher = hashlib.sha256(pickled.stream)
        for buffer in pickled.buffers:
            hasher.update(buffer.raw())
        return hasher.digest()

    def persistent_id(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return None
        return self._apart.get(id(value), id(value) if isinstance(value, type | ModuleType) else None)

    def reduce_copied_function(self, function: FunctionType) -> Any:
        state = function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)
        return FunctionType, (function.__code__,), state

    def reduce_memmap(self, array: Any) -> Any:
        return reduce_to_file(array)

    def reduce_array(self, array: Any) -> Any:
        reduced = reduce_to_file(array)
        return super().reduce_array(array) if reduced is NotImplemented else reduced

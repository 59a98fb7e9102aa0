"""Tells the script's objects apart over time, which `id` cannot: a new object often gets the id of a dead one.

An object keeps its serial number while it is a global of the script, or travels as a part of one. Where Python
allows no weak reference to it, it is held, and let go at the next call, or when a connection is idle or ends.
"""

import atexit
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable
from itertools import count
from operator import is_
from types import SimpleNamespace
from typing import Any

from gpupool.values import classes

ATOMS = {type(None), bool, int, float, complex, str, bytes}  # values that never change

# Names one object in all its states: the process that has it, a serial number, and whether it is a class.
Lineage = tuple[int, int, bool]

_MAPPINGS = {dict, defaultdict, OrderedDict, Counter}
_PICKLE_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}

_serials = count(1)
_identities: dict[int, "Identity"] = {}  # by the id of the object, which cannot die while it is here
known_ids = _identities.keys()
_other_namespace: dict[str, Any] = {}  # see `note_namespace`


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def entries_of(value: Any) -> dict[Any, Any] | None:
    """The keys or attributes of an object that consists of nothing else. None for any other object."""
    kind = type(value)
    if kind in _MAPPINGS:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, type):
        return classes.attributes(value)
    if kind is SimpleNamespace:
        return vars(value)  # type: ignore[no-any-return]
    for base in kind.__mro__[:-1]:
        own = vars(base)
        if not classes.is_written_in_python(base) or own.get("__slots__") or not _PICKLE_HOOKS.isdisjoint(own):
            return None
    return vars(value) if kind.__dictoffset__ else None


class Identity:
    """What the caller remembers of one object, as of the last time that it was sent."""

    def __init__(self, value: object) -> None:
        key = id(value)
        self.lineage: Lineage = classes.origin, next(_serials), False
        self.parts: list[int] = []  # the ids of the objects in it that travel as definitions of their own
        self.inside: dict[int, Any] = {}  # by id, the key of each of its entries that is not an atom
        # If it travelled as an entry of another object before: that one's lineage, and the key.
        self.was_inside = next(
            ((each.lineage, each.inside[key]) for each in list(_identities.values()) if key in each.inside), None
        )
        self.export: Any = None  # the module that it came from, which `gpupool.values.exports` finds
        self.has_been_traced = False  # `export` has been looked for
        self._entries: dict[Any, Any] | None = None
        self._renewed: dict[Any, int] = {}  # by key, the serial number of an entry's last replacement
        # Either the object is held, or its death removes this record. Both keep its id from naming another object.
        self._value: Callable[[], object] = lambda: value
        if type(value).__weakrefoffset__:
            self._value = weakref.ref(value, lambda _, forget=_identities.pop: forget(key, None))  # type: ignore[misc]

    def renewals(self, value: Any) -> dict[int, int]:
        """Notes the object's entries, and returns by position a serial number for each that has been replaced.

        So a worker can tell `state["cache"] = {}`, run again, from an entry that the caller has left alone.
        """
        keyed, before = entries_of(value), self._entries
        values = keyed.values() if keyed is not None else value if type(value) in (list, tuple) else ()
        if are_atoms(values):
            self._entries, self.inside, self._renewed = {}, {}, {}
            return {}
        entries = dict(enumerate(values)) if keyed is None else keyed
        if before is None or list(before) != list(entries) or not all(map(is_, before.values(), values)):
            changing = {key: entry for key, entry in entries.items() if type(entry) not in ATOMS}
            if keyed is not None and before is not None:
                self._renewed = {
                    key: self._renewed.get(key, 0) if before.get(key) is entry else next(_serials)
                    for key, entry in changing.items()
                }
            self._entries, self.inside = dict(entries), {id(entry): key for key, entry in changing.items()}
        renewed = self._renewed
        return {n: renewed[key] for n, key in enumerate(entries) if renewed.get(key)} if renewed else {}


def are_atoms(values: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))


def identity_of(value: object) -> Identity:
    return _identities.get(id(value)) or _identities.setdefault(id(value), Identity(value))


def known_identity(value: object) -> Identity | None:
    return _identities.get(id(value))


def note_namespace(namespace: dict[str, Any]) -> None:
    """Notes the globals of a script's function. Under a profiler or in a spawned child they are not `__main__`'s."""
    global _other_namespace
    _other_namespace = {} if namespace is main_namespace() else namespace


def names_by_id() -> dict[int, str]:
    """The first name of each of the script's globals. Objects that are no longer among them are forgotten."""
    names: dict[int, str] = {}
    for namespace in (main_namespace().copy(), _other_namespace.copy()):
        names.update(zip(map(id, reversed(namespace.values())), reversed(namespace), strict=True))
    _keep_only(names)
    return names


def _keep_only(global_ids: Container[int]) -> None:
    """Forgets every object but these globals and their parts."""
    unused = {key for key in list(_identities) if key not in global_ids}
    if unused:
        reached = [each for key, each in _identities.copy().items() if key not in unused]
        for identity in reached:
            parts = unused.intersection(identity.parts)
            unused -= parts
            reached += filter(None, map(_identities.get, parts))
        for key in unused:
            _identities.pop(key, None)


def forget_unused() -> None:
    """Lets go of former globals. A callback of the garbage collector would do, but could swallow a Ctrl-C."""
    if _identities:
        names_by_id()


@atexit.register
def _let_go() -> None:
    """Drops the held objects, which would otherwise outlive the script's other globals and their own modules."""
    note_namespace(main_namespace())
    _identities.clear()

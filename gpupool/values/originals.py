"""What the caller remembers of the globals that it has sent, so that later calls send the same objects the same way.

gpupool.values.definitions defines the words. A record lives while its object is a global, or while another definition
refers to the object.

Records hold strong references to entries, and to globals that allow no weak reference. After the script drops one of
those, `forget_unused` releases it when a connection is idle or ends. A callback of the garbage collector could do that
sooner, but could swallow a Ctrl-C.

A thread can be interrupted anywhere (see gpupool.reentry), so fields that must change together are one tuple.
"""

import sys
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import count
from operator import is_
from typing import Any, NamedTuple

from gpupool import forks
from gpupool.exiting import at_exit
from gpupool.values.objects import ABSENT, ATOMS, entries_of, is_same, reached_from

Version = int  # names one state of one object, in every process. A process's later versions are greater.
# By a global's name: what `note_binding` would return now, and whether the latest change is a deletion.
Rebindings = dict[str, tuple[int, bool]]

_SERIAL_BITS = 40
_GONE = object()  # stands for a value that has been released
_MOST_KEPT = 1024  # bytes. A smaller constant is remembered even after the script has replaced it.
_SWEEPING_SHARE = 0.01  # the share of an idle caller's time that the search for dropped entries may take


class Sent(NamedTuple):
    """The latest version of a definition, and all that the version stands for."""

    version: Version
    digest: bytes  # of its pickle
    need_versions: list[object]  # for each object that the pickle refers to, a value that changes with that object
    part_versions: dict[Any, Version]  # by each part's number in the pickle's memo. It is 0 outside an entry.
    pickled_part_versions: bytes  # kept, as every call sends it
    is_first: bool


class Layout(NamedTuple):
    """Where a definition's parts lie in its pickle."""

    digest: bytes  # of that pickle
    is_part: bytes  # a flag for each object that the pickler found, in order
    ids: list[int]  # of the flagged objects
    parts: dict[int, int]  # by id, each part's number in the pickle's memo


class Marked(NamedTuple):
    """The last marks of a keyed object's entries, which show the entries that have since changed in place."""

    marks: Collection[object]
    versions: dict[int, Version]  # of the parts, by id


class Reading(NamedTuple):
    """The entries of a keyed object at one time."""

    entries: dict[Any, Any]
    # A new number each time that a key gets another value, so that a return to an earlier value is a change too.
    serials: dict[Any, int]


class Record:
    """One definition, as of the last time that it was sent."""

    export: Any = None  # an `Export`, if the script has imported the object from a module
    entries: "OriginalEntries | None" = None  # if it is keyed
    is_class = False
    sent = Sent(0, b"", [], {}, b"", False)
    layout = Layout(b"", b"", [], {})
    marked = Marked((), {})
    library_ids: Collection[int] = ()  # the objects in the pickle that are a library's own, and so are not parts
    holds: Collection["Record"] = ()  # keeps alive the records of the whole objects that the pickle refers to

    def __init__(self, name: str, lineage: object) -> None:
        self.name = name  # for errors
        self.lineage = lineage

    @property
    def value(self) -> Any:
        raise NotImplementedError

    @property
    def original(self) -> Any:
        """The record of the whole object."""
        return self

    @property
    def kind(self) -> str:
        return "keyed" if self.entries else "whole"

    def claim(self, ids: Collection[int]) -> None:
        owners.update(dict.fromkeys(ids, weakref.ref(self)))

    def release(self, ids: Collection[int]) -> None:
        mine = weakref.ref(self)
        for key in ids:
            if owners.get(key) is mine:
                owners.pop(key, None)


class Original(Record):
    """An object that travels as a definition of its own."""

    def __init__(self, value: object, name: str) -> None:
        super().__init__(name, new_version())
        self._value, self._weak = value, None

    @property
    def value(self) -> Any:
        return self._value if self._weak is None else self._weak()

    def keep_while_global(self) -> None:
        """Keeps this record while the object is a global, and holds the object weakly if its type allows that."""
        value = self.value
        _globals[id(value)] = self
        if self._weak is None and type(value).__weakrefoffset__:
            self._weak, self._value = weakref.ref(value, partial(_globals.pop, id(value))), None  # type: ignore[assignment]


class OriginalEntries(Record):
    """The entries of a keyed object, which are a second definition."""

    kind = "entries"
    _latest: Reading | None = None

    def __init__(self, keyed: Original) -> None:
        super().__init__(keyed.name, keyed.lineage)
        self._keyed = weakref.ref(keyed)

    @property
    def original(self) -> Original | None:
        return self._keyed()

    @property
    def value(self) -> Any:
        return getattr(self._keyed(), "value", None)

    def read(self) -> Reading:
        now = entries_of(self.value)
        self._latest = self._latest or Reading(dict(now), {})
        before, serials = self._latest
        if not _are_identical(now, before):
            now = dict(now)
            changed = [key for key, entry in now.items() if not is_same(before.get(key, ABSENT), entry)]
            serials = {key: serial for key, serial in serials.items() if key in now}
            self._latest = Reading(now, serials | dict.fromkeys(changed, new_version()))
        return self._latest

    def forget_unused(self) -> None:
        """Releases the entries that the script has deleted or replaced since they were read."""
        latest, keyed = self._latest, self.value
        if latest is not None and keyed is not None and not _are_identical(entries_of(keyed), latest.entries):
            now, before = dict(entries_of(keyed)), latest.entries.items()
            kept = {key: entry for key, entry in before if is_same(now.get(key, ABSENT), entry) or _is_small(entry)}
            dropped = set(map(id, latest.entries.values())) - set(map(id, now.values()))
            self._latest = Reading(kept, latest.serials)
            self.holds = [each for each in self.holds if id(each.value) not in dropped]


def _are_identical(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other)) and all(map(is_, one.values(), other.values()))


def _is_small(value: object) -> bool:
    return type(value) in ATOMS and sys.getsizeof(value) <= _MOST_KEPT


# The owner of each object, by id. A new object may have taken a dead one's id, so this is only a hint, which is
# checked by pickling the owner.
owners: dict[int, "weakref.ref[Record]"] = {}
_globals: dict[int, Original] = {}  # by the id of the object
# By name, for each global that has been sent: its namespace, its value, and how often it had been bound anew by then.
_bindings: dict[str, tuple[dict[str, Any], Callable[[], object], int]] = {}
_other_namespace: dict[str, Any] = {}  # see `note_namespace`
_versions = count()
_next_sweep = 0.0  # the earliest time for the next search for dropped entries
_tidy_size = 0  # the size of `owners` when its dead records were last removed


def new_version() -> Version:
    return (forks.origin << _SERIAL_BITS) + next(_versions)


def process_of(version: Version) -> int:
    return version >> _SERIAL_BITS


def owner_of(value: object) -> Record | None:
    reference = owners.get(id(value))
    owner = None if reference is None else reference()
    return None if owner is None or owner.value is None else owner


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def note_namespace(namespace: dict[str, Any]) -> None:
    """Notes the globals of a script's function. Under a profiler or in a spawned child they are not `__main__`'s."""
    global _other_namespace
    _other_namespace = {} if namespace is main_namespace() else namespace


def note_binding(namespace: dict[str, Any], name: str, value: object) -> int:
    """Notes that a global is being sent, and returns how often it has been bound anew since it was first sent."""
    _, held, number = _bindings.get(name) or (None, lambda: value, 0)
    if not is_same(held(), value):
        number += 1
    allows_weak_reference = type(value).__weakrefoffset__
    held = partial(_follow, weakref.ref(value)) if allows_weak_reference else lambda: value
    _bindings[name] = namespace, held, number
    return number


def sent_names() -> Collection[str]:
    return _bindings.keys()


def rebindings() -> Rebindings:
    """The sent names that the script has deleted or bound anew. It also releases their old values."""
    numbers = {}
    for name, (namespace, held, number) in _bindings.copy().items():
        value = held()
        if not is_same(value, namespace.get(name, ABSENT)):
            if value is not ABSENT and not _is_small(value):
                _bindings[name] = namespace, lambda: _GONE, number
            number += 1
        if number:
            numbers[name] = number, name not in namespace
    return numbers


def names_by_id() -> dict[int, str]:
    """The first name of each of the script's globals, by id. It also drops the records of former globals."""
    global _tidy_size
    names: dict[int, str] = {}
    for namespace in (main_namespace().copy(), _other_namespace.copy()):
        names.update(zip(map(id, reversed(namespace.values())), reversed(namespace), strict=True))
    for key in _globals.copy().keys() - names.keys():
        _globals.pop(key, None)
    if len(owners) > 2 * _tidy_size:
        for key in [key for key, owner in owners.copy().items() if owner() is None]:
            owners.pop(key, None)
        _tidy_size = len(owners)
    return names


def forget_unused() -> None:
    """Releases the globals and entries that the script has dropped."""
    global _next_sweep
    if _bindings:
        rebindings()
        names_by_id()
    started = time.monotonic()
    if started >= _next_sweep:
        records: list[Record] = list(_globals.values())
        for record in reached_from(records, lambda each: (each.entries or each).holds):
            if record.entries is not None:
                with suppress(Exception):  # the script may be changing the object meanwhile
                    record.entries.forget_unused()
        _next_sweep = started + (time.monotonic() - started) / _SWEEPING_SHARE


def _follow(reference: Callable[[], object]) -> object:
    value = reference()
    return _GONE if value is None else value


@at_exit
def _let_go() -> None:
    """Drops the held objects, which would otherwise outlive the script's other globals and their own modules."""
    note_namespace(main_namespace())
    _globals.clear()
    _bindings.clear()

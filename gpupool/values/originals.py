"""What the caller remembers of the globals that it has sent, so that later calls send the same objects the same way.

An `Original` lives while its object is a global, or while another object's pickle refers to it. The caller holds each
entry, and each global that allows no weak reference. Once the script drops one, the caller lets go of it when a
connection is idle or ends. A callback of the garbage collector could do that sooner, but could swallow a Ctrl-C.

Any thread may be stopped anywhere (see gpupool.reentry). So fields that belong together are one tuple.
"""

import atexit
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
from gpupool.values.objects import ABSENT, ATOMS, entries_of, is_same, reached_from

Version = int  # names one state of one object, in every process. A process's later versions are greater.

_SERIAL_BITS = 40
_GONE = object()  # in place of a value that has been let go
_MOST_KEPT = 1024  # bytes of a constant that is remembered after its name or key has moved on
_SWEEPING_SHARE = 0.01  # of an idle caller's time that looking for former entries may take


class Sent(NamedTuple):
    """The latest version of a definition, and all that the version stands for."""

    version: Version
    digest: bytes  # of its pickle
    stamps: list[object]  # for each object that it refers to, a value that changes when that object does
    tokens: dict[Any, int]  # by each part's number in the pickle's memo: its token if it lies in an entry, or else 0
    pickled_tokens: bytes
    is_first: bool


class Layout(NamedTuple):
    """Where a definition's parts lie in its pickle."""

    digest: bytes  # of that pickle
    is_part: bytes  # for each object that the pickler came to, in order
    ids: list[int]  # of those that are parts
    parts: dict[int, int]  # by id, each part's number in the pickle's memo


class Marked(NamedTuple):
    """What shows which entries have changed in place."""

    marks: Collection[object]  # of the entries
    tokens: dict[int, int]  # by id, for each part. A worker keeps its copy of a part while the token lasts.


class Reading(NamedTuple):
    """The entries of a keyed object at one time."""

    entries: dict[Any, Any]
    serials: dict[Any, int]  # for each key that has had a new value. So a return to an earlier value is a change too.


class Record:
    """One definition, as of the last time that it was sent."""

    export: Any = None  # the module that the script has imported it from: see gpupool.values.exports
    entries: "OriginalEntries | None" = None  # if it is keyed
    is_class = False
    sent = Sent(0, b"", [], {}, b"", False)
    layout = Layout(b"", b"", [], {})
    marked = Marked((), {})
    library_ids: Collection[int] = ()  # of the objects in it that are a library's own, and so are no parts
    holds: Collection["Record"] = ()  # the definitions that it referred to as a whole, and so keeps alive

    def __init__(self, name: str, lineage: object) -> None:
        self.name = name  # for errors
        self.lineage = lineage  # names the object in all its states

    @property
    def value(self) -> Any:
        raise NotImplementedError

    @property
    def original(self) -> Any:
        """The record of the whole object."""
        return self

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
        value = self.value
        _globals[id(value)] = self
        if self._weak is None and type(value).__weakrefoffset__:
            self._weak, self._value = weakref.ref(value, partial(_globals.pop, id(value))), None  # type: ignore[assignment]


class OriginalEntries(Record):
    """The entries of a keyed object, which are a second definition."""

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
        before, serials = self._latest = self._latest or Reading(dict(now), {})
        if not _are_identical(now, before):
            now = dict(now)
            changed = [key for key, entry in now.items() if not is_same(before.get(key, ABSENT), entry)]
            serials = {key: serial for key, serial in serials.items() if key in now}
            self._latest = Reading(now, serials | dict.fromkeys(changed, new_version()))
        return self._latest

    def forget_unused(self) -> None:
        """Lets go of the entries that the script has deleted or replaced since they were read."""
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


# By id, the definition in whose pickle each object lies. An id may have passed to another object since, so this only
# says which definition to pickle first.
owners: dict[int, "weakref.ref[Record]"] = {}
_globals: dict[int, Original] = {}  # by the id of the object
# By name, for each global that has been sent: its namespace, its value, and how often it had been bound anew by then.
_bindings: dict[str, tuple[dict[str, Any], Callable[[], object], int]] = {}
_other_namespace: dict[str, Any] = {}  # see `note_namespace`
_versions = count()
_next_sweep = 0.0  # the time before which no entries are looked at
_tidy_size = 0  # of `owners`, when it last had no dead ones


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
    """Notes that a global is being sent, and returns how often it has been bound anew since it first was."""
    _, held, number = _bindings.get(name) or (None, lambda: value, 0)
    number += not is_same(held(), value)
    is_weak = type(value).__weakrefoffset__
    _bindings[name] = namespace, partial(_follow, weakref.ref(value)) if is_weak else lambda: value, number
    return number


def sent_names() -> Collection[str]:
    return _bindings.keys()


def rebindings() -> dict[str, int]:
    """What `note_binding` would return now for each name, if that is not 0. It lets go of the names' former values."""
    numbers = {}
    for name, (namespace, held, number) in _bindings.copy().items():
        value = held()
        if not is_same(value, namespace.get(name, ABSENT)):
            if value is not ABSENT and not _is_small(value):
                _bindings[name] = namespace, lambda: _GONE, number
            number += 1
        if number:
            numbers[name] = number
    return numbers


def names_by_id() -> dict[int, str]:
    """The first name of each of the script's globals. Objects that are no longer among them are forgotten."""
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
    """Lets go of former globals and entries."""
    global _next_sweep
    if _bindings:
        rebindings()
        names_by_id()
    if (started := time.monotonic()) >= _next_sweep:
        records: list[Record] = list(_globals.values())
        for record in reached_from(records, lambda each: (each.entries or each).holds):
            if record.entries is not None:
                with suppress(Exception):  # the script may be changing the object meanwhile
                    record.entries.forget_unused()
        _next_sweep = started + (time.monotonic() - started) / _SWEEPING_SHARE


def _follow(reference: Callable[[], object]) -> object:
    value = reference()
    return _GONE if value is None else value


@atexit.register
def _let_go() -> None:
    """Drops the held objects, which would otherwise outlive the script's other globals and their own modules."""
    note_namespace(main_namespace())
    _globals.clear()
    _bindings.clear()

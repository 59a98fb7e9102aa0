"""A replica is a worker's copy of one version of a definition. It lives while a call, resident or name holds it.

A task's changes stay in the replica's object, and so last as long as the version does.

The versions of a keyed object share one object in the worker, so that references to it stay right. Making a version
*current* writes its entries into that object, except at the keys that the caller has left alone. But a resident keeps
the dicts and instances that it was loaded with, and later versions get another object. A task can then pass its own
version to the resident's method.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from typing import Any

from gpupool.values import classes
from gpupool.values.exports import Export
from gpupool.values.objects import ABSENT, entries_of, is_same
from gpupool.values.originals import Version
from gpupool.values.script import replicas

WHOLE = ...  # in place of a key, for an object that is not keyed

# The versions that this worker has of each keyed object, and of its entries. By kind of replica, and lineage.
_versions: weakref.WeakValueDictionary[object, weakref.WeakSet[Any]] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Replica:
    value: Any
    name: str
    lineage: object
    version: Version = 0
    needs: list["Replica"] = field(default_factory=list)  # kept alive, so that later preludes find the same objects
    parts: dict[int, Any] = field(default_factory=dict)  # by number
    part_versions: Collection[Version] = ()  # in the order of `parts`
    residents: set[int] = field(default_factory=set)  # the keys of the residents that the object holds
    export: Export | None = None
    serials: dict[Any, int] = field(default_factory=dict)  # see `Reading.serials`
    is_handle: bool = False

    def part(self, number: int | None) -> Any:
        return self.value if number is None else self.parts[number]

    def contents(self) -> dict[Any, Any]:
        """What the caller has sent, as a dict. A worker keeps or replaces each of its values separately."""
        return {WHOLE: self.value}

    def substitute(self, twins: dict[int, object]) -> None:
        """Replaces some of this replica's objects. `twins` maps the id of each to its replacement."""
        self.value = twins.get(id(self.value), self.value)
        self.parts = {number: twins.get(id(part), part) for number, part in self.parts.items()}


class EntriesReplica(Replica):
    """A keyed object's entries. Its value is a dict of them, as the caller has sent them."""

    def keep_unchanged_parts(self) -> None:
        """Takes each part that has kept its version from an earlier replica, with the tasks' changes to it."""
        self.versions = _versions.setdefault((EntriesReplica, self.lineage), weakref.WeakSet())
        kept: dict[Version, object] = {}
        for other in self.versions:
            if replicas.get(other.version) == other:
                kept.update(zip(other.part_versions, other.parts.values(), strict=True))
        if kept:
            parts = zip(self.part_versions, self.parts.values(), strict=True)
            self.substitute({id(part): kept[version] for version, part in parts if version in kept})
        self.versions.add(self)

    def contents(self) -> dict[Any, Any]:
        return self.value  # type: ignore[no-any-return]

    def substitute(self, twins: dict[int, object]) -> None:
        super().substitute(twins)
        self.value = {twins.get(id(key), key): twins.get(id(entry), entry) for key, entry in self.value.items()}
        self.serials = {twins.get(id(key), key): serial for key, serial in self.serials.items()}


class KeyedReplica(Replica):
    """A dict, a class or a plain object."""

    current: "KeyedReplica | None" = None  # the current version, or None if this one is current
    attributes: Collection[tuple[str, Any]] = ()  # what a dict has beside its entries, such as a default factory

    def take_object(self, taken: Container[int], kind: Any = dict, attributes: Any = ()) -> None:
        """Shares the object of another version, or makes an empty one. The objects in `taken` belong to residents."""
        others = (each.value for each in _versions.get((KeyedReplica, self.lineage), ()))
        self.value = next((each for each in others if type(each) is kind and id(each) not in taken), None)
        if self.value is None:  # the script's own `__new__` is skipped, as the entries already hold its work
            base = next(each for each in kind.__mro__ if "__new__" in vars(each) and not classes.is_copy(each))
            self.value = base.__new__(kind)
        self.attributes = attributes

    def fill(self, entries: Replica) -> None:
        """Gives this version its entries. They are written at once only if no other version uses the object."""
        self.entries, self.needs = entries, [*self.needs, entries]
        self.own: dict[Any, Any] = {}  # what tasks had assigned or deleted, when this version was last current
        self.versions = _versions.setdefault((KeyedReplica, self.lineage), weakref.WeakSet())
        self.current = next((each.current or each for each in self.versions), None)
        if self.current is None or self.current.value is not self.value:
            self._write({})
        self.versions.add(self)

    def assigned(self) -> dict[Any, Any]:
        """The entries that this worker has assigned, and `ABSENT` for each that it has deleted."""
        sent, now = self.entries.value, dict(entries_of(self.value))  # a thread may be changing the object
        assigned = {key: entry for key, entry in now.items() if sent.get(key, ABSENT) is not entry}
        assigned = {key: entry for key, entry in assigned.items() if not is_same(sent.get(key, ABSENT), entry)}
        return assigned | dict.fromkeys(sent.keys() - now.keys(), ABSENT)

    def is_same_at(self, key: Any, other: "KeyedReplica") -> bool:
        return is_same(self.entries.value.get(key, ABSENT), other.entries.value.get(key, ABSENT))

    def make_current(self, always_kept: set[Any]) -> None:
        """Makes this version current. What tasks have assigned is kept, except at keys that the caller has changed."""
        old = self.current
        assert old is not None

        def is_kept(key: Any) -> bool:
            was_left_alone = self.entries.serials.get(key) == old.entries.serials.get(key)
            return self.is_same_at(key, old) and (was_left_alone or key in always_kept)

        old.own = old.assigned()
        own = {key: entry for key, entry in self.own.items() if not is_kept(key)}
        self._write(own | {key: entry for key, entry in old.own.items() if is_kept(key)})
        for version in self.versions:
            version.current = self
        self.current, self.own = None, {}

    def _write(self, own: dict[Any, Any]) -> None:
        """Writes the caller's entries into the object, and then the worker's `own`."""
        wanted, entries = self.entries.value, entries_of(self.value)
        if own:
            wanted = {key: entry for key, entry in (wanted | own).items() if entry is not ABSENT}
        if isinstance(self.value, type):
            classes.write(self.value, wanted, entries.keys() - wanted.keys())
            classes.versioned.add(self.value)
            return
        for name, attribute in self.attributes:
            setattr(self.value, name, attribute)
        # A loop or a thread may be reading the object, so it is emptied only if its keys would otherwise be wrong.
        if list(entries) != list(wanted)[: len(entries)] or not {str}.issuperset(map(type, entries)):
            entries.clear()
        update = dict.update if type(entries) is Counter else type(entries).update  # a Counter's own would add
        update(entries, wanted)


def forget_holders(resident: int) -> set[Replica]:
    """Forgets the replicas that hold a resident, so that they are unpickled again. It returns them."""
    others, holders = set(replicas.values()), set[Replica]()
    while found := {each for each in others if resident in each.residents or not holders.isdisjoint(each.needs)}:
        others, holders = others - found, holders | found
    for holder in holders:
        del replicas[holder.version]
    return holders

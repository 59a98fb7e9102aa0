"""A replica is one version of a definition, as this worker has it. It lives while a call, resident or name holds it.

What tasks do to a replica's object stays in that object, and so lasts as long as the version does. A keyed object lasts
longer: it takes each version's entries in place, but for those that the caller has left alone. So references to it stay
right. The exception is a dict or instance that a resident was loaded with. The resident keeps that object, and later
versions get another, so that a task can pass its own version to the resident's method.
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
    needs: list["Replica"] = field(default_factory=list)  # held, so that they are the same objects when they come again
    parts: dict[int, Any] = field(default_factory=dict)  # by number
    tokens: Collection[int] = ()  # of the parts, in order
    residents: set[int] = field(default_factory=set)  # the keys of those that it holds
    origin: Export | None = None
    serials: dict[Any, int] = field(default_factory=dict)  # see `Reading.serials`
    is_handle: bool = False

    def part(self, number: int | None) -> Any:
        return self.value if number is None else self.parts[number]

    def contents(self) -> dict[Any, Any]:
        """What the caller has sent, under the keys by which a worker keeps or replaces it."""
        return {WHOLE: self.value}

    def substitute(self, twins: dict[int, object]) -> None:
        """Puts other objects in the place of some of its own. `twins` has them by the ids of those they replace."""
        self.value = twins.get(id(self.value), self.value)
        self.parts = {number: twins.get(id(part), part) for number, part in self.parts.items()}


class EntriesReplica(Replica):
    """A keyed object's entries. Its value is a dict of them, as the caller has sent them."""

    def keep_unchanged_parts(self) -> None:
        """Takes from the other versions the parts whose tokens are the same."""
        self.versions = _versions.setdefault((EntriesReplica, self.lineage), weakref.WeakSet())
        others: list[Any] = [each for each in self.versions if replicas.get(each.version) is each]
        kept = {token: part for each in others for token, part in zip(each.tokens, each.parts.values(), strict=True)}
        if kept:
            parts = zip(self.tokens, self.parts.values(), strict=True)
            self.substitute({id(part): kept[token] for token, part in parts if token in kept})
        self.versions.add(self)

    def contents(self) -> dict[Any, Any]:
        return self.value  # type: ignore[no-any-return]

    def substitute(self, twins: dict[int, object]) -> None:
        super().substitute(twins)
        self.value = {twins.get(id(key), key): twins.get(id(entry), entry) for key, entry in self.value.items()}
        self.serials = {twins.get(id(key), key): serial for key, serial in self.serials.items()}


class KeyedReplica(Replica):
    """A dict, a class or a plain object."""

    current: "KeyedReplica | None" = None  # the version that has the worker's entries, unless this one has
    attributes: Collection[tuple[str, Any]] = ()  # what a dict has beside its entries, such as a default factory

    def take_object(self, taken: Container[int], kind: Any = dict, attributes: Any = ()) -> None:
        """Takes another version's object, unless its id is `taken`. Otherwise it makes an empty one."""
        others = (each.value for each in _versions.get((KeyedReplica, self.lineage), ()))
        self.value = next((each for each in others if type(each) is kind and id(each) not in taken), None)
        if self.value is None:  # the script's own `__new__` does not run, as what that did is among the entries
            base = next(each for each in kind.__mro__ if "__new__" in vars(each) and not classes.is_copy(each))
            self.value = base.__new__(kind)
        self.attributes = attributes

    def fill(self, entries: Replica) -> None:
        self.entries, self.needs = entries, [*self.needs, entries]
        self.own: dict[Any, Any] = {}  # what this worker had assigned or deleted, when it last left this version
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
        """Takes over the worker's entries from the current version, but for the keys that the caller has changed."""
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
        """Gives the object the caller's entries, with these on top."""
        wanted, entries = self.entries.value, entries_of(self.value)
        if own:
            wanted = {key: entry for key, entry in (wanted | own).items() if entry is not ABSENT}
        if isinstance(self.value, type):
            classes.write(self.value, wanted, entries.keys() - wanted.keys())
            classes.versioned.add(self.value)
            return
        for name, attribute in self.attributes:
            setattr(self.value, name, attribute)
        # A loop or a thread may be reading the object, so it is emptied only if that is needed to put its keys right.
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

"""Unpickles the script's definitions, and keeps each for as long as a call, a resident or a name holds it.

What tasks do to a definition's object stays in that object, and so lasts as long as its version does. The entries of a
keyed object last longer. Each of its versions is another dict or instance, which gets the former version's objects for
the entries that the caller has left alone, and whatever tasks have assigned to those keys. A class is one object for
all its versions, and its attributes are changed in place.
"""

import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from gpupool.context import WorkerContext
from gpupool.values import classes
from gpupool.values.definitions import PickledDefinition
from gpupool.values.objects import ABSENT, entries_of, is_same
from gpupool.values.originals import Version
from gpupool.values.pickling import Unpickler
from gpupool.values.script import Prelude, defined

# The definitions that have versions in this worker, by lineage.
_versions: weakref.WeakValueDictionary[object, weakref.WeakSet[Any]] = weakref.WeakValueDictionary()


class Defined:
    """One version of a definition, as this worker has unpickled it."""

    mark: object = None  # if the script has imported it: see gpupool.worker.changes

    def __init__(
        self, version: Version, definition: PickledDefinition, needs: list["Defined"], worker: WorkerContext
    ) -> None:
        self.version, self.needs = version, needs  # holding those keeps them the same objects when they come again
        self.lineage, self.name, self.home = definition.lineage, definition.name, definition.home
        worker.resolved.clear()
        unpickler = _DefinitionUnpickler(definition.stream, definition.buffers)
        unpickler.needs = [need.part(part) for need, (_, part) in zip(needs, definition.needs, strict=False)]
        self.value = unpickler.load()
        numbers = pickle.loads(definition.tokens)
        self.tokens = numbers.values()
        memo: dict[int, Any] = unpickler.memo.copy() if numbers else {}
        self.parts = {number: memo[number] for number in numbers}
        self.serials: dict[Any, int] = {}  # of entries: a key gets another whenever the caller gives it a new value
        self.residents: set[int] = set(worker.resolved)  # the keys of those that it holds
        self.is_handle = any(worker.residents.get(key) is self.value for key in self.residents)

    def part(self, number: int | None) -> Any:
        return self.value if number is None else self.parts[number]

    def substitute(self, twins: dict[int, object]) -> None:
        """Makes it lead to other objects. `twins` has those by the ids of the objects whose places they take."""
        self.value = twins.get(id(self.value), self.value)
        self.parts = {number: twins.get(id(part), part) for number, part in self.parts.items()}


class Entries(Defined):
    """A version of a keyed object's entries, as the caller has them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sent: dict[Any, Any] = self.value[0]
        self.serials, self.value = self.value[1], None
        self.versions = _versions.setdefault((type(self), self.lineage), weakref.WeakSet())
        kept = {token: part for version in self.versions for token, part in version.parts_by_token()}
        if kept:
            self.substitute({id(part): kept[token] for token, part in self.parts_by_token() if token in kept})
        self.versions.add(self)

    def parts_by_token(self) -> Iterable[tuple[int, object]]:
        return zip(self.tokens, self.parts.values(), strict=True)

    def substitute(self, twins: dict[int, object]) -> None:
        super().substitute(twins)
        self.sent = {twins.get(id(key), key): twins.get(id(entry), entry) for key, entry in self.sent.items()}
        self.serials = {twins.get(id(key), key): serial for key, serial in self.serials.items()}


class Keyed(Defined):
    """A version of a dict, a class or a plain object."""

    current: "Keyed | None" = None  # the version that has the worker's entries, unless this one has

    def fill(self, entries: Entries) -> None:
        self.entries, self.needs = entries, [*self.needs, entries]
        self.own: dict[Any, Any] = {}  # what this worker had assigned or deleted, when it last left this version
        self.versions = _versions.setdefault((type(self), self.lineage), weakref.WeakSet())
        self.current = next((each.current or each for each in self.versions), None)
        if self.current is None or self.current.value is not self.value:
            self._write({})
        self.versions.add(self)

    def assigned(self) -> dict[Any, Any]:
        """The entries that this worker has assigned, and `ABSENT` for each that it has deleted."""
        sent, now = self.entries.sent, dict(entries_of(self.value))  # a thread may be changing it
        assigned = {key: entry for key, entry in now.items() if sent.get(key, ABSENT) is not entry}
        assigned = {key: entry for key, entry in assigned.items() if not is_same(sent.get(key, ABSENT), entry)}
        return assigned | dict.fromkeys(sent.keys() - now.keys(), ABSENT)

    def is_same_at(self, key: Any, other: "Keyed") -> bool:
        return is_same(self.entries.sent.get(key, ABSENT), other.entries.sent.get(key, ABSENT))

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
        wanted, entries = self.entries.sent, entries_of(self.value)
        if own:
            wanted = {key: entry for key, entry in (wanted | own).items() if entry is not ABSENT}
        if isinstance(self.value, type):
            classes.write(self.value, wanted, entries.keys() - wanted.keys())
            classes.versioned.add(self.value)
            return
        entries.clear()
        update = dict.update if type(entries) is Counter else type(entries).update  # a Counter's own would add
        update(entries, wanted)


class _DefinitionUnpickler(Unpickler):
    needs: list[object]

    def persistent_load(self, position: int) -> Any:
        return self.needs[position]


_KINDS = {"whole": Defined, "keyed": Keyed, "entries": Entries}


class Loading:
    """Unpickles those of a prelude's definitions that are new to this worker."""

    def __init__(self, prelude: Prelude, worker: WorkerContext, admit: Callable[[Defined], None]) -> None:
        """`admit` sees each new one before anything that refers to it is unpickled. It may raise."""
        self._prelude, self._worker, self._admit = prelude, worker, admit
        self._loaded: dict[Version, Any] = {version: defined.get(version) for version in prelude.definitions}
        self.definitions: list[Defined] = list(map(self._load, prelude.definitions))
        defined.update(self._loaded)  # only now, as an error may leave some of them unfinished

    def _load(self, version: Version) -> Any:
        if version not in self._loaded:  # an earlier prelude of the same map has brought it
            return defined[version]
        if self._loaded[version] is None:
            definition = PickledDefinition(*self._prelude.definitions[version])
            versions = [version for version, _ in definition.needs]
            needs = list(map(self._load, versions[:-1] if definition.kind == "keyed" else versions))
            if self._loaded[version] is None:  # or else one of those is keyed, and its entries have led here
                new = self._loaded[version] = _KINDS[definition.kind](version, definition, needs, self._worker)
                if isinstance(new, Keyed):
                    new.fill(self._load(versions[-1]))
                self._admit(new)
        return self._loaded[version]


def forget_holders(resident: int) -> set[Defined]:
    """Forgets the definitions that hold a resident, so that they are unpickled again. It returns them."""
    others, holders = set(defined.values()), set[Defined]()
    while found := {each for each in others if resident in each.residents or not holders.isdisjoint(each.needs)}:
        others, holders = others - found, holders | found
    for holder in holders:
        del defined[holder.version]
        if isinstance(holder, Entries):
            holder.versions.discard(holder)
    return holders

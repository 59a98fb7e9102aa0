"""Protects the initializer's changes to the script's globals, because the initializer never runs again.

A call fails, and names the global, if the caller has changed:

- a name, key or attribute that the initializer has assigned, or
- an object that the initializer has changed in place. The caller may still delete it, or put another in its place.

There is no conflict if both sides have arrived at equal values. Each process of a shared pool has its own objects,
so globals from different processes are matched by name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from gpupool.context import WorkerContext
from gpupool.errors import GpuPoolError
from gpupool.values.definitions import PickledDefinition
from gpupool.values.marks import Marker
from gpupool.values.objects import ABSENT, entries_of, has_state, is_constant
from gpupool.values.originals import Rebindings, Version, main_namespace, process_of
from gpupool.worker.baselines import Baseline
from gpupool.worker.imported import ImportedObjects
from gpupool.worker.replicas import WHOLE, KeyedReplica, Replica
from gpupool.worker.scopes import Binding, Scope


class _Placeholder(NamedTuple):
    """The caller's value of a name that the initializer has assigned, such as the None in `model = None`."""

    binding: Binding
    mark: object


class InitializerWork:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        # The names that the initializer has assigned. None means that the caller has sent no value for the name yet.
        self.names: dict[str, _Placeholder | None] = {}
        # By lineage: the keys that it has assigned, the keys that it has changed in place, and the object beforehand.
        self._assigned: dict[object, set[Any]] = {}
        self._changed: dict[object, set[Any]] = {}
        self._baselines: dict[object, Baseline] = {}
        self._by_name: dict[str, Replica] = {}  # the replicas of those baselines
        self._rebindings: Rebindings = {}  # see `Prelude.rebindings`

    @contextmanager
    def watching(self, scope: Scope, bound: dict[str, Binding], imported: ImportedObjects) -> Iterator[None]:
        """Notes what the initializer does inside the block. `bound` has each name's present binding."""
        owners = {id(part): each for each in scope.definitions for part in (each.value, *each.parts.values())}
        residents = set(map(id, self._worker.residents.values()))

        def stand_in(replica: Replica, key: int) -> int | None:
            return key if key in residents or owners.get(key, replica) is not replica else None

        changeable = [each for each in scope.definitions if each.lineage and not isinstance(each, KeyedReplica)]
        baselines = [Baseline(each, partial(stand_in, each)) for each in changeable]
        before = main_namespace().copy()
        yield
        for name, value in main_namespace().copy().items():
            binding = bound.get(name)
            if value is not before.get(name, ABSENT) and (binding is None or value is not binding.sent):
                self.names[name] = None if binding is None else _Placeholder(binding, self._mark(binding.sent))
        for keyed in (*imported.keyed, *scope.keyed):
            self._assigned[keyed.lineage] = set((keyed.current or keyed).assigned())
        for baseline in (*imported.baselines.values(), *baselines):
            replica = baseline.replica
            self._changed[replica.lineage] = baseline.changed_keys()
            if self._changed[replica.lineage] or self._assigned.get(replica.lineage):
                self._baselines[replica.lineage], self._by_name[replica.name] = baseline, replica
        self._rebindings = scope.rebindings

    def lineage_of(self, version: Version, definition: PickledDefinition, rebindings: Rebindings) -> object:
        """A definition's lineage here. Another process's global takes that of the initializer's global of that name."""
        name = definition.name
        own = self._by_name.get(name) if name and definition.lineage and not definition.export else None
        is_foreign = own is not None and process_of(own.version) != process_of(version)
        if own is not None and is_foreign and rebindings.get(name) == self._rebindings.get(name):
            return own.lineage
        return definition.lineage

    def keeps_name(self, name: str, own: object, new: Binding) -> bool:
        """Whether a name keeps the initializer's value, `own`. It raises if the new binding conflicts with that."""
        if name not in self.names:
            return False
        placeholder = self.names[name] = self.names[name] or _Placeholder(new, self._mark(new.sent))
        if new is placeholder.binding or new.sent is ABSENT:
            return True
        may_be_same = is_constant(new.sent) or new.times_rebound == placeholder.binding.times_rebound
        if may_be_same and self._mark(new.sent) == placeholder.mark:
            return True
        self._require_equal(own, new.sent, name, WHOLE)
        del self.names[name]
        return False

    def protect(self, new: Replica) -> None:
        """Gives a new version the objects that the initializer has changed in place, or raises if it cannot."""
        baseline = self._baselines.get(new.lineage)
        if baseline is None or new.version == baseline.replica.version:
            return
        old, changed = baseline.replica, self._changed[new.lineage]
        own = old.contents()

        def is_replaced(key: Any) -> bool:
            is_same_object = key in own and old.serials.get(key) == new.serials.get(key)  # to the caller
            return is_same_object and not is_constant(own[key]) and new.contents().get(key, own[key]) is not own[key]

        if replaced := set(filter(is_replaced, changed | self._assigned.get(new.lineage, set()))):
            baseline.reuse_in(new, replaced)
        for key in list(filter(is_replaced, changed)):
            self._require_equal(own[key], new.contents()[key], new.name, key)
            changed.remove(key)

    def make_current(self, new: KeyedReplica) -> None:
        """Makes a version current, or raises if that would replace an entry that the initializer has assigned."""
        old, keys = new.current, self._assigned.get(new.lineage, set())
        if old is not None:
            for key in [key for key in keys if not new.is_same_at(key, old)]:
                own = entries_of(old.value).get(key, ABSENT)
                self._require_equal(own, new.entries.value.get(key, ABSENT), new.name, key)
                keys.remove(key)
            new.make_current(always_kept=keys)

    def _require_equal(self, own: object, callers: object, name: str, key: object) -> None:
        if self._mark(own) != self._mark(callers):
            where = repr(name) if key is WHOLE else f"{name!r}, at {key!r}"
            raise GpuPoolError(
                f"the caller and the initializer have both changed the script's global {where}, so the initializer's "
                "work would be lost. Keep that work in a global or a key that the caller leaves alone, or in an "
                "object from pool.load."
            )

    def _mark(self, value: object) -> object:
        residents = {id(resident): [key] for key, resident in self._worker.residents.items() if has_state(resident)}
        return Marker(residents.get).mark(value)

"""Unpickles the definitions of a prelude that this worker does not have yet."""

import pickle
from collections.abc import Callable, Container
from typing import Any

from gpupool.context import WorkerContext
from gpupool.values.definitions import PickledDefinition
from gpupool.values.exports import Export
from gpupool.values.originals import Version
from gpupool.values.pickling import Unpickler
from gpupool.values.script import Prelude, replicas
from gpupool.worker.imported import ImportedObjects
from gpupool.worker.initializer import InitializerWork
from gpupool.worker.replicas import EntriesReplica, KeyedReplica, Replica

_KINDS = {"whole": Replica, "keyed": KeyedReplica, "entries": EntriesReplica}


class Loading:
    def __init__(
        self, prelude: Prelude, worker: WorkerContext, initializer: InitializerWork, imported: ImportedObjects
    ) -> None:
        self._prelude, self._worker, self._initializer, self._imported = prelude, worker, initializer, imported
        self.finished: list[Replica] = [replicas[version] for version in prelude.definitions if version in replicas]
        self._unfinished: dict[Version, Replica] = {}  # not yet in `replicas`, as an error may leave them incomplete

    def run(self, residents_objects: Container[int], bind_arrived: Callable[["Loading"], None]) -> None:
        """Loads every definition. `residents_objects` has the ids of the keyed objects that residents keep.

        `bind_arrived` is called before each pickle that runs the script's code, as that code may read globals.
        """
        self._residents_objects, self._bind_arrived = residents_objects, bind_arrived
        named = {version: PickledDefinition(*fields) for version, fields in self._prelude.definitions.items()}
        self._imported.arriving = {each.export[0] for each in named.values() if each.export}
        for version, definition in named.items():
            if version not in replicas:
                try:
                    self._load(version)
                    replicas.update(self._unfinished)
                    self.finished += self._unfinished.values()
                except Exception:
                    if not definition.is_guessed:
                        raise
                self._unfinished = {}

    def find(self, version: Version) -> Replica | None:
        return self._unfinished.get(version) or replicas.get(version)

    def _load(self, version: Version) -> Replica:
        if (known := self.find(version)) is not None:
            return known
        definition = PickledDefinition(*self._prelude.definitions[version])
        versions = [need for need, _ in definition.needs]
        entries = versions.pop() if definition.kind == "keyed" else None
        needs = list(map(self._load, versions))
        if (known := self.find(version)) is not None:  # one of the needs is keyed, and its entries have led here
            return known
        new = self._unfinished[version] = self._unpickle(version, definition, needs)
        if entries is not None and isinstance(new, KeyedReplica):
            new.fill(self._load(entries))
            self._initializer.make_current(new)
        else:
            self._imported.join(new)
            self._initializer.protect(new)
        return new

    def _unpickle(self, version: Version, definition: PickledDefinition, needs: list[Replica]) -> Replica:
        if definition.runs_script:
            self._bind_arrived(self)
        worker = self._worker
        export = Export(*definition.export) if definition.export else None
        worker.resolved.clear()
        unpickler = _DefinitionUnpickler(definition.stream, definition.buffers)
        unpickler.needs = [need.part(part) for need, (_, part) in zip(needs, definition.needs, strict=False)]
        value = unpickler.load()
        versions = pickle.loads(definition.part_versions)
        memo: dict[int, Any] = unpickler.memo.copy() if versions else {}
        parts = {number: memo[number] for number in versions}
        residents = set(worker.resolved)
        lineage = self._initializer.lineage_of(version, definition, self._prelude.rebindings)
        lineage = self._imported.lineage_of(export, lineage) if export else lineage
        kind = _KINDS[definition.kind]
        new = kind(value, definition.name, lineage, version, needs, parts, versions.values(), residents, export)
        new.is_handle = any(worker.residents.get(key) is value for key in residents)
        if isinstance(new, EntriesReplica):
            new.value, new.serials = value
            new.keep_unchanged_parts()
        elif isinstance(new, KeyedReplica) and not isinstance(value, type):
            new.take_object(self._residents_objects, *value)
        return new


class _DefinitionUnpickler(Unpickler):
    needs: list[object]

    def persistent_load(self, position: int) -> Any:
        return self.needs[position]

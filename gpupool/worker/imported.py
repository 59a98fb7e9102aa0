"""Handles the objects that the script has imported from the user's modules, as by `from m import obj`.

A worker that imports `m` gets an `obj` of its own. The script's global and the module's must still be one object, and
the caller's value holds for both, as it would after a fork.

- Where the caller's object equals the one that the worker imported, the worker keeps its own.
- Otherwise a keyed object is updated in place. Any other is replaced, under all its names in the user's modules.
- If a module would still hold an object that has been replaced, the call fails.

No module is imported for this, as that may be slow or impossible. A module that is imported later gets the object then.
"""

import gc
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from gpupool.errors import GpuPoolError
from gpupool.importing import when_imported
from gpupool.values.exports import Export, ModuleGlobal
from gpupool.values.marks import Marker
from gpupool.values.modules import MAIN_NAMES, contents_of, is_library
from gpupool.values.objects import ATOMS, entries_of, has_state, is_keyed, is_opaque
from gpupool.values.originals import process_of
from gpupool.worker.baselines import Baseline
from gpupool.worker.replicas import EntriesReplica, KeyedReplica, Replica


@dataclass
class _Imported:
    value: object  # what the module was imported with, or has last been given
    mark: object  # as of its import


class ImportedObjects:
    """Treats a module's object as an early version of the script's global. The lineage of both is the object's home."""

    def __init__(self) -> None:
        self.baselines: dict[object, Baseline] = {}  # by home
        self.keyed: list[KeyedReplica] = []
        self.arriving: set[ModuleGlobal] = set()  # the homes of the objects in the prelude that was read last
        self._imported: dict[ModuleGlobal, _Imported] = {}
        self._awaited: set[ModuleGlobal] = set()
        self._first_marks: dict[object, object] = {}  # by home and process
        self._wanted = weakref.WeakValueDictionary[ModuleGlobal, Replica]()  # what each module must be given
        self._fits = weakref.WeakKeyDictionary[Replica, bool]()  # whether it can take the place of the module's object

    def await_import(self, home: ModuleGlobal) -> None:
        """Marks a module's object as soon as the module is imported, before this worker's code can change it."""
        if home not in self._awaited and home not in self._imported:
            self._awaited.add(home)
            when_imported(home[0], partial(self._note, home))

    def lineage_of(self, export: Export, lineage: Any) -> object:
        """The object's home. A second object from the same home, as after a reload, keeps its own lineage."""
        self.await_import(export.home)
        first_mark = self._first_marks.setdefault((export.home, process_of(lineage)), export.first_mark)
        return export.home if first_mark == export.first_mark else lineage

    def join(self, new: Replica) -> None:
        """Gives a new replica the module's own objects, wherever the script has not changed them."""
        if new.export is not None and new.lineage in self.baselines:
            is_unchanged = new.export.is_still(self._imported[new.export.home].mark)
            replaced = self.baselines[new.lineage].reuse_in(new, is_unchanged=is_unchanged)
            if isinstance(new, EntriesReplica) and not is_unchanged and self._is_any_held(replaced, new.export.home):
                raise _refusal(new.name, new.export.home)

    def give(self, replica: Any) -> None:
        """Puts a replica's object in its module. If that cannot be done, it raises unless the two objects are equal."""
        home = replica.export.home
        self._wanted[home] = replica
        self.await_import(home)
        if home in self._imported:
            self._replace(self._imported[home], replica)

    def _replace(self, own: _Imported, replica: Any) -> None:
        if own.value is replica.value:
            return
        home = replica.export.home
        module, name = home
        contents = contents_of(sys.modules.get(module))
        if replica not in self._fits:
            old, new = _objects_in(own.value), _objects_in(replica.value)  # kept, so that no id is reused
            fits = contents.get(name) is own.value and not self._is_any_held(old.keys() - new.keys(), home)
            if not fits and not replica.export.is_still(own.mark, Marker().mark(contents.get(name))):
                raise _refusal(replica.name, home)
            self._fits[replica] = fits
        if self._fits[replica]:
            for namespace in _users_namespaces() if has_state(own.value) else ():
                namespace.update({key: replica.value for key, each in namespace.copy().items() if each is own.value})
            contents[name] = own.value = replica.value

    def _is_any_held(self, ids: set[int], home: ModuleGlobal) -> bool:
        """Whether the user's modules hold any of these objects, other than inside a global that is being replaced."""
        if not ids:
            return False
        homes = {home, *self.arriving, *(set(self._wanted) - self._imported.keys())}
        seen = {id(contents_of(sys.modules.get(module)).get(name)) for module, name in homes}
        level = [each for namespace in _users_namespaces() for each in list(namespace.values()) if id(each) not in seen]
        seen.update(id(contents_of(module)) for module in sys.modules.copy().values())
        while level and ids.isdisjoint(map(id, level)):
            fresh = {id(each): each for each in level if type(each) not in ATOMS and id(each) not in seen}
            seen.update(fresh)
            level = gc.get_referents(*filter(_may_hold_users_objects, fresh.values()))
        return bool(level)

    def _note(self, home: ModuleGlobal, module: ModuleType) -> None:
        """Runs once a module is imported. It gives the module the script's object, or records the module's own."""
        self._awaited.discard(home)
        contents, name = contents_of(module), home[1]
        if name not in contents:
            return
        value, wanted = contents[name], self._wanted.get(home)
        own = _Imported(value, Marker().mark(value))
        if wanted is not None:
            self._replace(own, wanted)
        else:
            replica, stand_ins = Replica(value, name, home), {}
            with suppress(TypeError):  # it cannot be sent
                if is_keyed(value):
                    replica, stand_ins = EntriesReplica(dict(entries_of(value)), name, home), {id(value): name}
                    self.keyed.append(KeyedReplica(value, name, home))
                    self.keyed[-1].fill(replica)
            self.baselines[home] = Baseline(replica, stand_ins.get)
        self._imported[home] = own


def _objects_in(value: object) -> dict[int, object]:
    marker = Marker()
    marker.mark(value)
    return {id(each): each for each in marker.held if has_state(each)}


def _users_namespaces() -> list[dict[str, Any]]:
    modules = sys.modules.copy().items()
    return [contents_of(module) for name, module in modules if name not in MAIN_NAMES and not is_library(name)]


def _may_hold_users_objects(value: Any) -> bool:
    """False for a library's class or opaque object, and for gpupool's objects, which lead to the whole worker."""
    kind = type(value)
    if issubclass(kind, type):
        return not is_library(str(value.__module__))
    return not is_opaque(kind) and not str(kind.__module__).startswith("gpupool.")


def _refusal(name: str, home: ModuleGlobal) -> GpuPoolError:
    return GpuPoolError(
        f"the script's global {name!r} differs from {'.'.join(home)} in the worker, and cannot take its place: a "
        "module also holds it or a part of it elsewhere, as in a default argument, or has assigned the name anew. "
        f"Refer to it as {'.'.join(home)} and change it in the initializer, or give the script a copy of its own."
    )

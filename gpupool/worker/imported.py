"""The objects that the script has taken from the user's modules, as by `from m import obj`. A worker imports its own.

Only the caller can tell that the script has changed such an object, and only from the time that it first sends it.

- If it was then equal to the worker's object as imported, the two are one. A keyed object takes later changes in place.
- Otherwise the script's functions get a copy, and the log says so. The script may have changed the object earlier, or
  the module may make a different one in each process, so this is no reason to fail.
- A later change that reaches only a copy fails any call that brings code which might read the module's object.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import NamedTuple

from gpupool import context
from gpupool.errors import GpuPoolError
from gpupool.importing import when_imported
from gpupool.values.cloudpickle_internals import global_names
from gpupool.values.exports import ModuleGlobal, Origin
from gpupool.values.marks import Marker
from gpupool.values.modules import contents_of, is_library
from gpupool.values.objects import entries_of, is_held_only_by, is_keyed
from gpupool.worker.baselines import Baseline
from gpupool.worker.replicas import EntriesReplica, KeyedReplica, Replica


class _Imported(NamedTuple):
    value: object
    mark: object  # as of its import
    is_used: bool  # by a function of the module, or by anything else that has kept it


class ImportedObjects:
    """Each of a module's objects is an early version of the script's, whose lineage is the object's home."""

    def __init__(self) -> None:
        self._imported: dict[ModuleGlobal, _Imported] = {}
        self.baselines: dict[object, Baseline] = {}  # by home
        self.keyed: list[KeyedReplica] = []
        self._awaited: set[ModuleGlobal] = set()
        self._copied: set[object] = set()  # the lineages that are apart from their modules' objects

    def await_import(self, home: ModuleGlobal) -> None:
        """Marks a module's object as soon as the module is imported, before this worker's code can change it."""
        if home not in self._awaited and home not in self._imported:
            self._awaited.add(home)
            when_imported(home[0], partial(self._note, home))

    def lineage_of(self, origin: Origin, lineage: object) -> object:
        self.await_import(origin.home)
        own = self._imported.get(origin.home)
        if own is not None and own.mark == origin.first_mark and lineage not in self._copied:
            return origin.home
        self._copied.add(lineage)
        return lineage

    def join(self, new: Replica) -> None:
        """Gives a new replica the module's own objects, wherever the script has not changed them."""
        if new.origin is not None and new.lineage in self.baselines:
            self.baselines[new.lineage].lend(new, is_unchanged=not new.origin.is_changed)

    def check_copies(self, replicas: Iterable[Replica], modules: Iterable[str]) -> None:
        """Warns or raises for those of a call's replicas that are copies. `modules` are those that the call uses."""
        for replica in replicas:
            origin = None if isinstance(replica, EntriesReplica) else replica.origin
            own = origin and self._imported.get(origin.home)
            if origin is None or own is None or replica.value is own.value:
                continue
            module, full_name = origin.home[0], ".".join(origin.home)
            if origin.is_changed and own.is_used and not all(map(is_library, modules)):
                raise GpuPoolError(
                    f"the script has changed its global {replica.name!r} since it was first sent, and the code of "
                    f"{module} would not see that change. Make it in the initializer, and refer to the object as "
                    f"{full_name}; or give the script a copy of its own."
                )
            if origin.is_changed or own.mark != origin.first_mark:
                context.warn(
                    f"the script's global {replica.name!r} differs from {full_name} as a worker imports it. The "
                    f"script's functions get the caller's, and those of {module} the worker's. Set it in the "
                    "initializer for both."
                )

    def _note(self, home: ModuleGlobal, module: ModuleType) -> None:
        self._awaited.discard(home)
        contents, name = contents_of(module), home[1]
        if name not in contents:
            return
        is_used = not is_held_only_by(contents, name) or name in _globals_used_in(module)
        value = contents[name]
        replica, stand_ins = Replica(value, name, home), {}
        with suppress(TypeError):  # it cannot be sent
            if is_keyed(value):
                replica, stand_ins = EntriesReplica(dict(entries_of(value)), name, home), {id(value): name}
                self.keyed.append(KeyedReplica(value, name, home))
                self.keyed[-1].fill(replica)
        self.baselines[home] = Baseline(replica, stand_ins.get)
        self._imported[home] = _Imported(value, Marker().mark(value), is_used)


def _globals_used_in(module: ModuleType) -> set[str]:
    """The globals that a module's functions refer to."""
    get_code = getattr(module.__loader__, "get_code", lambda _: None)
    code: CodeType | None = get_code(module.__name__)
    return set(vars(module) if code is None else global_names(code))

"""The worker's `__main__`, where the caller's definitions meet the globals that tasks assign.

A name that code in this worker has assigned is the worker's from then on. Every other name follows the
caller, as of the call that is running: calls made with different values of a global can alternate.
"""

import importlib
import weakref
from types import FunctionType, ModuleType
from typing import Any

from gpupool.context import WorkerContext
from gpupool.values.pickling import unpickle
from gpupool.values.script import Defined, Prelude, defined, main_namespace

_ABSENT = object()

_DEPTH = 4
_MOST_NESTED = 1000

Snapshot = dict[Any, tuple[Any, "Snapshot"]] | int | None


class Scope:
    """The definitions of one call, map or resident. Holding it keeps them."""

    def __init__(self) -> None:
        self.definitions: list[Defined] = []
        self.bindings: dict[str, Defined] = {}
        self.residents: set[int] = set()  # those that a recipe refers to


class Namespace:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._globals = main_namespace()
        self._bound: dict[str, Defined] = {}
        self._entered: weakref.ref[Scope] | None = None  # until anything else is defined, bound or forgotten
        self._class_versions: weakref.WeakKeyDictionary[type, weakref.ref[Defined]] = weakref.WeakKeyDictionary()

    def extend(self, scope: Scope, prelude: Prelude) -> None:
        self._entered = None
        for module in prelude.imports:
            importlib.import_module(module)
        for digest, lineage, pickled, references in prelude.definitions:
            definition = defined.get(digest)
            if definition is None:
                self._worker.resolved.clear()
                value = unpickle(pickled)
                source = pickled if isinstance(value, type) else None
                needs = [defined[reference] for reference in references]
                residents = self._worker.resolved.union(*(need.residents for need in needs))
                definition = defined[digest] = Defined(value, lineage, snapshot(value), needs, residents, source)
                if source is not None:
                    self._class_versions[value] = weakref.ref(definition)
            scope.definitions.append(definition)
        scope.bindings.update((name, defined[digest]) for name, digest in prelude.bindings.items())

    def resume(self, scope: Scope) -> None:
        """`enter`, for a scope that never grows."""
        if self._entered is None or self._entered() is not scope or not scope.bindings.keys() <= self._globals.keys():
            self.enter(scope)
            self._entered = weakref.ref(scope)

    def enter(self, scope: Scope) -> None:
        self._entered = None
        for definition in scope.definitions:
            if definition.source is not None and self._class_versions[definition.value]() is not definition:
                unpickle(definition.source)
                self._class_versions[definition.value] = weakref.ref(definition)
        for name, definition in scope.bindings.items():
            if not self._is_assigned(name):
                old = self._bound.get(name, definition)
                is_newer = old is not definition and old.lineage == definition.lineage
                if is_newer and carry_over(old.value, old.pristine, definition.value) is old.value:
                    definition = old
                self._globals[name] = definition.value
                self._bound[name] = definition

    def forget(self, resident: int) -> None:
        """Lets go of the globals that would keep an unloaded resident alive."""
        self._entered = None
        for digest, definition in list(defined.items()):
            if resident in definition.residents:
                del defined[digest]
        for name, definition in list(self._bound.items()):
            if resident in definition.residents:
                if not self._is_assigned(name):
                    self._globals.pop(name, None)
                del self._bound[name]

    def _is_assigned(self, name: str) -> bool:
        current: Any = self._globals.get(name, _ABSENT)
        return current is not _ABSENT and (name not in self._bound or current is not self._bound[name].value)


def snapshot(value: object, depth: int = _DEPTH) -> Snapshot:
    """What `value` holds now, by identity."""
    if isinstance(value, list | set):
        return len(value)
    entries = _entries(value) if depth else None
    if entries is None:
        return None
    depth = depth - 1 if len(entries) <= _MOST_NESTED else 0
    return {key: (entry, snapshot(entry, depth)) for key, entry in entries.items()}


def carry_over(old: Any, pristine: Snapshot, new: Any) -> Any:
    """`new`, with the changes made to `old` since its snapshot."""
    if isinstance(pristine, int):
        return old if len(old) != pristine else new
    before, after = _entries(old), _entries(new)
    if pristine is not None and before is not None and after is not None and before is not after:
        for key, entry in before.items():
            if key not in pristine or entry is not pristine[key][0]:
                after[key] = entry
            elif key in after and type(after[key]) is type(entry):
                after[key] = carry_over(entry, pristine[key][1], after[key])
    return new


def _entries(value: object) -> dict[Any, Any] | None:
    if isinstance(value, type | FunctionType | ModuleType):
        return None
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return entries if isinstance(entries, dict) else None

"""Refuses a change of the caller's that cannot take effect in this worker.

- It would undo what the initializer has done, which nothing would do again.
- It is to an object that the script has imported from a module whose own code uses that object too.

These are the only places where a worker compares contents.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from gpupool.context import WorkerContext
from gpupool.errors import GpuPoolError
from gpupool.values.cloudpickle_internals import global_names
from gpupool.values.exports import ModuleGlobal
from gpupool.values.marks import Marker
from gpupool.values.objects import ABSENT, entries_of, has_state, is_constant, is_held_only_by, reached_from
from gpupool.worker.definitions import Defined, Entries, Keyed

_WHOLE = object()  # in place of a key, for an object that is not keyed


def _marker_in(worker: WorkerContext) -> Marker:
    return Marker({id(resident): [key] for key, resident in worker.residents.items() if has_state(resident)}.get)


def _entries_of(definition: Defined) -> dict[Any, Any]:
    return definition.sent if isinstance(definition, Entries) else {_WHOLE: definition.value}


class SetUp:
    """What the initializer has done to the script's objects. What other code does to them needs no watching."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        # By lineage: the version that it has changed in place, and under which keys; and the keys that it has assigned.
        self._changed: dict[object, tuple[Defined, list[Any]]] = {}
        self._assigned: dict[object, set[Any]] = {}

    @contextmanager
    def watching(self, definitions: list[Defined]) -> Iterator[None]:
        owners = {id(part): each for each in definitions for part in (each.value, *each.parts.values())}
        residents = set(map(id, self._worker.residents.values()))

        def marks_of(definition: Defined) -> dict[Any, object]:
            marker = Marker(lambda key: key if key in residents or owners.get(key, definition) != definition else None)
            entries = _entries_of(definition).items()
            return {key: marker.mark_in_place(entry) for key, entry in entries if not is_constant(entry)}

        before = {each: marks_of(each) for each in definitions if each.lineage and not isinstance(each, Keyed)}
        yield
        for each, marks in before.items():
            self._changed[each.lineage] = each, [key for key, mark in marks_of(each).items() if mark != marks[key]]
        self._assigned = {each.lineage: set(each.assigned()) for each in definitions if isinstance(each, Keyed)}

    def allow_replacing(self, new: Defined) -> None:
        """Raises if a new version would replace an object that the initializer has changed in place.

        The caller may still put another object under the name or key, or delete it.
        """
        old, keys = self._changed.get(new.lineage, (new, []))
        for key in list(keys) if new.version != old.version else ():
            own, callers = _entries_of(old)[key], _entries_of(new).get(key, ABSENT)
            if callers is not own and callers is not ABSENT and old.serials.get(key) == new.serials.get(key):
                self.require_equal(own, callers, new.name, key)
                keys.remove(key)

    def make_current(self, new: Keyed) -> None:
        """Moves the worker's entries to this version, or raises if it would lose one of the initializer's."""
        old, keys = new.current, self._assigned.get(new.lineage, set())
        assert old is not None
        for key in [key for key in keys if not new.is_same_at(key, old)]:
            own = entries_of(old.value).get(key, ABSENT)
            self.require_equal(own, new.entries.sent.get(key, ABSENT), new.name, key)
            keys.remove(key)
        new.make_current(always_kept=keys)

    def require_equal(self, own: object, callers: object, name: str, key: object = _WHOLE) -> None:
        if _marker_in(self._worker).mark(own) != _marker_in(self._worker).mark(callers):
            where = repr(name) if key is _WHOLE else f"{name!r}, at {key!r}"
            raise GpuPoolError(
                f"the caller and the initializer have both changed the script's global {where}, so the initializer's "
                "work would be lost. Keep that work in a global or a key that the caller leaves alone, or in an "
                "object from pool.load."
            )


class _Imported(NamedTuple):
    """A module's object, as this worker first saw it."""

    mark: object
    parts: list[object]  # the objects in it, in the order that they were marked in
    is_used: bool  # by a function of the module, or by anything else that has kept it


class Imports:
    """The objects that the script has imported from the user's modules. This worker imports its own."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._imported: dict[ModuleGlobal, _Imported] = {}

    def note(self, home: ModuleGlobal) -> None:
        """Marks a module's object, before this worker's code can change it."""
        module = importlib.import_module(home[0])
        if home not in self._imported and home[1] in vars(module):
            is_used = not is_held_only_by(vars(module), home[1]) or home[1] in _globals_used_in(module)
            self._imported[home] = _Imported(*self._mark(vars(module)[home[1]]), is_used)

    def join(self, definition: Defined) -> None:
        """Uses the module's object in place of a new copy, unless the script has changed it."""
        home, parts = definition.home, list[object]()
        if home is None:
            return
        if definition.mark is None:
            definition.mark, parts = self._mark(definition.value)
        if home[0] in sys.modules:
            self.note(home)
        own = self._imported.get(home)
        if own is not None and own.mark == definition.mark and parts:
            twins = {id(copy): each for copy, each in zip(parts, own.parts, strict=True)}
            for each in reached_from([definition], lambda each: each.needs):
                each.substitute(twins)
        elif own is not None and own.mark != definition.mark and own.is_used:
            raise GpuPoolError(
                f"the script's global {definition.name!r} differs from {'.'.join(home)} as a worker imports it, so "
                f"the code of {home[0]} would not see the script's change. Make the change in the initializer, and "
                f"refer to the object as {'.'.join(home)}; or give the script a copy of its own."
            )

    def _mark(self, value: object) -> tuple[object, list[object]]:
        marker = _marker_in(self._worker)
        mark = marker.mark(value)
        return mark, marker.held


def _globals_used_in(module: ModuleType) -> set[str]:
    """The globals that a module's functions refer to."""
    get_code = getattr(module.__loader__, "get_code", lambda _: None)
    code: CodeType | None = get_code(module.__name__)
    return set(vars(module) if code is None else global_names(code))

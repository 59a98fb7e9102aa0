"""The worker's `__main__`, where the caller's definitions meet what tasks do to them.

The rule: a call sees the script's globals as they were when it was made, with this worker's own changes on top,
and fails if both sides have changed the same thing. A name that the worker has assigned is its own from then on.
Loading a resident is a call too, so its methods see the globals as of the load.

Calls made with different versions of an object can alternate. One version is the current one, and has the worker's
changes. They move to another version when a call needs that one.

In its own worker a handle is the resident itself, so nothing stands between a task and a method that it calls.
Python's profile hook sees such a call, and gives the method its resident's globals. The hook slows Python down, so it
is set only while the running call and a resident that it refers to need different values of one global.
"""

import importlib
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from gpupool import context
from gpupool.context import WorkerContext
from gpupool.errors import GpuPoolError
from gpupool.values import classes, modules
from gpupool.values.exports import ModuleGlobal
from gpupool.values.identities import Lineage, entries_of, main_namespace
from gpupool.values.pickling import Pickled, unpickle
from gpupool.values.script import CodeKey, Definition, Group, Prelude, code_key, defined
from gpupool.worker.changes import WHOLE, Conflict, Snapshot

_ABSENT = object()


class Defined:
    """A definition as this worker has unpickled it."""

    def __init__(self, value: Any, definition: Definition, resolved: set[int]) -> None:
        self.value = value
        self.digest, self.name = definition.digest, definition.name
        # The definitions that it refers to. Holding them keeps them the same objects when they are sent again.
        self.needs: list[Defined] = [defined[reference] for reference in definition.references]
        self.residents: set[int] = resolved.union(
            *(need.residents for need in self.needs)
        )  # the keys of those it holds
        self.snapshot: Snapshot | None = None  # None for what cannot change, or is not a copy
        self.versions: weakref.WeakSet[Defined] | None = None  # of the same object, itself included
        self.current: Defined | None = None  # the version that has the worker's changes, unless this one has


class _Methods:
    """Recognises the methods of one resident, without keeping it alive."""

    def __init__(self, resident: object, codes: frozenset[CodeKey]) -> None:
        self.codes = codes  # the script's code that its recipe has brought
        self._id = id(resident)
        self._kind = type(resident)
        # A resident may be a plain function.
        self._own_code = resident.__code__ if isinstance(resident, FunctionType) else None
        self.classes = {each.__qualname__ for each in self._kind.__mro__}
        self.own_name = self._own_code and self._own_code.co_qualname

    def is_running_in(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_qualname.rpartition(".")[0] not in self.classes:
            return code is self._own_code
        if isinstance(inspect.getattr_static(self._kind, code.co_name, None), staticmethod | classmethod):
            return True
        return code.co_argcount > 0 and id(frame.f_locals.get(code.co_varnames[0])) == self._id


class Scope:
    """The definitions of one call, map or resident. Holding it keeps them."""

    def __init__(self) -> None:
        self.definitions: list[Defined] = []
        self.bindings: dict[str, Defined | None] = {}  # None for a name that the caller has deleted
        self.residents: set[int] = set()  # the keys of those that its function or recipe refers to
        self.obtained: set[int] = set()  # the ids of the residents that its code has got hold of while it ran
        self.codes: frozenset[CodeKey] = frozenset()  # the script's code that a recipe has brought
        self.methods: _Methods | None = None  # set for a resident's scope
        self.has_function = False  # False for the scope of a method's arguments
        # True for a resident or a stream. Where a call would fail on a conflict, these take the worker's version.
        self.is_lasting = False


class Namespace:
    """Unpickles the script's definitions, and binds in `__main__` those of the scope that is about to run."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._globals = main_namespace()
        self._bound: dict[str, Defined] = {}  # what each global was last bound to for a caller
        self._versions: weakref.WeakValueDictionary[Lineage, weakref.WeakSet[Defined]] = weakref.WeakValueDictionary()
        self._originals: dict[ModuleGlobal, Snapshot] = {}  # the objects that the script has imported, as first seen
        self._entered: weakref.ref[Scope] | None = None  # a resident's scope that is still bound as `resume` left it
        self._resumed: weakref.ref[Scope] | None = None  # that of the last resident to be called
        self._running: weakref.ref[Scope] | None = None  # that of the running call
        self._resident_scopes = weakref.WeakValueDictionary[int, Scope]()  # by the resident's id
        self._referred_to: set[int] = set()  # the keys of residents that another resident or the initializer holds
        self._is_watching = False  # the profile hook is set
        worker.lend = self._lend

    def extend(self, scope: Scope, prelude: Prelude) -> None:
        """Adds a prelude's definitions to a scope. It binds no name; `enter` does."""
        self._entered = self._running = None
        if prelude.whereabouts is not None:
            modules.learn(prelude.whereabouts)
        for module in prelude.imports:
            importlib.import_module(module)
        for home in prelude.imported_objects or ():
            self._note_original(home)
        scope.definitions += [defined.get(each.digest) or self._define(each) for each in prelude.definitions]
        for name, digest in prelude.bindings.items():
            scope.bindings[name] = None if digest is None else defined[digest]
        scope.residents.update(*(each.residents for each in scope.definitions))
        scope.codes, scope.has_function = prelude.codes or frozenset(), prelude.function is not None

    def unpickle_function(self, scope: Scope, function: Pickled) -> Any:
        """Unpickles a call's function or a recipe, and notes in `scope` the residents that it refers to."""
        self._worker.resolved.clear()
        value = unpickle(function)
        scope.residents |= self._worker.resolved
        return value

    def settle(self, scope: Scope, resident: object) -> None:
        """Makes `scope` that of a resident, which has been built in it."""
        scope.is_lasting = True
        self._referred_to |= scope.residents
        if scope.definitions:
            scope.methods = _Methods(resident, scope.codes)
            self._resident_scopes[id(resident)] = scope

    def resume(self, scope: Scope) -> None:
        """Enters a resident's scope. That never grows, so there is nothing to do while it is still bound."""
        if self._entered is None or self._entered() is not scope or not scope.bindings.keys() <= self._globals.keys():
            self.enter(scope)
            self._entered = self._resumed = weakref.ref(scope)

    def enter(self, scope: Scope) -> None:
        """Binds a scope's globals. It raises `GpuPoolError` if the caller and this worker have both changed one."""
        self._entered = None
        self._apply(scope)
        self._running = weakref.ref(scope)
        if self._is_watching or scope.residents or scope.obtained or self._referred_to or not scope.has_function:
            self._watch(scope)

    def forget(self, resident: int) -> None:
        """Lets go of the globals that would keep an unloaded resident alive."""
        self._entered = None
        self._stop_watching()
        self._referred_to.discard(resident)
        for digest, definition in list(defined.items()):
            if resident in definition.residents:
                del defined[digest]
        for name, definition in list(self._bound.items()):
            if resident in definition.residents:
                if not self._is_assigned(name):
                    self._globals.pop(name, None)
                del self._bound[name]

    # Versions

    def _define(self, definition: Definition) -> Defined:
        if definition.was_inside is not None and definition.lineage not in self._versions:
            self._require_unchanged_inside(definition.name, *definition.was_inside)
        self._worker.resolved.clear()
        value, lineage = unpickle(definition.pickled), definition.lineage
        is_class = lineage is not None and lineage[2]
        value, entries = value if is_class else (value, None if lineage is None else entries_of(value))
        new = Defined(value, definition, self._worker.resolved)
        if lineage is not None:
            apart = self._apart(new)
            new.snapshot = Snapshot(value, entries, definition.renewals or {}, apart)
            new.versions = self._versions.setdefault(lineage, weakref.WeakSet())
            new.current = next((each.current or each for each in new.versions), None)
            new.versions.add(new)
            if is_class and entries is not None and new.current is None:
                classes.write(value, entries)
                classes.versioned.add(value)
            if definition.home is not None and new.current is None:
                self._join_original(new, definition.home)
        defined[definition.digest] = new
        return new

    def _note_original(self, home: ModuleGlobal) -> None:
        module, name = home
        if home not in self._originals and name in (contents := vars(importlib.import_module(module))):
            value = contents[name]
            self._originals[home] = Snapshot(value, entries_of(value), {}, self._resident_tokens())

    def _join_original(self, new: Defined, home: ModuleGlobal) -> None:
        """Treats an object that the script has imported as a later version of the one that this worker imports."""
        if home[0] in sys.modules:
            self._note_original(home)
        original = self._originals.get(home)
        assert new.snapshot is not None
        if original is None or type(original.value) is not type(new.value):
            return
        if original.is_same_version_as(new.snapshot):
            new.value, new.snapshot = original.value, original
            return
        if conflict := new.snapshot.take_over_from(original):
            raise _both_changed(new.name, conflict)
        context.warn(
            f"the script's global {new.name!r} differs from {'.'.join(home)} as a worker imports it. The script's "
            f"functions get the caller's, and those of {home[0]} the worker's. Set it in the initializer for both."
        )

    def _resident_tokens(self) -> dict[int, object]:
        return {id(resident): key for key, resident in self._worker.residents.items()}

    def _apart(self, new: Defined) -> dict[int, object]:
        """A token for the id of each object inside a definition whose changes are not that definition's."""
        apart = self._resident_tokens()
        for need in new.needs:
            apart[id(need.value)] = need.digest
            if type(need.value) is Group:
                apart |= self._apart(need) | {id(member): f"member {n}" for n, member in enumerate(need.value)}
        return apart

    def _require_unchanged_inside(self, name: str, holder: Lineage, key: Any) -> None:
        """Refuses a new global that was sent before as part of another, if this worker has changed that part."""
        for version in self._versions.get(holder, ()):
            if version.current is None and version.snapshot and {key, WHOLE} & version.snapshot.changes().keys():
                place = f"{version.name}[{key!r}]"
                raise GpuPoolError(
                    f"the global {name!r} is the object that was sent before as {place}, and this worker has changed "
                    f"{version.name!r} since. Refer to it through {version.name!r}, or pass it as an argument."
                )

    def _make_current(self, new: Defined, is_lasting: bool) -> None:
        """Moves this worker's changes to `new`, from the version that has them."""
        old = new.current
        assert old and old.snapshot and new.snapshot and new.versions
        if conflict := new.snapshot.take_over_from(old.snapshot):
            if is_lasting:
                return
            raise _both_changed(new.name, conflict)
        new.value = new.snapshot.value
        new.residents |= old.residents
        for version in new.versions:
            version.current = new
        new.current = None

    # Names

    def _apply(self, scope: Scope) -> None:
        for definition in scope.definitions:
            if definition.current is not None:
                self._make_current(definition, scope.is_lasting)
        for name, wanted in scope.bindings.items():
            if self._is_assigned(name):
                if wanted is not self._bound.get(name, wanted) and not scope.is_lasting:
                    context.warn(
                        f"the caller has changed the script's global {name!r}, but a worker has assigned that name, "
                        "and keeps its own value"
                    )
            elif wanted is None:
                self._globals.pop(name, None)
                self._bound.pop(name, None)
            else:
                self._bound[name] = wanted = wanted.current or wanted
                self._globals[name] = wanted.value

    def _is_assigned(self, name: str) -> bool:
        """Whether code in this worker has assigned a global, which makes the name its own."""
        current: Any = self._globals.get(name, _ABSENT)
        return current is not _ABSENT and (name not in self._bound or current is not self._bound[name].value)

    # Residents that are called from inside this worker

    def _lend(self, resident: object) -> None:
        """Notes that the running code has got hold of a resident, and so may call its methods."""
        running = None if self._running is None else self._running()
        if running is not None and id(resident) in self._resident_scopes and id(resident) not in running.obtained:
            running.obtained.add(id(resident))
            self._watch(running)

    def _watch(self, running: Scope) -> None:
        """Sets the profile hook, if the running code and the residents within its reach need different globals."""
        self._stop_watching()
        ids = running.obtained.union(
            id(self._worker.residents.get(key)) for key in running.residents | self._referred_to
        )
        reachable = list(map(self._resident_scopes.get, ids))
        if not running.has_function and self._resumed is not None:
            reachable.append(self._resumed())
        scopes = [
            scope for scope in reachable if scope is not None and scope.methods is not None and scope is not running
        ]
        if any(map(self._is_at_odds, scopes)):
            for scope in (*scopes, running):
                self._apply(scope)
            if any(map(self._is_at_odds, scopes)):
                self._is_watching = True
                sys.setprofile(
                    _scope_switcher(running, [(scope.methods, scope) for scope in scopes if scope.methods], self._apply)
                )

    def _stop_watching(self) -> None:
        if self._is_watching:
            self._is_watching = False
            sys.setprofile(None)

    def _is_at_odds(self, scope: Scope) -> bool:
        """Whether the globals are now other than a scope needs them."""
        bound = self._bound
        return any(definition.current for definition in scope.definitions) or any(
            bound.get(name) is not wanted and not self._is_assigned(name) for name, wanted in scope.bindings.items()
        )


def _scope_switcher(
    running: Scope, residents: list[tuple[_Methods, Scope]], apply: Callable[[Scope], None]
) -> Callable[..., Any]:
    """Makes a profile hook. It applies a resident's scope as a method starts, and the earlier scope as it ends."""
    script = main_namespace()
    stack: list[tuple[FrameType | None, _Methods | None, Scope]] = [(None, None, running)]
    candidates: dict[str, list[tuple[_Methods, Scope]]] = {}  # by a function's name, as nearly all have none

    def hook(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            if (found := candidates.get(name := frame.f_code.co_qualname)) is None:
                owner = name.rpartition(".")[0]
                found = candidates[name] = [
                    each for each in residents if owner in each[0].classes or name == each[0].own_name
                ]
            visited = stack[-1][1]
            for methods, scope in found:
                if methods.is_running_in(frame):
                    if methods is not visited:
                        stack.append((frame, methods, scope))
                        apply(scope)
                    return
            if visited and frame.f_globals is script and code_key(frame.f_code) not in visited.codes:
                stack.append((frame, None, running))  # a callback that came with the call
                apply(running)
        elif frame is stack[-1][0] and event == "return":
            stack.pop()
            apply(stack[-1][2])

    return hook


def _both_changed(name: str, conflict: Conflict) -> GpuPoolError:
    where = "" if conflict.key is WHOLE else f", at {conflict.key!r}"
    return GpuPoolError(
        f"the caller and this worker have both changed the script's global {name!r}{where}, so one of the changes "
        "would be lost. Keep the worker's state in a global that the caller leaves alone, or in a resident; or bind "
        f"{name!r} to a new object in the caller, which replaces the worker's."
    )

"""The worker's `__main__`, where the caller's globals meet what tasks do to them.

The rule: a call sees the script's globals as they were when it was made, with shared objects still shared. A worker
keeps its copy of each global, key or attribute until the caller changes it, or one that it shares objects with. Then
the caller's value replaces it. If that would undo the initializer's work, the call fails and names the global.
Loading a resident is a call too, so its methods see the globals of its load.

Calls that were made at different times can alternate, so each binds its own scope before it runs. Names outside the
scope stay bound, because an object that an earlier call has left may use them. Such a name is withdrawn once the script
deletes it or binds it anew. A change in place is not noticed until a call refers to the global: to notice it sooner,
every call would have to pickle every global that was ever sent.
"""

import importlib
import weakref
from contextlib import AbstractContextManager
from functools import partial
from types import FunctionType
from typing import Any

from gpupool.context import WorkerContext
from gpupool.values import modules
from gpupool.values.objects import ABSENT
from gpupool.values.originals import main_namespace
from gpupool.values.pickling import Pickled, Unpickler
from gpupool.values.script import Prelude, withdrawn
from gpupool.worker.imported import ImportedObjects
from gpupool.worker.initializer import InitializerWork
from gpupool.worker.loading import Loading
from gpupool.worker.replicas import EntriesReplica, KeyedReplica, forget_holders
from gpupool.worker.scopes import Binding, Methods, Scope, disputed_names
from gpupool.worker.switching import Switcher


class Namespace:
    """Makes scopes of preludes, and binds in `__main__` the scope that is about to run."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._globals = main_namespace()
        self._initializer, self._imported = InitializerWork(worker), ImportedObjects()
        self._initializers_scope = Scope()
        self._bindings = weakref.WeakValueDictionary[object, Binding]()  # so that scopes with equal values share one
        self._bound: dict[str, Binding] = {}  # the binding that each name has now
        self._latest: dict[str, Binding] = {}  # each name's newest binding, kept while an older one is bound
        self._residents = weakref.WeakValueDictionary[int, Scope]()  # by the resident's id, if it uses the script
        self._referred_to: set[int] = set()  # the keys of residents that another resident or the initializer holds
        self._running: weakref.ref[Scope] | None = None  # the scope of the running call
        self._resumed: weakref.ref[Scope] | None = None  # the scope of the resident that was called last
        self.switcher: Switcher | None = None
        worker.lend = self._lend

    def read(self, prelude: Prelude) -> Scope:
        """Unpickles a prelude's definitions and binds its names, as unpickling its function may need them."""
        self._running, scope = None, Scope()
        self._stop_watching()
        if prelude.whereabouts is not None:
            modules.learn(prelude.whereabouts)
        for home in prelude.imported_objects or ():
            self._imported.await_import(home)
        for module in prelude.imports:
            importlib.import_module(module)
        loading = Loading(prelude, self._worker, self._initializer, self._imported)
        residents_objects = {id(keyed.value) for each in self._loaded_scopes() for keyed in each.keyed}
        loading.run(residents_objects, partial(self._bind_arrived, prelude, scope))
        scope.definitions = loading.finished
        self._bind_arrived(prelude, scope, loading, is_finished=True)
        scope.residents = scope.residents.union(*(each.residents for each in scope.definitions))
        scope.rebindings, scope.has_function = prelude.rebindings, prelude.function is not None
        return scope

    def _bind_arrived(self, prelude: Prelude, scope: Scope, loading: Loading, is_finished: bool = False) -> None:
        """Adds to a scope the names whose values have been unpickled so far, and binds them."""
        scope.keyed = [each for each in loading.finished if isinstance(each, KeyedReplica)]
        scope.imported = [each for each in loading.finished if each.export and not isinstance(each, EntriesReplica)]
        for name, (times_rebound, address, is_guess) in prelude.bindings.items():
            version, part = address or (None, None)
            replica = None if version is None else loading.find(version)
            is_set_up = name in self._initializer.names
            if is_set_up and is_guess:  # a mere guess must not conflict with the initializer
                continue
            if not is_finished and (replica is None or is_set_up):
                continue
            key = name, times_rebound, id(replica), part
            binding = scope.bindings[name] = self._bindings.setdefault(key, Binding(times_rebound, replica, part))
            # The former version is held until loading ends, as new entries may still take objects from it.
            if is_finished and binding.age >= self._latest.get(name, binding).age:
                self._latest[name] = binding
        self._apply(scope)

    def unpickle_function(self, scope: Scope, function: Pickled) -> Any:
        """Unpickles a call's function or a recipe, and notes in `scope` what it refers to."""
        self._worker.resolved.clear()
        unpickler = Unpickler(*function)
        value = unpickler.load()
        scope.residents |= self._worker.resolved
        memo: dict[int, Any] = unpickler.memo.copy()
        scope.functions = [
            each for each in memo.values() if type(each) is FunctionType and id(each) not in self._residents
        ]
        return value

    def enter(self, scope: Scope) -> None:
        """Binds a scope's globals. It raises `GpuPoolError` if that would undo the initializer's work."""
        self._running = None
        if scope.has_function and (scope.rebindings or withdrawn):
            self._withdraw_outdated(scope)
        self._apply(scope)
        self._running = weakref.ref(scope)
        may_call_residents = scope.residents or scope.obtained or self._referred_to or not scope.has_function
        if may_call_residents or self.switcher:
            self._watch(scope)

    def resume(self, scope: Scope) -> None:
        """Enters a resident's scope before a call of its method, unless it is still bound from the last call."""
        self._resumed = weakref.ref(scope)
        if self._running is not self._resumed or not scope.defined_names <= self._globals.keys():
            self.enter(scope)

    def setting_up(self, scope: Scope) -> AbstractContextManager[None]:
        """The block in which the initializer runs."""
        self._initializers_scope = scope
        return self._initializer.watching(scope, self._bound, self._imported)

    def settle(self, scope: Scope, resident: object) -> None:
        """Records that a resident has been built in this scope, which its methods will run in."""
        self._running = None
        self._referred_to |= scope.residents
        if scope.definitions or scope.bindings:
            self._residents[id(resident)], scope.methods = scope, Methods(resident)

    def forget(self, resident: int) -> None:
        """Drops the globals that would keep an unloaded resident alive."""
        self._running = None
        self._stop_watching()
        self._referred_to.discard(resident)
        holders = forget_holders(resident)
        self._latest = {name: binding for name, binding in self._latest.items() if binding.replica not in holders}
        for name, binding in list(self._bound.items()):
            if binding.replica in holders:
                if self._globals.get(name) is binding.sent:
                    del self._globals[name]
                del self._bound[name]

    # Names

    def _apply(self, scope: Scope) -> None:
        """Gives a scope's versions to its keyed objects, to the user's modules, and to the names in `__main__`."""
        for keyed in scope.keyed:
            if keyed.current is not None:
                self._initializer.make_current(keyed)
        for replica in scope.imported:
            self._imported.give(replica)
        for name, binding in scope.bindings.items():
            if self._bound.get(name) is not binding or name not in self._globals:
                self._bind(name, binding)

    def _bind(self, name: str, new: Binding) -> None:
        """Binds a name. A value that a task has assigned to the name is saved in the binding that it replaced."""
        old, own = self._bound.get(name), self._globals.get(name, ABSENT)
        is_workers_alone = old is None and new.sent is ABSENT  # the caller has never had this name
        if self._initializer.keeps_name(name, own, new) or old is new or is_workers_alone:
            new.own = own
        if old is not None:
            old.own = own
        value = new.sent if new.own is ABSENT else new.own
        self._bound[name], new.own = new, ABSENT
        withdrawn.discard(name)
        if value is ABSENT:
            self._globals.pop(name, None)
        else:
            self._globals[name] = value

    def _withdraw_outdated(self, scope: Scope) -> None:
        """Unbinds the names that the script has deleted or bound anew, so that no code reads an old value in silence.

        A name stays if the initializer has assigned it, or if a resident was loaded with it.
        """
        for name, (times, _) in scope.rebindings.items():
            if name in self._latest and self._latest[name].times_rebound < times:
                del self._latest[name]
            is_outdated = name in self._bound and self._bound[name].times_rebound < times
            may_go = is_outdated and name not in self._initializer.names and not self._is_as_at_start(name, scope)
            if may_go and not any(name in each.bindings for each in (scope, *self._loaded_scopes())):
                self._bind(name, Binding(times))
                withdrawn.add(name)
        for name in withdrawn.difference(scope.bindings):
            if self._is_as_at_start(name, scope):
                self._bind(name, self._initializers_scope.bindings[name])

    def _is_as_at_start(self, name: str, scope: Scope) -> bool:
        """Whether the value that came with the initializer was still the script's latest when a call was made.

        Deleting the global does not outdate that value: a script may do so only to free its own memory.
        """
        binding = self._initializers_scope.bindings.get(name)
        times, is_deleted = scope.rebindings.get(name, (0, False))
        return binding is not None and times - is_deleted <= binding.times_rebound

    def _loaded_scopes(self) -> list[Scope]:
        return [each for each in self._residents.values() if each is not self._initializers_scope]

    # Residents that are called from inside this worker

    def _lend(self, resident: object) -> None:
        """Notes that the running code has obtained a resident, and so may call its methods."""
        running = None if self._running is None else self._running()
        if running is not None and id(resident) in self._residents and id(resident) not in running.obtained:
            running.obtained.add(id(resident))
            self._watch(running)

    def _watch(self, running: Scope) -> None:
        """Binds the globals of the residents that the running code can call. If any differ, it starts a `Switcher`."""
        self._stop_watching()
        keys = running.residents | self._referred_to
        ids = running.obtained.union(id(self._worker.residents.get(key)) for key in keys)
        reachable = list(map(self._residents.get, ids))
        if not running.has_function and self._resumed is not None:
            reachable.append(self._resumed())
        residents = [each for each in dict.fromkeys(reachable) if each and each.methods and each is not running]
        if residents:
            scopes = [*residents, running]
            for scope in scopes:
                self._apply(scope)
            if disputed_names(scopes):
                self.switcher = Switcher(running, residents, self._apply)

    def _stop_watching(self) -> None:
        if self.switcher is not None:
            self.switcher.stop()
            self.switcher = None

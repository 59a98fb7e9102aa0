"""Builds, finds, updates and frees this worker's residents.

A reload builds a *candidate* beside its resident. Once every worker has one, the coordinator has them all switch. The
resident keeps its key, as handles, other residents and the list of sources all name that key.
"""

import gc
import inspect
from types import CoroutineType
from typing import Any, NamedTuple

from gpupool.context import WorkerContext
from gpupool.protocol import control
from gpupool.protocol.messages import (
    INITIALIZER,
    Apply,
    Build,
    ChoreDone,
    Overlap,
    Rebuild,
    Returned,
    Switch,
    Unavailable,
    Variables,
    Verdict,
    pack,
)
from gpupool.values.exceptions import failure_from
from gpupool.values.payloads import Itself
from gpupool.values.pickling import Pickled, unpickle
from gpupool.values.recipes import read_recipe
from gpupool.worker.describing import describe_resident
from gpupool.worker.health import broke_device
from gpupool.worker.kept import KeptModels
from gpupool.worker.namespace import Namespace
from gpupool.worker.pipeline import Stages, stages_of
from gpupool.worker.room import return_free_memory
from gpupool.worker.scopes import Scope
from gpupool.worker.sources import SourceTracker
from gpupool.worker.streams import GENERATORS, complete, drain
from gpupool.worker.transfer import pickle_result
from gpupool.worker.variables import Environment


class _MethodCall(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LocalResidents:
    """This worker's residents, by key. Each has a scope: the script's globals as they were when it was loaded."""

    def __init__(self, worker: WorkerContext, namespace: Namespace, sources: SourceTracker) -> None:
        self._worker = worker
        self._namespace = namespace
        self._sources = sources
        self.stages: dict[int | None, dict[str, Stages]] = {}  # by resident and method, for the pipeline
        self._scopes: dict[int, Scope] = {}
        self._owners: dict[int, str] = {}  # the name of each in `SourceTracker`
        self._variables: dict[int, Variables] = {}  # the environment variables of each one's load
        self.environment = Environment()
        self._kept = KeptModels(worker.setup, sources)
        # A shared pool's residents, by token. A module that uses a handle as it is imported builds that resident
        # before the coordinator asks for it.
        self._shared: dict[str, tuple[object, Scope]] = {}
        self._candidates: dict[int, tuple[object, Scope]] = {}  # rebuilt, and not yet switched to
        self._pinned: dict[tuple[int, int | None], tuple[object, Scope]] = {}  # the old versions that pins keep
        worker.shared_resident = lambda token, recipe: self._make(token, token, recipe)[0]
        worker.readable_model = self._kept.readable

    def build(self, order: Build) -> ChoreDone:
        key, token = order.resident, order.token
        self.environment.change_to(order.variables)
        owner = token or str(key)
        with self._kept.building(order.kept) as models:
            resident, scope = self._make(owner, token, self._fetch(key))
        try:
            description = pack(describe_resident(resident))
        except BaseException:  # no `Drop` follows a failed build
            self._shared.pop(owner, None)
            self._sources.forget(owner)
            raise
        self._namespace.settle(scope, resident)
        return_free_memory()
        self._owners[key], self._variables[key] = owner, order.variables
        self._worker.failures.pop(key, None)
        self._install(key, resident, scope)
        if token is not None:
            self._worker.tokens[token] = key
            self._worker.failures.pop(token, None)
        return ChoreDone(description, needs=scope.residents, overlaps=_overlaps_of(resident), models=models)

    def note_unavailable(self, news: Unavailable) -> None:
        self._worker.failures |= dict.fromkeys((news.resident, news.token), news.failure)

    def apply(self, order: Apply) -> ChoreDone:
        """Calls a broadcast's method. This raises only if the method has not begun, and so has changed nothing."""
        resident = self.enter(order.resident)
        call, needs = self._unpickle_call(order)
        method = getattr(resident, call.method) if call.method else resident
        try:
            result = self._broadcast(self._owners[order.resident], resident, call)
        except BaseException as error:
            if _would_refuse(method, call):
                raise
            return ChoreDone(failure=failure_from("raised", error), is_half_done=True, broke_device=broke_device(error))
        try:
            stream, buffers = (b"", ()) if type(result) is Itself else pickle_result(order.origin, result)
            return ChoreDone(pack(Returned(stream, [bytearray(each.raw()) for each in buffers])), needs=needs)
        except BaseException as error:  # the method has succeeded, so this error is sent as its result
            return ChoreDone(pack(failure_from("raised", error)), needs=needs)

    def rebuild(self, order: Rebuild) -> ChoreDone:
        """Builds a candidate beside a resident, and repeats the resident's broadcasts on it."""
        key, owner = order.resident, self._candidates_owner(order.resident)
        self.environment.change_to(self._variables[key])
        try:
            with self._kept.building({}) as models:
                candidate, scope = self._make(owner, None, self._fetch(key))
            self._namespace.settle(scope, candidate)
            for broadcast in order.broadcasts:
                self._namespace.resume(scope)
                self._broadcast(owner, candidate, self._unpickle_call(broadcast)[0])
            description = pack(describe_resident(candidate))
        except BaseException:
            self._sources.forget(owner)
            raise
        self._candidates[key] = candidate, scope
        return ChoreDone(description, needs=scope.residents, overlaps=_overlaps_of(candidate), models=models)

    def switch(self, order: Switch) -> ChoreDone:
        """Puts a candidate in its resident's place, or frees the candidate if the reload has failed."""
        key, worker = order.resident, self._worker
        if order.to_candidate:
            for pin in order.pins:
                self._pinned.setdefault(pin, (worker.residents[key], self._scopes[key]))
            self._install(key, *self._candidates[key])
            self._shared |= {token: self._candidates[key] for token, its_key in worker.tokens.items() if its_key == key}
            self._namespace.forget(key)
            self._sources.hand_over(self._candidates_owner(key), self._owners[key])
        self._drop_candidate(key)
        free_what_is_unused()
        return ChoreDone()

    def drop_pin(self, caller: int, pin: int | None) -> bool:
        """Frees the old version that a pin has kept. Returns False if it has none."""
        if self._pinned.pop((caller, pin), None) is None:
            return False
        free_what_is_unused()
        return True

    def heed(self, found: Verdict) -> None:
        """Stops a session from batching in a way that another worker has found to be unsafe."""
        for verdict in _verdicts_of(self._worker.residents.get(found.resident or 0)):
            verdict.refuted = found.refuted | verdict.refuted

    def drop(self, key: int) -> None:
        self._drop_candidate(key)
        del self._worker.residents[key], self._scopes[key], self.stages[key], self._variables[key]
        for token in [token for token, its_key in self._worker.tokens.items() if its_key == key]:
            del self._worker.tokens[token], self._shared[token]
        self._namespace.forget(key)
        self._sources.forget(self._owners.pop(key))
        free_what_is_unused()

    def drop_all(self) -> None:
        """Frees the residents as the worker stops, so that their finalisers run."""
        self._worker.residents.clear()
        self.stages.clear()
        self._shared.clear()
        self._candidates.clear()
        self._pinned.clear()

    def enter(self, key: int, caller: int = 0, pin: int | None = None) -> Any:
        """Returns a resident, or the old version that a pin keeps, after binding the globals of its load."""
        resident, scope = self._worker.residents[key], self._scopes[key]
        if pin is not None:
            resident, scope = self._pinned.get((caller, pin), (resident, scope))
        self._namespace.resume(scope)
        self._sources.called = self._owners[key]
        if self._variables[key] != self.environment.changes:
            self.environment.change_to(self._variables[key])
        return resident

    def _install(self, key: int, resident: object, scope: Scope) -> None:
        self._worker.residents[key], self._scopes[key], self.stages[key] = resident, scope, stages_of(resident)
        for verdict in _verdicts_of(resident):
            verdict.resident = key

    def _fetch(self, key: int) -> Pickled:
        return read_recipe(control.fetch(self._worker.setup.address, self._worker.setup.peer, key))

    def _unpickle_call(self, order: Apply) -> tuple[_MethodCall, set[int]]:
        """Returns a broadcast's call, and the keys of the residents among its arguments."""
        prelude = unpickle(self._fetch(order.recipe))
        scope = self._namespace.read(prelude)
        scope.has_function = False  # the method keeps its resident's globals, as in any call
        self._namespace.enter(scope)
        self._worker.resolved.clear()
        call = _MethodCall(*unpickle(prelude.function))
        return call, self._worker.resolved.union(*(each.residents for each in scope.definitions))

    def _broadcast(self, owner: str, resident: object, call: _MethodCall) -> Any:
        """Runs a broadcast's method to its end."""
        with self._sources.building(owner, call.method or "__call__"):
            method = getattr(resident, call.method or "__call__")
            self._sources.note_named(method, [*call.args, *call.kwargs.values()])
            result = call_method(resident, call.method, *call.args, **call.kwargs)
            return drain(result) if isinstance(result, GENERATORS) else result

    def _candidates_owner(self, key: int) -> str:
        return f"{self._owners[key]} again"

    def _drop_candidate(self, key: int) -> None:
        if self._candidates.pop(key, None):
            self._sources.forget(self._candidates_owner(key))

    def _make(self, owner: str, token: str | None, pickled: Pickled) -> tuple[object, Scope]:
        """Builds a resident from its recipe, unless one with that token has been built already."""
        if token is not None and token in self._shared:
            return self._shared[token]
        with self._sources.building(owner):
            prelude = unpickle(pickled)
            scope = self._namespace.read(prelude)
            self._namespace.enter(scope)
            recipe = self._namespace.unpickle_function(scope, prelude.function)
            self._sources.note_named(recipe.resolve_factory(), [*recipe.args, *recipe.kwargs.values()])
            if owner == str(INITIALIZER):
                with self._namespace.setting_up(scope):
                    return recipe.build(), scope
            if token is None:
                return recipe.build(), scope
            if token not in self._shared:  # importing the factory's module may have built it
                self._shared[token] = recipe.build(), scope
        return self._shared[token]


def call_method(resident: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method, or for "" the resident itself. An `async def` method is run to its end."""
    result = (getattr(resident, method) if method else resident)(*args, **kwargs)
    if type(result) is CoroutineType:
        result = complete(result)
    # A string or an array that happens to return itself, as from `strip`, is still a value.
    return Itself() if result is resident and type(result).__module__ not in ("builtins", "numpy") else result


def _would_refuse(method: Any, call: _MethodCall) -> bool:
    """Whether the arguments do not fit the method's parameters."""
    try:
        inspect.signature(method, follow_wrapped=False).bind(*call.args, **call.kwargs)
    except TypeError:
        return True
    except ValueError:  # it has no signature to read
        pass
    return False


def _overlaps_of(resident: object) -> dict[str, Overlap]:
    return {name: stages.overlap for name, stages in stages_of(resident).items()}


def free_what_is_unused() -> None:
    """Collects garbage, as a dropped resident in a reference cycle would keep its GPU memory."""
    gc.collect()
    return_free_memory()


def _verdicts_of(resident: object) -> list[Verdict]:
    return [stages.verdict for stages in stages_of(resident).values() if stages.verdict is not None]

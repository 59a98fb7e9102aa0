"""Builds, finds and frees this worker's residents."""

import gc
import inspect
from collections.abc import Callable
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

from gpupool.wire import door
from gpupool.wire.context import WorkerContext
from gpupool.wire.description import Description
from gpupool.wire.pickling import unpickle
from gpupool.wire.recipes import read_recipe
from gpupool.worker.namespace import Namespace, Scope
from gpupool.worker.session import LocalSession


class Residents:
    def __init__(self, worker: WorkerContext, namespace: Namespace) -> None:
        self._worker = worker
        self._namespace = namespace
        self._scopes: dict[int, Scope] = {}

    def build(self, key: int) -> Description:
        prelude, pickled = read_recipe(door.fetch(self._worker.address, self._worker.peer, key))
        scope = Scope()
        self._namespace.extend(scope, prelude)
        self._namespace.enter(scope)
        factory, args, kwargs = unpickle(pickled)
        resident = (resolve_name(factory) if isinstance(factory, str) else factory)(*args, **kwargs)
        description = _describe(resident)
        self._worker.residents[key], self._scopes[key] = resident, scope
        return description

    def drop(self, key: int) -> None:
        del self._worker.residents[key], self._scopes[key]
        self._namespace.forget(key)
        gc.collect()  # a model in a reference cycle would keep its GPU memory

    def drop_all(self) -> None:
        self._worker.residents.clear()

    def enter(self, key: int) -> Any:
        """The resident, with the globals that it was built with."""
        self._namespace.enter(self._scopes[key])
        return self._worker.residents[key]


def _describe(resident: object) -> Description:
    """Looks at attributes without evaluating them, as a property may do anything."""
    methods = [
        name for name, member in inspect.getmembers_static(resident) if not name.startswith("__") and _is_method(member)
    ]
    signature = resident.signature if isinstance(resident, LocalSession) else None
    return Description(type(resident).__qualname__, methods, signature)


def _is_method(member: Callable[..., Any] | object) -> bool:
    return not isinstance(member, cached_property) and inspect.isroutine(member)

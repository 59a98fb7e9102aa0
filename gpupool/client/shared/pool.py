"""The server's pool: one for all the processes of a web server or a task queue."""

import os
from abc import ABCMeta
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from gpupool import context
from gpupool.checks import public
from gpupool.client import parts, server, settings
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.imports import tell_of_imports
from gpupool.client.handles.handle import Handle, make_handle
from gpupool.client.handles.session import Session
from gpupool.client.monitoring import observe_pools, pool_stats
from gpupool.client.pool import Pool
from gpupool.client.shared.discovery import SharedLink
from gpupool.client.shared.resident import SharedReference, current_connection, held_through, is_importing
from gpupool.client.shared.totals import with_outdated
from gpupool.client.shared.traits import pool_key, traits_of
from gpupool.errors import PoolBroken, StartupError
from gpupool.model.interface import SessionBase
from gpupool.protocol import control
from gpupool.protocol.messages import Reload
from gpupool.protocol.stats import PoolStats
from gpupool.reentry import unless_exiting
from gpupool.values.digest import Hasher
from gpupool.values.modules import survey
from gpupool.values.recipes import Recipe, pickle_recipe
from gpupool.values.script import Definitions

P = ParamSpec("P")
T = TypeVar("T")

# These keys leave out all variables but those that choose GPUs, so a process that sets one later keeps its pool.
_pools: dict[str, "SharedPool"] = {}


class SharedOptions(settings.PoolOptions, total=False):
    """The keywords of `shared`, which has no positional options."""

    processes: int | None
    maxtasksperchild: int | None


class SharedPool(Pool):
    """A `Pool` that no process owns. `close` and `terminate` detach only this caller."""

    _link: SharedLink  # type: ignore[assignment]

    def __init__(self, link: SharedLink, key: str) -> None:
        self._link = link
        self._key = key  # in `_pools`
        self._checked: Connection | None = None  # the last connection whose pool was found to be up to date
        self._readiness = parts.Readiness()  # `Pool`'s methods also rely on this module's import of `parts`
        self._is_running = True

    def label(self, handle: object, name: str) -> None:
        if context.worker is None or isinstance(handle, Handle):  # in a task, `load` gives the local object
            super().label(handle, name)

    def reload(self, handle: object = None) -> None:
        """As for `Pool`. It also reaches the outdated pools of this name or server, which other processes may use."""
        self._require_running()
        reference = None if handle is None else self._reference(handle)
        own = self._link.connection() if reference is None else reference.connect()[0]
        request = partial(Reload, token=None if reference is None else reference.token)
        own.ask(request)
        others = [address for address in control.addresses(self._link.key) if address != own.address]
        with observe_pools(others) as (connections, silent):
            for connection in connections:
                with suppress(PoolBroken):  # its last caller has just left
                    connection.ask(request)
        if silent:
            raise StartupError(f"the outdated pool at {silent[0]} was not reloaded, as it does not answer")

    def stats(self) -> PoolStats:
        """The whole pool's figures, with those of any outdated pool that still serves this process."""
        return self._stats_over(self._link.connection())

    @unless_exiting
    def close(self) -> None:
        """Detaches this process once its calls have ended. The pool goes on for its other callers."""
        self._detach()
        if self._last is not None:
            self._last.close()

    @unless_exiting
    def terminate(self) -> None:
        """Detaches this process now, and fails its unfinished calls. The pool goes on for its other callers."""
        self._detach()
        if self._last is not None:
            self._last.hang_up("this process detached from the pool before the call ended")

    @unless_exiting
    def join(self) -> None:
        """Waits until this process has detached, after `close` or `terminate`."""
        if self._is_running:
            raise ValueError("Pool is still running")
        if self._last is not None:
            self._last.join()

    def _detach(self) -> None:
        if self._is_running:
            self._last, self._is_running = self._link.current, False
            _pools.pop(self._key, None)

    def _reference(self, handle: object) -> SharedReference:
        reference = getattr(handle, "__gpupool__", None)
        if not isinstance(reference, SharedReference) or reference.link.key != self._link.key:
            raise ValueError(f"{handle!r} is not a handle of this pool")
        return reference

    def _serving_connections(self) -> list[Connection]:
        """Restarts a dead pool and loads its models. No call would do so, as a server that is not ready gets none."""
        of_residents = {reference.connect()[0] for reference in held_through(self._link)}
        return list(of_residents | {self._link.connection()})

    def _stats_unless_ended(self) -> PoolStats:
        return self._stats_over(self._link.connection(may_start=False))

    def _stats_over(self, connection: Connection) -> PoolStats:
        stats = pool_stats(connection)
        for held_at in {reference.ready_connection() for reference in held_through(self._link)}:
            if held_at is not None and held_at is not connection:
                with suppress(PoolBroken):
                    stats = with_outdated(stats, pool_stats(held_at))
        return stats

    def _current_connection(self) -> Connection:
        """Checks the pool's files at the first use, so that a process that loads nothing gets the newest code too."""
        if self._checked is not self._link.connection():
            self._checked = current_connection(self._link)
        connection = self._checked
        assert connection is not None
        tell_of_imports(connection)
        return connection

    def _builds_here(self) -> bool:
        return context.worker is not None and not is_importing()

    def _load(self, kind: type[Any], recipe: Recipe, name: str) -> Any:
        self._require_running()
        if self._builds_here():
            return recipe.build()
        reference = SharedReference.create(self._link, recipe, name)
        if context.worker is None:
            try:
                reference.connect()
            except BaseException:
                reference.unload()  # or a second try of this load would count as a second resident
                raise
        return make_handle(kind, reference)


def shared(
    name: str | None = None,
    *,
    initializer: Callable[..., object] | None = None,
    initargs: Iterable[Any] = (),
    **options: Unpack[SharedOptions],
) -> SharedPool:
    """The one pool of this server, which is started if this process is the first to ask.

    A server's processes share a pool when their user, directory, options and environment at the first call agree.
    With a `name`, all of this user's processes in one container that give that name share it, and get the options and
    environment of the first. The options are `Pool`'s, and the variables GPUPOOL_PROCESSES and GPUPOOL_DEVICES set
    their defaults.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a pool's name must be a string, not {name!r}; give other options by keyword")
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")
    this = server.this_server()
    given: Any = {**_defaults(this.environment), **options}
    setup = settings.make_setup(given.pop("processes", None), given.pop("maxtasksperchild", None), given, this)
    survey.note_new_pool()
    recipe = None if initializer is None else Recipe(initializer, tuple(initargs), {})
    setup.initializer_digest = "" if recipe is None else Hasher().hexdigest(recipe)
    key = pool_key(name, setup, traits_of(setup, server.PLACEMENT))
    if (pool := _pools.get(key)) is None:
        link = SharedLink(name, setup, None if recipe is None else pickle_recipe(recipe, Definitions()))
        pool = _pools.setdefault(key, SharedPool(link, key))
    server.last_used = pool._link.server
    if context.worker is None:
        pool._link.connection()
    return pool


@overload
def preload(factory: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
def preload(factory: str, /, *args: Any, **kwargs: Any) -> Any: ...
def preload(factory: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Builds `factory(*args, **kwargs)` in the server's pool, once for all its processes, and returns a handle.

    The factory may be a string such as "module:Class", so that only the workers import that module. Two processes share
    a resident if they load it from the same line, with the same factory and equal arguments. In a worker, a factory or
    a task gets the object itself, and a module's top level gets a handle.
    """
    return shared().load(factory, *args, **kwargs)


def shared_pools() -> list[SharedPool]:
    """The shared pools that this process has used, and has not detached from."""
    return list(_pools.values())


def detach_all() -> None:
    for pool in shared_pools():
        pool.close()
        pool.join()


def _defaults(environment: dict[bytes, bytes]) -> dict[str, Any]:
    processes = os.fsdecode(environment.get(b"GPUPOOL_PROCESSES", b"")).strip()
    devices = os.fsdecode(environment.get(b"GPUPOOL_DEVICES", b"")).strip()
    if processes and not processes.isdecimal():
        raise ValueError(f"GPUPOOL_PROCESSES must be a whole number, not {processes!r}")
    return {
        "processes": int(processes) if processes else None,
        "devices": settings.parse_devices("GPUPOOL_DEVICES", devices or "auto"),
    }


class _SessionType(ABCMeta):
    """Makes `InferenceSession(...)` return the pool's own kind of session. A subclass is an ordinary class."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return shared().session(*args, **kwargs) if cls is InferenceSession else super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        """Any pool's session is an `InferenceSession`, and so is the local session that it becomes in a worker."""
        return isinstance(instance, SessionBase) if cls is InferenceSession else super().__instancecheck__(instance)


@public
class InferenceSession(Session, metaclass=_SessionType):
    """Use it as you would `onnxruntime.InferenceSession`. The model itself lives in a pool's workers.

    `InferenceSession(...)` is `gpupool.shared().session(...)`: all of a server's processes share one copy.
    """

    __slots__ = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._adopt(shared().session(*args, **kwargs))

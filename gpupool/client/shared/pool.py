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
from gpupool.client.shared.totals import combine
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

# The keys here leave the environment out, so a process keeps its pool whatever variables are set later.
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
        self._checked: Connection | None = None  # the last one whose pool was found to have the files on disk
        self._readiness = parts.Readiness()  # importing `parts` is also what `Pool`'s methods need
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

    def _outdated_connections(self) -> set[Connection]:
        held = (reference.ready_connection() for reference in held_through(self._link))
        return {each for each in held if each is not None and each is not self._link.current}

    def _serving_connections(self) -> list[Connection]:
        """Starts a pool that has died, and loads its models: a server that is not ready gets no call that would."""
        return list({*(each.connect()[0] for each in held_through(self._link)), self._link.connection()})

    def _stats_unless_ended(self) -> PoolStats:
        return self._stats_over(self._link.connection(may_start=False))

    def _stats_over(self, connection: Connection) -> PoolStats:
        found = [pool_stats(connection)]
        for outdated in self._outdated_connections():
            with suppress(PoolBroken):
                found.append(pool_stats(outdated))
        return combine(found)

    def _current_connection(self) -> Connection:
        """Checks the pool's files at the first use, so that a process which loads nothing gets today's code too."""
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
                reference.unload()  # so that another try is not taken for a second resident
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
    With a `name`, all of this user's processes that give that name share it. The options are `Pool`'s, and the
    variables GPUPOOL_PROCESSES and GPUPOOL_DEVICES set their defaults.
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
    if (pool := _pools.get(key := pool_key(name, setup, traits_of(setup, server.PLACEMENT)))) is None:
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

    The factory may be a string such as "module:Class", so that only the workers import that module.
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
    processes, devices = (
        os.fsdecode(environment.get(b"GPUPOOL_" + name, b"")).strip() for name in (b"PROCESSES", b"DEVICES")
    )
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
        """Any pool's session passes for one, and so does the local session that it turns into in a worker."""
        return isinstance(instance, SessionBase) if cls is InferenceSession else super().__instancecheck__(instance)


@public
class InferenceSession(Session, metaclass=_SessionType):
    """Use it as you would `onnxruntime.InferenceSession`. The model itself lives in a pool's workers.

    `InferenceSession(...)` is `gpupool.shared().session(...)`: all of a server's processes share one copy.
    """

    __slots__ = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._adopt(shared().session(*args, **kwargs))

"""The server's pool: one for all the processes of a web server or a task queue."""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from gpupool import context
from gpupool.checks import public
from gpupool.client import server, settings
from gpupool.client.handle import make_handle
from gpupool.client.pool import Pool
from gpupool.client.session import Session
from gpupool.client.shared.discovery import SharedLink
from gpupool.client.shared.resident import SharedReference
from gpupool.model.interface import SessionBase
from gpupool.values.recipes import Recipe

P = ParamSpec("P")
T = TypeVar("T")

_pools: dict[str, "SharedPool"] = {}


class SharedOptions(settings.PoolOptions, total=False):
    processes: int | None
    maxtasksperchild: int | None


class SharedPool(Pool):
    """A `Pool` that no process owns. `close` and `terminate` detach only this caller."""

    _link: SharedLink  # type: ignore[assignment]

    def __init__(self, link: SharedLink) -> None:
        self._link = link
        self._is_running = True

    def unload(self, handle: object) -> None:
        """Lets go of a resident. It is freed when no process holds it."""
        reference = getattr(handle, "__gpupool__", None)
        if not isinstance(reference, SharedReference) or reference.link.key != self._link.key:
            raise ValueError(f"{handle!r} is not a handle of this pool")
        reference.unload()

    def close(self) -> None:
        self._detach()
        if self._last is not None:
            self._last.close()

    def terminate(self) -> None:
        self._detach()
        if self._last is not None:
            self._last.hang_up("this process detached from the pool before the call ended")

    def join(self) -> None:
        if self._is_running:
            raise ValueError("Pool is still running")
        if self._last is not None:
            self._last.join()

    def _detach(self) -> None:
        if self._is_running:
            self._is_running, self._last = False, self._link.current
            _pools.pop(self._link.key, None)

    def _load(self, kind: type[Any], recipe: Recipe, name: str) -> Any:
        self._require_running()
        if context.worker is not None and not _is_importing():
            return recipe.build()
        reference = SharedReference.create(self._link, recipe, name)
        if context.worker is None:
            try:
                reference.connect()
            except BaseException:
                reference.unload()  # so that another try is not taken for a second resident
                raise
        return make_handle(kind, reference)


def shared(name: str | None = None, **options: Unpack[SharedOptions]) -> SharedPool:
    """The one pool of this server, which is started if this process is the first to ask.

    A server's processes share a pool when their user, directory, environment and options agree. With a
    `name`, all of this user's processes that give that name share it. The options are `Pool`'s, and the
    variables GPUPOOL_PROCESSES and GPUPOOL_DEVICES set their defaults.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a pool's name must be a string, not {name!r}; give other options by keyword")
    this = server.this_server()
    given: Any = {**_defaults(this.environment), **options}
    link = SharedLink(
        name, settings.make_setup(given.pop("processes", None), given.pop("maxtasksperchild", None), given, this)
    )
    server.last_used = this
    pool = _pools.setdefault(link.key, SharedPool(link))
    if context.worker is None:
        pool._link.connection()
    return pool


@overload
def preload(factory: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
def preload(factory: str, /, *args: Any, **kwargs: Any) -> Any: ...
def preload(factory: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Builds `factory(*args, **kwargs)` once for the whole server, and returns its handle."""
    return shared().load(factory, *args, **kwargs)


def detach_all() -> None:
    for pool in list(_pools.values()):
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


def _is_importing() -> bool:
    """Whether a module's top level is nearer on the stack than the worker's call of a factory or task."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("gpupool.worker."):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


class _SessionType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return shared().session(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        """Any pool's session passes for one, and so does the local session that it turns into in a worker."""
        return isinstance(instance, SessionBase)


@public
class InferenceSession(Session, metaclass=_SessionType):
    """Use it as you would `onnxruntime.InferenceSession`. The model itself lives in a pool's workers.

    `InferenceSession(...)` is `gpupool.shared().session(...)`: all of a server's processes share one copy.
    """

    __slots__ = ()

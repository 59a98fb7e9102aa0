"""`Pool`: multiprocessing.Pool's methods, and residents, on workers that are safe for GPUs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, Unpack, overload

import msgspec

from gpupool import client, context
from gpupool.checks import public, whole
from gpupool.client import server, settings
from gpupool.client.connection.link import OwnedLink
from gpupool.errors import GpuPoolError
from gpupool.protocol.messages import Ask, CallKind, Reading, Reload, Source

if TYPE_CHECKING:
    from concurrent.futures import Future

    import gpupool.client.parts  # noqa: F401 (`Pool.__init__` imports it)
    from gpupool.batching.options import Batching
    from gpupool.client.calls.encoding import Work
    from gpupool.client.calls.results import AsyncResult, Callback
    from gpupool.client.connection.connection import Connection
    from gpupool.client.handles.handle import Handle
    from gpupool.client.handles.references import Reference
    from gpupool.client.handles.session import Feed, Session
    from gpupool.client.maps.readers import IMapIterator, MapResult
    from gpupool.model.files import ModelSource
    from gpupool.model.options import Graphs, SessionOptions
    from gpupool.protocol.stats import PoolStats
    from gpupool.values.recipes import Recipe

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H", bound="Handle")


@public
class Pool:
    """A pool of freshly spawned workers, each on one device.

    The constructor returns when the workers are ready, or raises `StartupError` with the real cause. The pool ends
    when no pool object, handle or unfinished call refers to it.

    Args:
        processes: The number of workers on all devices together. By default one per GPU, or one per usable core.
        devices: "auto" (the default), "cuda", "cpu", or positions among the visible GPUs.
        threads: Compute threads per worker. By default the usable cores divided among the workers.
        env: Environment variables to set in the workers.
        timeout: Seconds that one item may run before its worker is replaced.
        startup_timeout: Seconds for a worker to start, or to build one resident. By default 600.
        retries: Further attempts after a lost worker or a broken device. By default none, and one for
            `session.run`.
        max_pending: Single calls that may wait, by default a million. One more raises `Overloaded`.
        queue_timeout: Seconds after which a single call that has not started raises `Overloaded`.
        max_memory: Bytes of private memory beyond which a worker is replaced, between items.
        idle_timeout: Seconds without a call after which the workers exit, until the next call.
        unload_after: Seconds without a run after which a worker frees a session, until its next call.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        **options: Unpack[settings.PoolOptions],
    ) -> None:
        if context.worker is not None:
            raise GpuPoolError(
                "Pool() was called inside a worker, which would start a chain of pools. A worker imports the "
                "module of each function that it runs, so create the pool in the script or in a function, or "
                "use gpupool.shared() at a module's top level."
            )
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        setup = settings.make_setup(processes, maxtasksperchild, options, server.last_used or server.this_server())
        self._link = OwnedLink(setup, initializer, initargs, meanwhile=partial(import_module, "gpupool.client.parts"))
        self._current_connection()
        self._readiness = client.parts.Readiness()
        self._is_running = True

    # Single calls

    def apply(self, func: Callable[..., T], args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}) -> T:
        """Calls `func(*args, **kwds)` in a worker, and returns its result."""
        result: T = client.parts.Call(self._work(func)).start(tuple(args), kwds).result()
        return result

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[T]:
        """Starts `func(*args, **kwds)` in a worker, and returns an object whose `get` gives the result."""
        return client.parts.ApplyResult(self._work(func), tuple(args), kwds, callback, error_callback)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Starts `fn(*args, **kwargs)` in a worker, and returns its `concurrent.futures.Future`."""
        return client.parts.CallFuture(self._work(fn), args, kwargs)

    # Maps

    def map(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> list[T]:
        """Returns `[func(item) for item in iterable]`, computed by the workers.

        With no `chunksize`, chunks adapt to how long the items take. Every item runs, and the first error is then
        raised; with `return_exceptions`, each error takes its item's place. `progress` shows a bar.
        """
        source = client.parts.chunked_map(self._work(func), CallKind.ONE, iterable, chunksize, is_lazy=False)
        return client.parts.gather(source, return_exceptions, progress)

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> list[T]:
        """Like `map`, but calls `func(*item)`."""
        source = client.parts.chunked_map(self._work(func), CallKind.STAR, iterable, chunksize, is_lazy=False)
        return client.parts.gather(source, return_exceptions, progress)

    def map_async(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[T]]:
        """Starts a `map`, and returns an object whose `get` gives the list. The items are copied first."""
        return self._map_async(func, CallKind.ONE, iterable, chunksize, callback, error_callback)

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[T]]:
        """Like `map_async`, but calls `func(*item)`."""
        return self._map_async(func, CallKind.STAR, iterable, chunksize, callback, error_callback)

    def imap(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> IMapIterator[T]:
        """Like `map`, but yields the results in order as they come, and reads only a bounded way ahead."""
        source = client.parts.chunked_map(self._work(func), CallKind.ONE, iterable, chunksize, is_lazy=True)
        return client.parts.IMapIterator(source, True, return_exceptions, progress)

    def imap_unordered(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> IMapIterator[T]:
        """Like `imap`, but yields each result as soon as it is ready."""
        source = client.parts.chunked_map(self._work(func), CallKind.ONE, iterable, chunksize, is_lazy=True)
        return client.parts.IMapIterator(source, False, return_exceptions, progress)

    # Residents

    @overload
    def load(self, factory: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def load(self, factory: str, /, *args: Any, **kwargs: Any) -> Any: ...
    def load(self, factory: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
        """Builds `factory(*args, **kwargs)` in every worker, present and future, and returns its handle.

        One worker builds the object before the others start to, so the factory may download files or fill a cache.
        With a `factory` of the form "module:name", only the workers import that module.

        The object is freed with its last handle. If the handle has been pickled or the process has forked, other
        copies of the handle may exist, so a private pool then keeps the object until `unload`.
        """
        if not callable(factory) and not (isinstance(factory, str) and ":" in factory):
            raise TypeError(f"factory must be a callable or a string such as 'module:name', not {factory!r}")
        name = factory if isinstance(factory, str) else getattr(factory, "__qualname__", type(factory).__name__)
        return self._load(client.parts.Handle, client.parts.Recipe(factory, args, kwargs), name)

    def session(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        batching: Batching | None = None,
        warmup: Feed | Iterable[Feed] | None = None,
        graphs: Graphs = None,
        name: str | None = None,
        **keywords: Any,
    ) -> Session:
        """Builds an ONNX Runtime session in every worker. A path may be `hf://owner/repo/file`.

        Each worker runs the feed or feeds in `warmup` before it takes calls. `name` is as in `label`, and the
        `keywords` are ONNX Runtime's own, such as `disabled_optimizers`.
        """
        arguments = path_or_bytes, sess_options, providers, provider_options, batching, warmup, graphs
        recipe = client.parts.session_recipe(*arguments, **keywords)
        if name is not None:
            client.parts.checked_name(name)
        return client.parts.load_session(self, recipe, name)

    def unload(self, handle: object) -> None:
        """Frees a resident in every worker once its calls have ended, unless an equal session still uses it."""
        self._reference(handle).unload()

    def label(self, handle: object, name: str) -> None:
        """Sets a resident's name in `stats`, in metrics and in `gpupool status`."""
        self._reference(handle).label(client.parts.checked_name(name))

    # The pool itself

    def reload(self, handle: object = None) -> None:
        """Replaces the workers, or with a `handle` builds only that resident again, without dropping a call.

        If the new version fails, it raises `StartupError` and keeps the old.
        """
        self._require_running()
        connection, resident = (self._link.connection(), None) if handle is None else self._reference(handle).connect()
        connection.ask(partial(Reload, resident=resident))

    def stats(self) -> PoolStats:
        """Returns the present state of the workers and the queue, and each resident's counts and times."""
        return client.parts.pool_stats(self._link.connection())

    def ready(self) -> bool:
        """Whether calls can be served now, for a readiness probe. It waits behind no call, and for a second at most."""
        return self._is_running and self._readiness.check(self._serving_connections)

    def close(self) -> None:
        """Takes no more calls. The workers exit when those already made have ended."""
        self._is_running = False
        self._link.close()

    def terminate(self) -> None:
        """Ends the workers now. Unfinished calls raise `PoolBroken`."""
        self._is_running = False
        self._link.terminate()

    def join(self) -> None:
        """Waits for the workers to exit, after `close` or `terminate`."""
        if self._is_running:
            raise ValueError("Pool is still running")
        self._link.join()

    def __enter__(self) -> Self:
        self._require_running()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __reduce__(self) -> Any:
        raise NotImplementedError(
            "pool objects cannot be passed between processes or pickled; a handle from pool.load or pool.session can"
        )

    def _require_running(self) -> None:
        if not self._is_running:
            raise ValueError("Pool not running")

    def _reference(self, handle: object) -> Reference:
        self._require_running()
        if not isinstance(handle, client.parts.Handle) or handle.__gpupool__.link.address != self._link.address:
            raise ValueError(f"{handle!r} is not a handle of this pool")
        return handle.__gpupool__

    def _files_read(self) -> dict[Source, Reading]:
        """Gives the coordinator's list of the files that the workers have read. It waits behind no call."""
        answer = self._link.connection().ask(partial(Ask, topic="files"))
        return msgspec.msgpack.decode(answer, type=dict[Source, Reading])

    def _serving_connections(self) -> list[Connection]:
        """Gives the connections that this pool's calls go over. Making them may take long."""
        return [self._link.connection()]

    def _stats_unless_ended(self) -> PoolStats:
        """Like `stats`, but raises `PoolBroken` where `stats` would start a server's pool again."""
        return self.stats()

    def _work(self, function: Callable[..., Any]) -> Work:
        self._require_running()
        if not callable(function):
            raise TypeError(f"{type(function).__name__!r} object is not callable")
        connection, link = self._current_connection(), self._link
        return client.parts.Work(
            connection, link, function, method=client.parts.function_name(function), variables=link.variables
        )

    def _current_connection(self) -> Connection:
        """Gives the connection, after telling the pool of the modules that this process has newly imported."""
        connection = self._link.connection()
        client.parts.tell_of_imports(connection)
        return connection

    def _map_async(
        self,
        function: Callable[..., T],
        call_kind: CallKind,
        items: Iterable[Any],
        chunksize: int | None,
        callback: Callback,
        error_callback: Callback,
    ) -> AsyncResult[list[T]]:
        work, chunksize = self._work(function), whole("chunksize", chunksize)
        if not isinstance(items, Sized):
            items = list(items)  # as in multiprocessing, an error from here is raised at once
        result: MapResult[T] = client.parts.MapResult(work.connection, callback, error_callback)
        try:
            copies = items if isinstance(items, range) else client.parts.Copies(items)
            result.start(client.parts.chunked_map(work, call_kind, copies, chunksize, is_lazy=False))
        except Exception as error:
            result.end(False, error)
        return result

    def _builds_here(self) -> bool:
        """Whether `load` builds the object in this process, as a server's pool does when a task calls it."""
        return False

    def _load(self, kind: type[H], recipe: Recipe, name: str) -> H:
        self._require_running()
        connection, likeness = self._current_connection(), client.parts.likeness_of(recipe)
        return client.parts.make_handle(kind, client.parts.load_own(self._link, connection, recipe, name, likeness))

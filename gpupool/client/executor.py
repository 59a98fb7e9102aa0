"""`Executor`: a ProcessPoolExecutor on gpupool's workers."""

import concurrent.futures
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar, Unpack

from gpupool.checks import public, whole
from gpupool.client.maps.chunks import chunked_map
from gpupool.client.maps.owner import Map
from gpupool.client.maps.readers import IMapIterator
from gpupool.client.pool import Pool
from gpupool.client.settings import PoolOptions
from gpupool.protocol.messages import CallKind
from gpupool.reentry import alive

P = ParamSpec("P")
T = TypeVar("T")


@public
class Executor(concurrent.futures.Executor):
    """Takes ProcessPoolExecutor's arguments and `Pool`'s options. Use its `pool` to load residents.

    `mp_context` has no effect, as workers always start by exec. A worker that dies fails its own call and
    leaves the executor working.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        if isinstance(max_workers, int) and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")  # as ProcessPoolExecutor words it
        workers, tasks = whole("max_workers", max_workers), whole("max_tasks_per_child", max_tasks_per_child)
        self.pool = Pool(workers, initializer, initargs, tasks, **options)
        self.pool._link.finishes_at_exit = True
        self._futures: weakref.WeakValueDictionary[int, Future[Any]] = weakref.WeakValueDictionary()
        self._maps: weakref.WeakValueDictionary[int, Map] = weakref.WeakValueDictionary()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Starts `fn(*args, **kwargs)` in a worker, and returns its Future."""
        self._require_running()
        future = self.pool.submit(fn, *args, **kwargs)
        self._futures[id(future)] = future
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Yields `fn`'s results in order. As in the standard library, only `buffersize` makes it read lazily."""
        self._require_running()
        deadline = None if timeout is None else time.monotonic() + timeout
        call_kind = CallKind.ONE if len(iterables) == 1 else CallKind.STAR
        items: Iterable[Any] = iter(iterables[0]) if len(iterables) == 1 else zip(*iterables, strict=False)
        chunks = whole("buffersize", buffersize)
        if chunks is None:
            items, most = list(items), None
        else:
            most = chunks * (whole("chunksize", chunksize) or 1)
        source = chunked_map(self.pool._work(fn), call_kind, items, chunksize, is_lazy=bool(chunks), most_ahead=most)
        self._maps[id(source)] = source
        return _results(IMapIterator(source, True, return_exceptions=False, progress=False), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more calls, and with `wait` returns when those already made have ended."""
        self.pool.close()
        if cancel_futures:
            for source in alive(self._maps):
                source.cancel()
            # The newest first. Otherwise the workers would keep starting the calls that are next to be cancelled.
            for future in reversed(alive(self._futures)):
                future.cancel()
        if wait:
            try:
                self.pool.join()
            except KeyboardInterrupt:
                self.pool.terminate()
                raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:  # Ctrl-C does not reach the workers by itself
            self.pool.terminate()
        else:
            self.shutdown()

    def _require_running(self) -> None:
        if not self.pool._is_running:
            raise RuntimeError("cannot schedule new futures after shutdown")


def _results(iterator: IMapIterator[T], deadline: float | None) -> Iterator[T]:
    try:
        while True:
            if deadline is not None and not iterator.wait(deadline - time.monotonic()):
                raise TimeoutError
            try:
                yield iterator.next()
            except StopIteration:
                return
    except Exception:  # not GeneratorExit: a map that is dropped unread still runs
        iterator.close()
        raise

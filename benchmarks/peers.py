"""gpupool and its peers behind one interface, each using the best facility that it has.

Workers are spawned, as GPU work requires. Each peer is imported only by a process that uses it.
"""

import logging
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import gpupool
from benchmarks.common import SPAWN

Task = Callable[[Any], Any]
Wait = Callable[[], Any]  # returns a call's result, or raises its error


@dataclass(frozen=True)
class Settings:
    workers: int = 1
    initializer: Callable[[], None] | None = None
    timeout: float | None = None  # a limit on the caller's wait, where there is none on a task
    max_memory: int | None = None
    max_tasks: int | None = None  # stands in for `max_memory`, where there is none


class Peer(ABC):
    name: str
    pool: Any

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.open()

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def start(self, task: Task, item: Any) -> Wait: ...

    def call(self, task: Task, item: Any) -> Any:
        return self.start(task, item)()

    def start_each(self, task: Task, items: Sequence[Any]) -> list[Wait]:
        """The way to run many items that best keeps one's failure from the others."""
        return [self.start(task, item) for item in items]

    def map(self, task: Task, items: Sequence[Any], chunksize: int | None) -> list[Any]:
        return list(self.pool.map(task, items, chunksize=chunksize or self.usual_chunksize(items)))

    def usual_chunksize(self, items: Sequence[Any]) -> int:
        """multiprocessing.Pool's rule, for the peers whose own default is a slow 1."""
        return -(-len(items) // (4 * self.settings.workers))

    def close(self) -> None:
        self.pool.terminate()


class GpuPool(Peer):
    name = "gpupool"

    def open(self) -> None:
        it = self.settings
        self.pool = gpupool.Pool(
            it.workers, it.initializer, devices="cpu", timeout=it.timeout, max_memory=it.max_memory
        )

    def start(self, task: Task, item: Any) -> Wait:
        wait: Wait = self.pool.submit(task, item).result
        return wait

    def call(self, task: Task, item: Any) -> Any:
        return self.pool.apply(task, (item,))

    def start_each(self, task: Task, items: Sequence[Any]) -> list[Wait]:
        return [partial(_unwrap, outcome) for outcome in self.pool.map(task, items, return_exceptions=True)]

    def map(self, task: Task, items: Sequence[Any], chunksize: int | None) -> list[Any]:
        return list(self.pool.map(task, items, chunksize))


class StandardPool(Peer):
    name = "multiprocessing.Pool"

    def open(self) -> None:
        self.pool = SPAWN.Pool(self.settings.workers, self.settings.initializer, (), self.settings.max_tasks)

    def start(self, task: Task, item: Any) -> Wait:
        return partial(self.pool.apply_async(task, (item,)).get, self.settings.timeout)


class StandardExecutor(Peer):
    name = "ProcessPoolExecutor"

    def open(self) -> None:
        it = self.settings
        self.pool = ProcessPoolExecutor(it.workers, SPAWN, it.initializer, max_tasks_per_child=it.max_tasks)

    def start(self, task: Task, item: Any) -> Wait:
        return partial(self.pool.submit(task, item).result, self.settings.timeout)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)


class Loky(Peer):
    name = "loky"

    def open(self) -> None:
        if self.settings.max_memory:
            os.environ["LOKY_MAX_MEMORY_LEAK_SIZE"] = str(self.settings.max_memory)
        import loky

        self._working_executor = partial(
            loky.get_reusable_executor, self.settings.workers, timeout=None, initializer=self.settings.initializer
        )
        self.pool = self._working_executor()

    def start(self, task: Task, item: Any) -> Wait:
        self.pool = self._working_executor()  # replaces one that is broken or shut down
        return partial(self._wait, self.pool.submit(task, item))

    def _wait(self, future: Any) -> Any:
        try:
            return future.result(self.settings.timeout)
        except TimeoutError:
            self.close()
            raise

    def close(self) -> None:
        self.pool.shutdown(kill_workers=True)


class Mpire(Peer):
    name = "mpire"

    def open(self) -> None:
        from mpire.pool import WorkerPool

        self.pool = WorkerPool(self.settings.workers, start_method="spawn", keep_alive=True)

    def start(self, task: Task, item: Any) -> Wait:
        it = self.settings
        result = self.pool.apply_async(task, (item,), worker_init=it.initializer, task_timeout=it.timeout)
        return partial(self._wait, result)

    def _wait(self, result: Any) -> Any:
        try:
            return result.get()
        except RuntimeError as error:
            if "died unexpectedly" in str(error):
                self.close()  # as its own `map` does; the next call then starts new workers
            raise

    def map(self, task: Task, items: Sequence[Any], chunksize: int | None) -> list[Any]:
        results: list[Any] = self.pool.map(
            task,
            [(item,) for item in items],
            chunk_size=chunksize or self.usual_chunksize(items),
            worker_lifespan=self.settings.max_tasks,
            concatenate_numpy_output=False,
        )
        return results


class Pebble(Peer):
    name = "pebble"

    def open(self) -> None:
        import pebble

        it = self.settings
        self.pool = pebble.ProcessPool(it.workers, it.max_tasks or 0, it.initializer, context=SPAWN)

    def start(self, task: Task, item: Any) -> Wait:
        wait: Wait = self.pool.schedule(task, (item,), timeout=self.settings.timeout).result
        return wait

    def map(self, task: Task, items: Sequence[Any], chunksize: int | None) -> list[Any]:
        return list(self.pool.map(task, items, chunksize=chunksize or self.usual_chunksize(items)).result())

    def close(self) -> None:
        self.pool.stop()
        self.pool.join()


class RayActors(Peer):
    name = "Ray actor"

    def open(self) -> None:
        require_only_loopback()
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        self._ray = ray
        ray.init("local", num_cpus=self.settings.workers, include_dashboard=False, logging_level=logging.ERROR)
        self.pool = [ray.remote(_Actor).remote() for _ in range(self.settings.workers)]
        self._in_turn = cycle(self.pool)

    def start(self, task: Task, item: Any) -> Wait:
        return partial(self._ray.get, next(self._in_turn).run.remote(task, item))

    def map(self, task: Task, items: Sequence[Any], chunksize: int | None) -> list[Any]:
        size = chunksize or self.usual_chunksize(items)
        chunks = [
            self.pool[number % len(self.pool)].run_each.remote(task, items[start : start + size])
            for number, start in enumerate(range(0, len(items), size))
        ]
        return [result for chunk in self._ray.get(chunks) for result in chunk]

    def close(self) -> None:
        self._ray.shutdown()


class _Actor:
    def run(self, task: Task, item: Any) -> Any:
        return task(item)

    def run_each(self, task: Task, items: Sequence[Any]) -> list[Any]:
        return [task(item) for item in items]


def require_only_loopback() -> None:
    """Ray looks up outside addresses as it starts, and listens on every interface."""
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise SystemExit(
            f"Ray is started only where loopback is the only interface, and here there is also {', '.join(others)}. "
            "Run: unshare -n sh -c 'ip link set lo up && python -m benchmarks.echo --ray'"
        )


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome

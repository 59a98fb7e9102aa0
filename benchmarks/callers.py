"""Callers that keep a method under load for a set time, and check every result."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile

import gpupool

Method = Callable[[int], int]  # it returns its argument


def _check(result: int, item: int) -> None:
    if result != item:
        raise AssertionError(f"the call with {item} returned {result}")


def _until(stop_at: float, first: int = 0, step: int = 1) -> Iterator[int]:
    return takewhile(lambda _: time.perf_counter() < stop_at, count(first, step))


def from_imap(method: Method, seconds: float) -> None:
    for item, result in enumerate(gpupool.imap(method, _until(time.perf_counter() + seconds))):
        _check(result, item)


def from_threads(method: Method, seconds: float, callers: int) -> None:
    """Each caller waits for its result before it calls again."""
    stop_at = time.perf_counter() + seconds

    def call(first: int) -> None:
        for item in _until(stop_at, first, callers):
            _check(method(item), item)

    with ThreadPoolExecutor(callers) as threads:
        list(threads.map(call, range(callers)))


def from_tasks(method: Method, seconds: float, callers: int) -> None:
    """The same, with asyncio tasks."""
    stop_at = time.perf_counter() + seconds

    async def call(first: int) -> None:
        for item in _until(stop_at, first, callers):
            _check(await gpupool.acall(method, item), item)

    async def call_all() -> None:
        await asyncio.gather(*map(call, range(callers)))

    asyncio.run(call_all())

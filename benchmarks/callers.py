"""Callers that keep a method under load for a set time, and check every result. The method returns its argument."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile


def _check(result: int, item: int) -> None:
    if result != item:
        raise AssertionError(f"the call with {item} returned {result}")


def numbers_for(seconds: float, first: int = 0, step: int = 1) -> Iterator[int]:
    """Counts until that many seconds from now."""
    stop_at = time.perf_counter() + seconds
    return takewhile(lambda _: time.perf_counter() < stop_at, count(first, step))


def from_threads(method: Callable[[int], int], seconds: float, callers: int) -> int:
    """Each caller waits for its result before it calls again. Returns the number of calls."""

    def call(items: Iterator[int]) -> int:
        calls = 0
        for item in items:
            _check(method(item), item)
            calls += 1
        return calls

    with ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(call, [numbers_for(seconds, first, callers) for first in range(callers)]))


def from_tasks(method: Callable[[int], Awaitable[int]], seconds: float, callers: int) -> int:
    """The same, with asyncio tasks."""

    async def call(items: Iterator[int]) -> int:
        calls = 0
        for item in items:
            _check(await method(item), item)
            calls += 1
        return calls

    async def call_all() -> int:
        return sum(await asyncio.gather(*(call(numbers_for(seconds, first, callers)) for first in range(callers))))

    return asyncio.run(call_all())

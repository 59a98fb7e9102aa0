"""Generators that residents have returned. Each advances one step at a time, when its reader asks."""

import atexit
import traceback
from collections.abc import Awaitable
from functools import cache
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from gpupool.worker.namespace import Scope

GENERATORS = (GeneratorType, AsyncGeneratorType)


class Streams:
    def __init__(self) -> None:
        self._open: dict[tuple[int, int | None], tuple[Any, Scope]] = {}

    def open(self, caller: int, pin: int, generator: Any, scope: Scope) -> None:
        self._open[caller, pin] = generator, scope

    def scope(self, caller: int, pin: int | None) -> Scope:
        return self._open[caller, pin][1]

    def advance(self, caller: int, pin: int | None, _: object) -> tuple[bool, Any]:
        return step(self._open[caller, pin][0])

    def drop(self, caller: int, pin: int) -> None:
        generator, _ = self._open.pop((caller, pin))
        try:
            generator.close() if isinstance(generator, GeneratorType) else complete(generator.aclose())
        except BaseException:  # its reader has gone, so there is nobody to tell
            traceback.print_exc()


def step(generator: Any) -> tuple[bool, Any]:
    """(True, the next value), or (False, what it returned)."""
    try:
        return True, next(generator) if isinstance(generator, GeneratorType) else complete(anext(generator))
    except (StopIteration, StopAsyncIteration) as end:
        return False, getattr(end, "value", None)


def drain(generator: Any) -> Any:
    """For a map, whose results cannot stay behind in the worker."""
    values = []
    while (stepped := step(generator))[0]:
        values.append(stepped[1])
    return iter(values)


def complete(awaitable: Awaitable[Any]) -> Any:
    """Runs an `async def` method, on one event loop that lasts as long as the worker."""
    return _event_loop().run_until_complete(awaitable)


@cache
def _event_loop() -> Any:
    import asyncio  # slow to import, and rarely needed

    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop

"""Bounds the bytes that one process's single calls hold in one pool, from when they are made until they end.

The calls may take a quarter of the memory that would be free without them. Beyond that, a call waits for earlier ones.
An event loop must not wait, so its calls may go on to half, and then get `Overloaded`.

No thread takes a lock here. The bytes are added up afresh at each check, so an interrupt cannot make them drift.
"""

import math
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

from gpupool.errors import Overloaded
from gpupool.protocol.host import ALWAYS_FITS, memory_share
from gpupool.protocol.messages import Submit

PATIENCE = 60.0  # if no call ends for so many seconds, the earlier calls may be waiting for this very thread
_RECORDS = 3 << 10  # bytes that the caller and the coordinator keep for any call
_PAUSE, _PAUSE_PER_CALL = 0.002, 1e-7  # seconds between checks; a check's cost grows with the number of calls
_TOO_LATE = "this one has waited past its queue_timeout"


class Backlog:
    """The sizes of one connection's unfinished single calls."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}  # by call; the connection removes each as it ends
        self.headroom = ALWAYS_FITS  # bytes that may be added unchecked; below zero, a call must ask for room
        self._held = 0  # bytes, when they were last added up
        self._full_since: float | None = None  # since when there has been no room, and no call has ended
        self._locks: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()  # by event loop

    def add(self, request: Submit, stored: int) -> None:
        """Counts a call that has `stored` bytes in shared memory."""
        size = _RECORDS + stored + len(request.items[0])
        for prelude in request.preludes:
            size += len(prelude)
        self.sizes[request.call] = size
        self.headroom -= size

    def wait_for_room(self, queue_timeout: float | None) -> float:
        """Waits until another call fits, and returns how many seconds that took, or else raises `Overloaded`."""
        if self._has_room(quarters=1):
            return 0.0
        began, asyncio = time.monotonic(), sys.modules.get("asyncio")
        if asyncio is None or asyncio._get_running_loop() is None:
            for pause in self._pauses(deadline=began + (queue_timeout or math.inf)):
                time.sleep(pause)
        elif not self._has_room(quarters=2):
            raise self._refusal("an event loop cannot wait for them except in `acall`")
        return time.monotonic() - began

    async def await_room(self, queue_timeout: float | None) -> float:
        """Does `wait_for_room` for a task. Tasks queue up, so that thousands of them cost no more checks than one."""
        import asyncio  # slow to import, and most programs never need it

        began, lock = time.monotonic(), self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        try:
            async with asyncio.timeout(queue_timeout), lock:
                if self.headroom < 0:  # the task before this one may have found room for both
                    for pause in self._pauses(deadline=math.inf):
                        await asyncio.sleep(pause)
        except TimeoutError:
            raise self._refusal(_TOO_LATE) from None
        return time.monotonic() - began

    def _pauses(self, deadline: float) -> Iterator[float]:
        """Yields the seconds to sleep between checks, until there is room."""
        while not self._has_room(quarters=1):
            if time.monotonic() - (self._full_since or time.monotonic()) > PATIENCE:
                raise self._refusal(f"none has ended in {PATIENCE:g} s")
            if time.monotonic() > deadline:
                raise self._refusal(_TOO_LATE)
            yield _PAUSE + _PAUSE_PER_CALL * len(self.sizes)

    def _has_room(self, quarters: int) -> bool:
        """Whether the calls hold less than so many quarters of the memory. A check of one also renews `headroom`."""
        held = sum(self.sizes.values())
        room = ALWAYS_FITS if held < ALWAYS_FITS else quarters * memory_share(held) - held
        if quarters == 1:
            if room > 0:
                self.headroom = min(room, max(ALWAYS_FITS, held // 8))
                self._full_since = None
            elif held < self._held or self._full_since is None:
                self._full_since = time.monotonic()
            self._held = held
        return room > 0

    def _refusal(self, why: str) -> Overloaded:
        return Overloaded(
            f"{len(self.sizes):,} unfinished calls hold {self._held / 1e6:,.0f} MB, which is their share of the free "
            f"memory, and {why}. Make fewer calls at once, use a map, or give the program more memory."
        )

"""Bounds the bytes that one process's single calls hold in one pool, from when they are made until they end.

They may take a quarter of the memory that would be free without them. Beyond that, a call waits for earlier ones.
Code that must not wait may go on to half, and then gets `Overloaded`.

No thread takes a lock here. The bytes are added up afresh at each look, so an interrupt cannot make them drift.
"""

import asyncio
import math
import signal
import sys
import time
import weakref
from collections.abc import Iterator
from functools import partial
from types import FrameType

from gpupool.errors import Overloaded
from gpupool.protocol.host import ALWAYS_FITS, memory_share
from gpupool.protocol.messages import Submit

PATIENCE = 60.0  # seconds with no call ending, after which the earlier calls may well be waiting for this thread
_RECORDS = 3 << 10  # bytes that the caller and the coordinator keep for any call
_PAUSE, _PAUSE_PER_CALL = 0.002, 1e-7  # so that adding up takes a small part of the time
_TOO_LATE = "this one has waited past its queue_timeout"


class Backlog:
    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}  # by call; the connection removes each as it ends
        self.headroom = ALWAYS_FITS  # the bytes that may be added before the next look; below zero, look
        self._held = 0  # at the last look
        self._full_since: float | None = None  # and with no call ending
        self._turns: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    def add(self, request: Submit, stored: int) -> None:
        size = _RECORDS + stored + len(request.items[0])
        for prelude in request.preludes:
            size += len(prelude)
        self.sizes[request.call] = size
        self.headroom -= size

    def wait_for_room(self, timeout: float | None) -> None:
        """`timeout` is the call's `queue_timeout`."""
        if self._has_room(shares=1):
            return
        if _may_wait():
            for pause in self._pauses(deadline=time.monotonic() + (timeout or math.inf)):
                time.sleep(pause)
        elif not self._has_room(shares=2):
            raise self._refusal("an event loop, a callback, a finaliser or a signal handler cannot wait for them")

    async def await_room(self, timeout: float | None) -> None:
        """Tasks take turns, so that thousands of them cost no more looks than one."""
        turn = self._turns.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        try:
            async with asyncio.timeout(timeout), turn:
                for pause in self._pauses(deadline=math.inf) if self.headroom < 0 else ():
                    await asyncio.sleep(pause)
        except TimeoutError:
            raise self._refusal(_TOO_LATE) from None

    def _pauses(self, deadline: float) -> Iterator[float]:
        """The seconds to sleep between looks, until there is room."""
        while not self._has_room(shares=1):
            if time.monotonic() - (self._full_since or time.monotonic()) > PATIENCE:
                raise self._refusal(f"none has ended in {PATIENCE:g} s")
            if time.monotonic() > deadline:
                raise self._refusal(_TOO_LATE)
            yield _PAUSE + _PAUSE_PER_CALL * len(self.sizes)

    def _has_room(self, shares: int) -> bool:
        held = sum(self.sizes.values())
        room = ALWAYS_FITS if held < ALWAYS_FITS else shares * memory_share(held) - held
        if shares == 1:
            if room > 0:
                self.headroom, self._full_since = min(room, max(ALWAYS_FITS, held // 8)), None
            elif held < self._held or self._full_since is None:
                self._full_since = time.monotonic()
            self._held = held
        return room > 0

    def _refusal(self, why: str) -> Overloaded:
        return Overloaded(
            f"{len(self.sizes):,} unfinished calls hold {self._held / 1e6:,.0f} MB, which is their share of the free "
            f"memory, and {why}. Make fewer calls at once, use a map, or give the program more memory."
        )


def _may_wait() -> bool:
    """False where a wait would hold up other work: under an event loop, or in code that has cut in."""
    if asyncio._get_running_loop() is not None or isinstance(sys.exception(), GeneratorExit):
        return False
    intruders = {weakref.finalize.__call__.__code__, *(_code_of(signal.getsignal(n)) for n in signal.valid_signals())}
    frame: FrameType | None = sys._getframe()
    has_left_gpupool = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code in intruders or frame.f_code.co_name == "__del__":
            return False
        if has_left_gpupool and module.startswith("gpupool.client."):  # as on the receiver thread
            return False
        has_left_gpupool |= not module.startswith("gpupool.")
        frame = frame.f_back
    return True


def _code_of(handler: object) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)

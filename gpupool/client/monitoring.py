"""The caller's side of watching a pool: its statistics, the names that it shows, and whether it is ready."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType

import msgspec

from gpupool.client.connection.connection import Connection
from gpupool.client.connection.link import join
from gpupool.protocol import control
from gpupool.protocol.messages import Ask
from gpupool.protocol.stats import PoolStats
from gpupool.reentry import Latch, start_thread

_JOIN_PATIENCE = 2.0
_READY_PATIENCE = 1.0
_LONGEST_NAME = 200
_NAMED = (FunctionType, BuiltinFunctionType, MethodType, type)


def pool_stats(connection: Connection) -> PoolStats:
    return msgspec.msgpack.decode(connection.ask(partial(Ask, topic="stats")), type=PoolStats)


@contextmanager
def observe_pools(addresses: Iterable[str] | None = None) -> Iterator[tuple[list[Connection], list[str]]]:
    """Gives a connection to each of these pools, or of all this user's, and the addresses that did not answer."""
    with ExitStack() as stack:
        connections, silent = [], []
        for address in control.addresses() if addresses is None else addresses:
            try:
                lifeline = control.connect(address)
                lifeline.settimeout(_JOIN_PATIENCE)
                connections.append(join(lifeline, is_observer=True))
            except (TimeoutError, msgspec.DecodeError):
                silent.append(address)
            except (ConnectionError, PermissionError):
                pass  # the pool is just ending, or the socket belongs to another user
            else:
                stack.callback(connections[-1].ended.wait)
                stack.callback(connections[-1].hang_up, "the observer has finished")
        yield connections, silent


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a resident's name must be a string, not {name!r}")
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise ValueError(f"a resident's name must be 1 to {_LONGEST_NAME} printable characters, not {name!r}")
    return name


def function_name(function: object) -> str:
    """Names a function for `gpupool status`. Other callables are named by class, as asking them might run code."""
    name = getattr(function if type(function) in _NAMED else type(function), "__qualname__", "")
    return name[:_LONGEST_NAME] if type(name) is str and name.isprintable() else ""


class _Check:
    """One round of asking whether the pools are ready. Probes that overlap share it."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.ended = Latch()
        self.is_ready = False

    def run(self, connections: Callable[[], list[Connection]]) -> None:
        try:
            with suppress(Exception):  # a call would meet the same error, so the pool is not ready
                answers = (each.ask(partial(Ask, topic="readiness")) for each in connections())
                self.is_ready = all(map(msgspec.msgpack.decode, answers))
        finally:
            self.ended.set()


class Readiness:
    """Answers `Pool.ready`. It asks on a thread of its own, so a starting or frozen pool cannot hold a probe up."""

    def __init__(self) -> None:
        self._check: _Check | None = None

    def check(self, connections: Callable[[], list[Connection]]) -> bool:
        check = self._check
        if check is None or check.ended.is_set or check.pid != os.getpid():
            check = _Check()
            start_thread(partial(check.run, connections))
            self._check = check
        return check.ended.wait(_READY_PATIENCE) and check.is_ready

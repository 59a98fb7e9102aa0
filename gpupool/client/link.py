"""Finds this process's connection to a pool, making one on first use and again after a fork."""

import atexit
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from gpupool.client.connection import Connection
from gpupool.client.server import restarting_parent
from gpupool.wire import classes, door
from gpupool.wire.errors import GpuPoolError, PoolBroken
from gpupool.wire.messages import Join

T = TypeVar("T")

_connections: dict[str, Connection] = {}
_turns: dict[object, threading.Event] = {}
# A forked child must never finalise its parent's ZeroMQ sockets.
_inherited: list[Connection] = []


class Link:
    """The way to one pool. Pools, handles and unfinished calls each hold one."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._connection: Connection | None = None

    def connection(self) -> Connection:
        connection = self._connection
        if connection is None or connection.inherited:
            connection = self._connection = connection_to(self.address)
        return connection


def connection_to(address: str) -> Connection:
    def connect() -> Connection:
        if connection := live_connection(address):
            return connection
        try:
            return join(door.connect(address))
        except ConnectionError as error:
            raise PoolBroken("the pool has ended, or is on another machine") from error

    return live_connection(address) or in_turn(address, connect)


def live_connection(address: str) -> Connection | None:
    connection = _connections.get(address)
    return connection if connection is not None and connection.is_open else None


def connections() -> list[Connection]:
    return [connection for connection in list(_connections.values()) if connection.is_open]


def join(lifeline: socket.socket, is_observer: bool = False) -> Connection:
    """Joins the pool at the far end of `lifeline`, or returns the connection that this process has to it."""
    connection = None
    try:
        require_main_hub()
        connection = Connection(lifeline, Join(classes.origin, restarting_parent(), is_observer))
        connection.wait_until_usable()
    except BaseException:
        lifeline.close() if connection is None else connection.hang_up("connecting was interrupted")
        raise
    if not is_observer:
        for address, other in list(_connections.items()):
            if not other.is_open:
                _connections.pop(address, None)
        if (first := _connections.setdefault(connection.address, connection)) is not connection:
            connection.hang_up("this process was connected already")
            return first
    return connection


def require_main_hub() -> None:
    """A greenlet that is started in gevent's thread pool stops running as soon as that thread falls idle."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading") and threading.get_native_id() != os.getpid():
        raise GpuPoolError(
            "under gevent, a process must make its first call to a pool from a greenlet of its main thread. "
            "gpupool does not block the hub, so it needs no thread pool."
        )


def in_turn(key: object, action: Callable[[], T]) -> T:
    """Runs one action at a time for each key. A lock would not do: gevent patches after it is made."""
    mine = threading.Event()
    try:
        while (turn := _turns.setdefault(key, mine)) is not mine:
            turn.wait()
        return action()
    finally:
        if _turns.get(key) is mine:
            del _turns[key]
        mine.set()


def _after_fork() -> None:
    _turns.clear()
    while _connections:
        _inherited.append(_connections.popitem()[1])
        _inherited[-1].disown()


def _at_exit() -> None:
    for connection in list(_connections.values()):
        connection.hang_up("this process is exiting")
        connection.ended.wait(1)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)

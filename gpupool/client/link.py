"""Finds this process's connection to a pool, making one on first use and again after a fork."""

import atexit
import os
import socket
import threading

from gpupool.client.connection import Connection
from gpupool.wire import door
from gpupool.wire.errors import PoolBroken

_lock = threading.Lock()
_connections: dict[str, Connection] = {}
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


def connection_to(address: str, lifeline: socket.socket | None = None) -> Connection:
    connection = _connections.get(address)
    if connection is None or connection.failure is not None:
        connection = _connect(address, lifeline)
    connection.wait_until_usable()
    return connection


def _connect(address: str, lifeline: socket.socket | None) -> Connection:
    try:
        lifeline = lifeline or door.connect(address)
        try:
            connection = Connection(address, lifeline)
        except BaseException:
            lifeline.close()
            raise
    except ConnectionError as error:
        raise PoolBroken("the pool has ended, or is on another machine") from error
    with _lock:
        for ended in [key for key, other in _connections.items() if other.failure is not None]:
            del _connections[ended]
        first = _connections.setdefault(address, connection)
    if first is not connection:
        connection.hang_up("another thread connected first")
    return first


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _connections:
        _inherited.append(_connections.popitem()[1])
        _inherited[-1].disown()


def _at_exit() -> None:
    for connection in list(_connections.values()):
        connection.hang_up("this process is exiting")
        connection.ended.wait(1)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)

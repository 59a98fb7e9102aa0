"""How a process reaches a pool: as a caller, as the owner that started it, or as an observer.

A connection is made on first use, and again after a fork. Only a pool's owner can end it.
This file imports NumPy and ZeroMQ only inside functions, so that a new pool's processes start up meanwhile.
"""

from __future__ import annotations

import atexit
import gc
import os
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from subprocess import Popen
from typing import TYPE_CHECKING, Any

import msgspec

from gpupool import forks
from gpupool.client.connection.threads import CANNOT_START, Job, is_in_gevents_thread_pool
from gpupool.client.server import restarting_parent
from gpupool.errors import GpuPoolError, PoolBroken, StartupError
from gpupool.exiting import at_exit
from gpupool.forks import after_fork, notice_fork
from gpupool.protocol import control
from gpupool.protocol.host import naming_limits
from gpupool.protocol.launch import launch, require_gil
from gpupool.protocol.messages import AwaitReady, Failure, Join, PoolSetup, Variables
from gpupool.reentry import LenientLock, start_thread, unless_exiting

if TYPE_CHECKING:
    from gpupool.client.connection.connection import Connection
    from gpupool.values.pickling import Pickled

_connections: dict[str, Connection] = {}
_connecting: dict[str, LenientLock] = {}  # by address, so that many threads make one connection and not one each
# A forked child must never finalise its parent's ZeroMQ sockets.
_inherited: list[Connection] = []

# Idle workers get a second for their atexit handlers; after this the coordinator itself must be stuck.
_TERMINATE_WAIT = 1.5

# Holds each link's `Popen` too. In a collected cycle it would otherwise be finalised before the link has reaped it.
_owned: weakref.WeakKeyDictionary[OwnedLink, object] = weakref.WeakKeyDictionary()


class Link:
    """The way to one pool. Pools, handles and unfinished calls each hold one."""

    variables: Variables | None = None  # the environment variables that its function calls set, as in `Target`

    def __init__(self, address: str) -> None:
        self.address = address
        self._connection: Connection | None = None

    def connection(self) -> Connection:
        notice_fork()
        connection = self._connection
        if connection is None or connection.inherited:
            connection = self._connection = connection_to(self.address)
        return connection


def connection_to(address: str) -> Connection:
    """Gives this process's connection to a pool, and makes one if there is none."""
    return live_connection(address) or _connecting.setdefault(address, LenientLock(None)).run(_connect, address)


@naming_limits()
def _connect(address: str) -> Connection:
    try:
        return live_connection(address) or join(control.connect(address))
    except ConnectionError as error:
        raise PoolBroken("the pool has ended, or is on another machine") from error
    finally:
        _connecting.pop(address, None)


def live_connection(address: str) -> Connection | None:
    notice_fork()
    connection = _connections.get(address)
    return connection if connection is not None and connection.is_usable() else None


def connections() -> list[Connection]:
    notice_fork()
    return [connection for connection in list(_connections.values()) if connection.is_open]


def join(lifeline: socket.socket, is_observer: bool = False, meanwhile: Job | None = None) -> Connection:
    """Joins the pool at the far end of `lifeline`, or returns the connection that this process has to it."""
    connection = None
    try:
        require_gil()
        require_main_hub()
        control.send(lifeline, Join(forks.origin, restarting_parent(), is_observer))
        if meanwhile is not None:
            meanwhile()
        from gpupool.client.connection.connection import Connection

        connection = Connection(lifeline)
        connection.open()
    except BaseException:
        if connection is None:
            lifeline.close()
        else:
            connection.end(Failure("broken", "connecting was interrupted"))
        raise
    if not is_observer:
        for address, other in _connections.copy().items():
            if not other.is_open:
                _connections.pop(address, None)
        first = _connections.setdefault(connection.address, connection)
        if first is not connection:
            connection.hang_up("this process was connected already")
            return first
    return connection


def require_main_hub() -> None:
    """Refuses to connect from gevent's thread pool, where the connection's greenlets would not go on running."""
    if is_in_gevents_thread_pool():
        raise GpuPoolError(
            "under gevent, a process must make its first call to a pool from a greenlet of its main thread. "
            "gpupool does not block the hub, so it needs no thread pool."
        )


def launch_coordinator(
    setup: PoolSetup, initializer: Pickled | None, **options: Any
) -> tuple[Popen[bytes], socket.socket]:
    """Starts a pool, and gives its process and the lifeline to `join` it by. The `options` are those of `launch`."""
    lifeline, far_end = control.pair()
    with ExitStack() as on_error, far_end, ExitStack() as passed:
        on_error.enter_context(lifeline)
        setup = msgspec.structs.replace(setup, address=control.new_address(setup), lifeline_fd=far_end.fileno())
        fds = [far_end.fileno()] if setup.sharing is None else [far_end.fileno(), setup.sharing.rendezvous_fd]
        if initializer is not None:
            from gpupool.values.recipes import recipe_file

            setup.initializer_fd = passed.enter_context(recipe_file(initializer))
            fds.append(setup.initializer_fd)
        # In a session of its own, the pool does not get the terminal's Ctrl-C. The callers decide what that ends.
        process = launch("gpupool.coordinator.main", setup, pass_fds=fds, start_new_session=True, **options)
        on_error.pop_all()
    return process, lifeline


@after_fork
def _disown_connections() -> None:
    while _connections:
        _inherited.append(_connections.popitem()[1])
        _inherited[-1].disown()


class OwnedLink(Link):
    """Starts a pool, and ends it when collected: when no pool object, handle or unfinished call is left."""

    _owner_pid: int | None = None

    @naming_limits()
    def __init__(
        self,
        setup: PoolSetup,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        meanwhile: Job,
    ) -> None:
        """`meanwhile` is called while the pool's processes start."""
        super().__init__("")
        self.finishes_at_exit = False  # an executor's pool ends only after its calls
        if any(link._connection and link._connection.is_open for link in list(_owned)):
            gc.collect()  # a pool that only a cycle refers to would keep GPU memory that this one needs
        pickled = None if initializer is None else self._pickle(initializer, initargs)
        self._process, lifeline = launch_coordinator(setup, pickled)
        try:
            self._connection = self._own = join(lifeline, meanwhile=meanwhile)
            self._owner_pid, self.address = os.getpid(), self._own.address
            _owned[self] = self._process
            _note_new_pool()
            self._own.ask(AwaitReady)
        except BaseException as error:
            self.terminate()
            self._reap()
            if isinstance(error, PoolBroken | ConnectionError):
                status = self._process.returncode
                raise StartupError(f"the coordinator ended with status {status} as it started: see stderr") from None
            raise

    def _pickle(self, initializer: Callable[..., object], initargs: Iterable[Any]) -> Pickled:
        from gpupool.values.recipes import Recipe, pickle_recipe
        from gpupool.values.script import Definitions

        _note_new_pool()
        self._definitions = Definitions()  # keeps the initializer's classes alive
        return pickle_recipe(Recipe(initializer, tuple(initargs), {}), self._definitions)

    @property
    def is_owner(self) -> bool:
        return os.getpid() == self._owner_pid

    @unless_exiting
    def close(self) -> None:
        if self.is_owner:
            self._own.close()

    @unless_exiting
    def join(self) -> None:
        if self.is_owner and self._own.join():
            _collect(self._process)

    @unless_exiting
    def terminate(self) -> None:
        if self.is_owner:
            self._own.hang_up("the pool was terminated before this call ended")
            self._reap()
            self._own.ended.wait(_TERMINATE_WAIT)

    def _reap(self) -> None:
        """Waits for the coordinator to exit, and kills it if it is stuck."""
        deadline = time.monotonic() + _TERMINATE_WAIT
        while not _collect(self._process, os.WNOHANG):
            if time.monotonic() > deadline:
                with suppress(ProcessLookupError):
                    os.kill(self._process.pid, signal.SIGKILL)
            time.sleep(0.001)

    @unless_exiting
    def __del__(self) -> None:
        if self.is_owner and self._own.failure is None:
            self._own.hang_up("the pool was garbage-collected")
            with suppress(*CANNOT_START):
                start_thread(partial(_collect, self._process))


def _note_new_pool() -> None:
    from gpupool.values.modules import survey

    survey.note_new_pool()


def _collect(process: Popen[bytes], options: int = 0) -> bool:
    """Reaps a process, and returns whether it has exited. `Popen.wait` takes a lock, unsafe for signal handlers."""
    if process.returncode is None:
        try:
            pid, status = os.waitpid(process.pid, options)
            if pid:
                process.returncode = os.waitstatus_to_exitcode(status)
        except ChildProcessError:  # another thread has reaped it, or gunicorn's master has
            process.returncode = process.returncode or 0
    return process.returncode is not None


@atexit.register
def _finish_executors() -> None:
    """Waits for the calls of executors, as the standard library does. They may still need the other pools."""
    for link in list(_owned):
        if link.finishes_at_exit and getattr(sys, "last_type", None) is not KeyboardInterrupt:
            link.close()
            link.join()


@at_exit
def _leave_all_pools() -> None:
    for link in list(_owned):
        link.terminate()
    notice_fork()
    for connection in list(_connections.values()):
        connection.hang_up("this process is exiting")
        connection.ended.wait(1)

"""Finds the server's pool, or starts it.

The pool listens at a name made from the user and a key. Binding that name is the election: one process can,
and the others connect to it and wait. The kernel frees the name when the pool dies or gives it up.
"""

import _thread
import errno
import hashlib
import os
import socket
import subprocess
import time
from contextlib import ExitStack, nullcontext

import msgspec

from gpupool import context
from gpupool.client.connection import Connection
from gpupool.client.link import Link, in_turn, join, require_main_hub
from gpupool.client.server import server_digest, variables_set_since
from gpupool.errors import GpuPoolError, PoolBroken, StartupError
from gpupool.forks import notice_fork
from gpupool.protocol import control
from gpupool.protocol.launch import launch
from gpupool.protocol.messages import AwaitReady, PoolSetup, Server, Sharing, Variables, pack
from gpupool.reentry import Reentered
from gpupool.values.pickling import Pickled
from gpupool.values.recipes import recipe_file

_ATTEMPTS = 50

_joining: set[tuple[str, int]] = set()  # names, and the threads that are joining or starting their pools


def pool_key(name: str | None, setup: PoolSetup, server: Server) -> str:
    """Processes whose keys are equal share a pool."""
    if name is None:
        identity = server_digest(server) + pack(msgspec.structs.replace(setup, inheritance=None))
    else:  # containers that share the host's network see the same names
        identity = pack([name, os.stat("/proc/self/ns/pid").st_ino])
    return hashlib.sha256(identity).hexdigest()[:32]


class SharedLink(Link):
    """The way to whichever pool has a key. When that pool has gone, the next use finds or starts another."""

    def __init__(self, name: str | None, setup: PoolSetup, initializer: Pickled | None) -> None:
        super().__init__("")
        self.name = name
        self.setup = setup
        self.initializer = initializer
        self.server = setup.inheritance.server  # as it was when this process chose the pool
        self.key = pool_key(name, setup, self.server)
        self._user = os.geteuid()  # a process that changes its user needs that user's pool
        self._variables: Variables = {}

    def variables(self) -> Variables:
        """The variables for a load to bring along: those set since the pool was chosen, unless `env` has them."""
        self._variables = variables_set_since(self.server, self._variables)
        return {name: value for name, value in self._variables.items() if name not in self.setup.env}

    @property
    def is_own_pool(self) -> bool:
        """Whether this code runs in one of the pool's workers."""
        return context.worker is not None and context.worker.shared_key == self.key

    @property
    def current(self) -> Connection | None:
        """The connection that this process has to the pool, if it is still good."""
        notice_fork()
        connection = self._connection
        return connection if connection is not None and connection.is_open and self._user == os.geteuid() else None

    def connection(self, may_start: bool = True) -> Connection:
        """Without `may_start`, it raises `PoolBroken` where there is no pool to join."""
        return self.current or in_turn(self, lambda: self.current or self._find(may_start))

    def move_on(self, outdated: Connection) -> None:
        """Makes the next use find another pool than this one, whose files are out of date."""
        outdated.is_outdated = True
        if self._connection is outdated:
            self._connection = None

    def _name_prefix(self) -> str:
        """A socket's name ends in a number, which counts the names that other users have taken."""
        return f"gpupool-{os.geteuid()}-shared-{self.key}-"

    def _find(self, may_start: bool) -> Connection:
        require_main_hub()
        taken_by_others, reason = 0, None
        for _ in range(_ATTEMPTS):
            try:
                name = f"{self._name_prefix()}{taken_by_others}"
                connection = self._join_unless_reentered(name, may_start)
                try:
                    connection.ask(AwaitReady)
                except BaseException:
                    connection.hang_up("the pool did not start")
                    raise
            except PermissionError as error:
                taken_by_others, reason = taken_by_others + 1, error
            except (ConnectionError, PoolBroken) as error:  # it was just starting, or just ending
                if not may_start:
                    raise PoolBroken("the server's pool is not running") from error
                reason = error  # type: ignore[assignment]
                time.sleep(0.02)
            else:
                self._connection, self.address, self._user = connection, connection.address, os.geteuid()
                return connection
        raise GpuPoolError(f"could neither join nor start the server's pool: {reason}") from reason

    def _join_unless_reentered(self, name: str, may_start: bool) -> Connection:
        if (joiner := (name, _thread.get_ident())) in _joining:  # it may have bound the name, and not yet be serving it
            raise Reentered("the start of the server's pool")
        try:
            _joining.add(joiner)
            return self._join_or_launch(name) if may_start else join(control.connect(name))
        finally:
            _joining.discard(joiner)

    def _join_or_launch(self, name: str) -> Connection:
        try:
            listener = control.listen(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return join(control.connect(name))
        lifeline, far_end = control.pair()
        with ExitStack() as on_error:
            on_error.enter_context(lifeline)
            with listener, far_end, nullcontext() if self.initializer is None else recipe_file(self.initializer) as fd:
                launched = self._launch(listener, far_end, fd)
            launched.wait()  # it forks at once, and this is only the first of the two processes
            on_error.pop_all()
        try:
            return join(lifeline)
        except ConnectionError:
            raise StartupError("the coordinator ended as it started: see stderr") from None

    def _launch(
        self, listener: socket.socket, lifeline: socket.socket, initializer_fd: int | None
    ) -> "subprocess.Popen[bytes]":
        server = self.server
        sharing = Sharing(self.key, self.name, listener.fileno())
        setup = msgspec.structs.replace(
            self.setup,
            address=control.new_address(),
            lifeline_fd=lifeline.fileno(),
            sharing=sharing,
            initializer_fd=initializer_fd,
        )
        try:
            return launch(
                "gpupool.coordinator.main",
                setup,
                server.path,
                cwd=server.directory,
                env=server.environment,
                pass_fds=[lifeline.fileno(), listener.fileno(), *([] if initializer_fd is None else [initializer_fd])],
                start_new_session=True,
            )
        except OSError as error:
            raise StartupError(f"user {os.geteuid()} could not start the coordinator: {error}") from error

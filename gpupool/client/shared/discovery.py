"""Finds the server's pool, or starts it.

The pool listens at a name made from the user and a key. Binding that name is the election: one process can,
and the others connect to it and wait. The kernel frees the name when the pool dies or gives it up.
"""

import _thread
import errno
import os
import time
from contextlib import suppress
from functools import partial

import msgspec

from gpupool import context
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.link import Link, join, launch_coordinator, require_main_hub
from gpupool.client.connection.logs import logger
from gpupool.client.monitoring import observe_pools
from gpupool.client.server import variables_set_since
from gpupool.client.shared.traits import (
    SERVER_PREFIX_LENGTH,
    USER,
    differences,
    explain,
    pool_key,
    traits_of,
    with_program,
)
from gpupool.errors import GpuPoolError, PoolBroken, StartupError
from gpupool.protocol import control
from gpupool.protocol.host import naming_limits
from gpupool.protocol.messages import Ask, AwaitReady, PoolSetup, Sharing, Traits, Variables
from gpupool.reentry import LenientLock, Reentered
from gpupool.values.pickling import Pickled

_ATTEMPTS = 50

_joining: set[tuple[str, int]] = set()  # names, and the threads that are joining or starting their pools


class SharedLink(Link):
    """The way to whichever pool has a key. When that pool has gone, the next use finds or starts another."""

    def __init__(self, name: str | None, setup: PoolSetup, initializer: Pickled | None) -> None:
        super().__init__("")
        self.name = name
        self.setup = setup
        self.initializer = initializer
        self.server = setup.inheritance.server  # as it was when this process chose the pool
        traits = traits_of(setup, self.server.environment)
        self.key, self._traits = pool_key(name, setup, traits), with_program(traits, setup)
        self._user = os.geteuid()  # a process that changes its user needs that user's pool
        self.variables: Variables = {}  # as of the last load
        self._finding = LenientLock(patience=None)

    def note_variables(self) -> Variables:
        """The variables for a load to bring along: those set since the pool was chosen, unless `env` has them."""
        changed = variables_set_since(self.server, self.variables)
        self.variables = {name: value for name, value in changed.items() if name not in self.setup.env}
        return self.variables

    @property
    def is_own_pool(self) -> bool:
        """Whether this code runs in one of the pool's workers."""
        return context.worker is not None and context.worker.shared_key == self.key

    @property
    def current(self) -> Connection | None:
        """The connection that this process has to the pool, if it is still good."""
        connection = self._connection
        return connection if connection is not None and connection.is_usable() and self._user == os.geteuid() else None

    def connection(self, may_start: bool = True) -> Connection:
        """Without `may_start`, it raises `PoolBroken` where there is no pool to join."""
        return self.current or self._finding.run(lambda: self.current or self._find(may_start))

    def move_on(self, outdated: Connection) -> None:
        """Makes the next use find another pool than this one, whose files are out of date."""
        outdated.is_outdated = True
        if self._connection is outdated:
            self._connection = None

    def _name_prefix(self) -> str:
        """Gives the start of the pool's socket name. A number follows: the first that no other user has taken."""
        return f"gpupool-{os.geteuid()}-shared-{self.key}-"

    @naming_limits()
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
        with listener:
            server, sharing = self.server, Sharing(self.key, self._traits, self.name, listener.fileno())
            setup = msgspec.structs.replace(self.setup, sharing=sharing)
            try:
                launched, lifeline = launch_coordinator(
                    setup, self.initializer, path=server.path, cwd=server.directory, env=server.environment
                )
            except OSError as error:
                raise StartupError(f"user {os.geteuid()} could not start the coordinator: {error}") from error
        try:
            connection = join(lifeline, meanwhile=launched.wait)  # the coordinator forks at once, and its parent exits
        except ConnectionError:
            launched.wait()
            raise StartupError("the coordinator ended as it started: see stderr") from None
        if self.name is None:
            self._tell_why_apart()
        return connection

    def _tell_why_apart(self) -> None:
        """Logs how the pool that this process has started differs from the most alike of its server's others."""
        found = []
        with suppress(OSError):
            if self._user != os.geteuid() and control.addresses(f"shared-{self.key}-", self._user):
                found.append([USER])
            others = set(control.addresses(self.key[:SERVER_PREFIX_LENGTH])) - set(control.addresses(self.key))
            with observe_pools(sorted(others)) as (connections, _):
                for connection in connections:
                    with suppress(PoolBroken):
                        theirs = msgspec.msgpack.decode(connection.ask(partial(Ask, topic="traits")), type=Traits)
                        found.append(differences(self._traits, theirs))
        if names := min(filter(None, found), key=len, default=None):
            logger.warning("this process has started a second pool, as %s.", explain(names))

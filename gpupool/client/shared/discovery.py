"""Finds the server's pool, or starts it.

The pool listens on a socket whose name is made from the user and the pool's key. Only one process can bind that name.
That process starts the pool, and the others connect and wait. The kernel frees the name when the pool dies, or when
the pool closes the socket because it is outdated.
"""

import _thread
import errno
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec

from gpupool import context
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.link import Link, join, launch_coordinator, require_main_hub
from gpupool.client.connection.logs import logger
from gpupool.client.monitoring import observe_pools
from gpupool.client.server import variables_set_since
from gpupool.client.shared import traits
from gpupool.errors import GpuPoolError, PoolBroken, StartupError
from gpupool.protocol import control
from gpupool.protocol.host import naming_limits
from gpupool.protocol.messages import Ask, AwaitReady, PoolSetup, Sharing, Traits, Variables
from gpupool.reentry import LenientLock, Reentered
from gpupool.values.pickling import Pickled

_ATTEMPTS = 50

_joining: set[tuple[str, int]] = set()  # a socket name and a thread, while that thread joins or starts that pool


class SharedLink(Link):
    """The way to whichever pool has a key. When that pool has gone, the next use finds or starts another."""

    def __init__(self, name: str | None, setup: PoolSetup, initializer: Pickled | None) -> None:
        super().__init__("")
        self.name = name
        self.setup = setup
        self.initializer = initializer
        self.server = setup.inheritance.server  # as it was when this process chose the pool
        own_traits = traits.traits_of(setup, self.server.environment)
        self.key = traits.pool_key(name, setup, own_traits)
        self._traits = traits.with_program(own_traits, setup)
        self._user = os.geteuid()  # a process that changes its user needs that user's pool
        self.variables: Variables = {}  # as of the last load
        self._finding = LenientLock(patience=None)

    def note_variables(self) -> Variables:
        """Returns the variables to send with a load: those set since the pool was chosen, unless `env=` fixes them."""
        changed = variables_set_since(self.server, self.variables)
        self.variables = {name: value for name, value in changed.items() if name not in self.setup.env}
        return self.variables

    @property
    def is_own_pool(self) -> bool:
        """Whether this code runs in one of the pool's workers."""
        return context.worker is not None and context.worker.setup.shared_key == self.key

    @property
    def current(self) -> Connection | None:
        """The connection that this process has to the pool, if it is still good."""
        connection = self._connection
        is_good = connection is not None and connection.is_usable() and self._user == os.geteuid()
        return connection if is_good else None

    def connection(self, may_start: bool = True) -> Connection:
        """Joins the pool, or starts one. If none is running and `may_start` is false, raises `PoolBroken`."""
        return self.current or self._finding.run(lambda: self.current or self._find(may_start))

    def move_on(self, outdated: Connection) -> None:
        """Marks a pool as outdated, so that the next use of this link finds or starts another."""
        outdated.is_outdated = True
        if self._connection is outdated:
            self._connection = None

    @naming_limits()
    def _find(self, may_start: bool) -> Connection:
        require_main_hub()
        taken_by_others, reason = 0, None
        for _ in range(_ATTEMPTS):
            # Any user can bind any name, so the name ends in the first number that no other user has taken.
            name = f"gpupool-{os.geteuid()}-shared-{self.key}-{taken_by_others}"
            try:
                connection = self._join_unless_reentered(name, may_start)
                try:
                    connection.ask(AwaitReady)
                except BaseException:
                    connection.hang_up("the pool did not start")
                    raise
            except PermissionError as error:
                taken_by_others, reason = taken_by_others + 1, error
            except (ConnectionError, PoolBroken) as error:  # the pool was just starting, or just ending
                if not may_start:
                    raise PoolBroken("the server's pool is not running") from error
                reason = error  # type: ignore[assignment]
                time.sleep(0.02)
            else:
                self._connection, self.address, self._user = connection, connection.address, os.geteuid()
                return connection
        raise GpuPoolError(f"could neither join nor start the server's pool: {reason}") from reason

    def _join_unless_reentered(self, name: str, may_start: bool) -> Connection:
        """Refuses a signal handler or finaliser that has interrupted a join, as it could wait for itself."""
        joiner = name, _thread.get_ident()
        if joiner in _joining:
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
        self._tell_why_apart()
        return connection

    def _tell_why_apart(self) -> None:
        """If this server or name has other pools, logs how the new pool differs from the most similar one."""
        found = []
        with suppress(OSError):
            if self._user != os.geteuid() and control.addresses(f"shared-{self.key}-", self._user):
                found.append([traits.USER])
            others = set(control.addresses(self.key[: traits.KEY_PREFIX_LENGTH])) - set(control.addresses(self.key))
            if self.name is None:
                found += [traits.differences(self._traits, theirs) for theirs in _ask_for_traits(sorted(others))]
            elif others:
                found.append([traits.CONTAINER])
        if names := min(filter(None, found), key=len, default=None):
            logger.warning("this process has started a second pool, as %s.", traits.explain(names))


def _ask_for_traits(addresses: list[str]) -> Iterator[Traits]:
    with observe_pools(addresses) as (connections, _):
        for connection in connections:
            with suppress(PoolBroken):
                yield msgspec.msgpack.decode(connection.ask(partial(Ask, topic="traits")), type=Traits)

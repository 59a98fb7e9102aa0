"""Starts a pool's coordinator, and ends it. Only the process that started a pool can end it."""

import atexit
import os
import subprocess
import sys
import weakref
from contextlib import ExitStack

import msgspec

from gpupool.client.link import Link, join
from gpupool.wire import door
from gpupool.wire.definitions import Definitions
from gpupool.wire.errors import PoolBroken, StartupError
from gpupool.wire.launch import launch
from gpupool.wire.messages import AwaitReady, PoolSetup
from gpupool.wire.recipes import Recipe, pickle_recipe, recipe_file

# Idle workers get a second for their atexit handlers; after this the coordinator itself must be stuck.
_TERMINATE_WAIT = 1.5

_owned: weakref.WeakSet["OwnedLink"] = weakref.WeakSet()


class OwnedLink(Link):
    """The pool ends when this is collected: when no pool object, handle or unfinished call is left."""

    def __init__(self, setup: PoolSetup, initializer: Recipe | None) -> None:
        super().__init__(door.new_address())
        self.finishes_at_exit = False
        self._owner_pid: int | None = None
        self._definitions = Definitions()  # keeps the initializer's classes alive
        lifeline, far_end = door.pair()
        with ExitStack() as on_error, far_end, ExitStack() as passed:
            on_error.enter_context(lifeline)
            fd = initializer and passed.enter_context(recipe_file(pickle_recipe(initializer, self._definitions)))
            setup = msgspec.structs.replace(
                setup, address=self.address, lifeline_fd=far_end.fileno(), initializer_fd=fd
            )
            # Its own session keeps the terminal's Ctrl-C from it and its workers: the owner decides.
            self._process = launch(
                "gpupool.coordinator.main",
                setup,
                pass_fds=[far_end.fileno(), *([] if fd is None else [fd])],
                start_new_session=True,
            )
            on_error.pop_all()
        try:
            self._connection = self._own = join(lifeline)
            self._owner_pid = os.getpid()
            _owned.add(self)
            self._own.ask(AwaitReady)
        except BaseException as error:
            self.terminate()
            self._reap()
            if isinstance(error, PoolBroken | ConnectionError):
                status = self._process.returncode
                raise StartupError(f"the coordinator ended with status {status} as it started: see stderr") from None
            raise

    @property
    def is_owner(self) -> bool:
        return os.getpid() == self._owner_pid

    def close(self) -> None:
        if self.is_owner:
            self._own.close()

    def join(self) -> None:
        if self.is_owner:
            self._own.join()
            self._process.wait()

    def terminate(self) -> None:
        if self.is_owner:
            self._own.hang_up("the pool was terminated before this call ended")
            self._reap()
            self._own.ended.wait(_TERMINATE_WAIT)

    def _reap(self) -> None:
        try:
            self._process.wait(_TERMINATE_WAIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def __del__(self) -> None:
        if self.is_owner and self._own.failure is None:
            self._own.callbacks.post(self._process.wait)
            self._own.hang_up("the pool was garbage-collected")


@atexit.register
def _end_owned_pools() -> None:
    links = [link for link in _owned if link.is_owner]
    # Executors first: their calls may still need the handles of other pools.
    for link in links:
        if link.finishes_at_exit and getattr(sys, "last_type", None) is not KeyboardInterrupt:
            link.close()
            link.join()
    for link in links:
        link.terminate()

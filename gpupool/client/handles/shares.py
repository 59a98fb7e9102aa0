"""Gives up a load's share in its resident once the load's reference has been collected.

In a server's pool, each process has shares of its own. In a private pool, all copies of a handle use the one share of
its load. So that share is given up only if no copy can exist: the handle was never pickled, and no fork has it.

A reference's finaliser calls `give_up`. Python drops a finaliser that Ctrl-C interrupts, so each load also calls
`give_up_dropped`.
"""

import ctypes
import os
import posix
import weakref
from collections.abc import Sequence
from contextlib import suppress

from gpupool.client.connection.connection import Connection
from gpupool.forks import after_fork
from gpupool.protocol.messages import Unload
from gpupool.reentry import unless_exiting

Share = tuple[Connection, int]

_libc = ctypes.PyDLL(None)  # its calls keep the GIL, so each is a single step

# The shares that have yet to be given up, each with the reference that holds it.
_private: dict[Share, weakref.ref[object]] = {}
_shared: dict[Share, weakref.ref[object]] = {}
os.register_at_fork(before=_private.clear)
after_fork(_private.clear)  # a fork from C runs no hook beforehand

_witnesses: dict[int, set["_ForkWitness"]] = {}  # by process, so that a child leaves its parent's open


def hold_private(share: Share, reference: object) -> None:
    with suppress(OSError):  # with no descriptor left to watch for forks by, the resident stays
        _notice_children()
        _private[share] = weakref.ref(reference)


def hold_shared(share: Share, reference: object) -> None:
    _shared[share] = weakref.ref(reference)


def keep(share: Share) -> None:
    """Leaves a private share until `unload`, as its handle has been copied."""
    _private.pop(share, None)


def give_up(share: Share) -> None:
    """Gives up a share, unless it is to be kept. Repeating this does no harm."""
    connection, number = share
    if share in _private:
        try:
            _notice_children()
        except OSError:  # with no descriptor left, a fork could go unseen
            return
    for held in (_private, _shared):
        if share in held:
            connection.send(Unload(0, number))
            held.pop(share, None)


def give_up_dropped() -> None:
    for share, reference in (_private | _shared).items():
        if reference() is None:
            give_up(share)


def _notice_children() -> None:
    """Keeps all private shares if a child that was forked from C since the last call is alive."""
    witnesses = _witnesses.setdefault(os.getpid(), set())
    earlier = witnesses.copy()
    witnesses.add(_ForkWitness())  # before the earlier ones are spent, so that no fork falls between them
    for witness in earlier:
        if witness.is_held_by_child():
            _private.clear()
        witnesses.discard(witness)


class _ForkWitness:
    """A pipe that nobody writes to. A forked child holds its writing end until it exits or calls exec."""

    _ends: Sequence[int] = ()  # for the finaliser, if the pipe could not be opened

    def __init__(self) -> None:
        self._ends = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)

    def is_held_by_child(self) -> bool:
        """Closes this process's writing end, and so says nothing of later forks."""
        reader, writer = self._ends
        _libc.dup3(reader, writer, os.O_CLOEXEC)  # unlike `close`, this is safe for another thread to repeat
        try:
            os.read(reader, 1)
        except BlockingIOError:
            return True
        return False

    @unless_exiting
    def __del__(self) -> None:
        for end in self._ends:
            posix.close(end)  # gevent's `os.close` would put it off

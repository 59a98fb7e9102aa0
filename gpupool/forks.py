"""Runs hooks round a fork, even if Python was never told of it.

uWSGI forks from C, and by default runs none of Python's own hooks. So each way into a pool first calls `notice_fork`,
by which a child drops what belongs to its parent. A parent that must know of its forks calls `notice_children`.
"""

import _thread
import os
import posix
import time
from collections.abc import Callable
from contextlib import suppress

from gpupool.reentry import unless_exiting

_child_hooks: list[Callable[[], object]] = []
_parent_hooks: list[Callable[[], object]] = []
_settled_pid = os.getpid()  # the last process in which the child's hooks have run, or had no need to
_runners: dict[int, int] = {}  # by process, the thread that is running them
_witnesses: dict[int, set["_Witness"]] = {}  # by process, so that a child leaves its parent's open


def after_fork(hook: Callable[[], object]) -> None:
    """Has `hook` called in each forked child. It may be called more than once."""
    _child_hooks.append(hook)


def notice_fork() -> None:
    """Runs the child's hooks if this process is a fork in which they have not run. Other threads wait for that."""
    while (pid := os.getpid()) != _settled_pid:
        me = _thread.get_ident()
        if _runners.setdefault(pid, me) != me:
            time.sleep(0.001)
            continue
        try:
            if pid != _settled_pid:
                _run_child_hooks()  # a signal handler that interrupts them runs them again, which does no harm
        finally:
            _runners.pop(pid, None)


def _run_child_hooks() -> None:
    global _settled_pid
    for hook in _child_hooks:
        hook()
    _settled_pid = os.getpid()


os.register_at_fork(after_in_child=_run_child_hooks)

origin = int.from_bytes(os.urandom(7))  # tells this process from all others, in the ids of its classes and objects


@after_fork
def _choose_new_origin() -> None:
    global origin
    origin = int.from_bytes(os.urandom(7))


def when_forking(hook: Callable[[], object]) -> None:
    """Has `hook` called in the parent: before a fork by Python, and by `notice_children` after one from C."""
    _parent_hooks.append(hook)
    os.register_at_fork(before=hook)


def notice_children() -> None:
    """Runs the parent's hooks if a child forked since the last call is alive. The first call begins to watch."""
    witnesses = _witnesses.setdefault(os.getpid(), set())
    earlier = witnesses.copy()
    witnesses.add(_Witness())  # before the earlier ones are spent, so that no fork falls between them
    for witness in earlier:
        if witness.is_held_by_child():
            for hook in _parent_hooks:
                hook()
        witnesses.discard(witness)


class _Witness:
    """A pipe that nobody writes to. A forked child holds its writing end until it exits or calls exec."""

    _reader = -1  # for the finaliser of one that was never opened

    def __init__(self) -> None:
        self._closing = _thread.RLock()  # an end that another thread has yet to close would pass for a child's
        self._reader, *self._unclosed_writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)

    def is_held_by_child(self) -> bool:
        """Closes this process's writing end, and so says nothing of later forks."""
        with self._closing, suppress(IndexError):
            posix.close(self._unclosed_writer.pop())  # gevent's `os.close` would put it off
        try:
            os.read(self._reader, 1)
        except BlockingIOError:
            return True
        return False

    @unless_exiting
    def __del__(self) -> None:
        if self._reader >= 0:
            posix.close(self._reader)

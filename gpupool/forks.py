"""Runs hooks in a forked child, even if Python was never told of the fork.

uWSGI forks from C, and by default runs none of Python's own hooks. So each way into a pool first calls `notice_fork`,
which makes a child drop what belongs to its parent.
"""

import _thread
import os
import time
from collections.abc import Callable

_child_hooks: list[Callable[[], object]] = []
_settled_pid = os.getpid()  # differs from this process's pid until the hooks have run in it
_runners: dict[int, int] = {}  # by process, the thread that is running the hooks


def after_fork(hook: Callable[[], object]) -> None:
    """Registers `hook` to run in each forked child. Running it twice must do no harm."""
    _child_hooks.append(hook)


def notice_fork() -> None:
    """Runs the hooks if this process is a fork in which they have not run. Other threads wait until they have."""
    while (pid := os.getpid()) != _settled_pid:
        me = _thread.get_ident()
        if _runners.setdefault(pid, me) != me:
            time.sleep(0.001)
            continue
        try:
            if pid != _settled_pid:
                _run_child_hooks()  # a signal handler that interrupts the hooks runs them again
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

"""Lets a forked child drop what belongs to its parent, even if Python was never told of the fork.

uWSGI forks from C, and by default runs none of Python's hooks. So each way into a pool first calls `notice_fork`.
"""

import _thread
import os
import time
from collections.abc import Callable

_hooks: list[Callable[[], object]] = []
_settled_pid = os.getpid()  # the last process in which the hooks have run, or had no need to
_runners: dict[int, int] = {}  # by process, the thread that is running them


def after_fork(hook: Callable[[], object]) -> None:
    _hooks.append(hook)


def notice_fork() -> None:
    """Runs the hooks if this process is a fork in which they have not run. Other threads wait until they have."""
    while (pid := os.getpid()) != _settled_pid:
        me = _thread.get_ident()
        if _runners.setdefault(pid, me) != me:
            time.sleep(0.001)
            continue
        try:
            if pid != _settled_pid:
                _run_hooks()  # a signal handler that interrupts them runs them again, which does no harm
        finally:
            _runners.pop(pid, None)


def _run_hooks() -> None:
    global _settled_pid
    for hook in _hooks:
        hook()
    _settled_pid = os.getpid()


os.register_at_fork(after_in_child=_run_hooks)

"""Errors that say which resource has run out, and which limit raises it."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gpupool.reentry import NO_THREAD

NO_DESCRIPTOR = "no room for another open file; raise the limit with `ulimit -n`"

_ADVICE: dict[int | None, str] = {
    errno.EMFILE: NO_DESCRIPTOR,
    errno.ENFILE: "no room for another open file on this machine; raise the limit with `sysctl fs.file-max`",
    errno.EAGAIN: NO_THREAD,
    errno.ENOMEM: "no room in memory; raise the limit on address space with `ulimit -v`, or the cgroup's memory.max",
}


@contextmanager
def naming_limits() -> Iterator[None]:
    """Rewords the system's errors for what has run out. It also serves as a decorator."""
    try:
        yield
    except OSError as error:
        if advice := _ADVICE.get(error.errno):
            error.strerror, error.args = advice, (error.errno, advice)
        raise


@naming_limits()
def require_descriptors(count: int) -> None:
    """Raises unless `count` more can be opened now."""
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.eventfd(0))


def require_threads(count: int) -> None:
    """Raises unless `count` more can run now. They are the system's own, as gevent replaces Python's."""
    libc, gate = ctypes.CDLL(None), (ctypes.c_long * 16)()
    libc.sem_init(gate, 0, 0)
    with ExitStack() as joins, ExitStack() as releases:
        for _ in range(count):
            thread = ctypes.c_void_p()
            releases.callback(libc.sem_post, gate)
            if libc.pthread_create(ctypes.byref(thread), None, libc.sem_wait, gate):
                raise OSError(errno.EAGAIN, NO_THREAD)
            joins.callback(libc.pthread_join, thread, None)

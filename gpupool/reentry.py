"""The rule that keeps a caller from hanging, and the tools that follow it.

The user's code can cut in between any two bytecodes, on any thread. It may be a finaliser or a signal handler, which
may call the pool and wait. It may be an exception such as KeyboardInterrupt. So a thread may stop anywhere, for any
time.

**No thread ever holds anything that a new call needs.** State that all calls share changes in *single steps* that are
harmless to repeat. A single step is one call to C that keeps the GIL, such as `dict.setdefault` or `deque.append`.
Longer changes take a `StateLock`, and a thread that finds it taken must have another way to do its work. A stopped
thread can then hold up only one map, or one first connection. Waiting for that on the same thread raises `Reentered`.

So the caller's side uses no `Lock`, `Condition`, `Event` or `Thread`, which all hold a lock while Python code runs.
`python -m tests.support.intrusions SEED COUNT` drives the public calls while such code cuts in at random bytecodes.
"""

import _thread
import errno
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from gpupool.errors import GpuPoolError

T = TypeVar("T")

_start_unpatched = _thread.start_new_thread  # a worker imports this file before gevent can patch anything

NO_THREAD = (
    "no room for another thread or process; raise the limit on them with `ulimit -u` or the cgroup's pids.max, "
    "or that on address space with `ulimit -v`"
)


class Reentered(GpuPoolError):
    """A thread would have to wait for work that it was interrupted in."""

    def __init__(self, work: str) -> None:
        super().__init__(f"this finaliser or signal handler has interrupted {work}, and so cannot wait for it")


class Taken(Exception):
    """Another thread kept a `StateLock` for longer than this one would wait."""


class Bell:
    """Wakes the threads that wait for something to change. Each sleeps on a lock of its own."""

    __slots__ = ("sleepers",)

    def __init__(self) -> None:
        self.sleepers: list[_thread.LockType] = []

    def ring(self) -> None:
        for sleeper in self.sleepers[:]:
            try:  # noqa: SIM105 (`suppress` would cost more than the rest)
                sleeper.release()
            except RuntimeError:  # it has been woken already
                pass

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Waits until `condition` holds, or returns False at the timeout. Call `ring` after making it true."""
        deadline = None if timeout is None else time.monotonic() + min(timeout, threading.TIMEOUT_MAX / 2)
        sleeper = threading.Lock()  # looked up only now, so that gevent's replacement is used
        sleeper.acquire()
        self.sleepers.append(sleeper)
        try:
            while not condition():
                if deadline is None:
                    sleeper.acquire()
                    continue
                left = deadline - time.monotonic()
                if left <= 0 or not sleeper.acquire(timeout=left):
                    return False
            return True
        finally:
            self.sleepers.remove(sleeper)


class Latch(Bell):
    """An event that is never cleared. Setting it again does no harm."""

    __slots__ = ("is_set",)

    def __init__(self) -> None:
        self.sleepers = []
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        if self.sleepers:
            self.ring()

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_set or self.wait_for(lambda: self.is_set, timeout) or self.is_set


class StateLock:
    """Lets one thread at a time change some state. A job must run none of the user's code, and wait for nothing."""

    def __init__(self, subject: str, mend: Callable[[], object]) -> None:
        """`subject` names the work in errors. `mend` repairs the state when an exception has left a job half done."""
        self._subject = subject
        self._mend = mend
        self._holder: dict[None, int] = {}  # the thread that has the lock; `setdefault` takes it in one step
        self._posted: deque[Callable[[], object]] = deque()
        self._freed = Bell()
        self._overdue: int | None = None  # a holder that has outlasted one thread's patience; no other waits for it

    @property
    def is_mine(self) -> bool:
        return self._holder.get(None) == _thread.get_ident()

    def post(self, job: Callable[[], object]) -> None:
        """Does the job now if the lock is free. Otherwise returns at once, and leaves the job to the holder."""
        me, holder = _thread.get_ident(), self._holder
        if holder.get(None) == me:
            self._posted.append(job)
            return
        try:
            self._posted.append(job)
            if holder.setdefault(None, me) == me:
                self._leave(me)
        except BaseException:
            self._recover(me)
            raise

    def run(self, job: Callable[..., T], *args: Any, patience: float | None = None) -> T:
        """Does the job under the lock. Raises `Reentered` if this thread holds it, or `Taken` after `patience`."""
        me, holder = _thread.get_ident(), self._holder
        if holder.get(None) == me:
            raise Reentered(self._subject)
        try:
            if holder.setdefault(None, me) != me:
                self._wait(me, patience)
            result = job(*args)
            self._leave(me)
            return result
        except BaseException:
            self._recover(me)
            raise

    def _wait(self, me: int, patience: float | None) -> None:
        if patience is not None and self._overdue == self._holder.get(None, me):
            raise Taken
        if not self._freed.wait_for(lambda: self._holder.setdefault(None, me) == me, patience):
            self._overdue = self._holder.get(None)
            raise Taken

    def _leave(self, me: int) -> None:
        """Does the posted jobs and frees the lock. Takes the lock again if a job was posted as it was being freed."""
        holder, posted = self._holder, self._posted
        while True:
            while posted:
                posted.popleft()()
            self._overdue = None
            del holder[None]
            if not posted or holder.setdefault(None, me) != me:
                break
        if self._freed.sleepers:
            self._freed.ring()

    def _recover(self, me: int) -> None:
        """Frees the lock after an exception. Other threads may be waiting, or may have posted jobs for this one."""
        if self._holder.get(None) == me:
            self._mend()
        if self._holder.setdefault(None, me) == me:
            self._leave(me)


class LenientLock:
    """A lock for jobs that may run the user's code or wait, and that do no harm if two run at once.

    A thread goes ahead without the lock if it has interrupted its own job, or has waited for `patience` seconds.
    """

    def __init__(self, patience: float | None = 1.0) -> None:
        self._patience = patience
        self._locks: dict[int, StateLock] = {}  # by process, as a child may inherit a lock that is taken

    def run(self, job: Callable[..., T], *args: Any) -> T:
        pid = os.getpid()
        lock = self._locks.get(pid) or self._locks.setdefault(pid, StateLock("a job", mend=lambda: None))
        if not lock.is_mine:
            with suppress(Taken):
                return lock.run(job, *args, patience=self._patience)
        return job(*args)


def alive(objects: WeakValueDictionary[Any, T]) -> list[T]:
    """A weak dictionary's values. They are read from a copy, as other code may add one meanwhile."""
    return [value for reference in objects.valuerefs() if (value := reference()) is not None]


def unless_exiting(clean_up: Callable[[T], None]) -> Callable[[T], None]:
    """Makes a method do nothing once Python is emptying its modules at exit. The pools have been left by then."""
    is_finalizing = sys.is_finalizing

    @wraps(clean_up)
    def guarded(self: T) -> None:
        if not is_finalizing():
            clean_up(self)

    return guarded


def start_thread(job: Callable[[], object], may_be_greenlet: bool = True) -> int:
    """Starts a daemon thread, which debuggers and profilers follow as they would a `Thread`. Returns its id.

    A worker's threads must be real ones: its waits stay blocking when a module of the user's applies gevent's patches.
    """

    def run() -> None:
        if trace := threading.gettrace():
            sys.settrace(trace)
        if profile := threading.getprofile():
            sys.setprofile(profile)
        job()

    try:
        return (_thread.start_new_thread if may_be_greenlet else _start_unpatched)(run, ())
    except RuntimeError as error:
        if "can't start new thread" not in str(error):
            raise
        raise OSError(errno.EAGAIN, NO_THREAD) from None

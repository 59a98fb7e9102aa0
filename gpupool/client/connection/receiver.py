"""Decides which thread reads a connection's messages.

- A thread that waits for the only call or question under way reads the answer itself. That saves waking another
  thread, and Ctrl-C there can harm no other call.
- The receiver thread reads everything else. It starts at the first call, so a process that has only loaded models has
  no thread, and may fork from C.
- After a few lone calls in a row the receiver thread *rests*: it reads only once a second, or when it is woken.
  Whenever it stops resting, it wakes any lone call's thread, as it may now read that call's answer.
"""

import ctypes
import math
import os
import select
import sys
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Protocol

from gpupool.client.connection.threads import CANNOT_START, Relay, are_greenlets
from gpupool.protocol.channel import ANSWER_WINDOW, CALL_WINDOW, Events, Poller
from gpupool.protocol.host import naming_limits
from gpupool.protocol.messages import Failure
from gpupool.reentry import Latch
from gpupool.values.segment import TRIM_INTERVAL

_LONE_CALLS_TO_REST = 3  # with fewer, two busy threads would keep waking the receiver thread
_LONE_SLEEP = 100  # milliseconds; ZeroMQ signals an arrival once, perhaps to a thread that was then interrupted

_libc = ctypes.PyDLL(None)  # its calls keep the GIL, so a descriptor cannot be closed in the midst of one


class Inbox(Protocol):
    """What the reading threads need of a connection. `Connection` explains each member."""

    failure: Failure | None

    def read_arrived(self, most_awaited: float, has_hung_up: bool) -> bool: ...
    def seconds_to_read(self) -> float: ...
    def tidy(self, is_idle: bool) -> None: ...
    def end_after(self, error: BaseException | None) -> None: ...


class _PollBell:
    """A descriptor that wakes a thread from `poll`. Each use is a single step, and does nothing once it is closed."""

    def __init__(self) -> None:
        with naming_limits():
            self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._open_fd = ctypes.c_int(self.fd)
        self._unclosed = [self.fd]

    def ring(self) -> None:
        _libc.eventfd_write(self._open_fd, ctypes.c_uint64(1))

    def silence(self) -> None:
        _libc.eventfd_read(self._open_fd, ctypes.byref(ctypes.c_uint64()))

    def close(self) -> None:
        self._open_fd.value = -1
        with suppress(IndexError):
            os.close(self._unclosed.pop())


class Receiver:
    """The receiver thread of one connection, and the rules by which other threads read in its place."""

    def __init__(self, inbox: Inbox, arrivals: int, lifeline: int, awaited: tuple[Sized, ...]) -> None:
        """`arrivals` and `lifeline` are descriptors. `awaited` holds all that waits for a message."""
        self.is_resting = True
        self.relay = Relay(self._run, inbox.seconds_to_read)
        self._inbox = inbox
        self._arrivals = arrivals
        self._lifeline = lifeline
        self._awaited = awaited
        self._may_rest = not are_greenlets()  # under gevent, any greenlet's wait is cheap
        self._lone_calls = 0  # in a row
        self.is_pools_only_caller = False  # as of the last reply; polling is worth its time only then
        self._last_waited = 0.0  # when the last lone wait ended
        self._poller = Poller(self._poll_alone, ANSWER_WINDOW)
        self._bell, self._lone_readers_bell = _PollBell(), _PollBell()

    # Any thread

    def wake(self) -> None:
        """Makes the receiver thread do the reading from now on, and starts it if need be."""
        self._lone_calls = 0
        if not self.relay.is_started:
            self.relay.start()
        if self.is_resting:
            self._bell.ring()

    def expect_waiter(self, is_call: bool) -> None:
        """Says that this thread is about to send a call or a question, and will then `wait` for the answer."""
        if sum(map(len, self._awaited)) > 1:
            self.wake()
        elif self.relay.is_started:
            self._lone_calls += 1
        elif is_call and not _forks_from_c():
            with suppress(*CANNOT_START):  # a lone call needs the thread only for log records, and to free memory
                self.wake()

    def wait(self, done: Latch) -> None:
        """Waits for an answer, after `expect_waiter`. If nothing else is awaited, this thread reads it itself."""
        ready: dict[int, int] = {}
        # Poll only after a pause. In a tight loop the coordinator and the worker poll, and need the cores.
        should_poll = self.is_pools_only_caller and time.monotonic() > self._last_waited + CALL_WINDOW
        while self.is_resting and not done.is_set:
            if not self._read_here(1, has_hung_up=self._lifeline in ready) or done.is_set:
                break
            ready = dict(self._poller.wait(_LONE_SLEEP, should_poll))
            if self._lone_readers_bell.fd in ready:
                self._lone_readers_bell.silence()
        if not done.is_set:
            done.wait()
        self._last_waited = time.monotonic()

    def catch_up(self) -> None:
        """Reads what has arrived while nobody was reading, such as news of a reload, or of the pool's end."""
        if self.is_resting and not any(self._awaited):
            poller = select.poll()
            poller.register(self._lifeline, select.POLLIN)
            self._read_here(0, has_hung_up=bool(poller.poll(0)))

    def close(self) -> None:
        self.relay.stop()
        self._bell.close()
        self._lone_readers_bell.close()

    def _poll_alone(self, milliseconds: float) -> Events:
        poller = select.poll()  # a new one, as a signal handler may wait while this one is in use
        for fd in (self._arrivals, self._lifeline, self._lone_readers_bell.fd):
            poller.register(fd, select.POLLIN)
        return poller.poll(milliseconds)

    def _read_here(self, most_awaited: int, has_hung_up: bool) -> bool:
        """Reads the messages that have arrived. Returns False if they were left to the receiver thread."""
        has_read = False
        try:
            has_read = self._inbox.read_arrived(most_awaited, has_hung_up)
        except ConnectionError:
            self._inbox.end_after(None)
            has_read = True
        finally:
            if not has_read:
                self._bell.ring()  # ZeroMQ has signalled the arrival to this thread, and will not do so again
                self.wake()
        return has_read

    # The receiver thread

    def _run(self, is_replaced: Callable[[], bool]) -> None:
        try:
            self._receive_until_replaced(is_replaced)
        except BaseException as error:
            self._inbox.end_after(None if isinstance(error, ConnectionError) else error)

    def _receive_until_replaced(self, is_replaced: Callable[[], bool]) -> None:
        poller = select.poll()  # looked up only now, so that gevent's replacement is used
        inbox, relay, bell, ready = self._inbox, self.relay, self._bell, {self._arrivals: select.POLLIN}
        for fd in (self._arrivals, self._lifeline, bell.fd):
            poller.register(fd, select.POLLIN)
        while inbox.failure is None:  # under gevent this is a greenlet, which a fork copies
            if bell.fd in ready:
                bell.silence()
            if self.is_resting:
                self.is_resting = False
                self._lone_readers_bell.ring()
            inbox.read_arrived(math.inf, self._lifeline in ready)
            if inbox.failure is not None:
                break
            inbox.tidy(is_idle=not ready)
            if is_replaced():
                bell.ring()  # this thread may have silenced a ring that was meant for its replacement
                return
            will_rest = self._lone_calls >= _LONE_CALLS_TO_REST and self._may_rest and not any(self._awaited)
            if will_rest:
                self.is_resting = True
                if any(self._awaited):  # a thread that began to wait just now saw no need to wake this one
                    continue
                poller.unregister(self._arrivals)
            # The sleep has a limit, as a thread that was replaced may still take ZeroMQ's signal of an arrival.
            relay.due = time.monotonic() + TRIM_INTERVAL
            ready = dict(poller.poll(TRIM_INTERVAL * 1000))
            relay.due = time.monotonic()
            if will_rest:
                poller.register(self._arrivals, select.POLLIN)
        inbox.end_after(None)  # the thread that began to end the connection may have stopped halfway


def _forks_from_c() -> bool:
    """Whether this is uWSGI's master. It forks without telling Python, so a thread here could hang a web worker."""
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and uwsgi.worker_id() == 0

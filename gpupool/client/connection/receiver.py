"""Decides which thread reads a connection's messages.

- A thread that waits for the only call or question under way reads the answer itself. That saves waking another
  thread, and Ctrl-C there can harm no other call.
- The receiver thread reads everything else. It starts at the first call, so a process that has only loaded models has
  no thread, and may fork from C.
- After a few lone calls in a row the receiver *rests*: it leaves the socket alone until it is called, but for a look
  each second. Whenever it stops resting, it wakes the lone reader, whose answer it may now take.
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

_LONE_CALLS_TO_REST = 3  # fewer would have two busy threads pass the reading to and fro
_LONE_SLEEP = 100  # milliseconds; a reader that an interrupt has stopped may have swallowed the signal of an arrival

_libc = ctypes.PyDLL(None)  # its calls keep the GIL, so a descriptor cannot be closed in the midst of one


class Inbox(Protocol):
    """What the reading threads need of a connection, which has the meaning of each member."""

    failure: Failure | None

    def read_arrived(self, most_awaited: float, has_hung_up: bool) -> bool: ...
    def seconds_to_read(self) -> float: ...
    def tidy(self, is_idle: bool) -> None: ...
    def end_after(self, error: BaseException | None) -> None: ...


class _Bell:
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
        self.is_pools_only_caller = False  # as of its last reply; only then is polling worth its time
        self._last_waited = 0.0  # when the last lone wait ended
        self._poller = Poller(self._poll_alone, ANSWER_WINDOW)
        self._bell, self._lone_readers_bell = _Bell(), _Bell()

    # Any thread

    def call(self) -> None:
        """Has the receiver thread read from now on."""
        self._lone_calls = 0
        if not self.relay.is_started:
            self.relay.start()
        if self.is_resting:
            self._bell.ring()

    def expect_waiter(self, is_call: bool) -> None:
        """Says that this thread is about to send a call or a question, and will then `wait` for the answer."""
        if sum(map(len, self._awaited)) > 1:
            self.call()
        elif self.relay.is_started:
            self._lone_calls += 1
        elif is_call and not _forks_from_c():
            with suppress(*CANNOT_START):  # it is wanted only for log records, and to give memory back
                self.call()

    def wait(self, done: Latch) -> None:
        """Waits for an answer, after `expect_waiter`. If nothing else is awaited, this thread reads it itself."""
        ready: dict[int, int] = {}
        # In a loop the coordinator and the worker poll, and a third process that did so would be in their way.
        should_poll = self.is_pools_only_caller and time.monotonic() > self._last_waited + CALL_WINDOW
        while self.is_resting and not done.is_set and self._read_here(1, self._lifeline in ready) and not done.is_set:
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
        """Reads the messages that have arrived. It returns False if it has left them to the receiver thread."""
        has_read = False
        try:
            has_read = self._inbox.read_arrived(most_awaited, has_hung_up)
        except ConnectionError:
            self._inbox.end_after(None)
            has_read = True
        finally:
            if not has_read:
                self._bell.ring()  # even if it is not resting, as this thread has swallowed the signal of an arrival
                self.call()
        return has_read

    # The receiver thread

    def _run(self, is_relieved: Callable[[], bool]) -> None:
        try:
            self._receive_until_relieved(is_relieved)
        except BaseException as error:
            self._inbox.end_after(None if isinstance(error, ConnectionError) else error)

    def _receive_until_relieved(self, is_relieved: Callable[[], bool]) -> None:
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
            if is_relieved():
                bell.ring()  # its successor may have missed a call meanwhile
                return
            if will_rest := self._lone_calls >= _LONE_CALLS_TO_REST and self._may_rest and not any(self._awaited):
                self.is_resting = True
                if any(self._awaited):  # whoever joined them before the last line has not called
                    continue
                poller.unregister(self._arrivals)
            # Never for good, as a thread that was relieved may yet swallow the signal of an arrival.
            relay.due = time.monotonic() + TRIM_INTERVAL
            ready = dict(poller.poll(TRIM_INTERVAL * 1000))
            relay.due = time.monotonic()
            if will_rest:
                poller.register(self._arrivals, select.POLLIN)
        inbox.end_after(None)  # again, as the thread that began to end it may have stopped halfway


def _forks_from_c() -> bool:
    """Whether this is uWSGI's master. It forks without telling Python, so a thread here could hang a web worker."""
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and uwsgi.worker_id() == 0

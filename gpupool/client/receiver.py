"""Decides which thread reads a connection's messages.

- A thread that waits for the only call or question under way reads the answer itself. That saves waking another
  thread, and Ctrl-C there can harm no other call.
- The receiver thread reads everything else. It starts at the first call, so a process that has only loaded models has
  no thread, and may fork from C.
- After a few lone calls in a row the receiver *rests*: it leaves the socket alone until it is called, but for a look
  each second. Whenever it stops resting, it wakes the lone reader, whose answer it may now take.
"""

import ctypes
import os
import select
import sys
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Protocol

from gpupool.client.threads import CANNOT_START, Relay, are_greenlets
from gpupool.protocol.messages import Failure
from gpupool.reentry import Bell, Latch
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
        self._is_called = False
        self._calling = Bell()
        self._lone_readers_bell = ctypes.c_int(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self._unclosed = [self._lone_readers_bell.value]

    # Any thread

    def call(self) -> None:
        """Has the receiver thread read from now on."""
        self._lone_calls = 0
        if not self.relay.is_started:
            self.relay.start()
        if self.is_resting:
            self._is_called = True
            self._calling.ring()

    def expect_waiter(self, is_call: bool) -> None:
        """Says that the newest of the awaited has a thread that is about to `wait` for it."""
        if sum(map(len, self._awaited)) > 1:
            self.call()
        elif self.relay.is_started:
            self._lone_calls += 1
        elif is_call and not _forks_from_c():
            with suppress(*CANNOT_START):  # it is wanted only for log records, and to give memory back
                self.call()

    def wait(self, done: Latch) -> None:
        """Waits for the one thing that `expect_waiter` was told of, and reads meanwhile if nothing else is awaited."""
        while self.is_resting and not done.is_set and self._read_here(1, _LONE_SLEEP):
            pass
        if not done.is_set:
            done.wait()

    def catch_up(self) -> None:
        """Reads what has arrived while nobody was reading, such as news of a reload, or of the pool's end."""
        if self.is_resting and not any(self._awaited):
            self._read_here(0, 0)

    def close(self) -> None:
        self._lone_readers_bell.value = -1
        with suppress(IndexError):
            os.close(self._unclosed.pop())
        self.relay.stop()
        self._calling.ring()

    def _read_here(self, most_awaited: int, milliseconds: int) -> bool:
        """Waits for messages, and reads them. It returns False if it has left them to the receiver thread."""
        poller, bell = select.poll(), self._lone_readers_bell.value
        if bell >= 0:
            for fd in (self._arrivals, self._lifeline, bell):
                poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(milliseconds))
        if bell in ready:
            _libc.eventfd_read(self._lone_readers_bell, ctypes.byref(ctypes.c_uint64()))
        try:
            if not (ready or milliseconds) or self._inbox.read_arrived(most_awaited, self._lifeline in ready):
                return True
        except ConnectionError:
            self._inbox.end_after(None)
            return True
        except BaseException:
            self.call()  # it finishes what this thread has begun
            raise
        self.call()
        return False

    # The receiver thread

    def _run(self, is_relieved: Callable[[], bool]) -> None:
        try:
            self._receive_until_relieved(is_relieved)
        except BaseException as error:
            self._inbox.end_after(None if isinstance(error, ConnectionError) else error)

    def _receive_until_relieved(self, is_relieved: Callable[[], bool]) -> None:
        poller = select.poll()  # looked up only now, so that gevent's replacement is used
        poller.register(self._arrivals, select.POLLIN)
        poller.register(self._lifeline, select.POLLIN)
        inbox, relay, ready = self._inbox, self.relay, {self._arrivals: select.POLLIN}
        while inbox.failure is None:  # under gevent this is a greenlet, which a fork copies
            if self.is_resting:
                self._stop_resting()
            inbox.read_arrived(float("inf"), self._lifeline in ready)
            if inbox.failure is not None:
                break
            inbox.tidy(is_idle=not ready)
            if is_relieved():
                return
            # Never for good, as a thread that was relieved may yet swallow the signal of an arrival.
            relay.due, sleep = time.monotonic() + TRIM_INTERVAL, TRIM_INTERVAL * 1000
            if self._lone_calls >= _LONE_CALLS_TO_REST and self._may_rest and not any(self._awaited):
                self._rest()
                sleep = 0
            ready = dict(poller.poll(sleep))
            relay.due = time.monotonic()
        inbox.end_after(None)  # again, as the thread that began to end it may have stopped halfway

    def _rest(self) -> None:
        self._is_called, self.is_resting = False, True
        # Whoever joined the awaited before that line has not called, and whoever joins them later does.
        if not any(self._awaited):
            self._calling.wait_for(lambda: self._is_called or not self.is_resting or self._inbox.failure, TRIM_INTERVAL)

    def _stop_resting(self) -> None:
        self.is_resting = False
        _libc.eventfd_write(self._lone_readers_bell, ctypes.c_uint64(1))
        self._calling.ring()  # this thread may be one that was relieved, while its successor rests


def _forks_from_c() -> bool:
    """Whether this is uWSGI's master. It forks without telling Python, so a thread here could hang a web worker."""
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and uwsgi.worker_id() == 0

"""How the coordinator and a worker talk: length-prefixed messages on a socket pair, and polling for the next one.

ZeroMQ is not used here, as it measured slower: its I/O threads add four thread switches to every call. Also, a message
that was still in their queue would die with the worker.
"""

import os
import socket
import time
from collections.abc import Callable

from gpupool.protocol.messages import Record, pack

_PREFIX = 4  # bytes that give a message's length
_NOSIGNAL, _DONTWAIT = int(socket.MSG_NOSIGNAL), int(socket.MSG_DONTWAIT)
Events = list[tuple[int, int]]


# Seconds of polling before a sleep: for a caller's next call, and for the answer to a call.
CALL_WINDOW, ANSWER_WINDOW = 500e-6, 1e-3
_SHORT_WAITS_NEEDED = 4  # in a row, before polling begins; a wait is short if it takes under twice the window
_FIRST_REST, _LONGEST_REST = 0.01, 1.0  # seconds
_POLLS_TO_FORGIVE = 30  # about this many good polls gain back the cost of one lost time slice


class Channel:
    """One end of the socket pair."""

    def __init__(self, link: socket.socket) -> None:
        self.socket = link
        self._received = bytearray()
        self._unsent = bytearray()

    def send(self, message: Record) -> bool:
        """Returns False if a non-blocking socket is full. Then call `flush` when it has room."""
        data = pack(message)
        self._unsent += len(data).to_bytes(_PREFIX) + data
        return self.flush()

    def flush(self) -> bool:
        """Returns whether everything has now been sent."""
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent, _NOSIGNAL)]
        except BlockingIOError:
            return False
        return True

    def receive(self, wait: bool = True) -> list[bytes] | list[bytearray]:
        """Reads once, and returns the messages that are now whole."""
        try:
            data = self.socket.recv(1 << 16, 0 if wait else _DONTWAIT)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("the other side has gone")
        received, messages = self._received, []
        if not received and len(data) == _PREFIX + int.from_bytes(data[:_PREFIX]):  # just one message, as is usual
            return [data[_PREFIX:]]
        received += data
        while len(received) >= (end := _PREFIX + int.from_bytes(received[:_PREFIX])):
            messages.append(received[_PREFIX:end])
            del received[:end]
        return messages


class Poller:
    """Waits for events, and polls for a moment first if the last few waits were all short.

    On a virtual machine, waking a sleeping core costs more than the rest of a small call. A polling thread yields to
    any other work, and may then lose its core for a whole time slice, where a sleeping thread would be woken at once.
    So after such a loss there is a *rest* of 10 ms with no polling. While the losses go on, the rest doubles up to 1 s.
    """

    def __init__(self, poll: Callable[[float], Events], window: float = CALL_WINDOW) -> None:
        self._window = window
        self._poll = poll
        self._short_waits = 0  # in a row
        self._polls_since_loss = _POLLS_TO_FORGIVE
        self._rest = _FIRST_REST
        self._rest_until = 0.0

    def wait(self, timeout: float, is_worthwhile: bool = True) -> Events:
        """`timeout` is in the units of `poll`, and negative for none. With `is_worthwhile` false, nothing is polled."""
        poll = self._poll
        if not (is_worthwhile and timeout):
            return poll(timeout)
        began, window, events = time.monotonic(), self._window, None
        if self._short_waits >= _SHORT_WAITS_NEEDED and began >= self._rest_until:
            while not (events := poll(0)) and time.monotonic() < began + window:
                os.sched_yield()
            self._polls_since_loss += 1
            if (now := time.monotonic()) > began + 2 * window:  # the core was lost
                is_repeated = self._polls_since_loss < _POLLS_TO_FORGIVE
                self._rest = min(2 * self._rest, _LONGEST_REST) if is_repeated else _FIRST_REST
                self._rest_until, self._polls_since_loss = now + self._rest, 0
        events = events or poll(timeout)
        is_short = time.monotonic() < began + 2 * window  # twice the window, as a wait that sleeps takes longer
        self._short_waits = self._short_waits + 1 if is_short else 0
        return events

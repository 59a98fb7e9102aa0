"""How the coordinator and a worker talk: length-prefixed messages on a socket pair, and polling for the next one.

This leg does without ZeroMQ: its I/O threads would add four thread switches to every call, and a message
that is still in their queue dies with the worker.
"""

import os
import socket
import time
from collections.abc import Callable

from gpupool.protocol.messages import Record, pack

_PREFIX = 4
_NOSIGNAL, _DONTWAIT = int(socket.MSG_NOSIGNAL), int(socket.MSG_DONTWAIT)
Events = list[tuple[int, int]]

_WINDOW = 500e-6
_LIVELY = 1e-3  # longer than the window, as waits are longer until the polling has begun
_LONGEST_COUNTED = 20e-3
_MOST_LOST = 0.01  # the share of its time that a process may lose by polling
_CREDIT = 1.0  # the seconds over which that is reckoned, so that one hiccup stops nothing


class Channel:
    def __init__(self, link: socket.socket) -> None:
        self.socket = link
        self._received = bytearray()
        self._unsent = bytearray()

    def send(self, message: Record) -> bool:
        """False if a non-blocking socket is full. Call `flush` when it has room."""
        data = pack(message)
        self._unsent += len(data).to_bytes(_PREFIX) + data
        return self.flush()

    def flush(self) -> bool:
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
        if not received and len(data) == _PREFIX + int.from_bytes(data[:_PREFIX]):
            return [data[_PREFIX:]]
        received += data
        while len(received) >= (end := _PREFIX + int.from_bytes(received[:_PREFIX])):
            messages.append(received[_PREFIX:end])
            del received[:end]
        return messages


class Poller:
    """Polls for a moment before sleeping, while messages have been following each other closely."""

    def __init__(self, poll: Callable[[float], Events]) -> None:
        self._poll = poll
        self._usual_wait = _LIVELY
        self._rest_until = 0.0

    def wait(self, timeout: float, is_worthwhile: bool = True) -> Events:
        """`timeout` is in the units of `poll`, and negative for none."""
        poll, began = self._poll, time.monotonic()
        events = None
        if is_worthwhile and timeout and self._usual_wait < _LIVELY and began >= self._rest_until:
            while not (events := poll(0)) and time.monotonic() < began + _WINDOW:
                os.sched_yield()
            # Yielding to busy work gives up a whole time slice, where a sleeper would be woken at once.
            if (lost := min(time.monotonic() - began - 2 * _WINDOW, _LONGEST_COUNTED)) > 0:
                self._rest_until = max(self._rest_until, began - _CREDIT) + (lost + _WINDOW) / _MOST_LOST
        events = events or poll(timeout)
        self._usual_wait += (min(time.monotonic() - began, _LONGEST_COUNTED) - self._usual_wait) / 8
        return events

"""Length-prefixed messages on the socket pair between the coordinator and one worker.

This leg does without ZeroMQ: its I/O threads would add four thread switches to every call, and a message
that is still in their queue dies with the worker.
"""

import socket

from gpupool.protocol.messages import Record, pack

_PREFIX = 4
_NOSIGNAL, _DONTWAIT = int(socket.MSG_NOSIGNAL), int(socket.MSG_DONTWAIT)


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

"""A connection's outgoing messages. Any thread sends, and takes no lock to do so."""

from collections.abc import Callable
from itertools import count

import msgspec

from gpupool.protocol import messages as m


class Outbox:
    """Sends a process's messages to the coordinator, and never waits for another thread.

    A thread adds its message, and then sends all the messages that are there. A message is removed only after it has
    been sent. So if its thread is stopped, the next thread sends it, in order. A message may thus be sent twice, and
    the coordinator drops the repeat by its serial number.
    """

    def __init__(self, send: Callable[[bytes], bool], on_lost: Callable[[], None]) -> None:
        self._send = send
        self._on_lost = on_lost
        self._serials = count(1)  # 0 is the greeting's
        self._unsent: dict[int, msgspec.Raw] = {}

    def post(self, message: m.Record, most_held: int = 0) -> None:
        """Adds a message. It is sent at the next `flush`, or once `most_held` messages are waiting."""
        packed = msgspec.Raw(m.pack(message))
        self._unsent[next(self._serials)] = packed
        if len(self._unsent) >= most_held:
            self.flush()

    def flush(self) -> None:
        if not (messages := self._unsent.copy()):
            return
        together = m.pack(messages)
        frames = [together]
        if len(together) > m.MAX_MESSAGE:
            frames = [m.pack({serial: message}) for serial, message in messages.items()]
        for data in frames:
            if not self._send(data):
                self._on_lost()
        for serial in messages:
            self._unsent.pop(serial, None)

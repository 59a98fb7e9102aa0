"""Sends a process's messages to the coordinator, from any thread, and never waits for another thread.

A sender adds its message, and then sends all that are there. A message is removed only after it has been sent, so
one whose thread has stopped goes with the next, in order. It may thus be sent twice: the coordinator knows it by
its serial number, and acts on it once.
"""

from collections.abc import Callable
from itertools import count

from msgspec import Raw

from gpupool.protocol.messages import MAX_MESSAGE, Record, pack


class Outbox:
    def __init__(self, send: Callable[[bytes], bool], on_lost: Callable[[], None]) -> None:
        self._send = send
        self._on_lost = on_lost
        self._serials = count(1)  # 0 is the greeting's
        self._unsent: dict[int, Raw] = {}

    def post(self, message: Record, most_held: int = 0) -> None:
        """It may wait for company until the next `flush`, or until `most_held` messages are waiting."""
        packed = Raw(pack(message))
        self._unsent[next(self._serials)] = packed
        if len(self._unsent) >= most_held:
            self.flush()

    def flush(self) -> None:
        if messages := self._unsent.copy():
            self._send_together(messages)
            for serial in messages:
                self._unsent.pop(serial, None)

    def _send_together(self, messages: dict[int, Raw]) -> None:
        if len(data := pack(messages)) > MAX_MESSAGE and len(messages) > 1:
            for serial, message in messages.items():
                self._send_together({serial: message})
        elif not self._send(data):
            self._on_lost()

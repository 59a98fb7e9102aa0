"""Waits for the coordinator's messages, and gives idle shared memory back meanwhile."""

import os
import select
from contextlib import suppress

import msgspec

from gpupool.protocol import messages as m
from gpupool.protocol.channel import Channel, Poller
from gpupool.values.segment import TRIM_INTERVAL, SegmentWriter

_decode = msgspec.msgpack.Decoder(m.ToWorker).decode


class Inbox:
    def __init__(self, channel: Channel, segment: SegmentWriter) -> None:
        self.fd = channel.socket.fileno()
        self._channel = channel
        self._segment = segment
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        alone, self._with_bell = select.poll(), select.poll()
        alone.register(self.fd, select.POLLIN)
        for fd in (self.fd, self._bell):
            self._with_bell.register(fd, select.POLLIN)
        self._poller = Poller(alone.poll)
        self._may_poll = False

    def receive(self) -> list[m.ToWorker]:
        """Waits for messages, but may return none."""
        segment = self._segment
        if self._may_poll or segment.has_pages:
            segment.trim()
            if not self._poller.wait(TRIM_INTERVAL * 1000 if segment.has_pages else -1, self._may_poll):
                return []
        return self._decode(self._channel.receive())

    def receive_now(self) -> list[m.ToWorker]:
        return self._decode(self._channel.receive(wait=False))

    def wait_or_be_woken(self) -> None:
        """Waits for a message or for `wake`. It changes no state, so other threads may receive meanwhile."""
        self._with_bell.poll(TRIM_INTERVAL * 1000)
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def _decode(self, received: list[bytes] | list[bytearray]) -> list[m.ToWorker]:
        messages: list[m.ToWorker] = list(map(_decode, received))
        if messages and type(last := messages[-1]) is m.Run:
            self._may_poll = last.poll_after
        return messages

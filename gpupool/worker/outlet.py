"""The worker's way to the coordinator, which its loop shares with any thread that logs."""

import threading
from collections import deque

from gpupool.protocol.channel import Channel
from gpupool.protocol.messages import Record


class Outlet:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._posted: deque[Record] = deque()

    def send(self, message: Record) -> None:
        """Sends it now, after all that has been posted."""
        with self._lock:
            while self._posted:
                self._channel.send(self._posted.popleft())
            self._channel.send(message)
        if self._posted:
            self._send_posted()

    def post(self, message: Record) -> None:
        """Never waits for the lock, as a finaliser may log in the middle of a send. Its holder sends this then."""
        self._posted.append(message)
        self._send_posted()

    def _send_posted(self) -> None:
        while self._posted and self._lock.acquire(blocking=False):
            try:
                while self._posted:
                    self._channel.send(self._posted.popleft())
            except OSError:  # the pool is ending, and a log call must not raise
                self._posted.clear()
            finally:
                self._lock.release()

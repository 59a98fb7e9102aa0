"""The descriptors that the coordinator waits on, each with its handler."""

import select
import socket
from collections.abc import Callable

from gpupool.wire.polling import Poller


class Watch:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._poller = Poller(self._epoll.poll)
        self.handlers: dict[int, Callable[[], None]] = {}

    def add(self, fd: int, handler: Callable[[], None]) -> None:
        self.handlers[fd] = handler
        self._epoll.register(fd, select.EPOLLIN)

    def remove(self, link: socket.socket) -> None:
        if self.handlers.pop(link.fileno(), None):
            self._epoll.unregister(link)

    def wait_for_room(self, link: socket.socket, is_wanted: bool) -> None:
        self._epoll.modify(link, select.EPOLLIN | select.EPOLLOUT * is_wanted)

    def serve(self, timeout: float, may_poll: bool) -> None:
        for fd, _ in self._poller.wait(timeout, may_poll):
            if handler := self.handlers.get(fd):
                handler()

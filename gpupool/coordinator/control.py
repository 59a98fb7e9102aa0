"""The coordinator's side of the control socket: it admits callers, holds their lifelines and hands out descriptors."""

import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from gpupool.coordinator.core.core import Core
from gpupool.coordinator.core.state import Caller
from gpupool.protocol import control
from gpupool.protocol import messages as m
from gpupool.protocol.host import create_memfd

_decode = msgspec.msgpack.Decoder(m.ControlRequest).decode


class Watch:
    """The descriptors that the event loop waits on, and the handler of each."""

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.handlers: dict[int, Callable[[], None]] = {}

    def add(self, fd: int, handler: Callable[[], None]) -> None:
        self.handlers[fd] = handler
        self.epoll.register(fd, select.EPOLLIN)

    def remove(self, link: socket.socket) -> None:
        if self.handlers.pop(link.fileno(), None):
            self.epoll.unregister(link)

    def wait_for_room(self, link: socket.socket, is_wanted: bool) -> None:
        """Says whether the handler should also be called when the socket can be written to."""
        self.epoll.modify(link, select.EPOLLIN | select.EPOLLOUT * is_wanted)


class ControlServer:
    """Listens at the pool's address, and for a shared pool also at the name by which its server finds it."""

    def __init__(self, setup: m.PoolSetup, core: Core, watch: Watch) -> None:
        self._setup = setup
        self._core = core
        self._watch = watch
        self.lifelines: dict[int, socket.socket] = {}  # by caller
        # The descriptors of segments, recipes and models' files, by key.
        self.files: dict[int, int] = {} if setup.initializer_fd is None else {m.INITIALIZER: setup.initializer_fd}
        self._readers: dict[int, set[int]] = {}  # by the same keys: the peers that have fetched each
        self._listen_at(control.listen(setup.address))
        self._rendezvous = self._listen_at(socket.socket(fileno=setup.sharing.rendezvous_fd)) if setup.sharing else None

    def admit_starter(self, link: socket.socket, request: m.Join) -> None:
        """Admits the process that started the coordinator, whose `Join` has been read already."""
        self._admit(link)
        self._join(link, request)

    @property
    def has_name(self) -> bool:
        """Whether this is a shared pool that new callers still find."""
        return self._rendezvous is not None

    def give_up_name(self) -> None:
        """Lets the next process that asks for the server's pool start a new pool. This pool keeps its callers."""
        if self._rendezvous is not None and self._core.linger is not None:
            self._core.linger.expect_nobody()
            self._hang_up(self._rendezvous)
            self._rendezvous = None

    def keep(self, key: int, path: bytes) -> None:
        """Carries out a `Keep` command."""
        with suppress(OSError):
            earlier, self.files[key] = self.files.get(key), os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            if earlier is not None:
                os.close(earlier)

    def discard(self, key: int) -> set[int]:
        """Closes one of the files, and returns the peers that have yet to unmap it."""
        os.close(self.files.pop(key))
        for readers in self._readers.values():
            readers.discard(key)
        return self._readers.pop(key, set())

    def drop(self, caller: Caller) -> None:
        """Disconnects a caller. If it is the owner, all the others go too."""
        self._core.leave(caller, time.monotonic())
        self._hang_up(self.lifelines.pop(caller.peer))
        has_ended = self._core.is_ending and not self._core.workers  # if so, the others may still read their replies
        if caller is self._core.owner and not has_ended:
            for other in list(self._core.callers.values()):
                self.drop(other)

    def _listen_at(self, listener: socket.socket) -> socket.socket:
        listener.setblocking(False)
        self._watch.add(listener.fileno(), partial(self._accept, listener))
        return listener

    def _accept(self, listener: socket.socket) -> None:
        try:
            link, _ = listener.accept()
        except OSError:
            time.sleep(0.01)  # out of descriptors: the connection waits in the backlog until one is free
            return
        if control.peer_user(link) == os.geteuid():
            self._admit(link)
        else:
            link.close()

    def _admit(self, link: socket.socket) -> None:
        link.setblocking(False)
        self._watch.add(link.fileno(), partial(self._answer, link))

    def _answer(self, link: socket.socket) -> None:
        """Answers a link's one request. After a `Join` the link stays open, as that caller's lifeline."""
        fd = None
        try:
            data, fd = control.receive(link)
            match _decode(data):
                case m.Join() as request if not self._core.is_ending:
                    self._join(link, request)
                    return
                case m.Fetch(peer, key) if key in self.files:
                    self._readers.setdefault(key, set()).add(peer)
                    control.send(link, m.Granted(key), [self.files[key]])
                case m.Deposit(peer) if fd is not None and peer in self._core.callers:
                    key = self._core.residents.deposit(peer)
                    self.files[key], fd = fd, None
                    control.send(link, m.Granted(key))
        except BlockingIOError:
            return
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            pass
        finally:
            if fd is not None:
                os.close(fd)
        self._hang_up(link)

    def _join(self, link: socket.socket, request: m.Join) -> None:
        segment = create_memfd("gpupool-caller")
        caller, seats = self._core.join(request), len(self._core.supervisor.seats)
        self.files[caller.peer] = segment
        self.lifelines[caller.peer] = link
        self._watch.handlers[link.fileno()] = partial(self.drop, caller)
        with suppress(OSError):  # the caller has died, and its lifeline's closing will say so
            control.send(link, m.Joined(caller.peer, self._setup.address, seats, self._setup.limits), [segment])

    def _hang_up(self, link: socket.socket) -> None:
        self._watch.remove(link)
        link.close()

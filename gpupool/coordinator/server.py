"""The coordinator's event loop. It feeds the core with what happens, and carries out the core's commands."""

import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from gpupool.coordinator.core import Core, ProtocolError
from gpupool.coordinator.devices import Plan
from gpupool.coordinator.process import WorkerProcess
from gpupool.coordinator.state import Announce, Caller, Command, Discard, Kill, Send, Spawn, Worker
from gpupool.wire import door, sockets
from gpupool.wire import messages as m

_BURST = 64  # messages read before the core acts on them
_FAREWELL = 1.0  # how long callers other than the owner get to read their last replies

_from_caller = msgspec.msgpack.Decoder(m.FromCaller).decode
_from_worker = msgspec.msgpack.Decoder(m.FromWorker).decode
_at_door = msgspec.msgpack.Decoder(m.DoorRequest).decode


class Server:
    def __init__(self, setup: m.PoolSetup, plan: Plan, owner: socket.socket) -> None:
        self._setup = setup
        self._plan = plan
        self._core = Core(os.getpid(), plan.devices, setup.limits, setup.initializer_fd is not None)
        self._processes: dict[int, WorkerProcess] = {}
        self._lifelines: dict[int, socket.socket] = {}
        self._files: dict[int, int] = {} if setup.initializer_fd is None else {m.INITIALIZER: setup.initializer_fd}
        self._readers: dict[int, set[int]] = {}  # the peers that have fetched each file
        self._owner: socket.socket | None = owner
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}

        self._router = sockets.bind_router(setup.address)
        self._watch(sockets.descriptor(self._router), lambda: None)
        self._door = door.listen(setup.address)
        self._door.setblocking(False)
        self._watch(self._door.fileno(), self._accept)
        self._admit(owner)
        self._signals, wakeup = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._watch(self._signals, self._reap)

    def serve(self) -> None:
        core = self._core
        while True:
            wake_at = core.step(time.monotonic())
            self._carry_out()
            if core.has_ended:
                break
            self._wait(wake_at)
        if self._owner is not None:
            self._say_goodbye()

    def _say_goodbye(self) -> None:
        """Callers may still have to fetch segments to read their last replies."""
        self._execute(Announce(m.Goodbye()))
        deadline = time.monotonic() + _FAREWELL
        while self._lifelines and (self._owner is not None or time.monotonic() < deadline):
            self._wait(time.monotonic() + 0.1)
            self._core.step(time.monotonic())
            self._carry_out()

    def _wait(self, until: float | None) -> None:
        # ZeroMQ's descriptor is edge-triggered, so it is asked directly before any sleep.
        if sockets.is_readable(self._router):
            timeout = 0.0
        else:
            timeout = -1 if until is None else min(max(until - time.monotonic(), 0), 3600)
        events = self._epoll.poll(timeout)
        for _ in range(_BURST):
            if not sockets.is_readable(self._router):
                break
            self._read_message()
        for fd, _ in events:
            if fd in self._handlers:
                self._handlers[fd]()

    # ZeroMQ

    def _read_message(self) -> None:
        peer, data = sockets.receive_routed(self._router)
        core = self._core
        if worker := core.workers.get(peer):
            try:
                core.from_worker(worker, _from_worker(data), time.monotonic())
            except msgspec.DecodeError:
                self._processes[peer].kill()
        elif caller := core.callers.get(peer):
            try:
                message = _from_caller(data)
                if isinstance(message, m.Hello):
                    self._send(peer, message)
                core.from_caller(caller, message)
            except (msgspec.DecodeError, UnicodeDecodeError, ProtocolError) as error:
                self._drop(caller)
                self._execute(Announce(m.Event(logging.WARNING, f"dropped a caller for a bad message: {error}")))

    def _send(self, peer: int, message: m.Record) -> None:
        sockets.send_routed(self._router, peer, m.pack(message))

    # Commands

    def _carry_out(self) -> None:
        outbox = self._core.outbox
        for command in outbox:  # which may grow meanwhile
            self._execute(command)
        outbox.clear()

    def _execute(self, command: Command) -> None:
        match command:
            case Send():
                self._send(command.peer, command.message)
            case Announce():
                for peer in self._core.callers:
                    self._send(peer, command.message)
            case Spawn():
                self._spawn(command.worker)
            case Kill() if command.worker.peer in self._processes:
                self._processes[command.worker.peer].kill()
            case Discard() if command.key in self._files:
                os.close(self._files.pop(command.key))
                for peer in self._readers.pop(command.key, ()):
                    self._send(peer, m.Unmap(command.key))
                for readers in self._readers.values():
                    readers.discard(command.key)

    # Worker processes

    def _spawn(self, worker: Worker) -> None:
        try:
            segment = self._files[worker.peer] = os.memfd_create("gpupool-worker")
            environment = self._plan.environment(worker.device)
            self._processes[worker.peer] = WorkerProcess(worker, segment, self._setup, environment)
        except OSError as error:
            self._core.worker_gone(worker, f"could not be launched: {error}", time.monotonic())
            signal.raise_signal(signal.SIGCHLD)  # so that the loop does not sleep before the core reacts

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._signals, 4096)
        for peer, process in list(self._processes.items()):
            if process.has_exited():
                del self._processes[peer]
                self._core.worker_gone(process.worker, process.bury(), time.monotonic())
                process.close()

    # The door

    def _watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._handlers[fd] = handler
        self._epoll.register(fd, select.EPOLLIN)

    def _accept(self) -> None:
        try:
            link, _ = self._door.accept()
        except OSError:
            time.sleep(0.01)  # out of descriptors: the connection waits in the backlog until one is free
            return
        if door.peer_user(link) == os.geteuid():
            self._admit(link)
        else:
            link.close()

    def _admit(self, link: socket.socket) -> None:
        link.setblocking(False)
        self._watch(link.fileno(), partial(self._answer_door, link))

    def _answer_door(self, link: socket.socket) -> None:
        """A link carries one request. After a `Join` it stays open, as that caller's lifeline."""
        fd = None
        try:
            data, fd = door.receive(link)
            match _at_door(data):
                case m.Join(origin) if not self._core.has_ended:
                    self._join(link, origin)
                    return
                case m.Fetch(peer, key) if key in self._files:
                    self._readers.setdefault(key, set()).add(peer)
                    door.send(link, m.Granted(key), [self._files[key]])
                case m.Deposit(peer) if fd is not None and peer in self._core.callers:
                    key = self._core.deposit(self._core.callers[peer])
                    self._files[key], fd = fd, None
                    door.send(link, m.Granted(key))
        except BlockingIOError:
            return
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            pass
        finally:
            if fd is not None:
                os.close(fd)
        self._hang_up(link)

    def _join(self, link: socket.socket, origin: int) -> None:
        segment = os.memfd_create("gpupool-caller")
        caller = self._core.join(origin)
        self._files[caller.peer] = segment
        self._lifelines[caller.peer] = link
        self._handlers[link.fileno()] = partial(self._drop, caller)
        with suppress(OSError):  # then its end of file follows
            joined = m.Joined(caller.peer, os.getpid(), len(self._plan.devices), self._setup.limits)
            door.send(link, joined, [segment])

    def _drop(self, caller: Caller) -> None:
        self._core.leave(caller)
        self._hang_up(self._lifelines.pop(caller.peer))

    def _hang_up(self, link: socket.socket) -> None:
        del self._handlers[link.fileno()]
        self._epoll.unregister(link)
        link.close()
        if link is self._owner:
            self._owner = None
            if not self._core.has_ended:
                self._core.terminate(time.monotonic())
                for caller in list(self._core.callers.values()):
                    self._drop(caller)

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

from gpupool.coordinator import versions
from gpupool.coordinator.core import Core, ProtocolError
from gpupool.coordinator.devices import Plan
from gpupool.coordinator.process import WorkerProcess
from gpupool.coordinator.state import Announce, Caller, Command, Discard, Kill, Send, Spawn, Worker
from gpupool.coordinator.tenancy import Tenancy
from gpupool.wire import door, sockets
from gpupool.wire import messages as m
from gpupool.wire.polling import Poller
from gpupool.wire.stamps import process_info

_BURST = 64  # messages read before the core acts on them
_FAREWELL = 1.0  # how long callers other than the owner get to read their last replies

_from_caller = msgspec.msgpack.Decoder(m.FromCaller).decode
_from_worker = msgspec.msgpack.Decoder(m.FromWorker).decode
_at_door = msgspec.msgpack.Decoder(m.DoorRequest).decode


class Server:
    def __init__(self, setup: m.PoolSetup, plan: Plan, starter: socket.socket, first_join: m.Join) -> None:
        self._setup = setup
        self._plan = plan
        self._tenancy = Tenancy(_is_alive) if setup.sharing else None
        self._core = Core(plan.devices, setup.limits, setup.initializer_fd is not None, self._tenancy)
        self._core.name = _name(setup)
        self._processes: dict[int, WorkerProcess] = {}
        self._for_callers: dict[int, list[m.Record]] = {}  # sent as one, as a batch answers many calls at once
        self._lifelines: dict[int, socket.socket] = {}
        self._files: dict[int, int] = {} if setup.initializer_fd is None else {m.INITIALIZER: setup.initializer_fd}
        self._readers: dict[int, set[int]] = {}  # the peers that have fetched each file
        self._epoll = select.epoll()
        self._poller = Poller(self._epoll.poll)
        self._handlers: dict[int, Callable[[], None]] = {}

        self._router = sockets.bind_router(setup.address)
        self._watch(sockets.descriptor(self._router), self._read_callers)
        self._router_was_used = True
        self._door = self._listen_at(door.listen(setup.address))
        self._rendezvous = self._listen_at(socket.socket(fileno=setup.sharing.rendezvous_fd)) if setup.sharing else None
        self._admit(starter)
        self._join(starter, first_join)
        self._signals, wakeup = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._watch(self._signals, self._reap)

    def serve(self) -> None:
        core = self._core
        while True:
            wake_at = core.step(time.monotonic())
            self._carry_out()
            if core.is_ending:
                self._give_up_name()
            if core.has_ended:
                break
            self._wait(wake_at)
        # Callers may still have to fetch segments, to read their last replies.
        self._execute(Announce(m.Goodbye()))
        self._carry_out()
        deadline = time.monotonic() + _FAREWELL
        while self._lifelines and (core.owner in core.callers.values() or time.monotonic() < deadline):
            self._wait(time.monotonic() + 0.1)
            core.step(time.monotonic())
            self._carry_out()

    def _wait(self, until: float | None) -> None:
        # ZeroMQ's descriptor signals only a change, and using the socket may swallow that signal.
        is_readable = self._router_was_used and sockets.is_readable(self._router)
        self._router_was_used = False
        timeout = 0.0 if is_readable else -1 if until is None else min(max(until - time.monotonic(), 0), 3600)
        if is_readable:
            self._read_callers(_BURST)
        # With several calls open, the others' work fills the time between messages.
        for fd, _ in self._poller.wait(timeout, is_worthwhile=len(self._core.calls.open) <= 1):
            if handler := self._handlers.get(fd):
                handler()

    # Messages

    def _read_callers(self, most: int = 1) -> None:
        """The first message after a sleep is acted on before any other is looked for."""
        for _ in range(most):
            if not sockets.is_readable(self._router):
                return
            peer, data = sockets.receive_routed(self._router)
            if caller := self._core.callers.get(peer):
                self._read_caller(caller, data)
        self._router_was_used = True

    def _read_caller(self, caller: Caller, data: bytes) -> None:
        try:
            message = _from_caller(data)
            if type(message) is m.Hello:
                self._send(caller.peer, message)
            elif type(message) is m.CheckSources:
                self._check_sources(message)
                self._send(caller.peer, m.Answer(message.request, m.pack(self._rendezvous is not None)))
            else:
                self._core.from_caller(caller, message, time.monotonic())
        except (msgspec.DecodeError, UnicodeDecodeError, ProtocolError) as error:
            self._drop(caller)
            self._execute(Announce(m.Event(logging.WARNING, f"dropped a caller for a bad message: {error}")))

    def _check_sources(self, check: m.CheckSources) -> None:
        core = self._core
        if self._rendezvous is not None and (
            changed := versions.find_difference(core.workers.values(), self._setup.inheritance.argv, check)
        ):
            name = changed.decode(errors="backslashreplace")
            core.supervisor.log(logging.INFO, f"{name} differs from what this pool loaded, so new loads get a new pool")
            self._give_up_name()
        elif core.supervisor.broken:
            self._give_up_name()

    def _serve_worker(self, process: WorkerProcess) -> None:
        worker, channel = process.worker, process.channel
        try:
            if process.is_backlogged and channel.flush():
                process.is_backlogged = False
                self._epoll.modify(channel.socket, select.EPOLLIN)
            for data in channel.receive():
                if worker.peer in self._core.workers:
                    self._core.from_worker(worker, _from_worker(data), time.monotonic())
        except (OSError, msgspec.DecodeError):
            self._unwatch(channel.socket)
            self._core.worker_hung_up(worker, time.monotonic())

    def _send(self, peer: int, message: m.Record) -> None:
        if process := self._processes.get(peer):
            try:
                if not process.channel.send(message):
                    process.is_backlogged = True
                    self._epoll.modify(process.channel.socket, select.EPOLLIN | select.EPOLLOUT)
            except OSError:
                pass  # it has died, and SIGCHLD will say so
        else:
            self._for_callers.setdefault(peer, []).append(message)

    # Commands

    def _carry_out(self) -> None:
        outbox = self._core.outbox
        for command in outbox:  # which may grow meanwhile
            if type(command) is Send:
                self._send(*command)
            else:
                self._execute(command)
        outbox.clear()
        while self._for_callers:
            peer, messages = self._for_callers.popitem()
            sockets.send_routed(self._router, peer, m.pack(messages))
            self._router_was_used = True

    def _execute(self, command: Command) -> None:
        match command:
            case Announce(m.Event()):  # logged once, by the oldest caller
                for caller in [caller for caller in self._core.callers.values() if not caller.is_observer][:1]:
                    self._send(caller.peer, command.message)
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
            process = self._processes[worker.peer] = WorkerProcess(worker, segment, self._setup, self._plan)
            self._watch(process.channel.socket.fileno(), partial(self._serve_worker, process))
        except OSError as error:
            self._core.worker_gone(worker, f"could not be launched: {error}", time.monotonic())
            signal.raise_signal(signal.SIGCHLD)  # so that the loop does not sleep before the core reacts

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._signals, 4096)
        for peer, process in list(self._processes.items()):
            if process.has_exited():
                if process.channel.socket.fileno() in self._handlers:
                    self._serve_worker(process)  # its last words
                self._unwatch(process.channel.socket)
                del self._processes[peer]
                self._core.worker_gone(process.worker, process.bury(), time.monotonic())
                process.close()

    # The door

    def _watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._handlers[fd] = handler
        self._epoll.register(fd, select.EPOLLIN)

    def _unwatch(self, link: socket.socket) -> None:
        if self._handlers.pop(link.fileno(), None):
            self._epoll.unregister(link)

    def _listen_at(self, listener: socket.socket) -> socket.socket:
        listener.setblocking(False)
        self._watch(listener.fileno(), partial(self._accept, listener))
        return listener

    def _give_up_name(self) -> None:
        """The next process that asks for the server's pool starts a new one. This one serves on its own callers."""
        if self._rendezvous is not None and self._tenancy is not None:
            self._tenancy.can_be_found = False
            self._hang_up(self._rendezvous)
            self._rendezvous = None

    def _accept(self, listener: socket.socket) -> None:
        try:
            link, _ = listener.accept()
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
                case m.Join() as request if not self._core.is_ending:
                    self._join(link, request)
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

    def _join(self, link: socket.socket, request: m.Join) -> None:
        segment = os.memfd_create("gpupool-caller")
        caller = self._core.join(request)
        self._files[caller.peer] = segment
        self._lifelines[caller.peer] = link
        self._handlers[link.fileno()] = partial(self._drop, caller)
        with suppress(OSError):  # then its end of file follows
            joined = m.Joined(
                caller.peer, self._setup.address, os.getpid(), len(self._plan.devices), self._setup.limits
            )
            door.send(link, joined, [segment])

    def _drop(self, caller: Caller) -> None:
        self._core.leave(caller, time.monotonic())
        self._hang_up(self._lifelines.pop(caller.peer))
        if caller is self._core.owner and not self._core.has_ended:
            for other in list(self._core.callers.values()):
                self._drop(other)

    def _hang_up(self, link: socket.socket) -> None:
        self._unwatch(link)
        link.close()


def _is_alive(process: tuple[int, int]) -> bool:
    info = process_info(process[0])
    return info is not None and info.started == process[1]


def _name(setup: m.PoolSetup) -> str:
    program = b" ".join([*map(os.path.basename, setup.inheritance.argv[:1]), *setup.inheritance.argv[1:]])
    return (setup.sharing and setup.sharing.name) or program.decode(errors="backslashreplace")[:80]

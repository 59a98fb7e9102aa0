"""The coordinator's entry point and event loop. It tells the core what happens, and carries out its commands."""

import faulthandler
import logging
import os
import resource
import select
import signal
import socket
import time
from contextlib import suppress
from functools import partial

from msgspec import DecodeError, msgpack

from gpupool.coordinator.control import ControlServer, Watch
from gpupool.coordinator.core.core import Core, Linger
from gpupool.coordinator.core.state import Caller, Command, Discard, Keep, Kill, ProtocolError, Send, Spawn, Worker
from gpupool.coordinator.devices import DeviceError, Placement, place_workers
from gpupool.coordinator.process import WorkerProcess
from gpupool.protocol import control, zeromq
from gpupool.protocol import messages as m
from gpupool.protocol.channel import ANSWER_WINDOW, Poller
from gpupool.protocol.files import locate
from gpupool.protocol.host import create_memfd, process_info
from gpupool.protocol.launch import read_setup

_BURST = 64  # messages read before the core acts on them
_LONGEST_SLEEP = 3600.0  # epoll refuses very long timeouts
_FAREWELL = 1.0  # how many seconds callers other than the owner get to read their last replies

_from_caller = msgpack.Decoder(dict[int, m.FromCaller]).decode
_from_worker = msgpack.Decoder(m.FromWorker).decode


def main() -> None:
    faulthandler.enable()
    # The kernel kills the workers when this process dies (see process.py), so a signal needs no handler.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Each worker and caller takes several descriptors, and the usual soft limit is only 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    setup = read_setup(m.PoolSetup)
    # A shared pool belongs to no process. Above all it must not be a child that gunicorn's master reaps.
    if setup.sharing is not None and os.fork():
        os._exit(0)
    starter = socket.socket(fileno=setup.lifeline_fd)
    starter.setblocking(True)  # gevent makes every socket non-blocking
    hangup = select.poll()
    hangup.register(starter, select.POLLHUP)
    with suppress(ConnectionError):
        first_join = msgpack.decode(control.receive(starter)[0], type=m.Join)
        try:
            zeromq.require_room(more_threads=1)
            placement = place_workers(setup, is_abandoned=lambda: bool(hangup.poll(0)))
        except (DeviceError, OSError) as error:
            control.send(starter, m.Failure("startup", str(error)))
        else:
            EventLoop(setup, placement, starter, first_join).serve()
    os._exit(0)  # nothing is left to flush, and the owner is waiting


class EventLoop:
    """The coordinator's one thread for calls. It owns the sockets and the workers' processes."""

    def __init__(self, setup: m.PoolSetup, placement: Placement, starter: socket.socket, first_join: m.Join) -> None:
        self._setup = setup
        self._placement = placement
        linger = Linger(_is_alive) if setup.sharing else None
        self._core = Core(placement.devices, setup.limits, setup.initializer_fd is not None, linger)
        self._core.name, self._core.gpu_uuids = control.pool_name(setup), placement.uuids
        self._processes: dict[int, WorkerProcess] = {}  # by peer number
        self._why_nameless = "the running pool is broken or ending"
        self._watch = Watch()
        # Two pollers, as a worker's answers may come quickly even if the pauses between calls are long.
        self._call_poller = Poller(self._watch.epoll.poll)
        self._answer_poller = Poller(self._watch.epoll.poll, ANSWER_WINDOW)

        self._router = zeromq.bind_router(setup.address)
        self._watch.add(self._router.fileno(), self._read_callers)
        self._is_readable = zeromq.readiness(self._router)
        self._router_was_used = True
        self._control = ControlServer(setup, self._core, self._watch)
        self._control.admit_starter(starter, first_join)
        self._signals, wakeup = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._watch.add(self._signals, self._reap)

    def serve(self) -> None:
        """Runs until the pool has ended, and its callers have had time to read their last replies."""
        core = self._core
        while True:
            wake_at = core.step(time.monotonic())
            self._carry_out()
            if core.is_ending:
                self._control.give_up_name()
                if not core.workers:
                    break
            self._wait(wake_at)
        # Callers may still have to fetch segments, to read their last replies.
        core.pool.announce(m.Goodbye())
        self._carry_out()
        deadline = time.monotonic() + _FAREWELL
        while self._control.lifelines and (core.owner in core.callers.values() or time.monotonic() < deadline):
            self._wait(time.monotonic() + 0.1)
            core.step(time.monotonic())
            self._carry_out()

    def _wait(self, until: float | None) -> None:
        """Waits for events, at most until that time, and passes them to the core."""
        # ZeroMQ's descriptor is edge-triggered, and any use of the socket may swallow the edge.
        was_used, self._router_was_used = self._router_was_used, False
        if was_used and self._is_readable():
            self._read_callers(_BURST)
            timeout = 0.0
        else:
            timeout = -1 if until is None else min(max(until - time.monotonic(), 0), _LONGEST_SLEEP)
        poller = self._answer_poller if self._core.calls.open else self._call_poller
        for fd, _ in poller.wait(timeout, self._core.calls.has_lone_caller):
            if handler := self._watch.handlers.get(fd):
                handler()

    # Messages

    def _read_callers(self, most: int = 1) -> None:
        """Reads up to `most` messages. After a sleep it reads only one, so that a lone call is dispatched at once."""
        for _ in range(most):
            if not self._is_readable():
                return
            peer, data = zeromq.receive_routed(self._router)
            if caller := self._core.callers.get(peer):
                self._read_caller(caller, data)
        self._router_was_used = True

    def _read_caller(self, caller: Caller, data: bytes) -> None:
        try:
            now = time.monotonic()
            for serial, message in _from_caller(data).items():
                if not caller.note_serial(serial):
                    continue
                if type(message) is m.CheckSources:
                    self._send(caller.peer, m.Answer(message.request, os.fsencode(self._check_sources(message))))
                elif type(message) is m.Ask and message.topic == "traits":
                    traits = self._setup.sharing.traits if self._setup.sharing else {}
                    self._send(caller.peer, m.Answer(message.request, m.pack(traits)))
                else:
                    self._core.from_caller(caller, message, now)
        except (DecodeError, UnicodeDecodeError, ProtocolError) as error:
            self._control.drop(caller)
            self._core.pool.log(logging.WARNING, f"dropped a caller for a bad message: {error}")

    def _check_sources(self, check: m.CheckSources) -> str:
        """Has a shared pool give up its name if it is broken, or outdated for this load. The caller then starts
        another.

        Returns why the pool has no name, or "" if it still has one and so suits the load.
        """
        core = self._core
        reason = _why_unfit(core, self._setup.inheritance, check) if self._control.has_name else None
        if reason or core.pool.broken:
            self._why_nameless = reason or self._why_nameless
            self._control.give_up_name()
        return "" if self._control.has_name else self._why_nameless

    def _serve_worker(self, process: WorkerProcess) -> None:
        """Reads a worker's messages, and sends it those that did not fit in its socket before."""
        worker, channel = process.worker, process.channel
        try:
            for data in channel.receive():
                if worker.peer in self._core.workers:
                    self._core.from_worker(worker, _from_worker(data), time.monotonic())
        except (OSError, DecodeError):
            self._watch.remove(channel.socket)
            self._core.worker_hung_up(worker, time.monotonic())
            return
        if process.is_backlogged:
            with suppress(OSError):  # the worker has died, and its last messages must still be read
                process.is_backlogged = not channel.flush()
                self._watch.wait_for_room(channel.socket, process.is_backlogged)

    def _send(self, peer: int, message: m.Record) -> None:
        self._core.outbox.append(Send(peer, message))

    # Commands

    def _carry_out(self) -> None:
        """Empties the core's outbox. One caller's messages are sent together, as a batch answers many calls."""
        outbox = self._core.outbox
        for_callers: dict[int, list[m.Record]] = {}
        for command in outbox:  # the outbox may grow during this loop
            if type(command) is not Send:
                self._execute(command)
            elif (process := self._processes.get(command.peer)) is None:
                for_callers.setdefault(command.peer, []).append(command.message)
            else:
                try:
                    if not process.channel.send(command.message):
                        process.is_backlogged = True
                        self._watch.wait_for_room(process.channel.socket, True)
                except OSError:
                    pass  # the worker has died, and SIGCHLD will say so
        outbox.clear()
        for peer, messages in for_callers.items():
            zeromq.send_routed(self._router, peer, m.pack(messages))
            self._router_was_used = True

    def _execute(self, command: Command) -> None:
        match command:
            case Spawn():
                self._spawn(command.worker)
            case Kill() if command.worker.peer in self._processes:
                self._processes[command.worker.peer].kill()
            case Keep():
                self._control.keep(command.key, command.path)
            case Discard() if command.key in self._control.files:
                for peer in self._control.discard(command.key):
                    self._send(peer, m.Unmap(command.key))

    # Worker processes

    def _spawn(self, worker: Worker) -> None:
        try:
            segment = self._control.files[worker.peer] = create_memfd("gpupool-worker")
            process = self._processes[worker.peer] = WorkerProcess(worker, segment, self._setup, self._placement)
            self._watch.add(process.channel.socket.fileno(), partial(self._serve_worker, process))
        except OSError as error:
            self._core.worker_gone(worker, f"could not be launched: {error}", time.monotonic())
            signal.raise_signal(signal.SIGCHLD)  # so that the loop does not sleep before the core reacts

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._signals, 4096)
        for peer, process in list(self._processes.items()):
            if process.has_exited():
                self._read_last_messages(process)
                del self._processes[peer]
                self._core.worker_gone(process.worker, process.bury(), time.monotonic())
                process.close()

    def _read_last_messages(self, process: WorkerProcess) -> None:
        """Reads all that a dead worker has sent. The shutdown ends the stream, even if a child has the socket."""
        link = process.channel.socket
        with suppress(OSError):
            link.shutdown(socket.SHUT_RD)
            while link.fileno() in self._watch.handlers:
                self._serve_worker(process)
        self._watch.remove(link)


def _is_alive(process: tuple[int, int]) -> bool:
    try:
        info = process_info(process[0])
    except OSError:  # the coordinator is out of descriptors, which says nothing of that process
        return True
    return info is not None and info.started == process[1]


def _why_unfit(core: Core, inherited: m.Inheritance, check: m.CheckSources) -> str | None:
    """Names something that the workers hold in another version than the caller would load, and how to avoid that."""
    for kind, name, found in check.sources:
        if locate(kind, name, inherited.server.path) != found:
            return (
                f"the {kind} {os.fsdecode(name)} means another file in the running pool. To keep to one pool, give "
                f"every process the same {'sys.path' if kind == 'module' else 'directory, or use absolute paths'}"
            )
    if inherited.argv[1:] != check.argv[1:] and core.supervisor.versions.has_read_argv:
        return "the running pool's workers have read sys.argv, which differs. Pass such values to the factory instead"
    return core.why_outdated(check)

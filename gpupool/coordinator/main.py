"""The coordinator's entry point."""

import faulthandler
import os
import resource
import select
import signal
import socket
from contextlib import suppress

from msgspec import msgpack

from gpupool.coordinator.devices import DeviceError, place_workers
from gpupool.coordinator.loop import EventLoop
from gpupool.wire import door
from gpupool.wire.launch import read_setup
from gpupool.wire.messages import Failure, Join, PoolSetup


def main() -> None:
    faulthandler.enable()
    # Workers are tethered to this process, so dying at once is a complete clean-up.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Each worker and caller takes several descriptors, and the usual soft limit is only 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    setup = read_setup(PoolSetup)
    # A shared pool belongs to no process. Above all it must not be a child that gunicorn's master reaps.
    if setup.sharing is not None and os.fork():
        os._exit(0)
    starter = socket.socket(fileno=setup.lifeline_fd)
    starter.setblocking(True)  # gevent makes every socket non-blocking
    hangup = select.poll()
    hangup.register(starter, select.POLLHUP)
    with suppress(ConnectionError):
        first_join = msgpack.decode(door.receive(starter)[0], type=Join)
        try:
            placement = place_workers(setup, is_abandoned=lambda: bool(hangup.poll(0)))
        except DeviceError as error:
            door.send(starter, Failure("startup", str(error)))
        else:
            EventLoop(setup, placement, starter, first_join).serve()
    os._exit(0)  # nothing is left to flush, and the owner is waiting

"""The coordinator's entry point."""

import faulthandler
import os
import resource
import select
import signal
import socket
from contextlib import suppress

from gpupool.coordinator.devices import DeviceError, make_plan
from gpupool.coordinator.server import Server
from gpupool.wire import door
from gpupool.wire.launch import read_setup
from gpupool.wire.messages import Failure, PoolSetup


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
    owner = socket.socket(fileno=setup.lifeline_fd)
    hangup = select.poll()
    hangup.register(owner, select.POLLHUP)
    try:
        plan = make_plan(setup, is_abandoned=lambda: bool(hangup.poll(0)))
    except DeviceError as error:
        with suppress(OSError):
            door.receive(owner)
            door.send(owner, Failure("startup", str(error)))
    else:
        Server(setup, plan, owner).serve()
    os._exit(0)  # nothing is left to flush, and the owner is waiting

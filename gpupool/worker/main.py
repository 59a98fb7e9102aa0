"""The worker's entry point: ties the process to its pool, and then serves."""

import atexit
import faulthandler
import fcntl
import os
import select
import signal
import sys
from types import ModuleType

from gpupool import context
from gpupool.protocol.launch import read_setup
from gpupool.protocol.messages import WorkerSetup


def main() -> None:
    setup = read_setup(WorkerSetup)
    _tether(setup.tether_fd)
    for fd in (setup.tether_fd, setup.capture_note_fd, setup.channel_fd, setup.segment_fd, *setup.journal_fds):
        os.set_inheritable(fd, False)
    faulthandler.enable()
    # Only the caller reacts to Ctrl-C. This is a handler, as the programs that tasks start would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.argv = [os.fsdecode(argument) for argument in setup.inheritance.argv]
    sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    if sys.stdout is not None:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    context.worker = context.WorkerContext(setup)

    # Imported only now, so that a hang in these imports ends with the pool, and a crash prints its traceback.
    import multiprocessing

    from gpupool.worker import hooks
    from gpupool.worker.loop import WorkerLoop
    from gpupool.worker.sources import SourceTracker

    process = multiprocessing.current_process()
    process.authkey, process.name = setup.inheritance.authkey, f"GpuPoolWorker-{setup.index + 1}"
    process._identity = (setup.index + 1,)  # private, but programs written for multiprocessing read it
    sources = SourceTracker()
    hooks.install(sources)
    if setup.shared_key:
        hooks.watch_argv(sources.note_argv_read)
    WorkerLoop(context.worker, sources).serve()
    atexit._run_exitfuncs()  # the interpreter would first wait for any thread that a task has left running


def _tether(fd: int) -> None:
    """Has the kernel SIGKILL this process group when the coordinator's end of the pipe closes.

    This works while a task holds the GIL in C, and unlike PR_SET_PDEATHSIG it reaches the task's children.
    """
    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    hangup = select.poll()
    hangup.register(fd, select.POLLHUP)
    if hangup.poll(0):
        sys.exit("gpupool: the coordinator ended while this worker started")

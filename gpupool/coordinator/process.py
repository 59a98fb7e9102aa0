"""One worker's operating-system process: starting it, ending it, and saying how it died."""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

from gpupool.coordinator.core.state import Worker
from gpupool.coordinator.devices import Placement
from gpupool.protocol.channel import Channel
from gpupool.protocol.journal import create_journal, open_journal
from gpupool.protocol.launch import launch
from gpupool.protocol.messages import PoolSetup, WorkerSetup
from gpupool.reentry import Latch, start_thread

_TAIL = 4000  # characters of a dead worker's stderr that an error shows
# faulthandler's long lists of C frames and extension modules would crowd Python's trace out of an error.
_AFTER_THE_TRACE = ("Current thread's C stack", "  Binary file ", "  <truncated rest", "Extension modules:")
_HINTS: dict[int, str] = {
    signal.SIGKILL: "If nobody killed it, the kernel's out-of-memory killer probably did: see `dmesg`, and "
    "try fewer processes, smaller batches or max_memory.",
    signal.SIGSEGV: "Native code that it called has crashed.",
    signal.SIGABRT: "Native code that it called has aborted.",
    signal.SIGBUS: "A file that it had mapped was probably cut short, or a disk is full.",
    signal.SIGILL: "A library was probably built for a newer CPU than this one.",
}


class WorkerProcess:
    """A worker's process. It leads a process group, so whatever its tasks start ends with it."""

    def __init__(self, worker: Worker, segment_fd: int, pool: PoolSetup, placement: Placement) -> None:
        self.worker = worker
        self.is_backlogged = False  # its channel is full, and has more to send
        self._tail = b""  # the end of its stderr
        self._capture_note = placement.capture_note
        # The descriptors in `kept` stay open until `close`. Those in `passed` are closed once the worker has them.
        with ExitStack() as kept, ExitStack() as passed:
            journal_fds = create_journal()
            for fd in journal_fds:
                kept.callback(os.close, fd)
            worker.pages[:] = open_journal(journal_fds)
            # Nothing is written to this pipe. When the coordinator dies it closes, and the kernel kills the worker.
            tether_fd, held_end = os.pipe()
            passed.callback(os.close, tether_fd)
            kept.callback(os.close, held_end)
            near_end, far_end = socket.socketpair()
            passed.enter_context(far_end)
            self.channel = Channel(kept.enter_context(near_end))
            near_end.setblocking(False)
            setup = WorkerSetup(
                address=pool.address,
                peer=worker.peer,
                index=worker.index,
                device=worker.device,
                channel_fd=far_end.fileno(),
                segment_fd=segment_fd,
                journal_fds=journal_fds,
                tether_fd=tether_fd,
                capture_note_fd=self._capture_note.fd,
                limits=pool.limits,
                inheritance=pool.inheritance,
                shared_key=pool.sharing.key if pool.sharing else None,
                no_gpu_reason=placement.no_gpu_reason,
            )
            self._process = launch(
                "gpupool.worker.main",
                setup,
                env=placement.environment(worker.device),
                pass_fds=[far_end.fileno(), segment_fd, tether_fd, self._capture_note.fd, *journal_fds],
                # A named pool outlives the program that started it, and so perhaps the reader of that program's output.
                stdout=subprocess.PIPE if pool.sharing and pool.sharing.name is not None else None,
                stderr=subprocess.PIPE,
                bufsize=0,
                process_group=0,
            )
            pipes = {fd: pipe for fd, pipe in ((1, self._process.stdout), (2, self._process.stderr)) if pipe}
            self._relayed = {fd: Latch() for fd in pipes}
            try:
                for fd in self._relayed:
                    start_thread(partial(self._relay, pipes[fd], fd))
            except OSError:
                with self._process:
                    self.kill()
                raise
            self._descriptors = kept.pop_all()
        worker.pid = self._process.pid

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # in case it has left its group

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def bury(self) -> str:
        """Kills any processes that a dead worker has left running, and returns the cause of its death."""
        self.kill()
        self.worker.died_capturing = self._capture_note.record_death(self._process.pid)
        for relayed in self._relayed.values():
            relayed.wait(0.1)
        status = self._process.returncode
        if status >= 0:
            cause = f"exited with status {status}."
        elif status == -signal.SIGKILL and self.worker.killed_for is not None:
            cause = f"was killed by the pool, as {self.worker.killed_for}."
        else:
            names = {member.value: member.name for member in signal.Signals}
            cause = f"was killed by {names.get(-status, f'signal {-status}')}. {_HINTS.get(-status, '')}".strip()
        lines = self._tail.decode(errors="replace").strip().splitlines()
        tail = "\n".join(line for line in lines if not line.startswith(_AFTER_THE_TRACE))[-_TAIL:].strip()
        return f"{cause}\nThe end of its stderr:\n{tail}" if tail else cause

    def close(self) -> None:
        self._descriptors.close()
        self.worker.pages.clear()

    def _relay(self, pipe: IO[bytes], fd: int) -> None:
        """Copies the worker's stdout or stderr to ours, on a thread, so that a full pipe stalls only that worker."""
        with pipe:
            while data := pipe.read(65536):
                if fd == 2:
                    self._tail = (self._tail + data)[-8 * _TAIL :]
                with suppress(OSError):
                    while data:
                        data = data[os.write(fd, data) :]
        self._relayed[fd].set()

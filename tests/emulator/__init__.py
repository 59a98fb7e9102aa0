"""An emulated CUDA device, on which ONNX Runtime's real CUDA provider runs with no GPU. See README.md here."""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

from tests.emulator.build import SOURCES, Libraries

VARIABLES = set(re.findall(r"CUDA_EMU_\w+", (SOURCES / "driver/settings.c").read_text()))


class Event(NamedTuple):
    """A line of the emulator's log."""

    time: float  # by time.monotonic
    pid: int
    thread: int
    kind: str
    details: list[str]


class Copy(NamedTuple):
    source: str  # "pageable", "page-locked" or "device"
    target: str
    size: int  # in bytes


class Emulator:
    """Gives processes the emulated device, and reads what they have done with it."""

    def __init__(self, libraries: Libraries, folder: Path) -> None:
        self._libraries = libraries
        self._log, self._fault_file = folder / "emulator.log", folder / "emulator.fault"
        self._forgotten = 0  # bytes of the log

    def env(self, visible: str | None = "0", **settings: object) -> dict[str, str | None]:
        """The variables for a process that is yet to start. A setting such as `mib=32` becomes CUDA_EMU_MIB."""
        settings = {"gpus": 8, "log": self._log, "fault_file": self._fault_file} | settings
        variables = {f"CUDA_EMU_{name.upper()}": str(value) for name, value in settings.items()}
        if unknown := variables.keys() - VARIABLES:
            raise TypeError(f"the emulator has no setting {', '.join(sorted(unknown))}")
        folders = [*self._libraries, os.getenv("LD_LIBRARY_PATH")]
        return {
            "LD_LIBRARY_PATH": os.pathsep.join(str(folder) for folder in folders if folder),
            "CUDA_VISIBLE_DEVICES": visible,
            **variables,
        }

    def inject_fault(self) -> None:
        """Makes the next kernel, in whichever process, cause error 700."""
        self._fault_file.touch()

    def events(self, *kinds: str) -> list[Event]:
        """The events of these kinds, or of all, in every process since `forget`."""
        events = []
        for line in self._whole_lines()[self._forgotten :].decode().splitlines():
            time, pid, thread, kind, *details = line.split()
            if kind in kinds or not kinds:
                events.append(Event(float(time), int(pid), int(thread), kind, details))
        return events

    def forget(self) -> None:
        """Leaves all that has happened so far out of later answers."""
        self._forgotten = len(self._whole_lines())

    def copies(self) -> list[Copy]:
        return [Copy(source, target, int(size)) for *_, (source, target, size, _) in self.events("copy")]

    def errors(self) -> list[int]:
        """The status of each call that has failed."""
        return [int(event.details[0]) for event in self.events("error")]

    def initialisers(self) -> list[int]:
        """The pids of the processes that have initialised CUDA."""
        return [event.pid for event in self.events("init")]

    def _whole_lines(self) -> bytes:
        text = self._log.read_bytes() if self._log.exists() else b""
        return text[: text.rfind(b"\n") + 1]


# These are for a process that runs on the emulator.


def page_locked_bytes() -> int:
    """How much page-locked memory this process holds."""
    function = ctypes.CDLL("libcuda.so.1").emu_page_locked_bytes
    function.restype = ctypes.c_size_t
    return function()


def break_context(status: int) -> None:
    """Gives this process a sticky error, as a kernel that has faulted does."""
    ctypes.CDLL("libcuda.so.1").emu_break_context(status)


def fail_next_wait(status: int) -> None:
    """Gives it an error that is reported once, and leaves the context usable."""
    ctypes.CDLL("libcuda.so.1").emu_fail_next_wait(status)

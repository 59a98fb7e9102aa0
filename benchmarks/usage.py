"""The memory of processes."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil


def family(pid: int | None = None) -> list[psutil.Process]:
    """A process, by default this one, and its descendants."""
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def pss(processes: Iterable[psutil.Process]) -> int:
    """Resident bytes, with each shared page divided among the processes that map it."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def peak_rss(processes: Iterable[psutil.Process]) -> dict[int, int]:
    """The most resident bytes that each live process has ever had."""
    peaks = {}
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[process.pid] = int(found[1]) * 1024
    return peaks


def shared_memory(processes: Iterable[psutil.Process]) -> int:
    """The bytes allocated to the memfd segments that these processes hold."""
    sizes = {}
    for process in processes:
        try:
            links = list(Path(f"/proc/{process.pid}/fd").iterdir())
        except OSError:  # it has ended
            continue
        for link in links:
            with suppress(OSError):
                if os.readlink(link).startswith("/memfd:"):
                    status = link.stat()
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def format_bytes(size: float) -> str:
    return f"{size / 2**20:,.{0 if size >= 2**20 * 100 else 1}f} MiB"

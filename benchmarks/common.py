"""Timing and reporting, for all the benchmarks."""

import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray

K = TypeVar("K")
T = TypeVar("T")
Floats = NDArray[np.float32]

CORES = len(os.sched_getaffinity(0))
SPAWN = multiprocessing.get_context("spawn")
_FEWEST_CALLS = 5


class _Help(ArgumentDefaultsHelpFormatter, RawDescriptionHelpFormatter):
    pass


def make_parser(description: str | None) -> ArgumentParser:
    return ArgumentParser(description=description, formatter_class=_Help)


def echo(value: T) -> T:
    return value


def floats(size: int) -> Floats:
    """A random array of `size` bytes."""
    return np.random.default_rng(size).random(size // 4, np.float32)


def median_seconds(call: Callable[[], object], expected: object, duration: float) -> float:
    """Repeats `call` for about `duration`, and checks every result while the clock is stopped."""
    call()  # the first one pays for imports and fresh pages
    times: list[float] = []
    stop_at = time.perf_counter() + duration
    while len(times) < _FEWEST_CALLS or time.perf_counter() < stop_at:
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
        if not np.array_equal(np.asarray(result), np.asarray(expected)):
            raise AssertionError("a call returned the wrong result")
    return statistics.median(times)


def alternate(trials: Mapping[K, Callable[[], T]], rounds: int) -> dict[K, list[T]]:
    """Runs every trial once a round, in alternating order, so that a drifting machine favours none."""
    results: dict[K, list[T]] = {key: [] for key in trials}
    for number in range(rounds):
        for key in list(trials)[:: -1 if number % 2 else 1]:
            results[key].append(trials[key]())
    return results


def in_child(function: Callable[..., T], *args: object) -> T:
    """Runs in a fresh process, so that no polling or spinning thread outlives its trial to disturb the next."""
    with ProcessPoolExecutor(1, SPAWN) as executor:
        return executor.submit(function, *args).result()


def start_python(program: str, **popen_options: Any) -> subprocess.Popen[bytes]:
    """Starts an interpreter that imports what this one does, whatever its directory."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen([sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": path}, **popen_options)


def wait_until(condition: Callable[[], object], seconds: float, interval: float = 0.01) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval)
    return True


def format_seconds(seconds: float) -> str:
    if seconds >= 1e-3:
        return f"{seconds * 1e3:,.2f} ms"
    return f"{seconds * 1e6:.{0 if seconds >= 1e-5 else 1}f} µs"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def print_hardware(*packages: str) -> None:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = ", ".join(f"{name} {version(name)}" for name in ("gpupool", "numpy", *packages))
    print(
        f"{model[1] if model else platform.machine()}, {CORES} usable cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, CPU only; Python {platform.python_version()}, {versions}."
    )

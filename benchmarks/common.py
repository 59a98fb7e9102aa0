"""Timing and reporting, for all the benchmarks."""

import compileall
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray

K = TypeVar("K")
T = TypeVar("T")
Floats = NDArray[np.float32]

CORES = len(os.sched_getaffinity(0))
ROOT = Path(__file__).parents[1]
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


def median_seconds(call: Callable[[], object], expected: object, duration: float, rest: float = 0.0) -> float:
    """Repeats `call` for about `duration`, each time after a `rest`. It checks every result with the clock stopped."""
    call()  # the first one pays for imports and fresh pages
    times: list[float] = []
    stop_at = time.perf_counter() + duration
    while len(times) < _FEWEST_CALLS or time.perf_counter() < stop_at:
        if rest:
            time.sleep(rest)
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


class Version(NamedTuple):
    """A version of gpupool, and the folder that holds its package."""

    name: str
    folder: Path


CURRENT = Version("gpupool", ROOT)


def add_baseline_option(parser: ArgumentParser) -> None:
    parser.add_argument("--baseline", metavar="REV", help="also run gpupool as it was at this git revision")


@contextmanager
def versions(baseline: str | None) -> Iterator[list[Version]]:
    """The working tree's gpupool, and then the baseline revision's, if one is given."""
    if baseline is None:
        yield [CURRENT]
        return
    archive = subprocess.run(["git", "archive", baseline, "gpupool"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"Could not unpack the baseline {baseline}: {archive.stderr.decode().strip()}")
    with TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        compileall.compile_dir(folder, quiet=1)
        yield [CURRENT, Version(f"gpupool at {baseline}", Path(folder))]


@contextmanager
def contender(
    set_up: Callable[..., AbstractContextManager[Callable[..., T]]], *args: object, version: Version = CURRENT
) -> Iterator[Callable[..., T]]:
    """Keeps `set_up(*args)` open in a process of its own, and gives a function that calls what it yielded.

    So a contender loads once and takes many short turns. That process imports `version` as gpupool.
    """
    with ProcessPoolExecutor(1, SPAWN) as child:
        sys.path.insert(0, str(version.folder))  # a spawned process starts with its parent's path
        try:
            child.submit(_open_contender, version, set_up, *args).result()
        finally:
            del sys.path[0]
        try:
            yield lambda *turn_args: child.submit(_take_turn, *turn_args).result()
        finally:
            child.submit(_close_contender).result()


def take_turns(contenders: Mapping[K, AbstractContextManager[Callable[[], T]]], rounds: int) -> dict[K, list[T]]:
    """Starts every contender, and alternates their turns after one each that warms them up."""

    def after_a_pause(turn: Callable[[], T]) -> T:
        time.sleep(0.05)  # the last contender's threads spin for a moment
        return turn()

    with ExitStack() as stack:
        turns = {key: partial(after_a_pause, stack.enter_context(each)) for key, each in contenders.items()}
        alternate(turns, 1)
        return alternate(turns, rounds)


# In a contender's process: what it holds open, and its turn.
_held = ExitStack()
_turn: list[Callable[..., Any]] = []


def _open_contender(version: Version, set_up: Callable[..., AbstractContextManager[Any]], *args: object) -> None:
    import gpupool

    if not Path(gpupool.__file__).parents[1].samefile(version.folder):
        raise ImportError(f"{version.name} is in {version.folder}, but {gpupool.__file__} was imported")
    _turn.append(_held.enter_context(set_up(*args)))


def _take_turn(*args: object) -> Any:
    return _turn[0](*args)


def _close_contender() -> None:
    _turn.clear()
    _held.close()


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

"""The faults of `benchmarks.faults`. Each scenario's docstring is its pass criterion.

`run_cell` runs one scenario on one pool, in a process and a working directory of its own.
"""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.common import echo
from benchmarks.peers import Peer, Settings, Wait

PEERS: list[type[Peer]] = [
    peers.GpuPool,
    peers.StandardPool,
    peers.StandardExecutor,
    peers.Loky,
    peers.Mpire,
    peers.Pebble,
]
VERDICT_FILE, RUNNING_FILE, RUNS_FILE = "verdict", "running", "runs"
PASS = "pass"

_LONGER_THAN_ANY_CELL = 300
_TIME_TO_NOTICE = 0.5
_LEAK = 5_000_000
_CAUSE = "the real cause"

Scenario = Callable[[type[Peer]], None]


@dataclass(frozen=True)
class Fault:
    title: str
    scenario: Scenario
    owner_signal: signal.Signals | None  # sent from outside, once a task is running


FAULTS: list[Fault] = []


class Failed(Exception):
    """Its message goes into the table."""


def fault(title: str, owner_signal: signal.Signals | None = None) -> Callable[[Scenario], None]:
    return lambda scenario: FAULTS.append(Fault(title, scenario, owner_signal))


# What the workers run

_leaked: list[bytes] = []
_device_is_broken = False


class TwoPartError(Exception):
    def __init__(self, code: int, reason: str) -> None:
        super().__init__(f"{code}: {reason}")


class KillsItsSender:
    """Pickled last in a reply, it kills the worker while the rest is on its way."""

    def __reduce__(self) -> tuple[Any, ...]:
        threading.Timer(0.005, kill_self, [None]).start()
        return int, ()


class FailsOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        return raise_the_cause, ()


def worker_pid(_: None) -> int:
    return os.getpid()


def kill_self(_: None) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def die_replying(size: int) -> tuple[Any, KillsItsSender]:
    return np.ones(size, np.uint8), KillsItsSender()


def segfault_on_37(number: int) -> int:
    with open(RUNS_FILE, "a") as runs:
        print(number, file=runs)
    if number == 37:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return number


def hang_in_c(_: None) -> None:
    Path(RUNNING_FILE).touch()
    ctypes.PyDLL(None).sleep(_LONGER_THAN_ANY_CELL)  # a PyDLL keeps the GIL


def raise_two_part_error(_: None) -> None:
    raise TwoPartError(7, _CAUSE)


def return_a_lock(_: None) -> object:
    return threading.Lock()


def raise_the_cause() -> None:
    raise ValueError(_CAUSE)


def use_simulated_device(breaks_it: bool) -> int:
    global _device_is_broken
    _device_is_broken |= breaks_it
    if _device_is_broken:
        raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
    return os.getpid()


def leak(_: int) -> int:
    _leaked.append(b"x" * _LEAK)
    time.sleep(0.05)  # loky looks at its memory once a second
    return len(_leaked) * _LEAK


# What the owner checks


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def error_of(wait: Wait) -> str:
    """All that the caller is told, causes included."""
    try:
        wait()
    except BaseException as error:
        return "".join(traceback.format_exception(error))
    raise Failed("no error")


def require_service(peer: Peer, task: peers.Task = echo, item: object = 1) -> None:
    time.sleep(_TIME_TO_NOTICE)
    try:
        for _ in range(4):
            peer.call(task, item)
    except Exception:
        raise Failed("later calls fail") from None


def started(kind: type[Peer], **settings: Any) -> Peer:
    peer = kind(Settings(**settings))
    peer.call(echo, None)
    return peer


def fail_one_call(peer: Peer, task: peers.Task, item: object = None) -> str:
    error = error_of(lambda: peer.call(task, item))
    require_service(peer)
    return error


@fault("SIGKILL of an idle worker")
def killed_idle(kind: type[Peer]) -> None:
    """Later calls succeed."""
    peer = started(kind)
    pid = peer.call(worker_pid, None)
    time.sleep(_TIME_TO_NOTICE)
    os.kill(pid, signal.SIGKILL)
    require_service(peer)


@fault("SIGKILL of a running worker")
def killed_running(kind: type[Peer]) -> None:
    """The call raises, with no timeout set; later calls succeed."""
    fail_one_call(started(kind), kill_self)


@fault("SIGKILL during a 64 MB reply")
def killed_replying(kind: type[Peer]) -> None:
    """The call raises or returns the whole result; later calls succeed."""
    peer, size, result = started(kind), 64_000_000, None
    with suppress(Exception):
        result = peer.call(die_replying, size)
    require(result is None or result[0].sum() == size, "wrong result")
    require_service(peer)


@fault("Segfault in one of 100 items")
def segfault_in_map(kind: type[Peer]) -> None:
    """The other 99 return, and none runs twice."""
    returned = 0
    for number, wait in enumerate(started(kind, workers=2).start_each(segfault_on_37, range(100))):
        with suppress(Exception):
            returned += number != 37 and wait() == number
    require(returned == 99, f"{returned} of 99")
    runs = Path(RUNS_FILE).read_text().split()
    require(len(runs) == len(set(runs)), "ran twice")


@fault("Hang in C, holding the GIL, with a timeout")
def hang_with_timeout(kind: type[Peer]) -> None:
    """The call raises; later calls succeed."""
    fail_one_call(started(kind, timeout=3), hang_in_c)  # long enough for the pools that count a worker's start


@fault("`sys.exit` in a task")
def exit_in_task(kind: type[Peer]) -> None:
    """The call raises; later calls succeed."""
    fail_one_call(started(kind), sys.exit, 1)


@fault("Exception with its own constructor")
def custom_exception(kind: type[Peer]) -> None:
    """The caller gets its message; later calls succeed."""
    require(_CAUSE in fail_one_call(started(kind), raise_two_part_error), "cause lost")


@fault("Result that cannot be pickled")
def unpicklable_result(kind: type[Peer]) -> None:
    """The call raises; later calls succeed."""
    fail_one_call(started(kind), return_a_lock)


@fault("Argument that cannot be unpickled")
def unreadable_argument(kind: type[Peer]) -> None:
    """The call raises; later calls succeed."""
    fail_one_call(started(kind), echo, FailsOnArrival())


@fault("Initializer that raises")
def failing_initializer(kind: type[Peer]) -> None:
    """The constructor or the first call raises, with the initializer's message."""
    require(_CAUSE in error_of(lambda: started(kind, initializer=raise_the_cause)), "cause lost")


@fault("`CUDA failure 700` for the life of the worker (simulated)")
def broken_device(kind: type[Peer]) -> None:
    """Later calls succeed. A new worker for every call does not count, as it would reload the model."""
    peer = started(kind)
    require(len({peer.call(use_simulated_device, False) for _ in range(4)}) == 1, "no reuse")
    error_of(lambda: peer.call(use_simulated_device, True))
    require_service(peer, use_simulated_device, False)


@fault("Leak of 5 MB a call")
def memory_growth(kind: type[Peer]) -> None:
    """With a limit of 100 MB, or else of 20 tasks, all 70 items return and no worker leaks 300 MB."""
    held = kind(Settings(max_memory=20 * _LEAK, max_tasks=20)).map(leak, range(70), 1)
    require(len(held) == 70, "items lost")
    require(max(held) < 60 * _LEAK, "keeps growing")


def wait_on_a_long_call(kind: type[Peer]) -> None:
    with closing(started(kind, workers=2)) as peer:
        peer.call(hang_in_c, None)


@fault("Ctrl-C during a call", signal.SIGINT)
def interrupted(kind: type[Peer]) -> None:
    """Every process has ended within 3 s."""
    wait_on_a_long_call(kind)


@fault("SIGKILL of the owner during a call", signal.SIGKILL)
def owner_killed(kind: type[Peer]) -> None:
    """Every process has ended within 3 s."""
    wait_on_a_long_call(kind)


def run_cell(fault_index: int, peer_index: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    try:
        FAULTS[fault_index].scenario(PEERS[peer_index])
        verdict = PASS
    except Failed as failure:
        verdict = str(failure)
    except Exception as error:
        traceback.print_exc()
        verdict = type(error).__name__
    Path(VERDICT_FILE).write_text(verdict)
    os._exit(0)  # closing a damaged pool may hang, and is not part of the criterion

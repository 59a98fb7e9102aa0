"""The load of `benchmarks.chaos`: its callers, its resident, and the ledger in which both keep count."""

import ctypes
import gc
import logging
import pickle
import select
import signal
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import gpupool
from benchmarks import cap

Words = NDArray[np.uint32]

BLOCK = 100  # calls that one caller makes in one style: by submit, in a map, or one by one
_SIZES = {
    16: 0.5,
    2_000: 0.479,
    64_000: 0.018,
    600_000: 0.0027,
    4_000_000: 0.00028,
    40_000_000: 0.00002,
}  # bytes, and share of calls
_HEAVY = 6_000_000  # bytes in most calls of a heavy block
_M_MMAP_THRESHOLD = -3


class Plan(NamedTuple):
    calls: int
    seed: int
    heavy_blocks: set[int]
    interrupted_share: float  # of the blocks


class Interruption(IntEnum):
    NONE = 0
    CTRL_C = 1
    HANDLER = 2
    FINALISER = 3
    FAILED = 4  # a handler's or a finaliser's own call went wrong


class Block(IntEnum):
    WAITING = 0
    SENT = 1
    DONE = 2
    ABANDONED = 3  # its caller was killed, or got Ctrl-C


class Outcome(IntEnum):
    NONE = 0
    RIGHT = 1
    WRONG = 2
    WORKER_LOST = 3
    OTHER_ERROR = 4


class Ledger:
    """Counts in mapped files, which outlive the process that wrote them."""

    def __init__(self, directory: Path, calls: int) -> None:
        def column(name: str, length: int, dtype: type = np.uint8) -> NDArray[Any]:
            path = directory / name
            return np.asarray(np.memmap(path, dtype, "r+" if path.exists() else "w+", shape=length))

        self.runs = column("runs", calls)
        self.answers = column("answers", calls)  # by the number that an answer carries, whoever got it
        self.outcomes = column("outcomes", calls)
        self.blocks = column("blocks", -(-calls // BLOCK))
        self.interruptions = column("interruptions", len(self.blocks))
        self.gate = column("gate", 1, np.int64)  # blocks below it may be sent


def seal(number: int, body: Words) -> Words:
    """A checksum, the call's number, and the body."""
    words = np.empty(len(body) + 2, np.uint32)
    words[1], words[2:] = number, body
    words[0] = zlib.crc32(words[1:].data)
    return words


def is_intact(words: Words) -> bool:
    return bool(words[0] == zlib.crc32(words[1:].data))


def inverse(words: Words) -> Words:
    """The right answer. It differs from the request, so that a request read back as its reply is caught."""
    return seal(words[1], ~words[2:])


def wrap(words: Words) -> Any:
    """Every other value is pickled, and the rest take the path of plain arrays."""
    return {"words": words} if words[1] % 2 else words


def unwrap(value: Any) -> Words:
    words: Words = value["words"] if isinstance(value, dict) else value
    return words


class Inverter:
    def __init__(self, directory: Path, calls: int) -> None:
        cap.obey(directory)
        self._runs = Ledger(directory, calls).runs

    def echo(self, value: Any) -> Any:
        return value

    def invert(self, request: Any) -> Any:
        words = unwrap(request)
        if not is_intact(words):
            raise ValueError("a request arrived damaged")
        self._runs[words[1]] += 1
        if words[0] % 100 == 0:
            time.sleep(0.003)  # or kills would seldom land inside an item
        return wrap(inverse(words))


def outcome_of(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        return error


def send(method: Any, requests: Iterable[Any], style: float) -> Iterable[Any]:
    if style < 0.5:
        return gpupool.imap(method, requests, return_exceptions=True)
    if style < 0.9:
        return _submit_all(method, requests)
    return (outcome_of(partial(method, request)) for request in requests)


def _submit_all(method: Any, requests: Iterable[Any]) -> Iterator[Any]:
    """It never waits before the last is submitted, and keeps no result that it could have passed on."""
    futures: deque[Future[Any]] = deque()
    for request in requests:
        futures.append(gpupool.submit(method, request))
        while futures and futures[0].done():
            yield outcome_of(futures.popleft().result)
    while futures:
        yield outcome_of(futures.popleft().result)


def judge(request: Words, reply: Any, ledger: Ledger) -> Outcome:
    if isinstance(reply, gpupool.WorkerLost):
        return Outcome.WORKER_LOST
    if isinstance(reply, BaseException):
        print(f"call {request[1]} raised {reply!r}", file=sys.stderr)
        return Outcome.OTHER_ERROR
    words = unwrap(reply)
    if is_intact(words):
        ledger.answers[words[1]] += 1
    return Outcome.RIGHT if np.array_equal(words, inverse(request)) else Outcome.WRONG


class Interrupter:
    """Cuts into a block at a random moment, with Ctrl-C or with a signal handler or finaliser that calls the pool."""

    def __init__(self, inverter: Any, ledger: Ledger) -> None:
        self._inverter, self._ledger = inverter, ledger
        self._call_pool(None)  # which connects
        gc.set_threshold(50)  # so that finalisers run often, on any thread
        self._on_alarm: Callable[[], None] | None = None
        signal.signal(signal.SIGALRM, lambda *_: self._on_alarm and self._on_alarm())

    def arm(self, kind: Interruption, block: int, chance: float) -> None:
        if kind is Interruption.FINALISER:
            _Garbage(int(20 * chance), partial(self._call_pool, kind, block))
        else:
            self._on_alarm = partial(self._press if kind is Interruption.CTRL_C else self._call_pool, kind, block)
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + 0.01 * chance)

    def disarm(self) -> None:
        self._on_alarm = None
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _press(self, kind: Interruption, block: int) -> None:
        self._ledger.interruptions[block] = kind
        raise KeyboardInterrupt

    def _call_pool(self, kind: Interruption | None, block: int = 0) -> None:
        answer = outcome_of(partial(self._inverter.echo, np.full(5000, block)))
        is_right = isinstance(answer, gpupool.WorkerLost) or np.array_equal(answer, np.full(5000, block))
        if not is_right:
            print(f"a call from {kind!r} gave {answer!r}", file=sys.stderr)
        if kind is not None:
            self._ledger.interruptions[block] = kind if is_right else Interruption.FAILED


class _Garbage:
    """Only the collector frees it. It leaves another behind for some generations, and the last one acts."""

    def __init__(self, generations: int, action: Callable[[], None]) -> None:
        self._cycle, self._generations, self._action = self, generations, action

    def __del__(self) -> None:
        with suppress(KeyboardInterrupt):  # which Python would print and ignore
            _Garbage(self._generations - 1, self._action) if self._generations else self._action()


def run_block(inverter: Any, block: int, plan: Plan, ledger: Ledger, interrupter: Interrupter) -> None:
    random = np.random.default_rng([plan.seed, block])
    numbers = range(len(ledger.runs))[block * BLOCK : (block + 1) * BLOCK]
    sizes = random.choice(list(_SIZES), len(numbers), p=list(_SIZES.values()))
    is_heavy = block in plan.heavy_blocks
    if is_heavy:
        sizes[int(random.integers(BLOCK // 2)) :] = _HEAVY  # so that they grow midway
    lengths = (sizes * random.uniform(0.75, 1.25, len(numbers)) // 4).astype(int)
    base = random.integers(2**32, size=lengths.max(), dtype=np.uint32)

    def request(number: int) -> Words:
        return seal(number, base[: lengths[number - numbers.start]] + np.uint32(number))

    requests: Iterable[Any] = (wrap(request(number)) for number in numbers)
    requests = requests if is_heavy else list(requests)
    ledger.blocks[block] = Block.SENT
    try:
        if random.random() < plan.interrupted_share:
            interrupter.arm(Interruption(random.integers(1, 4)), block, random.random())
        for number, reply in zip(numbers, send(inverter.invert, requests, random.random()), strict=True):
            ledger.outcomes[number] = judge(request(number), reply, ledger)
        interrupter.disarm()
    except KeyboardInterrupt:
        ledger.blocks[block] = Block.ABANDONED
    else:
        ledger.blocks[block] = Block.DONE


def run_caller() -> None:
    """Makes the calls of its own blocks. It ends when its standard input does, and so with its owner."""
    logging.getLogger("gpupool").setLevel(logging.ERROR)
    inverter, directory, plan, blocks = pickle.load(sys.stdin.buffer)
    cap.obey(directory)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)  # or what malloc keeps of large values would pass for a leak
    ledger = Ledger(directory, plan.calls)
    interrupter = Interrupter(inverter, ledger)
    for block in blocks:
        if ledger.blocks[block] == Block.WAITING:
            while block >= ledger.gate[0]:
                if select.select([sys.stdin], [], [], 0.003)[0]:
                    return
            run_block(inverter, block, plan, ledger, interrupter)
    sys.stdin.buffer.read()

"""The load of `benchmarks.chaos`: its callers, its resident, and the ledger in which both keep count."""

import logging
import pickle
import select
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpupool

Words = NDArray[np.uint32]

BLOCK = 100  # calls that one caller makes in one style: by submit, in a map, or one by one
_SIZES = {16: 0.5, 2_000: 0.479, 64_000: 0.018, 600_000: 0.0027, 4_000_000: 0.0003}  # bytes, and share of calls


class Block(IntEnum):
    WAITING = 0
    SENT = 1
    DONE = 2
    ABANDONED = 3  # its caller was killed


class Outcome(IntEnum):
    NONE = 0
    RIGHT = 1
    WRONG = 2
    WORKER_LOST = 3
    OTHER_ERROR = 4


class Loans:
    """Counts in mapped files, which outlive the process that wrote them."""

    def __init__(self, directory: Path, calls: int) -> None:
        def column(name: str, length: int, dtype: type = np.uint8) -> NDArray[Any]:
            path = directory / name
            return np.asarray(np.memmap(path, dtype, "r+" if path.exists() else "w+", shape=length))

        self.runs = column("runs", calls)
        self.answers = column("answers", calls)  # by the number that an answer carries, whoever got it
        self.outcomes = column("outcomes", calls)
        self.blocks = column("blocks", -(-calls // BLOCK))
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
        self._runs = Loans(directory, calls).runs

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


def send(method: Any, requests: list[Any], style: float) -> Iterable[Any]:
    if style < 0.5:
        return gpupool.imap(method, requests, return_exceptions=True)
    if style < 0.9:
        return map(outcome_of, [gpupool.submit(method, request).result for request in requests])
    return (outcome_of(partial(method, request)) for request in requests)


def judge(request: Words, reply: Any, ledger: Loans) -> Outcome:
    if isinstance(reply, gpupool.WorkerLost):
        return Outcome.WORKER_LOST
    if isinstance(reply, BaseException):
        print(f"call {request[1]} raised {reply!r}", file=sys.stderr)
        return Outcome.OTHER_ERROR
    words = unwrap(reply)
    if is_intact(words):
        ledger.answers[words[1]] += 1
    return Outcome.RIGHT if np.array_equal(words, inverse(request)) else Outcome.WRONG


def run_block(method: Any, block: int, seed: int, ledger: Loans) -> None:
    random = np.random.default_rng([seed, block])
    numbers = range(len(ledger.runs))[block * BLOCK : (block + 1) * BLOCK]
    sizes = random.choice(list(_SIZES), len(numbers), p=list(_SIZES.values())) * random.uniform(
        0.75, 1.25, len(numbers)
    )
    requests = [
        seal(number, random.integers(2**32, size=int(size) // 4, dtype=np.uint32))
        for number, size in zip(numbers, sizes, strict=True)
    ]
    ledger.blocks[block] = Block.SENT
    replies = send(method, [wrap(request) for request in requests], random.random())
    for request, reply in zip(requests, replies, strict=True):
        ledger.outcomes[request[1]] = judge(request, reply, ledger)
    ledger.blocks[block] = Block.DONE


def run_caller() -> None:
    """Makes the calls of its own blocks. It ends when its standard input does, and so with its owner."""
    logging.getLogger("gpupool").setLevel(logging.ERROR)
    inverter, directory, calls, seed, blocks = pickle.load(sys.stdin.buffer)
    ledger = Loans(directory, calls)
    for block in blocks:
        if ledger.blocks[block] == Block.WAITING:
            while block >= ledger.gate[0]:
                if select.select([sys.stdin], [], [], 0.003)[0]:
                    return
            run_block(inverter.invert, block, seed, ledger)
    sys.stdin.buffer.read()

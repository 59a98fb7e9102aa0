"""`python job.py NAME` runs one of these jobs in the folder NAME. Never edit it: its digests are in those folders.

gpupool 0.1.0 wrote format_1/ and 0.2.0 wrote format_2/, each on Python 3.11 and with BROKEN=1.
"""

import abc
import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import logging
import os
import re
import sys
from os import environ
from pathlib import PurePosixPath
from random import choice
from typing import NamedTuple

import numpy as np
import stored_tools
from stored_tools import GUARD, UNSET, WEIGHTS

import gpupool


def checked(number):
    if "BROKEN" in os.environ and number == 2:
        raise ValueError("this item is left for a later run")
    return number


class Level(enum.IntEnum):
    TWICE = 2


class Span(NamedTuple):
    start: int
    stop: int = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    level: Level = Level.TWICE
    spans: list = dataclasses.field(default_factory=lambda: [Span(0)])


class Base(abc.ABC):
    __slots__ = ("offset",)

    def __init__(self):
        self.offset = 0

    @abc.abstractmethod
    def __call__(self, number): ...

    @staticmethod
    def first(values):
        return values[:1][0]


class WithClasses(Base):
    settings = Settings()

    def __init__(self):
        super().__init__()

    @property
    def factor(self):
        return int(self.settings.level) * self.span().stop

    @classmethod
    def span(cls):
        return cls.first(cls.settings.spans)

    def __call__(self, number):
        return checked(number) * self.factor + self.offset


TABLE = {"b": {"factor": 2, "tags": {"x", "y"}}, "a": [None, 1.5, b"\0", (1, frozenset("pq"))], 3: bytearray(2)}
TABLE["itself"] = TABLE
COUNTS = collections.Counter("aab"), collections.OrderedDict(z=0), collections.defaultdict(list, k=[0])
ARGUMENTS = argparse.Namespace(table=TABLE, offset=0)


def with_dicts():
    return lambda number: checked(number) * ARGUMENTS.table["b"]["factor"] + COUNTS[1]["z"] * len(TABLE)


class WithBatches:
    @gpupool.batched(max_batch=3, max_wait=0.001, length=lambda number: number)
    def __call__(self, numbers):
        return [self.double(checked(number)) for number in numbers]

    @gpupool.batched
    def double(self, numbers):
        return [2 * number for number in numbers]


IDENTITY = (  # a model whose output is its input, as bytes that no later onnx can change
    "08093a400a120a017812017922084964656e746974793a0012086964656e746974795a0f0a0178120a0a08080112040a0208"
    "01620f0a0179120a0a08080112040a02080142040a001012420e0a0a61692e6f6e6e782e6d6c1003"
)


def through_sessions(number):
    (same,) = session.run(None, {"x": np.array([checked(number)], np.float32)})
    (again,) = run(None, {"x": same})
    return int(again[0]) * counter.get("a")


def with_sessions():
    return through_sessions


LOG, PATTERN, FOLDER = logging.getLogger("stored"), re.compile(r"\d+"), PurePosixPath("a/b")
CONSTANTS = np.arange(4, dtype="<f4").reshape(2, 2), decimal.Decimal("2.0"), datetime.date(2020, 1, 2)
MULTIPLY = functools.partial(lambda factor, number: factor * number, 2)


@functools.lru_cache(4)
def parsed(text):
    return int(PATTERN.search(text)[0])


def through_libraries(number, default=None):
    LOG.debug("%s in %s, %s", CONSTANTS, FOLDER, environ.get("HOME", UNSET))
    return MULTIPLY(parsed(f"item {checked(number)}")) * choice([stored_tools.same(WEIGHTS["first"])])


def with_libraries():
    return through_libraries


def through_a_lock(number):
    with GUARD:
        return 2 * checked(number)


def with_a_lock():
    """0.1.0 could not send this, so it has no folder of format 1."""
    return through_a_lock


name = sys.argv[1]
if name == "sessions":
    pool = gpupool.shared(processes=1, devices="cpu")
    options = gpupool.SessionOptions(logid="stored")
    session = pool.session(bytes.fromhex(IDENTITY), options, ["CPUExecutionProvider"])
    run, counter = gpupool.options(session.run, timeout=60), pool.load(collections.Counter, "aab")
factory = {
    "classes": WithClasses,
    "dicts": with_dicts,
    "batched": WithBatches,
    "sessions": with_sessions,
    "libraries": with_libraries,
    "lock": with_a_lock,
}[name]
summary = gpupool.run_job(factory, [1, 2, 3], name, devices="cpu", processes=1, cpu_processes=1)
print(summary.skipped, summary.written, summary.failed)

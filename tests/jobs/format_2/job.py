"""A job whose factory is a script's class. Never edit it: its digest is in out/."""

import dataclasses
import enum
import os
from pathlib import Path
from typing import NamedTuple

import gpupool

WEIGHTS = Path("weights.txt")


class Mode(enum.Enum):
    PLAIN = 1


class Pair(NamedTuple):
    first: int
    second: int = 0


@dataclasses.dataclass
class Model:
    mode: Mode = Mode.PLAIN
    weight: int = dataclasses.field(default_factory=lambda: int(WEIGHTS.read_text()))

    @gpupool.batched(max_batch=4, length=len)
    def __call__(self, items):
        if "BROKEN" in os.environ and any(item["n"] == 2 for item in items):
            raise ValueError(f"{items[0]['text']}")
        return [list(Pair(self.weight, item["n"])) for item in items]


options = {"keep": ["lang"], "shapes": {"vector": 2}, "devices": "cpu", "processes": 1, "cpu_processes": 1}
summary = gpupool.run_job(Model, "shards", "out", postprocess="stored_steps:finish", **options)
print(summary.skipped, summary.written, summary.failed)

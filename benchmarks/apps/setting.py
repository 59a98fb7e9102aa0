"""How a server is to run. It travels in the environment, which reaches every process of the server."""

import json
import os
from dataclasses import asdict, dataclass

_VARIABLE = "BENCHMARK_SETTING"

# The simulated model of benchmarks.gathering: the most rows of a batch, and the time that any batch takes.
FLAT_BATCH, FLAT_SECONDS = 32, 0.010


@dataclass(frozen=True)
class Setting:
    variant: str = ""  # each app names its own
    workers: int = 1
    batch: int = 1
    wait_ms: int = 0
    decoder: str = ""  # only for benchmarks.generation
    # Only for the apps of the GPU benchmark:
    model_path: str = ""
    device: str = "cpu"
    graphs: bool | str = False

    @property
    def threads(self) -> int:
        return max(1, len(os.sched_getaffinity(0)) // self.workers)

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def current(cls) -> "Setting":
        return cls(**json.loads(os.environ[_VARIABLE]))

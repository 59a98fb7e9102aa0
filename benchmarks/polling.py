"""What polling before sleep gains a lone caller, and what it costs CPU-bound work.

Each load runs with polling and without, which a `sitecustomize` module turns off in all of the pool's processes.
"""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gpupool
from benchmarks import common
from benchmarks.common import CORES

_TURN_OFF = "import gpupool.wire.polling as polling; assert polling._LIVELY; polling._LIVELY = 0"
_SHORT_TASK = 10_000  # about 0.3 ms, so that waits are short enough to be polled for


class Model:
    def compute(self, size: int) -> int:
        return sum(range(size))


def rate(step: Callable[[], object], seconds: float) -> float:
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        steps += 1
    return steps / elapsed


def take_turns(model: Model, seconds: float) -> float:
    return rate(lambda: Model().compute(_SHORT_TASK) + model.compute(_SHORT_TASK), seconds)


def measure(site: str, seconds: float) -> dict[str, float]:
    os.environ["PYTHONPATH"] = site
    with gpupool.Pool(devices="cpu") as pool, ProcessPoolExecutor(CORES, common.SPAWN) as others:
        model, compute = pool.load(Model), partial(Model().compute, _SHORT_TASK)
        on_each_core = partial(others.map, take_turns, [model] * CORES)
        list(on_each_core([0.3] * CORES))
        rates = {
            "A lone caller's empty calls": rate(partial(model.compute, 0), seconds),
            "A map of CPU-bound items": 500 * rate(lambda: pool.map(model.compute, [_SHORT_TASK] * 500), seconds),
            "A caller on each core, computing between CPU-bound calls": sum(on_each_core([seconds] * CORES)),
        }
        bystanders = others.map(rate, [compute] * CORES, [seconds] * CORES)
        rates["A lone caller, with all cores busy"] = rate(partial(model.compute, 0), seconds)
        rates["The other programs that keep them busy"] = sum(bystanders)
    return rates


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="trials with polling, and as many without")
    parser.add_argument("--seconds", type=float, default=0.7, help="of each load in one trial")
    args = parser.parse_args(argv)
    with TemporaryDirectory() as plain, TemporaryDirectory() as patched:
        Path(patched, "sitecustomize.py").write_text(_TURN_OFF)
        trials = {site: partial(common.in_child, measure, site, args.seconds) for site in (plain, patched)}
        results = list(common.alternate(trials, args.rounds).values())
    rows = []
    for load in results[0][0]:
        on, off = (statistics.median(trial[load] for trial in each) for each in results)
        rows.append([load, f"{on:,.0f}", f"{off:,.0f}", f"{on / off:.2f}"])
    common.print_table(["Steps a second", "With polling", "Without", "Ratio"], rows)
    common.print_hardware()


if __name__ == "__main__":
    main()

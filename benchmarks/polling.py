"""What polling before sleep gains a lone caller, and what it costs CPU-bound work.

Two pools take short turns. In the second, a `sitecustomize` module turns polling off.
"""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gpupool
from benchmarks import common
from benchmarks.common import CORES

# Python only prints an error in `sitecustomize`, and both pools would then poll. So it must end the process.
_TURN_OFF = f"""
import os, sys, traceback
try:
    sys.path.insert(0, {str(common.ROOT)!r})
    from gpupool.protocol import channel
    assert channel._SHORT_WAITS_NEEDED
    channel._SHORT_WAITS_NEEDED = float("inf")
except Exception:
    traceback.print_exc()
    os._exit(1)
"""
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


def measure(pool: gpupool.Pool, model: Model, others: Executor, seconds: float) -> dict[str, float]:
    compute = partial(Model().compute, _SHORT_TASK)
    rates = {
        "A lone caller's empty calls": rate(partial(model.compute, 0), seconds),
        "A map of CPU-bound items": 500 * rate(lambda: pool.map(model.compute, [_SHORT_TASK] * 500), seconds),
        "A caller on each core, computing between CPU-bound calls": sum(
            others.map(take_turns, [model] * CORES, [seconds] * CORES)
        ),
    }
    bystanders = others.map(rate, [compute] * CORES, [seconds] * CORES)
    rates["A lone caller, with all cores busy"] = rate(partial(model.compute, 0), seconds)
    rates["The other programs that keep them busy"] = sum(bystanders)
    return rates


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="turns of each pool")
    parser.add_argument("--seconds", type=float, default=0.15, help="of each load in one turn")
    args = parser.parse_args(argv)
    with gpupool.Pool(devices="cpu") as polling, TemporaryDirectory() as site:
        Path(site, "sitecustomize.py").write_text(_TURN_OFF)
        os.environ["PYTHONPATH"] = site
        with gpupool.Pool(devices="cpu") as sleeping, ProcessPoolExecutor(CORES, common.SPAWN) as others:
            trials = {
                pool: partial(measure, pool, pool.load(Model), others, args.seconds) for pool in (polling, sleeping)
            }
            results = [each[1:] for each in common.alternate(trials, args.rounds + 1).values()]  # the first warms up
    rows = []
    for load in results[0][0]:
        on, off = (statistics.mean(trial[load] for trial in each) for each in results)
        rows.append([load, f"{on:,.0f}", f"{off:,.0f}", f"{on / off:.2f}"])
    common.print_table(["Steps a second", "With polling", "Without", "Ratio"], rows)
    common.print_hardware()


if __name__ == "__main__":
    main()

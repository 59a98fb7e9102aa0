"""The coordinator's CPU time for each call of a long queue, and of one ten times as long.

All the calls are submitted while the one worker is held up, and then they run. The time covers both.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

import gpupool
from benchmarks import common

MIXES = [
    "Plain calls",
    "Each with its own deadline, of 5 priorities, and an unload",
    "Each with its own pin",
    "Batched",
]
PLAIN, MIXED, PINNED, BATCHED = MIXES


class Model:
    def wait_for(self, gate: Path) -> None:
        while not gate.exists():
            time.sleep(0.01)

    def echo(self, value: int) -> int:
        return value

    @gpupool.batched(length=abs)
    def echo_all(self, values: list[int]) -> list[int]:
        return values


def method_for(mix: str, model: Any, number: int, held: ExitStack) -> Any:
    if mix == MIXED:
        return gpupool.options(model.echo, priority=number % 5 - 5, queue_timeout=3600 - number / 1000)
    if mix == PINNED:
        return held.enter_context(gpupool.pinned(model)).echo
    return model.echo_all if mix == BATCHED else model.echo


def seconds_a_call(mix: str, calls: int) -> float:
    with tempfile.TemporaryDirectory() as folder, gpupool.Pool(1, devices="cpu") as pool, ExitStack() as held:
        model, gate = pool.load(Model), Path(folder, "gate")
        coordinator = psutil.Process(pool.stats().coordinator_pid)
        gpupool.submit(model.wait_for, gate)
        before = sum(coordinator.cpu_times()[:2])
        futures = [gpupool.submit(method_for(mix, model, number, held), number % 100) for number in range(calls)]
        unloading = threading.Thread(target=pool.unload, args=[model])
        if mix == MIXED:
            unloading.start()
            held.callback(unloading.join)
            common.wait_until(lambda: not pool.stats().residents, 60)
        gate.touch()
        assert [future.result() for future in futures] == [number % 100 for number in range(calls)]
        return float(sum(coordinator.cpu_times()[:2]) - before) / calls


@contextmanager
def with_lengths(lengths: list[int]) -> Iterator[Callable[[str], list[float]]]:
    yield lambda mix: [seconds_a_call(mix, calls) for calls in lengths]


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--calls", type=int, default=8000, help="in the shorter queue")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    lengths = [args.calls, 10 * args.calls]
    with common.versions(args.baseline) as versions:
        for version in versions:
            with common.contender(with_lengths, lengths, version=version) as measure:
                rows = [[mix, *map(common.format_seconds, measure(mix))] for mix in MIXES]
            common.print_table([version.name, *(f"{calls:,} calls" for calls in lengths)], rows)
    common.print_hardware()


if __name__ == "__main__":
    main()

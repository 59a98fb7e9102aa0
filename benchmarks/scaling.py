"""What a pool costs to start and to keep, and how it scales with workers and calls."""

import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil

import gpupool
from benchmarks import callers, common, usage

DEVICE_SECONDS = 0.01
CALLERS = 64
_START = """
import time
started = time.perf_counter()
import {library}
import {module}
with {pool} as pool:
    assert pool.apply({module}.fabs, (-1,)) == 1
    print(time.perf_counter() - started)
"""


def time_start(library: str, pool: str, module: str) -> float:
    process = common.start_python(_START.format(library=library, pool=pool, module=module), stdout=subprocess.PIPE)
    output, _ = process.communicate(timeout=60)
    return float(output)


def compare_start(rounds: int) -> None:
    pools = {
        "multiprocessing": f"multiprocessing.get_context('spawn').Pool({common.CORES})",
        "gpupool": f"gpupool.Pool({common.CORES}, devices='cpu')",
    }
    rows = []
    for module in ("math", "numpy"):
        trials = {library: partial(time_start, library, pool, module) for library, pool in pools.items()}
        theirs, ours = map(statistics.median, common.alternate(trials, rounds).values())
        rows.append([f"A task from `{module}`", *map(common.format_seconds, (theirs, ours)), f"{ours / theirs:.2f}"])
    common.print_table(["From import to first result", "multiprocessing.Pool, spawn", "gpupool", "Ratio"], rows)


def measure_idle(seconds: float) -> None:
    array = common.floats(19_000_000)
    with gpupool.Pool(devices="cpu") as pool:
        pool.apply(abs, (-1,))
        coordinator = psutil.Process(pool.stats().coordinator_pid)
        processes = {psutil.Process(), *usage.family(coordinator.pid)}
        before = usage.shared_memory(processes)
        for result in pool.imap(common.echo, [array] * 16):
            if not np.array_equal(result, array):
                raise AssertionError("an echo returned the wrong result")
        after = usage.shared_memory(processes)
        ended = time.perf_counter()
        is_freed = common.wait_until(lambda: usage.shared_memory(processes) < before + 2**20, 20, 0.2)
        freed = f"{time.perf_counter() - ended:.1f} s" if is_freed else "not within 20 s"
        spent = usage.cpu_seconds(processes)
        time.sleep(seconds)
        spent = usage.cpu_seconds(processes) - spent
        rows = [
            ["CPU of the caller, coordinator and workers", f"{spent / seconds:.2%} of a core"],
            ["Coordinator's memory (RSS)", usage.format_bytes(coordinator.memory_info().rss)],
            ["Coordinator's memory (PSS)", usage.format_bytes(usage.pss([coordinator]))],
            ["Shared memory before the burst", usage.format_bytes(before)],
            ["Shared memory at its end", usage.format_bytes(after)],
            ["Given back after", freed],
            ["Shared memory after the rest", usage.format_bytes(usage.shared_memory(processes))],
        ]
    common.print_table([f"Idle for {seconds:g} s after a burst of 16 echoes of 19 MB", "gpupool"], rows)


def simulated_device(item: int) -> int:
    time.sleep(DEVICE_SECONDS)
    return item


def calls_per_second(workers: int, seconds: float) -> float:
    with gpupool.Pool(workers, devices="cpu") as pool:
        finished = []

        def call(item: int) -> int:
            result = pool.apply(simulated_device, (item,))
            finished.append(time.perf_counter())
            return result

        pool.map(simulated_device, range(4 * workers), chunksize=1)
        callers.from_threads(call, 0.5, CALLERS)  # so that every worker has imported this module
        opened = time.perf_counter() + 0.2  # once all the callers have started
        callers.from_threads(call, seconds + 0.2, CALLERS)
    return sum(opened <= moment < opened + seconds for moment in finished) / seconds


def scale_workers(sizes: Sequence[int], seconds: float) -> None:
    # A sleep overshoots, so linear is taken from a measured one.
    alone = 1 / common.median_seconds(partial(simulated_device, 0), 0, 0.3)
    rates = {workers: calls_per_second(workers, seconds) for workers in sizes}
    common.print_table(
        [f"Workers on a simulated 10 ms device, {CALLERS} callers", "Calls a second", "Of linear"],
        ([workers, f"{rate:,.0f}", f"{rate / (workers * alone):.1%}"] for workers, rate in rates.items()),
    )


class Echo:
    def run(self, item: int) -> int:
        return item


def measure_ceiling(seconds: float) -> None:
    """The coordinator's time includes its polling and ZeroMQ's thread, so the ceiling errs on the low side."""
    rows = []
    with gpupool.Pool(devices="cpu") as pool, ProcessPoolExecutor(2, common.SPAWN) as clients:
        coordinator, echo = [psutil.Process(pool.stats().coordinator_pid)], pool.load(Echo)
        list(clients.map(_load_echo, [echo] * 2, [0.5] * 2))
        loads: dict[str, Callable[[], object]] = {
            f"{CALLERS} asyncio tasks": partial(_load_echo, echo, seconds),
            f"{CALLERS} in each of 2 processes": lambda: list(clients.map(_load_echo, [echo] * 2, [seconds] * 2)),
        }
        for name, load in loads.items():
            calls, spent, started = pool.stats().completed, usage.cpu_seconds(coordinator), time.perf_counter()
            load()
            elapsed, spent = time.perf_counter() - started, usage.cpu_seconds(coordinator) - spent
            calls = pool.stats().completed - calls
            rows.append(
                [name, f"{calls / elapsed:,.0f}", common.format_seconds(spent / calls), f"{calls / spent:,.0f}"]
            )
    common.print_table(["Single calls from", "Calls a second", "Coordinator's CPU a call", "Ceiling on one core"], rows)


def _load_echo(echo: Echo, seconds: float) -> None:
    callers.from_tasks(partial(gpupool.acall, echo.run), seconds, CALLERS)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="starts of each pool")
    parser.add_argument("--idle", type=float, default=8, help="seconds of rest, once shared memory is given back")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32], help="pool sizes")
    parser.add_argument("--seconds", type=float, default=2.5, help="of each load")
    args = parser.parse_args(argv)
    compare_start(args.rounds)
    measure_idle(args.idle)
    scale_workers(args.workers, args.seconds)
    measure_ceiling(args.seconds)
    common.print_hardware()


if __name__ == "__main__":
    main()

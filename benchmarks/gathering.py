"""How full batches get on a SIMULATED device, where a batch takes 10 ms whatever its size. No GPU is used.

That is how a small model behaves on a GPU. gpupool is given no wait.

First, over HTTP with wrk (`apt-get install wrk`): each connection sends its next request as soon as it has an answer.
mosec is run with several waits, and its best is taken for each number of connections. At the ideal rate, every
connection is in every batch, and no time passes between batches.

Second, calls that arrive at random, whatever has been answered. Waiting for those would only add to their latency.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import gpupool
from benchmarks import common
from benchmarks.apps.flat_asgi import Flat
from benchmarks.apps.setting import FLAT_BATCH, FLAT_SECONDS, Setting
from benchmarks.servers import CHECKED, Server, Traffic, serve, take_turns
from benchmarks.serving import COMMANDS

GPUPOOL = COMMANDS["gpupool"].replace("apps.asgi", "apps.flat_asgi").split()
MOSEC = COMMANDS["mosec"].replace("mosec_server", "flat_mosec").split()


def check_echo(position: int, reply: bytes) -> None:
    if int(reply) != position:
        raise AssertionError(f"request {position} got {reply!r}")


def compare_loops(
    versions: Sequence[common.Version], waits: Sequence[int], connections: Sequence[int], seconds: int, rounds: int
) -> None:
    def rates(server: Server) -> list[float]:
        return [server.load(seconds, count).rate for count in connections]

    traffic = Traffic([b"%d" % number for number in range(CHECKED)], check_echo, "/echo")
    ours = {each.name: serve([*GPUPOOL, "--app-dir", str(each.folder)], Setting(), traffic) for each in versions}
    theirs = {wait: serve(MOSEC, Setting(wait_ms=wait), traffic) for wait in waits}
    trials = take_turns({**ours, **theirs}, rates, rounds)
    rows = []
    for place, count in enumerate(connections):
        rate = {key: statistics.median(trial[place] for trial in each) for key, each in trials.items()}
        ideal, best = min(count, FLAT_BATCH) / FLAT_SECONDS, max(waits, key=rate.__getitem__)
        mosec = f"{rate[best]:,.0f} (wait {best} ms)"
        for name in ours:
            rows.append([count, name, f"{rate[name]:,.0f}", f"{rate[name] / ideal:.0%}", mosec])
            rows[-1].append(f"{rate[name] / rate[best]:.2f}")
    header = ["Connections (simulated device)", "Server", "Requests a second", "Of the ideal", "mosec's best", "Ratio"]
    common.print_table(header, rows)


@contextmanager
def random_caller() -> Iterator[Callable[[float, float], float]]:
    draw = random.Random(0)  # every version gets the same arrivals

    async def timed_call(number: int) -> float:
        started = time.perf_counter()
        check_echo(number, await gpupool.acall(model.echo, b"%d" % number))
        return time.perf_counter() - started

    async def mean_latency(rate: float, seconds: float) -> float:
        calls, due = [], time.perf_counter()
        for number in range(int(rate * seconds)):
            due += draw.expovariate(rate)
            await asyncio.sleep(due - time.perf_counter())
            calls.append(asyncio.create_task(timed_call(number)))
        return statistics.mean(await asyncio.gather(*calls))

    with gpupool.Pool(1, devices="cpu") as pool:
        model = pool.load(Flat)
        yield lambda *load: asyncio.run(mean_latency(*load))


def compare_random(versions: Sequence[common.Version], rates: Sequence[int], seconds: int, rounds: int) -> None:
    rows = []
    with ExitStack() as stack:
        turns = {each.name: stack.enter_context(common.contender(random_caller, version=each)) for each in versions}
        for rate in rates:
            trials = common.alternate({name: partial(turn, rate, seconds) for name, turn in turns.items()}, rounds)
            first, *others = map(statistics.median, trials.values())
            compared = [f"{common.format_seconds(other)} ({first / other:.2f})" for other in others]
            rows.append([f"{rate:,}", common.format_seconds(first), *compared])
    common.print_table(["Random calls a second (simulated device)", *(f"Mean latency, {name}" for name in turns)], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--connections", type=int, nargs="*", default=[1, 8, 24, 48], help="that loop")
    parser.add_argument("--waits", type=int, nargs="+", default=[1, 2, 3, 5], help="for mosec, in milliseconds")
    parser.add_argument("--rates", type=int, nargs="*", default=[30, 100, 300, 1000], help="of random calls a second")
    parser.add_argument("--seconds", type=int, default=2, help="of load in one trial")
    parser.add_argument("--rounds", type=int, default=3, help="trials of each load")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    with common.versions(args.baseline) as versions:
        if args.connections:
            compare_loops(versions, args.waits, args.connections, args.seconds, args.rounds)
        if args.rates:
            compare_random(versions, args.rates, args.seconds, args.rounds)
    common.print_hardware("uvicorn", "mosec")


if __name__ == "__main__":
    main()

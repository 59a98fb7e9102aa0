"""An empty call after rests of several lengths, and the time from import to the first result, with one worker.

In a tight loop the caches are warm and the pool polls. Between a web server's requests neither is so.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from benchmarks import common
from benchmarks.peers import GpuPool, Peer, Settings, StandardPool

RESTS = {"In a loop": 0.0, "After 2 ms": 0.002, "After 20 ms": 0.02}
START = "From import to first result"
_STARTS = {
    GpuPool: "import gpupool; pool = gpupool.Pool(1, devices='cpu')",
    StandardPool: "import multiprocessing; pool = multiprocessing.get_context('spawn').Pool(1)",
}


def seconds_to_start(kind: type[Peer]) -> float:
    program = (
        f"import time; began = time.perf_counter(); {_STARTS[kind]}; "
        "assert pool.apply(abs, (-1,)) == 1; print(time.perf_counter() - began); pool.terminate()"
    )
    return float(common.start_python(program, stdout=subprocess.PIPE, cwd=sys.prefix).communicate()[0])


@contextmanager
def with_pool(kind: type[Peer], duration: float) -> Iterator[Callable[[], dict[str, float]]]:
    def turn() -> dict[str, float]:
        call = partial(peer.call, abs, -1)
        times = {name: common.median_seconds(call, 1, duration, rest) for name, rest in RESTS.items()}
        return times | {START: seconds_to_start(kind)}

    with closing(kind(Settings())) as peer:
        yield turn


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="turns of each pool")
    parser.add_argument("--seconds", type=float, default=0.25, help="for one figure in one turn")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    with common.versions(args.baseline) as versions:
        pools = {each.name: common.contender(with_pool, GpuPool, args.seconds, version=each) for each in versions}
        pools[StandardPool.name] = common.contender(with_pool, StandardPool, args.seconds)
        turns = common.take_turns(pools, args.rounds)

    def row(key: str) -> list[str]:
        ours, *others = (statistics.median(turn[key] for turn in each) for each in turns.values())
        cells = [f"{common.format_seconds(other)} ({ours / other:.2f})" for other in others]
        return [key, common.format_seconds(ours), *cells]

    common.print_table(["", *turns], map(row, [*RESTS, START]))
    print("In brackets: gpupool's time as a share of the other's.\n")
    common.print_hardware()


if __name__ == "__main__":
    main()

"""What a call costs: float32 arrays sent to a function that returns them, in gpupool and its peers."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.common import echo, floats, format_seconds, median_seconds
from benchmarks.peers import GpuPool, Loky, Mpire, Peer, RayActors, Settings, StandardPool, require_only_loopback

IMAGE = 3 * 224 * 224 * 4
BATCH = 32 * IMAGE
TABLE_SIZES = {16: "16 B", IMAGE: "602 KB", BATCH: "19 MB"}
PLOT_SIZES = sorted({*TABLE_SIZES, 1_000, 16_000, 100_000, 3_000_000})
REST = 0.02
SINGLY, CHUNKED = SMALL_TASKS = "submitted singly", "in a chunked map"

# Seconds for one round trip of each size, with the rest before it, and for one small task sent in each way.
Key = tuple[int, float] | str
Costs = dict[Key, float]


def submit_singly(peer: Peer, items: Sequence[object]) -> list[object]:
    """Makes one call for each item, and then waits for them all. A map would let gpupool choose larger chunks."""
    return [wait() for wait in [peer.start(echo, item) for item in items]]


def measure_peer(kind: type[Peer], workers: int, sizes: Sequence[int], tasks: int, duration: float) -> Costs:
    costs: Costs = {}
    items = list(floats(16 * tasks).reshape(tasks, 4))
    with closing(kind(Settings(workers))) as peer:
        peer.map(echo, items[:500], 1)  # some pools start their workers on first use
        for size in sizes:
            array = floats(size)
            for rest in (REST, 0) if size in TABLE_SIZES else (REST,):
                costs[size, rest] = median_seconds(partial(peer.call, echo, array), array, duration, rest)
        costs[SINGLY] = median_seconds(partial(submit_singly, peer, items), items, duration) / tasks
        costs[CHUNKED] = median_seconds(partial(peer.map, echo, items, None), items, duration) / tasks
    return costs


def best_medians(rounds: dict[tuple[str, int], list[Costs]]) -> dict[str, Costs]:
    best: dict[str, Costs] = {}
    for (name, _), results in rounds.items():
        costs = best.setdefault(name, {})
        for key in results[0]:
            costs[key] = min(costs.get(key, np.inf), statistics.median(result[key] for result in results))
    return best


def print_peers(costs: dict[str, Costs]) -> None:
    def cell(name: str, key: Key) -> str:
        cost = costs[name][key]
        figure = f"{1 / cost:,.0f}" if key in SMALL_TASKS else format_seconds(cost)
        return figure if name == GpuPool.name else f"{figure} ({cost / costs[GpuPool.name][key]:.2f}x)"

    def table(header: list[str], keys: list[Key]) -> None:
        common.print_table(header, ([name, *(cell(name, key) for key in keys)] for name in costs))

    table(
        [f"Round trip after {REST * 1000:g} ms of rest", *TABLE_SIZES.values()], [(size, REST) for size in TABLE_SIZES]
    )
    table(
        ["In a loop", *TABLE_SIZES.values(), *(f"Small tasks/s, {name}" for name in SMALL_TASKS)],
        [*((size, 0) for size in TABLE_SIZES), *SMALL_TASKS],
    )
    print(
        "In brackets: how many times as fast gpupool is. Chunks are gpupool's default, and for the others "
        "multiprocessing.Pool's default of four chunks a worker.\n"
    )


def plot(costs: dict[str, Costs], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, cost in costs.items():
        width = 2.5 if name == GpuPool.name else 1.2
        axes.loglog(PLOT_SIZES, [cost[size, REST] for size in PLOT_SIZES], marker=".", linewidth=width, label=name)
    axes.set(xlabel="Array size", ylabel="Round trip after a rest (median)")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_major_formatter(EngFormatter("s"))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="trials of each pool")
    parser.add_argument("--seconds", type=float, default=0.15, help="for one figure in one trial")
    parser.add_argument("--tasks", type=int, default=3000, help="small tasks in one map")
    parser.add_argument("--ray", action="store_true", help="add Ray; needs a network namespace with only loopback")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw cost against size, as an SVG file")
    args = parser.parse_args(argv)
    kinds: list[type[Peer]] = [GpuPool, StandardPool, Loky, Mpire]
    if args.ray:
        require_only_loopback()
        kinds.append(RayActors)
    sizes = PLOT_SIZES if args.plot else list(TABLE_SIZES)
    trials = {
        (kind.name, workers): partial(common.in_child, measure_peer, kind, workers, sizes, args.tasks, args.seconds)
        for workers in sorted({1, common.CORES})
        for kind in kinds
    }
    costs = best_medians(common.alternate(trials, args.rounds))
    print_peers(costs)
    common.print_hardware("loky", "mpire", *(["ray"] if args.ray else []))
    if args.plot:
        plot(costs, args.plot)


if __name__ == "__main__":
    main()

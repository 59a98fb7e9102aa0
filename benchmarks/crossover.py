"""Where shared memory starts to beat sending an array inside the message.

Size alone chooses the path, so each is measured on its own side of INLINE_LIMIT, and a straight line through
its medians estimates it on the other side. The limit is right if the two lines meet near it.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import gpupool
from benchmarks import common
from benchmarks.common import echo, floats, format_seconds, median_seconds
from gpupool.values.pickling import INLINE_LIMIT

INLINE_SIZES = [*(INLINE_LIMIT * eighths // 8 for eighths in (1, 2, 4, 6)), INLINE_LIMIT - 4]
SHARED_SIZES = [INLINE_LIMIT * halves // 2 for halves in (2, 3, 4, 6, 8)]
SIZES = INLINE_SIZES + SHARED_SIZES
MAP_LENGTH = 200


def single_call(pool: gpupool.Pool, size: int, duration: float) -> float:
    array = floats(size)
    return median_seconds(partial(pool.apply, echo, (array,)), array, duration)


def item_of_map(pool: gpupool.Pool, size: int, duration: float) -> float:
    arrays = [floats(size)] * MAP_LENGTH
    return median_seconds(partial(pool.map, echo, arrays), arrays, duration) / MAP_LENGTH


def report(title: str, costs: dict[int, float]) -> None:
    inline, shared = (
        statistics.linear_regression(sizes, [costs[size] for size in sizes]) for sizes in (INLINE_SIZES, SHARED_SIZES)
    )
    rows = []
    for size, cost in costs.items():
        if size < INLINE_LIMIT:
            other = shared.intercept + shared.slope * size
            cells = format_seconds(cost), f"*{format_seconds(other)}*", f"{cost / other:.2f}"
        else:
            other = inline.intercept + inline.slope * size
            cells = f"*{format_seconds(other)}*", format_seconds(cost), f"{other / cost:.2f}"
        rows.append([f"{size:,} B", *cells])
    common.print_table([title, "Inline", "Shared memory", "Inline / shared"], rows)

    meeting = "never meet"
    if inline.slope > shared.slope and shared.intercept > inline.intercept:
        meeting = f"meet at {(shared.intercept - inline.intercept) / (inline.slope - shared.slope) / 1024:.0f} KiB"
    print(
        f"Italics are estimates. A KiB costs {inline.slope * 1024e6:.2f} µs inline and {shared.slope * 1024e6:.2f} µs "
        f"in shared memory. The lines {meeting}; the limit is {INLINE_LIMIT // 1024} KiB.\n"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="trials of each size")
    parser.add_argument("--seconds", type=float, default=0.15, help="for one trial")
    args = parser.parse_args(argv)
    with gpupool.Pool(1, devices="cpu") as pool:
        for title, measure in (("Round trip of one call", single_call), ("One item of a map", item_of_map)):
            trials: dict[int, Callable[[], float]] = {
                size: partial(measure, pool, size, args.seconds) for size in SIZES
            }
            results = common.alternate(trials, args.rounds)
            report(title, {size: statistics.median(costs) for size, costs in results.items()})
    common.print_hardware()


if __name__ == "__main__":
    main()

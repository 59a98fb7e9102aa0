"""Peak memory of all of a program's processes, at one amount of work and at ten times that, under a cap.

In each program one side is slower than the other, so that work piles up wherever nothing bounds it.
It exits with 1 if a peak is over the cap.
"""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpupool
from benchmarks import cap, common, usage

_PAUSE = 0.002  # for each megabyte


def slow_length(array: NDArray[Any]) -> int:
    time.sleep(_PAUSE * array.nbytes / 1e6)
    return len(array)


def filled(size: int, number: int) -> NDArray[np.int32]:
    return np.full(size // 4, number, np.int32)


def row_maker(folder: Path, size: int) -> Callable[[int], Any]:
    cap.obey(folder)
    return lambda number: {"mask": filled(size, number)}


def submit(folder: Path, items: int, size: int) -> bool:
    """Large arguments, made faster than the workers take them."""
    array = np.ones(size, np.uint8)
    with gpupool.Pool(2, cap.obey, [folder], devices="cpu") as pool:
        futures = [pool.submit(slow_length, array) for _ in range(items)]
        return all(future.result() == size for future in futures)


def imap(folder: Path, items: int, size: int) -> bool:
    """Large results in chunks of 64, made faster than they are read."""
    with gpupool.Pool(2, cap.obey, [folder], devices="cpu") as pool:
        results = pool.imap(partial(filled, size), range(items), chunksize=64)
        return [result[-1] for result in results if slow_length(result)] == list(range(items))


def job(folder: Path, items: int, size: int) -> bool:
    """Large rows, made faster than they are written."""
    summary = gpupool.run_job(
        partial(row_maker, folder, size), range(items), folder / "out", devices="cpu", processes=2
    )
    if summary.failed:
        print(summary.errors.read_text()[:1000], file=sys.stderr)
    return summary.written == items


def run_program(program: Callable[[Path, int, int], bool], folder: Path, items: int, size: int) -> None:
    cap.obey(folder)
    if not program(folder, items, size):
        raise AssertionError(f"{program.__name__} gave wrong results")


def peak_of(program: Callable[[Path, int, int], bool], items: int, size: int, limit: int) -> tuple[int, float]:
    with TemporaryDirectory() as folder, cap.Cap(Path(folder), limit) as watched:
        started = time.monotonic()
        common.in_child(run_program, program, Path(folder), items, size)
    return watched.peak, time.monotonic() - started


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--items", type=int, default=200, help="in the smaller run")
    parser.add_argument("--bytes", type=int, default=2_000_000, help="in each argument, result or row")
    parser.add_argument("--cap", type=int, default=1024, help="MiB for all the processes together")
    args = parser.parse_args(argv)
    counts, limit = (args.items, 10 * args.items), args.cap << 20
    runs = {each.__name__: [peak_of(each, n, args.bytes, limit) for n in counts] for each in (submit, imap, job)}
    common.print_table(
        ["Peak memory", *(f"{n:,} items, {usage.format_bytes(n * args.bytes)}" for n in counts)],
        (
            [f"`{name}`", *(f"{usage.format_bytes(peak)}, {seconds:.0f} s" for peak, seconds in pair)]
            for name, pair in runs.items()
        ),
    )
    print(f"Under a cap of {usage.format_bytes(limit)}, with 2 workers.\n")
    common.print_hardware()
    if over := [name for name, pair in runs.items() if max(pair)[0] > limit]:
        sys.exit(f"FAILED: over the cap: {', '.join(over)}")


if __name__ == "__main__":
    from benchmarks import memory  # so that workers find its functions by name

    memory.main()

"""How busy a SIMULATED GPU stays behind a real session, beside a plain loop in one process. No real GPU is used.

ONNX Runtime's real CUDA provider runs on the tests' emulated device, which takes the same time for every batch. It
needs gcc and the onnxruntime-gpu wheel, as in the .venv-gpu-wheel that scripts/test-cuda sets up. The host's work is
real. A copy to the device takes no simulated time, but a core makes it while the batch's time runs. From pageable
memory it is first copied once more, as a real driver does.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx.parser

import gpupool
from benchmarks import callers, common
from tests.emulator import Emulator, build

CUDA = "CUDAExecutionProvider"
BATCH, CALLERS = 32, 64
IMAGE = (3, 224, 224)
LOOP = "Plain loop"
BATCHES = f"Batches of {BATCH} images"
FROM_THREADS, FROM_TASKS = (f"Single images, {CALLERS} {kind}" for kind in ("threads", "asyncio tasks"))
STACKED = "Single images, stacked by hand"

# One kernel, whose real work fits within its simulated time: it returns the last 896 values of each image.
MODEL = """
    <ir_version: 8, opset_import: ["": 17]>
    corner (float[batch, 3, 224, 224] image) => (float[batch, 1, 4, 224] values) {
        starts = Constant<value = int64[2] {2, 220}>()
        ends = Constant<value = int64[2] {3, 224}>()
        axes = Constant<value = int64[2] {1, 2}>()
        values = Slice(image, starts, ends, axes)
    }
"""

Load = Callable[[float], int]  # works for that many seconds, and returns how many images were answered


class Images:
    """Different images, more than fit in a cache, given singly or in batches. Each number names a feed."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._arrays = list(np.random.default_rng(0).random((4 * BATCH // rows, rows, *IMAGE), np.float32))
        self._answers = [array.reshape(rows, -1)[:, -896:].tobytes() for array in self._arrays]

    def feed(self, number: int) -> dict[str, common.Floats]:
        return {"image": self._arrays[number % len(self._arrays)]}

    def check(self, number: int, outputs: Sequence[common.Floats]) -> int:
        if outputs[0].tobytes() != self._answers[number % len(self._answers)]:
            raise AssertionError(f"feed {number} got a wrong answer")
        return number


def map_batches(run_all: Callable[[Iterator[Any]], Iterator[Any]], images: Images, seconds: float) -> int:
    feeds = map(images.feed, callers.numbers_for(seconds))
    return images.rows * len([images.check(number, outputs) for number, outputs in enumerate(run_all(feeds))])


def take_turn(loads: dict[str, Load], emulator: Emulator, name: str, seconds: float) -> list[float]:
    """The busy share, the images in a run, and the images a second. Rows that only fill a bucket do not count."""
    emulator.forget()
    started = time.perf_counter()
    images = loads[name](seconds)
    elapsed = time.perf_counter() - started
    if errors := emulator.errors():
        raise AssertionError(f"CUDA calls failed with {errors}")
    runs = np.array([event.details[:2] for event in emulator.events("compute")], float)  # each one's start and end
    edge = len(runs) // 10  # while the load rises and falls
    starts, ends = runs[edge : len(runs) - edge].T
    return [(ends - starts).sum() / (ends[-1] - starts[0]), images / len(runs), images / elapsed]


@contextmanager
def in_process(emulator: Emulator) -> Iterator[Callable[[str, float], list[float]]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    run = partial(onnxruntime.InferenceSession(model, options, [CUDA], enable_fallback=False).run, None)
    singles, stacked = Images(1), np.empty((BATCH, *IMAGE), np.float32)

    def stack_by_hand(seconds: float) -> int:
        answered = 0
        for _ in callers.numbers_for(seconds):
            numbers = range(answered, answered + BATCH)
            np.concatenate([singles.feed(number)["image"] for number in numbers], out=stacked)
            for number, row in zip(numbers, run({"image": stacked})[0], strict=True):
                singles.check(number, [row])
            answered += BATCH
        return answered

    loads: dict[str, Load] = {BATCHES: partial(map_batches, partial(map, run), Images(BATCH)), STACKED: stack_by_hand}
    yield partial(take_turn, loads, emulator)


@contextmanager
def in_pool(emulator: Emulator) -> Iterator[Callable[[str, float], list[float]]]:
    singles = Images(1)
    model = onnx.parser.parse_model(MODEL).SerializeToString()

    def call(number: int) -> int:
        return singles.check(number, batching.run(None, singles.feed(number)))

    async def acall(number: int) -> int:
        return singles.check(number, await gpupool.acall(batching.run, None, singles.feed(number)))

    with gpupool.Pool(1, devices="cuda", threads=1) as pool:
        plain, batching = pool.session(model), pool.session(model, batching=gpupool.Batching(BATCH))
        loads: dict[str, Load] = {
            BATCHES: partial(map_batches, plain.map, Images(BATCH)),
            FROM_THREADS: partial(callers.from_threads, call, callers=CALLERS),
            FROM_TASKS: partial(callers.from_tasks, acall, callers=CALLERS),
        }
        yield partial(take_turn, loads, emulator)


def compare(versions: Sequence[common.Version], milliseconds: float, seconds: float, rounds: int) -> None:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        # The contenders' processes inherit the device. They take turns, so one log serves them all.
        emulator = Emulator(build.libraries(), Path(folder))
        os.environ.update(emulator.env(kernel_us=milliseconds * 1000))
        loop = stack.enter_context(common.contender(in_process, emulator))
        pools = {each.name: stack.enter_context(common.contender(in_pool, emulator, version=each)) for each in versions}
        turns = {(load, name): turn for load in (BATCHES, FROM_THREADS, FROM_TASKS) for name, turn in pools.items()}
        turns = {(BATCHES, LOOP): loop, **turns, (STACKED, LOOP): loop}
        trials = {key: partial(turn, key[0], seconds) for key, turn in turns.items()}
        common.alternate(trials, 1)  # so that buffers have grown, and batching has been proved
        medians = {key: np.median(each, axis=0) for key, each in common.alternate(trials, rounds).items()}
    common.print_table(
        [f"Simulated GPU, {milliseconds:g} ms a batch", "Through", "Busy", "Images a batch", "Images a second"],
        ([*key, f"{busy:.1%}", f"{rows:.1f}", f"{rate:,.0f}"] for key, (busy, rows, rate) in medians.items()),
    )
    print(f"The device is simulated. Always busy with full batches, it would do {BATCH / milliseconds * 1e3:,.0f}.\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--milliseconds", type=float, default=4.0, help="that the device takes for a batch")
    parser.add_argument("--seconds", type=float, default=1.0, help="of one turn")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each load")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    if build.cuda_provider() is None:
        sys.exit("This needs the onnxruntime-gpu wheel. Use the .venv-gpu-wheel that scripts/test-cuda sets up.")
    with common.versions(args.baseline) as versions:
        compare(versions, args.milliseconds, args.seconds, args.rounds)
    common.print_hardware("onnxruntime-gpu")


if __name__ == "__main__":
    main()

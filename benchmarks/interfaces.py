"""Every way to call a pool, beside the standard library, with four kinds of value. The worst gap comes first."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

import gpupool
from benchmarks import common
from benchmarks.common import echo

THREADS, TASKS = 8, 32
PEER = "Standard library"
LARGE_ITEMS = 32  # in one pass

Send = Callable[[list[Any]], list[Any]]  # has every item echoed, and returns them in order


def make_array(number: int, length: int) -> common.Floats:
    return np.arange(number, number + length, dtype=np.float32)


def make_text(number: int, length: int) -> str:
    return (f"Café {number} opens at nine. " * (length // 20 + 1))[:length]


def make_dict(number: int, length: int) -> dict[str, Any]:
    return {f"field {at}": (number, at / 7, f"value {at}")[at % 3] for at in range(length)}


def make_boxes(number: int, length: int) -> list[dict[str, Any]]:
    return [{"box": [number, at, at + 40, at + 90], "score": 1 / (at + 2), "label": "cat"} for at in range(length)]


class Value(NamedTuple):
    title: str
    make: Callable[[int, int], Any]
    length: int
    is_large: bool


VALUES = [
    Value("an array of 256 B", make_array, 64, False),
    Value("an array of 400 KB", make_array, 100_000, True),
    Value("text of 60 characters", make_text, 60, False),
    Value("text of 100,000 characters", make_text, 100_000, True),
    Value("a dict of 6", make_dict, 6, False),
    Value("a dict of 1,000", make_dict, 1000, True),
    Value("3 boxes", make_boxes, 3, False),
    Value("300 boxes", make_boxes, 300, True),
]


@lru_cache(1)
def make_items(value: Value, count: int) -> list[Any]:
    """They all differ, so that pickle cannot share them, and a wrong order shows."""
    return [value.make(number, value.length) for number in range(count)]


def is_same(one: Any, other: Any) -> bool:
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


class Echo:
    def __call__(self, item: Any) -> Any:
        return item

    def stream(self, value: Value, count: int) -> Iterator[Any]:
        yield from make_items(value, count)


def identity_model(element: str) -> bytes:
    import onnx.parser

    text = f'<ir_version: 8, opset_import: ["": 17]> g ({element}[n] x) => ({element}[n] y) {{ y = Identity(x) }}'
    return bytes(onnx.parser.parse_model(text).SerializeToString())


@cache
def plain_session(element: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(identity_model(element), options, ["CPUExecutionProvider"])


def run_plainly(element: str, feed: dict[str, Any]) -> Any:
    return plain_session(element).run(None, feed)


def through_model(run: Callable[[str, dict[str, Any]], Any], item: Any) -> Any:
    if isinstance(item, str):
        return run("string", {"x": np.array([item], object)})[0][0]
    return run("float", {"x": item})[0]


def from_threads(call: Callable[[Any], Any], threads: Executor, items: list[Any]) -> list[Any]:
    shares = list(threads.map(lambda first: [call(item) for item in items[first::THREADS]], range(THREADS)))
    return [shares[at % THREADS][at // THREADS] for at in range(len(items))]


def from_tasks(call: Callable[[Any], Awaitable[Any]], runner: asyncio.Runner, items: list[Any]) -> list[Any]:
    results: list[Any] = [None] * len(items)
    waiting = enumerate(items)

    async def call_in_turn() -> None:
        for position, item in waiting:
            results[position] = await call(item)

    async def call_from_all() -> None:
        await asyncio.gather(*(call_in_turn() for _ in range(TASKS)))

    runner.run(call_from_all())
    return results


def like_the_standard_library(pool: Any, executor: Executor, workers: int) -> dict[str, Send]:
    """The interfaces for which both sides run the same code."""
    return {
        "map": partial(pool.map, echo),
        "apply": lambda items: [pool.apply(echo, (item,)) for item in items],
        "submit": lambda items: [future.result() for future in [executor.submit(echo, item) for item in items]],
        "executor-map": lambda items: list(executor.map(echo, items, chunksize=-(-len(items) // (4 * workers)))),
    }


def time_passes(senders: dict[str, Any], interface: str, value: Value, count: int, seconds: float) -> float:
    """Items a second, over whole passes for about `seconds`. Results are checked while the clock is stopped."""
    items = make_items(value, count)
    send = partial(senders[interface], *((value, count) if interface == "stream" else (items,)))
    passes, elapsed = 0, 0.0
    while not passes or elapsed < seconds:
        started = time.perf_counter()
        results = send()
        passes, elapsed = passes + 1, elapsed + time.perf_counter() - started
        if len(results) != count or not all(map(is_same, items, results)):
            raise AssertionError(f"{interface} returned a wrong result for {value.title}")
    return passes * count / elapsed


@contextmanager
def with_gpupool(workers: int) -> Iterator[Callable[..., float]]:
    with (
        gpupool.Pool(workers, devices="cpu", threads=1) as pool,
        gpupool.Executor(workers, devices="cpu") as executor,
        ThreadPoolExecutor(THREADS) as threads,
        asyncio.Runner() as runner,
    ):
        resident = pool.load(Echo)
        sessions = {element: pool.session(identity_model(element)) for element in ("float", "string")}
        run = partial(through_model, lambda element, feed: sessions[element].run(None, feed))
        senders = {
            "threads": partial(from_threads, resident, threads),
            "run": partial(from_threads, run, threads),
            "acall": partial(from_tasks, partial(gpupool.acall, resident), runner),
            "stream": lambda value, count: list(resident.stream(value, count)),
        }
        yield partial(time_passes, senders | like_the_standard_library(pool, executor, workers))


def produce(pipe: Any) -> None:
    for value, count in iter(pipe.recv, None):
        for item in make_items(value, count):
            pipe.send(item)


@contextmanager
def with_standard_library(workers: int) -> Iterator[Callable[..., float]]:
    def acall(item: Any) -> Awaitable[Any]:
        future = asyncio.get_running_loop().create_future()
        settle = partial(partial, future.get_loop().call_soon_threadsafe)
        pool.apply_async(echo, (item,), {}, settle(future.set_result), settle(future.set_exception))
        return future

    def stream(value: Value, count: int) -> list[Any]:
        pipe.send((value, count))
        return [pipe.recv() for _ in range(count)]

    pipe, far_end = common.SPAWN.Pipe()
    with (
        common.SPAWN.Pool(workers) as pool,
        ProcessPoolExecutor(workers, common.SPAWN) as executor,
        ProcessPoolExecutor(1, common.SPAWN) as producer,
        ThreadPoolExecutor(THREADS) as threads,
        asyncio.Runner() as runner,
    ):
        producer.submit(produce, far_end)
        senders = {
            "threads": partial(from_threads, lambda item: pool.apply(echo, (item,)), threads),
            "run": partial(from_threads, partial(through_model, lambda *args: pool.apply(run_plainly, args)), threads),
            "acall": partial(from_tasks, acall, runner),
            "stream": stream,
        }
        try:
            yield partial(time_passes, senders | like_the_standard_library(pool, executor, workers))
        finally:
            pipe.send(None)


class Interface(NamedTuple):
    title: str
    small_items: int  # in one pass


INTERFACES = {
    "map": Interface("`Pool.map`", 4000),
    "apply": Interface("`Pool.apply`", 100),
    "submit": Interface("`Executor.submit`", 300),
    "executor-map": Interface("`Executor.map`, chunked", 4000),
    "threads": Interface(f"A handle, from {THREADS} threads", 240),
    "run": Interface(f"`session.run`, from {THREADS} threads", 240),
    "acall": Interface(f"`acall`, from {TASKS} tasks", 320),
    "stream": Interface("A stream", 200),
}


def measure(
    turns: dict[tuple[str, int], Callable[..., float]], name: str, value: Value, seconds: float, rounds: int
) -> dict[str, float]:
    """Each contender's best median rate."""
    count = LARGE_ITEMS if value.is_large else INTERFACES[name].small_items
    trials = {key: partial(turn, name, value, count) for key, turn in turns.items()}
    for trial in trials.values():
        trial(0)  # one pass, to warm up
    best: dict[str, float] = {}
    for (contender, _), rates in common.alternate({k: partial(t, seconds) for k, t in trials.items()}, rounds).items():
        best[contender] = max(best.get(contender, 0), statistics.median(rates))
    return best


def print_rates(rates: dict[tuple[str, Value], dict[str, float]], others: Sequence[str]) -> None:
    def lead_over(found: dict[str, float], other: str) -> float:
        return found[common.CURRENT.name] / found[other]

    def cell(found: dict[str, float], other: str) -> str:
        return f"{found[other]:,.0f} ({lead_over(found, other):.2f}x)"

    worst_first = sorted(rates.items(), key=lambda pair: min(lead_over(pair[1], other) for other in others))
    common.print_table(
        ["Items a second", "Value", common.CURRENT.name, *others],
        (
            [INTERFACES[name].title, value.title, f"{found[common.CURRENT.name]:,.0f}"]
            + [cell(found, other) for other in others]
            for (name, value), found in worst_first
        ),
    )
    print("In brackets: how many times as fast gpupool is.\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES), help="to time")
    parser.add_argument("--workers", type=int, nargs="+", default=sorted({1, common.CORES}), help="counts to try")
    parser.add_argument("--seconds", type=float, default=0.03, help="of one turn, which is at least one pass")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contender")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    with common.versions(args.baseline) as versions, ExitStack() as stack:
        contenders = {(PEER, count): common.contender(with_standard_library, count) for count in args.workers} | {
            (version.name, count): common.contender(with_gpupool, count, version=version)
            for count in args.workers
            for version in versions
        }
        turns = {key: stack.enter_context(each) for key, each in contenders.items()}
        rates = {
            (name, value): measure(turns, name, value, args.seconds, args.rounds)
            for name in args.interfaces
            for value in VALUES
            if name != "run" or value.make in (make_array, make_text)  # a model takes only tensors
        }
        print_rates(rates, [PEER, *(version.name for version in versions[1:])])
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

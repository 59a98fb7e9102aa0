"""The CPU time that one batched request costs the host, in the caller, the coordinator and the worker.

The model has MiniLM's inputs and output but only looks its tokens up, so it is nearly free, as a small model is on a
fast GPU. Requests have 5 to 40 tokens. The coordinator and the worker matter most, as more callers cannot relieve them.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
import psutil
from numpy.typing import NDArray

import gpupool
from benchmarks import common, usage

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
VOCABULARY, WIDTH, TASKS = 1000, 384, 256

Feed = dict[str, NDArray[np.int64]]
Note = Callable[[int, list[Any]], None]  # takes a request's position and its outputs


def lookup_model(table: common.Floats) -> bytes:
    declare = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gather", ["table", "input_ids"], ["hidden"])],
        "lookup",
        [declare(name, onnx.TensorProto.INT64, ["batch", "tokens"]) for name in INPUTS],
        [declare("hidden", onnx.TensorProto.FLOAT, ["batch", "tokens", WIDTH])],
        [onnx.numpy_helper.from_array(table, "table")],
    )
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())


def make_feeds(count: int) -> list[Feed]:
    random = np.random.default_rng(0)
    rows = (random.integers(1, VOCABULARY, (1, length)) for length in random.integers(5, 41, count))
    return [dict(zip(INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True)) for ids in rows]


def through_map(session: Any, feeds: list[Feed], note: Note) -> None:
    for position, outputs in enumerate(session.map(iter(feeds))):
        note(position, outputs)


def through_tasks(session: Any, feeds: list[Feed], note: Note) -> None:
    waiting = enumerate(feeds)

    async def call_in_turn() -> None:
        for position, feed in waiting:
            note(position, await gpupool.acall(session.run, None, feed))

    async def call_from_all() -> None:
        await asyncio.gather(*(call_in_turn() for _ in range(TASKS)))

    asyncio.run(call_from_all())


WAYS = {"`session.map`": through_map, f"Single calls from {TASKS} tasks": through_tasks}


@contextmanager
def loaded(requests: int, max_batch: int) -> Iterator[Callable[[str], list[float]]]:
    table, feeds = common.floats(4 * VOCABULARY * WIDTH).reshape(VOCABULARY, WIDTH), make_feeds(requests)
    # Comparing whole outputs would cost as much as the call. Their size and last value show a wrong cut or order.
    expected = [(feed["input_ids"].size * WIDTH, table[feed["input_ids"][0, -1], -1]) for feed in feeds]

    def check_whole(position: int, outputs: list[Any]) -> None:
        if not np.array_equal(outputs[0], table[feeds[position]["input_ids"]]):
            raise AssertionError(f"request {position} got a wrong answer")

    def take_turn(way: str) -> list[float]:
        """Seconds for each request: of the clock, and then of each process's CPU."""
        seen: list[object] = [None] * requests

        def note(position: int, outputs: list[Any]) -> None:
            seen[position] = outputs[0].size, outputs[0].item(-1)

        def read_clocks() -> NDArray[np.float64]:
            return np.array([time.perf_counter(), *(usage.cpu_seconds([process]) for process in processes)])

        before = read_clocks()
        WAYS[way](session, feeds, note)
        spent = read_clocks() - before
        if seen != expected:
            raise AssertionError(f"{way} gave a wrong answer")
        return list(spent / requests)

    with gpupool.Pool(1, devices="cpu", threads=1) as pool:
        session = pool.session(lookup_model(table), batching=gpupool.Batching(max_batch, pad=dict.fromkeys(INPUTS, 0)))
        for send in WAYS.values():
            send(session, feeds[:2000], check_whole)
        stats = pool.stats()
        processes = [psutil.Process(pid) for pid in (None, stats.coordinator_pid, stats.workers[0].pid)]
        yield take_turn


def compare(versions: Sequence[common.Version], requests: int, max_batch: int, rounds: int) -> None:
    with ExitStack() as stack:
        turns = {
            each: stack.enter_context(common.contender(loaded, requests, max_batch, version=each)) for each in versions
        }
        trials = {(way, each): partial(turn, way) for way in WAYS for each, turn in turns.items()}
        medians = {key: np.median(each, axis=0) for key, each in common.alternate(trials, rounds).items()}
    rows = []
    for (way, version), (elapsed, *cpu) in medians.items():
        _, *baseline = medians[way, versions[-1]]
        totals = [
            f"{sum(cpu[first:]) * 1e6:.1f}"
            + (f" ({sum(cpu[first:]) / sum(baseline[first:]):.0%})" if version != versions[-1] else "")
            for first in (0, 1)
        ]
        rows.append([way, version.name, *(f"{each * 1e6:.1f}" for each in cpu), *totals, f"{1 / elapsed:,.0f}"])
    header = ["Caller", "Coordinator", "Worker", "All processes", "Coordinator and worker", "Requests a second"]
    common.print_table(["µs of CPU for each request", "Version", *header], rows)
    if len(versions) > 1:
        print("In brackets: the share of the baseline's cost.\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--requests", type=int, default=16_000, help="in one turn")
    parser.add_argument("--max-batch", type=int, default=128, help="rows in a batch")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each way and version")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    with common.versions(args.baseline) as versions:
        compare(versions, args.requests, args.max_batch, args.rounds)
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

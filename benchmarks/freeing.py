"""What it costs to free sessions: a freed session's first call, a warm call, and the memory that goes back.

The first call is set beside a plain process that builds the same session with ONNX Runtime and runs it once. That
is timed both with fresh memory, as for any first load, and with the pages that glibc has kept from the last session.
"""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import psutil
from huggingface_hub import hf_hub_download

import gpupool
from benchmarks import common
from examples import minilm

IDLE_SECONDS = 0.2
RESTS = {"A warm call in a loop": 0.0, "A warm call after 20 ms": 0.02}
_ADD = '<ir_version: 9, opset_import: ["": 18]> add (float[N] x) => (float[N] y) { y = Add(x, x) }'

Turn = Callable[[], dict[str, float]]


def timed(call: Callable[[], list[Any]]) -> dict[str, float]:
    started = time.perf_counter()
    outputs = call()
    return {"seconds": time.perf_counter() - started, "answer": float(np.abs(outputs[0]).sum())}


@contextmanager
def plain_load(path: str, feed: dict[str, Any], gives_memory_back: bool) -> Iterator[Turn]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = common.CORES
    sessions: list[Any] = []

    def load_and_run() -> list[Any]:
        sessions.append(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]))
        return list(sessions[0].run(None, feed))

    def turn() -> dict[str, float]:
        trial = timed(load_and_run)
        loaded = psutil.Process().memory_info().rss
        sessions.clear()
        if gives_memory_back:
            ctypes.CDLL(None).malloc_trim(0)
        return trial | {"loaded": loaded, "freed": psutil.Process().memory_info().rss}

    yield turn


@contextmanager
def first_call(path: str, feed: dict[str, Any]) -> Iterator[Turn]:
    def wait_until_freed() -> None:
        if not common.wait_until(lambda: not pool.stats().by_resident["model"].loaded_in, 10, IDLE_SECONDS):
            raise AssertionError("the session was not freed")

    def turn() -> dict[str, float]:
        trial = timed(partial(session.run, None, feed)) | {"loaded": worker.memory_info().rss}
        wait_until_freed()
        return trial | {"freed": worker.memory_info().rss}

    with gpupool.Pool(1, devices="cpu", unload_after=IDLE_SECONDS) as pool:
        session, worker = pool.session(path, name="model"), psutil.Process(pool.stats().workers[0].pid)
        wait_until_freed()
        yield turn


@contextmanager
def warm_calls(options: dict[str, Any], duration: float) -> Iterator[Turn]:
    """The model is one addition, so that the time is all the pool's own."""
    import onnx.parser

    with gpupool.Pool(1, devices="cpu", **options) as pool:
        session = pool.session(onnx.parser.parse_model(_ADD).SerializeToString())
        call = partial(session.run, None, {"x": np.ones(4, np.float32)})
        yield lambda: {name: common.median_seconds(call, [[2] * 4], duration, rest) for name, rest in RESTS.items()}


def median(turns: list[dict[str, float]], key: str) -> float:
    return statistics.median(turn[key] for turn in turns)


def report_first_call(rounds: int) -> None:
    given = hf_hub_download(minilm.REPOSITORY, "onnx/model.onnx"), minilm.tokenize(["A freed session comes back."])
    contenders = {
        "A freed session's first call": common.contender(first_call, *given),
        "A plain load and run": common.contender(plain_load, *given, True),
        "The same, on pages that glibc has kept": common.contender(plain_load, *given, False),
    }
    turns = common.take_turns(contenders, rounds)
    answers = [turn["answer"] for each in turns.values() for turn in each]
    np.testing.assert_allclose(answers, answers[-1], 1e-4)
    ours = median(next(iter(turns.values())), "seconds")

    def row(name: str) -> list[str]:
        seconds, *memory = (median(turns[name], key) for key in ("seconds", "loaded", "freed"))
        return [name, common.format_seconds(seconds), f"{ours / seconds:.2f}", *(f"{n / 1e6:,.0f} MB" for n in memory)]

    common.print_table(["MiniLM", "Time", "gpupool's, as a share of it", "Memory, loaded", "Freed"], map(row, turns))


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns of each contender")
    parser.add_argument("--seconds", type=float, default=0.25, help="for one figure of warm calls in one turn")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    report_first_call(args.rounds)
    with common.versions(args.baseline) as versions:
        pools = {each.name: common.contender(warm_calls, {}, args.seconds, version=each) for each in versions}
        pools["With unload_after=60"] = common.contender(warm_calls, {"unload_after": 60}, args.seconds)
        turns = common.take_turns(pools, args.rounds)
    rows = ([key, *(common.format_seconds(median(each, key)) for each in turns.values())] for key in RESTS)
    common.print_table(["", *turns], rows)
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

"""Real models through `session.map`, beside the same batches in one plain process on the same cores.

Each contender stays loaded in a process of its own, and they take many short turns, as a machine's speed drifts.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

import gpupool
from benchmarks import common
from benchmarks.common import CORES
from examples import minilm
from examples.sentences import read_sentences

BATCH = 32
Feeds = list[dict[str, Any]]
RunAll = Callable[[Feeds], Iterable[Any]]


@dataclass(frozen=True)
class Workload:
    title: str
    path: str
    feeds: Feeds
    rows: int


class Trial(NamedTuple):
    rows_per_second: float
    samples: common.Floats  # a few values from each batch's output


def sorted_sentences(count: int) -> Workload:
    sentences = sorted(read_sentences(count), key=lambda text: minilm.tokenize([text])["input_ids"].size)
    feeds = [minilm.tokenize(sentences[start : start + BATCH]) for start in range(0, len(sentences), BATCH)]
    path = hf_hub_download(minilm.REPOSITORY, "onnx/model.onnx")
    return Workload(f"MiniLM, sorted batches of {BATCH} sentences", path, feeds, len(sentences))


def single_images(count: int) -> Workload:
    """The onnx package's ResNet-50 has the real graph, with constant weights and a fixed batch of one."""
    images = np.random.default_rng(0).random((count, 1, 3, 224, 224), np.float32)
    path = files("onnx") / "backend/test/data/light/light_resnet50.onnx"
    return Workload("ResNet-50, single images", str(path), [{"gpu_0/data_0": image} for image in images], count)


_contender: list[tuple[RunAll, Workload]] = []  # in a child


def load(make: Callable[..., RunAll], workload: Workload, *args: object) -> None:
    _contender.append((make(workload, *args), workload))
    take_turn()  # so that every arena has grown


def take_turn() -> Trial:
    ((run_all, workload),) = _contender
    time.sleep(0.05)  # the last contender's threads spin for a moment
    started = time.perf_counter()
    samples = [outputs[0].flat[:16] for outputs in run_all(workload.feeds)]
    return Trial(workload.rows / (time.perf_counter() - started), np.array(samples))


def in_process(workload: Workload, compute_threads: int, calling_threads: int) -> RunAll:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = compute_threads
    options.log_severity_level = 3  # ResNet-50's file has an unused weight
    run = partial(onnxruntime.InferenceSession(workload.path, options, ["CPUExecutionProvider"]).run, None)
    return partial(map if calling_threads == 1 else ThreadPoolExecutor(calling_threads).map, run)


def in_pool(workload: Workload, processes: int | None) -> RunAll:
    options = gpupool.SessionOptions()
    options.log_severity_level = 3
    return gpupool.Pool(processes, devices="cpu").session(workload.path, options).map


def compare(workload: Workload, rounds: int) -> None:
    plain = {
        f"One process, {CORES} compute threads": (in_process, workload, CORES, 1),
        f"One process, {CORES} calling threads on a one-thread session": (in_process, workload, 1, CORES),
    }
    if os.cpu_count() == CORES:  # the default ignores affinity, and would use cores that the pool may not
        plain["One process, ONNX Runtime's default threads"] = (in_process, workload, 0, 1)
    pooled = {"gpupool `Pool(1)`": (in_pool, workload, 1), "gpupool `Pool()`": (in_pool, workload, None)}
    with ExitStack() as stack:
        trials: dict[str, Callable[[], Trial]] = {}
        for name, call in (plain | pooled).items():
            child = stack.enter_context(ProcessPoolExecutor(1, common.SPAWN))
            child.submit(load, *call).result()
            trials[name] = partial(lambda child: child.submit(take_turn).result(), child)
        results = common.alternate(trials, rounds)
    expected = results[next(iter(plain))][0].samples
    for name, each in results.items():
        for trial in each:
            np.testing.assert_allclose(trial.samples, expected, atol=1e-4, err_msg=name)

    rates = {name: [trial.rows_per_second for trial in each] for name, each in results.items()}
    means = {name: statistics.harmonic_mean(each) for name, each in rates.items()}
    best = max(means[name] for name in plain)
    common.print_table(
        [workload.title, "Per second", "Range", "Of the best single process"],
        (
            [name, f"{rate:,.1f}", f"{min(rates[name]):,.1f} to {max(rates[name]):,.1f}", f"{rate / best:.1%}"]
            for name, rate in means.items()
        ),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=24, help="turns of each setting")
    parser.add_argument("--sentences", type=int, default=512, help="for MiniLM; 0 leaves it out")
    parser.add_argument("--images", type=int, default=24, help="for ResNet-50; 0 leaves it out")
    args = parser.parse_args(argv)
    for make_workload, count in ((sorted_sentences, args.sentences), (single_images, args.images)):
        if count:
            compare(make_workload(count), args.rounds)
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

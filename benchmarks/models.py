"""Real models through `session.map`, beside the same batches in one plain process on the same cores.

Each contender stays loaded in a process of its own, and they take many short turns, as a machine's speed drifts.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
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


def take_turn(run_all: RunAll, workload: Workload) -> Trial:
    started = time.perf_counter()
    samples = [outputs[0].flat[:16] for outputs in run_all(workload.feeds)]
    return Trial(workload.rows / (time.perf_counter() - started), np.array(samples))


@contextmanager
def in_process(workload: Workload, compute_threads: int, calling_threads: int) -> Iterator[Callable[[], Trial]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = compute_threads
    options.log_severity_level = 3  # ResNet-50's file has an unused weight
    run = partial(onnxruntime.InferenceSession(workload.path, options, ["CPUExecutionProvider"]).run, None)
    with ThreadPoolExecutor(calling_threads) as threads:
        yield partial(take_turn, partial(map if calling_threads == 1 else threads.map, run), workload)


@contextmanager
def in_pool(workload: Workload, processes: int | None) -> Iterator[Callable[[], Trial]]:
    options = gpupool.SessionOptions()
    options.log_severity_level = 3
    with gpupool.Pool(processes, devices="cpu") as pool:
        yield partial(take_turn, pool.session(workload.path, options).map, workload)


def compare(workload: Workload, versions: Sequence[common.Version], rounds: int) -> None:
    loop = f"One process, {CORES} compute threads"
    plain = {
        loop: common.contender(in_process, workload, CORES, 1),
        f"One process, {CORES} calling threads on a one-thread session": common.contender(
            in_process, workload, 1, CORES
        ),
    }
    if os.cpu_count() == CORES:  # the default ignores affinity, and would use cores that the pool may not
        plain["One process, ONNX Runtime's default threads"] = common.contender(in_process, workload, 0, 1)
    pooled = {
        f"{version.name}, `Pool({processes or ''})`": common.contender(in_pool, workload, processes, version=version)
        for processes in (1, None)
        for version in versions
    }
    results = common.take_turns(plain | pooled, rounds)
    expected = results[next(iter(plain))][0].samples
    for name, each in results.items():
        for trial in each:
            np.testing.assert_allclose(trial.samples, expected, atol=1e-4, err_msg=name)

    rates = {name: [trial.rows_per_second for trial in each] for name, each in results.items()}
    means = {name: statistics.harmonic_mean(each) for name, each in rates.items()}
    best = max(means[name] for name in plain)
    common.print_table(
        [workload.title, "Per second", "Range", f"Of one process with {CORES} compute threads", "Of the best process"],
        (
            [
                *(name, f"{rate:,.1f}", f"{min(rates[name]):,.1f} to {max(rates[name]):,.1f}"),
                *(f"{rate / other:.1%}" for other in (means[loop], best)),
            ]
            for name, rate in means.items()
        ),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=24, help="turns of each setting")
    parser.add_argument("--sentences", type=int, default=512, help="for MiniLM; 0 leaves it out")
    parser.add_argument("--images", type=int, default=24, help="for ResNet-50; 0 leaves it out")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    with common.versions(args.baseline) as versions:
        for make_workload, count in ((sorted_sentences, args.sentences), (single_images, args.images)):
            if count:
                compare(make_workload(count), versions, args.rounds)
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

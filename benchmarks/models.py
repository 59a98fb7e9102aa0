"""Real models on the CPU, called as in the README's examples, beside a session in one's own process."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

import gpupool
from benchmarks import common
from benchmarks.apps import embedding
from benchmarks.common import CORES
from examples import minilm
from examples.sentences import read_sentences

BATCH = 32
Feeds = list[dict[str, Any]]
Map = Callable[[Callable[..., common.Floats], Feeds], Iterable[common.Floats]]


@dataclass(frozen=True)
class Workload:
    title: str
    path: str
    feeds: Feeds
    rows: int


class Trial(NamedTuple):
    rows_per_second: float
    samples: common.Floats  # a few values from each run's output


def single_sentences(count: int) -> Workload:
    feeds = [minilm.tokenize_one(sentence) for sentence in read_sentences(count)]
    return Workload("MiniLM, single sentences", embedding.model_path(), feeds, len(feeds))


def sorted_batches(count: int) -> Workload:
    sentences = sorted(read_sentences(count * BATCH), key=lambda text: len(embedding.token_ids(text)))
    feeds = [minilm.tokenize(sentences[start : start + BATCH]) for start in range(0, len(sentences), BATCH)]
    return Workload(f"MiniLM, sorted batches of {BATCH}", embedding.model_path(), feeds, len(sentences))


def single_images(count: int) -> Workload:
    """The onnx package's ResNet-50 has the real graph, with constant weights and a fixed batch of one."""
    images = np.random.default_rng(0).random((count, 1, 3, 224, 224), np.float32)
    path = files("onnx") / "backend/test/data/light/light_resnet50.onnx"
    return Workload("ResNet-50, single images", str(path), [{"gpu_0/data_0": image} for image in images], count)


def first_values(session: Any, feed: dict[str, Any]) -> common.Floats:
    return np.array(session.run(None, feed)[0].flat[:16])


def take_turn(map_feeds: Map, session: Any, workload: Workload) -> Trial:
    started = time.perf_counter()
    samples = list(map_feeds(partial(first_values, session), workload.feeds))
    return Trial(workload.rows / (time.perf_counter() - started), np.array(samples))


def quiet(options: Any) -> Any:
    options.log_severity_level = 3  # ResNet-50's file has an unused weight
    return options


@contextmanager
def in_own_process(workload: Workload) -> Iterator[Callable[[], Trial]]:
    import onnxruntime

    options = quiet(onnxruntime.SessionOptions())
    options.intra_op_num_threads = CORES  # the default ignores affinity, and would use cores that a pool may not
    session = onnxruntime.InferenceSession(workload.path, options, ["CPUExecutionProvider"])
    yield partial(take_turn, map, session, workload)


@contextmanager
def in_shared_pool(workload: Workload) -> Iterator[Callable[[], Trial]]:
    yield partial(take_turn, map, gpupool.InferenceSession(workload.path, quiet(gpupool.SessionOptions())), workload)


@contextmanager
def in_pool(workload: Workload, processes: int | None) -> Iterator[Callable[[], Trial]]:
    with gpupool.Pool(processes) as pool:
        yield partial(take_turn, pool.map, pool.session(workload.path, quiet(gpupool.SessionOptions())), workload)


def compare(workload: Workload, rounds: int) -> None:
    own = f"A loop over one's own session, {CORES} threads"
    contenders = {
        own: common.contender(in_own_process, workload),
        "A loop over `gpupool.InferenceSession`": common.contender(in_shared_pool, workload),
        "`Pool().map`": common.contender(in_pool, workload, None),
        "`Pool(1).map`": common.contender(in_pool, workload, 1),
    }
    results, rows = common.take_turns(contenders, rounds), []
    own_rate = statistics.harmonic_mean(trial.rows_per_second for trial in results[own])
    for name, trials in results.items():
        for trial in trials:
            np.testing.assert_allclose(trial.samples, results[own][0].samples, atol=1e-4, err_msg=name)
        rates = [trial.rows_per_second for trial in trials]
        rate = statistics.harmonic_mean(rates)
        rows.append([name, f"{rate:,.1f}", f"{min(rates):,.1f} to {max(rates):,.1f}", f"{rate / own_rate:.0%}"])
    common.print_table([workload.title, "Per second", "Range", "Of the first"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns of each contender")
    parser.add_argument("--sentences", type=int, default=128, help="in a turn; 0 leaves them out")
    parser.add_argument("--batches", type=int, default=12, help="of sentences, in a turn; 0 leaves them out")
    parser.add_argument("--images", type=int, default=12, help="in a turn; 0 leaves them out")
    args = parser.parse_args(argv)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that the pools' default device is the CPU
    counts = {single_sentences: args.sentences, sorted_batches: args.batches, single_images: args.images}
    for make_workload, count in counts.items():
        if count:
            compare(make_workload(count), args.rounds)
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

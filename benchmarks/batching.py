"""Dynamic batching: ragged MiniLM requests beside hand-sorted batches, and how busy a simulated device stays.

Tokenising, and the sorting and padding done by hand, are not timed. The simulated device sleeps 2 ms a batch
and 0.05 ms a row, and notes its own busy time.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

import gpupool
from benchmarks import callers, common
from benchmarks.apps import embedding
from benchmarks.common import CORES
from examples import minilm
from examples.sentences import read_sentences

BATCH_SECONDS, ROW_SECONDS = 2e-3, 5e-5
_WARM_UP = 128  # sentences


class Trial(NamedTuple):
    rate: float
    samples: common.Floats  # a few values of each sentence's first token
    batches: str


def by_hand(sentences: list[str], batch: int, calling_threads: int) -> Trial:
    order = np.argsort([len(embedding.token_ids(text)) for text in sentences])
    feeds = [minilm.tokenize([sentences[i] for i in order[at : at + batch]]) for at in range(0, len(order), batch)]
    run = partial(embedding.plain_session(CORES // calling_threads).run, None)
    with ThreadPoolExecutor(calling_threads) as threads:
        run_all = partial(map if calling_threads == 1 else threads.map, run)
        list(run_all(feeds[-calling_threads:]))  # the largest batches, so that the arena has grown
        started = time.perf_counter()
        samples = [hidden[:, 0, :16].copy() for (hidden,) in run_all(feeds)]
        rate = len(sentences) / (time.perf_counter() - started)
    padding = np.concatenate([feed["attention_mask"].ravel() == 0 for feed in feeds]).mean()
    return Trial(rate, np.concatenate(samples)[np.argsort(order)], f"{len(order) / len(feeds):.1f} | {padding:.1%}")


def in_pool(sentences: list[str], batch: int, processes: int) -> Trial:
    feeds = [minilm.tokenize([text]) for text in sentences]
    with gpupool.Pool(processes, devices="cpu") as pool:
        session = pool.session(embedding.model_path(), batching=gpupool.Batching(batch, pad=embedding.PAD))
        list(session.map(feeds[:_WARM_UP]))  # the first merged batches are also run singly, as a check
        started = time.perf_counter()
        samples = [hidden[0, 0, :16].copy() for (hidden,) in session.map(feeds)]
        rate = len(sentences) / (time.perf_counter() - started)
        batches = pool.stats().batches
    return Trial(rate, np.array(samples), f"{batches.mean_rows:.1f} | {batches.padding_share:.1%}")


def compare_ragged(count: int, sizes: Sequence[int], rounds: int) -> None:
    sentences = read_sentences(count)
    plain, pooled = {}, {}
    for batch in sizes:
        for split in sorted({1, CORES}):
            shape = f"{split} x {CORES // split} threads"
            plain[f"One process, hand-sorted batches of {batch}, {shape}"] = (by_hand, sentences, batch, split)
            pooled[f"gpupool `session.map`, `max_batch={batch}`, {shape}"] = (in_pool, sentences, batch, split)
    trials: dict[str, Callable[[], Trial]] = {
        name: partial(common.in_child, *call) for name, call in (plain | pooled).items()
    }
    results = common.alternate(trials, rounds)
    for name, each in results.items():
        for trial in each:
            np.testing.assert_allclose(trial.samples, results[next(iter(plain))][0].samples, atol=1e-4, err_msg=name)

    rates = {name: statistics.median(trial.rate for trial in each) for name, each in results.items()}
    best = max(rates[name] for name in plain)
    common.print_table(
        [f"MiniLM, {len(sentences):,} sentences", "Per second", "Rows a batch", "Padding", "Of the best by hand"],
        ([name, f"{rate:,.0f}", results[name][-1].batches, f"{rate / best:.1%}"] for name, rate in rates.items()),
    )


def make_device(max_batch: int) -> type:
    class Device:
        def __init__(self) -> None:
            self.spans: list[tuple[float, float, int]] = []

        @gpupool.batched(max_batch)
        def run(self, items: list[int]) -> list[int]:
            started = time.perf_counter()
            time.sleep(BATCH_SECONDS + ROW_SECONDS * len(items))
            self.spans.append((started, time.perf_counter(), len(items)))
            return items

        def take_spans(self) -> list[tuple[float, float, int]]:
            spans, self.spans = self.spans, []
            return spans

    return Device


def keep_busy(sizes: Sequence[int], seconds: float) -> None:
    sources: dict[str, Callable[[callers.Method, float], None]] = {
        "`imap`": callers.from_imap,
        "64 threads": partial(callers.from_threads, callers=64),
        "64 asyncio tasks": partial(callers.from_tasks, callers=64),
        "256 asyncio tasks": partial(callers.from_tasks, callers=256),
    }
    rows = []
    with gpupool.Pool(1, devices="cpu") as pool:
        for max_batch in sizes:
            device = pool.load(make_device(max_batch))
            for name, source in sources.items():
                source(device.run, seconds)
                spans = device.take_spans()
                edge = len(spans) // 10  # while the load rises and falls
                starts, ends, items = np.array(spans[edge : len(spans) - edge]).T
                elapsed = ends[-1] - starts[0]
                busy = (ends - starts).sum() / elapsed
                rows.append([name, max_batch, f"{items.mean():.1f}", f"{items.sum() / elapsed:,.0f}", f"{busy:.1%}"])
    common.print_table(["Simulated device, called from", "`max_batch`", "Rows a batch", "Rows a second", "Busy"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--sentences", type=int, default=1600, help="for MiniLM; 0 leaves it out")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 32], help="batch sizes for MiniLM")
    parser.add_argument("--rounds", type=int, default=2, help="trials of each MiniLM setting")
    parser.add_argument("--max-batch", type=int, nargs="+", default=[8, 32, 64], help="for the simulated device")
    parser.add_argument("--seconds", type=float, default=1.2, help="of each load on the device; 0 leaves it out")
    args = parser.parse_args(argv)
    if args.sentences:
        compare_ragged(args.sentences, args.batches, args.rounds)
    if args.seconds:
        keep_busy(args.max_batch, args.seconds)
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

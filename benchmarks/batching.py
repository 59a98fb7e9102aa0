"""Dynamic batching: ragged MiniLM requests through `session.map`, beside batches that were sorted by hand.

Tokenising, and the sorting and padding done by hand, are not timed.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

import gpupool
from benchmarks import common
from benchmarks.apps import embedding
from benchmarks.common import CORES
from examples import minilm
from examples.sentences import read_sentences


class Trial(NamedTuple):
    rate: float
    samples: common.Floats  # a few values of each sentence's first token
    batches: str


@contextmanager
def by_hand(sentences: list[str], batch: int, calling_threads: int) -> Iterator[Callable[[], Trial]]:
    order = np.argsort([len(embedding.token_ids(text)) for text in sentences])
    feeds = [minilm.tokenize([sentences[i] for i in order[at : at + batch]]) for at in range(0, len(order), batch)]
    padding = np.concatenate([feed["attention_mask"].ravel() == 0 for feed in feeds]).mean()
    run = partial(embedding.plain_session(CORES // calling_threads).run, None)

    def take_turn() -> Trial:
        started = time.perf_counter()
        samples = [hidden[:, 0, :16].copy() for (hidden,) in (map if calling_threads == 1 else threads.map)(run, feeds)]
        rate = len(sentences) / (time.perf_counter() - started)
        return Trial(rate, np.concatenate(samples)[np.argsort(order)], f"{len(order) / len(feeds):.1f} | {padding:.1%}")

    with ThreadPoolExecutor(calling_threads) as threads:
        yield take_turn


@contextmanager
def in_pool(sentences: list[str], batch: int, processes: int) -> Iterator[Callable[[], Trial]]:
    feeds = [minilm.tokenize([text]) for text in sentences]

    def take_turn() -> Trial:
        started = time.perf_counter()
        samples = [hidden[0, 0, :16].copy() for (hidden,) in session.map(feeds)]
        rate = len(sentences) / (time.perf_counter() - started)
        batches = pool.stats().batches
        return Trial(rate, np.array(samples), f"{batches.mean_rows:.1f} | {batches.padding_share:.1%}")

    with gpupool.Pool(processes, devices="cpu") as pool:
        session = pool.session(embedding.model_path(), batching=gpupool.Batching(batch, pad=embedding.PAD))
        yield take_turn


def compare(versions: Sequence[common.Version], count: int, sizes: Sequence[int], rounds: int) -> None:
    sentences = read_sentences(count)
    plain, pooled = {}, {}
    for batch, split in product(sizes, sorted({1, CORES})):
        shape, settings = f"{split} x {CORES // split} threads", (sentences, batch, split)
        plain[f"One process, hand-sorted batches of {batch}, {shape}"] = common.contender(by_hand, *settings)
        for each in versions:
            pooled[f"{each.name}, `max_batch={batch}`, {shape}"] = common.contender(in_pool, *settings, version=each)
    results = common.take_turns(plain | pooled, rounds)
    for name, each in results.items():
        for trial in each:
            np.testing.assert_allclose(trial.samples, results[next(iter(plain))][0].samples, atol=1e-4, err_msg=name)

    rates = {name: statistics.median(trial.rate for trial in each) for name, each in results.items()}
    best = max(rates[name] for name in plain)
    common.print_table(
        [f"MiniLM, {len(sentences):,} sentences", "Per second", "Rows a batch", "Padding", "Of the best by hand"],
        ([name, f"{rate:,.0f}", results[name][-1].batches, f"{rate / best:.1%}"] for name, rate in rates.items()),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--sentences", type=int, default=1000, help="in one turn")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 32], help="batch sizes")
    parser.add_argument("--rounds", type=int, default=4, help="turns of each setting")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    with common.versions(args.baseline) as versions:
        compare(versions, args.sentences, args.batches, args.rounds)
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

"""A live query beside bulk work: MiniLM on one worker, with default settings.

A `session.map` embeds documents of 100 to 200 tokens, while another thread sends short queries with random pauses
between them. The map's time beside them includes the worker's time on those queries. Tokenising is not timed.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

import gpupool
from benchmarks import common
from benchmarks.apps import embedding
from examples import minilm
from examples.sentences import read_sentences

IDLE_QUERIES = 20
QUERIES = ["How do I open a file?", "What does this exception mean?", "Sort a list by a key", "Parse a date"]


class Trial(NamedTuple):
    idle: list[float]  # each query's seconds
    loaded: list[float]
    map_alone: float
    map_beside: float


def make_documents(count: int) -> list[minilm.Feed]:
    random, sentences = np.random.default_rng(0), read_sentences(500)
    feeds = (minilm.tokenize([" ".join(random.choice(sentences, 30))]) for _ in range(count))
    lengths = random.integers(100, 201, count)
    return [{name: row[:, :length] for name, row in feed.items()} for feed, length in zip(feeds, lengths, strict=True)]


@contextmanager
def serving(count: int, pause: float) -> Iterator[Callable[[], Trial]]:
    documents, random = make_documents(count), np.random.default_rng(1)

    def time_map() -> float:
        started = time.perf_counter()
        samples = [hidden[0, 0, :16].copy() for (hidden,) in session.map(documents)]
        elapsed = time.perf_counter() - started
        np.testing.assert_allclose(samples[::10], expected, atol=1e-4)
        return elapsed

    def time_query() -> float:
        time.sleep(random.exponential(pause))
        feed, right = next(queries)
        started = time.perf_counter()
        (hidden,) = session.run(None, feed)
        elapsed = time.perf_counter() - started
        np.testing.assert_allclose(hidden, right, atol=1e-4)
        return elapsed

    def take_turn() -> Trial:
        idle, loaded = [time_query() for _ in range(IDLE_QUERIES)], []
        with ThreadPoolExecutor(1) as thread:
            beside = thread.submit(time_map)
            while not beside.done():
                loaded.append(time_query())
        return Trial(idle, loaded, alone, beside.result())

    # Each turn has a new pool: a pool keeps batches short for a while after the last query, which would slow its
    # next map alone and so flatter the ratio.
    with gpupool.Pool(1, devices="cpu") as pool:
        session = pool.session(embedding.model_path(), batching=gpupool.Batching(pad=embedding.PAD))
        queries = cycle([(feed, session.run(None, feed)[0]) for feed in (minilm.tokenize([text]) for text in QUERIES)])
        expected = [session.run(None, feed)[0][0, 0, :16] for feed in documents[::10]]
        list(session.map(documents[:64]))  # the proofs of batching are not timed
        alone = time_map()
        yield take_turn


def measure(count: int, pause: float, version: common.Version) -> Trial:
    with common.contender(serving, count, pause, version=version) as turn:
        return turn()


def compare(versions: Sequence[common.Version], count: int, pause: float, rounds: int) -> None:
    rows = []
    for version, trials in common.alternate(
        {each: partial(measure, count, pause, each) for each in versions}, rounds
    ).items():
        idle = float(np.median([seconds for trial in trials for seconds in trial.idle]))
        loaded = [seconds for trial in trials for seconds in trial.loaded]
        median, p99 = np.percentile(loaded, [50, 99])
        alone, beside = (sum(each) / rounds for each in zip(*(trial[2:] for trial in trials), strict=True))
        latencies = [f"{common.format_seconds(each)} ({each / idle:.1f}x)" for each in (median, p99)]
        times = f"{alone:.2f} s", f"{beside:.2f} s ({beside / alone:.2f}x)"
        rows.append([version.name, common.format_seconds(idle), *latencies, len(loaded), *times])
    header = ["Idle query", "Median beside the map", "p99", "Queries", "Map alone", "Map beside queries"]
    common.print_table([f"MiniLM, {count} documents", *header], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--documents", type=int, default=400, help="in the map")
    parser.add_argument(
        "--pause", type=float, default=0.05, help="the mean seconds between an answer and the next query"
    )
    parser.add_argument("--rounds", type=int, default=2, help="turns of each version")
    common.add_baseline_option(parser)
    args = parser.parse_args(argv)
    with common.versions(args.baseline) as versions:
        compare(versions, args.documents, args.pause, args.rounds)
    common.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()

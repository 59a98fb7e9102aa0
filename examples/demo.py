"""A tour of gpupool: its workers, its rate beside a plain loop, a killed worker, and a search of the results.

`scripts/demo` installs what this needs (the `examples` extra) and runs it. It uses every GPU, or else the CPU.

    python examples/demo.py "How do I read part of a file?"
"""

import argparse
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from minilm import MODEL, REPOSITORY, padded, pool_tokens, tokenize_one, tokenizer
from numpy.typing import NDArray
from sentences import read_sentences

import gpupool

BATCH = 32
BATCHING = gpupool.Batching(BATCH, pad={"input_ids": 0, "attention_mask": 0, "token_type_ids": 0})
ROUNDING = 5e-3  # in a unit vector's components; a GPU multiplies with 10 bits of precision by default

Vectors = NDArray[np.float32]


def embed_in_pool(model: gpupool.InferenceSession, sentences: list[str]) -> Vectors:
    """Hands over one sentence at a time. The map makes the batches, and trims their padding off again."""
    totals = np.array([hidden[0].sum(axis=0) for (hidden,) in model.map(map(tokenize_one, sentences))])
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def embed_in_loop(session: Any, batch: int, sentences: list[str]) -> Vectors:
    """Sorts the sentences by their number of tokens, so that a batch needs little padding."""
    rows = [tokenizer().encode(sentence).ids for sentence in sentences]
    order = np.argsort([len(row) for row in rows])
    feeds = (padded([rows[n] for n in order[start : start + batch]]) for start in range(0, len(order), batch))
    return np.concatenate([pool_tokens(feed, session.run(None, feed)[0]) for feed in feeds])[np.argsort(order)]


def plain_session(providers: list[str], cpu_threads: int) -> Any:
    """ONNX Runtime in this process, as a program without gpupool would have it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if "CUDAExecutionProvider" in providers:
        onnxruntime.preload_dlls()  # NVIDIA's libraries from pip
    else:
        options.intra_op_num_threads = cpu_threads
    return onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), options, providers)


def measure(embed: Callable[[list[str]], Vectors], sentences: list[str], seconds: float) -> tuple[float, Vectors]:
    """Returns the sentences a second, and their vectors. It warms up, and then repeats them for at least `seconds`."""
    embed(sentences[: 2 * BATCH])
    started, done = time.perf_counter(), 0
    while True:
        vectors, done = embed(sentences), done + len(sentences)
        if (elapsed := time.perf_counter() - started) >= seconds:
            return done / elapsed, vectors


def show_workers(pool: gpupool.Pool) -> None:
    for worker in pool.stats().workers:
        print(f"  worker {worker.index}: process {worker.pid} on {worker.device}")


def kill_a_worker(pool: gpupool.Pool) -> None:
    victim = max(pool.stats().workers, key=lambda worker: worker.state == "busy")
    os.kill(victim.pid, signal.SIGKILL)
    print(f"  sent SIGKILL to worker {victim.index} (process {victim.pid}), which was {victim.state}")


def wait_for_replacement(pool: gpupool.Pool) -> None:
    while not (stats := pool.stats()).lost_devices:
        if stats.restarts and all(worker.state == "idle" for worker in stats.workers):
            return
        time.sleep(0.05)


def require_equal(vectors: Vectors, expected: Vectors) -> None:
    if not (error := np.abs(vectors - expected).max()) <= ROUNDING:
        sys.exit(f"The pool's vectors differ from the plain loop's by {error:.1e}.")
    print(f"  all {len(vectors):,} vectors equal the plain loop's (the largest difference is {error:.1g})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query", nargs="?", default="How do I get rid of extra decimal places?")
    parser.add_argument("--count", type=int, default=600, help="how many sentences to embed")
    parser.add_argument("--seconds", type=float, default=2, help="the least time for each measurement")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("--count must be at least 1")
    sentences = read_sentences(arguments.count)

    with gpupool.Pool() as pool:
        model = pool.session(MODEL, batching=BATCHING)
        print(f"1. Each worker holds a copy of MiniLM, on {model.get_providers()[0]}")
        show_workers(pool)

        session = plain_session(model.get_providers(), cpu_threads=len(pool.stats().workers))
        print("\n2. Sentences embedded a second")
        print(f"  (the plain loops use one session in this process, on {session.get_providers()[0]})")
        ways = {
            "plain loop, one sentence a run": partial(embed_in_loop, session, 1),
            f"plain loop, sorted into batches of {BATCH} by hand": partial(embed_in_loop, session, BATCH),
            "gpupool, given one sentence at a time": partial(embed_in_pool, model),
        }
        results = []
        for name, embed in ways.items():
            results.append(measure(embed, sentences, arguments.seconds))
            print(f"  {results[-1][0]:7,.0f}  {name}")
        (_, expected), _, (rate, vectors) = results
        print(f"  gpupool made batches of {pool.stats().batches.mean_rows:.0f} sentences on average")
        require_equal(vectors, expected)

        # A session's run has no side effects, so the pool repeats a lost one. A function of yours needs `retries=`.
        print("\n3. The same map again, while a worker is killed")
        repeats = max(math.ceil(rate * arguments.seconds / len(sentences)), 1)
        killer = threading.Timer(repeats * len(sentences) / rate / 4, kill_a_worker, [pool])
        killer.start()
        survivors = embed_in_pool(model, sentences * repeats)
        killer.join()
        require_equal(survivors, np.tile(expected, (repeats, 1)))
        wait_for_replacement(pool)
        show_workers(pool)

        print(f"\n4. The sentences nearest to {arguments.query!r}")
        scores = vectors @ embed_in_pool(model, [arguments.query])[0]
        for position in np.argsort(-scores)[:3]:
            print(f"  {scores[position]:.2f}  {sentences[position]}")


if __name__ == "__main__":
    main()

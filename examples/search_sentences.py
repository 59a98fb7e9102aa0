"""Embeds a few thousand sentences on every GPU, or on the CPU, and finds those nearest to a query."""

import argparse
import sys
import time

import numpy as np
from minilm import MODEL, pool_tokens, tokenize
from sentences import read_sentences

import gpupool

BATCH = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query", nargs="?", default="How do I wait until a child process has finished?")
parser.add_argument("--count", type=int, default=4000, help="how many sentences to embed")
arguments = parser.parse_args()

# Sentences of like length share a batch, so little time goes on padding.
sentences = sorted(read_sentences(arguments.count), key=len)
feeds = [tokenize(sentences[start : start + BATCH]) for start in range(0, len(sentences), BATCH)]

with gpupool.Pool() as pool:
    model = pool.session(MODEL)
    devices = ", ".join(dict.fromkeys(worker.device for worker in pool.stats().workers))
    provider = model.get_providers()[0]

    print(f"Embedding {len(feeds)} batches of {BATCH} sentences", file=sys.stderr)
    started = time.perf_counter()
    outputs = model.map(feeds, progress=True)
    vectors = np.concatenate([pool_tokens(feed, hidden) for feed, (hidden,) in zip(feeds, outputs, strict=True)])
    seconds = time.perf_counter() - started

    feed = tokenize([arguments.query])
    query = pool_tokens(feed, model.run(None, feed)[0])[0]

print(f"Embedded {len(sentences):,} sentences at {len(sentences) / seconds:,.0f} a second on {devices} ({provider})")
print(f"Nearest to {arguments.query!r}:")
scores = vectors @ query
for position in np.argsort(-scores)[:5]:
    print(f"  {scores[position]:.2f}  {sentences[position]}")

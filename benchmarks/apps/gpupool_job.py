"""MiniLM through `gpupool.run_job`. Arguments: TEXT OUT BATCH."""

import sys
from typing import Any

import numpy as np

import gpupool
from benchmarks.apps import embedding
from examples import minilm


def preprocess(line: str) -> minilm.Feed:
    return minilm.tokenize_one(line)


def postprocess(line: str, outputs: list[Any]) -> dict[str, Any]:
    total = outputs[0][0].sum(axis=0)  # the padding has been trimmed
    return {"embedding": total / np.linalg.norm(total)}


if __name__ == "__main__":
    text, out, batch = sys.argv[1:]
    gpupool.run_job(
        embedding.model_path(),
        text,
        out,
        preprocess=preprocess,
        postprocess=postprocess,
        batch=int(batch),
        pad=embedding.PAD,
        devices="cpu",
    )

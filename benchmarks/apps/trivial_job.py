"""The numbers below COUNT through `gpupool.run_job`, and a model that negates them. Arguments: MODEL OUT COUNT."""

import sys
from typing import Any

import numpy as np

import gpupool


def preprocess(item: int) -> dict[str, Any]:
    return {"x": np.array([[item]], np.int64)}


def postprocess(item: int, outputs: list[Any]) -> dict[str, int]:
    return {"negated": outputs[0].item()}


if __name__ == "__main__":
    model, out, count = sys.argv[1:]
    gpupool.run_job(
        model, range(int(count)), out, preprocess=preprocess, postprocess=postprocess, batch=256, devices="cpu"
    )

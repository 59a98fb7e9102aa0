"""The numbers below COUNT through `gpupool.run_job`, into rows of 4 MB. Arguments: UNUSED OUT COUNT."""

import sys
from typing import Any

import numpy as np

import gpupool


def segment(item: int) -> dict[str, Any]:
    return {"negated": -item, "mask": np.full((1024, 1024), item, np.float32)}


if __name__ == "__main__":
    _, out, count = sys.argv[1:]
    gpupool.run_job(lambda: segment, range(int(count)), out, devices="cpu", processes=1)

"""Lines or JPEG files through `gpupool.run_job`. Arguments: INPUT OUT MODEL BATCH STEP (preprocess or collate)."""

import os
import sys
from typing import Any

import gpupool

if __name__ == "__main__":
    source, out, model, batch, step = sys.argv[1:]
    steps: dict[str, Any]
    if os.path.isdir(source):
        steps = {step: f"benchmarks.apps.images:{'decode' if step == 'preprocess' else 'decode_all'}"}
    elif step == "collate":
        steps = {step: "examples.minilm:tokenize"}
    else:
        pad = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), 0)
        steps = {step: "examples.minilm:tokenize_one", "pad": pad}
    gpupool.run_job(model, source, out, batch=int(batch), devices="cpu", **steps)

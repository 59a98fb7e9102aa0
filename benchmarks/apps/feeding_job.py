"""Lines or JPEG files through `gpupool.run_job`. It prints the CPU seconds of its own process, which is the driver.

Arguments: INPUT OUT MODEL BATCH STEP POOLS. STEP is preprocess or collate. With 2 pools the model has a worker of its
own, as it would on a GPU.
"""

import os
import sys
import time
from typing import Any

import gpupool

if __name__ == "__main__":
    source, out, model, batch, step, pools = sys.argv[1:]
    steps: dict[str, Any]
    if os.path.isdir(source):
        steps = {step: f"benchmarks.apps.images:{'decode' if step == 'preprocess' else 'decode_all'}"}
    elif step == "collate":
        steps = {step: "examples.minilm:tokenize"}
    else:
        pad = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), 0)
        steps = {step: "examples.minilm:tokenize_one", "pad": pad}
    apart = {"processes": 1, "threads": 1} if pools == "2" else {}
    gpupool.run_job(model, source, out, batch=int(batch), devices="cpu", **steps, **apart)
    print(time.process_time())

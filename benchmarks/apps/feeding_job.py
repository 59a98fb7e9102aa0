"""Lines or JPEG files through `gpupool.run_job`. It prints the CPU seconds of its own process, which is the driver.

Arguments: INPUT OUT MODEL BATCH POOLS. With 2 pools the model has a worker of its own, as it would on a GPU.
"""

import os
import sys
import time

import gpupool

if __name__ == "__main__":
    source, out, model, batch, pools = sys.argv[1:]
    if os.path.isdir(source):
        steps = {"preprocess": "benchmarks.apps.images:decode"}
    else:
        pad = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), 0)
        steps = {"preprocess": "examples.minilm:tokenize_one", "pad": pad}
    apart = {"processes": 1, "threads": 1} if pools == "2" else {}
    gpupool.run_job(model, source, out, batch=int(batch), devices="cpu", **steps, **apart)
    print(time.process_time())

"""Tar shards through `gpupool.run_job`. It prints the CPU seconds of its own process, which is the driver.

Arguments: INPUT OUT MODEL BATCH FUNCTION. FUNCTION is the name of one in images.py.
"""

import sys
import time

import gpupool

if __name__ == "__main__":
    source, out, model, batch, function = sys.argv[1:]
    preprocess = f"benchmarks.apps.images:{function}"
    gpupool.run_job(model, source, out, format="webdataset", preprocess=preprocess, batch=int(batch), devices="cpu")
    print(time.process_time())

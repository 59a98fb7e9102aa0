"""Tar shards through `gpupool.run_job`. Arguments: INPUT OUT MODEL BATCH."""

import sys

import gpupool

if __name__ == "__main__":
    source, out, model, batch = sys.argv[1:]
    preprocess = "benchmarks.apps.images:decode_sample"
    gpupool.run_job(model, source, out, format="webdataset", preprocess=preprocess, batch=int(batch), devices="cpu")

"""A job whose factory and items refer to gpupool's own names. Never edit it: its digest is in out/."""

import functools
import os
from random import choice

import numpy as np

import gpupool
from gpupool import Batching, WorkerLost, current_worker

NAMES = """Batching DeviceTensor ExecutionMode ExecutionOrder Executor GpuPoolError GraphOptimizationLevel
InferenceSession JobError Overloaded Pool PoolBroken RemoteError RunOptions SessionOptions StartupError TaskTimeout
WorkerLost acall astream batched current_worker imap options pinned preload run_job shared submit"""
OPTIONS = gpupool.SessionOptions(logid="x", execution_mode=gpupool.ExecutionMode.ORT_PARALLEL)
OPTIONS.add_session_config_entry("a", "b")


@functools.cache
def factor():
    return choice([2])


class Model:
    everything = (*(getattr(gpupool, name) for name in NAMES.split()), OPTIONS, gpupool.RunOptions())

    @gpupool.batched(max_batch=4, length=len)
    def __call__(self, items):
        if current_worker() is None or Model.other is Batching:
            raise WorkerLost
        if "BROKEN" in os.environ and any(item["n"] == 2 for item in items):
            raise ValueError
        return [item["n"] * factor() for item in items]

    @gpupool.batched
    def other(self, items):
        return items


items = [{"n": n, "with": (Batching(4, pad={"x": 0}), np.ones(n), {"b", "a"})} for n in (1, 2, 3)]
summary = gpupool.run_job(Model, items, "out", devices="cpu", processes=1, cpu_processes=1)
print(summary.skipped, summary.written, summary.failed)

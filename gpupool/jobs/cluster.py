"""Runs blocks as Ray tasks. Ray hands them out, and runs them again elsewhere when a node is lost.

The tasks on one node meet in a shared pool, so each node holds one copy of the model for each GPU.
"""

import os
import signal
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import gpupool
from gpupool.jobs.errors import JobError, describe, import_extra
from gpupool.jobs.local import Engine
from gpupool.jobs.steps import BlockResult, Plan, Steps

_steps: dict[str, Steps] = {}  # in a Ray worker: that of the job that it last served


@contextmanager
def ray_engine(plan: Plan, address: str) -> Iterator[Engine]:
    ray: Any = import_extra("ray", "ray")
    was_connected = ray.is_initialized()
    if not was_connected:
        try:
            on_terminate = signal.getsignal(signal.SIGTERM)
            ray.init(address, logging_level="WARNING")
            if signal.getsignal(signal.SIGTERM) is not on_terminate:  # Ray puts in its own
                signal.signal(signal.SIGTERM, on_terminate)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise JobError(f"could not reach Ray at {address}: {error}") from error
    try:
        options: dict[str, Any] = {"num_cpus": 1, "max_retries": 2}
        if ray.cluster_resources().get("GPU") and plan.pool_options.get("devices") != "cpu":
            # A sliver of a GPU keeps tasks on the nodes that have one. The node's pool uses them all.
            variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            options |= {"num_gpus": 0.001, "runtime_env": {"env_vars": variables}}
        task = ray.remote(**options)(_run_block)
        job = ray.put((uuid.uuid4().hex, os.getcwd(), plan))

        def submit(values: list[Any], is_smallest: bool) -> Future[BlockResult]:
            future: Future[BlockResult] = task.remote(job, values, is_smallest).future()
            return future

        yield Engine(submit, lambda: max(int(ray.cluster_resources().get("CPU", 0)), 1), lambda: plan.batch or 1)
    finally:
        if not was_connected:
            ray.shutdown()


def _run_block(job: tuple[str, str, Plan], values: list[Any], is_smallest: bool) -> BlockResult:
    import ray

    name, directory, plan = job
    if name not in _steps:
        _steps.clear()
        try:
            if os.path.isdir(directory):
                os.chdir(directory)
                sys.path.insert(0, directory)
            plan.require_unchanged()
            pool = gpupool.shared(f"job {name} on {ray.get_runtime_context().get_node_id()}", **plan.pool_options)
            _steps[name] = Steps(plan, plan.load_model(pool)[0])
        except Exception as error:
            raise JobError(f"a node could not start the job: {describe(error)}") from error
    return _steps[name].run(values, is_smallest)

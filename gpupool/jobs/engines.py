"""Runs blocks on this machine, or as Ray tasks.

On one machine, one pool holds the model and a CPU pool prepares and finishes its items. With the model on the CPU
anyway, one pool does all three steps, so that no item travels between them.

Ray hands blocks out, and runs them again elsewhere when a node is lost. The tasks on one node meet in a shared
pool, so each node holds one copy of the model for each GPU.
"""

import os
import signal
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gpupool
from gpupool.errors import JobError
from gpupool.jobs.errors import describe, import_extra
from gpupool.jobs.steps import BlockResult, Plan, Steps

_FOR_BOTH_POOLS = {"env", "startup_timeout", "max_memory"}

_steps: dict[str, Steps] = {}  # in a Ray worker: that of the job that it last served


@dataclass
class Engine:
    submit: Callable[[list[Any], bool], Future[BlockResult]]  # with the arguments of `Steps.run`
    slots: Callable[[], int]  # how many blocks can run at once
    least_block: Callable[[], int]  # the items that it takes to fill the model's batches
    unbatched_because: str | None = None
    verify: Callable[[], None] = lambda: None  # raises if results may come from other code than the job's


@contextmanager
def local_engine(plan: Plan, cpu_processes: int | None) -> Iterator[Engine]:
    options = plan.pool_options
    with ExitStack() as stack:
        cpus = models = stack.enter_context(gpupool.Pool(**options))
        is_on_cpu = not plan.is_factory and not plan.providers and models.stats().workers[0].device == "cpu"
        # Any other option is meant for the model alone.
        if not is_on_cpu or cpu_processes or options.keys() - _FOR_BOTH_POOLS - {"devices"}:
            common = {name: options[name] for name in _FOR_BOTH_POOLS & options.keys()}
            cpus = stack.enter_context(gpupool.Pool(cpu_processes, devices="cpu", **common))
        model, unbatched_because = plan.load_model(models)
        steps, slots = cpus.load(Steps, plan, model), len(cpus.stats().workers)
        restarts, least_block = 0, 1 if plan.is_factory or unbatched_because else plan.max_batch

        def verify() -> None:
            nonlocal restarts, least_block
            now = None
            with suppress(gpupool.PoolBroken):  # what has finished must still be stored
                stats = models.stats()
                now = stats.restarts + cpus.stats().restarts
                if plan.is_factory:  # only its batches show its limit
                    least_block = 2 * max(stats.batches.sizes, default=0)
            if restarts != now:
                plan.require_unchanged()
                restarts = now or 0

        def submit(values: list[Any], is_smallest: bool) -> Future[BlockResult]:
            return gpupool.submit(steps.run, values, is_smallest)

        yield Engine(submit, lambda: slots, lambda: least_block, unbatched_because, verify)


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

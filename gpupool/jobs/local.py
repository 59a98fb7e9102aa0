"""Runs blocks on this machine: one pool holds the model, and a CPU pool prepares and finishes its items.

With the model on the CPU anyway, one pool does all three steps, so that no item travels between them.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gpupool
from gpupool.jobs.steps import BlockResult, Plan, Steps

_FOR_BOTH_POOLS = {"env", "startup_timeout", "max_memory"}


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

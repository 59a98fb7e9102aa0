"""Runs blocks on this machine: one pool holds the model, and a CPU pool prepares and finishes its items.

With the model on the CPU anyway, one pool does all three steps, so that no item travels between them.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import gpupool
from gpupool.jobs.stage import BlockResult, Plan, Stage

_FOR_BOTH_POOLS = {"env", "startup_timeout", "max_memory"}


@dataclass
class Engine:
    submit: Callable[[list[Any]], Future[BlockResult]]
    slots: Callable[[], int]  # how many blocks can run at once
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
        stage, slots = cpus.load(Stage, plan, model), len(cpus.stats().workers)
        restarts = 0

        def verify() -> None:
            nonlocal restarts
            if restarts != (now := models.stats().restarts + cpus.stats().restarts):
                plan.require_unchanged()
                restarts = now

        yield Engine(lambda values: gpupool.submit(stage.run, values), lambda: slots, unbatched_because, verify)

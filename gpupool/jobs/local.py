"""Runs blocks on this machine: one pool holds the model, and a CPU pool prepares and finishes its items."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gpupool
from gpupool.jobs.stage import BlockResult, Plan, Stage


@dataclass
class Engine:
    submit: Callable[[list[Any]], Future[BlockResult]]
    slots: Callable[[], int]  # how many blocks can run at once
    unbatched_because: str | None = None
    verify: Callable[[], None] = lambda: None  # raises if results may come from other code than the job's


@contextmanager
def local_engine(plan: Plan, cpu_processes: int | None) -> Iterator[Engine]:
    options = plan.pool_options
    helpers = {name: options[name] for name in ("env", "startup_timeout", "max_memory") if name in options}
    with gpupool.Pool(**options) as models, gpupool.Pool(cpu_processes, devices="cpu", **helpers) as cpus:
        model, unbatched_because = plan.load_model(models)
        stage, slots = cpus.load(Stage, plan, model), len(cpus.stats().workers)
        restarts = 0

        def verify() -> None:
            nonlocal restarts
            if restarts != (now := models.stats().restarts + cpus.stats().restarts):
                plan.require_unchanged()
                restarts = now

        yield Engine(lambda values: gpupool.submit(stage.run, values), lambda: slots, unbatched_because, verify)

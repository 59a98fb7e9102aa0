"""Runs blocks on this machine, or as Ray tasks.

On one machine, one pool holds the model and a CPU pool prepares and finishes its items. With the model on the CPU
anyway, one pool does all three steps, so that no item travels between them.

Ray hands blocks out, and runs them again elsewhere when a node is lost. The tasks that it grants a share of the same
GPU meet in a shared pool, so each GPU holds one copy of the model.
"""

import math
import os
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import gpupool
from gpupool.errors import JobError
from gpupool.jobs import identity
from gpupool.jobs.errors import describe, import_extra
from gpupool.jobs.items import Block
from gpupool.jobs.steps import BlockResult, Plan, Steps, make_steps

_FOR_BOTH_POOLS = {"env", "startup_timeout", "max_memory"}
_ASK_FOR_FILES_EVERY = 5.0  # seconds. A factory may leave its weights for a later call to read.
_WAIT_FOR_FILES = 2.0


class Findings(NamedTuple):
    has_failed_check: bool  # of batching
    weights: dict[str, identity.FileDigest]  # empty if the workers were not asked


class Inspector:
    """Finds out whether a block's rows came from the job's own code and weights, and from batches that hold."""

    def __init__(self, plan: Plan, models: gpupool.Pool, cpus: gpupool.Pool) -> None:
        self._plan, self._models, self._cpus = plan, models, cpus
        self._workers: set[int] | None = None
        self._named = identity.weights_named(identity.texts_in(plan.model)) if plan.is_factory else {}
        self._seen: dict[str, identity.FileDigest] = {}
        self._asked: Any = None
        self._asked_at = -math.inf
        self._inspections = 0
        self.largest_batch = 0

    def inspect(self, is_idle: bool = False) -> Findings:
        """`is_idle` is for before the first block and after the last, when any worker answers at once."""
        self._inspections += 1
        has_failed_check, workers = False, None
        with suppress(gpupool.PoolBroken):  # what has finished must still be stored
            stats = self._models.stats()
            has_failed_check, self.largest_batch = stats.batches.failed_checks > 0, max(stats.batches.sizes, default=0)
            others = [] if self._cpus is self._models else self._cpus.stats().workers
            workers = {stats.restarts, *(worker.pid for worker in stats.workers + others)}
        is_replaced = workers is None or (self._workers is not None and workers != self._workers)
        if is_replaced:
            self._plan.require_unchanged()
            identity.require_same_weights(self._seen)
        self._workers = workers
        if not self._plan.is_factory:
            return Findings(has_failed_check, {})
        if is_idle:
            self._asked = None
        return Findings(False, self._weights(is_idle or is_replaced or self._inspections <= 3, is_idle))

    def _weights(self, is_urgent: bool, is_idle: bool) -> dict[str, identity.FileDigest]:
        """The worker that is asked may be busy for long, so its answer may come at a later inspection."""
        try:
            if self._asked is None and (is_urgent or time.monotonic() > self._asked_at + _ASK_FOR_FILES_EVERY):
                self._asked, self._asked_at = self._models.apply_async(identity.weights_read), time.monotonic()
                self._asked.wait(None if is_idle else _WAIT_FOR_FILES * is_urgent)
            if self._asked is None or not self._asked.ready():
                return {}
            asked, self._asked = self._asked, None
            read = self._named | asked.get()
        except (gpupool.PoolBroken, gpupool.WorkerLost):
            return {}
        self._seen |= (seen := identity.weight_digests(read))
        return seen


@dataclass
class Engine:
    submit: Callable[[Block, bool, int], Future[BlockResult]]  # with the arguments of `Steps.run`
    slots: Callable[[], int]  # how many blocks can run at once
    least_block: Callable[[], int]  # the items that it takes to fill the model's batches
    findings: Callable[[BlockResult | None], Findings]  # for a block that has finished, or for none in flight
    unbatched_because: str | None = None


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
        inspector = Inspector(plan, models, cpus)
        model, unbatched_because = plan.load_model(models)
        is_merged = _is_merged(plan, unbatched_because)
        steps, slots = cpus.load(make_steps, plan, model, is_merged), len(cpus.stats().workers)

        def least_block() -> int:
            if plan.is_factory:  # only its batches show its limit
                return max(2 * inspector.largest_batch, 1)
            return plan.max_batch if is_merged or plan.collate else 1

        def submit(block: Block, is_smallest: bool, most_bytes: int) -> Future[BlockResult]:
            return gpupool.submit(steps.run, block, is_smallest, most_bytes)

        yield Engine(
            submit, lambda: slots, least_block, lambda result: inspector.inspect(result is None), unbatched_because
        )


def _is_merged(plan: Plan, unbatched_because: str | None) -> bool:
    return plan.may_merge and unbatched_because is None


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
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        ratios = [node["CPU"] // node["GPU"] for node in nodes if node.get("GPU") and node.get("CPU")]
        # Ray fills one GPU before it grants the next. With these shares, a node's CPUs reach all of its GPUs.
        per_gpu = 0 if plan.pool_options.get("devices") == "cpu" or not ratios else max(int(min(ratios)), 1)
        share = math.floor(1e4 / per_gpu) / 1e4 if per_gpu else 0  # Ray counts to four decimal places
        # Without `max_calls=0`, each task that has a GPU would get a new process.
        task = ray.remote(num_cpus=1, num_gpus=share, max_calls=0, max_retries=2)(_run_block)
        job = ray.put((uuid.uuid4().hex, os.getcwd(), plan))

        def submit(block: Block, is_smallest: bool, most_bytes: int) -> Future[BlockResult]:
            future: Future[BlockResult] = task.remote(job, block, is_smallest, most_bytes).future()
            return future

        def slots() -> int:
            resources = ray.cluster_resources()
            return max(int(resources.get("GPU", 0) * per_gpu if per_gpu else resources.get("CPU", 0)), 1)

        def findings(result: BlockResult | None) -> Findings:
            return Findings(False, {}) if result is None else Findings(*result.findings)

        yield Engine(submit, slots, lambda: plan.batch or 1, findings)
    finally:
        if not was_connected:
            ray.shutdown()


# In a Ray worker: for the job that it last served, and for each GPU that it has been granted.
_serving: dict[tuple[str, str], tuple[Steps, Inspector]] = {}


def _run_block(job: tuple[str, str, Plan], block: Block, is_smallest: bool, most_bytes: int) -> BlockResult:
    import ray

    name, directory, plan = job
    granted = ",".join(map(str, ray.get_gpu_ids()))
    if (name, granted) not in _serving:
        for earlier in [each for each in _serving if each[0] != name]:
            del _serving[earlier]
        try:
            if os.path.isdir(directory):
                os.chdir(directory)
                sys.path.insert(0, directory)
            plan.require_unchanged()
            options = dict(plan.pool_options)
            options["env"] = {**(options.get("env") or {}), "CUDA_VISIBLE_DEVICES": granted}
            where = f"{ray.get_runtime_context().get_node_id()} {granted}".strip()
            pool = gpupool.shared(f"job {name} on {where}", **options)
            inspector = Inspector(plan, pool, pool)
            model, unbatched_because = plan.load_model(pool)
            _serving[name, granted] = make_steps(plan, model, _is_merged(plan, unbatched_because)), inspector
        except Exception as error:
            raise JobError(f"a node could not start the job: {describe(error)}") from error
    steps, inspector = _serving[name, granted]
    result = steps.run(block, is_smallest, most_bytes)
    result.findings = inspector.inspect()
    return result

"""An engine runs a job's blocks: on this machine, or as Ray tasks.

On one machine, one pool holds the model, and a CPU pool prepares and finishes its items. With the model on the CPU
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
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import gpupool
from gpupool.errors import JobError
from gpupool.jobs import identity
from gpupool.jobs.errors import describe, import_extra
from gpupool.jobs.items import Block
from gpupool.jobs.steps import BlockResult, Plan, Steps, make_steps

_FOR_BOTH_POOLS = {"env", "startup_timeout", "max_memory"}  # any other option is for the model's pool alone
_ASK_FOR_WEIGHTS_EVERY = 5.0  # seconds. A factory may leave its weights for a later call to read.
_EAGER_INSPECTIONS = 3  # at the start, when a factory is most likely to read more weights


class Inspection(NamedTuple):
    """What the job must know before it stores a block's rows."""

    has_failed_check: bool  # whether a check of batching has failed
    weights: dict[str, identity.FileDigest]  # the files that a factory has read, or none if its pool was not asked


class Engine(Protocol):
    unbatched_because: str | None  # why the model runs its items singly, although batches were asked for

    def submit(self, block: Block, is_smallest: bool, most_bytes: int) -> Future[BlockResult]:
        """Starts `Steps.run` in a CPU worker."""

    def workers(self) -> int:
        """How many blocks can run at once."""

    def least_block(self) -> int:
        """How many items it takes to fill the model's batches."""

    def inspect(self, result: BlockResult | None = None) -> Inspection:
        """Inspects the pools after a block has finished, or with None while no block is running."""


class Inspector:
    """Finds out whether a block's rows came from the job's own code and weights, and from batches that are right."""

    def __init__(self, plan: Plan, models: gpupool.Pool, cpus: gpupool.Pool) -> None:
        self._plan, self._models, self._cpus = plan, models, cpus
        self._workers: tuple[int, set[int]] | None = None  # the restarts and the pids, at the last inspection
        self._named = identity.weights_named(identity.texts_in(plan.model)) if plan.is_factory else {}
        self._seen: dict[str, identity.FileDigest] = {}  # all the weights that have been read
        self._asked_at = -math.inf
        self._inspections = 0
        self.largest_batch = 0  # that the model's pool has run

    def inspect(self, is_idle: bool = False) -> Inspection:
        """`is_idle` is for before the first block and after the last."""
        self._inspections += 1
        has_failed_check, workers = False, None
        with suppress(gpupool.PoolBroken):  # what has finished must still be stored
            stats = self._models.stats()
            has_failed_check, self.largest_batch = stats.batches.failed_checks > 0, max(stats.batches.sizes, default=0)
            others = [] if self._cpus is self._models else self._cpus.stats().workers
            workers = stats.restarts, {worker.pid for worker in stats.workers + others}
        is_replaced = workers is None or (self._workers is not None and workers != self._workers)
        if is_replaced:  # a new worker has read the files as they are now
            _require_same_files(self._plan)
            identity.require_same_weights(self._seen)
        self._workers = workers
        if not self._plan.is_factory:
            return Inspection(has_failed_check, {})
        is_urgent = is_idle or is_replaced or self._inspections <= _EAGER_INSPECTIONS
        is_due = is_urgent or time.monotonic() > self._asked_at + _ASK_FOR_WEIGHTS_EVERY
        return Inspection(False, self._weights() if is_due else {})

    def _weights(self) -> dict[str, identity.FileDigest]:
        self._asked_at = time.monotonic()
        try:
            read = self._named | identity.weights_read(self._models._files_read())
        except gpupool.PoolBroken:
            return {}
        self._seen |= (seen := identity.weight_digests(read))
        return seen


def _require_same_files(plan: Plan) -> None:
    """Raises if the model or a function has been edited since the job began."""
    for role, now in identity.fingerprints_on_disk(plan.fingerprints, plan.model, plan.version).items():
        if now != plan.fingerprints[role]:
            raise JobError(f"a worker has started with another {role} than the job did. Undo the change to resume.")


class _Model(NamedTuple):
    """A job's model, loaded in a pool."""

    handle: Any
    is_merged: bool = False  # whether the pool runs its items in batches
    unbatched_because: str | None = None


def _asks_for_batches(plan: Plan) -> bool:
    """Whether the pool is to make batches of an ONNX model's feeds."""
    return plan.collate is None and plan.batch != 1


def _load_model(plan: Plan, pool: gpupool.Pool) -> _Model:
    if plan.is_factory:
        return _Model(pool.load(plan.model))
    if not _asks_for_batches(plan):
        return _Model(pool.session(plan.model, plan.sess_options, plan.providers))
    batching = gpupool.Batching(plan.max_batch, pad=plan.pad)
    session = pool.session(plan.model, plan.sess_options, plan.providers, batching=batching)
    reason = session.why_unbatched()
    return _Model(session, reason is None, reason and reason.partition(". ")[0])


# On one machine


@contextmanager
def local_engine(plan: Plan, cpu_processes: int | None) -> Iterator[Engine]:
    """Starts the job's pools, and ends them afterwards."""
    options = plan.pool_options
    with ExitStack() as stack:
        cpus = models = stack.enter_context(gpupool.Pool(**options))
        is_on_cpu = not plan.is_factory and not plan.providers and models.stats().workers[0].device == "cpu"
        if not is_on_cpu or cpu_processes or options.keys() - _FOR_BOTH_POOLS - {"devices"}:
            common = {name: options[name] for name in _FOR_BOTH_POOLS & options.keys()}
            cpus = stack.enter_context(gpupool.Pool(cpu_processes, devices="cpu", **common))
        elif _asks_for_batches(plan):
            # One worker loads the model before the others, and planning its batches imports onnx, which takes a
            # second. So that this is not waited for twice, all of them import it now.
            wait([models.submit(_import, "onnx") for _ in models.stats().workers])
        yield _LocalEngine(plan, models, cpus)


def _import(module: str) -> None:
    import_module(module)


class _LocalEngine:
    def __init__(self, plan: Plan, models: gpupool.Pool, cpus: gpupool.Pool) -> None:
        self._plan = plan
        self._inspector = Inspector(plan, models, cpus)
        self._model = _load_model(plan, models)
        self.unbatched_because = self._model.unbatched_because
        self._steps = cpus.load(make_steps, plan, self._model.handle, self._model.is_merged)
        self._workers = len(cpus.stats().workers)

    def submit(self, block: Block, is_smallest: bool, most_bytes: int) -> Future[BlockResult]:
        return gpupool.submit(self._steps.run, block, is_smallest, most_bytes)

    def workers(self) -> int:
        return self._workers

    def least_block(self) -> int:
        if self._plan.is_factory:  # only its batches show its limit
            return max(2 * self._inspector.largest_batch, 1)
        return self._plan.max_batch if self._model.is_merged or self._plan.collate else 1

    def inspect(self, result: BlockResult | None = None) -> Inspection:
        return self._inspector.inspect(is_idle=result is None)


# On Ray


@contextmanager
def ray_engine(plan: Plan, address: str) -> Iterator[Engine]:
    """Connects to Ray for as long as the job runs, unless this process is connected already."""
    ray: Any = import_extra("ray", "ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                on_terminate = signal.getsignal(signal.SIGTERM)
                ray.init(address, logging_level="WARNING")
                if signal.getsignal(signal.SIGTERM) is not on_terminate:  # Ray puts in its own
                    signal.signal(signal.SIGTERM, on_terminate)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise JobError(f"could not reach Ray at {address}: {error}") from error
            stack.callback(ray.shutdown)
        yield _RayEngine(ray, plan)


class _RayEngine:
    unbatched_because: str | None = None  # only the nodes know

    def __init__(self, ray: Any, plan: Plan) -> None:
        self._ray, self._plan = ray, plan
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus_per_gpu = [node["CPU"] // node["GPU"] for node in nodes if node.get("GPU") and node.get("CPU")]
        uses_gpus = bool(cpus_per_gpu) and plan.pool_options.get("devices") != "cpu"
        # Ray fills one GPU before it grants the next. With these shares, a node's CPUs reach all of its GPUs.
        self._tasks_per_gpu = max(int(min(cpus_per_gpu)), 1) if uses_gpus else 0
        share = math.floor(1e4 / self._tasks_per_gpu) / 1e4 if uses_gpus else 0  # Ray counts to four decimal places
        # Without `max_calls=0`, each task that has a GPU would get a new process.
        self._task = ray.remote(num_cpus=1, num_gpus=share, max_calls=0, max_retries=2)(_run_block)
        self._job = ray.put((uuid.uuid4().hex, os.getcwd(), plan))

    def submit(self, block: Block, is_smallest: bool, most_bytes: int) -> Future[BlockResult]:
        future: Future[BlockResult] = self._task.remote(self._job, block, is_smallest, most_bytes).future()
        return future

    def workers(self) -> int:
        resources, per_gpu = self._ray.cluster_resources(), self._tasks_per_gpu
        return max(int(resources.get("GPU", 0) * per_gpu if per_gpu else resources.get("CPU", 0)), 1)

    def least_block(self) -> int:
        return self._plan.batch or 1

    def inspect(self, result: BlockResult | None = None) -> Inspection:
        return Inspection(False, {}) if result is None else Inspection(*result.inspection)


# What a Ray worker has loaded for the job that it last served, by the job's name and the GPU that Ray granted.
_serving: dict[tuple[str, str], tuple[Steps, Inspector]] = {}


def _run_block(job: tuple[str, str, Plan], block: Block, is_smallest: bool, most_bytes: int) -> BlockResult:
    """The Ray task. `job` has a name of its own for this run, the driver's current directory, and the plan."""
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
            _require_same_files(plan)
            options = dict(plan.pool_options)
            options["env"] = {**(options.get("env") or {}), "CUDA_VISIBLE_DEVICES": granted}
            where = f"{ray.get_runtime_context().get_node_id()} {granted}".strip()
            pool = gpupool.shared(f"job {name} on {where}", **options)
            inspector = Inspector(plan, pool, pool)
            model = _load_model(plan, pool)
            _serving[name, granted] = make_steps(plan, model.handle, model.is_merged), inspector
        except Exception as error:
            raise JobError(f"a node could not start the job: {describe(error)}") from error
    steps, inspector = _serving[name, granted]
    result = steps.run(block, is_smallest, most_bytes)
    result.inspection = inspector.inspect()
    return result

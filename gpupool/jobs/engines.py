"""An engine runs a job's blocks: on this machine, or as Ray tasks.

On one machine, one pool holds the model, and a CPU pool prepares and finishes its items. With the model on the CPU
anyway, one pool does all three steps, so that no item travels between them.

Ray hands blocks out, and runs them again elsewhere when a node is lost. The tasks that it grants a share of the same
GPU meet in a shared pool, so each GPU holds one copy of the model. Each task's process has a CPU pool of one worker.
"""

import math
import os
import signal
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import gpupool
from gpupool.batching.options import UnaskedBatching
from gpupool.errors import JobError
from gpupool.jobs import identity
from gpupool.jobs.errors import describe, import_extra
from gpupool.jobs.items import Block
from gpupool.jobs.plan import Plan
from gpupool.jobs.steps import BlockResult, Limits, Steps
from gpupool.protocol.messages import CALLS, MODULES

_FOR_BOTH_POOLS = {"env", "startup_timeout", "max_memory"}  # any other option is for the model's pool alone


class Inspection(NamedTuple):
    """What the job must know before it stores a block's rows."""

    has_failed_check: bool  # whether a check of batching has failed
    files: dict[str, identity.FileDigest]  # those that the job's code has read so far


class Engine(Protocol):
    unbatched_because: str | None  # why the model runs its items singly, although batches were asked for

    def submit(self, block: Block, limits: Limits) -> Future[BlockResult]:
        """Starts `Steps.run` in a CPU worker."""

    def call(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Starts one of gpupool's own functions in a CPU worker."""

    def workers(self) -> int:
        """How many blocks can run at once."""

    def least_block(self) -> int:
        """How many items it takes to fill the model's batches."""

    def inspect(self, result: BlockResult | None, running: list[Block]) -> Inspection:
        """Inspects the pools when a block has given `result`, or with None before the first block.

        `running` has the blocks that are started and not yet stored, with the one that has just finished.
        """


def _require_same_code(plan: Plan) -> None:
    """Raises if the model or a function has been edited since the job began."""
    for role, now in identity.fingerprints_on_disk(plan.fingerprints, plan.model, plan.version).items():
        if now != plan.fingerprints[role]:
            raise JobError(f"a worker has started with another {role} than the job did. Undo the change to resume.")


def _batching(plan: Plan) -> gpupool.Batching:
    if plan.batch is None:
        return UnaskedBatching(plan.max_batch, pad=plan.pad, outputs=plan.outputs)
    return gpupool.Batching(plan.batch, pad=plan.pad)


def _asks_for_batches(plan: Plan) -> bool:
    """Whether the pool is to make batches of an ONNX model's feeds."""
    return not plan.is_factory and plan.collate is None and plan.batch != 1


def _cpu_pool(plan: Plan, processes: int | None) -> gpupool.Pool:
    options = plan.pool_options
    return gpupool.Pool(processes, devices="cpu", **{name: options[name] for name in _FOR_BOTH_POOLS & options.keys()})


# On one machine


@contextmanager
def local_engine(plan: Plan) -> Iterator[Engine]:
    """Starts the job's pools, and ends them afterwards."""
    options = plan.pool_options
    with ExitStack() as stack:
        cpus = models = stack.enter_context(gpupool.Pool(**options))
        is_on_cpu = not plan.is_factory and not plan.providers and models.stats().workers[0].device == "cpu"
        has_model_options = bool(options.keys() - _FOR_BOTH_POOLS - {"devices"})
        if not is_on_cpu or plan.cpu_processes or has_model_options:
            cpus = stack.enter_context(_cpu_pool(plan, plan.cpu_processes))
        elif _asks_for_batches(plan):
            # Planning a model's batches imports onnx, which takes a second. One worker loads the model before the
            # others do, so the job would wait for that import twice. All the workers import onnx now instead.
            wait([models.submit(_import, "onnx") for _ in models.stats().workers])
        yield _LocalEngine(plan, models, cpus)


def _import(module: str) -> None:
    import_module(module)


class _LocalEngine:
    """A job's model and steps, loaded in pools that may be one and the same."""

    def __init__(self, plan: Plan, models: gpupool.Pool, cpus: gpupool.Pool) -> None:
        self._plan = plan
        self._pools = [models] if cpus is models else [models, cpus]
        factory = plan.model if plan.is_factory else None
        self._files = identity.FilesRead([factory, plan.preprocess, plan.collate, plan.postprocess], plan.rules.key)
        self._last_seen: object = None  # the pools' restarts and pids, at the last inspection
        self._largest_batch = 0  # the most items that the model's pool has run at once
        self.unbatched_because: str | None = None
        self._is_merged = plan.is_factory or _asks_for_batches(plan)  # a factory may build a session that batches
        if plan.is_factory:
            model: Any = models.load(plan.model)
        else:
            batching = _batching(plan) if self._is_merged else None
            model = models.session(plan.model, plan.sess_options, plan.providers, batching=batching)
            if batching and (reason := model.why_unbatched()):
                self._is_merged, self.unbatched_because = False, reason.partition(". ")[0]
        self._model = model
        # A session's own files are not compared. Its model has a fingerprint, and a provider's cache changes no row.
        self._readers = self._pools if plan.is_factory else [cpus]
        own = () if plan.is_factory else models._files_read()
        self._ignored = {source.path for source in own if source.owner not in (MODULES, CALLS)}
        self._steps = cpus.load(Steps, plan, model, self._is_merged)
        self._workers = len(cpus.stats().workers)

    def submit(self, block: Block, limits: Limits) -> Future[BlockResult]:
        return gpupool.submit(self._steps.run, block, limits)

    def call(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._pools[-1].submit(function, *args)

    def workers(self) -> int:
        return self._workers

    def least_block(self) -> int:
        if (
            self._plan.is_factory
        ):  # the limit of its `@batched` method is unknown here, so leave room for larger batches
            return max(2 * self._largest_batch, 1)
        return self._plan.max_batch if self._is_merged or self._plan.collate else 1

    def inspect(self, result: BlockResult | None, running: list[Block]) -> Inspection:
        has_failed_check, workers, read = False, None, set()
        with suppress(gpupool.PoolBroken):  # the blocks that have finished must still be stored
            stats = [pool.stats() for pool in self._pools]
            has_failed_check = any(each.batches.failed_checks for each in stats)
            self._largest_batch = max(stats[0].batches.sizes, default=0)
            workers = [(each.restarts, {worker.pid for worker in each.workers}) for each in stats]
            read = {each for pool in self._readers for each in pool._files_read().items()}
        if result is not None and workers != self._last_seen:  # a new worker has read the files as they are now
            _require_same_code(self._plan)
            identity.require_same_files(self._files.digests)
        self._last_seen = workers
        items = (item for block in running for bundle in block for item in self._plan.rules.values(bundle))
        self._files.add({each for each in read if each[0].path not in self._ignored}, items, is_at_load=result is None)
        return Inspection(has_failed_check, self._files.digests)


# On Ray


@contextmanager
def ray_engine(plan: Plan) -> Iterator[Engine]:
    """Connects to Ray for as long as the job runs, unless this process is connected already."""
    ray: Any = import_extra("ray", "ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                on_terminate = signal.getsignal(signal.SIGTERM)
                ray.init(plan.ray, logging_level="WARNING")
                if signal.getsignal(signal.SIGTERM) is not on_terminate:  # Ray installs its own handler
                    signal.signal(signal.SIGTERM, on_terminate)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise JobError(f"could not reach Ray at {plan.ray}: {error}") from error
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

    def submit(self, block: Block, limits: Limits) -> Future[BlockResult]:
        future: Future[BlockResult] = self._task.remote(self._job, block, limits).future()
        return future

    def call(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = self._ray.remote(function).remote(*args).future()
        return future

    def workers(self) -> int:
        resources = self._ray.cluster_resources()
        tasks = resources.get("GPU", 0) * self._tasks_per_gpu if self._tasks_per_gpu else resources.get("CPU", 0)
        return max(int(tasks), 1)

    def least_block(self) -> int:
        return self._plan.batch or 1

    def inspect(self, result: BlockResult | None, running: list[Block]) -> Inspection:
        return Inspection(False, {}) if result is None else Inspection(*result.inspection)


# What a Ray worker has loaded for the job that it last served, by the job's name and the GPU that Ray granted.
_serving: dict[tuple[str, str], _LocalEngine] = {}


def _run_block(job: tuple[str, str, Plan], block: Block, limits: Limits) -> BlockResult:
    """The Ray task. `job` holds a unique name for this run, the driver's current directory, and the plan."""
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
            _require_same_code(plan)
            options = dict(plan.pool_options)
            options["env"] = {**(options.get("env") or {}), "CUDA_VISIBLE_DEVICES": granted}
            where = f"{ray.get_runtime_context().get_node_id()} {granted}".strip()
            pool = gpupool.shared(f"job {name} on {where}", **options)
            engine = _LocalEngine(plan, pool, _cpu_pool(plan, 1))
            engine.inspect(None, [])
            _serving[name, granted] = engine
        except Exception as error:
            raise JobError(f"a node could not start the job: {describe(error)}") from error
    result = _serving[name, granted].submit(block, limits).result()
    result.inspection = _serving[name, granted].inspect(result, [block])
    return result

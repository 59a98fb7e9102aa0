"""A worker pool with spawn-safe GPU initialisation."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpupool.client.asynchronous import acall as acall
    from gpupool.client.asynchronous import astream as astream
    from gpupool.client.executor import Executor as Executor
    from gpupool.client.functions import imap as imap
    from gpupool.client.functions import options as options
    from gpupool.client.functions import pinned as pinned
    from gpupool.client.functions import submit as submit
    from gpupool.client.pool import Pool as Pool
    from gpupool.client.session import InferenceSession as InferenceSession
    from gpupool.client.shared import preload as preload
    from gpupool.client.shared import shared as shared
    from gpupool.jobs.errors import JobError as JobError
    from gpupool.jobs.run import run_job as run_job
    from gpupool.wire.batching import Batching as Batching
    from gpupool.wire.batching import batched as batched
    from gpupool.wire.context import current_worker as current_worker
    from gpupool.wire.errors import GpuPoolError as GpuPoolError
    from gpupool.wire.errors import Overloaded as Overloaded
    from gpupool.wire.errors import PoolBroken as PoolBroken
    from gpupool.wire.errors import RemoteError as RemoteError
    from gpupool.wire.errors import StartupError as StartupError
    from gpupool.wire.errors import TaskTimeout as TaskTimeout
    from gpupool.wire.errors import WorkerLost as WorkerLost
    from gpupool.wire.options import ExecutionMode as ExecutionMode
    from gpupool.wire.options import ExecutionOrder as ExecutionOrder
    from gpupool.wire.options import GraphOptimizationLevel as GraphOptimizationLevel
    from gpupool.wire.options import RunOptions as RunOptions
    from gpupool.wire.options import SessionOptions as SessionOptions
    from gpupool.wire.tensor import DeviceTensor as DeviceTensor
else:
    # Names load on first use: the coordinator imports this package too, and must stay free of NumPy.
    _EXPORTS = {
        "client.executor": "Executor",
        "client.asynchronous": "acall astream",
        "client.functions": "imap options pinned submit",
        "client.shared": "preload shared",
        "client.pool": "Pool",
        "client.session": "InferenceSession",
        "jobs.errors": "JobError",
        "jobs.run": "run_job",
        "wire.batching": "Batching batched",
        "wire.tensor": "DeviceTensor",
        "wire.context": "current_worker",
        "wire.errors": "GpuPoolError Overloaded PoolBroken RemoteError StartupError TaskTimeout WorkerLost",
        "wire.options": "ExecutionMode ExecutionOrder GraphOptimizationLevel RunOptions SessionOptions",
    }
    _HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'gpupool' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"gpupool.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return __all__

"""A worker pool with spawn-safe GPU initialisation."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from gpupool import exiting as exiting  # importing it registers its handler
from gpupool import ort_watch as _ort_watch

_ort_watch.start()

if TYPE_CHECKING:
    from gpupool.batching.options import Batching as Batching
    from gpupool.batching.options import batched as batched
    from gpupool.client.asynchronous import acall as acall
    from gpupool.client.asynchronous import astream as astream
    from gpupool.client.executor import Executor as Executor
    from gpupool.client.functions import broadcast as broadcast
    from gpupool.client.functions import imap as imap
    from gpupool.client.functions import options as options
    from gpupool.client.functions import pinned as pinned
    from gpupool.client.functions import submit as submit
    from gpupool.client.handles.session import Session
    from gpupool.client.pool import Pool as Pool
    from gpupool.client.shared.patch import patch as patch
    from gpupool.client.shared.pool import preload as preload
    from gpupool.client.shared.pool import shared as shared
    from gpupool.context import current_worker as current_worker
    from gpupool.errors import GpuPoolError as GpuPoolError
    from gpupool.errors import JobError as JobError
    from gpupool.errors import Overloaded as Overloaded
    from gpupool.errors import PoolBroken as PoolBroken
    from gpupool.errors import RemoteError as RemoteError
    from gpupool.errors import StartupError as StartupError
    from gpupool.errors import TaskTimeout as TaskTimeout
    from gpupool.jobs.run import read_job as read_job
    from gpupool.jobs.run import run_job as run_job
    from gpupool.model.interface import DeviceTensor as DeviceTensor
    from gpupool.model.options import ExecutionMode as ExecutionMode
    from gpupool.model.options import ExecutionOrder as ExecutionOrder
    from gpupool.model.options import GraphOptimizationLevel as GraphOptimizationLevel
    from gpupool.model.options import RunOptions as RunOptions
    from gpupool.model.options import SessionOptions as SessionOptions
    from gpupool.values.exceptions import WorkerLost as WorkerLost

    InferenceSession = Session  # as `isinstance` has it, what `Pool.session` returns is one too
else:
    # Names load on first use: the coordinator imports this package too, and must stay free of NumPy.
    _EXPORTS = {
        "batching.options": "Batching batched",
        "client.asynchronous": "acall astream",
        "client.executor": "Executor",
        "client.functions": "broadcast imap options pinned submit",
        "client.pool": "Pool",
        "client.shared.patch": "patch",
        "client.shared.pool": "InferenceSession preload shared",
        "context": "current_worker",
        "errors": "GpuPoolError JobError Overloaded PoolBroken RemoteError StartupError TaskTimeout",
        "jobs.run": "read_job run_job",
        "model.interface": "DeviceTensor",
        "model.options": "ExecutionMode ExecutionOrder GraphOptimizationLevel RunOptions SessionOptions",
        "values.exceptions": "WorkerLost",
    }
    _HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'gpupool' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"gpupool.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return __all__

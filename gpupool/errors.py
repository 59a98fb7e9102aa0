"""The exceptions that gpupool raises. Each one's type says whose fault it is.

`WorkerLost` is in `values/exceptions.py`, as its base class is slow to import and the coordinator has no use for it.
"""

from gpupool.checks import public


@public
class GpuPoolError(Exception):
    """The base of gpupool's own errors."""


@public
class StartupError(GpuPoolError):
    """A worker, a resident or an execution provider did not start. The real error is its `__cause__`."""


@public
class TaskTimeout(GpuPoolError):
    """The call ran past its `timeout`, and its worker was replaced."""


@public
class PoolBroken(GpuPoolError):
    """The pool ended before this call did."""


@public
class Overloaded(GpuPoolError):
    """The call never ran: too many calls or bytes were already waiting, or it waited past its `queue_timeout`."""


@public
class RemoteError(GpuPoolError):
    """Stands for a worker's exception that cannot, or must not, be rebuilt in the caller."""

    def __init__(self, type_name: str, message: str, traceback: str) -> None:
        super().__init__(type_name, message, traceback)
        self.type_name = type_name
        self.message = message
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}"


@public
class JobError(GpuPoolError):
    """A job was refused, or had to stop. What it had written is whole, and the same call resumes it."""

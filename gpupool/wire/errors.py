"""The exceptions that gpupool raises. Each one's type says whose fault it is."""

from concurrent.futures.process import BrokenProcessPool


class GpuPoolError(Exception):
    """The base of gpupool's own errors."""


class StartupError(GpuPoolError):
    """A worker, a resident or an execution provider did not start. The real error is its `__cause__`."""


class WorkerLost(GpuPoolError, BrokenProcessPool):
    """The worker died while it ran this call. The pool itself carries on."""


class TaskTimeout(GpuPoolError):
    """The call ran past its `timeout`, and its worker was replaced."""


class PoolBroken(GpuPoolError):
    """The pool ended before this call did."""


class Overloaded(GpuPoolError):
    """The call was refused because `max_pending` calls are already waiting."""


class RemoteError(GpuPoolError):
    """Stands for a worker's exception that cannot, or must not, be rebuilt in the caller."""

    def __init__(self, type_name: str, message: str, traceback: str) -> None:
        super().__init__(type_name, message, traceback)
        self.type_name = type_name
        self.message = message
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}"

"""Decides when this worker must be replaced. A retiring worker claims no new work, so no call runs on a broken GPU."""

import re

from gpupool.errors import GpuPoolError
from gpupool.protocol.host import private_memory
from gpupool.protocol.journal import Page
from gpupool.protocol.messages import Finished, Limits, Run
from gpupool.values.exceptions import describe, failure_from
from gpupool.worker import cuda

# How ONNX Runtime, PyTorch and CuPy word the errors after which CUDA refuses all further work.
_FATAL_TEXT = re.compile(
    rf"CUDA failure (?:{'|'.join(map(str, cuda.FATAL_ERRORS))})\b"
    r"|CUDA error: (?:an illegal (?:memory access|instruction)|device-side assert|unspecified launch failure"
    r"|misaligned address|the launch timed out|hardware stack error|invalid program counter"
    r"|operation not supported on global/shared address space)"
    r"|cudaError(?:IllegalAddress|Assert|LaunchFailure|LaunchTimeout|MisalignedAddress|IllegalInstruction"
    r"|HardwareStackError|InvalidAddressSpace|InvalidPc|Contained)\b"
    r"|CUDA_ERROR_(?:ILLEGAL_ADDRESS|ASSERT|LAUNCH_FAILED|LAUNCH_TIMEOUT|MISALIGNED_ADDRESS"
    r"|ILLEGAL_INSTRUCTION|HARDWARE_STACK_ERROR|INVALID_ADDRESS_SPACE|INVALID_PC|CONTAINED)\b"
)
_PAST_OWN_LIMIT = "is smaller than requested bytes"  # how a session says that it has reached its gpu_mem_limit
# How CUDA, its libraries, TensorRT, C++ and ONNX Runtime's arena word a lack of memory.
_OUT_OF_MEMORY_TEXT = re.compile(
    r"out[ _]?of[ _]?memory|cudaErrorMemoryAllocation|alloc(?:ation)?[ _]failed|(?:failed to|cannot) allocate|bad_alloc"
    rf"|{_PAST_OWN_LIMIT}",
    re.IGNORECASE,
)


class Health:
    """Holds the worker to `maxtasksperchild` and `max_memory`, and remembers a broken device."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tasks = 0
        self.has_limits = limits.max_tasks is not None or limits.max_memory is not None
        self.retiring: str | None = None  # why the worker must be replaced, once it must
        self._is_broken = False

    def claim(self, run: Run, page: Page) -> bool:
        """Claims a dispatch, unless the coordinator has taken it back or this worker must leave it to others.

        A retiring worker whose device works still serves its pins, as their state is here.
        """
        if self.retiring and (self._is_broken or run.pin is None):
            return False
        return page.claim(run.ticket)

    def give_up_device(self, report: Finished, error: BaseException) -> None:
        """Retires the worker at once. The `error` that broke its device travels in the dispatch's report."""
        self._is_broken = True
        self.retiring = "its GPU context is broken"
        report.device_error = failure_from("raised", error)

    def is_spent(self, task_ended: bool) -> bool:
        """Counts a task if one has ended, checks the limits, and says whether the worker is retiring."""
        limits = self._limits
        self._tasks += task_ended
        if limits.max_tasks is not None and self._tasks >= limits.max_tasks:
            self.retiring = f"it has run its {limits.max_tasks} tasks (maxtasksperchild)"
        # Only private memory counts, as a new worker would map the same segments and libraries.
        elif limits.max_memory is not None and (private := private_memory()) > limits.max_memory:
            self.retiring = f"it holds {private / 1e6:,.0f} MB, which is over max_memory"
        return self.retiring is not None


def broke_device(error: BaseException) -> bool:
    """Whether CUDA is unusable in this process after `error`."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    # An error that came from another pool speaks of that pool's device.
    from_elsewhere = any(isinstance(e, GpuPoolError) or type(e).__name__ == "RemoteTraceback" for e in chain)
    if not from_elsewhere and any(_FATAL_TEXT.search(describe(link)) for link in chain):
        return True
    # The same fault can show as a cuBLAS or cuDNN error, with other numbers, so ask the device too.
    return cuda.is_context_broken()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a load or a run failed for lack of memory, which says nothing of the model or of its inputs."""
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY_TEXT.search(describe(error)) is not None


def is_device_full(error: BaseException) -> bool:
    """Whether a load or a run on a device failed for a lack of memory that freeing other sessions could mend."""
    return is_out_of_memory(error) and _PAST_OWN_LIMIT not in describe(error) and not broke_device(error)

"""What this process is. A worker fills this in, and the client reads it without importing the worker."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gpupool.protocol.journal import CaptureNote
from gpupool.protocol.messages import Server, Verdict


@dataclass(frozen=True)
class WorkerInfo:
    index: int
    device: str  # "cpu", or "cuda:" and the GPU's entry in the owner's CUDA_VISIBLE_DEVICES


@dataclass
class WorkerContext:
    info: WorkerInfo
    address: str
    peer: int
    server: Server
    shared_key: str | None
    no_gpu_reason: str | None
    capture_note: CaptureNote
    warnings: dict[str, bool] = field(default_factory=dict)  # and whether each has been sent
    verdicts: deque[Verdict] = field(default_factory=deque)  # those that have changed since they were sent
    # The shared resident with a token, built from its pickled recipe if this worker does not have it yet.
    shared_resident: Callable[[str, Any], object] = field(init=False)
    # Told of each resident that code in this worker gets hold of through a handle.
    lend: Callable[[object], None] = field(init=False)
    # Each file that its answers depend on, with the version that it read, and whether a build or an import read it.
    files_read: Callable[[], list[tuple[bytes, str, bool]]] = field(init=False)
    tokens: dict[str, int] = field(default_factory=dict)
    residents: dict[int, object] = field(default_factory=dict)
    # The residents that unpickled handles have turned into, since the worker last cleared this.
    resolved: set[int] = field(default_factory=set)


worker: WorkerContext | None = None


def current_worker() -> WorkerInfo | None:
    """The `index` and `device` of the worker that this code runs in, or None anywhere else."""
    return None if worker is None else worker.info


def warn(message: str) -> None:
    """From a worker to the `gpupool` logger in the caller, once."""
    if worker is not None:
        worker.warnings.setdefault(message, False)


def report(verdict: Verdict) -> None:
    """From a worker to the coordinator, ahead of the reply to the call that is running."""
    if worker is not None:
        worker.verdicts.append(verdict)


def local_imap(
    function: Callable[[Any], Any], items: Iterable[Any], return_exceptions: bool, progress: bool
) -> Iterator[Any]:
    if progress:
        from tqdm.auto import tqdm

        items = tqdm(items)
    for item in items:
        try:
            result = function(item)
        except Exception as error:
            if not return_exceptions:
                raise
            result = error
        yield result

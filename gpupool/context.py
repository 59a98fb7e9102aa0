"""What code can learn of the worker that it runs in. The worker fills this in, so nothing has to import it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from gpupool.protocol.messages import Failure, Verdict, WorkerSetup


@dataclass(frozen=True)
class WorkerInfo:
    """Which of its pool's workers a process is."""

    index: int  # from 0; a replacement keeps the index of the worker that it replaces
    device: str  # "cpu", or "cuda:" and the GPU's entry in the owner's CUDA_VISIBLE_DEVICES


@dataclass
class WorkerContext:
    """The state that a worker shares with the handles, sessions and pickles that are used inside it."""

    setup: WorkerSetup
    warnings: dict[str, bool] = field(default_factory=dict)  # by message, whether it has been sent
    verdicts: deque[Verdict] = field(default_factory=deque)  # not yet sent to the coordinator
    # Takes a token and a pickled recipe. Returns that shared resident, and builds it if this worker does not have it.
    shared_resident: Callable[[str, Any], object] = field(init=False)
    # Is called with each resident that code in this worker reaches through a handle.
    lend: Callable[[object], None] = field(init=False)
    # Gives a path from which a session's model can be read, even if its files have been deleted.
    readable_model: Callable[[str], AbstractContextManager[str]] = field(init=False)
    tokens: dict[str, int] = field(default_factory=dict)  # by token, the number of each shared resident
    residents: dict[int, object] = field(default_factory=dict)  # by number
    failures: dict[int | str | None, Failure] = field(default_factory=dict)  # by number and token: why one is missing
    # The numbers of the residents that unpickled handles have become, since the worker last cleared this set.
    resolved: set[int] = field(default_factory=set)


worker: WorkerContext | None = None  # None in any other process


def current_worker() -> WorkerInfo | None:
    """The `index` and `device` of the worker that this code runs in, or None anywhere else."""
    return None if worker is None else WorkerInfo(worker.setup.index, worker.setup.device)


def frames_of_call(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from `frame` outwards. In a worker they end where it called the user's code."""
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("gpupool.worker."):
        yield frame
        frame = frame.f_back


def warn(message: str) -> None:
    """In a worker, sends a warning to the caller's `gpupool` logger. Each message goes only once."""
    if worker is not None:
        worker.warnings.setdefault(message, False)


def report(verdict: Verdict) -> None:
    """In a worker, sends a verdict to the coordinator, ahead of the reply to the call that is running."""
    if worker is not None:
        worker.verdicts.append(verdict)


def local_imap(
    function: Callable[[Any], Any], items: Iterable[Any], return_exceptions: bool, progress: bool
) -> Iterator[Any]:
    """Does what `imap` does, in this process: for a resident that is mapped inside its own worker."""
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

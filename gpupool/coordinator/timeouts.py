"""Finds the workers whose running item is past its `timeout`. It reads their journals, and so needs no
help from a worker that is stuck in C."""

from gpupool.coordinator.state import Worker
from gpupool.wire.journal import Phase

# Time outside an item is gpupool's own and should be next to nothing; this only catches a frozen worker.
_BETWEEN_GRACE = 2.0


def next_check(worker: Worker, timeout: float, startup_timeout: float, now: float) -> float | None:
    """When to look at this worker again. Sets `worker.overdue`, and leaves it halted, if it must die."""
    flight = worker.flights[0]
    page = worker.pages[flight.page]
    progress = page.progress()
    if progress.phase == Phase.RUNNING:
        due, why = progress.since + timeout, f"ran past its timeout of {timeout:g} s"
    elif progress.phase == Phase.PREPARING:
        due = progress.since + startup_timeout
        why = f"took longer than startup_timeout ({startup_timeout:g} s) to import and unpickle its function"
    else:
        due, why = max(progress.since, flight.since) + timeout + _BETWEEN_GRACE, "stopped answering"
    if now < due:
        return min(due, now + timeout)

    # The item may end at this very moment, and the next one must not be killed in its place.
    for each in worker.pages:
        each.halt(True)
    staged_began = any(worker.pages[staged.page].claimed() for staged in worker.flights[1:])
    if page.progress() == progress and not staged_began:
        worker.overdue = (flight.ticket, progress.done, why)
        return None
    for each in worker.pages:
        each.halt(False)
    return now + min(timeout, 0.05)

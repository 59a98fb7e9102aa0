"""Finds the item that has run for too long in a worker, and sets `Worker.overdue`. The core then kills that worker.

The checks read the worker's journal, and so need no help from a worker that is stuck in C. Each returns when to look
again.
"""

from gpupool.coordinator.core.state import Flight, Overdue, Worker
from gpupool.protocol.journal import Phase

# Time outside an item is gpupool's own and should be next to nothing; this grace only catches a frozen worker.
_BETWEEN_GRACE = 2.0  # seconds
_LOOK_AGAIN = 0.05  # seconds, after an item has ended just as it was found overdue


def check_load(worker: Worker, flight: Flight, since: float, startup_timeout: float, now: float) -> float:
    """Checks a worker that is loading a freed session again. Only `startup_timeout` applies meanwhile."""
    if now < since + startup_timeout:
        return since + startup_timeout
    position = flight.page.progress()
    if worker.overdue is None and position.phase != Phase.BETWEEN:
        what = f"took longer than startup_timeout ({startup_timeout:g} s) to load its session again"
        worker.overdue = Overdue(flight.ticket, position.item, what)
    return now + startup_timeout


def check_timeout(worker: Worker, flight: Flight, timeout: float, startup_timeout: float, now: float) -> float:
    """Checks the flight's current item against its call's `timeout`. An overdue worker is left halted."""
    position = flight.page.progress()
    if position.phase == Phase.RUNNING:
        excused = flight.loading_seconds if position.since <= worker.loaded_at else 0.0
        due, what = position.since + timeout + excused, f"ran past its timeout of {timeout:g} s"
    elif position.phase == Phase.PREPARING:
        due = position.since + startup_timeout
        what = f"took longer than startup_timeout ({startup_timeout:g} s) to import and unpickle its function"
    elif flight is worker.flights[0]:
        due, what = max(position.since, flight.since) + timeout + _BETWEEN_GRACE, "stopped answering"
    else:
        return now + timeout
    if now < due:
        return min(due, now + timeout)

    # The item may end at this very moment, and the next item must not be killed in its place.
    pages = [each.page for each in worker.flights]
    for page in pages:
        page.halt(True)
    has_moved_on = position.phase == Phase.BETWEEN and any(page.claimed_at() for page in pages[1:])
    if flight.page.progress() == position and not has_moved_on:
        worker.overdue = Overdue(flight.ticket, position.item, what)
        return now
    for page in pages:
        page.halt(False)
    return now + min(timeout, _LOOK_AGAIN)

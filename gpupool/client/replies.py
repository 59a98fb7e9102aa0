"""An item's outcome between its arrival and its use.

The receiver thread only copies bytes out of a worker's segment, and then releases the loan of their slot.
Unpickling runs the user's code, so it is left to the thread that wants the value.
"""

import time
from collections import deque
from typing import Any, NamedTuple

from gpupool.protocol import control
from gpupool.protocol.messages import Failure, Joined, Reply
from gpupool.values import payloads
from gpupool.values.exceptions import exception_for, unpack_exception
from gpupool.values.segment import SegmentReader

RELEASE_DELAY = 0.02  # a loan waits this long for a `Submit` to ride in
_RELEASE_AT_ONCE = 32 << 20


class WorkerRaised(NamedTuple):
    packed: payloads.Payload | payloads.Fetched


# An exception stands for itself: it was raised in this process, on the way out or in.
Outcome = payloads.Payload | payloads.Fetched | WorkerRaised | Failure | BaseException

_ERRORS = (WorkerRaised, Failure, BaseException)


def is_error(outcome: Outcome) -> bool:
    return isinstance(outcome, _ERRORS)


def resolve(outcome: Outcome) -> tuple[bool, Any]:
    """(True, the result) or (False, the exception)."""
    try:
        if not isinstance(outcome, _ERRORS):
            return True, payloads.decode(outcome)
        if isinstance(outcome, WorkerRaised):
            return False, unpack_exception(payloads.decode(outcome.packed))
        return False, exception_for(outcome) if isinstance(outcome, Failure) else outcome
    except Exception as error:
        error.add_note("The call itself ended, but its result could not be unpickled in the caller.")
        return False, error


class Replies:
    """For the receiver thread, but for `take_loans`."""

    def __init__(self, pool: Joined) -> None:
        self._pool = pool
        self._readers: dict[int, SegmentReader] = {}
        self.loans: deque[int] = deque()
        self._lent_bytes = 0
        self._release_by = 0.0

    def copy_out(self, reply: Reply) -> tuple[list[Outcome], int]:
        """The outcomes, and their bytes."""
        outcomes: list[Any] = payloads.read_outcomes(reply.outcomes)
        size = len(reply.outcomes)
        if reply.loan is None and payloads.Raised not in map(type, outcomes):
            return outcomes, size
        for position, entry in enumerate(outcomes):
            has_raised = type(entry) is payloads.Raised
            payload: Any = payloads.read_payload(entry.error) if has_raised else entry
            try:
                if slots := payloads.slots_of(payload):
                    size += sum(slot.size for slot in slots)
                    payload = payloads.fetch(payload, self._reader(reply.segment))
                outcomes[position] = WorkerRaised(payload) if has_raised else payload
            except ConnectionError:
                raise
            except (MemoryError, OSError) as error:
                outcomes[position] = error.with_traceback(None)
        if reply.loan is not None:
            if not self.loans:
                self._release_by, self._lent_bytes = time.monotonic() + RELEASE_DELAY, 0
            self._lent_bytes += size
            self.loans.append(reply.loan)
        return outcomes, size

    @property
    def must_release(self) -> bool:
        return bool(self.loans) and (self._lent_bytes >= _RELEASE_AT_ONCE or time.monotonic() >= self._release_by)

    def take_loans(self) -> list[int]:
        """From one thread at a time."""
        return [self.loans.popleft() for _ in range(len(self.loans))]

    def unmap(self, segment: int) -> None:
        if segment in self._readers:
            self._readers.pop(segment).close()

    def unmap_all(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _reader(self, segment: int) -> SegmentReader:
        if segment not in self._readers:
            self._readers[segment] = SegmentReader(control.fetch(self._pool.address, self._pool.peer, segment))
        return self._readers[segment]

"""Copies outcomes out of workers' segments, and keeps the loans that can then be released."""

import time
from collections import deque
from typing import Any

from gpupool.client.outcomes import Outcome, WorkerRaised
from gpupool.wire import door, values
from gpupool.wire.messages import Joined, Reply
from gpupool.wire.segment import SegmentReader

RELEASE_DELAY = 0.02  # a loan waits this long for a `Submit` to ride in
_RELEASE_AT_ONCE = 32 << 20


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
        outcomes: list[Any] = values.read_outcomes(reply.outcomes)
        size = len(reply.outcomes)
        if reply.loan is None and values.Raised not in map(type, outcomes):
            return outcomes, size
        for position, entry in enumerate(outcomes):
            has_raised = type(entry) is values.Raised
            payload: Any = values.read_payload(entry.error) if has_raised else entry
            try:
                if slots := values.slots_of(payload):
                    size += sum(slot.size for slot in slots)
                    payload = values.fetch(payload, self._reader(reply.segment))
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
            self._readers[segment] = SegmentReader(door.fetch(self._pool.address, self._pool.peer, segment))
        return self._readers[segment]

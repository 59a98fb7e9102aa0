"""An item's outcome between its arrival and its use.

The reading thread only copies bytes out of a worker's segment, and then releases the loan of their slot.
Unpickling runs the user's code, so it is left to the thread that wants the value.
"""

from functools import partial
from typing import Any, NamedTuple

from gpupool.batching.merging import cut_copies
from gpupool.protocol.host import require_memory
from gpupool.protocol.messages import BatchReply, Failure, Joined, Reply
from gpupool.values import payloads
from gpupool.values.exceptions import exception_for, unpack_exception
from gpupool.values.segment import SegmentReaders

_READY = {*payloads.SELF_CONTAINED, payloads.Outputs, payloads.Tensor}  # need no copying, if no slot is on loan


class WorkerRaised(NamedTuple):
    """An exception from a worker, not yet unpickled."""

    packed: payloads.Payload | payloads.Fetched


# A plain exception was raised in this process, as the call was sent or its reply was read.
Outcome = payloads.Payload | payloads.Fetched | WorkerRaised | Failure | BaseException

ERRORS = (WorkerRaised, Failure, BaseException)


def is_error(outcome: Outcome) -> bool:
    return isinstance(outcome, ERRORS)


def resolve(outcome: Outcome) -> tuple[bool, Any]:
    """Unpickles an outcome, and gives (True, the result) or (False, the exception)."""
    try:
        if not isinstance(outcome, ERRORS):
            return True, payloads.decode(outcome)
        if isinstance(outcome, WorkerRaised):
            return False, unpack_exception(payloads.decode(outcome.packed))
        return False, exception_for(outcome) if isinstance(outcome, Failure) else outcome
    except Exception as error:
        error.add_note("The call itself ended, but its result could not be unpickled in the caller.")
        return False, error


class Replies:
    """Copies outcomes out of workers' segments. Only the reading thread uses it."""

    def __init__(self, pool: Joined) -> None:
        self.readers = SegmentReaders(pool.address, pool.peer)
        self.size = 0  # the bytes of the reply that is being read

    def copy_out(self, reply: Reply) -> tuple[list[Outcome], int]:
        """Gives a reply's outcomes, and their size in bytes. A batch's outcome is a list, with one for each item."""
        outcomes: list[Any] = payloads.read_outcomes(reply.outcomes)
        self.size = len(reply.outcomes)
        if reply.loan is not None or not _READY.issuperset(map(type, outcomes)):
            outcomes = [self._copy(outcome, reply.segment) for outcome in outcomes]
        return outcomes, self.size

    def copy_out_share(self, reply: BatchReply) -> tuple[list[Outcome], int]:
        """Gives the outcomes of this caller's calls in a batch that it shared with others, and their size in bytes."""
        self.size = 0
        outcomes: Any = self._copy(payloads.read_outcomes(reply.outcomes)[0], reply.segment, reply.places)
        if is_error(outcomes):
            outcomes = [outcomes] * len(reply.places)
        return outcomes, self.size

    def _copy(self, outcome: Any, segment: int, places: list[int] | None = None) -> Any:
        """Copies one outcome. Of a batch's outcome, it copies the items at `places`, or by default all."""
        kind = type(outcome)
        try:
            if kind is payloads.Raised:
                packed = self._copy(payloads.read_payload(outcome.error), segment)
                return packed if is_error(packed) else WorkerRaised(packed)
            if kind is payloads.Several:
                self.size += len(outcome.packed.data) if type(outcome.packed) is payloads.Array else outcome.packed.size
                each = payloads.read_several(outcome, partial(self.readers.get, segment))
                wanted = each if places is None else [each[place] for place in places]
                return [self._copy(one, segment) for one in wanted]
            if slots := payloads.slots_of(outcome):
                size = sum([slot.size for slot in slots])
                self.size += size
                if kind is payloads.Merged:
                    require_memory(size)
                outcome = payloads.fetch(outcome, self.readers.get(segment), in_place=kind is payloads.Merged)
            return cut_copies(payloads.decode(outcome), places) if kind is payloads.Merged else outcome
        except ConnectionError:
            raise
        except (MemoryError, OSError) as error:
            return error.with_traceback(None)

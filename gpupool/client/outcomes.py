"""An item's outcome between its arrival and its use.

The receiver thread only copies bytes out of shared memory. Unpickling runs the user's code, so it is left
to the thread that wants the value.
"""

from typing import Any, NamedTuple

from gpupool.wire import values
from gpupool.wire.messages import Failure
from gpupool.wire.raised import exception_for, unpack_exception


class WorkerRaised(NamedTuple):
    packed: values.Payload | values.Fetched


# An exception stands for itself: it was raised in this process, on the way out or in.
Outcome = values.Payload | values.Fetched | WorkerRaised | Failure | BaseException

_ERRORS = (WorkerRaised, Failure, BaseException)


def is_error(outcome: Outcome) -> bool:
    return isinstance(outcome, _ERRORS)


def resolve(outcome: Outcome) -> tuple[bool, Any]:
    """(True, the result) or (False, the exception)."""
    try:
        if not isinstance(outcome, _ERRORS):
            return True, values.decode(outcome)
        if isinstance(outcome, WorkerRaised):
            return False, unpack_exception(values.decode(outcome.packed))
        return False, exception_for(outcome) if isinstance(outcome, Failure) else outcome
    except Exception as error:
        error.add_note("The call itself ended, but its result could not be unpickled in the caller.")
        return False, error

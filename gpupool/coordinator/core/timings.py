"""Tells a caller where the time of a traced call has gone."""

from collections.abc import Callable, Iterable

from gpupool.coordinator.core.state import Send, Worker
from gpupool.protocol.messages import Finished, Timing


def timings(worker: Worker, report: Finished, name_of: Callable[[int | None], str]) -> Iterable[Send]:
    """Gives a message for each recorded call of a dispatch that has just run. A map gets one for all of its calls."""
    sends: dict[object, Send] = {}
    if not report.runs or report.batch_raised is not None:  # its calls wait again
        return ()
    (flight,) = [each for each in worker.flights if each.ticket == report.ticket]
    name, calls = None, report.runs * len(flight.pieces) * flight.call.weight
    for piece in flight.pieces:
        call, trace = piece.call, piece.call.request.trace
        if trace is not None and trace.is_recorded and not call.caller.gone:
            name = name or name_of(call.resident)
            seconds = flight.page.claimed_at() - call.arrived, report.copy_seconds, report.run_seconds
            timing = Timing(call.request.call, name, worker.index, worker.device, report.runs, calls, *seconds)
            sends.setdefault(call.map or call, Send(call.caller.peer, timing))
    return sends.values()

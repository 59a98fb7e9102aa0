"""Makes a call, a map or a stream one span of the caller's OpenTelemetry trace.

OpenTelemetry is used only if the program has set it up. Ending a span runs the user's exporters, which may block
or raise. So it is never done by the thread that reads replies, or in a finaliser.
"""

import sys
import time
from functools import cache, partial
from typing import Any

from gpupool.client.connection.logs import Logs
from gpupool.client.connection.replies import Outcome, is_error, resolve
from gpupool.protocol.messages import Timing, Trace

API = "opentelemetry.trace"
# Libraries such as FastAPI import the API in any case. This variable of it is None until tracing has been set up.
# The public way to ask is slower. If a later version drops the variable, every call starts a span, which is harmless.
PROVIDER = "_TRACER_PROVIDER"


def start_span(name: str, logs: Logs, items: int | None = None) -> "Span | None":
    """Gives None if there is no trace to be part of, as when nothing has set OpenTelemetry up."""
    if not (api := sys.modules.get(API)) or not getattr(api, PROVIDER, True):
        return None
    try:
        span = _starter()(name)
        ids = span.get_span_context()
    except Exception:
        logs.log_exception("a span could not be started")
        return None
    if not ids.is_valid:
        return None
    state = ids.trace_state.to_header() if ids.trace_state else ""
    trace = Trace(ids.trace_id.to_bytes(16), ids.span_id, int(ids.trace_flags), state, span.is_recording())
    return Span(span, name, trace, logs, items)


@cache
def _starter() -> Any:
    from opentelemetry import trace

    return partial(trace.get_tracer("gpupool").start_span, kind=trace.SpanKind.CLIENT)


class Span:
    """Gathers what the pool says of one call, of all the items of a map, or of all the steps of a stream."""

    _errors = 0  # among a map's items
    _error: Outcome = None  # the first
    _total: Timing | None = None
    _other_workers: frozenset[int] = frozenset()  # besides the one in `_total`

    def __init__(self, span: Any, name: str, trace: Trace, logs: Logs, items: int | None) -> None:
        self.trace = trace
        self._items = items  # how many of a map's items have been answered; None if this is no map
        self._name = name
        self._logs = logs
        self._unended = [span] if trace.is_recorded else []  # the thread that pops the span ends it

    def add(self, timing: Timing) -> None:
        total = self._total
        if total is None or total.worker is None:
            self._total = timing
        elif timing.worker is not None:
            self._other_workers |= {timing.worker} - {total.worker}
            total.runs += timing.runs
            total.calls += timing.calls
            total.model_seconds += timing.model_seconds
            total.copy_seconds += timing.copy_seconds
            if self._items is None:  # a map's later items wait only because they were sent ahead
                total.queue_seconds += timing.queue_seconds

    def note_items(self, outcomes: list[Outcome]) -> None:
        self._items = (self._items or 0) + len(outcomes)
        for error in filter(is_error, outcomes):
            self._errors += 1
            self.note_error(error)

    def note_error(self, error: Outcome) -> None:
        if self._error is None:
            self._error = error

    def end_elsewhere(self) -> None:
        """Has the thread for log records end the span, as of now."""
        if self._unended:
            self._logs.thread.post(partial(self.end, ended_at=time.time_ns(), contained=BaseException))

    def end(
        self, error: Outcome = None, ended_at: int | None = None, contained: type[BaseException] = Exception
    ) -> None:
        """Ends the span, unless it has ended. A `contained` exception from OpenTelemetry is only logged."""
        try:
            span = self._unended.pop()
        except IndexError:
            return
        self.note_error(error)
        try:
            if self._total is not None:
                span.update_name(f"{self._name} {self._total.resident}".rstrip())
            span.set_attributes(self._attributes())
            if self._error is not None:
                _mark_as_failed(span, resolve(self._error)[1])
            span.end(ended_at)
        except contained:
            self._logs.log_exception("a span could not be ended")
        self._error = None

    def _attributes(self) -> dict[str, object]:
        found: dict[str, object] = {}
        if self._items is not None:
            found["gpupool.items"], found["gpupool.errors"] = self._items, self._errors
        if (total := self._total) is None:
            return found
        if total.resident:
            found["gpupool.resident"] = total.resident
        if total.worker is not None:
            if self._other_workers:
                found["gpupool.workers"] = sorted([total.worker, *self._other_workers])
            else:
                found["gpupool.worker"], found["gpupool.device"] = total.worker, total.device
            if total.runs > 1:
                found["gpupool.runs"] = total.runs
            found["gpupool.batch_size"] = round(total.calls / total.runs)
            found["gpupool.queue_seconds"] = total.queue_seconds
            found["gpupool.copy_seconds"] = total.copy_seconds
            found["gpupool.model_seconds"] = total.model_seconds
        return found


def _mark_as_failed(span: Any, error: BaseException) -> None:
    span.record_exception(error)
    span.set_attribute("error.type", type(error).__qualname__)
    span.set_status(sys.modules[API].StatusCode.ERROR, f"{type(error).__name__}: {error}")

"""Puts the user's code inside its caller's OpenTelemetry trace."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gpupool.protocol.messages import Trace


def enter_trace(trace: Trace) -> Callable[[], None] | None:
    """Makes the call's span the current one, and returns the function that undoes that."""
    if (modules := _opentelemetry()) is None:
        return None
    api, context = modules
    state = api.TraceState.from_header([trace.state]) if trace.state else api.DEFAULT_TRACE_STATE
    ids = api.SpanContext(int.from_bytes(trace.trace_id), trace.span_id, True, api.TraceFlags(trace.flags), state)
    return partial(context.detach, context.attach(api.set_span_in_context(api.NonRecordingSpan(ids))))


@cache
def _opentelemetry() -> tuple[Any, Any] | None:
    """Imports OpenTelemetry before the call, as the user's code may import it only once the span must be current."""
    try:
        from opentelemetry import context, trace
    except ImportError:  # a named pool's callers may have other packages than its workers
        return None
    return trace, context

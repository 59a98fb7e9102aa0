"""A single call, from its arguments to its result, and a stream, whose steps are calls."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context, copy_context
from typing import Any

from msgspec import structs

from gpupool.client.calls.encoding import Encoder, Work, arrange_run
from gpupool.client.connection.replies import ERRORS, Outcome, resolve
from gpupool.client.connection.tracing import API, PROVIDER, Span, start_span
from gpupool.forks import notice_fork
from gpupool.protocol.messages import CallKind, ClosePin, Failure
from gpupool.reentry import Latch, unless_exiting
from gpupool.values.payloads import Itself, Opened

_MOMENT = 1e-3  # seconds in which an idle worker can begin a call


class Call:
    """One call. The calling thread starts it, and the reading thread delivers its outcome."""

    outcome: Outcome = None
    is_done = has_failed = is_cancelled = False
    waited = 0.0  # seconds spent waiting for room in memory
    _own_span: Span | None = None  # the span that this call must end; a stream ends its own
    _is_awaited = False  # the caller will end the span, through `result` or `end_span`
    _on_done: Callable[[], None] | None = None
    _classes: Sequence[type] = ()  # kept alive, as the result may be an instance of one

    def __init__(self, work: Work) -> None:
        self.connection = connection = work.connection
        if connection.failure is not None:
            connection.raise_if_ended()
        self.id = connection.new_id()
        self.variables: Context | None = copy_context()
        self.span = work.span
        self._work: Work | None = work
        self._resolved: list[tuple[bool, Any]] = []  # several threads may unpickle the result; the first entry counts
        self._done = Latch()

    def start(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        on_done: Callable[[], None] | None = None,
        hold: bool = False,
    ) -> "Call":
        """Waits for room in memory, and sends the arguments in their plainest form."""
        assert self._work is not None
        if API in sys.modules and getattr(
            sys.modules[API], PROVIDER, True
        ):  # checked here to save untraced calls a frame
            self.span = self._own_span = start_span(self._work.method or "__call__", self.connection.logs)
            self._is_awaited = on_done is None or hold
        try:
            if self.connection.backlog.headroom < 0:
                self.waited += self.connection.backlog.wait_for_room(self._work.blank_request().queue_timeout)
            if self._work.takes_feed and (kwargs or len(args) != 2):
                args, kwargs = arrange_run(args, kwargs)
            if kwargs:
                return self.send(CallKind.FULL, (args, dict(kwargs)), on_done, hold)
            if len(args) == 1:
                return self.send(CallKind.ONE, args[0], on_done, hold)
            return self.send(CallKind.STAR, args, on_done, hold)
        except BaseException as error:
            self.end_span(error)
            raise

    def send(
        self, call_kind: CallKind, item: Any, on_done: Callable[[], None] | None = None, hold: bool = False
    ) -> "Call":
        """Sends the call, and copies the arguments before returning. An error in encoding them is the call's outcome.

        `on_done` is called when the outcome arrives. Without one, this thread must go on to `result`. With `hold`, the
        call may stay in the outbox until the next flush, to travel with others.
        """
        self._on_done = on_done
        slots: list[int] = []
        assert self._work is not None
        try:
            encoder = Encoder(self._work, call_kind)
            payload, key = encoder.item(item, slots)
            own_slots, preludes = len(slots), encoder.preludes(slots)
            # Only calls with equal preludes may merge, and a prelude that lies in a slot cannot be compared.
            if len(slots) > own_slots:
                key = None
            request = encoder.request(self.id, [payload], preludes, key)
        except BaseException as error:
            self.connection.segment.free(slots)
            if not isinstance(error, Exception):
                raise
            self.deliver(self.id, 0, [self.connection.failure or error], 0.0, 0)
        else:
            if self.waited and request.queue_timeout:
                request.queue_timeout = max(request.queue_timeout - self.waited, _MOMENT)
            if self.span is not None:
                request.trace = self.span.trace
            self._classes = encoder.classes
            self.connection.submit(request, self, slots, hold, on_done is None)
        return self

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        """Takes the outcome, as the connection's `Sink`. It may be called again, or by two threads at once."""
        outcome, work = outcomes[0], self._work
        if not self.is_done:
            if type(outcome) is Opened and work is not None:
                # The stream is made now, so that it closes the generator even if nobody asks for this result.
                stream = Stream(work, self.id, self.span)
                self._resolved.append((True, stream))
                self._own_span = None
                if self._resolved[0][1] is not stream:  # another reading thread was first
                    stream.disown()
            elif type(outcome) is Itself and work is not None:
                outcome = work.own_object()
                if outcome is work.keeper:
                    self._resolved.append((True, outcome))
                    outcome = None
            if isinstance(outcome, ERRORS):
                self.has_failed = True
                self.is_cancelled = type(outcome) is Failure and outcome.kind == "cancelled"
                if self.span is not None:
                    self.span.note_error(outcome)
            self.outcome = outcome
            self.is_done = True
        if self._own_span is not None and not self._is_awaited:
            self._own_span.end_elsewhere()
        if (on_done := self._on_done) is not None:
            on_done()
        self._done.set()
        self._work = self._on_done = self.variables = None

    def end_span(self, error: BaseException | None = None) -> None:
        if self._own_span is not None:
            self._own_span.end(error)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for a call that has an `on_done`."""
        if not self.is_done:
            self.connection.raise_if_inherited()
        return self.is_done or self._done.wait(timeout)

    def resolve(self) -> tuple[bool, Any]:
        """Gives (True, the result) or (False, the exception) of a call that is done."""
        outcome = self.outcome
        if not self._resolved:
            self._resolved.append(resolve(outcome))
            self.outcome = None
        return self._resolved[0]

    def result(self) -> Any:
        """Waits, and returns the result or raises the error. An interrupted wait cancels the call."""
        try:
            if not self.is_done:
                self.connection.receiver.wait(self._done)
        except BaseException as error:
            self.connection.abandon(self.id)
            self.end_span(error)
            raise
        if self._own_span is not None:
            self._own_span.end()
        succeeded, value = self.resolve()
        if succeeded:
            return value
        try:
            raise value
        finally:
            del self, value  # or the traceback and the exception would hold each other


class Stream:
    """Iterates over a generator that lives in a worker. Each step is a call, and between steps that worker is free."""

    _work: Work | None = None

    def __init__(self, work: Work, pin: int, span: Span | None) -> None:
        self.connection = work.connection
        self._work = structs.replace(work, pin=pin, retries=0, queue_timeout=None, batcher=None, span=span)
        self._work.request = self._work.blank_request()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        if self._work is None:
            raise StopIteration
        try:
            has_value, value = self.step().result()
        except BaseException:
            self.close()
            raise
        if has_value:
            return value
        self.close()
        raise StopIteration(value)

    def step(self, on_done: Callable[[], None] | None = None, hold: bool = False) -> "Call":
        """Starts a call whose result is (True, the next value) or (False, what the generator returned)."""
        assert self._work is not None
        notice_fork()
        return Call(self._work).send(CallKind.NEXT, None, on_done, hold)

    @unless_exiting
    def close(self) -> None:
        """Closes the generator in the worker."""
        if span := self._close_pin():
            span.end()

    @unless_exiting
    def __del__(self) -> None:
        if span := self._close_pin():
            span.end_elsewhere()

    def _close_pin(self) -> Span | None:
        """Has the worker close the generator, and gives the stream's span if that has yet to be ended."""
        work, self._work = self._work, None
        if work is None or work.pin is None:
            return None
        work.connection.send(ClosePin(work.pin))
        return None if work.connection.inherited else work.span

    def disown(self) -> None:
        """Ends this stream without closing the generator, which another `Stream` reads."""
        self._work = None

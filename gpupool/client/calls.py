"""A single call, from its arguments to its result, and a stream, whose steps are calls."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gpupool.client.deadlock import wait_on
from gpupool.client.encoding import Encoder, Work, arrange_run
from gpupool.client.replies import Outcome, is_error, resolve
from gpupool.protocol.messages import CallKind, Cancel, ClosePin, Failure
from gpupool.reentry import Latch, unless_exiting
from gpupool.values.payloads import Opened


class Call:
    """One call. The calling thread starts it and waits, and the receiver thread delivers its outcome."""

    def __init__(self, work: Work) -> None:
        self.connection = work.connection
        self.connection.raise_if_ended()
        self.id = self.connection.new_id()
        self.outcome: Outcome = None
        self.is_done = self.has_failed = self.is_cancelled = False
        self._work: Work | None = work
        self._on_done: Callable[[], None] | None = None
        self._classes: list[type] = []  # held, as the result may be an instance of one
        self._resolved: list[tuple[bool, Any]] = []  # if threads unpickle it at once, all get the first one's
        self._done = Latch()

    def start(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        on_done: Callable[[], None] | None = None,
        hold: bool = False,
    ) -> "Call":
        """Waits for room in memory, and sends the arguments in their plainest form."""
        if self.connection.backlog.headroom < 0 and self._work is not None:
            self.connection.backlog.wait_for_room(self._work.longest_wait)
        if (kwargs or len(args) != 2) and self._work is not None and self._work.takes_feed:
            args, kwargs = arrange_run(args, kwargs)
        if kwargs:
            return self.send(CallKind.FULL, (args, dict(kwargs)), on_done, hold)
        if len(args) == 1:
            return self.send(CallKind.ONE, args[0], on_done, hold)
        return self.send(CallKind.STAR, args, on_done, hold)

    def send(
        self, call_kind: CallKind, item: Any, on_done: Callable[[], None] | None = None, hold: bool = False
    ) -> "Call":
        """Copies the arguments before it returns. If they cannot be sent, that is the call's outcome.

        `on_done` is called when the outcome arrives. With `hold`, the call may stay in the outbox until the next flush,
        to travel with others.
        """
        self._on_done = on_done
        slots: list[int] = []
        assert self._work is not None
        try:
            encoder = Encoder(self._work, call_kind)
            payload, key = encoder.item(item, slots)
            own_slots, preludes = len(slots), encoder.preludes(slots)
            # Calls merge if their preludes are equal, and one that lies in a slot says only where it lies.
            request = encoder.request(self.id, [payload], preludes, key if len(slots) == own_slots else None)
        except BaseException as error:
            self.connection.segment.free(slots)
            if not isinstance(error, Exception):
                raise
            self.deliver(self.id, 0, [self.connection.failure or error], 0.0, 0)
        else:
            self._classes = encoder.classes
            self.connection.submit(request, self, slots, hold)
        return self

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        outcome, work = outcomes[0], self._work
        if not self.is_done:
            if type(outcome) is Opened and work is not None:
                # Made now, so that it is closed even if nobody ever asks for this result.
                self._resolved.append((True, stream := Stream(work, self.id)))
                if self._resolved[0][1] is not stream:
                    stream.disown()
            elif is_error(outcome):
                self.has_failed, self.is_cancelled = True, type(outcome) is Failure and outcome.kind == "cancelled"
            self.outcome = outcome
            self.is_done = True
        if (on_done := self._on_done) is not None:
            on_done()
        self._done.set()
        self._work = self._on_done = None

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_done or wait_on(self.connection, self._done.wait, timeout)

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
            self.wait()
        except BaseException:
            self.connection.send(Cancel(self.id))
            raise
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

    def __init__(self, work: Work, pin: int) -> None:
        self.connection = work.connection
        self._work = replace(work, pin=pin, retries=0, queue_timeout=None, batcher=None)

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
        return Call(self._work).send(CallKind.NEXT, None, on_done, hold)

    @unless_exiting
    def close(self) -> None:
        """Closes the generator in the worker."""
        work, self._work = self._work, None
        if work is not None and work.pin is not None:
            work.connection.send(ClosePin(work.pin))

    __del__ = close

    def disown(self) -> None:
        """Ends this object without closing the generator, which another `Stream` reads."""
        self._work = None

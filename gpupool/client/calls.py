"""A single call, from its arguments to its result."""

from collections.abc import Callable, Mapping
from typing import Any

from gpupool.client.deadlock import wait_on
from gpupool.client.latch import Latch
from gpupool.client.outcomes import Outcome, resolve
from gpupool.client.streams import Stream
from gpupool.client.work import Encoder, Work
from gpupool.wire.messages import Cancel, Spread
from gpupool.wire.values import Opened


class Call:
    def __init__(self, work: Work) -> None:
        self.connection = work.connection
        self.connection.raise_if_ended()
        self.id = self.connection.new_id()
        self.outcome: Outcome = None
        self.is_done = False
        self._work: Work | None = work
        self._on_done: Callable[[], None] | None = None
        self._classes: list[type] = []  # held, as the result may be an instance of one
        self._resolved: tuple[bool, Any] | None = None
        self._done = Latch()

    def start(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], on_done: Callable[[], None] | None = None
    ) -> "Call":
        if kwargs:
            return self.send(Spread.FULL, (args, dict(kwargs)), on_done)
        return self.send(Spread.ONE, args[0], on_done) if len(args) == 1 else self.send(Spread.STAR, args, on_done)

    def send(self, spread: Spread, item: Any, on_done: Callable[[], None] | None = None) -> "Call":
        """Copies the arguments before it returns. If they cannot be sent, that is the call's outcome."""
        self._on_done = on_done
        slots: list[int] = []
        assert self._work is not None
        try:
            if self._work.batcher is not None:
                spread, item = self._work.batcher.arrange(spread, item)
            encoder = Encoder(self._work, spread)
            request = encoder.request(
                self.id, [encoder.item(item, slots)], encoder.preludes(slots), [encoder.trait(item)]
            )
        except BaseException as error:
            self.connection.segment.free(slots)
            if not isinstance(error, Exception):
                raise
            self.deliver(self.id, 0, [self.connection.failure or error], 0.0, 0)
        else:
            self._classes = encoder.classes
            self.connection.submit(request, self, slots)
        return self

    def deliver(self, call: int, first: int, outcomes: list[Outcome], seconds: float, size: int) -> None:
        outcome = outcomes[0]
        if type(outcome) is Opened and self._work is not None:
            # Made now, so that it is closed even if nobody ever asks for this result.
            self._resolved = True, Stream(self._work, self.id, Call)
        self.outcome, self.is_done = outcome, True
        on_done, self._on_done = self._on_done, None
        if on_done is not None:
            on_done()
        self._done.set()
        self._work = None

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_done or wait_on(self.connection, self._done.wait, timeout)

    def resolve(self) -> tuple[bool, Any]:
        """Only once it is done."""
        outcome = self.outcome
        if self._resolved is None:
            resolved = resolve(outcome)
            if self._resolved is None:  # of two threads, the first one's objects are the result
                self._resolved, self.outcome = resolved, None
        return self._resolved

    def result(self) -> Any:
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

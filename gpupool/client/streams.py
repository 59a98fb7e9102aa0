"""The iterator that a resident's generator method returns."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gpupool.client.work import Work
from gpupool.wire.messages import ClosePin, Spread

if TYPE_CHECKING:
    from gpupool.client.calls import Call


class Stream:
    """Each step is a call to the worker that holds the generator. Between steps that worker is free."""

    def __init__(self, work: Work, pin: int, call: "type[Call]") -> None:
        self._work: Work | None = replace(work, pin=pin, retries=0, batcher=None)
        self._call = call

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

    def step(self, on_done: Any = None) -> "Call":
        """Its result is (True, the next value), or (False, what the generator returned)."""
        assert self._work is not None
        return self._call(self._work).send(Spread.NEXT, None, on_done)

    def close(self) -> None:
        """Closes the generator in the worker."""
        work, self._work = self._work, None
        if work is not None and work.pin is not None:
            work.connection.send_later(ClosePin(work.pin))

    __del__ = close

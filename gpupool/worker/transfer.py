"""Takes values out of callers' segments, and puts outcomes into this worker's."""

import reprlib
from functools import partial
from typing import Any

from gpupool.context import WorkerContext
from gpupool.protocol import control
from gpupool.protocol.messages import Part, pack, packed_array
from gpupool.values import payloads
from gpupool.values.pickling import Pickled, Pickler
from gpupool.values.segment import SegmentReader, SegmentWriter


class Transfer:
    def __init__(self, worker: WorkerContext, segment: SegmentWriter) -> None:
        self._worker = worker
        self._segment = segment
        self._readers: dict[int, SegmentReader] = {}
        self._loans: dict[int, list[int]] = {}

    def decode(self, segment: int, data: bytes, in_place: bool = False) -> Any:
        payload = payloads.read_payload(data)
        if not payloads.slots_of(payload):
            return payloads.decode(payload)
        if segment not in self._readers:
            self._readers[segment] = SegmentReader(control.fetch(self._worker.address, self._worker.peer, segment))
        return payloads.decode(payloads.fetch(payload, self._readers[segment], in_place))

    def decode_batch(self, parts: list[Part], items: list[bytes], in_place: bool) -> list[Any]:
        """The device waits while this runs, so plain values are read in one go."""
        if not in_place:  # a session's never are
            read = payloads.read_outcomes(packed_array(len(items), b"".join(items)))
            if payloads.ATOMS.issuperset(map(type, read)):
                return read
        return [self.decode(part.segment, item, in_place) for part, item in zip(parts, items, strict=True)]

    def encode(self, result: object, recipient: int | None, loan: int) -> tuple[bytes, bool]:
        """The outcome, and whether it takes a slot, which then stays until `loan` is released."""
        slots: list[int] = []
        try:
            outcome = payloads.encode(result, partial(_pickle_result, recipient), self._segment, slots)
        except BaseException:
            self._segment.free(slots)
            raise
        if slots:
            self._loans.setdefault(loan, []).extend(slots)
        return outcome, bool(slots)

    def encode_error(self, packed: bytes, loan: int) -> tuple[bytes, bool]:
        payload, lends = self.encode(packed, None, loan)
        return pack(payloads.Raised(payload)), lends

    def release(self, loans: list[int]) -> None:
        for loan in loans:
            self._segment.free(self._loans.pop(loan, ()))  # in a batch, some calls' outcomes may have been small

    def unmap(self, segment: int) -> None:
        if segment in self._readers:
            self._readers.pop(segment).close()


def _pickle_result(recipient: int | None, result: object) -> Pickled:
    try:
        return Pickler(recipient).pickle(result)
    except MemoryError:
        raise
    except Exception as reason:
        from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]  # slow to import

        error = MaybeEncodingError(reason, None)
        error.value = reprlib.repr(result)  # not its own `repr`, which may be huge or fail
        error.args = (error.exc, error.value)
        raise error from reason

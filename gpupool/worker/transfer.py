"""Decodes arguments from the callers' segments, and encodes outcomes into this worker's segment."""

import re
import reprlib
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from gpupool.protocol.messages import Part, WorkerSetup, pack, packed_array
from gpupool.values import payloads
from gpupool.values.payloads import Merged
from gpupool.values.pickling import Pickled, Pickler
from gpupool.values.segment import SegmentReaders, SegmentWriter

BYTE_SLICE = 1 << 20  # once a chunk's outcomes take this many bytes, the rest of it is handed back
_GENERATOR_ADVICE = (
    "Only a generator that a loaded object's method returns by itself becomes a stream. Load a class whose method "
    "yields the parts, such as `segments, info = self.model.transcribe(audio); yield info; yield from segments`, or "
    "returns `list(segments), info`."
)
_QUICK_TO_MEASURE = {*payloads.SCALARS, np.ndarray}


class Transfer:
    """Each `encode` method returns a packed payload, and how many bytes of the segment that payload takes.

    The payload's slots are on loan until the coordinator releases them. A loan's number is its dispatch's ticket.
    """

    def __init__(self, setup: WorkerSetup, segment: SegmentWriter) -> None:
        self._segment = segment
        self.readers = SegmentReaders(setup.address, setup.peer)
        self._loans: dict[int, list[int]] = {}  # by loan: its slots
        self.raised: dict[int, int] = {}  # by ticket: how many outcomes are exceptions, until that is reported

    def decode(self, segment: int, data: bytes, in_place: bool = False) -> Any:
        """The value of a packed payload. With `in_place`, large arrays are read-only views of the caller's segment."""
        return self.value_of(segment, payloads.read_payload(data), in_place)

    def decode_batch(self, parts: list[Part], in_place: bool) -> list[Any] | Merged:
        """The arguments of each call of a batch, or one `Merged` if their caller has merged them."""
        calls: list[Any] = []
        for part in parts:
            read: list[Any] = read_items(part)
            if type(read[0]) is payloads.Several:
                read = payloads.read_several(read[0], partial(self.readers.get, part.segment))
            calls += [self.value_of(part.segment, payload, in_place) for payload in read]
        return calls[0] if type(calls[0]) is Merged else calls

    def value_of(self, segment: int, payload: Any, in_place: bool) -> Any:
        if type(payload) not in payloads.SELF_CONTAINED and payloads.slots_of(payload):
            payload = payloads.fetch(payload, self.readers.get(segment), in_place)
        return payloads.decode(payload)

    def encode_batch(
        self,
        results: list[Any] | Merged,
        parts: list[Part],
        loan: int,
        pack_error: Callable[[BaseException, int], bytes],
    ) -> tuple[bytes, int]:
        """One outcome for a whole batch. A result that cannot be sent fails only its own call."""
        slots = self._loans[loan] = []
        try:
            if isinstance(results, Merged):
                return payloads.encode_merged(results, self._segment, slots), self._segment.size_of(slots)
            origins = [part.origin for part in parts for _ in part.items]
            outcomes = []
            for result, origin in zip(results, cycle(origins)):  # a batch that its caller packed has one origin
                try:
                    outcomes.append(self.encode(result, origin, loan)[0])
                except BaseException as error:
                    outcomes.append(self.encode_error(pack_error(error, origin), loan)[0])
            return payloads.encode_several(outcomes, self._segment, slots), self._segment.size_of(slots)
        except BaseException:
            self._segment.free(slots)
            slots.clear()
            raise
        finally:
            if not slots:
                del self._loans[loan]

    def encode(self, result: object, recipient: int | None, loan: int) -> tuple[bytes, int]:
        """The outcome for a result. `recipient` is the calling process, which already has its own classes."""
        if type(result) in _QUICK_TO_MEASURE and (small := payloads.encode_small(result)):
            return small, 0
        if type(result) is payloads.Itself:
            return pack(result), 0
        slots: list[int] = []
        try:
            outcome = payloads.encode(result, partial(pickle_result, recipient), self._segment, slots)
        except BaseException:
            self._segment.free(slots)
            raise
        if slots:
            self._loans.setdefault(loan, []).extend(slots)
        return outcome, self._segment.size_of(slots)

    def encode_error(self, packed: bytes, loan: int) -> tuple[bytes, int]:
        payload, lends = self.encode(packed, None, loan)
        self.raised[loan] = self.raised.get(loan, 0) + 1
        return pack(payloads.Raised(payload)), lends

    def release(self, loans: list[int]) -> None:
        for loan in loans:
            self._segment.free(self._loans.pop(loan))


def read_items(part: Part) -> list[Any]:
    """The payloads of all of a part's items. Reading them runs none of the user's code."""
    return payloads.read_outcomes(packed_array(len(part.items), b"".join(part.items)))


def pickle_result(recipient: int | None, result: object) -> Pickled:
    """Pickles a result, or raises the error that multiprocessing would."""
    try:
        return Pickler(recipient).pickle(result)
    except MemoryError:
        raise
    except Exception as reason:
        from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]  # slow to import

        error = MaybeEncodingError(reason, None)
        error.value = reprlib.repr(result)  # the plain `repr` may be huge, or fail
        error.args = (error.exc, error.value)
        if isinstance(reason, TypeError) and re.search(r"pickle '(async_)?generator'", str(reason)):
            error.add_note(_GENERATOR_ADVICE)
        raise error from reason

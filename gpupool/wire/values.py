"""Turns arguments and results into payloads, and back.

A payload is always small. It is the value itself, a small array, a short pickle, or the place in the
sender's segment where a larger pickle and its buffers lie.
"""

import struct
from collections.abc import Callable, Iterator
from pickle import PickleBuffer
from typing import Any

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from gpupool.wire.allocator import aligned
from gpupool.wire.allowance import require_memory
from gpupool.wire.messages import Record, pack
from gpupool.wire.pickling import INLINE_LIMIT, Pickled, has_simple_dtype, unpickle
from gpupool.wire.segment import Bytes, SegmentReader, SegmentWriter

ATOMS = {type(None), bool, int, float, str}
MAX_PAYLOAD = INLINE_LIMIT + 1024


class Array(Record, tag=0):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class Short(Record, tag=3):
    stream: bytes


class Stored(Record, tag=1):
    """A slot. It holds one plain array, or else a table of sizes, a pickle and each of its buffers."""

    slot: int
    size: int
    array: tuple[str, tuple[int, ...]] | None = None  # its dtype and shape


class Raised(Record, tag=2):
    error: bytes  # the payload of a packed exception


class Opened(Record, tag=4):
    """The result was a generator, which stays in the worker as a stream."""


Payload = None | bool | int | float | str | Array | Short | Stored | Opened
Fetched = Pickled | NDArray[Any]

read_payload: Callable[[bytes], Payload] = msgpack.Decoder(Payload).decode
read_outcomes: Callable[[bytes], list[Payload | Raised]] = msgpack.Decoder(list[Payload | Raised]).decode


def encode(value: Any, pickle: Callable[[object], Pickled], segment: SegmentWriter, slots: list[int]) -> bytes:
    """The payload of `value` as it is now. Any slot that it takes is added to `slots`."""
    if type(value) is np.ndarray:
        if has_simple_dtype(value) and not value.flags.fnc:
            if value.nbytes < INLINE_LIMIT:
                return pack(Array(value.dtype.str, value.shape, value.tobytes()))  # type: ignore[arg-type]
            slot, memory = segment.allocate(value.nbytes)
            slots.append(slot)
            np.ndarray(value.shape, value.dtype, memory)[...] = value
            return pack(Stored(slot, value.nbytes, (value.dtype.str, value.shape)))
    elif (atom := encode_atom(value)) is not None:
        return atom
    pickled = pickle(value)
    if not pickled.buffers and len(pickled.stream) < INLINE_LIMIT:
        return pack(Short(pickled.stream))
    size = stored_size(pickled)
    slot, memory = segment.allocate(size)
    slots.append(slot)
    store(pickled, memory)
    return pack(Stored(slot, size))


def encode_atom(value: Any) -> bytes | None:
    """The payload of a value that msgpack holds exactly, and None for any other."""
    kind = type(value)
    if kind is int:
        return pack(value) if value.bit_length() < 64 else None
    if kind is str:
        return pack(value) if len(value) < INLINE_LIMIT and value.isascii() else None
    return pack(value) if kind in ATOMS else None


def decode(payload: Payload | Fetched) -> Any:
    """The value of a payload. One that is `Stored` must go through `fetch` first."""
    if type(payload) is Array:
        return np.ndarray(payload.shape, payload.dtype, payload.data)
    if type(payload) is Short:
        return unpickle(Pickled(payload.stream, ()))
    if type(payload) is Pickled:
        return unpickle(payload)
    return payload


def fetch(stored: Stored, segment: SegmentReader, in_place: bool = False) -> Fetched:
    """Copies a value's bytes out. With `in_place`, arrays are read-only views that last as long as the slot."""
    memory = segment.view(stored.slot, stored.size)
    if stored.array is None:
        return load(memory, in_place)
    array: NDArray[Any] = np.ndarray(stored.array[1], stored.array[0], memory)
    if in_place:
        return array
    require_memory(stored.size)
    return array.copy()


def stored_size(pickled: Pickled) -> int:
    *_, (_, end) = _spans([len(part) for part in _parts(pickled)])
    return end


def store(pickled: Pickled, memory: Bytes) -> None:
    parts = _parts(pickled)
    sizes = [len(part) for part in parts]
    struct.pack_into(f"{len(sizes) + 1}Q", memory.data, 0, len(sizes), *sizes)
    for part, (start, end) in zip(parts, _spans(sizes), strict=True):
        memory[start:end] = np.frombuffer(part, np.uint8)  # NumPy copies without the GIL


def load(memory: Bytes, in_place: bool = False) -> Pickled:
    """Each buffer is copied apart, so that keeping one array keeps no other alive."""
    (count,) = struct.unpack_from("Q", memory.data)
    stream, *buffers = (memory[a:b] for a, b in _spans(struct.unpack_from(f"{count}Q", memory.data, 8)))
    if not in_place:
        require_memory(len(memory))
        buffers = [buffer.copy() for buffer in buffers]
    return Pickled(stream.tobytes(), buffers)


def _parts(pickled: Pickled) -> list[Any]:
    return [pickled.stream, *(PickleBuffer(buffer).raw() for buffer in pickled.buffers)]


def _spans(sizes: list[int] | tuple[int, ...]) -> Iterator[tuple[int, int]]:
    end = 8 * (len(sizes) + 1)
    for size in sizes:
        start = aligned(end)
        end = start + size
        yield start, end

"""Turns arguments and results into payloads, and back.

A payload is always small. It is the value itself, a small array, a short pickle, or the place in the
sender's segment where a larger pickle and its buffers lie.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from msgspec import msgpack

from gpupool.wire.allocator import aligned
from gpupool.wire.allowance import require_memory
from gpupool.wire.messages import Record, pack
from gpupool.wire.pickling import INLINE_LIMIT, Pickled, has_simple_dtype, unpickle
from gpupool.wire.segment import Bytes, SegmentWriter

MAX_PAYLOAD = INLINE_LIMIT + 1024


class Array(Record, tag=0):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class Short(Record, tag=3):
    stream: bytes


class Stored(Record, tag=1):
    """A slot that holds a table of sizes, the pickle, and then each of its buffers."""

    slot: int
    size: int


class Raised(Record, tag=2):
    error: bytes  # the payload of a packed exception


Payload = None | bool | int | float | str | Array | Short | Stored

read_payload: Callable[[bytes], Payload] = msgpack.Decoder(Payload).decode
read_outcomes: Callable[[bytes], list[Payload | Raised]] = msgpack.Decoder(list[Payload | Raised]).decode


def encode(value: Any, pickle: Callable[[object], Pickled], segment: SegmentWriter, slots: list[int]) -> bytes:
    """The payload of `value` as it is now. Any slot that it takes is added to `slots`."""
    kind = type(value)
    if kind is np.ndarray:
        if value.nbytes < INLINE_LIMIT and has_simple_dtype(value) and not value.flags.fnc:
            return pack(Array(value.dtype.str, value.shape, value.tobytes()))
    elif (
        value is None
        or kind is float
        or kind is bool
        or (kind is int and value.bit_length() < 64)
        or (kind is str and len(value) < INLINE_LIMIT and value.isascii())
    ):
        return pack(value)
    pickled = pickle(value)
    if not pickled.buffers and len(pickled.stream) < INLINE_LIMIT:
        return pack(Short(pickled.stream))
    size = stored_size(pickled)
    slot, memory = segment.allocate(size)
    slots.append(slot)
    store(pickled, memory)
    return pack(Stored(slot, size))


def decode(payload: Payload | Pickled) -> Any:
    """The value of a payload. One that is `Stored` must first be fetched with `load`."""
    if type(payload) is Array:
        return np.ndarray(payload.shape, payload.dtype, payload.data)
    if type(payload) is Short:
        return unpickle(Pickled(payload.stream, ()))
    if type(payload) is Pickled:
        return unpickle(payload)
    return payload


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
    """Copies a stored value out, each buffer apart, so that keeping one array keeps no other alive.

    With `in_place`, arrays will be read-only views, valid only until the slot is freed.
    """
    (count,) = struct.unpack_from("Q", memory.data)
    stream, *buffers = (memory[a:b] for a, b in _spans(struct.unpack_from(f"{count}Q", memory.data, 8)))
    if not in_place:
        require_memory(len(memory))
        buffers = [buffer.copy() for buffer in buffers]
    return Pickled(stream.tobytes(), buffers)


def _parts(pickled: Pickled) -> list[Any]:
    return [pickled.stream, *(buffer.raw() for buffer in pickled.buffers)]


def _spans(sizes: list[int] | tuple[int, ...]) -> Iterator[tuple[int, int]]:
    end = 8 * (len(sizes) + 1)
    for size in sizes:
        start = aligned(end)
        end = start + size
        yield start, end

"""Turns arguments and results into payloads, and back.

A payload is always small. It is the value itself, a small array, a short pickle, or the place in the
sender's segment where a larger array or pickle lies. A session's feeds and outputs need no pickle either.
"""

import io
import math
import pickle
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from pickle import PickleBuffer
from typing import Any, NoReturn

import numpy as np
from msgspec import field, msgpack, structs
from numpy.typing import NDArray

from gpupool.protocol.host import require_memory
from gpupool.protocol.messages import Record, pack, packed_array
from gpupool.values.pickling import INLINE_LIMIT, Pickled, has_simple_dtype, unpickle
from gpupool.values.segment import Bytes, SegmentReader, SegmentWriter, aligned
from gpupool.values.tensors import plain_tensor_as_array, tensor_from_array, torch_tensor_class

ATOMS = {type(None), bool, int, float, str}
_BUILTIN = {*ATOMS, bytes, dict, list, tuple, set, frozenset}
_DTYPE_NAMES = {id(np.dtype(code)): np.dtype(code).str for code in "?bhilqBHILQefdFD"}
MAX_PAYLOAD = INLINE_LIMIT + 1024
_MOST_ARRAYS = 16  # in `Outputs`
_MOST_HEADERS = 4096


class Array(Record, tag=0):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class Short(Record, tag=3):
    """A pickle that is small enough to ride in a message."""

    stream: bytes
    is_builtin: bool = False  # it holds only numbers, text, bytes and the built-in containers


class Stored(Record, tag=1):
    """A slot. It holds one plain array, or else a table of sizes, a pickle and each of its buffers."""

    slot: int
    size: int
    array: tuple[str, tuple[int, ...]] | None = None  # its dtype and shape


class Raised(Record, tag=2):
    error: bytes  # the payload of a packed exception


class Opened(Record, tag=4):
    """The result was a generator, which stays in the worker as a stream."""


class Outputs(Record, tag=5):
    """A list of plain arrays."""

    arrays: list[Array | Stored]


class Feed(Record, tag=6):
    """The arguments `(output_names, {name: numeric array})` of a session's `run`."""

    header: bytes  # the names, dtypes and shapes, packed; these recur, so each side works them out once
    arrays: list[bytearray | Stored]


class Merged(Record, tag=7):
    """The plain arrays of a batch's calls, merged: their inputs on the way to a worker, or their outputs."""

    arrays: list[Array | Stored]  # or the arrays themselves, before `encode` and after `decode`
    axes: list[tuple[int, ...]]  # of each array, as `gpupool.batching.layout` defines them
    sizes: list[tuple[int, ...]]  # of each call
    names: list[str] = field(default_factory=list)  # of the inputs
    output_names: list[str] | None = None


class Several(Record, tag=8):
    """The payloads of a batch's calls, each by itself: their arguments, or their outcomes."""

    packed: Array | Stored  # the bytes of a msgpack array


class Tensor(Record, tag=9):
    """A PyTorch tensor that is no more than a plain array."""

    arrays: list[Array | Stored]  # just that one


Payload = None | bool | int | float | str | Array | Short | Stored | Opened | Outputs | Feed | Merged | Several | Tensor
SELF_CONTAINED = {*ATOMS, Array, Short}  # the payloads that never have a slot
_WITH_ARRAYS = {Outputs, Feed, Merged, Tensor}
Outline = tuple[Any, ...]
Fetched = Pickled | NDArray[Any]

read_payload: Callable[[bytes], Payload] = msgpack.Decoder(Payload).decode
read_outcomes: Callable[[Any], list[Payload | Raised]] = msgpack.Decoder(list[Payload | Raised]).decode
_FEED_STARTS = pack(Feed(b"", []))[:2], pack(Merged([], [], []))[:2]


def encode(value: Any, pickle_any: Callable[[object], Pickled], segment: SegmentWriter, slots: list[int]) -> bytes:
    """The payload of `value` as it is now. Any slot that it takes is added to `slots`."""
    kind, stream = type(value), None
    if kind is np.ndarray:
        if is_plain(value):
            return pack(_place(value, INLINE_LIMIT, segment, slots))
    elif kind is list and (arrays := _place_all(value, segment, slots)):
        if len(data := pack(Outputs(arrays))) <= MAX_PAYLOAD:
            return data
    elif kind in ATOMS and (atom := _encode_atom(value)):
        return atom
    elif kind in _BUILTIN:
        stream = pickle_builtin(value)
    elif kind is torch_tensor_class() and (array := plain_tensor_as_array(value)) is not None:
        return pack(Tensor([_place(array, INLINE_LIMIT, segment, slots)]))
    pickled = pickle_any(value) if stream is None else Pickled(stream, ())
    if not pickled.buffers and len(pickled.stream) < INLINE_LIMIT:
        return pack(Short(pickled.stream, stream is not None))
    size = stored_size(pickled)
    slot, memory = segment.allocate(size)
    slots.append(slot)
    store(pickled, memory)
    return pack(Stored(slot, size))


def encode_small(value: Any) -> bytes | None:
    """The payload of a small plain array, or of a small value made of built-in types alone. None for any other."""
    kind = type(value)
    if kind is np.ndarray:
        # Only a plain dtype is one of NumPy's own objects, which saves asking each array about it.
        name = _DTYPE_NAMES.get(id(value.dtype))
        is_small = name and value.nbytes < INLINE_LIMIT and (value.ndim < 2 or not value.flags.fnc)
        return pack(Array(name, value.shape, value.tobytes())) if is_small else None  # type: ignore[arg-type]
    if kind in ATOMS:
        return _encode_atom(value)
    stream = pickle_builtin(value) if kind in _BUILTIN else None
    return pack(Short(stream, True)) if stream is not None and len(stream) < INLINE_LIMIT else None


def _encode_atom(value: Any) -> bytes | None:
    try:
        if type(value) is str and len(value) >= INLINE_LIMIT:
            return None
        data = pack(value)
    except (OverflowError, UnicodeEncodeError):  # a huge integer, or a lone surrogate
        return None
    return data if len(data) < INLINE_LIMIT else None


class _BuiltinPickler(pickle.Pickler):
    """Far quicker to make than one that knows about scripts and arrays. It stops at the first other type."""

    def reducer_override(self, value: object) -> NoReturn:
        raise _NotBuiltin


class _NotBuiltin(Exception):
    pass


def pickle_builtin(value: object) -> bytes | None:
    """None unless the value is made of built-in types alone."""
    try:
        _BuiltinPickler(file := io.BytesIO(), 5).dump(value)
    except (_NotBuiltin, RecursionError):
        return None
    return file.getvalue()


def outline_of(output_names: Any, feed: Mapping[str, Any]) -> Outline | None:
    """All of a session's call but its values. None unless each input is an array."""
    outline: list[Any] = [tuple(output_names or ())]
    for name, array in feed.items():
        if type(array) is not np.ndarray:
            return None
        outline += name, array.dtype, array.shape
    return tuple(outline)


def encode_feed(outline: Outline, feed: Mapping[str, Any], segment: SegmentWriter, slots: list[int]) -> bytes | None:
    """None if the feed needs a pickle."""
    header, inline = _feed_header(outline)
    if not header:
        return None
    pairs = zip(feed.values(), inline, strict=True)
    return pack(Feed(header, [each.tobytes() if fits else _place(each, 0, segment, slots) for each, fits in pairs]))  # type: ignore[misc]


@lru_cache(_MOST_HEADERS)
def _feed_header(outline: Outline) -> tuple[bytes, list[bool]]:
    """The header, and whether each array rides in the payload."""
    output_names, names, dtypes, shapes = outline[0] or None, outline[1::3], outline[2::3], outline[3::3]
    if not all(type(name) is str and name.isprintable() for name in (*names, *(output_names or ()))):
        return b"", []
    header = pack((output_names, list(zip(names, [dtype.str for dtype in dtypes], shapes, strict=True))))
    room, inline = INLINE_LIMIT, []
    for dtype, shape in zip(dtypes, shapes, strict=True):
        inline.append((size := math.prod(shape) * dtype.itemsize) < room or not size)
        room -= size * inline[-1]
    is_numeric = all(dtype.kind in "fiub" and dtype.isbuiltin != 2 for dtype in dtypes)
    return header if is_numeric and len(header) < INLINE_LIMIT else b"", inline


@lru_cache(_MOST_HEADERS)
def _read_feed_header(header: bytes) -> tuple[tuple[str, ...] | None, list[tuple[str, np.dtype[Any], tuple[int, ...]]]]:
    output_names, inputs = msgpack.decode(header)
    return output_names and tuple(output_names), [
        (name, np.dtype(dtype), tuple(shape)) for name, dtype, shape in inputs
    ]


def encode_merged(merged: Merged, segment: SegmentWriter, slots: list[int]) -> bytes:
    """Its arrays are plain, and are copied unless they are `Stored` already."""
    arrays: list[Any] = merged.arrays
    room = INLINE_LIMIT // len(arrays)
    placed = [array if type(array) is Stored else _place(array, room, segment, slots) for array in arrays]
    return pack(structs.replace(merged, arrays=placed))


def encode_several(encoded: list[bytes], segment: SegmentWriter, slots: list[int]) -> bytes:
    packed = np.frombuffer(packed_array(len(encoded), b"".join(encoded)), np.uint8)
    return pack(Several(_place(packed, INLINE_LIMIT, segment, slots)))


def read_several(several: Several, segment: Callable[[], SegmentReader]) -> list[Payload | Raised]:
    packed = several.packed
    return read_outcomes(packed.data if isinstance(packed, Array) else segment().view(packed.slot, packed.size).data)


def is_feed(payload: bytes) -> bool:
    """Whether it is a `Feed` or `Merged`, and so can be decoded without running anybody's code."""
    return payload[:2] in _FEED_STARTS


def reserve(
    shape: tuple[int, ...], dtype: np.dtype[Any], segment: SegmentWriter, slots: list[int]
) -> tuple[Stored, NDArray[Any]]:
    """A slot for a plain array, and that array, which has yet to be filled."""
    size = math.prod(shape) * dtype.itemsize
    slot, memory = segment.allocate(size)
    slots.append(slot)
    return Stored(slot, size, (dtype.str, shape)), np.ndarray(shape, dtype, memory)


def is_plain(value: Any) -> bool:
    """Whether it is an array that its dtype's name, its shape and its bytes describe in full."""
    return type(value) is np.ndarray and has_simple_dtype(value) and not value.flags.fnc


def _place(array: NDArray[Any], room: int, segment: SegmentWriter, slots: list[int]) -> Array | Stored:
    if array.nbytes < room:
        return Array(array.dtype.str, array.shape, array.tobytes())  # type: ignore[arg-type]
    stored, copy = reserve(array.shape, array.dtype, segment, slots)
    copy[...] = array
    return stored


def _place_all(arrays: Collection[Any], segment: SegmentWriter, slots: list[int]) -> list[Array | Stored]:
    """Empty where a pickle is needed, as for an array that appears twice and must stay one."""
    if len(arrays) > _MOST_ARRAYS or not all(map(is_plain, arrays)) or len(set(map(id, arrays))) < len(arrays):
        return []
    placed, room = [], INLINE_LIMIT
    for array in arrays:
        placed.append(_place(array, room, segment, slots))
        room -= array.nbytes if array.nbytes < room else 0
    return placed


def decode(payload: Payload | Fetched) -> Any:
    """The value of a payload. One with slots must go through `fetch` first."""
    if type(payload) is Short:
        return pickle.loads(payload.stream) if payload.is_builtin else unpickle(Pickled(payload.stream, ()))
    if type(payload) is Array:
        return np.ndarray(payload.shape, payload.dtype, payload.data)
    if type(payload) is Outputs:
        return list(map(decode, payload.arrays))
    if type(payload) is Feed:
        output_names, inputs = _read_feed_header(payload.header)
        feed: dict[str, Any] = {}
        for (name, dtype, shape), data in zip(inputs, payload.arrays, strict=True):
            feed[name] = np.ndarray(shape, dtype, data) if type(data) is bytearray else data
        return output_names, feed
    if type(payload) is Merged:
        return structs.replace(payload, arrays=list(map(decode, payload.arrays)))
    if type(payload) is Tensor:
        return tensor_from_array(decode(payload.arrays[0]))
    if type(payload) is Pickled:
        return unpickle(payload)
    return payload


def slots_of(payload: Any) -> list[Stored]:
    if type(payload) in _WITH_ARRAYS:
        return [array for array in payload.arrays if type(array) is Stored]
    return [payload] if type(payload) is Stored else []


def fetch(payload: Any, segment: SegmentReader, in_place: bool = False) -> Payload | Fetched:
    """Copies a value's bytes out. With `in_place`, arrays are read-only views that last as long as the slot."""
    if type(payload) is Stored:
        return _fetch_slot(payload, segment, in_place)
    payload.arrays = [_fetch_slot(each, segment, in_place) if type(each) is Stored else each for each in payload.arrays]
    return payload  # type: ignore[no-any-return]


def _fetch_slot(stored: Stored, segment: SegmentReader, in_place: bool) -> Fetched:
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

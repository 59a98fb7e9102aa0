"""Turns arguments and results into payloads, and back.

A payload is always small. It is the value itself, a small array, a short pickle, or the place in the
sender's segment where a larger array or pickle lies. A session's feeds and outputs need no pickle either.

The sender calls `encode`. The receiver calls `read_payload`, then `fetch` if the payload has slots, and then `decode`.
Only `decode` may run the user's code. An array is *plain* if its dtype's name, its shape and its bytes say all of it.
"""

import io
import math
import pickle
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from operator import length_hint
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

SCALARS = {type(None), bool, int, float, str}  # a small value of these types is its own payload
_BUILTIN = {*SCALARS, bytes, dict, list, tuple, set, frozenset}
# NumPy has one object for each of these dtypes, so its id shows at once that a dtype is simple.
_DTYPE_NAMES = {id(np.dtype(code)): np.dtype(code).str for code in "?bhilqBHILQefdFD"}
MAX_PAYLOAD = INLINE_LIMIT + 1024
_SHORT_TEXT = INLINE_LIMIT // 5  # characters that are under the limit whatever their encoding
_MOST_ARRAYS = 16  # in `Outputs`
_MOST_HEADERS = 4096  # in the caches of feeds' headers


class Array(Record, tag=0):
    """A plain array that is small enough to ride in a message."""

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
    """The outcome of an item that raised an exception."""

    error: bytes  # the payload of a packed exception


class Opened(Record, tag=4):
    """The outcome of an item that returned a generator, which stays in the worker as a stream."""


class Itself(Record, tag=10):
    """The outcome of a method that returned its own resident. The caller gets the handle."""


class Outputs(Record, tag=5):
    """A list of plain arrays."""

    arrays: list[Array | Stored]


class Feed(Record, tag=6):
    """The arguments `(output_names, {name: numeric array})` of a session's `run`."""

    header: bytes  # the names, dtypes and shapes, packed; these recur, so each side works them out once
    arrays: list[bytearray | Stored]  # each input's bytes, or its slot


class Merged(Record, tag=7):
    """The plain arrays of a batch's calls, merged: their inputs on the way to a worker, or their outputs."""

    arrays: list[Array | Stored]  # or the arrays themselves, before `encode` and after `decode`
    axes: list[tuple[int, ...]]  # which sizes each array's axes have, as `gpupool.batching.layout` defines them
    sizes: list[tuple[int, ...]]  # each call's rows and lengths
    names: list[str] = field(default_factory=list)  # of the inputs
    output_names: list[str] | None = None


class Several(Record, tag=8):
    """The payloads of a batch's calls, each by itself: their arguments, or their outcomes."""

    packed: Array | Stored  # the bytes of a msgpack array


class Tensor(Record, tag=9):
    """A PyTorch tensor that is no more than a plain array."""

    arrays: list[Array | Stored]  # that one array, in a list so that it is fetched as `Outputs` are


_Scalar = None | bool | int | float | str
Payload = _Scalar | Array | Short | Stored | Opened | Itself | Outputs | Feed | Merged | Several | Tensor
SELF_CONTAINED = {*SCALARS, Array, Short}  # the payloads that never have a slot
_WITH_ARRAYS = {Outputs, Feed, Merged, Tensor}
Outline = tuple[Any, ...]  # a session's call without its values: the output names, then each input's name, dtype, shape
Fetched = Pickled | NDArray[Any]  # what was in a slot

read_payload: Callable[[bytes], Payload] = msgpack.Decoder(Payload).decode
read_outcomes: Callable[[Any], list[Payload | Raised]] = msgpack.Decoder(list[Payload | Raised]).decode
_FEED_STARTS = pack(Feed(b"", []))[:2], pack(Merged([], [], []))[:2]  # a record begins with its length and its tag


def encode(value: Any, pickle_any: Callable[[object], Pickled], segment: SegmentWriter, slots: list[int]) -> bytes:
    """The payload of `value` as it is now. Any slot that it takes is added to `slots`."""
    kind, stream = type(value), None
    if kind is np.ndarray:
        if is_plain(value):
            return pack(_place(value, INLINE_LIMIT, segment, slots))
    elif kind is list and (arrays := _place_all(value, segment, slots)):
        if len(data := pack(Outputs(arrays))) <= MAX_PAYLOAD:
            return data
    elif kind in SCALARS and (atom := encode_scalar(value)):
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
        name = _DTYPE_NAMES.get(id(value.dtype))
        is_small = name and value.nbytes < INLINE_LIMIT and (value.ndim < 2 or not value.flags.fnc)
        return pack(Array(name, value.shape, value.tobytes())) if is_small else None  # type: ignore[arg-type]
    if kind in SCALARS:
        return encode_scalar(value)
    stream = pickle_builtin(value) if kind in _BUILTIN else None
    return pack(Short(stream, True)) if stream is not None and len(stream) < INLINE_LIMIT else None


def encode_while_small(values: list[Any]) -> list[bytes]:
    """The payloads of the values before the first that `encode_small` refuses. Scalars take no Python step each."""
    if SCALARS.issuperset(map(type, values)) and max(map(length_hint, values), default=0) < _SHORT_TEXT:
        with suppress(OverflowError, UnicodeEncodeError):
            return list(map(pack, values))
    return list(takewhile(bool, map(encode_small, values)))  # type: ignore[arg-type]


def encode_scalar(value: Any) -> bytes | None:
    """The payload of a value of one of the `SCALARS` types, or None if it needs a pickle."""
    try:
        if type(value) is str and len(value) >= INLINE_LIMIT:
            return None
        data = pack(value)
    except (OverflowError, UnicodeEncodeError):  # a huge integer, or a lone surrogate
        return None
    return data if len(data) < INLINE_LIMIT else None


class _BuiltinPickler(pickle.Pickler):
    """Pickles built-in types, and stops at any other. It is far quicker to make than a `Pickler`."""

    def reducer_override(self, value: object) -> NoReturn:
        raise _NotBuiltin


class _NotBuiltin(Exception):
    pass


def pickle_builtin(value: object) -> bytes | None:
    """The pickle of a value that is made of built-in types alone, and None for any other."""
    try:
        _BuiltinPickler(file := io.BytesIO(), 5).dump(value)
    except (_NotBuiltin, RecursionError):
        return None
    return file.getvalue()


def outline_of(output_names: Any, feed: Mapping[str, Any]) -> Outline | None:
    """The outline of a session's call, or None if an input is not an array."""
    outline: list[Any] = [tuple(output_names or ())]
    for name, array in feed.items():
        if type(array) is not np.ndarray:
            return None
        outline += name, array.dtype, array.shape
    return tuple(outline)


def encode_feed(outline: Outline, feed: Mapping[str, Any], segment: SegmentWriter, slots: list[int]) -> bytes | None:
    """The payload of a session's call, or None if that needs a pickle."""
    header, inline = _feed_header(outline)
    if not header:
        return None
    pairs = zip(feed.values(), inline, strict=True)
    return pack(Feed(header, [each.tobytes() if fits else _place(each, 0, segment, slots) for each, fits in pairs]))  # type: ignore[misc]


@lru_cache(_MOST_HEADERS)
def _feed_header(outline: Outline) -> tuple[bytes, list[bool]]:
    """A feed's header, and whether each array rides in the payload. The header is empty if the feed needs a pickle."""
    output_names, names, dtypes, shapes = outline[0] or None, outline[1::3], outline[2::3], outline[3::3]
    if not all(type(name) is str and name.isprintable() for name in (*names, *(output_names or ()))):
        return b"", []
    header = pack((output_names, list(zip(names, [dtype.str for dtype in dtypes], shapes, strict=True))))
    room, inline = INLINE_LIMIT, []
    for dtype, shape in zip(dtypes, shapes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        fits = size < room or not size
        inline.append(fits)
        room -= size if fits else 0
    is_numeric = all(dtype.kind in "fiub" and dtype.isbuiltin != 2 for dtype in dtypes)
    return header if is_numeric and len(header) < INLINE_LIMIT else b"", inline


@lru_cache(_MOST_HEADERS)
def _read_feed_header(header: bytes) -> tuple[tuple[str, ...] | None, list[tuple[str, np.dtype[Any], tuple[int, ...]]]]:
    output_names, inputs = msgpack.decode(header)
    inputs = [(name, np.dtype(dtype), tuple(shape)) for name, dtype, shape in inputs]
    return output_names and tuple(output_names), inputs


def encode_merged(merged: Merged, segment: SegmentWriter, slots: list[int]) -> bytes:
    """The payload of a batch. Each of its arrays must be plain, or else be `Stored` already."""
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
    """Whether a payload is a `Feed` or `Merged`, and so can be decoded without running the user's code."""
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
    """Whether a value is an array that its dtype's name, its shape and its bytes describe in full."""
    if type(value) is not np.ndarray or value.flags.fnc:  # a Fortran-ordered array must keep its order
        return False
    return id(value.dtype) in _DTYPE_NAMES or has_simple_dtype(value)


def _place(array: NDArray[Any], room: int, segment: SegmentWriter, slots: list[int]) -> Array | Stored:
    """Copies a plain array into its payload if it has fewer bytes than `room`, and otherwise into a slot."""
    size, shape, dtype = array.nbytes, array.shape, array.dtype
    name = _DTYPE_NAMES.get(id(dtype)) or dtype.str
    if size < room:
        return Array(name, shape, array.tobytes())  # type: ignore[arg-type]
    slot, memory = segment.allocate(size)
    slots.append(slot)
    np.ndarray(shape, dtype, memory)[...] = array
    return Stored(slot, size, (name, shape))


def _place_all(arrays: Collection[Any], segment: SegmentWriter, slots: list[int]) -> list[Array | Stored]:
    """Places a few plain arrays. It returns [] if the list needs a pickle, as when one array is in it twice."""
    if len(arrays) > _MOST_ARRAYS or not all(map(is_plain, arrays)) or len(set(map(id, arrays))) < len(arrays):
        return []
    placed, room = [], INLINE_LIMIT
    for array in arrays:
        placed.append(_place(array, room, segment, slots))
        room -= array.nbytes if array.nbytes < room else 0
    return placed


def decode(payload: Any) -> Any:
    """The value of a payload. One with slots must go through `fetch` first."""
    kind = type(payload)
    if kind is Array:
        return np.ndarray(payload.shape, payload.dtype, payload.data)
    if kind is Outputs:
        return list(map(decode, payload.arrays))
    if kind is Feed:
        output_names, inputs = _read_feed_header(payload.header)
        feed: dict[str, Any] = {}
        for (name, dtype, shape), data in zip(inputs, payload.arrays, strict=True):
            feed[name] = np.ndarray(shape, dtype, data) if type(data) is bytearray else data
        return output_names, feed
    if kind is Short:
        return pickle.loads(payload.stream) if payload.is_builtin else unpickle(Pickled(payload.stream, ()))
    if kind is Merged:
        return structs.replace(payload, arrays=list(map(decode, payload.arrays)))
    if kind is Tensor:
        return tensor_from_array(decode(payload.arrays[0]))
    return unpickle(payload) if kind is Pickled else payload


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
    """The bytes that `store` needs."""
    *_, (_, end) = _spans([len(part) for part in _parts(pickled)])
    return end


def store(pickled: Pickled, memory: Bytes) -> None:
    """Writes a pickle to a slot: the number of its parts, their sizes, and then the stream and each buffer."""
    parts = _parts(pickled)
    sizes = [len(part) for part in parts]
    struct.pack_into(f"{len(sizes) + 1}Q", memory.data, 0, len(sizes), *sizes)
    for part, (start, end) in zip(parts, _spans(sizes), strict=True):
        memory[start:end] = np.frombuffer(part, np.uint8)  # NumPy copies without the GIL


def load(memory: Bytes, in_place: bool = False) -> Pickled:
    """Reads what `store` wrote. Each buffer is copied apart, so that keeping one array keeps no other alive."""
    (count,) = struct.unpack_from("Q", memory.data)
    stream, *buffers = (memory[a:b] for a, b in _spans(struct.unpack_from(f"{count}Q", memory.data, 8)))
    if not in_place:
        require_memory(len(memory))
        buffers = [buffer.copy() for buffer in buffers]
    return Pickled(stream.tobytes(), buffers)


def _parts(pickled: Pickled) -> list[Any]:
    return [pickled.stream, *(PickleBuffer(buffer).raw() for buffer in pickled.buffers)]


def _spans(sizes: list[int] | tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Where each part of a stored pickle starts and ends."""
    end = 8 * (len(sizes) + 1)
    for size in sizes:
        start = aligned(end)
        end = start + size
        yield start, end

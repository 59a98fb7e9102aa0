import os
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from gpupool.protocol.host import create_memfd
from gpupool.values import payloads
from gpupool.values.pickling import INLINE_LIMIT, Pickler
from gpupool.values.segment import SegmentReader, SegmentWriter
from tests.support.properties import examples


def round_trip(value):
    """Overwrites the slots before the value is used, as the next call would."""
    fd, slots = create_memfd("test"), []
    with closing(SegmentWriter(fd)) as writer, closing(SegmentReader(os.dup(fd))) as reader:
        data = payloads.encode(value, Pickler().pickle, writer, slots)
        assert len(data) <= payloads.MAX_PAYLOAD
        payload = payloads.read_payload(data)
        if size := sum(slot.size for slot in payloads.slots_of(payload)):
            payload = payloads.fetch(payload, reader)
            writer.free(slots)
            writer.allocate(size)[1][:] = 0xAB
        return payloads.decode(payload)


def assert_same(copy, original):
    assert type(copy) is type(original)
    if isinstance(original, np.ndarray):
        assert (copy.dtype, copy.shape, copy.flags.writeable) == (original.dtype, original.shape, True)
        assert not np.shares_memory(copy, original)
        for name in original.dtype.names or [...]:
            assert copy[name].tobytes() == original[name].tobytes()
        assert repr(copy.tolist()) == repr(original.tolist())
    elif isinstance(original, dict):
        assert_same(list(copy.items()), list(original.items()))
    elif isinstance(original, list | tuple):
        for pair in zip(copy, original, strict=True):
            assert_same(*pair)
    else:
        assert repr(copy) == repr(original)


@st.composite
def arrays(draw):
    dtypes = npst.scalar_dtypes() | npst.byte_string_dtypes() | npst.unicode_string_dtypes() | npst.array_dtypes()
    array = draw(npst.arrays(dtypes, npst.array_shapes(min_dims=0, min_side=0, max_side=4)))
    if array.nbytes and draw(st.booleans()):
        array = np.broadcast_to(array, (2 * INLINE_LIMIT // array.nbytes + 2, *array.shape)).copy()
    if array.ndim:
        array = draw(st.sampled_from([array, array.T, array[::2], array[::-1], np.asfortranarray(array)]))
    array.flags.writeable = draw(st.booleans())
    return array


atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.text(st.characters())
nests = st.recursive(
    atoms | arrays(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner),
    max_leaves=4,
)
names = st.text(st.characters(), max_size=3)
feeds = st.tuples(st.none() | st.lists(names, max_size=2), st.dictionaries(names, arrays(), max_size=3))


@examples(150)
@given(arrays() | nests | st.lists(arrays(), max_size=4) | feeds)
def test_any_value_arrives_as_an_equal_writable_copy(value):
    assert_same(round_trip(value), value)


@pytest.mark.parametrize(
    "value",
    [
        2**63 - 1,
        -(2**63),
        2**64,
        "\udc80",
        "x" * INLINE_LIMIT,
        b"x" * 1_000_000,
        bytearray(100_000),
        [np.arange(n, n + 1000) for n in range(16)],
        (["y" * 10_000], {"x": np.arange(3)}),
        (None, {"x" * 10_000: np.arange(3)}),
        np.float32(1.5),
        np.array([None, {"a": 1}] * 5000),
        np.ma.masked_less(np.arange(10_000), 5),
        np.zeros(10_000, np.dtype("f4", metadata={"unit": "m"})),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_at_the_edges(value):
    copy = round_trip(value)
    assert (type(copy), repr(copy)) == (type(value), repr(value))
    assert getattr(getattr(copy, "dtype", 0), "metadata", 0) == getattr(getattr(value, "dtype", 0), "metadata", 0)


def test_an_array_that_appears_twice_is_still_one_array():
    array = np.arange(100_000)
    first, second = round_trip([array, array])
    assert first is second


def test_large_arrays_stay_out_of_the_pickle_wherever_they_are():
    large = np.zeros((400, 400))
    pickled = Pickler().pickle({"a": [large[::2], (large.T,)], "b": large.astype("M8[s]")})
    assert len(pickled.buffers) == 3
    assert len(pickled.stream) < 1000

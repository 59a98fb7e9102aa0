"""Turns rows into Arrow columns, and brings tables to one schema.

A tensor becomes nested lists, which keep its shape in every reader.
"""

import copy
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupool.model.interface import DeviceTensor

CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)

Row = dict[str, Any]
Shape = tuple[int | None, ...]  # None for an axis of any length

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_DLPACK_CPU = 1


@dataclass(frozen=True)
class Shapes:
    """Says which axes of a column's tensors become lists of fixed size."""

    by_column: Mapping[str, Shape] = field(default_factory=dict)  # as declared, or as the model fixes them
    # Each output's last axes, so far as the model fixes them. A column whose tensors end in these has them fixed too.
    endings: Sequence[Shape] = ()

    def of(self, column: str, rank: int) -> list[Shape]:
        """The shapes to try for a column whose tensors have this rank, with the most fixed axes first."""
        if column in self.by_column:
            return [shape for shape in [self.by_column[column]] if len(shape) == rank]
        endings = [ending[-count:] for count in range(rank, 0, -1) for ending in self.endings if len(ending) >= count]
        return [(None,) * (rank - len(ending)) + ending for ending in endings]


def fits(actual: Sequence[int], shape: Shape) -> bool:
    return len(actual) == len(shape) and all(size in (None, each) for each, size in zip(actual, shape, strict=True))


def storable_copy(value: Any) -> Any:
    """A copy that shares nothing with `value`, made of types that Arrow can convert."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray:
        return storable_copy(value.tolist()) if value.dtype.hasobject else value.copy()
    if isinstance(value, Mapping):
        return {str(key): storable_copy(each) for key, each in value.items()}  # ZipMap has integer keys
    if isinstance(value, list | tuple):
        return [storable_copy(each) for each in value]
    if isinstance(value, np.ndarray):
        return value.tolist() if np.ma.is_masked(value) else storable_copy(np.asarray(value))
    if hasattr(kind, "__dlpack__") and not isinstance(value, np.generic | pa.Array):
        return _from_dlpack(value)
    return bytes(value) if kind is memoryview else copy.deepcopy(value)


def _from_dlpack(tensor: Any) -> Any:
    """A NumPy copy of any library's tensor, on any device."""
    if hasattr(tensor, "detach"):  # PyTorch exports no tensor that tracks gradients
        tensor = tensor.detach().cpu()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks bfloat16
        return np.from_dlpack(tensor.float() if is_narrow else tensor).copy()
    if isinstance(tensor, DeviceTensor):
        return tensor.numpy()
    is_on_cpu = tensor.__dlpack_device__()[0] == _DLPACK_CPU
    return np.from_dlpack(tensor).copy() if is_on_cpu else np.from_dlpack(tensor, device="cpu", copy=True)


def to_columns(rows: list[Row], shapes: Shapes) -> dict[str, pa.Array]:
    """An array for each column of these rows, whose values must be as `storable_copy` gives them."""
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns[name] = _column([row.get(name) for row in rows], name, shapes)
        except CONVERSION_ERRORS as error:
            raise TypeError(f"column {name!r} cannot be stored: {error}") from None
    return columns


def key_column(keys: list[Any]) -> pa.Array:
    """Keys keep their type if they have the same one, and Parquet can hold it. Otherwise they become text."""
    try:
        if len(set(map(type, keys)) - {type(None)}) <= 1:
            column = pa.array(keys)
            if not pa.types.is_nested(column.type):
                return column
    except CONVERSION_ERRORS:
        pass
    return pa.array([None if key is None else str(key).encode(errors="backslashreplace").decode() for key in keys])


def widened(schema: pa.Schema | None, other: pa.Schema) -> pa.Schema:
    """A schema that holds both: nulls take on a type, integers become floats, and columns are added."""
    if schema is None or schema == other:
        return as_read_back(other)
    other = as_read_back(other)
    keys = {schema.field("key").type, other.field("key").type} - {pa.null()}
    if len(keys) > 1 and not all(map(pa.types.is_integer, keys)):
        schema, other = (each.set(1, pa.field("key", pa.string())) for each in (schema, other))
    return as_read_back(pa.unify_schemas([schema, other], promote_options="permissive"))


@lru_cache(16)
def as_read_back(schema: pa.Schema) -> pa.Schema:
    """The schema as Parquet would give it back, which changes a few types. It raises for one that Parquet lacks."""
    file = io.BytesIO()
    pq.ParquetWriter(file, schema).close()
    return pq.read_schema(file).remove_metadata()


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table cast to a schema, with nulls in the columns that it lacks."""
    if table.schema == schema:
        return table
    names = table.column_names
    columns = [table[f.name].cast(f.type) if f.name in names else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema=schema)


def without_views(table: pa.Table) -> pa.Table:
    """The table with plain text and bytes in place of Arrow's views, which polars uses and `take` refuses."""
    return conform(table, pa.schema(map(_without_views, table.schema)))


def _without_views(column: pa.Field) -> pa.Field:
    kind = column.type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        kind = pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_without_views, kind))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_without_views(kind.value_field), getattr(kind, "list_size", -1))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_without_views(kind.value_field))
    elif pa.types.is_map(kind):
        kind = pa.map_(_without_views(kind.key_field), _without_views(kind.item_field), kind.keys_sorted)
    elif pa.types.is_dictionary(kind):
        kind = pa.dictionary(kind.index_type, _without_views(pa.field("", kind.value_type)).type, kind.ordered)
    return column.with_type(kind)


def _column(values: list[Any], name: str, shapes: Shapes) -> pa.Array:
    kinds = set(map(type, values))
    if kinds == {np.ndarray} and len({value.ndim for value in values}) == len({value.dtype for value in values}) == 1:
        return _tensors(values, shapes.of(name, values[0].ndim))
    if np.ndarray in kinds:
        tables = [pa.table({"": _column([value], name, shapes)}) for value in values]
        return pa.concat_tables(tables, promote_options="permissive")[""].combine_chunks()
    if {str, bytes} <= kinds or (bool in kinds and kinds & {int, float}):  # Arrow would convert one to the other
        raise TypeError("its values are of different types")
    return pa.array(values if kinds <= _IMMUTABLE else [_inferable(value) for value in values])


def _tensors(arrays: list[Any], wanted: list[Shape]) -> pa.Array:
    """Arrays of one rank and dtype as nested lists. The first of `wanted` that fits them all fixes its axes."""
    shapes = [array.shape for array in arrays]
    distinct, rank = set(shapes), len(shapes[0])
    fixed = next((shape for shape in wanted if all(fits(each, shape) for each in distinct)), (None,) * rank)
    flat = np.concatenate(arrays, axis=None)
    flat = flat.astype(np.float32 if flat.dtype == np.float16 else flat.dtype.newbyteorder("="), copy=False)
    column, sizes = pa.array(flat), np.array(shapes, np.int64)
    for axis in reversed(range(rank)):
        if fixed[axis]:
            column = pa.FixedSizeListArray.from_arrays(column, fixed[axis])
        else:
            lengths = np.repeat(sizes[:, axis], sizes[:, :axis].prod(axis=1))
            column = pa.ListArray.from_arrays(pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32()), column)
    return column


def _inferable(value: Any) -> Any:
    """The value in a form whose type Arrow can infer: inner tensors become lists, and an empty dict None."""
    if isinstance(value, dict):
        return {key: _inferable(each) for key, each in value.items()} or None
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return [_inferable(each) for each in value]
    if isinstance(value, np.ndarray | np.generic) and (not value.ndim or value.dtype == np.float16):
        return np.asarray(value, np.float32 if value.dtype == np.float16 else None)[()]
    return value

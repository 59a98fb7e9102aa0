"""Turns rows into Arrow tables. A tensor becomes nested lists, which keep its shape in every reader."""

import io
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)


def to_table(rows: list[dict[str, Any]]) -> pa.Table:
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns[name] = _column([row.get(name) for row in rows])
        except CONVERSION_ERRORS as error:
            raise TypeError(f"column {name!r} cannot be stored: {error}") from None
    return pa.table(columns)


def widened(schema: pa.Schema | None, other: pa.Schema) -> pa.Schema:
    """A schema that holds both: nulls take on a type, integers become floats, and columns are added."""
    both = other if schema is None else pa.unify_schemas([schema, other], promote_options="permissive")
    if schema is None or both != schema:
        pyarrow.parquet.write_table(both.empty_table(), io.BytesIO())  # not every Arrow type can be written
    return both.remove_metadata()


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    names = table.column_names
    columns = [table[f.name].cast(f.type) if f.name in names else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema=schema)


def _column(values: list[Any]) -> pa.Array:
    first = values[0]
    if isinstance(first, np.ndarray) and all(
        isinstance(value, np.ndarray) and (value.ndim, value.dtype) == (first.ndim, first.dtype) for value in values
    ):
        return _tensors(values)
    if any(isinstance(value, np.ndarray) for value in values):
        tables = [pa.table({"": _column([value])}) for value in values]
        return pa.concat_tables(tables, promote_options="permissive")[""].combine_chunks()
    kinds = set(map(type, values))
    if {str, bytes} <= kinds or (bool in kinds and kinds & {int, float}):  # Arrow would convert one to the other
        raise TypeError("its values are of different types")
    return pa.array(values if kinds <= {str, int, float} else [_plain(value) for value in values])


def _tensors(arrays: list[Any]) -> pa.Array:
    flat = np.concatenate([array.ravel() for array in arrays])
    flat = flat.astype(np.float32 if flat.dtype == np.float16 else flat.dtype.newbyteorder("="), copy=False)
    column = pa.array(flat)
    shapes = np.array([array.shape for array in arrays], np.int64)
    for axis in reversed(range(arrays[0].ndim)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        column = pa.ListArray.from_arrays(pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32()), column)
    return column


def _plain(value: Any) -> Any:
    """What Arrow cannot infer by itself: tensors inside lists, and ZipMap's integer keys."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return [_plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic) and (not value.ndim or value.dtype == np.float16):
        return np.asarray(value, np.float32 if value.dtype == np.float16 else None)[()]
    return value

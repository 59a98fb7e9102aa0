"""Reads the items of one data file, a few at a time. An item that cannot be read is yielded as an exception."""

import csv
import json
import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.parquet

from gpupool.errors import JobError

_WINDOW = 16 << 20


def read(path: Path) -> Iterator[Any]:
    try:
        yield from READERS[path.suffix.lower()](path)
    except UnicodeDecodeError:
        raise JobError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, ValueError, EOFError, csv.Error, zipfile.BadZipFile, pyarrow.ArrowException) as error:
        raise JobError(f"could not read {path}: {error}") from error


def _lines(path: Path, newline: str | None = None) -> Iterator[str]:
    with open(path, encoding="utf-8-sig", newline=newline) as file:
        for line in file:
            if "\0" in line:  # UTF-16 with no byte-order mark is valid UTF-8
                raise JobError(f"{path} is not UTF-8 text, as it holds NUL bytes: save it as UTF-8")
            yield line


def _text(path: Path) -> Iterator[str]:
    return filter(None, map(str.strip, _lines(path)))


def _json_lines(path: Path) -> Iterator[Any]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                yield json.loads(line)
            except (ValueError, RecursionError) as error:
                if number == 1 and line.strip() in ("[", "{"):
                    raise ValueError("it is one JSON document, and not one record on each line") from None
                yield ValueError(f"line {number} of {path.name} is not one JSON value: {error}")


def _csv(path: Path) -> Iterator[Any]:
    csv.field_size_limit(1 << 30)
    first = next((line for line in _lines(path) if line.strip(",;\t\r\n ")), "")
    # Spreadsheets in many countries save with semicolons.
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=first.count)
    reader = csv.reader(_lines(path, ""), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = ([cell.strip() for cell in row] for row in reader if any(map(str.strip, row)))
    try:
        if first.startswith("sep="):  # Excel's way of naming the delimiter
            next(rows)
        names, header_line = next(rows, []), reader.line_num
        while names and not names[-1]:
            names.pop()
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise ValueError(f"its first row must name each column once, but has {repeated[0]!r} twice")
        for row in rows:
            if reader.dialect.delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in row):
                raise csv.Error("a stray quotation mark joins several rows")
            if len(row) < len(names) or any(row[len(names) :]):
                yield ValueError(
                    f"line {reader.line_num} of {path.name} has {len(row)} cells, "
                    f"but line {header_line} names the columns {names}"
                )
            else:
                yield dict(zip(names, row, strict=False))
    except csv.Error as error:
        advice = 'A cell that begins with " must be quoted whole, with each " inside it doubled'
        raise csv.Error(f"{error}, on line {reader.line_num}. {advice}") from None


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(256):
            tensors = [field.name for field in batch.schema if isinstance(field.type, pyarrow.FixedShapeTensorType)]
            arrays = {name: batch[name].to_numpy_ndarray() for name in tensors}
            for position, row in enumerate(batch.drop_columns(tensors).to_pylist()):
                yield row | {name: array[position] for name, array in arrays.items()}


def _npy(path: Path) -> Iterator[Any]:
    rows = _rows_in(np.lib.format.open_memmap(path, "r").shape, path.name)
    start = 0
    while start < rows:
        # Mapped anew for each window, so that the pages already read do not add up.
        array = np.lib.format.open_memmap(path, "r")
        stop = start + max(_WINDOW // max(array[0].nbytes, 1), 1)
        yield from np.array(array[start:stop])
        start = stop


def _npz(path: Path) -> Iterator[dict[str, Any]]:
    with zipfile.ZipFile(path) as archive, ExitStack() as stack:
        columns = {
            name.removesuffix(".npy"): _stream_rows(stack.enter_context(archive.open(name)), name)
            for name in archive.namelist()
        }
        counts = {name: next(rows) for name, rows in columns.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"its arrays must have the same number of rows, but have {counts}")
        for row in zip(*columns.values(), strict=True):
            yield dict(zip(columns, row, strict=True))


def _stream_rows(file: IO[bytes], name: str) -> Iterator[Any]:
    """First the number of rows, and then each. `numpy.load` would read a whole array into memory."""
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = header(file)
    yield _rows_in(shape, name)
    if is_fortran or dtype.hasobject:
        file.seek(0)
        yield from np.lib.format.read_array(file)
    else:
        for _ in range(shape[0]):
            yield np.ndarray(shape[1:], dtype, bytearray(file.read(math.prod(shape[1:]) * dtype.itemsize)))[()]


def _rows_in(shape: tuple[int, ...], name: str) -> int:
    if not shape:
        raise ValueError(f"{name} is a single value, and has no rows")
    return shape[0]


READERS: dict[str, Callable[[Path], Iterator[Any]]] = {
    ".txt": _text,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
    ".npy": _npy,
    ".npz": _npz,
}

"""Reads one data file, a bundle at a time. `DataFile.bundles` is the way in, and `_READERS` has each format's reader.

A bundle's indexes here are its items' places in that one file.
"""

import csv
import io
import json
import lzma
import math
import os
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import chain, compress, islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupool.digests import stamps_of
from gpupool.errors import JobError
from gpupool.jobs.arrow import without_views
from gpupool.jobs.csv_layout import (
    NO_HEADER,
    CsvLayout,
    find_layout,
    read_csv_rows,
    separator_of_table,
    trimmed,
    with_quoting,
)
from gpupool.jobs.input_files import InputFile
from gpupool.jobs.items import BUNDLE_BYTES, Bundle, Indexes
from gpupool.jobs.names import Format
from gpupool.jobs.tar_samples import read_samples

_TEXT_BYTES = 1 << 18
_BUNDLE_ROWS = 4096
_OUTLINED_PLACES = 1 << 16  # in one bundle
_DAMAGED = (csv.Error, lzma.LZMAError, zipfile.BadZipFile, zlib.error, tarfile.TarError, pa.ArrowException)


class Outline(NamedTuple):
    """Where a file's items are. With it, a later run can number them without reading the file."""

    places: int  # the indexes that the file takes up
    blank: int  # its blank lines or rows
    items: bytes  # compressed: a byte for each place, which is 1 for an item and 0 for a blank line

    def bundles(self) -> Iterator[Bundle]:
        """Bundles that have only the items' indexes."""
        is_item = np.frombuffer(zlib.decompress(self.items), bool)
        for start in range(0, len(is_item), _OUTLINED_PLACES):
            indexes = start + np.flatnonzero(is_item[start : start + _OUTLINED_PLACES])
            if len(indexes):
                yield Bundle(indexes, range(len(indexes)), 0)


@dataclass
class DataFile:
    """One file whose lines, rows or samples are items."""

    bytes: InputFile
    format: Format
    partition: dict[str, Any] = field(default_factory=dict)  # columns that the names of its folders give
    is_format_2: bool = False  # whether it is read by the rules of an output folder of format 2
    columns: Sequence[str] = ()  # the only columns to read, if any are named
    required: Sequence[str] = ()  # columns that it must have
    # Its reader sets these:
    first_header: list[str] = field(default_factory=list)  # the first CSV file's; all the files share this one list
    index_columns: Sequence[str] = ()  # the columns that hold the index of a pandas data frame
    places: int = 0  # the indexes that it takes up, if blank lines may follow its last item
    blank: int = 0

    @property
    def name(self) -> str:
        return os.path.basename(self.bytes.location.path)

    @cached_property
    def origin(self) -> int:
        """A digest of the file's address, version and format. An item's origin is this number plus the item's place."""
        facts = os.fsencode(str(self.bytes.location)), tuple(self.bytes.version), str(self.format), self.partition
        return int(stamps_of([facts])[0]) >> 1

    @property
    def is_shard_file(self) -> bool:
        """Whether its format is one whose items the workers may read themselves."""
        return self.format.name in ("webdataset", "arrow")

    @property
    def is_quick_to_count(self) -> bool:
        """Whether to count its items before the job. That is slow for a shard file, and costs money in a store."""
        return self.format.name == "parquet" or (self.bytes.location.is_local and not self.is_shard_file)

    def bundles(self, outlines: dict[int, Outline]) -> Iterator[Bundle]:
        """The file's items. At their end its outline is added to `outlines`, under its origin."""
        is_item = bytearray()
        with self._errors_named():
            for bundle in filter(len, _READERS[self.format.name](self)):
                more = np.zeros(bundle.indexes[-1] + 1 - len(is_item), bool)
                more[bundle.indexes - len(is_item)] = True
                is_item += more.tobytes()
                yield replace(bundle, partition=self.partition)
        outlines[self.origin] = Outline(max(self.places, len(is_item)), self.blank, zlib.compress(is_item, 1))

    def parquet_outline(self) -> Outline:
        """A Parquet file's footer has its number of rows."""
        with self._errors_named(), _open_parquet(self) as (parquet, _):
            rows = parquet.metadata.num_rows
        return Outline(rows, 0, zlib.compress(b"\1" * rows, 1))

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        """Turns a reader's error into one that names the file. A change to the file is the likelier cause, if any."""
        try:
            yield
        except (OSError, ValueError, EOFError, RecursionError, *_DAMAGED) as error:
            if self.bytes.location.is_local or not isinstance(error, OSError):
                self.bytes.require_unchanged()
            advice = f". Name its encoding, as in --format '{replace(self.format, encoding='cp1252')}'"
            cause = f"{error}{advice if isinstance(error, UnicodeError) else ''}"
            raise JobError(f"could not read {self.bytes.location}: {cause}") from error

    def confirmed_format(self) -> Format:
        """Checks the format that the file's name gave against its contents, and tells a JSON array from JSON lines."""
        with self._errors_named():
            if self.format.name == "text" and (separator := separator_of_table(self.lines)):
                table = "tsv" if separator == "\t" else "csv"
                raise ValueError(f"it may be a table, or lines of text. Use --format {table} or --format text")
            if self.format.name == "jsonl" and ".json." in f"{self.name.lower()}.":
                lines = list(islice(filter(None, map(str.strip, self.lines())), 2))
                is_document = len(lines) == 1 or (bool(lines) and isinstance(_json_value("", (1, lines[0])), Exception))
                if is_document and lines[0].startswith("["):
                    return Format("json")
                if len(lines) == 1:
                    raise ValueError(f"it may be a data set, or one record, which --format jsonl reads. {_JSON}")
        return self.format

    def require_columns(self, names: Sequence[str]) -> None:
        if missing := [name for name in self.required if name not in names and name not in self.partition]:
            found = [*names, *self.partition]
            raise JobError(f"{self.bytes.location} has no column {missing[0]!r}; its columns are {found}")

    def lines(self) -> Iterator[str]:
        texts = self.bytes.texts(self.format.encoding, newline="")
        return chain.from_iterable(io.StringIO(text, newline="") for text in texts)

    @cached_property
    def layout(self) -> CsvLayout:
        format = self.format
        layout = find_layout(self.lines, format.name, format.separator, format.header, asks=not self.is_format_2)
        if format.quoted or layout.separator != "\t":
            return replace(layout, is_quoted=format.quoted != "no")
        return with_quoting(self.lines, layout, asks=not self.is_format_2)

    def require_json_lines(self, lines: list[str], is_whole: bool) -> None:
        """Refuses one JSON document, given the first lines that are not blank, and whether there are no more."""
        first = _json_value(self.name, (1, lines[0]))
        is_array = is_whole and len(lines) == 1 and isinstance(first, list) and {*map(type, first)} & {dict, str}
        is_opening = lines[0].startswith("[") or (lines[0].startswith("{") and lines[0].endswith(("{", "[", ",")))
        if is_array or (isinstance(first, Exception) and is_opening):
            raise ValueError(f"it is one JSON document, and not one record on each line. {_JSON}")


_JSON = (
    "--format json reads an array of items, as pandas' to_json(orient='records') writes it, and --format paths makes "
    "each file one item"
)


def _text(file: DataFile) -> Iterator[Bundle]:
    """Each line is an item. A blank one is skipped, but keeps its index."""
    start = blank = 0
    for text in file.bytes.texts(file.format.encoding, None):
        items = lines = list(map(str.strip, text.removesuffix("\n").split("\n")))
        places = np.arange(start, start + len(lines))
        if not all(lines):
            items, places = list(filter(None, lines)), places[np.fromiter(map(bool, lines), bool, len(lines))]
        start, blank = start + len(lines), blank + len(lines) - len(items)
        yield Bundle(places, items, len(text))
    file.places, file.blank = start, blank


def _json_lines(file: DataFile) -> Iterator[Bundle]:
    """Each line's JSON value is an item. A blank line takes no index."""
    start, runs = 0, filter(len, _text(file))
    bundle = next(runs, None)
    while bundle is not None:
        following = next(runs, None)
        if not start:
            file.require_json_lines(bundle.data, following is None)
        entries = list(zip((bundle.indexes + 1).tolist(), bundle.data, strict=True))
        yield Bundle(np.arange(start, start + len(bundle)), entries, bundle.size, partial(_json_value, file.name))
        start, bundle = start + len(bundle), following


def _json_value(file: str, entry: tuple[int, str]) -> Any:
    try:
        return json.loads(entry[1])
    except (ValueError, RecursionError) as error:
        return ValueError(f"line {entry[0]} of {file} is not one JSON value: {error}")


def _json_array(file: DataFile) -> Iterator[Bundle]:
    """Each element is an item. Unlike the other formats, the whole file is held in memory."""
    text = "".join(file.bytes.texts(file.format.encoding, None))
    items = json.loads(text)
    if not isinstance(items, list):
        raise ValueError(f"it holds no array. {_JSON}")
    item_bytes = len(text) / max(len(items), 1)
    for start in range(0, len(items), step := rows_in_bundle(item_bytes)):
        some = items[start : start + step]
        yield Bundle(np.arange(start, start + len(some)), some, int(item_bytes * len(some)))


def _csv(file: DataFile) -> Iterator[Bundle]:
    """Each row is an item. As in pandas, a blank line takes no index, and a row of empty cells does."""
    rows = read_csv_rows(file.lines, file.layout)
    if (first := next((row for row in rows if "".join(row[1]).strip()), None)) is None:
        return
    if file.format.header == NO_HEADER:
        names, rows = [str(number) for number in range(len(first[1]))], chain([first], rows)
    else:
        names = _column_names(first[1])
    file.require_columns(names)
    file.first_header[:] = usual = file.first_header or names
    is_like_first = set(names) <= set(usual) or set(names) >= set(usual)  # files may add or omit columns
    if file.format.header is None and not file.is_format_2 and not is_like_first:
        raise ValueError(
            f"it begins with {names}, and an earlier file with {usual}. Use --format {file.format.name}:header=1 "
            "if these are headers, or else header=none"
        )
    start = blank = 0
    while True:
        entries, is_item, size = [], [], 0
        for line, cells in rows:
            length = len("".join(cells).strip())
            blank += not length
            if cells:
                entries.append((line, cells))
                is_item.append(length > 0)
                size += length + 16
                if size >= _TEXT_BYTES:
                    break
        if not entries:
            break
        decode = partial(_csv_record, file.name, names)
        yield Bundle(start + np.flatnonzero(is_item), list(compress(entries, is_item)), size, decode)
        start += len(entries)
    file.places, file.blank = start, blank


def _column_names(header: list[str]) -> list[str]:
    names = trimmed(header)
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"its header must name each column once, but has {repeated[0]!r} twice")
    return names


def _csv_record(file: str, names: list[str], entry: tuple[int, list[str]]) -> dict[str, str] | ValueError:
    """Decodes a row, given with its line, into a dict by column."""
    line, cells = entry[0], [cell.strip() for cell in entry[1]]
    if len(cells) < len(names) or any(cells[len(names) :]):
        return ValueError(
            f"line {line} of {file} has {len(cells)} cells, but the columns are {names}. If they are not, "
            "name the header's line and the separator, as in --format 'csv:header=3:sep=;'"
        )
    return dict(zip(names, cells, strict=False))


# Parquet and Arrow files


def pandas_index(schema: pa.Schema, count_rows: Callable[[], int]) -> dict[str, range | None]:
    """The columns of a pandas table's index, by name. A `RangeIndex` is stored as no column, and gets its range."""
    index: dict[str, range | None] = {}
    for level in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(level, str):
            index |= {level: None} if level in schema.names else {}
        elif level["name"] is not None and str(level["name"]) not in schema.names:
            values = range(level["start"], level["stop"], level["step"])
            if len(values) == count_rows():  # else the table was cut after it left pandas
                index[str(level["name"])] = values
    return index


@dataclass(frozen=True)
class _Columns:
    """Gives the rows of a Parquet or Arrow file the columns that the job needs."""

    stored: list[str]  # the columns to read
    ranges: dict[str, range]  # the values of pandas' `RangeIndex`
    constants: dict[str, Any]  # the columns that the names of the file's folders give

    @classmethod
    def of(cls, file: DataFile, schema: pa.Schema, count_rows: Callable[[], int]) -> "_Columns":
        index = {} if file.is_format_2 else pandas_index(schema, count_rows)
        file.index_columns = list(index)
        ranges = {name: values for name, values in index.items() if values is not None}
        file.require_columns([*schema.names, *ranges])
        stored = [name for name in schema.names if not file.columns or name in file.columns]
        return cls(stored, ranges, {name: value for name, value in file.partition.items() if name not in stored})

    def table(self, batch: pa.RecordBatch, start: int, rows: Indexes | None = None) -> pa.Table:
        """A table of these rows of a batch, or of all its rows. `start` is the batch's first place in its file."""
        table = pa.Table.from_batches([batch]).select(self.stored).replace_schema_metadata()
        if rows is None:
            table, places = without_views(table), start + np.arange(len(batch))
        else:  # a slice would be pickled with the whole batch
            table, places = without_views(table[rows[0] : rows[-1] + 1]).take(rows - rows[0]), start + rows
        for name, values in self.ranges.items():
            table = table.append_column(name, pa.array(values.start + values.step * places))
        for name, value in self.constants.items():
            table = table.append_column(name, pa.repeat(value, len(places)))
        return table


@contextmanager
def _open_parquet(file: DataFile) -> Iterator[tuple[pq.ParquetFile, _Columns]]:
    # Spark's INT96 dates overflow in nanoseconds. The buffer keeps a large row group from being read whole.
    options = {"coerce_int96_timestamp_unit": "us", "pre_buffer": False, "buffer_size": 1 << 20}
    with file.bytes.location.open() as stream:
        parquet = pq.ParquetFile(stream, **options)
        yield parquet, _Columns.of(file, parquet.schema_arrow, lambda: parquet.metadata.num_rows)
    file.bytes.require_unchanged()


def _parquet(file: DataFile) -> Iterator[Bundle]:
    start = 0
    with _open_parquet(file) as (parquet, columns):
        for group in range(parquet.num_row_groups):
            stored = parquet.metadata.row_group(group)
            # Counting values as well, as a dictionary may store a large tensor in a few bytes.
            values = sum(stored.column(column).num_values for column in range(stored.num_columns))
            rows = rows_in_bundle(max(stored.total_byte_size, 4 * values) / max(stored.num_rows, 1))
            for batch in parquet.iter_batches(rows, [group], columns.stored, use_threads=False):
                file.bytes.require_unchanged()  # once for a batch, as each column takes a read of its own
                table = columns.table(batch, start)
                yield Bundle(np.arange(start, start + len(batch)), table, table.nbytes)
                start += len(batch)


def _arrow(file: DataFile) -> Iterator[Bundle]:
    """Each row is an item. If a record batch can be read by itself, its bundles only say where it is."""

    def count_rows() -> int:
        return sum(len(batch) for batch, _ in _record_batches(file.bytes))

    start, columns = 0, None
    for batch, ranges in _record_batches(file.bytes):
        columns = columns or _Columns.of(file, batch.schema, count_rows)
        row_bytes = batch.nbytes / max(len(batch), 1)
        for first in range(0, len(batch), step := rows_in_bundle(row_bytes)):
            rows = np.arange(first, min(first + step, len(batch)))
            data = range(first, first + len(rows)) if ranges else columns.table(batch, start, rows)
            fetch = partial(_fetch_rows, file.bytes, ranges, columns, start) if ranges else None
            yield Bundle(start + rows, data, int(row_bytes * len(rows)), fetch=fetch)
        start += len(batch)


Ranges = tuple[tuple[int, int], ...]


def _record_batches(file: InputFile) -> Iterator[tuple[pa.RecordBatch, Ranges]]:
    """Each batch of an Arrow file or stream, with the byte ranges of the schema and the batch.

    The ranges are empty if those two alone do not make a valid stream.
    """
    with file.open() as stream:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream.read() if file.codec else stream)
            yield from ((reader.get_batch(number), ()) for number in range(reader.num_record_batches))
            return
        reader = pa.ipc.open_stream(stream)
        start = header = 0 if file.codec else stream.tell()
        for batch in reader:
            end = 0 if file.codec else stream.tell()
            stands_alone = not file.codec and not reader.stats.num_dictionary_batches
            yield batch, ((0, header), (start, end)) if stands_alone else ()
            start = end


def _fetch_rows(file: InputFile, ranges: Ranges, columns: _Columns, start: int, bundle: Bundle, _: ExitStack) -> Bundle:
    return replace(bundle, data=columns.table(_record_batch(file, ranges), start, np.array(bundle.data)))


@lru_cache(1)  # a worker's next bundle is often of the same batch
def _record_batch(file: InputFile, ranges: Ranges) -> pa.RecordBatch:
    return pa.ipc.open_stream(b"".join(file.read_ranges(ranges))).read_next_batch()


# NumPy's files


def _arrays(file: DataFile) -> Iterator[Bundle]:
    """The rows of a .npy, or of the arrays in a .npz. `numpy.load` would read each whole array into memory."""
    with ExitStack() as stack:
        if file.format.name == "npy":
            arrays = {"": _StoredArray(stack.enter_context(file.bytes.open()), file.name)}
        else:
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.bytes.open())))
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            file.require_columns(list(members))
            wanted = [name for name in members if not file.columns or name in file.columns]
            arrays = {name: _StoredArray(stack.enter_context(archive.open(members[name])), name) for name in wanted}
        counts = {name: array.rows for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"its arrays must have the same number of rows, but have {counts}")
        total, row_bytes = max(counts.values(), default=0), sum(array.row_bytes for array in arrays.values())
        for start in range(0, total, step := rows_in_bundle(row_bytes)):
            rows = min(step, total - start)
            windows = [array.read(start, rows) for array in arrays.values()]
            records = (dict(zip(arrays, row, strict=True)) for row in zip(*windows, strict=True))
            items = list(windows[0] if file.format.name == "npy" else records)
            yield Bundle(np.arange(start, start + rows), items, rows * row_bytes)


class _StoredArray:
    """An array in the .npy format, whose rows are read in order."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, self._dtype = header(stream)
        if not shape or self._dtype.hasobject:
            raise ValueError(f"{name} holds pickled objects" if shape else f"{name} is a single value, and has no rows")
        self._stream, self.rows, self._row_shape = stream, shape[0], shape[1:]
        self.row_bytes = math.prod(shape[1:]) * self._dtype.itemsize
        # In Fortran's order, each row is spread over the whole file.
        self._whole = np.frombuffer(stream.read(), self._dtype).reshape(shape, order="F") if is_fortran else None

    def read(self, start: int, rows: int) -> Any:
        if self._whole is not None:
            return self._whole[start : start + rows].copy()
        data = bytearray(self._stream.read(rows * self.row_bytes))
        return np.frombuffer(data, self._dtype).reshape(rows, *self._row_shape)


def rows_in_bundle(row_bytes: float) -> int:
    return max(1, min(int(BUNDLE_BYTES / max(row_bytes, 1)), _BUNDLE_ROWS))


_READERS: dict[str, Callable[[DataFile], Iterator[Bundle]]] = {
    "text": _text,
    "jsonl": _json_lines,
    "json": _json_array,
    "csv": _csv,
    "tsv": _csv,
    "parquet": _parquet,
    "arrow": _arrow,
    "webdataset": lambda file: read_samples(file.bytes),
    "npy": _arrays,
    "npz": _arrays,
}

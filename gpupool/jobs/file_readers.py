"""Reads one data file, a bundle at a time: text, JSON lines, CSV, TSV, Parquet or NumPy arrays.

A bundle's indexes here are its items' places in that one file. `DataFile.bundles` is the way in, `_READERS` has the
reader for each format, and the last part of this file finds how a CSV or TSV file is laid out.
"""

import csv
import io
import json
import lzma
import math
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, compress, islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupool.errors import JobError
from gpupool.jobs.arrow import without_views
from gpupool.jobs.errors import WrongOption
from gpupool.jobs.items import Bundle
from gpupool.protocol.host import file_version

PATHS = "paths"  # the format of files that are not read, as each is an item
NO_HEADER = 0  # in place of the header's line

Lines = Callable[[], Iterable[str]]  # reads a file from its start

_SUFFIXES = {".txt": "text", ".ndjson": "jsonl", ".json": "jsonl", ".pq": "parquet"}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_BUNDLE_BYTES = 1 << 18
_BUNDLE_ROWS = 4096
_SEPARATORS = ",;\t|"
_SAMPLED_ROWS = 100
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_UNREADABLE = (OSError, ValueError, EOFError, csv.Error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


@dataclass(frozen=True)
class Format:
    """The value of `--format`."""

    name: str
    # For CSV and TSV. What is None is found from the file.
    header: int | None = None  # the line that names the columns, from 1
    separator: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Format":
        """Reads `NAME`, or for CSV and TSV `NAME:header=LINE:sep=CHARACTER`."""
        name, *options = text.split(":")
        name = _SUFFIXES.get(f".{name.lower()}", name.lower())
        if name not in (*_READERS, PATHS):
            raise WrongOption(f"format must be one of {', '.join([*_READERS, PATHS])}, not {text!r}")
        parsed = cls(name)
        for option, _, value in (each.partition("=") for each in options):
            value = "\t" if value in ("tab", r"\t") else value
            if name in ("csv", "tsv") and option == "sep" and len(value) == 1:
                parsed = replace(parsed, separator=value)
            elif name in ("csv", "tsv") and option == "header" and (value.lower() == "none" or value.isdecimal()):
                if value.isdecimal() and not int(value):
                    raise WrongOption("header counts lines from 1. For a file without one, write header=none")
                parsed = replace(parsed, header=int(value) if value.isdecimal() else NO_HEADER)
            else:
                raise WrongOption(f"only csv and tsv have options, as in csv:header=2:sep=; and not {text!r}")
        return parsed

    def __str__(self) -> str:
        header = "" if self.header is None else f":header={self.header or 'none'}"
        return self.name + header + (f":sep={self.separator}" if self.separator else "")


@dataclass(frozen=True)
class CsvLayout:
    """How one CSV or TSV file is laid out."""

    separator: str
    header: int  # the line that names the columns, from 1
    is_quoted: bool = True  # if not, a quotation mark is a letter like any other


def format_of(path: str) -> str | None:
    """The format that a file's name gives."""
    stem, _, suffix = path.lower().rpartition(".")
    if f".{suffix}" in _CODECS:
        suffix = stem.rpartition(".")[2]
    name = _SUFFIXES.get(f".{suffix}", suffix)
    return name if stem and name in _READERS else None


@dataclass
class DataFile:
    """One file whose lines or rows are items."""

    path: str
    format: Format
    partition: dict[str, Any] = field(default_factory=dict)  # columns that the names of its folders give
    columns: Sequence[str] = ()  # the only ones that are needed, if any are named
    required: Sequence[str] = ()  # columns that it must have
    # Known once it has been read to its end:
    places: int = 0  # the indexes that it takes up, which may include blank lines
    blank: int = 0  # its lines or rows that are no items

    def __post_init__(self) -> None:
        self.name = os.path.basename(self.path)
        self._version = file_version(self.path)

    def bundles(self) -> Iterator[Bundle]:
        """The file's items. It raises if the file changes, so that they never come from two versions of it."""
        try:
            for bundle in _READERS[self.format.name](self):
                self.require_unchanged()
                if len(bundle):
                    yield replace(bundle, partition=self.partition)
        except _UNREADABLE as error:
            self.require_unchanged()
            if isinstance(error, UnicodeDecodeError):
                raise JobError(f"{self.path} is not UTF-8 text: save it as UTF-8") from None
            raise JobError(f"could not read {self.path}: {error}") from error
        self.require_unchanged()

    def require_unchanged(self) -> None:
        if file_version(self.path) != self._version:
            raise changed_in_mid_run(self.path)

    def require_columns(self, names: Sequence[str]) -> None:
        if missing := [name for name in self.required if name not in names and name not in self.partition]:
            raise JobError(f"{self.path} has no column {missing[0]!r}; its columns are {[*names, *self.partition]}")

    def open(self) -> Any:
        """The file as a stream of bytes, decompressed."""
        codec = _CODECS.get(os.path.splitext(self.path)[1].lower())
        if codec == "xz":  # which Arrow lacks
            return lzma.open(self.path)
        return pa.input_stream(self.path, codec) if codec else open(self.path, "rb")

    def texts(self, newline: str | None = None) -> Iterator[str]:
        """The file's text, many whole lines at a time."""
        with io.TextIOWrapper(self.open(), "utf-8-sig", newline=newline) as file:
            while text := file.read(_BUNDLE_BYTES) + file.readline():
                if "\0" in text:  # UTF-16 with no byte-order mark is valid UTF-8
                    raise JobError(f"{self.path} is not UTF-8 text, as it holds NUL bytes: save it as UTF-8")
                yield text

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(io.StringIO(text, newline="") for text in self.texts(newline=""))

    @cached_property
    def layout(self) -> CsvLayout:
        return _find_layout(self.lines, self.format.name == "tsv", self.format.separator, self.format.header)

    def require_json_lines(self, lines: list[str], is_whole: bool) -> None:
        """Refuses one JSON document, given the first lines that are not blank, and whether there are no more."""
        first = _json_value(self.name, (1, lines[0]))
        is_array = is_whole and len(lines) == 1 and isinstance(first, list) and {*map(type, first)} & {dict, str}
        if is_array or (isinstance(first, Exception) and (lines[0] == "{" or lines[0].startswith("["))):
            raise ValueError(
                "it is one JSON document, and not one record on each line. `jq -c '.[]'` converts an array, "
                "and --format paths makes each file one item"
            )


def changed_in_mid_run(path: str) -> JobError:
    return JobError(f"{path} changed while the job ran. Once it is complete, run the same command again to resume.")


def _text(file: DataFile) -> Iterator[Bundle]:
    """Each line is an item. A blank one is skipped, but keeps its index."""
    start = blank = 0
    for text in file.texts():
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
    file.places = start


def _json_value(file: str, entry: tuple[int, str]) -> Any:
    try:
        return json.loads(entry[1])
    except (ValueError, RecursionError) as error:
        return ValueError(f"line {entry[0]} of {file} is not one JSON value: {error}")


def _csv(file: DataFile) -> Iterator[Bundle]:
    """Each row is an item. As in pandas, a blank line takes no index, and a row of empty cells does."""
    rows = read_csv_rows(file.lines, file.layout)
    if (first := next((row for row in rows if "".join(row[1]).strip()), None)) is None:
        return
    if file.layout.header == NO_HEADER:
        names, rows = [str(number) for number in range(len(first[1]))], chain([first], rows)
    else:
        names = _column_names(first[1])
    file.require_columns(names)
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
                if size >= _BUNDLE_BYTES:
                    break
        if not entries:
            break
        decode = partial(_csv_record, file.name, names)
        yield Bundle(start + np.flatnonzero(is_item), list(compress(entries, is_item)), size, decode)
        start += len(entries)
    file.places, file.blank = start, blank


def open_parquet(file: DataFile) -> pq.ParquetFile:
    # Spark's INT96 dates overflow in nanoseconds. The buffer keeps a large row group from being read whole.
    parquet = pq.ParquetFile(file.path, coerce_int96_timestamp_unit="us", pre_buffer=False, buffer_size=1 << 20)
    file.require_columns(parquet.schema_arrow.names)
    return parquet


def _parquet(file: DataFile) -> Iterator[Bundle]:
    start = 0
    with open_parquet(file) as parquet:
        names = [name for name in parquet.schema_arrow.names if not file.columns or name in file.columns]
        for group in range(parquet.num_row_groups):
            stored = parquet.metadata.row_group(group)
            # Counting values as well, as a dictionary may store a large tensor in a few bytes.
            values = sum(stored.column(column).num_values for column in range(stored.num_columns))
            rows = _rows_in_bundle(max(stored.total_byte_size, 4 * values) / max(stored.num_rows, 1))
            for batch in parquet.iter_batches(rows, [group], names, use_threads=False):
                table = without_views(pa.Table.from_batches([batch]).replace_schema_metadata())
                for name, value in file.partition.items():
                    if name not in names:
                        table = table.append_column(name, pa.repeat(value, len(batch)))
                yield Bundle(np.arange(start, start + len(batch)), table, table.nbytes)
                start += len(batch)
    file.places = start


def _arrays(file: DataFile) -> Iterator[Bundle]:
    """The rows of a .npy, or of the arrays in a .npz. `numpy.load` would read each whole array into memory."""
    with ExitStack() as stack:
        if file.format.name == "npy":
            arrays = {"": _StoredArray(stack.enter_context(file.open()), file.name)}
        else:
            archive = stack.enter_context(zipfile.ZipFile(file.path))
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            file.require_columns(list(members))
            wanted = [name for name in members if not file.columns or name in file.columns]
            arrays = {name: _StoredArray(stack.enter_context(archive.open(members[name])), name) for name in wanted}
        counts = {name: array.rows for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"its arrays must have the same number of rows, but have {counts}")
        total, row_bytes = max(counts.values(), default=0), sum(array.row_bytes for array in arrays.values())
        for start in range(0, total, step := _rows_in_bundle(row_bytes)):
            rows = min(step, total - start)
            windows = [array.read(start, rows) for array in arrays.values()]
            records = (dict(zip(arrays, row, strict=True)) for row in zip(*windows, strict=True))
            items = list(windows[0] if file.format.name == "npy" else records)
            yield Bundle(np.arange(start, start + rows), items, rows * row_bytes)
    file.places = total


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


def _rows_in_bundle(row_bytes: float) -> int:
    return max(1, min(int(16 * _BUNDLE_BYTES / max(row_bytes, 1)), _BUNDLE_ROWS))


_READERS: dict[str, Callable[[DataFile], Iterator[Bundle]]] = {
    "text": _text,
    "jsonl": _json_lines,
    "csv": _csv,
    "tsv": _csv,
    "parquet": _parquet,
    "npy": _arrays,
    "npz": _arrays,
}


# CSV and TSV files. Python's own reader splits the cells, as Arrow's cannot be made strict: it drops the quotation
# marks of `"Hi" she said`, and after one that is never closed it takes all later rows for one cell.


class _Guess(NamedTuple):
    """The header that a file would have with one separator."""

    score: tuple[int, ...]  # the highest wins: a table at all, then fewer titles, more rows that fit, more columns
    separator: str
    line: int
    names: list[str]


def _find_layout(lines: Lines, is_tsv: bool, separator: str | None, header: int | None) -> CsvLayout:
    """Finds the separator and the header from the first rows, where the user has not given them."""
    sample = list(islice(lines(), (header or 0) + _SAMPLED_ROWS))
    if sample and (named := re.fullmatch(r"sep=(.)\s*", sample[0], re.DOTALL)):  # Excel's way of naming it
        separator, sample[0] = separator or named[1], "\n"
    if is_tsv and separator is None:
        first = next((line for line in sample if line.strip()), "")
        is_misnamed = not any("\t" in line for line in sample) and any(each in first for each in _SEPARATORS)
        separator = None if is_misnamed else "\t"
    if header:
        sample[: header - 1] = ["\n"] * len(sample[: header - 1])
    guesses = (_guess(sample, each, may_have_title=header is None) for each in separator or _SEPARATORS)
    _, separator, line, names = max(guesses, key=lambda guess: guess.score)
    is_above_gap = "".join(sample[line : line + 1]).isspace()
    if header is None and (doubt := _doubt_about_header(names, is_above_gap)):
        option = f"--format {'tsv' if is_tsv else 'csv'}:header"
        raise ValueError(
            f"line {line} should name the columns, but {doubt}. Use {option}={line} if it does, the number of "
            f"another line that does, or {option}=none"
        )
    layout = CsvLayout(separator, line if header is None else header)
    return _with_quoting(lines, layout) if separator == "\t" else layout


def _guess(sample: list[str], separator: str, may_have_title: bool) -> _Guess:
    """Finds the header that a separator gives, and how well the sample's rows fit it.

    Above the header there may be titles: rows with only their first cell filled, or narrower ones above a gap.
    """
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    rows, start = [], 1  # each row's first line, its cells up to the last filled one, and its full width
    for row in reader:
        if cells := _trimmed(row):
            rows.append((start, cells, len(row)))
        start = reader.line_num + 1
    if not rows:
        return _Guess((0,), separator, 1, [])
    usual_width = Counter(width for _, _, width in rows[len(rows) // 2 :]).most_common(1)[0][0]
    titles = 0
    for place in range(len(rows) - 1 if may_have_title else 0):
        (line, cells, _), (next_line, next_cells, next_width) = rows[place : place + 2]
        if len(cells) > 1 and len(cells) >= usual_width:
            break
        is_title = (len(cells) == 1 and titles == place) or (next_line > line + 1 and len(cells) < len(next_cells))
        titles = place + 1 if is_title and (len(next_cells) == 1 or next_width >= usual_width) else titles
    for first in (titles, 0):
        line, names, _ = rows[first]
        fitting = sum(len(cells) <= len(names) <= width for _, cells, width in rows[first:])
        if len(names) > 1 and 2 * fitting > len(rows) - first and (not first or len(rows) > first + 1):
            return _Guess((1, -first, fitting, len(names)), separator, line, names)
    return _Guess((0, len(names)), separator, line, names)


def _doubt_about_header(names: list[str], is_above_gap: bool) -> str | None:
    """Why a row may not be the header, as the end of a sentence, or None if nothing speaks against it."""
    if (filled := list(filter(None, names))) and all(map(_NUMBER.fullmatch, filled)):
        return "has only numbers"
    if filled and "" in names[names.index(filled[0]) :]:  # pandas leaves the first ones, of its index, unnamed
        return "leaves some out"
    return "may be a title" if len(names) == 1 and (is_above_gap or names[0].startswith("#")) else None


def _with_quoting(lines: Lines, layout: CsvLayout) -> CsvLayout:
    """Turns quoting off for a TSV file that is valid only without it, as some programs never quote their cells."""
    try:
        for _ in read_csv_rows(lines, layout):
            pass
    except csv.Error:
        plain = replace(layout, is_quoted=False)
        if len({len(row) for _, row in read_csv_rows(lines, plain) if row}) == 1:
            return plain
    return layout


def read_csv_rows(lines: Lines, layout: CsvLayout) -> Iterator[tuple[int, list[str]]]:
    """Each row from the header on, with the number of its last line. A blank line has no cells."""
    csv.field_size_limit(1 << 30)
    skipped, is_tsv = max(layout.header - 1, 0), layout.separator == "\t"
    line = ""
    reader = csv.reader(
        ((line := each) for each in islice(lines(), skipped, None)),
        delimiter=layout.separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE,
    )
    last = 0
    try:
        for row in reader:
            if is_tsv and reader.line_num > last + 1 and any("\n" in cell and "\t" in cell for cell in row):
                raise csv.Error("a stray quotation mark joins several rows")
            last = reader.line_num
            yield skipped + last, [] if len(row) == 1 and line.isspace() else row
    except csv.Error as error:
        advice = 'A cell that begins with " must be quoted whole, with each " inside it doubled'
        raise csv.Error(f"{error}, in the row that begins on line {skipped + last + 1}. {advice}") from None


def _column_names(header: list[str]) -> list[str]:
    names = _trimmed(header)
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


def _trimmed(row: list[str]) -> list[str]:
    """A row's stripped cells, without the empty ones at its end."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells

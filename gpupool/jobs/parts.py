"""The parts of an output folder: Parquet files that each hold one row set, which is some finished items' rows.

The parts alone say which items are done, so nothing can fall out of step with them. An item may have any number of
rows, or none, so each part lists its items in a ledger in its metadata.

A part is replaced whole by a longer one until it is large enough, which keeps both the work at risk and the
number of files small. All parts have one schema: when a row needs a wider one, earlier parts are rewritten.
"""

import base64
import json
import secrets
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpupool.batching.packing import halves
from gpupool.errors import JobError
from gpupool.jobs import arrow, item_files
from gpupool.jobs.folder import Folder
from gpupool.jobs.item_files import ItemFile
from gpupool.jobs.items import Indexes
from gpupool.jobs.locations import in_parallel

T = TypeVar("T")

Ledger = NDArray[np.int64]  # a column for each item, in these four rows. `ItemRules` explains them.
INDEX, STAMP, KEY_DIGEST, ORIGIN = range(4)
DROPPED = -1  # in place of an index, for an item whose rows are to be removed

_PART_ON_ITS_OWN = 2 << 20  # bytes from which a CPU worker encodes a row set, to spare the driver
_PART_BYTES = 8 << 20  # a part stops growing at this size, or at this many items
_PART_ITEMS = 50_000
_SAVE_INTERVAL = 1.0  # seconds
_SCHEMA = "_schema"  # the file that holds the parts' schema

# Keys in a part's metadata, which FORMAT.md describes
_LEDGER = b"gpupool.items"
_ORIGINS = b"gpupool.origins"  # the ledger's last row, from format 3 on
_FILES = b"gpupool.files"
_MERGED = b"gpupool.merged"
_STAMPS = b"gpupool.stamps"  # in format 1, in place of the ledger


@dataclass(frozen=True)
class RowSet:
    """The rows of some finished items, and the ledger of those items. Its length counts the items."""

    ledger: Ledger
    table: pa.Table  # with no rows, if they are in `encoded`
    is_merged: bool  # the model may have run these items in batches
    files: Sequence[ItemFile] = ()  # the files whose paths the items hold
    encoded: pa.Buffer | None = None  # the whole row set as a Parquet file
    encoded_rows: int = 0  # how many rows that file has

    def __len__(self) -> int:
        return int(self.ledger.shape[1])

    def decoded(self) -> "RowSet":
        if self.encoded is None:
            return self
        return replace(self, table=_read_table(pq.ParquetFile(self.encoded)), encoded=None, encoded_rows=0)

    def take(self, places: Sequence[int] | NDArray[np.int64]) -> "RowSet":
        """The items at these places in the ledger, with their rows."""
        ledger = self.ledger[:, places]
        is_taken = np.isin(self.table["index"].to_numpy(), ledger[INDEX])
        stamps = set(ledger[STAMP].tolist())
        files = [file for file in self.files if file.stamp in stamps]
        return replace(self, ledger=ledger, table=self.table.filter(is_taken), files=files)

    def conformed(self, schema: pa.Schema) -> "RowSet":
        return replace(self, table=arrow.conform(self.table, schema))

    def to_parquet(self, version: int) -> pa.Buffer:
        if self.encoded is not None:
            return self.encoded
        table = self.table
        if version == 1:  # in that format, the rows of data files have no stamps
            stamps = self.ledger[STAMP].astype("<i8").tobytes() if self.ledger[STAMP].any() else b""
            table = table.replace_schema_metadata({_STAMPS: base64.b64encode(stamps)})
        sink = pa.BufferOutputStream()
        # Dictionaries and statistics cost much on tensors, and gain nothing. Small pages reuse their buffers.
        options = {"use_dictionary": False, "write_statistics": ["index"], "data_page_size": 128 << 10}
        with pq.ParquetWriter(sink, table.schema, **options) as writer:
            writer.write_table(table)
            ledger = {_LEDGER: _packed(self.ledger[:ORIGIN]), _ORIGINS: _packed(self.ledger[ORIGIN])}
            ledger |= {_FILES: json.dumps(self.files).encode()} if self.files else {}
            writer.add_key_value_metadata(ledger | {_MERGED: b"%d" % self.is_merged})
        return sink.getvalue()

    def ready_to_save(self, version: int) -> "RowSet":
        """The row set already encoded, if it is large enough to be a part by itself."""
        if self.table.nbytes < _PART_ON_ITS_OWN:
            return self
        no_rows = pa.Table.from_batches([], self.table.schema)
        return replace(self, table=no_rows, encoded=self.to_parquet(version), encoded_rows=len(self.table))


def joined(row_sets: list[RowSet]) -> RowSet:
    """One row set made of several, which must have the same schema."""
    ledger = np.concatenate([row_set.ledger for row_set in row_sets], axis=1)
    files = [file for row_set in row_sets for file in row_set.files]
    table = pa.concat_tables(row_set.table for row_set in row_sets)
    return RowSet(ledger, table, any(row_set.is_merged for row_set in row_sets), files)


def those_that_fit(
    places: list[int], attempt: Callable[[list[int]], T], reject: Callable[[int, Exception], object]
) -> Iterator[T]:
    """Yields `attempt(places)`. If Arrow refuses the rows, it tries each half, and rejects an item that fails alone."""
    try:
        yield attempt(places)
    except arrow.CONVERSION_ERRORS as error:
        if len(places) == 1:
            reject(places[0], error)
        else:
            for half in halves(places):
                yield from those_that_fit(half, attempt, reject)


class MergedRowsAreWrong(Exception):
    """A check of batching has failed, in this run or in another shard's."""


class Footer(NamedTuple):
    """A part's metadata, which can be read without its rows."""

    ledger: Ledger
    is_merged: bool
    schema: pa.Schema
    outdated: list[int]  # the stamps of the items that hold the path of a file that has since been edited


class Parts:
    """Reads a folder's parts, and adds one run's rows to them."""

    def __init__(self, folder: Folder, version: int) -> None:
        self._folder = folder
        self._version = version
        self._footers: dict[str, tuple[tuple[int, int], Footer]] = {}  # by name, with the part's size and time
        self._schema: pa.Schema | None = None
        self._open: list[RowSet] = []  # the row sets of the part that is still growing
        self._name = ""  # that part's name
        self._saved = 0  # how many of those row sets are in its file
        self._saved_at = time.monotonic()
        self.key_digests: list[Indexes] = []  # of the items that this run has added
        self.rows = 0  # how many rows this run has added

    def footers(self) -> dict[str, Footer]:
        """Each part's footer, by name. A run reads a footer once, and again only if the part has changed."""
        versions = {name: (file.size, file.mtime_ns) for name, file in self._folder.parts().items()}
        known = {name: cached for name, cached in self._footers.items() if cached[0] == versions.get(name)}
        self._footers = known
        for name, footer in _read_all(self._folder, versions.keys() - known.keys(), _footer).items():
            known[name] = versions[name], footer
        return {name: known[name][1] for name in versions if name in known}

    def ledger(self) -> Ledger:
        """All the finished items, in the order of their parts."""
        return _joined_ledgers([footer.ledger for footer in self.footers().values()])

    def begin(self) -> None:
        """Reads the folder's schema, and brings every part to it. Call this before `add`."""
        self._schema = _recorded_schema(self._folder)
        if {footer.schema for footer in self.footers().values()} != {self._schema} and self._schema is not None:
            with self._folder.claim.locked():
                if not self.footers():
                    self._folder.remove(_SCHEMA)
                self._schema = _recorded_schema(self._folder)
                self._conform_parts()  # a run may have been killed while it did this

    def renumber(self, find_places: Callable[[Ledger], Indexes], is_keyed_by_index: bool = False) -> Ledger:
        """Gives the finished items the indexes that `find_places` has for them, and returns their new ledger.

        Items that get `DROPPED` are removed first, so that after a kill the next run finds every item that is left.
        """
        ledger = self.ledger()
        if (find_places(ledger) == ledger[INDEX]).all():
            return ledger
        with self._folder.claim.locked():
            self._footers.clear()  # a part keeps its size when it is renumbered, and a store's clock is coarse
            ledgers = {name: footer.ledger for name, footer in self.footers().items()}
            ends = np.cumsum([ledger.shape[1] for ledger in ledgers.values()])
            places = np.split(find_places(_joined_ledgers(list(ledgers.values()))), ends[:-1])
            by_part = list(zip(ledgers.items(), places, strict=False))
            for (name, ledger), new in by_part:
                if (new == DROPPED).any():
                    self._renumber(name, np.where(new == DROPPED, DROPPED, ledger[INDEX]), is_keyed_by_index)
            for (name, ledger), new in by_part:
                if (new != ledger[INDEX])[new != DROPPED].any():
                    self._renumber(name, new[new != DROPPED], is_keyed_by_index)
            return self.ledger()

    def _renumber(self, name: str, indexes: Indexes, is_keyed_by_index: bool) -> None:
        row_set, kept = _read(self._folder, name), np.flatnonzero(indexes != DROPPED)
        if row_set is None or not len(kept):
            self._folder.remove(name)
            return
        row_set = row_set.take(kept)
        old, table = row_set.ledger[INDEX], row_set.table
        order = np.argsort(old)
        by_row = indexes[kept][order[np.searchsorted(old[order], table["index"].to_numpy())]]
        table = table.set_column(0, table.field(0), pa.array(by_row))
        ledger = np.stack([indexes[kept], *row_set.ledger[1:]])
        if is_keyed_by_index and pa.types.is_integer(table["key"].type):
            table, ledger[KEY_DIGEST] = table.set_column(1, table.field(1), pa.array(by_row)), ledger[INDEX] + 1
        self._write(name, replace(row_set, ledger=ledger, table=table))

    def add(self, row_set: RowSet, reject: Callable[[RowSet, Exception], object]) -> int:
        """Adds a row set, and returns how many items were added. It rejects an item whose types do not fit."""
        if row_set.encoded is not None and self._schema in (None, row_set.table.schema):
            self.save()
            self._schema, self._open, self._saved = row_set.table.schema, [], 0
            self._save(self._new_name(row_set), row_set)
            return self._count(row_set)
        whole = row_set.decoded()

        def attempt(places: list[int]) -> int:
            return self._append(whole if len(places) == len(whole) else whole.take(places))

        places = list(range(len(whole)))
        return sum(those_that_fit(places, attempt, lambda place, error: reject(whole.take([place]), error)))

    def is_due(self) -> bool:
        """Whether it is time to call `save`."""
        return time.monotonic() - self._saved_at >= _SAVE_INTERVAL or self._is_full()

    def save(self) -> None:
        """Writes the growing part. That is safe to repeat after any interruption, as the part keeps its name."""
        if self._saved < len(self._open):
            self._save(self._name, joined([row_set.conformed(self._schema) for row_set in self._open]))
            self._open, self._saved = ([], 0) if self._is_full() else (self._open, len(self._open))
        self._saved_at = time.monotonic()

    def _append(self, row_set: RowSet) -> int:
        schema = arrow.widened(self._schema, row_set.table.schema)
        if schema != self._schema:
            for earlier in self._open:  # this raises if their rows do not fit the wider schema
                earlier.conformed(schema)
        row_set, self._schema = row_set.conformed(schema), schema
        self._name = self._name if self._open else self._new_name(row_set)
        self._open.append(row_set)
        return self._count(row_set)

    def _count(self, row_set: RowSet) -> int:
        self.key_digests.append(row_set.ledger[KEY_DIGEST].copy())
        self.rows += row_set.encoded_rows + len(row_set.table)
        return len(row_set)

    def _is_full(self) -> bool:
        size = sum(row_set.table.get_total_buffer_size() for row_set in self._open)
        return size >= _PART_BYTES or sum(map(len, self._open)) >= _PART_ITEMS

    def _new_name(self, row_set: RowSet) -> str:
        # From format 2 on items may be renumbered, so an index alone might name an earlier part.
        suffix = f"-{secrets.token_hex(4)}" if self._version > 1 else ""
        return f"part-{row_set.ledger[INDEX, 0]:012}{suffix}.parquet"

    def _save(self, name: str, row_set: RowSet) -> None:
        """Writes a part in the folder's schema, unless a failed check of batching has made its rows wrong.

        The schema and the manifest are checked again after the write, as another shard may change either while a
        store is moving the file.
        """
        written = None
        while True:
            if row_set.is_merged and "unbatched" in (self._folder.manifest() or {}):
                self._open, self._saved = [], 0
                raise MergedRowsAreWrong
            if _recorded_schema(self._folder) != self._schema:
                self._agree_on_schema()
            if written == self._schema:
                return
            written = self._schema
            self._write(name, row_set if row_set.table.schema == written else row_set.decoded().conformed(written))
            self._folder.claim.wait_for_lock()

    def _agree_on_schema(self) -> None:
        """Widens this run's schema and the folder's, which other shards change too, to one that holds both."""
        with self._folder.claim.locked():
            recorded = _recorded_schema(self._folder)
            try:
                self._schema = schema = arrow.widened(recorded, self._schema)
                if schema != recorded:
                    for _ in self._conformed_parts():  # first without writing: a cast may lose digits
                        pass
                    self._folder.claim.write(_SCHEMA, schema.serialize())
                    self._conform_parts()
            except arrow.CONVERSION_ERRORS as error:
                where = self._folder.location
                raise JobError(f"these rows do not fit in one table with those in {where}: {error}") from None

    def _conformed_parts(self) -> Iterator[tuple[str, RowSet]]:
        """Each part whose schema differs from this run's, with its rows cast to this run's."""
        for name, footer in self.footers().items():
            if self._schema not in (None, footer.schema) and (row_set := _read(self._folder, name)):
                yield name, row_set.conformed(self._schema)

    def _conform_parts(self) -> None:
        for name, row_set in self._conformed_parts():
            self._write(name, row_set)

    def _write(self, name: str, row_set: RowSet) -> None:
        self._footers.pop(name, None)
        self._folder.claim.write(name, row_set.to_parquet(self._version))


def without_doubles(ledger: Ledger) -> Indexes:
    """Each item's index, or `DROPPED` if the same item is earlier in the ledger too."""
    order = np.lexsort(ledger[[STAMP, INDEX]])
    places: Indexes = ledger[INDEX].copy()
    places[order[1:][~np.diff(ledger[[STAMP, INDEX]][:, order]).any(axis=0)]] = DROPPED
    return places


def read_folder(folder: Folder) -> pa.Table:
    """All of a folder's rows in order. It takes no claim and writes nothing, as the folder may be read-only."""
    if (manifest := folder.manifest()) is None:
        raise JobError(f"{folder.location} holds no job")
    parts = _read_all(folder, folder.parts(), _row_set).values()
    # Wrong rows and doubles are left out here, as a run may have been killed before it had removed them.
    found = [row_set for row_set in parts if not (row_set.is_merged and "unbatched" in manifest)]
    if not found:
        return pa.table({"index": pa.array([], pa.int64()), "key": pa.nulls(0)})
    is_first = without_doubles(_joined_ledgers([row_set.ledger for row_set in found])) != DROPPED
    if not is_first.all():
        kept = map(np.flatnonzero, np.split(is_first, np.cumsum(list(map(len, found)))[:-1]))
        found = list(map(RowSet.take, found, kept))
    schema = _recorded_schema(folder) or found[0].table.schema
    table = pa.concat_tables(row_set.conformed(schema).table for row_set in found)
    indexes = table["index"].to_numpy()
    return table if (indexes[:-1] <= indexes[1:]).all() else table.take(np.argsort(indexes, kind="stable"))


def _joined_ledgers(ledgers: list[Ledger]) -> Ledger:
    return np.concatenate(ledgers, axis=1) if ledgers else np.zeros((ORIGIN + 1, 0), np.int64)


def _read_all(folder: Folder, names: Iterable[str], parse: Callable[[pa.NativeFile], T]) -> dict[str, T]:
    """Parses each of these parts, apart from any that has been removed meanwhile."""

    def read(name: str) -> tuple[str, T | None]:
        try:
            return name, folder.read(name, parse)
        except (pa.ArrowException, KeyError, TypeError, zlib.error) as error:
            path = folder.location / name
            raise JobError(f"{path} is damaged ({error}): delete it, and its items will be run again") from None

    return {name: found for name, found in in_parallel(read, names) if found is not None}


def _read(folder: Folder, name: str) -> RowSet | None:
    return _read_all(folder, [name], _row_set).get(name)


def _footer(file: pa.NativeFile) -> Footer:
    part = pq.ParquetFile(file)
    outdated = list(item_files.edited(_read_files(part)))
    return Footer(_read_ledger(part), _is_merged(part), part.schema_arrow.remove_metadata(), outdated)


def _row_set(file: pa.NativeFile) -> RowSet:
    part = pq.ParquetFile(file.read_buffer())  # in one request
    return RowSet(_read_ledger(part), _read_table(part), _is_merged(part), _read_files(part))


def _read_ledger(part: pq.ParquetFile) -> Ledger:
    metadata = part.metadata.metadata
    if _LEDGER in metadata:
        rows = _unpacked(metadata[_LEDGER]).reshape(3, -1)
        # Format 2 has origins only for files that are items, and stores them as their key digests.
        return np.vstack([rows, _unpacked(metadata[_ORIGINS]) if _ORIGINS in metadata else rows[KEY_DIGEST]])
    indexes = part.read(["index"])["index"].to_numpy()  # gpupool 0.1.0 wrote one row for each item
    stamps = np.frombuffer(base64.b64decode(metadata[_STAMPS]), "<i8")
    return np.stack([indexes, stamps if len(stamps) else np.zeros_like(indexes), indexes + 1, 0 * indexes])


def _read_files(part: pq.ParquetFile) -> list[ItemFile]:
    return [ItemFile(*each) for each in json.loads(part.metadata.metadata.get(_FILES, "[]"))]


def _packed(numbers: NDArray[np.int64]) -> bytes:
    return base64.b64encode(zlib.compress(numbers.astype("<i8").tobytes(), 1))


def _unpacked(text: bytes) -> NDArray[np.int64]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8")


def _read_table(part: pq.ParquetFile) -> pa.Table:
    return part.read().replace_schema_metadata()


def _is_merged(part: pq.ParquetFile) -> bool:
    return bool(part.metadata.metadata.get(_MERGED) != b"0")


def _recorded_schema(folder: Folder) -> pa.Schema | None:
    return folder.read(_SCHEMA, lambda file: pa.ipc.read_schema(file.read_buffer()))

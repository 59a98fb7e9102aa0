"""The Parquet parts of an output folder. They alone say which items are done, so nothing can fall out of step.

A part is replaced whole by a longer one until it is large enough, which keeps both the work at risk and the
number of files small. All parts have one schema: when a row needs a wider one, earlier parts are rewritten.
"""

import os
import secrets
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupool.errors import JobError
from gpupool.jobs import pieces, tables
from gpupool.jobs.chunks import Indexes
from gpupool.jobs.folder import Folder
from gpupool.jobs.pieces import INDEX, NOTE, Ledger, Piece

DROPPED = -1

_SAVE_INTERVAL = 1.0
_PART_BYTES = 8 << 20
_PART_ITEMS = 50_000
_SCHEMA = "_schema"


class MergedRowsAreWrong(Exception):
    """A check of batching has failed, in this run or in another shard's."""


class Parts:
    def __init__(self, folder: Folder, version: int) -> None:
        self._folder = folder
        self._version = version
        self._schema: pa.Schema | None = None
        self._open: list[Piece] = []  # the part that is growing
        self._name = ""  # of that part
        self._saved = 0  # how many of those pieces it holds
        self._saved_at = time.monotonic()
        self.notes: list[Indexes] = []  # of the items that have been added
        self.rows = 0

    def ledgers(self) -> dict[Path, Ledger]:
        ledgers = {}
        for path in self._folder.parts():
            with _opened(path) as part:
                ledgers[path] = pieces.read_ledger(part)
        return ledgers

    def begin(self) -> None:
        """Under the folder's lock, before anything is added."""
        if not self._folder.parts():
            (self._folder.path / _SCHEMA).unlink(missing_ok=True)
        self._schema = _recorded_schema(self._folder)
        self._conform_parts()  # a run may have been killed while it did this

    def renumber(self, path: Path, indexes: Indexes, is_keyed_by_index: bool) -> None:
        """Gives a part's items these indexes, and removes those with `DROPPED`."""
        piece, kept = _read(path), np.flatnonzero(indexes != DROPPED)
        if not len(kept):
            path.unlink()
            return
        piece = piece.take(kept)
        old, table = piece.ledger[INDEX], piece.table
        order = np.argsort(old)
        by_row = indexes[kept][order[np.searchsorted(old[order], table["index"].to_numpy())]]
        table = table.set_column(0, table.field(0), pa.array(by_row))
        ledger = np.stack([indexes[kept], *piece.ledger[1:]])
        if is_keyed_by_index and pa.types.is_integer(table["key"].type):
            table, ledger[NOTE] = table.set_column(1, table.field(1), pa.array(by_row)), ledger[INDEX] + 1
        self._write(path.name, replace(piece, ledger=ledger, table=table))

    def merged(self) -> list[Path]:
        return [path for path in self._folder.parts() if _is_merged(path)]

    def add(self, piece: Piece, reject: Callable[[Piece, Exception], object]) -> int:
        """Returns how many items were added. Each whose rows do not fit in one table with the others is rejected."""
        if piece.encoded is not None and self._schema in (None, piece.table.schema):
            self.save()
            self._schema, self._open, self._saved = piece.table.schema, [], 0
            self._save(self._new_name(piece), piece)
            return self._count(piece)
        whole = piece.decoded()

        def attempt(places: list[int]) -> int:
            return self._append(whole if len(places) == len(whole) else whole.take(places))

        places = list(range(len(whole)))
        return sum(pieces.those_that_fit(places, attempt, lambda place, error: reject(whole.take([place]), error)))

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_INTERVAL or self._is_full():
            self.save()

    def save(self) -> None:
        """Safe to repeat after an interruption at any point, as a part keeps its name."""
        if self._saved < len(self._open):
            self._save(self._name, pieces.joined([piece.conformed(self._schema) for piece in self._open]))
            self._open, self._saved = ([], 0) if self._is_full() else (self._open, len(self._open))
        self._saved_at = time.monotonic()

    def _append(self, piece: Piece) -> int:
        schema = tables.widened(self._schema, piece.table.schema)
        if schema != self._schema:
            for earlier in self._open:
                earlier.conformed(schema)
        piece, self._schema = piece.conformed(schema), schema
        self._name = self._name if self._open else self._new_name(piece)
        self._open.append(piece)
        return self._count(piece)

    def _count(self, piece: Piece) -> int:
        self.notes.append(piece.ledger[NOTE].copy())
        self.rows += piece.rows + len(piece.table)
        return len(piece)

    def _is_full(self) -> bool:
        size = sum(piece.table.get_total_buffer_size() for piece in self._open)
        return size >= _PART_BYTES or sum(map(len, self._open)) >= _PART_ITEMS

    def _new_name(self, piece: Piece) -> str:
        """In format 2 items may be renumbered, so an index alone might name an earlier part."""
        return f"part-{piece.ledger[INDEX, 0]:012}{f'-{secrets.token_hex(4)}' if self._version > 1 else ''}.parquet"

    def _save(self, name: str, piece: Piece) -> None:
        with self._folder.locked():
            if piece.is_merged and "unbatched" in (self._folder.manifest() or {}):
                self._open, self._saved = [], 0
                raise MergedRowsAreWrong
            self._agree_on_schema()
            self._write(name, piece if piece.table.schema == self._schema else piece.decoded().conformed(self._schema))

    def _agree_on_schema(self) -> None:
        recorded = _recorded_schema(self._folder)
        try:
            self._schema = schema = tables.widened(recorded, self._schema)
            if schema != recorded:
                for path in self._folder.parts():  # first without writing: a cast may lose digits
                    _read(path).conformed(schema)
                self._folder.write(_SCHEMA, schema.serialize())
                self._conform_parts()
        except tables.CONVERSION_ERRORS as error:
            raise JobError(f"these rows do not fit in one table with those in {self._folder.path}: {error}") from None

    def _conform_parts(self) -> None:
        for path in self._folder.parts():
            if self._schema is not None and pq.read_schema(path) != self._schema:
                self._write(path.name, _read(path).conformed(self._schema))

    def _write(self, name: str, piece: Piece) -> None:
        self._folder.write(name, piece.to_parquet(self._version))


def read_folder(path: str | os.PathLike[str]) -> pa.Table:
    """It takes no lock, as the folder may be read-only. Each part is whole at any moment."""
    folder = Folder(Path(path).expanduser())
    if (manifest := folder.manifest()) is None:
        raise JobError(f"{folder.path} holds no job")
    found = []
    for part in folder.parts():
        piece = _read(part)
        if not (piece.is_merged and "unbatched" in manifest):  # a run was killed while it removed those
            found.append(piece)
    if not found:
        return pa.table({"index": pa.array([], pa.int64()), "key": pa.nulls(0)})
    schema = _recorded_schema(folder) or found[0].table.schema
    table = pa.concat_tables(piece.conformed(schema).table for piece in found)
    indexes = table["index"].to_numpy()
    return table if (indexes[:-1] <= indexes[1:]).all() else table.take(np.argsort(indexes, kind="stable"))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as part:
            yield part
    except (pa.ArrowException, KeyError, TypeError, zlib.error) as error:
        raise JobError(f"{path} is damaged ({error}): delete it, and its items will be run again") from None


def _read(path: Path) -> Piece:
    with _opened(path) as part:
        return Piece(pieces.read_ledger(part), pieces.read_table(part), pieces.is_merged(part))


def _is_merged(path: Path) -> bool:
    with _opened(path) as part:
        return pieces.is_merged(part)


def _recorded_schema(folder: Folder) -> pa.Schema | None:
    path = folder.path / _SCHEMA
    return pa.ipc.read_schema(pa.py_buffer(path.read_bytes())) if path.exists() else None

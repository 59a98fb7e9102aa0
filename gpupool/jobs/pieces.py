"""A piece is some finished items: their rows, and their entries in the ledger. A part holds one piece.

The ledger says which items are done. It is apart from the rows because an item may have any number of those.
"""

import base64
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpupool.batching.packing import halves
from gpupool.jobs import tables

T = TypeVar("T")

Ledger = NDArray[np.int64]  # three rows, and a column for each item
INDEX, STAMP, NOTE = range(3)

PART_ON_ITS_OWN = 2 << 20  # bytes from which a CPU worker encodes a piece, to spare the driver

_LEDGER = b"gpupool.items"
_MERGED = b"gpupool.merged"
_STAMPS = b"gpupool.stamps"  # format 1


@dataclass(frozen=True)
class Piece:
    ledger: Ledger
    table: pa.Table  # with no rows, if they are in `encoded`
    is_merged: bool  # the model may have run these items in batches
    encoded: pa.Buffer | None = None  # as a Parquet file
    rows: int = 0  # of that

    def __len__(self) -> int:
        return int(self.ledger.shape[1])

    def decoded(self) -> "Piece":
        if self.encoded is None:
            return self
        return replace(self, table=read_table(pq.ParquetFile(self.encoded)), encoded=None, rows=0)

    def take(self, places: Sequence[int] | NDArray[np.int64]) -> "Piece":
        ledger = self.ledger[:, places]
        is_taken = np.isin(self.table["index"].to_numpy(), ledger[INDEX])
        return replace(self, ledger=ledger, table=self.table.filter(is_taken))

    def conformed(self, schema: pa.Schema) -> "Piece":
        return replace(self, table=tables.conform(self.table, schema))

    def to_parquet(self, version: int) -> pa.Buffer:
        if self.encoded is not None:
            return self.encoded
        table = self.table
        if version == 1:  # data files have no stamps there
            stamps = self.ledger[STAMP].astype("<i8").tobytes() if self.ledger[STAMP].any() else b""
            table = table.replace_schema_metadata({_STAMPS: base64.b64encode(stamps)})
        sink = pa.BufferOutputStream()
        # Dictionaries and statistics cost much on tensors, and gain nothing. Small pages reuse their buffers.
        options = {"use_dictionary": False, "write_statistics": ["index"], "data_page_size": 128 << 10}
        with pq.ParquetWriter(sink, table.schema, **options) as writer:
            writer.write_table(table)
            ledger = base64.b64encode(zlib.compress(self.ledger.astype("<i8").tobytes(), 1))
            writer.add_key_value_metadata({_LEDGER: ledger, _MERGED: b"%d" % self.is_merged})
        return sink.getvalue()

    def ready_to_save(self, version: int) -> "Piece":
        if self.table.nbytes < PART_ON_ITS_OWN:
            return self
        no_rows = pa.Table.from_batches([], self.table.schema)
        return replace(self, table=no_rows, encoded=self.to_parquet(version), rows=len(self.table))


def joined(pieces: list[Piece]) -> Piece:
    """They must have one schema."""
    ledger = np.concatenate([piece.ledger for piece in pieces], axis=1)
    return Piece(ledger, pa.concat_tables(piece.table for piece in pieces), any(piece.is_merged for piece in pieces))


def read_ledger(part: pq.ParquetFile) -> Ledger:
    metadata = part.metadata.metadata
    if _LEDGER in metadata:
        return np.frombuffer(zlib.decompress(base64.b64decode(metadata[_LEDGER])), "<i8").reshape(3, -1)
    indexes = part.read(["index"])["index"].to_numpy()
    stamps = np.frombuffer(base64.b64decode(metadata[_STAMPS]), "<i8")
    return np.stack([indexes, stamps if len(stamps) else np.zeros_like(indexes), indexes + 1])


def is_merged(part: pq.ParquetFile) -> bool:
    return bool(part.metadata.metadata.get(_MERGED) != b"0")


def read_table(part: pq.ParquetFile) -> pa.Table:
    return part.read().replace_schema_metadata()


def those_that_fit(
    places: list[int], attempt: Callable[[list[int]], T], reject: Callable[[int, Exception], object]
) -> Iterator[T]:
    """Halves a run of items until each whose rows Arrow refuses is alone."""
    try:
        yield attempt(places)
    except tables.CONVERSION_ERRORS as error:
        if len(places) == 1:
            reject(places[0], error)
        else:
            for half in halves(places):
                yield from those_that_fit(half, attempt, reject)

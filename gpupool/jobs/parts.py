"""The Parquet parts of an output folder. They alone say which items are done, so nothing can fall out of step.

A part is replaced whole by a longer one until it is large enough, which keeps both the work at risk and the
number of files small. All parts have one schema: when a row needs a wider one, earlier parts are rewritten.
"""

import base64
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpupool.errors import JobError
from gpupool.jobs import tables
from gpupool.jobs.folder import Folder
from gpupool.jobs.inputs import Item

_SAVE_INTERVAL = 1.0
_PART_BYTES = 8 << 20
_STAMPS = b"gpupool.stamps"
_SCHEMA = "_schema"


class Done:
    """The items that the folder holds, of any shard."""

    def __init__(self) -> None:
        self.items: NDArray[np.bool_] = np.zeros(0, bool)
        self.stamps: NDArray[np.uint64] = np.zeros(0, np.uint64)

    def has(self, position: int) -> bool:
        return position < len(self.items) and bool(self.items[position])

    def add(self, positions: NDArray[np.int64], stamps: bytes) -> None:
        self.items = _grown(self.items, positions)
        self.items[positions] = True
        if stamps:
            self.stamps = _grown(self.stamps, positions)
            self.stamps[positions] = np.frombuffer(base64.b64decode(stamps), "<u8")


class Parts:
    def __init__(self, folder: Folder, has_stamps: bool) -> None:
        self._folder = folder
        self._has_stamps = has_stamps
        self._schema: pa.Schema | None = None
        self._open: list[tuple[pa.Table, list[int]]] = []  # the part that is growing, with its rows' stamps
        self._saved = 0  # how many of those it holds
        self._saved_at = time.monotonic()

    def read_done(self) -> Done:
        done = Done()
        with self._folder.locked():
            self._schema = self._recorded_schema()
            for path in self._folder.parts():
                try:
                    with pq.ParquetFile(path) as part:
                        done.add(part.read(["index"])["index"].to_numpy(), part.metadata.metadata.get(_STAMPS, b""))
                except (pa.ArrowException, KeyError) as error:
                    raise JobError(f"{path} is damaged ({error}): delete it, and its items will be run again") from None
            self._conform_parts()  # a run may have been killed while it did this
        return done

    def add(self, results: list[tuple[Item, dict[str, Any]]]) -> Iterator[tuple[Item, Exception]]:
        """Yields the rows that do not fit in one table with the others."""
        try:
            table = tables.to_table([{"index": item.position, "key": item.key, **row} for item, row in results])
            schema = tables.widened(self._schema, table.schema)
            if schema != self._schema:
                for earlier, _ in self._open:
                    tables.conform(earlier, schema)
            self._open.append((tables.conform(table, schema), [item.stamp for item, _ in results]))
            self._schema = schema
        except tables.CONVERSION_ERRORS as error:
            if len(results) == 1:
                yield results[0][0], error
            else:
                yield from self.add(results[: len(results) // 2])
                yield from self.add(results[len(results) // 2 :])

    def save_if_due(self) -> None:
        unsaved = sum(table.nbytes for table, _ in self._open[self._saved :])
        if time.monotonic() - self._saved_at >= _SAVE_INTERVAL or unsaved >= _PART_BYTES:
            self.save()

    def save(self) -> None:
        """Safe to repeat after an interruption at any point, as a part's name follows from its first row."""
        if self._saved < len(self._open):
            stamps = np.array([stamp for _, some in self._open for stamp in some] if self._has_stamps else [], "<u8")
            with self._folder.locked():
                self._agree_on_schema()
                table = pa.concat_tables(tables.conform(table, self._schema) for table, _ in self._open)
                self._write(f"part-{table['index'][0].as_py():012}.parquet", table, base64.b64encode(stamps.tobytes()))
            is_full = table.nbytes >= _PART_BYTES or len(table) >= 50_000
            self._open, self._saved = ([], 0) if is_full else (self._open, len(self._open))
        self._saved_at = time.monotonic()

    def _agree_on_schema(self) -> None:
        recorded = self._recorded_schema()
        try:
            self._schema = schema = tables.widened(recorded, self._schema)
            if schema != recorded:
                for path in self._folder.parts():  # first without writing: a cast may lose digits
                    tables.conform(pq.read_table(path), schema)
                self._folder.write(_SCHEMA, lambda file: file.write(schema.serialize()))
                self._conform_parts()
        except tables.CONVERSION_ERRORS as error:
            raise JobError(f"these rows do not fit in one table with those in {self._folder.path}: {error}") from None

    def _recorded_schema(self) -> pa.Schema | None:
        path = self._folder.path / _SCHEMA
        return pa.ipc.read_schema(pa.py_buffer(path.read_bytes())) if path.exists() and self._folder.parts() else None

    def _conform_parts(self) -> None:
        for path in self._folder.parts():
            if self._schema is not None and pq.read_schema(path) != self._schema:
                self._rewrite(path)

    def _rewrite(self, path: Path) -> None:
        table = pq.read_table(path)
        self._write(path.name, tables.conform(table, self._schema), table.schema.metadata[_STAMPS])

    def _write(self, name: str, table: pa.Table, stamps: bytes) -> None:
        table = table.replace_schema_metadata({_STAMPS: stamps})
        # Dictionaries and statistics cost much on tensors, and gain nothing. Small pages reuse their buffers.
        options = {"use_dictionary": False, "write_statistics": ["index"], "data_page_size": 128 << 10}
        self._folder.write(name, lambda file: pq.write_table(table, file, **options))


def _grown(array: NDArray[Any], positions: NDArray[np.int64]) -> NDArray[Any]:
    needed = int(positions.max()) + 1
    return array if needed <= len(array) else np.pad(array, (0, max(needed, len(array) * 5 // 4) - len(array)))

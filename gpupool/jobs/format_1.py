"""Reads the input of a folder of format 1 as the version that made it did, so that its rows keep their meaning.

There, a folder's files are paths, blank lines take no index, keys are text, and data files are compared whole.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from gpupool.digests import NO_STAMP, Stamps, digest, file_digest, format_1_file_stamp, format_1_stamps
from gpupool.jobs import file_finder
from gpupool.jobs.csv_layout import CsvLayout, read_csv_rows
from gpupool.jobs.file_readers import DataFile
from gpupool.jobs.inputs import Dataset, as_items, as_paths, files_as_paths, objects, rows_of_files
from gpupool.jobs.items import Bundle, ItemRules, PathRules
from gpupool.jobs.locations import Location
from gpupool.jobs.names import Format, format_of

_SAMPLED_ITEMS = 100


def open_inputs(inputs: Any, out: Location, is_sharded: bool) -> tuple[Dataset, dict[str, Any]]:
    """The dataset for these inputs, and the fingerprint of them that a manifest of format 1 holds."""
    if (names := as_paths(inputs)) is None:
        items = as_items(inputs)
        items = items.to_pylist() if isinstance(items, pa.Table) else items
        dataset = objects(items, lambda *_: _Rules(), format_1_stamps)
        fingerprint: dict[str, Any] = {"items": dataset.total}
        if is_sharded and dataset.can_repeat:
            fingerprint["start"] = digest(format_1_stamps(list(islice(items, _SAMPLED_ITEMS))).tolist())
        return dataset, fingerprint
    suffixes = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".npy", ".npz")
    if all(name.lower().endswith(suffixes) and os.path.isfile(name) for name in names):
        return _data_files(names, out), {"files": list(map(file_digest, names))}
    found = file_finder.list_files(names, out, is_format_1=True)
    listing = hashlib.sha256(os.fsencode("\0".join(found.files))).hexdigest()
    return replace(files_as_paths(found, _PathRules()), may_be_edited=False), {"listing": listing}


def _data_files(names: tuple[str, ...], out: Location) -> Dataset:
    """The files' rows, numbered without gaps. The manifest has each file's digest, so the rows need no stamps."""
    files: list[DataFile] = []
    for name in names:
        file = file_finder.list_files([name], out).file(os.path.basename(name))
        files.append(_DataFile(file, Format(format_of(name) or ""), is_format_2=True))
    dataset = rows_of_files(files, lambda *_: _Rules())

    def read(*_: object) -> Iterator[Bundle]:
        start = 0
        for bundle in dataset.bundles():
            yield replace(bundle, indexes=np.arange(start, start + len(bundle)))
            start += len(bundle)

    return replace(dataset, read=read, may_be_edited=False)


@dataclass(frozen=True)
class _Rules(ItemRules):
    """Keys are text, and the rows of data files have no stamps."""

    def keys(self, bundle: Bundle, values: list[Any]) -> list[Any]:
        return [_own_key(value) or str(index) for index, value in zip(bundle.indexes.tolist(), values, strict=True)]

    def stamps(self, bundle: Bundle, values: list[Any]) -> Stamps:
        return np.full(len(bundle), NO_STAMP) if bundle.stamps is None else bundle.stamps

    def key_digests(self, bundle: Bundle, keys: list[Any], stamps: Stamps) -> Stamps:
        return bundle.indexes + 1


@dataclass(frozen=True)
class _PathRules(PathRules):
    def stamps(self, bundle: Bundle, values: list[Any]) -> Stamps:
        return np.array(list(map(format_1_file_stamp, values)), np.int64)


class _DataFile(DataFile):
    """The first row is always the header, and its most frequent separator is the file's."""

    @cached_property
    def layout(self) -> CsvLayout:
        first = next((line for line in self.lines() if line.strip(",;\t\r\n ")), "")
        separator = "\t" if self.format.name == "tsv" else max(",;\t", key=first.count)
        filled = (line for line, row in read_csv_rows(self.lines, CsvLayout(separator, 1)) if "".join(row).strip())
        return CsvLayout(separator, next(filled) + 1 if first.startswith("sep=") else 1)

    def require_json_lines(self, lines: list[str], is_whole: bool) -> None:
        """Format 1 refused no file: each line was an item."""


def _own_key(value: Any) -> str | None:
    if isinstance(value, Mapping):
        names = ("key", "id", "Key", "Id", "KEY", "ID")
        return next((str(value[name]) for name in names if value.get(name) is not None), None)
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None

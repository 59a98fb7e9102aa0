"""Reads the input of a folder of format 1 as the version that made it did, so that its rows keep their meaning.

There, a folder's files are paths, blank lines take no index, keys are text, and data files are compared whole.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpupool.digests import NO_STAMP, Stamps, digest, file_digest, format_1_file_stamp, format_1_stamps
from gpupool.jobs import file_finder
from gpupool.jobs.file_readers import CsvLayout, DataFile, Format, format_of, read_csv_rows
from gpupool.jobs.inputs import DataFiles, Objects, PathFiles, ReadOptions, Source, as_items, as_paths
from gpupool.jobs.items import Bundle, Labels, PathLabels

_SAMPLED_ITEMS = 100


def open_inputs(inputs: Any, out: Path, is_sharded: bool) -> tuple[Source, dict[str, Any]]:
    """The source for these inputs, and the fingerprint of them that a manifest of format 1 holds."""
    if (names := as_paths(inputs)) is None:
        items = as_items(inputs)
        items = items.to_pylist() if isinstance(items, pa.Table) else items
        objects = _Objects(items, ReadOptions(), format_1_stamps)
        fingerprint: dict[str, Any] = {"items": objects.total}
        if is_sharded and objects.can_repeat:
            fingerprint["start"] = digest(format_1_stamps(list(islice(items, _SAMPLED_ITEMS))).tolist())
        return objects, fingerprint
    suffixes = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".npy", ".npz")
    if all(name.lower().endswith(suffixes) and os.path.isfile(name) for name in names):
        files: list[DataFile] = [_DataFile(name, Format(format_of(name) or "")) for name in names]
        return _DataFiles(files, ReadOptions()), {"files": list(map(file_digest, names))}
    found = file_finder.list_files(names, out, version=1)
    return _PathFiles(found), {"listing": hashlib.sha256(os.fsencode("\0".join(found.files))).hexdigest()}


@dataclass(frozen=True)
class _Labels(Labels):
    """Keys are text, and the rows of data files have no stamps."""

    def keys(self, bundle: Bundle, values: list[Any]) -> list[Any]:
        return [_own_key(value) or str(index) for index, value in zip(bundle.indexes.tolist(), values, strict=True)]

    def stamps(self, bundle: Bundle, values: list[Any]) -> Stamps:
        return np.full(len(bundle), NO_STAMP) if bundle.stamps is None else bundle.stamps

    def notes(self, bundle: Bundle, keys: list[Any], stamps: Stamps) -> Stamps:
        return bundle.indexes + 1


@dataclass(frozen=True)
class _PathLabels(PathLabels):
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


class _DataFiles(DataFiles):
    """Items are numbered without gaps. The manifest has each whole file's digest, so they need no stamps."""

    may_be_edited = False

    def bundles(self) -> Iterator[Bundle]:
        start = 0
        for bundle in super().bundles():
            yield replace(bundle, indexes=np.arange(start, start + len(bundle)))
            start += len(bundle)

    def stamps(self, noted: Callable[[], dict[int, int]]) -> Stamps:
        return np.zeros(0, np.int64)

    def _label(self, reading: ReadOptions, sample: list[Any]) -> None:
        self.labels = _Labels()


class _PathFiles(PathFiles):
    labels = _PathLabels()
    may_be_edited = False


class _Objects(Objects):
    def _label(self, reading: ReadOptions, sample: list[Any]) -> None:
        self.labels = _Labels()


def _own_key(value: Any) -> str | None:
    if isinstance(value, Mapping):
        names = ("key", "id", "Key", "Id", "KEY", "ID")
        return next((str(value[name]) for name in names if value.get(name) is not None), None)
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None

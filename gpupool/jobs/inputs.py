"""Opens what the user gave as inputs. The result is a `Source`: bundles of numbered items, in a fixed order."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpupool.digests import NO_STAMP, Stamps, stamps_of
from gpupool.errors import JobError
from gpupool.jobs import file_finder
from gpupool.jobs.arrow import CONVERSION_ERRORS, without_views
from gpupool.jobs.errors import Paths, WrongOption, describe
from gpupool.jobs.file_readers import PATHS, DataFile, Format, format_of, open_parquet
from gpupool.jobs.items import Bundle, Labels, PathLabels, first_items, own_copy, rough_bytes

_SAMPLED_ITEMS = 100  # that are read to find the columns
_ITEMS_IN_EDITION = 8
_BUNDLE_ITEMS = 1024
_BUNDLE_BYTES = 1 << 20
_BUNDLE_SECONDS = 0.05  # an iterable may be slow to give its items


@dataclass(frozen=True)
class ReadOptions:
    """The options that say how to read the input."""

    format: Format | None = None
    key: str | None = None  # the column that names each item
    keep: tuple[str, ...] = ()  # the columns that are copied to the output
    columns: tuple[str, ...] = ()  # the only other columns to read, if any are named

    @property
    def named(self) -> tuple[str, ...]:
        """All the columns that these options name."""
        return tuple(dict.fromkeys([*self.columns, *([self.key] if self.key else []), *self.keep]))


class Source:
    """A job's input. Each kind of input has a subclass."""

    format: Format | None = None  # None unless it is files that share one
    labels = Labels()
    column_names: Sequence[str] = ()  # those that its first records have
    kind = "items"  # what the command calls its items
    can_repeat = True  # whether it can be read more than once, as a generator cannot
    may_be_edited = False  # whether items that are done may change or move between runs
    ignored_files = 0  # hidden, of another kind, or given twice

    def bundles(self) -> Iterator[Bundle]:
        """All of its items, from the first."""
        raise NotImplementedError

    def edition(self) -> Any:
        """A cheap stand-in for the whole input, on which shards that run at the same time must agree."""
        raise NotImplementedError

    @property
    def blank(self) -> int:
        """How many of the lines and rows that have been read were blank, and so no items."""
        return 0

    def require_unchanged(self) -> None:
        """Raises if the input has changed since it was opened."""

    def count(self, shard: int, shards: int, limit: int | None) -> int | None:
        """How many of the first `limit` items are the shard's, or None if that cannot be known ahead."""
        bundles = first_items(self.bundles(), limit)
        return sum(int(np.count_nonzero(bundle.indexes % shards == shard)) for bundle in bundles)

    def stamps(self, noted: Callable[[], dict[int, int]]) -> Stamps:
        """The stamp of the item at each index. `noted()` gives those of finished items, by their notes."""
        return _by_place(
            (bundle.indexes, self.labels.stamps(bundle, self.labels.values(bundle))) for bundle in self.bundles()
        )

    def _label(self, reading: ReadOptions, sample: list[Any]) -> None:
        """Checks the options against the columns of the first items, and chooses the key."""
        names = list(dict.fromkeys(name for value in sample if isinstance(value, Mapping) for name in value))
        if missing := [name for name in reading.named if name not in names]:
            found = f"its columns are {names}" if names else "its items have no columns"
            raise JobError(f"the input has no column {missing[0]!r}; {found}")
        keys = [reading.key] if reading.key else [name for name in names if str(name).lower() in ("key", "id")]
        if len(keys) > 1:
            raise JobError(f"which column is the key, {' or '.join(map(repr, keys))}? Name it with --key.")
        key = keys[0] if keys else None
        self.labels = Labels(key, reading.keep, replace(reading, key=key).named if reading.columns else ())
        self.column_names = self.labels.columns or names
        if names:
            self.kind = f"records with the columns {', '.join(map(str, self.column_names))}"


def as_paths(inputs: Any) -> Paths | None:
    """The files, folders and globs that the inputs name, or None if they are Python objects."""
    if isinstance(inputs, str | os.PathLike):
        inputs = Paths([os.fspath(inputs)])
    return Paths(map(os.path.expanduser, inputs)) if isinstance(inputs, Paths) else None


def as_items(inputs: Any) -> Any:
    """Inputs that are Python objects, as an iterable of items or as an Arrow table."""
    if isinstance(inputs, set | frozenset | bytes) or not isinstance(inputs, Iterable | pa.Table):
        raise TypeError(f"inputs must be a path, or an iterable with a fixed order, not a {type(inputs).__name__}")
    if isinstance(inputs, Mapping):  # columns, as in a .npz
        return [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    if hasattr(inputs, "itertuples"):  # pandas; iterating over the frame would give its columns
        return inputs.to_dict("records")  # type: ignore[union-attr]
    return pa.table(inputs) if hasattr(inputs, "columns") else inputs


def open_inputs(inputs: Any, out: Path, reading: ReadOptions) -> Source:
    """The source for these inputs. The output folder `out` is no part of them, even if it lies inside one."""
    if (names := as_paths(inputs)) is None:
        if reading.format is not None:
            raise WrongOption("format is for files, and these inputs are Python objects")
        if hasattr(inputs, "itertuples") and reading.keep:
            return PandasFrame(inputs, reading)
        items = as_items(inputs)
        return ArrowTable(items, reading) if isinstance(items, pa.Table) else Objects(items, reading)
    found = file_finder.list_files(names, out)
    reading = replace(reading, format=reading.format or file_finder.choose_format(found))
    if reading.format == Format(PATHS):
        if reading.named:
            raise JobError(f"the input has no column {reading.named[0]!r}; its items are the paths of files")
        return PathFiles(found)
    paths = [found.path(file) for file in file_finder.data_files(found, reading.format)]
    files = [
        DataFile(path, reading.format or Format(format_of(path) or ""), partition)
        for path, partition in zip(paths, file_finder.partitions(paths, found.root), strict=True)
    ]
    source = DataFiles(files, reading)
    source.ignored_files = found.ignored + len(found.files) - len(paths)
    if next(source.bundles(), None) is None:
        raise JobError(f"there are no items in {', '.join(names)}")
    return source


class DataFiles(Source):
    """The rows of some files, as one data set."""

    may_be_edited = True

    def __init__(self, files: list[DataFile], reading: ReadOptions) -> None:
        self.files, self.format = files, reading.format
        for file in files:
            file.required = reading.named
        sample = [value for bundle in first_items(self.bundles(), _SAMPLED_ITEMS) for value in bundle.values()]
        self._label(reading, sample)
        for file in files:  # now that the key is known
            file.columns, file.required = self.labels.columns, replace(reading, key=self.labels.key).named

    def bundles(self) -> Iterator[Bundle]:
        start = 0
        for file in self.files:
            for bundle in file.bundles():
                yield replace(bundle, indexes=bundle.indexes + start)
            start += file.places

    def edition(self) -> Any:
        return int(stamps_of([[(file.name, os.path.getsize(file.path)) for file in self.files]])[0])

    @property
    def blank(self) -> int:
        return sum(file.blank for file in self.files)

    def require_unchanged(self) -> None:
        for file in self.files:
            file.require_unchanged()

    def count(self, shard: int, shards: int, limit: int | None) -> int | None:
        if any(file.format.name != "parquet" for file in self.files):
            return super().count(shard, shards, limit)
        total = 0  # a Parquet file's footer has its count
        for file in self.files:
            try:
                with open_parquet(file) as parquet:
                    total += parquet.metadata.num_rows
            except (OSError, pa.ArrowException) as error:
                raise JobError(f"could not read {file.path}: {error}") from error
        return _share(total, shard, shards, limit)


class PathFiles(Source):
    """Files that are items in themselves, such as images. The job's functions get their paths."""

    format = Format(PATHS)
    labels: Labels = PathLabels()
    kind = "files, as paths"
    may_be_edited = True

    def __init__(self, found: file_finder.Listing) -> None:
        self.found, self.ignored_files = found, found.ignored

    def bundles(self) -> Iterator[Bundle]:
        files, decode = self.found.files, partial(os.path.join, self.found.root)
        for start in range(0, len(files), _BUNDLE_ITEMS):
            names = files[start : start + _BUNDLE_ITEMS]
            yield Bundle(np.arange(start, start + len(names)), names, 100 * len(names), decode)

    def edition(self) -> Any:
        return int(stamps_of([os.fsencode("\0".join(self.found.files))])[0])

    def stamps(self, noted: Callable[[], dict[int, int]]) -> Stamps:
        """Only files that are new, or have been touched or copied, are read."""
        known = noted()

        def stamp(bundle: Bundle) -> tuple[Any, Stamps]:
            stamps = np.array([known.get(note, NO_STAMP) for note in PathLabels().notes(bundle, []).tolist()], np.int64)
            unknown = np.flatnonzero(stamps == NO_STAMP)
            rest = bundle.take(unknown)
            stamps[unknown] = self.labels.stamps(rest, rest.values())
            return bundle.indexes, stamps

        with ThreadPoolExecutor(4) as threads:
            return _by_place(threads.map(stamp, self.bundles()))


class Objects(Source):
    """The elements of a Python iterable."""

    def __init__(
        self, items: Iterable[Any], reading: ReadOptions, stamp: Callable[[list[Any]], Stamps] = stamps_of
    ) -> None:
        self._stamp = stamp
        self.total = len(items) if isinstance(items, Sized) and not isinstance(items, Iterator) else None
        self.can_repeat = self.total is not None
        self._items, rest = items, iter(items)
        sample_size = _SAMPLED_ITEMS if type(items) in (list, tuple) else 1  # any other may be slow to give them
        sample = [_copy_or_error(value) for value in islice(rest, sample_size)]
        if not self.can_repeat:
            self._items = chain(sample, rest)
        self._label(reading, sample)

    def bundles(self) -> Iterator[Bundle]:
        # Any other iterable may fill the same array for each item.
        items = iter(self._items) if type(self._items) in (list, tuple, range) else map(_copy_or_error, self._items)
        start = 0
        while True:
            values, size, deadline = [], 0, time.monotonic() + _BUNDLE_SECONDS
            for value in islice(items, _BUNDLE_ITEMS):
                values.append(value)
                size += rough_bytes(value)
                if size >= _BUNDLE_BYTES or time.monotonic() > deadline:
                    break
            if not values:
                return
            bundle = Bundle(np.arange(start, start + len(values)), values, size)
            values = self.labels.values(bundle)
            yield replace(bundle, data=values, stamps=self._stamps_of(values))
            start += len(values)

    def edition(self) -> Any:
        if not self.can_repeat:
            return None
        first = [_copy_or_error(value) for value in islice(self._items, _ITEMS_IN_EDITION)]
        return [self.total, self._stamps_of(first).tolist()]

    def count(self, shard: int, shards: int, limit: int | None) -> int | None:
        return None if self.total is None else _share(self.total, shard, shards, limit)

    def _stamps_of(self, values: list[Any]) -> Stamps:
        """A value that cannot be stamped could not be sent to a worker either, so its error takes its place."""
        try:
            return self._stamp(values)
        except Exception:
            for place, value in enumerate(values):
                try:
                    self._stamp([value])
                except Exception as error:
                    values[place] = ValueError(describe(error))
            return self._stamp(values)


class PandasFrame(Objects):
    """The rows of a pandas data frame. Its cells may be any objects, so only kept columns become Arrow's."""

    def __init__(self, frame: Any, reading: ReadOptions) -> None:
        super().__init__(as_items(frame), reading)
        try:
            self._kept = without_views(pa.table({name: pa.array(frame[name]) for name in reading.keep}))
        except CONVERSION_ERRORS as error:
            raise JobError(f"one of the columns {list(reading.keep)} cannot be stored: {error}") from None

    def bundles(self) -> Iterator[Bundle]:
        return (replace(bundle, typed=self._kept.take(bundle.indexes)) for bundle in super().bundles())


class ArrowTable(Source):
    """An Arrow table, whose columns keep their types."""

    def __init__(self, table: pa.Table, reading: ReadOptions) -> None:
        self._table = table.replace_schema_metadata()
        self._label(reading, [dict.fromkeys(table.column_names)])
        self._table = without_views(self._table.select(self.labels.columns or table.column_names))

    def bundles(self) -> Iterator[Bundle]:
        table = self._table
        step = max(1, min(_BUNDLE_ITEMS, _BUNDLE_BYTES * len(table) // max(table.nbytes, 1)))
        for start in range(0, len(table), step):
            rows = table.slice(start, step)
            rows = rows.take(np.arange(len(rows)))  # a slice would be pickled with the whole table
            yield Bundle(np.arange(start, start + len(rows)), rows, rows.nbytes)

    def edition(self) -> Any:
        first = first_items(self.bundles(), _ITEMS_IN_EDITION)
        return [len(self._table), [stamps_of(bundle.values()).tolist() for bundle in first]]

    def count(self, shard: int, shards: int, limit: int | None) -> int | None:
        return _share(len(self._table), shard, shards, limit)


def _share(total: int, shard: int, shards: int, limit: int | None) -> int:
    """How many of the first `limit` items are the shard's, where the items' indexes have no gaps."""
    return len(range(shard, total if limit is None else min(total, limit), shards))


def _by_place(pairs: Iterable[tuple[Any, Stamps]]) -> Stamps:
    """One array of stamps by index, from each bundle's indexes and stamps."""
    found = list(pairs)
    stamps = np.full(found[-1][0][-1] + 1 if found else 0, NO_STAMP, np.int64)
    for indexes, some in found:
        stamps[indexes] = some
    return stamps


def _copy_or_error(value: Any) -> Any:
    try:
        return own_copy(value)
    except Exception as error:
        return error

"""A job's items as they travel from the driver to a CPU worker: in bundles, which only the worker takes apart.

Decoding an item, and finding its key and stamp, are left to the worker so that the driver never limits a job.
"""

import copy
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from math import inf
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpupool.digests import NO_STAMP, Stamps, file_stamps, stamps_of
from gpupool.protocol.host import file_version

Indexes = NDArray[np.int64]

BUNDLE_BYTES = 4 << 20


@dataclass(frozen=True)
class Bundle:
    """Some items of one file or iterable, in their order, and not yet decoded."""

    indexes: Indexes  # each item's place in the whole input
    data: Any  # a list with an entry for each item, or an Arrow table with a row for each
    size: int  # roughly its bytes
    decode: Callable[[Any], Any] | None = None  # turns an entry into its item
    partition: dict[str, Any] = field(default_factory=dict)  # columns that the names of the file's folders give
    stamps: Stamps | None = None  # for Python objects. The driver stamps those, as pickling might change them.
    typed: pa.Table | None = None  # the kept columns of a data frame, whose rows have lost their types
    names: list[str] | None = None  # the keys of files and of a tar file's samples, whose values do not hold them
    origins: Stamps | None = None  # each item's place in one version of its file
    # If the entries only say where the items are, this reads the items. The stack deletes any files that it makes.
    fetch: Callable[["Bundle", ExitStack], "Bundle"] | None = None

    def __len__(self) -> int:
        return len(self.indexes)

    def take(self, places: slice | Indexes) -> "Bundle":
        """The items at these places within the bundle."""
        chosen = np.arange(len(self))[places]
        if len(chosen) == len(self):
            return self

        def part(whole: Any) -> Any:
            if isinstance(whole, pa.Table):
                return whole.take(chosen)  # a slice would be pickled with the whole table
            if isinstance(whole, list | range) and not isinstance(places, slice):
                return [whole[each] for each in chosen.tolist()]
            return None if whole is None else whole[places]

        by_item = ("indexes", "data", "stamps", "typed", "names", "origins")
        parts = {name: part(getattr(self, name)) for name in by_item}
        return replace(self, size=self.size * len(chosen) // len(self), **parts)

    @property
    def columns(self) -> pa.Table | None:
        """The items' columns with their Arrow types, if the input has any."""
        return self.data if isinstance(self.data, pa.Table) else self.typed

    def values(self) -> list[Any]:
        """The decoded items. An exception stands in for one that cannot be read."""
        if isinstance(self.data, pa.Table):
            return _rows(self.data)
        if self.fetch and self.names is None:  # an Arrow stream's rows, whose fetching makes no files
            return self.fetch(self, ExitStack()).values()
        values = self.data if self.decode is None else list(map(self.decode, self.data))
        if self.partition:
            return [value | self.partition if isinstance(value, dict) else value for value in values]
        return values


Block = list[Bundle]  # what a CPU worker is given at once


@contextmanager
def fetched(block: Block) -> Iterator[Iterator[Block]]:
    """Gives an iterator over the block's bundles with their items read. Each step has all that have arrived.

    A thread reads later bundles while earlier ones are in use. So a worker fetches ahead by at most one block, which
    is 16 MiB and one more bundle. Downloaded copies are deleted when the context ends.
    """

    def arrivals() -> Iterator[Block]:
        arrived: Block = []
        for future, bundle in zip(pending, block, strict=True):
            if arrived and future and not future.done():
                yield arrived
                arrived = []
            arrived.append(future.result() if future else bundle)
        yield arrived

    with ExitStack() as cleanup:
        thread = ThreadPoolExecutor(1)
        try:
            pending = [thread.submit(bundle.fetch, bundle, cleanup) if bundle.fetch else None for bundle in block]
            yield arrivals()
        finally:
            thread.shutdown(cancel_futures=True)


def bundled(entries: Iterable[Any], size_of: Callable[..., int], most: int, seconds: float = inf) -> Iterator[Bundle]:
    """Numbers the entries from 0, in bundles that end at `most` entries, at `BUNDLE_BYTES` or after `seconds`."""
    rest, start = iter(entries), 0
    while True:
        run, size, deadline = [], 0, time.monotonic() + seconds
        for entry in islice(rest, most):
            run.append(entry)
            size += size_of(entry)
            if size >= BUNDLE_BYTES or time.monotonic() > deadline:
                break
        if not run:
            return
        yield Bundle(np.arange(start, start + len(run)), run, size)
        start += len(run)


def count_items(block: Block) -> int:
    return sum(map(len, block))


def cut_block(block: Block, items: int) -> tuple[Block, Block]:
    """The first `items` of a block, and the rest."""
    for place, bundle in enumerate(block):
        if items < len(bundle):
            head = [bundle.take(slice(items))] if items else []
            return block[:place] + head, [bundle.take(slice(items, None)), *block[place + 1 :]]
        items -= len(bundle)
    return block, []


def first_items(bundles: Iterator[Bundle], limit: int | None) -> Iterator[Bundle]:
    """The bundles up to their first `limit` items, or all of them for None. Nothing further is read."""
    if limit is None:
        yield from bundles
        return
    while limit > 0 and (bundle := next(bundles, None)) is not None:
        yield bundle.take(slice(limit))
        limit -= len(bundle)


@dataclass(frozen=True)
class ItemRules:
    """Says how a bundle's items get their values, and the four things that the output folder records for each.

    - The *key* is the item's name in the output.
    - The *stamp* is a digest of its contents, by which a later run knows it again.
    - The *key digest* lets the summary count repeated and missing keys without reading the rows.
    - The *origin* stands for its place in one version of one file. While that file is untouched, a later run takes the
      stamp from the folder, and does not read the item. A Python object has no origin. A file whose times have changed
      has new origins, which are not saved for finished items, so every later run reads that file again.
    """

    key: str | None = None  # the key's column. Without one, a text is its own key, and any other item's is its index.
    keep: tuple[str, ...] = ()  # the columns that are copied to the output
    columns: tuple[str, ...] = ()  # if any are named, an item has only these
    names: tuple[str, ...] = ()  # the columns that the first items have
    features: tuple[str, ...] = ()  # the columns that may together feed a model's only input

    def values(self, bundle: Bundle) -> list[Any]:
        if not self.columns:
            return bundle.values()
        return [
            {name: value[name] for name in self.columns if name in value} if isinstance(value, Mapping) else value
            for value in bundle.values()
        ]

    def keys(self, bundle: Bundle, values: list[Any]) -> list[Any]:
        if self.key is not None:
            keys = [value.get(self.key) if isinstance(value, Mapping) else None for value in values]
            # An empty cell, which pandas gives as NaN, is no key.
            return [None if isinstance(key, str | float) and (key == "" or key != key) else key for key in keys]
        if bundle.names is not None:
            return bundle.names
        return [
            value if type(value) is str else _default_key(index, value)
            for index, value in zip(bundle.indexes.tolist(), values, strict=True)
        ]

    def stamps(self, bundle: Bundle, values: list[Any]) -> Stamps:
        if bundle.stamps is not None:
            return bundle.stamps
        return stamps_of(values if bundle.names is None else list(zip(bundle.names, values, strict=True)))

    def key_digests(self, bundle: Bundle, keys: list[Any], stamps: Stamps) -> Stamps:
        """Numbers that are equal where the keys are, and `NO_STAMP` for a missing key."""
        if self.key is None and bundle.names is None:
            return np.where([type(key) is str for key in keys], stamps, bundle.indexes + 1)
        return np.where([key is None for key in keys], NO_STAMP, stamps_of(keys))

    def origins(self, bundle: Bundle) -> Stamps:
        return np.full(len(bundle), NO_STAMP) if bundle.origins is None else bundle.origins

    def ledger(self, bundle: Bundle, values: list[Any], keys: list[Any]) -> NDArray[np.int64]:
        """An array with a column for each item. Its rows are the indexes, stamps, key digests and origins."""
        stamps = self.stamps(bundle, values)
        return np.stack([bundle.indexes, stamps, self.key_digests(bundle, keys, stamps), self.origins(bundle)])

    def changed(self, bundle: Bundle, ledger: NDArray[np.int64]) -> str | None:
        """The path of an item that has changed since its ledger was made. Items that are not files never change."""
        return None


@dataclass(frozen=True)
class PathRules(ItemRules):
    """The rules for files that are passed as paths. Names never repeat, so a file's origin serves as its key digest."""

    def stamps(self, bundle: Bundle, values: list[Any]) -> Stamps:
        return file_stamps(bundle.names or (), values)

    def origins(self, bundle: Bundle) -> Stamps:
        """A store's listing gives the origins. For a disk the workers find them, as `stat` is slow over a network."""
        if bundle.origins is not None:
            return bundle.origins
        return stamps_of(list(zip(bundle.names or (), map(file_version, bundle.values()), strict=True)))

    def ledger(self, bundle: Bundle, values: list[Any], keys: list[Any]) -> NDArray[np.int64]:
        origins = self.origins(bundle)  # before the files are read, so that `changed` sees any later write
        return np.stack([bundle.indexes, self.stamps(bundle, values), origins, origins])

    def changed(self, bundle: Bundle, ledger: NDArray[np.int64]) -> str | None:
        _, stamps, _, origins = ledger[:, : len(bundle)]
        touched = np.flatnonzero(self.origins(bundle) != origins)  # a chown does that too, so the bytes decide
        some = bundle.take(touched)
        places = np.flatnonzero(self.stamps(some, some.values()) != stamps[touched])
        return some.values()[places[0]] if len(places) else None


def _default_key(index: int, value: Any) -> str | int:
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else index


def own_copy(value: Any) -> Any:
    """A deep copy. The user's function or iterable may fill the same object again for the next item."""
    kind = type(value)
    if kind in (str, int, float, bytes):
        return value
    if kind is dict:
        return {key: own_copy(each) for key, each in value.items()}
    if kind is list or kind is tuple:
        return kind(map(own_copy, value))
    if hasattr(kind, "grad_fn"):  # PyTorch cannot copy a tensor that is the result of tracked operations
        return value.detach().clone()
    return copy.deepcopy(value)


def rough_bytes(value: Any) -> int:
    """Roughly the bytes that a value holds."""
    kind = type(value)
    if kind is dict or isinstance(value, dict):
        total = 0
        for each in value.values():
            total += each.nbytes if type(each) is np.ndarray and not each.dtype.hasobject else rough_bytes(each)
        return total
    if kind is str or kind is bytes or kind is bytearray:
        return len(value)
    if kind is np.ndarray:
        return int(value.nbytes) + (sum(map(rough_bytes, value.flat)) if value.dtype.hasobject else 0)
    if isinstance(value, list | tuple):
        return 32 * len(value) if not value or type(value[0]) in (int, float) else sum(map(rough_bytes, value))
    size = getattr(value, "nbytes", None) if hasattr(kind, "nbytes") else None
    return size if isinstance(size, int) else 32


def _rows(table: pa.Table) -> list[Any]:
    """A table's rows as dicts, with an exception in place of each that Python cannot hold."""
    try:
        columns = [
            list(column.combine_chunks().to_numpy_ndarray().copy())
            if isinstance(column.type, pa.FixedShapeTensorType)
            else column.to_pylist()
            for column in table.columns
        ]
    except (pa.ArrowException, ValueError, OverflowError) as error:  # such as a date after the year 9999
        if len(table) == 1:
            return [ValueError(f"this row has a value that Python cannot hold: {error}")]
        return [row for place in range(len(table)) for row in _rows(table.slice(place, 1))]
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

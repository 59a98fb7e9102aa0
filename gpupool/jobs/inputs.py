"""Opens what the user gave as inputs. The result is a `Dataset`: bundles of numbered items, in a fixed order.

Each kind of input has a function that makes its dataset: `rows_of_files`, `files_as_paths`, `objects`, `_table`.

Tar files and Arrow streams are *shard files*: the CPU workers read their items, in parallel. Neither kind has a table
of contents, so each file is read twice. A *survey* in a worker first finds where its items are, a few files ahead of
the job, and the items are then fetched as they run. Every shard of a job makes its own surveys. Compressed tar files,
Feather files and streams with dictionary columns cannot be read in pieces, and so the driver reads them.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from gpupool.digests import Stamps, stamps_of
from gpupool.errors import JobError
from gpupool.jobs import file_finder
from gpupool.jobs.arrow import CONVERSION_ERRORS, without_views
from gpupool.jobs.errors import Paths, WrongOption, describe
from gpupool.jobs.file_finder import Listing
from gpupool.jobs.file_readers import DataFile, Outline, pandas_index, rows_in_bundle
from gpupool.jobs.input_files import download
from gpupool.jobs.items import Bundle, ItemRules, PathRules, bundled, fetched, first_items, own_copy, rough_bytes
from gpupool.jobs.locations import Location, in_parallel
from gpupool.jobs.names import PATHS, Format, format_of, is_beside_items, is_litter
from gpupool.jobs.plan import Plan

_SAMPLED_ITEMS = 100  # the first items, which are read to find the columns
_ITEMS_IN_EDITION = 8
_MOST_SURVEYS = 16
_BUNDLE_ITEMS = 1024
_PATH_BYTES = 100  # roughly
_BUNDLE_DOWNLOADS = 64  # few, as a worker waits for its block's first bundle
_BUNDLE_SECONDS = 0.05  # an iterable may be slow to give its items
_UNNAMED_INDEX = re.compile(r"|__index_level_\d+__|__null_dask_index__")  # in CSV, in Arrow, and from Dask

Needs = Callable[[Bundle], bool]  # says, from their indexes and origins, whether some of a bundle's items are needed
ChooseRules = Callable[[list[Any], Sequence[str]], ItemRules]  # from the first items, and the columns of pandas' index


@dataclass
class Dataset:
    """A job's input."""

    read: Callable[["Dataset", Needs], Iterator[Bundle]]
    rules: ItemRules
    edition: Any  # a cheap summary of the input. Shards that run at the same time must have the same one.
    total: int | None = None  # the number of items, if it is known without reading and the indexes have no gaps
    can_repeat: bool = True  # whether it can be read more than once, as a generator cannot
    may_be_edited: bool = False  # whether items that are done may change or move between runs
    format: Format | None = None  # that of its files, if they all have the same one
    ignored_files: int = 0  # hidden, of another kind, or given twice
    files: Sequence[DataFile] = ()
    outlines: dict[int, Outline] = field(default_factory=dict)  # of the files that this run or an earlier one has read
    call_worker: Callable[..., Future[Any]] | None = None  # starts a function in a CPU worker, while there are any
    surveys_ahead: int = 0  # how many files ahead of the job the workers survey

    def bundles(self, needs: Needs = lambda _: True) -> Iterator[Bundle]:
        """All the bundles, from the first. A bundle for which `needs` is false may have only its items' indexes."""
        return self.read(self, needs)

    @contextmanager
    def helped_by(self, call_worker: Callable[..., Future[Any]], workers: int) -> Iterator[None]:
        """Lets the CPU workers make surveys, for as long as the context lasts."""
        self.call_worker, self.surveys_ahead = call_worker, min(workers, _MOST_SURVEYS)
        try:
            yield
        finally:
            self.call_worker = None

    @property
    def kind(self) -> str:
        """Describes the items, for the line with which the command begins."""
        if self.rules.names:
            return f"records with the columns {', '.join(map(str, self.rules.names))}"
        return "files, as paths" if self.format == Format(PATHS) else "items"

    @property
    def blank(self) -> int:
        """How many of the lines and rows that have been read were blank, and so were skipped."""
        return sum(self.outlines[file.origin].blank for file in self.files if file.origin in self.outlines)

    def require_unchanged(self) -> None:
        """Raises if the input has changed since it was opened."""
        in_parallel(lambda file: file.bytes.require_unchanged(), self.files)

    def count(self, shard: int, shards: int, limit: int | None) -> int | None:
        """How many of the first `limit` items are the shard's. None if that cannot be known ahead."""
        if self.total is not None:
            return len(range(shard, self.total if limit is None else min(self.total, limit), shards))
        if not self.files or not all(file.origin in self.outlines or file.is_quick_to_count for file in self.files):
            return None
        if limit is None:
            tables = [file for file in self.files if file.format.name == "parquet" and file.origin not in self.outlines]
            self.outlines.update(in_parallel(lambda file: (file.origin, file.parquet_outline()), tables))
        bundles = first_items(self.bundles(lambda _: False), limit)
        return sum(int(np.count_nonzero(bundle.indexes % shards == shard)) for bundle in bundles)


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


def _choose_rules(plan: Plan, sample: list[Any], index: Sequence[str]) -> ItemRules:
    """Checks the options against the columns of the first items, and chooses the key and the features."""
    names = list(dict.fromkeys(name for value in sample if isinstance(value, Mapping) for name in value))
    if missing := [name for name in plan.named_columns if name not in names]:
        found = f"its columns are {names}" if names else "its items have no columns"
        raise JobError(f"the input has no column {missing[0]!r}; {found}")
    unnamed = [name for name in names if plan.version > 2 and _UNNAMED_INDEX.fullmatch(str(name))]
    if plan.key or plan.format == Format("webdataset"):  # a sample's key is its name, and not its member `.id`
        keys = [plan.key] if plan.key else []
    else:
        named_index = set(index) - set(unnamed)
        keys = [name for name in names if str(name).lower() in ("key", "id") or name in named_index]
    if len(keys) > 1:
        raise JobError(f"which column is the key, {' or '.join(map(repr, keys))}? Name it with --key.")
    key = keys[0] if keys else None
    columns = replace(plan, key=key).named_columns if plan.columns else ()
    features = plan.columns or [name for name in names if name not in (key, *plan.keep, *index, *unnamed)]
    return ItemRules(key, plan.keep, columns, columns or tuple(names), tuple(features))


def open_inputs(inputs: Any, out: Location, plan: Plan) -> Dataset:
    """The dataset for these inputs. The output folder `out` is no part of them, even if it lies inside one."""
    if (names := as_paths(inputs)) is not None:
        return _open_files(file_finder.list_files(names, out), plan)
    if plan.format is not None:
        raise WrongOption("format is for files, and these inputs are Python objects")
    if hasattr(inputs, "itertuples"):
        return _pandas_frame(inputs, plan)
    items = as_items(inputs)
    return _table(items, plan) if isinstance(items, pa.Table) else objects(items, partial(_choose_rules, plan))


# Files


def _open_files(found: Listing, plan: Plan) -> Dataset:
    """Opens files as items or as rows, as their format says."""
    is_new = plan.version > 2
    found = found.without(is_litter) if is_new else found
    format = plan.format or file_finder.choose_format(found)
    if format == Format(PATHS):
        if plan.named_columns:
            raise JobError(f"the input has no column {plan.named_columns[0]!r}; its items are the paths of files")
        return files_as_paths(found.without(is_beside_items) if is_new else found, PathRules())
    found = file_finder.data_files(found, format)
    files: list[DataFile] = []
    partitions = file_finder.partitions(list(found.files), keeps_zeros=is_new)
    for name, partition in zip(found.files, partitions, strict=True):
        own = format or Format(format_of(name) or "")
        file = DataFile(found.file(name), own, partition, not is_new, required=plan.named_columns)
        file.first_header = files[0].first_header if files else []
        if is_new and plan.format is None:  # in a folder, only the first file's contents are checked
            file.format = files[0].format if files and name not in found.named else file.confirmed_format()
        files.append(file)
    format = files[0].format if all(file.format == files[0].format for file in files) else None
    dataset = rows_of_files(files, partial(_choose_rules, replace(plan, format=format)))
    for file in files:  # now that the key is known
        file.columns, file.required = dataset.rules.columns, replace(plan, key=dataset.rules.key).named_columns
    return replace(dataset, format=format, ignored_files=found.ignored)


def rows_of_files(files: list[DataFile], choose_rules: ChooseRules) -> Dataset:
    """The rows of some files, as one data set."""
    sample: list[Any] = []
    for bundle in first_items(chain.from_iterable(file.bundles({}) for file in files), _SAMPLED_ITEMS):
        with fetched([bundle]) as arrivals:
            sample += next(arrivals)[0].values()
        if bundle.names or bundle.fetch:  # a shard file's items may be large
            break
    if not sample:
        raise JobError(f"there are no items in {files[0].bytes.location}{' or the others' if files[1:] else ''}")
    rules = choose_rules(sample, [name for file in files for name in file.index_columns])
    edition = int(stamps_of([[(file.name, file.bytes.version.size) for file in files]])[0])
    return Dataset(_read_files, rules, edition, may_be_edited=True, files=files)


def _read_files(dataset: Dataset, needs: Needs) -> Iterator[Bundle]:
    """Reads each file, unless its outline is known and none of its items is needed."""
    start, outlines = 0, dataset.outlines
    surveys: dict[int, Future[Any]] = {}  # by the file's number

    def placed(file: DataFile, bundles: Iterable[Bundle]) -> Iterator[Bundle]:
        """Turns places in one file into indexes in the whole input."""
        return (replace(each, indexes=each.indexes + start, origins=each.indexes + file.origin) for each in bundles)

    def survey_after(number: int) -> None:
        for later, file in enumerate(dataset.files[number + 1 : number + 1 + dataset.surveys_ahead], number + 1):
            if dataset.call_worker and file.is_shard_file and later not in surveys and file.origin not in outlines:
                surveys[later] = dataset.call_worker(_survey, file)

    for number, file in enumerate(dataset.files):
        if file.format.name == "parquet" and file.origin not in outlines:
            outlines[file.origin] = file.parquet_outline()
        outline, survey = outlines.get(file.origin), surveys.pop(number, None)
        if outline and not any(map(needs, placed(file, outline.bundles()))):
            bundles = outline.bundles()
        elif survey and not survey.exception() and survey.result():
            bundles, outlines[file.origin] = survey.result()
        else:  # if a survey has failed, this raises the same error, after the file's good items
            bundles = file.bundles(outlines)
        for bundle in placed(file, bundles):
            survey_after(number)
            yield bundle
        start += outlines[file.origin].places


def _survey(file: DataFile) -> tuple[list[Bundle], Outline] | None:
    """Finds where a shard file's items are, in a CPU worker. It returns None if the file cannot be read in pieces."""
    outlines: dict[int, Outline] = {}
    bundles = list(takewhile(lambda bundle: bundle.fetch, file.bundles(outlines)))
    return (bundles, outlines[file.origin]) if outlines else None


def files_as_paths(found: Listing, rules: PathRules) -> Dataset:
    """Files that are items in themselves, such as images. The job's functions get their paths, or those of copies."""
    root, files = found.root, found.files

    def read(*_: object) -> Iterator[Bundle]:
        if root.is_local:
            for bundle in bundled(files, lambda _: _PATH_BYTES, _BUNDLE_ITEMS):
                yield replace(bundle, names=bundle.data, decode=partial(os.path.join, root.path))
            return
        sizes = {name: version.size for name, version in files.items() if version}
        for bundle in bundled(files, sizes.__getitem__, _BUNDLE_DOWNLOADS):
            origins = stamps_of([(str(root), name, *(files[name] or ())) for name in bundle.data])
            fetch = partial(download, root, {name: sizes[name] for name in bundle.data})
            yield replace(bundle, names=bundle.data, origins=origins, fetch=fetch)

    edition = int(stamps_of([os.fsencode("\0".join(files))])[0])
    return Dataset(
        read, rules, edition, len(files), may_be_edited=True, format=Format(PATHS), ignored_files=found.ignored
    )


# Python objects


def objects(
    items: Iterable[Any],
    choose_rules: ChooseRules,
    stamp: Callable[[list[Any]], Stamps] = stamps_of,
    index: Sequence[str] = (),
) -> Dataset:
    """The elements of a Python iterable."""
    total = len(items) if isinstance(items, Sized) and not isinstance(items, Iterator) else None
    rest = iter(items)
    is_plain = type(items) in (list, tuple)  # any other iterable may be slow to give its items
    sample = [_copy_or_error(value) for value in islice(rest, _SAMPLED_ITEMS if is_plain else 1)]
    items = chain(sample, rest) if total is None else items
    rules = choose_rules(sample, index)

    def read(*_: object) -> Iterator[Bundle]:
        # An iterable other than these may fill the same array for each item.
        each = iter(items) if type(items) in (list, tuple, range) else map(_copy_or_error, items)
        for bundle in bundled(each, rough_bytes, _BUNDLE_ITEMS, _BUNDLE_SECONDS):
            values = rules.values(bundle)
            yield replace(bundle, data=values, stamps=_stamps_or_errors(values, stamp))

    if total is None:
        return Dataset(read, rules, edition=None, can_repeat=False)
    first = list(map(_copy_or_error, islice(items, _ITEMS_IN_EDITION)))
    return Dataset(read, rules, [total, _stamps_or_errors(first, stamp).tolist()], total)


def _pandas_frame(frame: Any, plan: Plan) -> Dataset:
    """The rows of a data frame. Its cells may be any objects, so only the kept columns are converted to Arrow."""
    levels = frame.index.names if plan.version > 2 else ()
    index = [name for name in levels if name is not None and name not in frame.columns]
    frame = frame.reset_index(index) if index else frame
    dataset = objects(as_items(frame), partial(_choose_rules, plan), index=index)
    if not plan.keep:
        return dataset
    try:
        kept = without_views(pa.table({name: pa.array(frame[name]) for name in plan.keep}))
    except CONVERSION_ERRORS as error:
        raise JobError(f"one of the columns {list(plan.keep)} cannot be stored: {error}") from None
    return replace(
        dataset, read=lambda *_: (replace(each, typed=kept.take(each.indexes)) for each in dataset.bundles())
    )


def _table(table: pa.Table, plan: Plan) -> Dataset:
    """An Arrow table, whose columns keep their types."""
    index = pandas_index(table.schema, table.__len__) if plan.version > 2 else {}
    for name, values in index.items():
        table = table if values is None else table.append_column(name, pa.array(values, pa.int64()))
    rules = _choose_rules(plan, [dict.fromkeys(table.column_names)], list(index))
    table = without_views(table.replace_schema_metadata().select(rules.names))

    def read(*_: object) -> Iterator[Bundle]:
        step = rows_in_bundle(table.nbytes / max(len(table), 1))
        for start in range(0, len(table), step):
            rows = table.slice(start, step)
            rows = rows.take(np.arange(len(rows)))  # a slice would be pickled with the whole table
            yield Bundle(np.arange(start, start + len(rows)), rows, rows.nbytes)

    first_stamps = [stamps_of(bundle.values()).tolist() for bundle in first_items(read(), _ITEMS_IN_EDITION)]
    return Dataset(read, rules, [len(table), first_stamps], len(table))


def _stamps_or_errors(values: list[Any], stamp: Callable[[list[Any]], Stamps]) -> Stamps:
    """Stamps the values. One that cannot be stamped cannot be sent either, so its error replaces it in `values`."""
    try:
        return stamp(values)
    except Exception:
        for place, value in enumerate(values):
            try:
                stamp([value])
            except Exception as error:
                values[place] = ValueError(describe(error))
        return stamp(values)


def _copy_or_error(value: Any) -> Any:
    try:
        return own_copy(value)
    except Exception as error:
        return error

"""Finds the files that an input's names stand for, and says whether they are data to read or items in themselves."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpupool.errors import JobError
from gpupool.jobs.file_readers import PATHS, Format, format_of
from gpupool.jobs.folder import FORMAT_VERSION

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
# Files that describe a data set: `_SUCCESS`, and what comes with a download. But `license_plates.csv` is data.
_ABOUT_THE_DATA = re.compile(r"_|(readme|licen[cs]e|dataset_infos?)(\.|$)")
_OTHER_DATA = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".xls", ".xlsx", ".ods", ".feather", ".arrow")
_HOW_TO_NAME = "Name it with --format (text, jsonl, csv, tsv or parquet), or pass files as paths with --format paths."


@dataclass(frozen=True)
class Listing:
    """The files of an input."""

    root: str  # the folder that holds them all
    files: list[str]  # relative to that, in the input's order
    named: set[str]  # those that were given one by one
    ignored: int  # how many were left out, as hidden or given twice

    def path(self, file: str) -> str:
        return os.path.join(self.root, file)


def list_files(names: Sequence[str], out: Path, version: int = FORMAT_VERSION) -> Listing:
    """The files that these names of files, folders and globs stand for.

    From format 2 on, the root follows from the names alone, so that a file's key stays the same when others are added.
    """
    found: list[str | None] = []
    for name in names:
        found += _files(name, out)
    paths = [path for path in dict.fromkeys(found) if path is not None]
    folders = {os.path.dirname(path) for path in paths}
    if version > 1 or (len(names) == 1 and os.path.isdir(names[0])):
        folders.update(map(_fixed_folder, names))
    root = os.path.commonpath(list(folders))
    start = len(os.path.join(root, ""))
    named = {os.path.abspath(name)[start:] for name in names if os.path.isfile(name)}
    return Listing(root, [path[start:] for path in paths], named, len(found) - len(paths))


def choose_format(listing: Listing) -> Format | None:
    """The format that the files' names give. It is None if they were named one by one, and differ in format."""
    files = _without_descriptions(listing)
    formats = {file: format_of(file) for file in files}
    # In a folder, an array is more often one item than many.
    data = [file for file, name in formats.items() if name and (file in listing.named or name not in ("npy", "npz"))]
    kinds = Counter(formats[file] or "" for file in data)
    if len(data) == len(files) and len(kinds) == 1:
        return Format(next(iter(kinds)))
    if len(data) == len(files) == len(listing.named):
        return None
    if 2 * len(data) >= len(files) or listing.named.intersection(data):
        usual = kinds.most_common(1)[0][0]
        one, other = (next(file for file in files if (formats[file] == usual) is wanted) for wanted in (True, False))
        raise JobError(
            f"the input has files of several kinds, such as {one} and {other}. Read only the first kind with "
            f"--format {usual}, or pass every file as a path with --format paths."
        )
    is_lone = len(files) == len(listing.named) == 1
    if "_SUCCESS" in listing.files or (is_lone and _looks_like_data(listing.path(files[0]))):
        raise JobError(f"{listing.path(files[0])} is in no format that a job reads, going by its name. {_HOW_TO_NAME}")
    return Format(PATHS)


def data_files(listing: Listing, format: Format | None) -> list[str]:
    """The files to read in this format: those whose names give it, or all of them if no name does."""
    files = _without_descriptions(listing)
    matching = {file for file in files if format is None or format_of(file) == format.name}
    return [file for file in files if not matching or file in matching or file in listing.named]


def partitions(paths: list[str], root: str) -> list[dict[str, Any]]:
    """For each file, the columns that folders below `root` with names such as `year=2024` stand for."""
    folders = [os.path.dirname(path[len(root) :]) + "/" for path in paths]
    names = dict.fromkeys(part.partition("=")[0] for folder in folders for part in folder.split("/") if "=" in part)
    if not names:
        return [{} for _ in paths]
    import pyarrow.dataset as ds  # which is slow to import

    schema = pa.schema(dict.fromkeys(names, pa.string()))
    found = [ds.get_partition_keys(ds.HivePartitioning(schema).parse(folder)) for folder in folders]
    table = pa.Table.from_pylist(found, schema)
    for place, name in enumerate(names):
        with suppress(pa.ArrowInvalid):  # as for Spark and pandas, a column of whole numbers holds numbers
            table = table.set_column(place, name, table[name].cast(pa.int64()))
    return table.to_pylist()  # type: ignore[no-any-return]


def _fixed_folder(name: str) -> str:
    """A folder itself, the one that holds a file, or that part of a glob which has no wildcards."""
    if os.path.exists(name):
        return os.path.abspath(name if os.path.isdir(name) else os.path.dirname(name))
    return os.path.abspath(Path(*takewhile(lambda part: not glob.has_magic(part), Path(name).parts)))


def _without_descriptions(listing: Listing) -> list[str]:
    """The files other than a README, a licence and the like, unless there are no others."""

    def is_data(file: str) -> bool:
        parts = file.lower().split("/")
        is_in_private_folder = any(part.startswith("_") and "=" not in part for part in parts[:-1])
        return file in listing.named or not (is_in_private_folder or _ABOUT_THE_DATA.match(parts[-1]))

    return list(filter(is_data, listing.files)) or listing.files


def _looks_like_data(path: str) -> bool:
    """Whether a file that was given alone is more likely a data set with an odd name than a single item."""
    with open(path, "rb") as file:
        start = file.read(4096)
    is_text = b"\0" not in start and not start.startswith(b"%PDF")
    return is_text or start.startswith(b"PAR1") or path.lower().endswith(_OTHER_DATA)


def _files(name: str, out: Path) -> list[str | None]:
    """The files that one name stands for, in sorted order, and then a None for each that is left out."""
    if os.path.isfile(name):
        return [os.path.abspath(name)]
    if os.path.isdir(name):
        found = list(_walk(os.path.abspath(name)))
    else:
        found = [os.path.abspath(path) for path in glob.glob(name, recursive=True) if not os.path.isdir(path)]
    own = os.path.join(os.path.abspath(out), "")
    # A broken link stays in, so that it is recorded as a bad item and not passed over.
    files = [path for path in found if path and not path.startswith(own)]
    if not files:
        raise JobError(f"there are no files in {name}" if os.path.isdir(name) else f"there is no file or folder {name}")
    return [*sorted(files, key=os.fsencode), *[None] * found.count(None)]


def _walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str | None]:
    """The files below a folder, with a None for each hidden entry."""
    if (real := os.path.realpath(folder)) not in above:  # a link may lead back up
        for entry in list(os.scandir(folder)):
            if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                yield None
            elif entry.is_dir():
                yield from _walk(entry.path, above | {real})
            else:
                yield entry.path

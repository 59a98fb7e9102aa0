"""Finds the files that an input's names stand for, and says whether they are data to read or items in themselves."""

import glob
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from pyarrow.fs import FileType

from gpupool.errors import JobError
from gpupool.jobs.input_files import InputFile, Version, version_of
from gpupool.jobs.locations import Location, in_parallel, locate_all
from gpupool.jobs.names import PATHS, Format, format_of, is_beside_items, is_beside_rows, is_hidden

Found = dict[str, Version | None]  # by path. A store's listing gives each file's version, and a disk's gives None.

_WORKBOOKS = (".xls", ".xlsx", ".xlsm", ".xlsb", ".ods", ".numbers")
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_HOW_TO_NAME = "Name it with --format (text, jsonl, csv, parquet...), or pass files as paths with --format paths."


@dataclass(frozen=True)
class Listing:
    """The files of an input."""

    root: Location  # the folder that holds them all
    files: Found  # relative to the root, in the input's order
    named: set[str]  # the files that the user named one by one
    ignored: int  # how many were left out

    def file(self, name: str) -> InputFile:
        version = self.files[name] or version_of(self.root / name)
        if version is None:
            raise JobError(f"could not read {self.root / name}: it is a link to no file")
        return InputFile(self.root / name, version)

    def without(self, is_left_out: Callable[[str], bool]) -> "Listing":
        """Leaves out files that were not given one by one, unless none would remain."""
        files = {name: version for name, version in self.files.items() if name in self.named or not is_left_out(name)}
        return replace(self, files=files, ignored=self.ignored + len(self.files) - len(files)) if files else self


def list_files(names: Sequence[str], out: Location, is_format_1: bool = False) -> Listing:
    """The files that these names of files, folders and globs stand for, apart from hidden ones and those in `out`.

    From format 2 on, the root follows from the names alone, so that a file's key stays the same when others are added.
    """
    if "" in names:  # which would be the current directory
        raise JobError("an input's name is empty")
    locations, out_prefix = list(locate_all(names)), os.path.join(out.path, "")
    if len({location.store for location in locations}) > 1:
        raise JobError("the inputs must all be in one bucket, or all on disks")
    found: Found = {}
    folders: set[str] = set()
    named, ignored = set(), 0
    listed = map(_on_disk, locations) if locations[0].is_local else in_parallel(_in_store, locations)
    for name, location, (folder, files, hidden) in zip(names, locations, listed, strict=True):
        if location.path in files:
            named.add(location.path)
        elif location.files.type_name == out.files.type_name:
            files = {path: version for path, version in files.items() if not path.startswith(out_prefix)}
        if not files:
            shown = name if location.is_local else location
            is_folder = folder == location.path
            raise JobError(f"there are no files in {shown}" if is_folder else f"there is no file or folder {shown}")
        ignored += hidden + len(files.keys() & found.keys())
        found |= {path: files[path] for path in sorted(files, key=os.fsencode)}
        folders.update(map(os.path.dirname, files))
        if not is_format_1 or (len(names) == 1 and folder == location.path):
            folders.add(folder)
    # A store's times are in whole seconds, so a second write of the same size within that second would leave the
    # version as it is. Nothing is read until the newest file's second has passed.
    newest = max((version.modified for version in found.values() if version), default=0)
    time.sleep(max(0.0, min(1.0, newest + 1 - time.time())))
    root = os.path.commonpath(list(folders))
    start = len(os.path.join(root, ""))
    files = {path[start:]: version for path, version in found.items()}
    return Listing(replace(locations[0], path=root), files, {path[start:] for path in named}, ignored)


def choose_format(listing: Listing) -> Format | None:
    """The format that the files' names give. It is None if they were named one by one, and differ in format."""
    if any("/_delta_log/" in f"/{file}" for file in listing.files):
        raise JobError(
            f"{listing.root} holds a Delta table, whose files may have rows that were deleted or replaced. Save its "
            "rows as plain Parquet, or read all of the files with --format parquet."
        )
    formats = {file: format_of(file) for file in _without_descriptions(listing).files}
    # In a folder, an array is more often one item than many.
    data = [file for file, name in formats.items() if name and (file in listing.named or name not in ("npy", "npz"))]
    kinds = Counter(formats[file] or "" for file in data)
    if len(data) == len(formats) and "webdataset" in kinds:
        raise JobError(
            "an item may be a sample within a tar file, or the whole file. Use --format webdataset or --format paths."
        )
    if len(data) == len(formats) and len(kinds) == 1:
        return Format(next(iter(kinds)))
    if len(data) == len(formats) == len(listing.named):
        return None
    is_half_data = 2 * sum(not is_beside_items(file) for file in data) >= len(formats)
    if listing.named.intersection(data) or is_half_data:
        usual = kinds.most_common(1)[0][0]
        one = next(file for file in formats if formats[file] == usual)
        other = next(file for file in formats if formats[file] != usual)
        raise JobError(
            f"the input has files of several kinds, such as {one} and {other}. Read only the first kind with "
            f"--format {usual}, or pass every file as a path with --format paths."
        )
    first = next(iter(formats))
    if all(file.lower().endswith(_WORKBOOKS) for file in formats):
        raise JobError(
            f"{listing.root / first} is a workbook. Save its sheet as CSV, or pass files as paths with --format paths."
        )
    is_lone = len(formats) == len(listing.named) == 1
    if "_SUCCESS" in listing.files or (is_lone and _looks_like_data(listing.file(first))):
        raise JobError(f"{listing.root / first} is in no format that a job reads, going by its name. {_HOW_TO_NAME}")
    return Format(PATHS)


def data_files(listing: Listing, format: Format | None) -> Listing:
    """The files to read in this format: those whose names give it, or all of them if no name does."""
    listing = _without_descriptions(listing)
    name = format and format.name.replace("jsonl", "json")  # a file's name does not tell these two apart
    matching = {file for file in listing.files if (format_of(file) or "").replace("jsonl", "json") == name}
    return listing.without(lambda file: file not in matching) if matching else listing


def partitions(files: Sequence[str], keeps_zeros: bool) -> list[dict[str, Any]]:
    """For each file, the columns that its folders stand for, with names such as `year=2024`.

    A column holds integers if all its values are plain ones. With `keeps_zeros`, `month=01` is not, and so is text.
    """
    pairs = [[part.split("=", 1) for part in file.split("/")[:-1] if "=" in part] for file in files]
    found = [{unquote(name): unquote(value) for name, value in each} for each in pairs]
    integer = re.compile(r"0|-?[1-9][0-9]*" if keeps_zeros else r"-?[0-9]+")
    columns: list[dict[str, Any]] = [{} for _ in files]
    for name in dict.fromkeys(name for each in found for name in each):
        texts = [None if each.get(name) == "__HIVE_DEFAULT_PARTITION__" else each.get(name) for each in found]
        is_integer = all(text is None or (integer.fullmatch(text) and abs(int(text)) < 1 << 63) for text in texts)
        for column, text in zip(columns, texts, strict=True):
            column[name] = int(text) if is_integer and text else text
    return columns


def _without_descriptions(listing: Listing) -> Listing:
    has_arrow_files = any(file.endswith(".arrow") for file in listing.files)
    return listing.without(lambda file: is_beside_rows(file, has_arrow_files))


def _looks_like_data(file: InputFile) -> bool:
    """Whether a file that was given alone is more likely a data set with an odd name than a single item."""
    (start,) = file.read_ranges([(0, 4096)])
    is_text = b"\0" not in start and not start.startswith(b"%PDF")
    return is_text or start.startswith((b"PAR1", b"ARROW1")) or file.location.path.lower().endswith(_ARCHIVES)


# `_on_disk` and `_in_store` list one of the input's names. Each returns the folder above any wildcard, the files, and
# the number of hidden files. An input's listing is trusted: pyarrow does not show whether a store has cut it short.


def _on_disk(location: Location) -> tuple[str, Found, int]:
    """Lists a file, folder or glob on a disk. A broken link is listed too, so that it is recorded as a bad item."""
    path = location.path
    if os.path.isfile(path):
        return os.path.dirname(path), {path: None}, 0
    if os.path.isdir(path):
        found = list(_walk(path))
        return path, dict.fromkeys(filter(None, found)), found.count(None)
    folder, pattern = _split_glob(path, os.path.isdir)
    paths = (os.path.join(folder, each) for each in glob.glob(pattern, root_dir=folder, recursive=True))
    return folder, dict.fromkeys(os.path.normpath(each) for each in paths if not os.path.isdir(each)), 0


def _in_store(location: Location) -> tuple[str, Found, int]:
    info = location.info()
    if info.is_file:
        return os.path.dirname(location.path), {location.path: Version.listed(info)}, 0
    folder, pattern = _split_glob(location.path, lambda path: path == location.path and info.type == FileType.Directory)
    pattern = pattern or "**"
    listed = replace(location, path=folder).listing(recursive="/" in pattern or "**" in pattern)
    files = {each.path[len(folder) + 1 :]: each for each in listed if each.is_file}
    matching = [name for name in files if _matches(name.split("/"), pattern.split("/"))]
    found: Found = {files[name].path: Version.listed(files[name]) for name in matching if not is_hidden(name)}
    return folder, found, len(matching) - len(found)


def _split_glob(path: str, is_folder: Callable[[str], bool]) -> tuple[str, str]:
    """The folder above a path's first wildcard, and the rest. A folder's own name may have brackets."""
    if is_folder(path):
        return path, ""
    parts = path.split("/")
    above = ("/".join(parts[:count]) for count in range(1, len(parts)))
    fixed = list(takewhile(lambda each: not glob.has_magic(os.path.basename(each)) or is_folder(each), above))
    return fixed[-1] or "/", "/".join(parts[len(fixed) :])


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_matches(parts[count:], pattern[1:]) for count in range(len(parts) + 1))
    if not parts or not pattern:
        return parts == pattern
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str | None]:
    """The files below a folder, with a None for each hidden entry."""
    if (real := os.path.realpath(folder)) not in above:  # a link may lead back up
        for entry in list(os.scandir(folder)):
            if is_hidden(entry.name):
                yield None
            elif entry.is_dir():
                yield from _walk(entry.path, above | {real})
            else:
                yield entry.path

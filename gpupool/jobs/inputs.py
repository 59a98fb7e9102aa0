"""Turns what the user gave as inputs into numbered, keyed items, in an order that never changes."""

import glob
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow

from gpupool.identity import digest
from gpupool.jobs import formats
from gpupool.jobs.errors import JobError
from gpupool.jobs.fingerprints import file_digest

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_SAMPLE = 16 << 10


class Paths(tuple[str, ...]):
    """Several inputs, as on the command line. Any other sequence is the items themselves."""


class Item(NamedTuple):
    position: int
    key: str
    value: Any  # or the exception that reading it gave
    stamp: int = 0  # shows a later run that it has changed, where no file's digest does


@dataclass
class Inputs:
    fingerprint: dict[str, Any]
    total: int | None
    _entries: Iterable[tuple[str | None, Any]]
    stamp: Callable[[Any], int] | None

    def __iter__(self) -> Iterator[Item]:
        for position, (key, value) in enumerate(self._entries):
            key = key or _own_key(value) or str(position)
            yield Item(position, key if key.isascii() else key.encode(errors="backslashreplace").decode(), value)


def open_inputs(inputs: Any, out: Path) -> Inputs:
    if isinstance(inputs, str | os.PathLike):
        inputs = Paths([os.fspath(inputs)])
    if isinstance(inputs, Paths):
        return _from_paths(inputs, out)
    if isinstance(inputs, set | frozenset | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs must be a path, or an iterable with a fixed order, not a {type(inputs).__name__}")
    if isinstance(inputs, Mapping):  # columns, as in a .npz
        inputs = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    elif hasattr(inputs, "columns"):  # iterating over a table would give its columns
        inputs = pyarrow.table(inputs).to_pylist()
    total = len(inputs) if isinstance(inputs, Sized) else None
    return Inputs({"items": total}, total, ((None, value) for value in inputs), _value_stamp)


def _from_paths(names: Paths, out: Path) -> Inputs:
    data = [Path(name) for name in names if Path(name).suffix.lower() in formats.READERS and os.path.isfile(name)]
    if len(data) == len(names):
        total = sum(1 for path in data for _ in formats.read(path))
        entries = ((None, value) for value in chain.from_iterable(map(formats.read, data)))
        inputs = Inputs({"files": [file_digest(path) for path in data]}, total, entries, None)
    elif data:
        other = next(name for name in names if Path(name) not in data)
        _files(other, out)
        raise JobError(f"{data[0]} would be read as data, but {other} as files: give inputs of one kind")
    else:
        files = list(dict.fromkeys(chain.from_iterable(_files(name, out) for name in names)))
        root = os.path.abspath(names[0]) if len(names) == 1 and os.path.isdir(names[0]) else None
        root = root or os.path.commonpath([os.path.dirname(file) for file in files])
        keys = [os.path.relpath(file, root) for file in files]
        listing = hashlib.sha256(os.fsencode("\0".join(keys))).hexdigest()
        inputs = Inputs({"listing": listing}, len(files), zip(keys, files, strict=True), _file_stamp)
    if not inputs.total:
        raise JobError(f"there are no items in {', '.join(names)}")
    return inputs


def _files(name: str, out: Path) -> list[str]:
    name = os.path.expanduser(name)
    if os.path.isfile(name):
        return [os.path.abspath(name)]
    found = _walk(name) if os.path.isdir(name) else glob.glob(name, recursive=True)
    own = os.path.join(os.path.abspath(out), "")
    # A broken link stays in, so that it is recorded as a bad item and not passed over.
    files = [path for path in map(os.path.abspath, found) if not os.path.isdir(path) and not path.startswith(own)]
    if not files:
        raise JobError(f"there are no files in {name}" if os.path.isdir(name) else f"there is no file or folder {name}")
    return sorted(files, key=os.fsencode)


def _walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) not in above:  # a link may lead back up
        for entry in list(os.scandir(folder)):
            if not entry.name.startswith(".") and entry.name.lower() not in _LITTER:
                yield from _walk(entry.path, above | {real}) if entry.is_dir() else [entry.path]


def _own_key(value: Any) -> str | None:
    if isinstance(value, Mapping):
        return next((str(value[name]) for name in ("key", "id") if value.get(name) is not None), None)
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None


def _value_stamp(value: Any) -> int:
    return int(digest(os.fspath(value) if isinstance(value, os.PathLike) else value)[:15], 16)


def _file_stamp(path: str) -> int:
    """Of its size and both ends. Unlike a time, that survives copying, and unlike a digest it is quick."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return 0
    with open(path, "rb") as file:
        start, size = file.read(_SAMPLE), file.seek(0, os.SEEK_END)
        file.seek(max(size - _SAMPLE, 0))
        return _value_stamp((size, start, file.read()))

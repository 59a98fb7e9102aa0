"""Turns what the user gave as inputs into numbered, keyed items, in an order that never changes."""

import copy
import glob
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from gpupool.errors import JobError
from gpupool.jobs import formats
from gpupool.jobs.digests import digest
from gpupool.jobs.errors import Paths
from gpupool.jobs.fingerprints import file_digest

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_OTHER_DATA = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".json", ".xls", ".xlsx", ".ods", ".feather", ".arrow")
_SAMPLED_ITEMS = 100
_SAMPLE = 16 << 10


class Item(NamedTuple):
    position: int
    key: str
    value: Any  # or the exception that reading it gave
    stamp: int = 0  # shows a later run that it has changed, where no file's digest does


@dataclass
class Inputs:
    fingerprint: dict[str, Any]
    total: int | None
    _entries: Callable[[], Iterable[tuple[str | None, Any]]]
    stamp: Callable[[Any], int] | None
    kind: str = "items"

    @property
    def can_repeat(self) -> bool:
        return self.total is not None

    def __iter__(self) -> Iterator[Item]:
        for position, (key, value) in enumerate(self._entries()):
            key = key or _own_key(value) or str(position)
            yield Item(position, key if key.isascii() else key.encode(errors="backslashreplace").decode(), value)


def open_inputs(inputs: Any, out: Path, is_sharded: bool = False) -> Inputs:
    if isinstance(inputs, str | os.PathLike):
        inputs = Paths([os.fspath(inputs)])
    if isinstance(inputs, Paths):
        return _from_paths(Paths(map(os.path.expanduser, inputs)), out)
    if isinstance(inputs, set | frozenset | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs must be a path, or an iterable with a fixed order, not a {type(inputs).__name__}")
    if isinstance(inputs, Mapping):  # columns, as in a .npz
        inputs = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    elif hasattr(inputs, "itertuples"):  # iterating over a table would give its columns
        inputs = inputs.to_dict("records")  # type: ignore[attr-defined]
    elif hasattr(inputs, "columns"):
        inputs = pyarrow.table(inputs).to_pylist()
    total = len(inputs) if isinstance(inputs, Sized) and not isinstance(inputs, Iterator) else None
    fingerprint: dict[str, Any] = {"items": total}
    if is_sharded and total is not None:  # shards that start together have no finished items to compare
        fingerprint["start"] = digest([_value_stamp(value) for value in islice(inputs, _SAMPLED_ITEMS)])
    return Inputs(fingerprint, total, lambda: ((None, _own_copy(value)) for value in inputs), _value_stamp)


def _own_copy(value: Any) -> Any:
    """A generator may fill the same array for each item."""
    try:
        return copy.deepcopy(value) if isinstance(value, np.ndarray | dict | list | tuple | bytearray) else value
    except Exception as error:
        return error


def _from_paths(names: Paths, out: Path) -> Inputs:
    data = [Path(name) for name in names if Path(name).suffix.lower() in formats.READERS and os.path.isfile(name)]
    if len(data) == len(names):
        total = sum(1 for path in data for _ in formats.read(path))
        fingerprint = {"files": [file_digest(path) for path in data]}
        first = next(chain.from_iterable(map(formats.read, data)), None)
        kind = f"records with the columns {', '.join(first)}" if isinstance(first, dict) else "items"
        inputs = Inputs(
            fingerprint, total, lambda: ((None, v) for path in data for v in formats.read(path)), None, kind
        )
    elif data:
        other = next(name for name in names if Path(name) not in data)
        _files(other, out)
        raise JobError(f"{data[0]} would be read as data, but {other} as files: give inputs of one kind")
    elif len(names) == 1 and names[0].lower().endswith(_OTHER_DATA) and os.path.isfile(names[0]):
        raise JobError(
            f"{names[0]} is in no format that a job reads: unpack or save it as one of {', '.join(formats.READERS)}"
        )
    else:
        files = list(dict.fromkeys(chain.from_iterable(_files(name, out) for name in names)))
        root = os.path.abspath(names[0]) if len(names) == 1 and os.path.isdir(names[0]) else None
        root = root or os.path.commonpath([os.path.dirname(file) for file in files])
        keys = [os.path.relpath(file, root) for file in files]
        listing = hashlib.sha256(os.fsencode("\0".join(keys))).hexdigest()
        inputs = Inputs(
            {"listing": listing}, len(files), lambda: zip(keys, files, strict=True), _file_stamp, "files, as paths"
        )
    if not inputs.total:
        raise JobError(f"there are no items in {', '.join(names)}")
    return inputs


def _files(name: str, out: Path) -> list[str]:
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
        return next(
            (str(value[name]) for name in ("key", "id", "Key", "Id", "KEY", "ID") if value.get(name) is not None), None
        )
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

"""The files that items name, as a table's column of image paths does. An item runs again when its file is edited.

A part records them beside its ledger. A file is read again only if its size or time is no longer the recorded one.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from gpupool.digests import file_digest

_SAMPLED = 8  # items of a bundle. If none of them names a file, the others are not asked, which would be slow.


class NamedFile(NamedTuple):
    stamp: int  # of the item
    path: str
    version: str
    digest: str


def find(stamps: Iterable[int], values: list[Any]) -> list[NamedFile]:
    """The files on this machine whose paths are these items, or their cells."""
    found = []
    if any(path for value in values[:: 1 + len(values) // _SAMPLED] for path in _paths(value)):
        for stamp, value in zip(stamps, values, strict=True):
            for path in _paths(value):
                with suppress(OSError):
                    version = _version(path)
                    found.append(NamedFile(int(stamp), path, version, _digest(os.path.abspath(path), version)))
    return found


def edited(files: Iterable[NamedFile]) -> Iterator[int]:
    """The stamps of the items whose file is still there, and has other contents."""
    for stamp, path, version, digest in files:
        with suppress(OSError):
            if (now := _version(path)) != version and _digest(os.path.abspath(path), now) != digest:
                yield stamp


def _paths(value: Any) -> Iterator[str]:
    for cell in value.values() if isinstance(value, Mapping) else [value]:
        if isinstance(cell, str | os.PathLike) and os.path.splitext(cell)[1] and os.path.isfile(cell):
            yield os.fsdecode(cell)


def _version(path: str) -> str:
    info = os.stat(path)
    return f"{info.st_size}:{info.st_mtime_ns}"


@lru_cache(256)  # many rows may name one file
def _digest(path: str, version: str) -> str:
    return file_digest(path)[:16]

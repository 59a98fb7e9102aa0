"""The files whose paths items hold, as in a table's column of images. An item runs again when its file is edited.

A part lists them beside its ledger. A file is read again only if its size or time is no longer the recorded one.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from gpupool.digests import file_digest

# Only a cell that ends as a file's name does is looked for on the disk. A number such as 0.25 does not.
_ENDING = re.compile(r"\.\d*+[^\W\d]\w*\Z")
_LONGEST_ENDING = 16
_TEXT = (str, PurePath)


class ItemFile(NamedTuple):
    """One item's file, as a part records it."""

    stamp: int  # of the item
    path: str
    version: str  # its size and time
    digest: str


def find(stamps: Iterable[int], values: list[Any]) -> list[ItemFile]:
    """The files on this machine whose paths are these items, or their cells."""
    found = []
    for stamp, value in zip(stamps, values, strict=True):
        for cell in value.values() if isinstance(value, Mapping) else (value,):
            if not isinstance(cell, _TEXT):
                continue
            path = str(cell)
            if _ENDING.search(path, len(path) - _LONGEST_ENDING) and os.path.isfile(path):
                with suppress(OSError):
                    version = _version(path)
                    found.append(ItemFile(stamp, path, version, _digest(os.path.abspath(path), version)))
    return found


def edited(files: Iterable[ItemFile]) -> Iterator[int]:
    """The stamps of the items whose file is still there, and has other contents."""
    for stamp, path, version, digest in files:
        with suppress(OSError):
            if (now := _version(path)) != version and _digest(os.path.abspath(path), now) != digest:
                yield stamp


def _version(path: str) -> str:
    info = os.stat(path)
    return f"{info.st_size}:{info.st_mtime_ns}"


@lru_cache(256)  # many rows may name one file
def _digest(path: str, version: str) -> str:
    return file_digest(path)[:16]

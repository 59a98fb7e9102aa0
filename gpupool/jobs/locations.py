"""Where a job's file or folder is: on a disk, or in a store that one of pyarrow's file systems reaches.

An address is `scheme://bucket/path`, and may end in pyarrow's options, as in `?region=eu-west-1`. Its path is taken
as it is written, as the stores' own tools take it: `%`, `#` and spaces stand for themselves.
pyarrow tries a dropped connection again for a few seconds. After that the job stops, and can be resumed.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from gpupool.errors import JobError

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16
_ADDRESS = re.compile(r"(?P<store>[a-zA-Z][\w+.-]*://[^/?]*)(?P<path>.*?)(?P<options>\?\w+=[^?]*)?", re.DOTALL)


@dataclass(frozen=True)
class Location:
    """A path in a file system. `str` gives it as a person would write it, without any secret."""

    files: fs.FileSystem = field(compare=False, repr=False)
    path: str  # as `files` takes it: absolute on a disk, and beginning with the bucket in a store
    store: str = field(default="", repr=False)  # the address that `files` was made from, or "" for a disk

    @property
    def is_local(self) -> bool:
        return not self.store

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.store.partition('://')[0]}://{self.path}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the address. Another process connects once to each store, with its own credentials."""
        return _connected, (self.path, self.store)

    def info(self) -> fs.FileInfo:
        return self.files.get_file_info(self.path)

    def listing(self, recursive: bool = False) -> list[fs.FileInfo]:
        """What the folder holds, in no order. That is nothing if there is no such folder."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return list(self.files.get_file_info(selector))

    def open(self) -> Any:
        return self.files.open_input_file(os.fsencode(self.path))


def in_parallel(request: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """Like `map`, with several requests under way at once, as a store is slow to answer each."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(request, *arguments))


def locate(name: str | os.PathLike[str]) -> Location:
    """Where a path or an address leads. Nothing need be there yet, but its store must answer and have the bucket."""
    name = os.fspath(name)
    address = _ADDRESS.fullmatch(name)
    if address is None or address["store"] in ("file://", "file://localhost"):
        path = name if address is None else address["path"]
        return Location(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path)))
    scheme, options = name.partition("://")[0], address["options"] or ""
    if scheme == "s3":  # without this, each file is a multipart upload, whose pieces a kill would leave behind
        options += f"{'&' if options else '?'}allow_delayed_open=true"
    store = f"{address['store']}/{options}"
    try:
        files, bucket = fs.FileSystem.from_uri(store)
    except (pa.ArrowException, OSError, ValueError, ImportError) as error:
        cause = str(error).replace(store, f"{scheme}://")  # the address may hold a secret
        raise JobError(
            f"could not open a {scheme}:// address. Use a path, or s3://, gs:// or the like: {cause}"
        ) from None
    location = Location(files, (bucket.rstrip("/") + address["path"]).rstrip("/"), store)
    try:
        is_missing = location.info().type == fs.FileType.NotFound
    except (pa.ArrowException, OSError) as error:
        raise JobError(f"could not reach {location}. Check the address and your credentials: {error}") from None
    with suppress(OSError):  # a key may be good for one folder, and not for its whole bucket
        if is_missing and files.get_file_info(bucket).type == fs.FileType.NotFound:
            raise JobError(f"there is no bucket {bucket!r} for {location}: make it first, or correct the address")
    return location


def locate_all(names: Iterable[str]) -> Iterator[Location]:
    """Locates many names, and connects once to each store. A shell may expand a pattern into thousands of addresses."""
    buckets: dict[tuple[str, str], Location] = {}
    for name in names:
        address = _ADDRESS.fullmatch(name)
        if address is None or address["store"].startswith("file:"):
            yield locate(name)
            continue
        store, path = (address["store"], address["options"]), address["path"].rstrip("/")
        if store not in buckets:
            first = locate(name)
            buckets[store] = replace(first, path=first.path.removesuffix(path))
        yield replace(buckets[store], path=buckets[store].path + path)


def _connected(path: str, store: str) -> Location:
    return Location(_file_system(store), path, store)


@cache
def _file_system(store: str) -> fs.FileSystem:
    return fs.FileSystem.from_uri(store)[0] if store else fs.LocalFileSystem()

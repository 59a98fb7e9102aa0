"""Reads an input file's bytes, on a disk or in a store. A file that changes meanwhile stops the job."""

import codecs
import fcntl
import io
import lzma
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from gpupool.errors import JobError
from gpupool.jobs.items import Bundle
from gpupool.jobs.locations import Location, in_parallel
from gpupool.protocol.host import file_version

CODECS = {"gz": "gzip", "tgz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4", "xz": "xz"}

_REQUEST_BYTES = 4 << 20
_TEXT_BYTES = 1 << 18
_MARKS = {  # UTF-32's comes first, as it begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_COPIES = "gpupool-inputs-"  # how the names of the folders for downloads begin

# Decodes a bad byte as NUL, which no text has. `texts` then finds the NUL, and can name its line.
codecs.register_error("gpupool.nul", lambda error: ("\0", error.end))


class Version(NamedTuple):
    """What a file system says of a file. A store knows no inode and no ctime."""

    inode: int
    size: int
    modified: int
    ctime: int  # a chown changes this too

    @classmethod
    def listed(cls, info: fs.FileInfo) -> "Version":
        """The time is in whole seconds, as a store's listing may be more exact than its answer about one file."""
        return cls(0, info.size, (info.mtime_ns or 0) // 10**9, 0)


def version_of(location: Location) -> Version | None:
    """A file's version, or None if there is no such file."""
    if location.is_local:
        found = file_version(location.path)
        return Version(*found) if found else None
    info = location.info()
    return Version.listed(info) if info.is_file else None


def changed_in_mid_run(path: object) -> JobError:
    return JobError(f"{path} changed while the job ran. Once it is complete, run the same command again to resume.")


@dataclass(frozen=True)
class InputFile:
    """One version of a file. A read raises if the file has changed since."""

    location: Location
    version: Version

    @property
    def codec(self) -> str | None:
        return CODECS.get(self.location.path.rpartition(".")[2].lower())

    def require_unchanged(self) -> None:
        # It asks a second time before it raises, as a lost connection may cut a store's answer short.
        answers = (version_of(self.location) for _ in range(2))
        if not any(now and now._replace(ctime=self.version.ctime) == self.version for now in answers):
            raise changed_in_mid_run(self.location)

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """The file as a stream of bytes, decompressed."""
        stream: Any
        with _LargeReads(_CheckedReads(self), _REQUEST_BYTES) as stream:
            if self.codec is None:
                yield stream
                return
            plain: Any  # Arrow lacks xz
            with lzma.LZMAFile(stream) if self.codec == "xz" else pa.input_stream(stream, self.codec) as plain:
                yield io.BufferedReader(plain)

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes from each start to its end."""
        with _reading(self.location), self.location.open() as file:
            try:
                return in_parallel(lambda each: file.read_at(each[1] - each[0], each[0]), ranges)
            finally:
                self.require_unchanged()

    def texts(self, encoding: str | None, newline: str | None) -> Iterator[str]:
        """The file's text, many whole lines at a time. A byte-order mark outranks the encoding."""
        with self.open() as stream:
            start = stream.peek(4)
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding or "utf-8")
            file, line = io.TextIOWrapper(stream, encoding, "gpupool.nul", newline), 1
            while text := file.read(_TEXT_BYTES) + file.readline():
                good, nul, _ = text.partition("\0")
                line += good.count("\n") or good.count("\r")
                if nul:
                    raise UnicodeError(f"line {line} is not {encoding.removesuffix('-sig').upper()}, or has a NUL byte")
                yield text


class _CheckedReads(io.RawIOBase):
    """A stream that checks after each read that its file has not changed."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._bytes = file, file.location.open()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = (0, self._bytes.tell(), self._file.version.size)[whence]
        return int(self._bytes.seek(max(0, min(start + offset, self._file.version.size))))

    def readinto(self, buffer: Any) -> int:
        count = int(self._bytes.readinto(buffer))
        self._file.require_unchanged()
        if not count and self._bytes.tell() < self._file.version.size:
            raise OSError("its store's answer was cut short. The same command resumes")
        return count


class _LargeReads(io.BufferedReader):
    """Makes `read1` use the buffer. A text reader calls it for 8 KiB, and each call would be a request to the store."""

    read1 = io.BufferedReader.read


@contextmanager
def _reading(location: Location) -> Iterator[None]:
    """Turns a store's failure into an error that stops the job, as no item is to blame."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise JobError(f"could not read {location}: {error}") from None


# Remote files that are items


def download(root: Location, sizes: dict[str, int], bundle: Bundle, cleanup: ExitStack) -> Bundle:
    """Copies a bundle's files from below `root`, and gives a bundle of the copies' paths. `cleanup` deletes them."""
    folder = cleanup.enter_context(_folder_for_copies())

    def copy(place: int, name: str) -> str:
        # The path ends as the address does, as functions may read a label or a format from it.
        path = Path(f"{folder}/{place}/{os.path.basename(root.path)}/{name}")
        with _reading(root / name), (root / name).open() as remote:
            path.parent.mkdir(parents=True)
            with open(path, "wb") as local:
                shutil.copyfileobj(remote, local, _REQUEST_BYTES)
        if path.stat().st_size != sizes[name]:
            raise JobError(f"{root / name} has changed, or its store's answer was cut short. The same command resumes.")
        return str(path)

    return replace(bundle, data=in_parallel(copy, range(len(bundle)), bundle.data))


@contextmanager
def _folder_for_copies() -> Iterator[str]:
    """Makes and locks a folder for downloads. Another with files and no lock is a killed worker's, and is deleted."""
    for other in Path(tempfile.gettempdir()).glob(f"{_COPIES}*"):
        with suppress(OSError):
            if os.listdir(other):
                with _locked(other):
                    shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_COPIES, ignore_cleanup_errors=True) as folder, _locked(folder):
        yield folder


@contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)

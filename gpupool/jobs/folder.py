"""A job's output folder, on a disk or in an object store: its manifest, and the names of its files.

The manifest says which job the folder belongs to. The parts (`parts.py`) hold the rows, and say which items are done.

A part that a listing left out would be run again, and would be missing from `read_job`. Some S3 servers end a long
listing after its first page. So a folder in a store has an *end mark*, whose name sorts after every part's, and a
listing that lacks the mark is refused.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow.fs import FileInfo

from gpupool.errors import JobError
from gpupool.jobs.claims import Claim
from gpupool.jobs.locations import Location

FORMAT_VERSION = 3

T = TypeVar("T")
Manifest = dict[str, Any]

_MANIFEST = "_manifest.json"
_END_FOLDER = "parts.end"
_END_MARK = f"{_END_FOLDER}/_mark"  # Parquet readers pass over a file whose name begins with `_`
_BEFORE_THE_MANIFEST = ("_runs", "_lock", "_writing", "lost+found", ".")  # how the names in a new folder may begin


class Folder:
    """An output folder, as the run of one shard sees it. Anybody may read it, and `claim` writes to it."""

    def __init__(self, location: Location, shard: int = 0) -> None:
        self.location = location
        self.shard = shard
        self.errors = f"_errors-{shard}.jsonl"
        self.outlines = f"_inputs-{shard}"  # the outlines of the input's files. It only saves time, and may be deleted.
        self.claim = Claim(location, shard)

    def manifest(self) -> Manifest | None:
        """The folder's record of its job, or None if it is new. It refuses a folder that is not a job's."""
        try:
            manifest: Manifest | None = self.read(_MANIFEST, lambda file: dict(json.load(file)))
            if manifest is not None:
                version, _ = manifest["gpupool_format"], dict(manifest["job"])
        except (ValueError, KeyError, TypeError) as error:
            raise JobError(f"{self.location / _MANIFEST} is damaged, or is not gpupool's: {error!r}") from None
        if manifest is None:
            files = self.location.listing()
            if any(file.base_name == _MANIFEST and file.is_file for file in files):  # another shard has just made it
                return self.manifest()
            if foreign := [file.base_name for file in files if not file.base_name.startswith(_BEFORE_THE_MANIFEST)]:
                raise JobError(
                    f"{self.location} is not a job's folder, and is not empty (it has {min(foreign)}): choose another"
                )
        elif version not in range(1, FORMAT_VERSION + 1):
            raise JobError(f"{self.location} has format version {version}, which needs a newer gpupool")
        return manifest

    def update(self, change: Callable[[Manifest], object]) -> Manifest:
        """Lets `change` edit the manifest in place, and saves any edit.

        The lock is taken only if there is an edit. `change` is then called a second time, on the latest manifest.
        """
        manifest = self.manifest() or {}
        before = json.dumps(manifest)
        change(manifest)
        if json.dumps(manifest) != before:
            with self.claim.locked():
                change(manifest := self.manifest() or {})
                self.claim.write(_MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")
        return manifest

    def mark_end(self) -> None:
        """Puts the end mark in a store's folder. A disk needs none."""
        if not self.location.is_local:
            self.location.files.open_output_stream((self.location / _END_MARK).path).close()

    def parts(self) -> dict[str, FileInfo]:
        """The folder's parts, by name and in order."""
        # Asked first, so that a mark which another shard writes meanwhile is not expected in the listing.
        has_mark = not self.location.is_local and (self.location / _END_MARK).info().is_file
        files = {file.base_name: file for file in self.location.listing()}
        if has_mark and _END_FOLDER not in files:
            raise JobError(
                f"the store's listing of {self.location} ends after {len(files):,} files, though it has more. Rows "
                "would be lost or doubled. Upgrade the store's server."
            )
        return {name: files[name] for name in sorted(files) if name.startswith("part-") and name.endswith(".parquet")}

    def read(self, name: str, parse: Callable[[pa.NativeFile], T]) -> T | None:
        """Parses one of the folder's files. It returns None if there is no such file."""
        location = self.location / name
        with suppress(FileNotFoundError):
            while True:
                with location.open() as file:
                    size = file.size()
                    try:
                        return parse(file)
                    except Exception:
                        # If the file was replaced meanwhile, a store may have given pieces of both versions.
                        if location.info().size == size:
                            raise
        return None

    def remove(self, name: str) -> None:
        self.claim.wait_for_lock()
        with suppress(FileNotFoundError):
            self.location.files.delete_file((self.location / name).path)

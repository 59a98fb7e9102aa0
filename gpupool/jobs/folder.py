"""A job's output folder, on a disk or in an object store: whose it is, its manifest, and the names of its files."""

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
_BEFORE_THE_MANIFEST = ("_runs", "_lock", "_writing", "lost+found", ".")  # how the names in a new folder may begin


class Folder:
    """An output folder, as the run of one shard sees it. Anybody may read it, and `claim` writes to it."""

    def __init__(self, location: Location, shard: int = 0) -> None:
        self.location = location
        self.shard = shard
        self.errors = f"_errors-{shard}.jsonl"
        self.outlines = f"_inputs-{shard}"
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
        """Has `change` edit the manifest in place. If it does, it is called again under the lock, and that is saved."""
        manifest = self.manifest() or {}
        before = json.dumps(manifest)
        change(manifest)
        if json.dumps(manifest) != before:
            with self.claim.locked():
                change(manifest := self.manifest() or {})
                self.claim.write(_MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")
        return manifest

    def parts(self) -> dict[str, FileInfo]:
        files = {file.base_name: file for file in self.location.listing()}
        return {name: files[name] for name in sorted(files) if name.startswith("part-") and name.endswith(".parquet")}

    def read(self, name: str, parse: Callable[[pa.NativeFile], T]) -> T | None:
        """What `parse` makes of a file, or None if there is no such file."""
        location = self.location / name
        with suppress(FileNotFoundError):
            while True:
                with location.open() as file:
                    size = file.size()
                    try:
                        return parse(file)
                    except Exception:
                        if location.info().size == size:  # else it was replaced, and a store gave pieces of both
                            raise
        return None

    def remove(self, name: str) -> None:
        self.claim.wait_for_lock()
        with suppress(FileNotFoundError):
            self.location.files.delete_file((self.location / name).path)

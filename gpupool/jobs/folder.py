"""A job's output folder: whose it is, its manifest, its locks, and writing a file whole or not at all.

On some network file systems `flock` succeeds and excludes no other machine. So whoever holds a lock signs it, and
looks at the signature again just before it replaces a file.
"""

import errno
import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from gpupool.errors import JobError

FORMAT_VERSION = 2

Manifest = dict[str, Any]

_MANIFEST = "_manifest.json"
_BEFORE_THE_MANIFEST = ("_lock", "_writing", "lost+found", ".")  # how the names in a new folder may begin
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_LOCK_ADVICE = "Mount it with working locks, write to a local disk, or run one shard at a time"


class ShardIsBusy(JobError):
    """Another run is writing this shard."""


class Folder:
    """An output folder, as the run of one shard sees it."""

    def __init__(self, path: Path, shard: int = 0) -> None:
        self.path = path
        self.shard = shard
        self.errors = path / f"_errors-{shard}.jsonl"
        self._signature = secrets.token_hex(8)
        self._held: list[Path] = []  # the locks that bear this signature

    def manifest(self) -> Manifest | None:
        """The folder's record of its job, or None if it is new. It refuses a folder that is not a job's."""
        try:
            manifest: Manifest = json.loads((self.path / _MANIFEST).read_bytes())
            version, _ = manifest["gpupool_format"], dict(manifest["job"])
        except FileNotFoundError:
            names = os.listdir(self.path) if self.path.exists() else []
            if _MANIFEST in names:  # another shard has just made it
                return self.manifest()
            if foreign := [name for name in names if not name.startswith(_BEFORE_THE_MANIFEST)]:
                raise JobError(
                    f"{self.path} is not a job's folder, and is not empty (it has {min(foreign)}): choose another"
                ) from None
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise JobError(f"{self.path / _MANIFEST} is damaged, or is not gpupool's: {error!r}") from None
        if version not in range(1, FORMAT_VERSION + 1):
            raise JobError(f"{self.path} has format version {version}, which needs a newer gpupool")
        return manifest

    def record(self, manifest: Manifest) -> None:
        self.write(_MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")

    @contextmanager
    def updating(self) -> Iterator[Manifest]:
        """Gives the manifest under the folder's lock, and records it afterwards if it has been changed."""
        with self.locked():
            manifest = self.manifest() or {}
            before = json.dumps(manifest)
            yield manifest
            if json.dumps(manifest) != before:
                self.record(manifest)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds this shard's own lock, or raises `ShardIsBusy`. Enter it under `locked`."""
        with open(self.path / f"_lock-{self.shard}", "ab", buffering=0) as lock:
            if not self._lock(lock, waits=False):
                raise ShardIsBusy(f"another run is writing shard {self.shard} of {self.path} right now")
            for left in self.path.glob(f"_writing-{self.shard}-*"):  # by a run that was killed
                left.unlink(missing_ok=True)
            with self._signed(lock):
                yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder's lock, by which shards take turns to change it. It may be entered again."""
        if self.path / "_lock" in self._held:
            yield
            return
        with open(self.path / "_lock", "ab", buffering=0) as lock:
            self._lock(lock, waits=True)
            with self._signed(lock):
                yield

    def has_other_runs(self) -> bool:
        """Whether any other shard is running now."""
        for path in set(self.path.glob("_lock-*")) - {self.path / f"_lock-{self.shard}"}:
            with open(path, "ab") as lock:
                if not self._lock(lock, waits=False):
                    return True
        return False

    def parts(self) -> list[Path]:
        return sorted(self.path.glob("part-*.parquet"))

    def write(self, name: str, contents: Any) -> None:
        """Writes or replaces a file, whole or not at all. Call it only under `locked`."""
        temporary = self.path / f"_writing-{self.shard}-{self._signature}"
        try:
            with open(temporary, "wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            self._require_signatures()
            temporary.replace(self.path / name)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise

    def _lock(self, file: IO[bytes], waits: bool) -> bool:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise JobError(
                f"the file system of {self.path} has no locks ({error.strerror}), so runs could overwrite each other. "
                "Mount it with flock support, or write to a local disk."
            ) from None
        return True

    @contextmanager
    def _signed(self, lock: IO[bytes]) -> Iterator[None]:
        path = Path(lock.name)
        lock.truncate(0)
        lock.write(self._signature.encode())
        self._held.append(path)
        try:
            yield
        finally:
            self._held.remove(path)
            with suppress(OSError):
                if path.read_text() == self._signature:
                    lock.truncate(0)

    def _require_signatures(self) -> None:
        if any(path.read_text() != self._signature for path in self._held):
            raise JobError(
                f"another run took a lock in {self.path} that this one held, so its file system's locks do not work "
                f"across machines. Nothing is damaged. {_LOCK_ADVICE}, and run the same command again."
            )

"""A job's output folder: whose it is, its manifest, its locks, and writing a file whole or not at all."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from gpupool.errors import JobError

FORMAT_VERSION = 1

_MANIFEST = "_manifest.json"
_BEFORE_THE_MANIFEST = ("_lock", "_writing", "lost+found", ".")


class Folder:
    def __init__(self, path: Path, shard: int) -> None:
        self.path = path
        self._shard = shard
        self.errors = path / f"_errors-{shard}.jsonl"

    @contextmanager
    def claimed(self, job: dict[str, Any], note: dict[str, Any]) -> Iterator[None]:
        """Holds this shard of the folder for `job`. `note` is recorded for people, and never compared."""
        self.path.mkdir(parents=True, exist_ok=True)
        names = os.listdir(self.path)
        foreign = [name for name in names if not name.startswith(_BEFORE_THE_MANIFEST)]
        if foreign and not (self.path / _MANIFEST).exists():
            raise JobError(
                f"{self.path} is not a job's folder, and is not empty (it has {min(foreign)}): choose another"
            )
        if foreign:
            self._recorded()  # before anything is created in a folder that may be another program's
        with ExitStack() as stack:
            with self.locked():
                shard_lock = stack.enter_context(open(self.path / f"_lock-{self._shard}", "ab"))
                if not _try_lock(shard_lock):
                    raise JobError(f"another run is writing shard {self._shard} of {self.path} right now")
                self._agree(json.loads(json.dumps(job)), note)
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Shards take turns to change the folder."""
        with open(self.path / "_lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def parts(self) -> list[Path]:
        return sorted(self.path.glob("part-*.parquet"))

    def write(self, name: str, fill: Callable[[IO[bytes]], object]) -> None:
        """Only under `locked`."""
        temporary = self.path / "_writing"
        try:
            with open(temporary, "wb") as file:
                fill(file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path / name)
        finally:
            temporary.unlink(missing_ok=True)

    def _recorded(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
            version, job = manifest["gpupool_format"], manifest["job"]
        except (ValueError, KeyError, TypeError) as error:
            raise JobError(f"{self.path / _MANIFEST} is damaged, or is not gpupool's: {error!r}") from None
        if version != FORMAT_VERSION:
            raise JobError(f"{self.path} has format version {version}, which needs a newer gpupool")
        return dict(job)

    def _agree(self, job: dict[str, Any], note: dict[str, Any]) -> None:
        if (self.path / _MANIFEST).exists():
            recorded = self._recorded()
            changed = [name for name in job if job[name] != recorded.get(name)]
            if not changed:
                return
            # With no results there is nothing to mix, so a job that failed at once can simply be mended.
            if self.parts() or self._has_other_runs():
                raise JobError(
                    f"{self.path} holds a job with different {' and '.join(changed)}, and results must not be mixed. "
                    "Undo the change to resume it, or choose another folder."
                )
        manifest = {"gpupool_format": FORMAT_VERSION, "job": job, "given": note}
        self.write(_MANIFEST, lambda file: file.write(json.dumps(manifest, indent=2).encode() + b"\n"))

    def _has_other_runs(self) -> bool:
        for path in set(self.path.glob("_lock-*")) - {self.path / f"_lock-{self._shard}"}:
            with open(path, "ab") as lock:
                if not _try_lock(lock):
                    return True
        return False


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

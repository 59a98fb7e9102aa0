"""Keeps the runs of one output folder out of each other's way, on a disk or in an object store.

A store has no locks, and cannot tell a dead run from a slow one. So a run is never asked to stop. It is made unable
to write, by deleting the files that it keeps in the folder `_runs`:

- Its *claim* lets it write. A newer run deletes the claims of its own shard, and those for another job or input.
- It writes each file as a *draft*, sees that its claim is still there, and only then moves the draft into place.
  Whoever deletes a claim then deletes its drafts, so the move fails however long the run had paused before it.
- Its *lock* lets it change what all shards share. It holds the lock once a listing shows no other. Then it deletes
  the other runs' drafts, which they write again afterwards.

The clock decides only when a lock has been abandoned. If it errs, a run stops, and no row is harmed.
"""

import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pyarrow.fs import FileType

from gpupool.errors import JobError
from gpupool.jobs.locations import Location

_ABANDONED_AFTER = 20.0  # seconds for which a lock's holder has given no sign of life
_NAME = re.compile(r"(\d+)-(\d+)-(\w+)-(\w+)\.([\w-]+)")


class Displaced(JobError):
    """Another run has deleted this one's claim."""


class _Id(NamedTuple):
    """Names a run. A newer run has a greater id."""

    number: int
    shard: int
    edition: str  # a digest of its job and its input
    token: str


class Claim:
    """One run's right to write to a folder. It lasts as long as the context `held`."""

    def __init__(self, folder: Location, shard: int) -> None:
        self._folder, self._runs = folder, folder / "_runs"
        self._id = _Id(0, shard, "", secrets.token_hex(4))
        self._has_lock = False
        # Whether it has deleted another run's draft. A store may still finish moving that draft, and so double rows.
        self.has_cut_off_a_write = False

    def shards_claimed(self) -> set[int]:
        """The shards that are running, or were killed."""
        return {run.shard for run in self._list()}

    @contextmanager
    def held(self, edition: str) -> Iterator[None]:
        """Claims the shard, and displaces the older runs of that shard or of another edition."""
        if self._runs.is_local:
            self._runs.files.create_dir(self._runs.path)
        number = 1 + max((run.number for run in self._list()), default=0)
        mine = self._id = self._id._replace(number=number, edition=edition)
        try:
            self._put("claim")
            rivals = [run for run in self._list().keys() - {mine} if run.shard == mine.shard or run.edition != edition]
            is_newest = all(run < mine for run in rivals)
            for run in rivals if is_newest else [mine]:
                self._displace(run)
            self.wait_for_lock()
            yield
        finally:
            with suppress(OSError):  # the next run removes what is left
                self._displace(mine)

    def write(self, name: str, contents: Any) -> None:
        """Writes or replaces a file of the folder, whole or not at all."""
        while True:
            draft = self._put(f"draft-{secrets.token_hex(4)}", contents)
            self.wait_for_lock()
            try:
                draft.files.move(draft.path, (self._folder / name).path)
                return
            except OSError:
                if draft.info().type != FileType.NotFound:  # a draft that a lock's holder deleted is written again
                    raise

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder's lock, during which no other run writes. It may be entered again."""
        if self._has_lock:
            yield
            return
        released = threading.Event()
        pulse = threading.Thread(target=self._show_life, args=(released,), name="gpupool-lock", daemon=True)
        pulse.start()
        try:
            for run, kinds in self.wait_for_lock(is_taking=True).items():
                for kind in kinds:
                    if kind.startswith("draft"):
                        self._delete(run, kind)
            self._has_lock = True
            yield
        except JobError:
            self.wait_for_lock()  # if the lock was lost, that is the cause
            raise
        finally:
            self._has_lock = False
            released.set()
            pulse.join()
            self._delete(self._id, "lock")

    def wait_for_lock(self, is_taking: bool = False) -> dict[_Id, dict[str, int]]:
        """Waits until no other run holds the lock, and takes the lock if `is_taking`. Returns the last listing.

        Raises `Displaced` if this run's claim has been deleted.
        """
        began = time.monotonic()
        first_seen: dict[Any, float] = {}  # by run and the state of its files
        while "claim" in (runs := self._list()).get(self._id, ()):
            others = [run for run, kinds in runs.items() if "lock" in kinds and run != self._id]
            has_asked, now = "lock" in runs[self._id], time.monotonic()
            if self._has_lock or (not others and (has_asked or not is_taking)):
                return runs
            if not others:
                self._put("lock")
                continue
            if has_asked and min(others) < self._id:  # of several that ask at once, the oldest goes first
                self._delete(self._id, "lock")
            for run in others:
                unchanged_since = first_seen.setdefault((run, frozenset(runs[run].items())), now)
                if now - unchanged_since > _ABANDONED_AFTER:
                    self._displace(run)
            time.sleep(min(0.01 + (now - began) / 4, 1))
        raise Displaced(
            f"another run has taken over shard {self._id.shard} of {self._folder}, or has begun there with another "
            "job or input. This run has stopped, and the rows that it saved are kept."
        )

    def _show_life(self, released: threading.Event) -> None:
        while not released.wait(_ABANDONED_AFTER / 5):
            with suppress(OSError):
                self._put("alive")

    def _displace(self, run: _Id) -> None:
        self._delete(run, "claim")
        for kind in sorted(self._list().get(run, ())):  # sorted, so that its drafts go before its lock
            self._delete(run, kind)
            self.has_cut_off_a_write |= kind.startswith("draft")

    def _list(self) -> dict[_Id, dict[str, int]]:
        """By run and kind, when each of the runs' files was written."""
        runs: dict[_Id, dict[str, int]] = {}
        for file in self._runs.listing():
            if name := _NAME.fullmatch(file.base_name):
                runs.setdefault(_Id(int(name[1]), int(name[2]), name[3], name[4]), {})[name[5]] = file.mtime_ns
        return runs

    def _file(self, run: _Id, kind: str) -> Location:
        return self._runs / f"{'-'.join(map(str, run))}.{kind}"

    def _put(self, kind: str, contents: Any = b"") -> Location:
        file = self._file(self._id, kind)
        with file.files.open_output_stream(file.path) as stream:
            stream.write(contents)
        if file.is_local and len(contents):  # in a store, a file is durable once its upload has returned
            with open(file.path, "rb") as written:
                os.fsync(written.fileno())
        return file

    def _delete(self, run: _Id, kind: str) -> None:
        with suppress(FileNotFoundError):
            self._runs.files.delete_file(self._file(run, kind).path)

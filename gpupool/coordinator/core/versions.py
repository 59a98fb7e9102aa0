"""The pool's one list of the files that it has read, and the workers that must go so that all hold the same versions.

worker/sources.py says which files, or *sources*, are listed. A file that merely changes on disk replaces no worker. The
pool *moves* to a new version only when a ready worker has read that version, or a caller has imported it.

- *Data* may change freely: a file that a worker reports as data, or that every build makes anew. A module, a session's
  model or weights that a build has read are never data merely because a worker says so.
- A database that changes in place keeps its version.
- A file is *in doubt* if it could be either data or part of a model. Workers may differ in such a file until one of
  them is replaced for some other cause. So such files replace no worker while all goes well, and each worker at most
  once after a crash.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gpupool.coordinator.core.state import UP, Worker
from gpupool.protocol.files import MISSING, is_weights, source_version
from gpupool.protocol.messages import CALLS, MODULES, CheckSources, Reading, Source, Sources

# A file that moves the pool this often is being written to, and no set of workers would ever agree on it.
MOST_MOVES = 5
MOVES_WITHIN = 60.0  # seconds
_SQLITE = b"SQLite format 3\0"  # how an SQLite file begins
_COMMIT_LENGTH = 40  # of a commit's hash, in the Hugging Face Hub's cache
_MOST_UNHELD = 50_000  # after this many new sources, those that no worker holds any more are forgotten


class Move(NamedTuple):
    """The pool's change to another version of a file."""

    name: str  # of the file that has changed
    outdated: list[Worker]  # the workers that must go
    is_last: bool  # the file has changed too often, and will replace no more workers


class Versions:
    """The version of each source that the pool answers from."""

    def __init__(self, workers: Collection[Worker]) -> None:
        self._workers = workers
        self._current: dict[Source, Reading] = {}
        self._disputed: set[Source] = set()  # the sources of which some worker may hold another version
        self._data: set[bytes] = set()  # as in `Sources`
        self._scratch: set[bytes] = set()  # the files that every build makes anew
        self._databases: set[bytes] = set()  # as in `Sources`
        self._made: dict[bytes, str] = {}  # the files that builds have written, with the first version of each
        self._moves: dict[bytes, set[float]] = {}  # by file: when it has lately moved the pool
        self._prune_at = _MOST_UNHELD
        self.has_read_argv = False

    def files_read(self) -> dict[Source, Reading]:
        data = self._data | self._scratch | self._databases
        return {source: reading for source, reading in self._current.items() if source.path not in data}

    def is_current(self, owner: str) -> bool:
        """Returns whether the workers have a resident's files as they are on disk now."""
        held = {pair for worker in self._workers if worker.state in UP for pair in worker.sources.items()}
        return all(version == source_version(each.path, each.kind) for each, version in held if each.owner == owner)

    # Events

    def record(self, worker: Worker, report: Sources) -> None:
        """Takes a worker's report of what it has read. `moves` decides later what follows from that."""
        self.has_read_argv |= report.has_read_argv
        self._data |= report.data
        self._databases |= report.databases
        for path, version in report.made.items():
            if self._made.setdefault(path, version) != version:
                self._scratch.add(path)
        for source, reading in report.readings.items():
            if reading is None:
                worker.sources.pop(source, None)
                if not _versions_in(self._workers, source):
                    self._current.pop(source, None)
                continue
            worker.sources[source] = reading.version
            current = self._current.setdefault(source, reading)
            if reading.use not in ("named", "given"):
                self._current[source] = Reading(current.version, reading.use)
            if _versions_in(self._workers, source) != {current.version}:
                self._disputed.add(source)
        if len(self._current) > self._prune_at:
            held = {source for worker in self._workers for source in worker.sources}
            self._current = {source: reading for source, reading in self._current.items() if source in held}
            self._prune_at = len(self._current) + _MOST_UNHELD

    def imported(self, paths: Iterable[bytes]) -> None:
        """Notes that a caller has just imported or reloaded these modules, so the versions on disk are current."""
        for path in paths:
            self._want(Source(MODULES, path, "file"), Reading(source_version(path, "file"), "module"))

    def reloaded(self, workers: Collection[Worker]) -> None:
        """After a reload, makes current each version that is on disk and that all these workers have read."""
        for source in self._disputed:
            if (held := _versions_in(workers, source)) == {source_version(source.path, source.kind)}:
                self._current[source] = Reading(held.pop(), self._current[source].use)

    def _want(self, source: Source, reading: Reading) -> None:
        """Makes a version current, so that the workers which hold another will be replaced."""
        self._current[source] = reading
        self._disputed.add(source)

    # Decisions

    def moves(self, serving: list[Worker], is_broadcasting: bool, now: float) -> Iterator[Move]:
        """Settles each source in which a serving worker differs from the current version, and yields the moves.

        While a broadcast is under way, workers rightly differ in the files that broadcasts have read.
        """
        coming = [worker for worker in self._workers if worker.state in UP and worker not in serving]
        for source in [source for source in self._disputed if not (is_broadcasting and source.broadcast)]:
            holders = [worker for worker in serving if source in worker.sources]
            move = self._settle(source, holders, now) if holders and self._is_followed(source) else None
            if move is not None:
                yield move
            if not _versions_in(coming, source):  # otherwise it is settled again once those workers serve
                self._disputed.remove(source)

    def _settle(self, source: Source, holders: list[Worker], now: float) -> Move | None:
        """Chooses a source's current version, the one on disk if any worker has that, and finds who differs."""
        was, held = self._current[source], _versions_in(holders, source)
        if held == {was.version}:
            return None
        wanted = source_version(source.path, source.kind)
        if wanted not in (was.version, *held):  # the file has changed yet again, or has been deleted
            wanted = holders[-1].sources[source]
        self._current[source] = Reading(wanted, was.use)
        outdated = [worker for worker in holders if self._differ(source.path, worker.sources[source], wanted)]
        if _is_in_doubt(source, was):
            latest = max(worker.restarts_before for worker in holders)
            outdated = [worker for worker in outdated if worker.restarts_before < latest]
        is_new = self._differ(source.path, was.version, wanted)
        was_rebuilt = is_new and source.owner != CALLS and not source.broadcast  # so its methods may have changed
        if not outdated and not was_rebuilt:
            return None
        if is_new:
            recent = {moment for moment in self._moves.get(source.path, ()) if now - moment < MOVES_WITHIN}
            self._moves[source.path] = {*recent, now}
        return Move(os.fsdecode(source.path), outdated, not self._is_followed(source))

    def changed_on_disk(self, check: CheckSources) -> bytes | None:
        """Returns a file that a new pool would read in another version than the workers did.

        A deleted file counts only for modules and for the resident being loaded, which might be built without that
        file. A new pool would lack the broadcasts, so if a broadcast's file has changed, this pool replaces its workers
        instead.
        """
        older = (worker for worker in self._workers if worker.state in UP and worker.born < check.since)
        for source, version in {pair for worker in older for pair in worker.sources.items()}:
            found = source_version(source.path, source.kind)
            if not self._differ(source.path, version, found) or self._is_data(source):
                continue
            if found == MISSING and (source.owner not in (MODULES, check.token) or source.path in self._made):
                continue
            if not source.broadcast and os.path.realpath(source.path) not in check.logs:
                return source.path
            if source.broadcast and found != MISSING:
                self._want(source, Reading(found, self._current[source].use))
        return None

    def _is_followed(self, source: Source) -> bool:
        """Whether a change to this source still replaces workers."""
        return not self._is_data(source) and len(self._moves.get(source.path, ())) < MOST_MOVES

    def _is_data(self, source: Source) -> bool:
        """Whether a file may change freely. Loaded code and weights may not, whatever calls do with their files."""
        use = self._current[source].use
        is_builds_weights = use == "read" and source.owner != CALLS and is_weights(source.path)
        is_loaded = is_builds_weights or use in ("module", "model", "kept")
        return source.path in self._scratch or (source.path in self._data and not is_loaded)

    def _differ(self, path: bytes, version: str, other: str) -> bool:
        """Whether two versions of a file count as different. A database that has changed in place does not."""
        if version == other:
            return False
        if _is_same_inode(version, other) and self._is_database(path):
            return False
        return not self._is_hub_commit_of_same_files(path)

    def _is_database(self, path: bytes) -> bool:
        return os.path.realpath(path) in self._databases or _beginning(path, len(_SQLITE)) == _SQLITE

    def _is_hub_commit_of_same_files(self, path: bytes) -> bool:
        """Whether this names a branch in the Hub's cache, whose new commit has the files that the pool has read."""
        if b"/refs/" not in path:
            return False
        snapshots = path.partition(b"/refs/")[0] + b"/snapshots/"
        latest = snapshots + _beginning(path, _COMMIT_LENGTH) + b"/"
        read = [(source, each) for source, each in self._current.items() if source.path.startswith(snapshots)]
        return bool(read) and all(
            source_version(latest + source.path.removeprefix(snapshots).partition(b"/")[2], source.kind) == each.version
            for source, each in read
        )


def _versions_in(workers: Iterable[Worker], source: Source) -> set[str]:
    return {worker.sources[source] for worker in workers if source in worker.sources}


def _is_same_inode(version: str, other: str) -> bool:
    """Whether two versions are of one file, which has at most been changed in place."""
    return version.partition(":")[0] == other.partition(":")[0]


def _beginning(path: bytes, size: int) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(size)
    return b""


def _is_in_doubt(source: Source, reading: Reading) -> bool:
    """Whether a file could be data: a call was given its path, or it is not weights and no build has read it."""
    if reading.use == "given":
        return True
    is_unproved = reading.use == "named" or (reading.use == "read" and source.owner == CALLS)
    return is_unproved and source.kind != "link" and not is_weights(source.path)

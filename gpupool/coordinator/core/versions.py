"""Which version of each file and variable the workers hold, and which workers must go so that all hold the same.

worker/sources.py says which files count. A file that merely changes on disk replaces nobody: the pool moves only
when a worker that is ready has read another version, or a caller has imported one.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gpupool.coordinator.core.state import Worker
from gpupool.protocol.host import MISSING, source_version
from gpupool.protocol.messages import CALLS, INPUTS, MODULES, Source, Sources, Variables

# A file that moves the pool this often is being written to, and no set of workers would ever agree on it.
MOST_MOVES = 5
MOVES_WITHIN = 60.0
_MOST_UNHELD = 50_000  # new sources, after which those that no worker holds any more are forgotten


class Move(NamedTuple):
    """The pool's change to another version of a file."""

    name: str  # of the file that has changed
    outdated: list[Worker]  # the workers that must go
    is_last: bool  # the pool will not follow this file again


class Versions:
    """The version of each source that the pool answers from."""

    def __init__(self, workers: Collection[Worker]) -> None:
        self._workers = workers
        self._current: dict[Source, str] = {}  # what the pool answers from
        self._disputed: set[Source] = set()  # some worker holds another version than the current one
        self._imported: set[Source] = set()  # the current version is the one that a caller has
        self._data: set[bytes] = set()  # never a source
        self._changing: set[bytes] = set()  # a source for a new load, but no reason to replace a worker
        self._made: dict[bytes, str] = {}  # the files that builds have written, with the first version of each
        self._moves: dict[bytes, list[float]] = {}  # by file: when it has lately moved the pool
        self._prune_at = _MOST_UNHELD
        self.has_read_argv = False

    def record(self, worker: Worker, report: Sources) -> None:
        self.has_read_argv |= report.has_read_argv
        self._data |= report.data
        self._changing |= report.changing
        # A download is made once. What every build makes anew is a scratch file.
        self._data |= {path for path, made in report.made.items() if self._made.setdefault(path, made) != made}
        for source, version in report.versions.items():
            if version is None:
                worker.sources.pop(source, None)
                if not any(source in other.sources for other in self._workers):
                    self._current.pop(source, None)
            else:
                worker.sources[source] = version
                if self._current.setdefault(source, version) != version:
                    self._disputed.add(source)
        if len(self._current) > self._prune_at:
            held = {source for worker in self._workers for source in worker.sources}
            self._current = {source: version for source, version in self._current.items() if source in held}
            self._prune_at = len(self._current) + _MOST_UNHELD

    def imported(self, paths: Iterable[bytes]) -> None:
        """Notes that a caller has just imported or reloaded these modules, so the versions on disk are current."""
        for path in paths:
            source = Source(MODULES, path, "file")
            self._current[source] = source_version(path, "file")
            self._imported.add(source)
            self._disputed.add(source)

    def take_over(self, workers: Iterable[Worker]) -> None:
        """After a reload, whatever the new workers hold is current."""
        self._imported.clear()
        for worker in workers:
            self._current |= worker.sources
            self._disputed |= {source for source in worker.sources if self._is_disputed(source)}

    def follow(self, workers: Collection[Worker]) -> None:
        """After one resident's reload, what these workers agree on is current. Modules were not read again."""
        for source in [source for source in self._disputed if source.owner != MODULES]:
            if len(held := {worker.sources[source] for worker in workers if source in worker.sources}) == 1:
                self._current[source] = held.pop()

    def moves(self, serving: list[Worker], now: float) -> Iterator[Move]:
        """Settles each source on which a serving worker differs from the current version."""
        for source in list(self._disputed):
            held = {worker.sources[source] for worker in serving if source in worker.sources}
            is_exempt = source.owner == INPUTS or source.path in self._data or source.path in self._changing
            if not is_exempt and held - {self._current.get(source)}:
                is_imported = source in self._imported
                self._imported.discard(source)
                # Where the caller has imported the file, or the workers disagree, the disk decides.
                wanted = source_version(source.path, source.kind) if is_imported or len(held) > 1 else held.pop()
                self._current[source] = wanted
                outdated = [worker for worker in serving if worker.sources.get(source, wanted) != wanted]
                if outdated or not (is_imported or source.owner == CALLS):
                    is_last = not is_imported and self._count_move(source, now)
                    yield Move(os.fsdecode(source.path), outdated, is_last)
            if is_exempt or not self._is_disputed(source):
                self._disputed.discard(source)

    def changed_on_disk(self, workers: Iterable[Worker]) -> bytes | None:
        """Returns a file that a new worker would read in another version than one of these did."""
        for source, version in {pair for worker in workers for pair in worker.sources.items()}:
            if source.path in self._data:
                continue
            found = source_version(source.path, source.kind)
            was_temporary = found == MISSING and source.owner in (CALLS, INPUTS)  # such as an upload
            if found != version and not was_temporary:
                return source.path
        return None

    def _is_disputed(self, source: Source) -> bool:
        current = self._current.get(source)
        return any(worker.sources.get(source, current) != current for worker in self._workers)

    def _count_move(self, source: Source, now: float) -> bool:
        """Returns whether this move was one too many. Those of one moment count once."""
        recent = {moment for moment in self._moves.get(source.path, ()) if now - moment < MOVES_WITHIN}
        self._moves[source.path] = moments = sorted({*recent, now})
        if len(moments) >= MOST_MOVES:
            self._changing.add(source.path)
        return len(moments) >= MOST_MOVES


class Environment:
    """What a shared pool takes on from its callers: the variables and modules that they have gained since joining."""

    def __init__(self) -> None:
        self.variables: Variables = {}  # all that have been taken on
        self._brought: dict[str, Variables] = {}  # by token: those that each resident was loaded with

    def take_on(self, token: str, variables: Variables, is_loaded: bool) -> bytes | None:
        """Takes on a load's variables. If workers may have read another value of one, returns that instead."""
        brought = self._brought.get(token, {}) if is_loaded else variables
        for name in sorted(variables.keys() | brought.keys()):
            if name not in variables or name not in brought:
                return name
            if self.variables.get(name, variables[name]) != variables[name]:
                return name
        self._brought.pop(token, None)
        if variables:
            self._brought[token] = variables
        self.variables = self.variables | variables
        return None

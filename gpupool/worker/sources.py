"""Tells the coordinator which files this worker's answers may depend on, and the version of each that it read.

A pool answers from one version of these *sources*. Workers only report, and coordinator/core/versions.py keeps the one
list and decides. The sources are:

- the worker's modules, and the models of its sessions;
- whatever an import or a *build* reads, names or leaves open. A build is a run of a factory or of a broadcast;
- the first files that each resident's calls read: of those with one ending, 256 in a folder and 1,024 in all.

protocol/files.py says what a file's version is, and which endings mean *weights*. A source goes by the name that was
used, so pointing a link elsewhere is an edit.

*Data* may change freely. A file is data in any of these cases, though the first two never apply to a module, a
session's model, or weights that a build has read:

- a worker writes it;
- a call reads it again after it has changed, or was given its path and it ends as neither weights nor an array;
- a build makes it and removes it, or every build makes it anew;
- it ends in `.log` or `.lock`, or the process that loads a model has it open for appending;
- it is a database that changes in place: an SQLite file, or one that a worker keeps open for writing or updates with
  `r+`;
- it has made the pool change version five times in a minute.
"""

import math
import os
import sysconfig
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from threading import get_ident
from types import FrameType
from typing import Any

from gpupool.model.files import model_files
from gpupool.protocol.files import ARRAY_ENDINGS, LITTER_ENDINGS, MISSING, WEIGHTS_ENDINGS, source_version
from gpupool.protocol.messages import CALLS, MODULES, Reading, Source, SourceKind, Sources, Use
from gpupool.worker import stack, unseen
from gpupool.worker.hooks import watching_stat

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/var/lib/sss/", "/var/cache/nscd/")  # the last two cache users' names
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MOST_IN_A_FOLDER, _MOST_ALIKE = 256, 1024  # files with one ending that a resident's calls have read
_MOST_REMEMBERED = 4096  # paths that calls have written
# Seconds between checks of a file that calls keep reading. A `stat` for every read would slow a task by a quarter.
_COMPARE_EVERY = 0.01

# Sources that are withdrawn together. The first part is their owner: a resident, MODULES or CALLS. The second is "" for
# a factory or an import, a broadcast's method, None for calls, or a number for a session that a call has built.
Group = tuple[str, Hashable]


class SourceTracker:
    """Sorts the files that the hooks see into sources and data, and reports the changes."""

    def __init__(self) -> None:
        self.called = CALLS  # the resident whose method is running, or CALLS for a function
        self.never_called = {CALLS}  # the residents whose first call has yet to end
        self._held: defaultdict[Group, dict[Source, Reading]] = defaultdict(dict)  # all of this worker's sources
        self._listed: set[str] = set()  # their paths, except those of modules
        self._in_use = unseen.files_in_use()  # as of the last look
        self._thread = get_ident()

        # The next report
        self.has_news = False
        self._news = Sources()
        self._unreported: deque[Source] = deque()  # noted or withdrawn since the last report
        self._freed: deque[Group] = deque()  # the groups of the sessions that have gone since then
        self._data: set[str] = set()  # the paths that have been reported as data already
        self._databases: set[str] = set()  # and as databases

        # Builds
        self._build: Source | None = None  # the running build's owner and broadcast, as a source with no path
        self._build_began = math.inf  # when the first build since the last report began, in nanoseconds
        self._opened_for_update: dict[str, str] = {}  # by path: its version when a build opened it with `r+`

        # Calls
        self._written: set[str] = set()  # the paths that recent calls have written
        self._compare_at: dict[str, float] = {}  # by path: when to check again whether it has changed
        self._read_by_calls: defaultdict[str, Counter[Hashable]] = defaultdict(Counter)  # by resident: how many files
        self._sessions = count()  # numbers the sessions that calls build

    # Residents

    @contextmanager
    def building(self, owner: str, broadcast: str = "") -> Iterator[None]:
        """Notes the sources of a resident's factory, or of the method that is being `broadcast` to it.

        If a broadcast reads any files, they replace those of the same method's last broadcast.
        """
        group, outer = (owner, broadcast), self._build
        if outer is not None:
            self._note_files_in_use()
        earlier = self._held.pop(group, {})
        self._build, self._build_began = Source(owner, b"", "file", broadcast), min(self._build_began, time.time_ns())
        self._in_use = unseen.files_in_use()
        try:
            with watching_stat(self._looking_at):
                yield
            self._note_files_in_use()
            self.never_called.add(owner)
        except BaseException:
            self._withdraw([group])
            raise
        finally:
            self._build = outer
            if outer is None:
                self._note_updated_files()
            self._held[group] = self._held[group] or earlier
            self._unreported += earlier
            self.has_news = True

    def note_named(self, function: Any, arguments: list[object]) -> None:
        """Notes the files that the running build names, as native code would open them unseen."""
        for path in unseen.named_files(function, arguments):
            self._note(os.path.abspath(path), "file", "named")

    def note_kept(self, path: str, found_at: str) -> None:
        """Notes that the running build reads a deleted model from the coordinator, in the version that it had."""
        version = source_version(os.fsencode(path), "file", os.fsencode(found_at))
        self._note(os.path.abspath(path), "file", "kept", version=version)

    def first_call_ended(self) -> None:
        """Notes the files that a resident's first call has left open, as many models load their weights only then."""
        self.never_called.discard(self.called)
        self._note_files_in_use()

    def _note_files_in_use(self) -> None:
        """Notes the files that have been left open or mapped since the last look."""
        before, self._in_use = self._in_use, unseen.files_in_use()
        files = [file for file in self._in_use - before if os.path.isfile(file.path)]
        known = {reading.version for _, reading in self._all_held()} if files else ()
        for file in files:
            if file.flags & os.O_ACCMODE != os.O_RDONLY:
                self._note_database(os.fsdecode(file.path))
            elif source_version(file.path, "file") not in known:  # a known file may be open under another name
                self._note(os.fsdecode(file.path), "file", "named")

    def _note_updated_files(self) -> None:
        """Takes a file for a database if a build has opened it for updating, and has in fact changed it."""
        while self._opened_for_update:
            path, version = self._opened_for_update.popitem()
            if source_version(os.fsencode(path), "file") != version:
                self._note_database(path)

    def forget(self, owner: str) -> None:
        self._withdraw([group for group in list(self._held) if group[0] == owner])
        self._read_by_calls.pop(owner, None)
        self.never_called.discard(owner)

    def hand_over(self, candidate: str, owner: str) -> None:
        """After a resident's reload, makes the sources of the new object those of the resident."""
        self.forget(owner)
        self.never_called.add(owner)
        for (holder, part), held in list(self._held.items()):
            if holder == candidate:
                self._held[owner, part] = {source._replace(owner=owner): each for source, each in held.items()}
                self._unreported += self._held[owner, part]
        self.forget(candidate)

    def _withdraw(self, groups: Iterable[Group]) -> None:
        for group in groups:
            self._unreported += self._held.pop(group, ())
        self._compare_at.clear()
        self._listed = {os.fsdecode(source.path) for source, reading in self._all_held() if reading.use != "module"}
        self.has_news = True

    def _all_held(self) -> list[tuple[Source, Reading]]:
        """Every source with its reading. The dicts are copied first, as a task's thread may add a source meanwhile."""
        return [pair for held in list(self._held.values()) for pair in list(held.items())]

    # Reports

    def note_argv_read(self) -> None:
        self._news.has_read_argv = self.has_news = True

    def take_report(self) -> Sources | None:
        """Returns what has changed since the last report, or None on any thread but the main one."""
        if get_ident() != self._thread:
            return None
        if self._freed:
            self._withdraw([self._freed.popleft() for _ in range(len(self._freed))])
        self.has_news = False
        report, self._news = self._news, Sources()
        groups = list(self._held.values())
        while self._unreported:
            source = self._unreported.popleft()
            held = next((each for each in groups if source in each), {})  # if two groups have it, the older counts
            if source in held and source.owner != CALLS and held[source].use != "module":
                self._allow_for_builds_writes(source, held, report)
            report.readings[source] = held.get(source)
        self._build_began = math.inf
        return report

    def _allow_for_builds_writes(self, source: Source, held: dict[Source, Reading], report: Sources) -> None:
        """Drops a file that a build or an import has removed again, and reports one that a build has made."""
        version, use = held[source]
        try:
            changed_at = os.stat(source.path).st_ctime_ns
        except OSError:
            if version != MISSING and use != "kept" and not os.path.islink(source.path):
                del held[source]
            return
        if self._build_began <= changed_at <= time.time_ns():
            report.made[source.path] = now = source_version(source.path, source.kind)
            if version == MISSING or source.kind == "folder":
                held[source] = Reading(now, use)

    # What the hooks see

    def importing(self, path: str, is_module: bool, frame: FrameType) -> None:
        if not is_module:
            self.reading(path, "file", stack.past_searchers(frame))
        elif path in self._written:  # code that a task has generated
            self._note_data(path)
        else:
            self._held[MODULES, ""].pop(Source(MODULES, os.fsencode(path), "file"), None)  # the module may be reloaded
            self._note(path, "file", "module", is_import=True)

    def reading(self, path: str, kind: SourceKind, frame: FrameType) -> None:
        if stack.is_searcher(frame):
            return
        is_import = stack.is_importing(frame)
        if self._build is None and not is_import:
            self._read_in_call(path, kind, frame)
        elif path in self._written and not path.endswith(WEIGHTS_ENDINGS):
            self._note_data(path)
        else:
            self._note(path, kind, "read", is_import)

    def updating(self, path: str, frame: FrameType) -> None:
        """A file that is opened for updating counts as read, but the worker's own writes make no new version of it."""
        self.reading(path, "file", frame)
        if self._build is not None:
            self._opened_for_update.setdefault(path, source_version(os.fsencode(path), "file"))
        elif path in self._listed:
            self._note_database(path)

    def writing(self, path: str, replaces_file: bool) -> None:
        """What a call or a broadcast writes is data, as is its folder. So is a file that a factory adds to."""
        if self._build is None or self._build.broadcast:
            if len(self._written) >= _MOST_REMEMBERED:
                self._written.clear()
            self._written.add(path)
            for each in (path, path.rpartition("/")[0]):
                if each in self._listed:
                    self._note_data(each)
        elif replaces_file:  # as in a download: the file becomes a source again when the factory reads it
            for group, source in (self._place(path, "file", False), self._place(path, "file", True)):
                if self._held[group].pop(source, None):
                    self._unreported.append(source)
        else:
            self._note_data(path)

    def opening_model(self, path: str, session: object, frame: FrameType) -> None:
        """Notes a model's files. If a call builds the session, they are sources only while that session lives."""
        is_import, group = stack.is_importing(frame), None
        if self._build is None and not is_import:
            group = CALLS, next(self._sessions)
            weakref.finalize(session, self._session_freed, group)
        for file in map(os.path.abspath, model_files(path)):
            if self._build is not None or file not in self._written:
                self._note(file, "file", "model", is_import, group)

    def _session_freed(self, group: Group) -> None:
        self._freed.append(group)
        self.has_news = True

    def _looking_at(self, path: str, frame: FrameType) -> None:
        """Notes a file that a build looks for: optional settings, or weights that it then gives to native code."""
        frame = stack.past_path_modules(frame)
        if self._build is None or stack.is_searcher(frame) or len(self._unreported) > 4 * _MOST_REMEMBERED:
            return
        if path.endswith(unseen.MODEL_ENDINGS) or not os.path.lexists(path):
            self._note(path, "file", "named", stack.is_importing(frame))

    def _read_in_call(self, path: str, kind: SourceKind, frame: FrameType) -> None:
        """Notes a file that a call reads, unless it is one of the call's inputs, or one of too many alike."""
        if path in self._listed:
            if time.monotonic() < self._compare_at.get(path, 0):
                return
            group, source = self._place(path, kind, False)
            if earlier := self._held[group].get(source):
                if not path.endswith(WEIGHTS_ENDINGS):
                    self._compare_at[path] = time.monotonic() + _COMPARE_EVERY
                if path not in self._data and earlier.version != source_version(source.path, kind):
                    self._note_data(path)  # the program follows its changes by itself
                return
        # Files are counted by their ending and their folder, so that many inputs do not crowd out the weights.
        is_given_weights = path.endswith(WEIGHTS_ENDINGS) and stack.is_argument(path, frame)
        ending = path.rpartition(".")[2]
        category = ending if ending.isalpha() else ""  # numbered endings, as of shards, count as one
        if is_given_weights:
            category = "given"
        counts, neighbours = self._read_by_calls[self.called], (category, path.rpartition("/")[0])
        if counts[neighbours] >= _MOST_IN_A_FOLDER or counts[category] >= _MOST_ALIKE or path in self._written:
            return
        counts[neighbours] += 1
        counts[category] += 1
        is_given = is_given_weights or stack.is_argument(path, frame)
        if is_given and not path.endswith(WEIGHTS_ENDINGS + ARRAY_ENDINGS):
            return
        if (version := source_version(os.fsencode(path), kind)) != MISSING:
            self._note(path, kind, "given" if is_given else "read", version=version)

    def _place(self, path: str, kind: SourceKind, is_import: bool) -> tuple[Group, Source]:
        """The group and the source of a file that an import reads, or else the running build or call."""
        encoded, build = os.fsencode(path), self._build
        if is_import:
            return (MODULES, ""), Source(MODULES, encoded, kind)
        if build is None:
            return (self.called, None), Source(CALLS, encoded, kind)
        return (build.owner, build.broadcast), Source(build.owner, encoded, kind, build.broadcast)

    def _note(
        self,
        path: str,
        kind: SourceKind,
        use: Use,
        is_import: bool = False,
        group: Group | None = None,
        version: str | None = None,
    ) -> None:
        """Adds a source. If it is known already, its first version stays, and only a more exact `use` is noted."""
        if _is_ignored(path):
            return
        usual_group, source = self._place(path, kind, is_import)
        held = self._held[group or usual_group]
        if earlier := held.get(source):
            tells_more = use not in ("named", earlier.use) and earlier.use in ("named", "read")
            if not tells_more:
                return
            version = earlier.version
        held[source] = Reading(version or source_version(source.path, kind), use)
        if use != "module":
            self._listed.add(path)
        self._unreported.append(source)
        self.has_news = True

    def _note_data(self, path: str) -> None:
        if path not in self._data:
            self._data.add(path)
            self._news.data.add(os.fsencode(path))
            self.has_news = True

    def _note_database(self, path: str) -> None:
        if path not in self._databases:
            self._databases.add(path)
            self._news.databases.add(os.path.realpath(os.fsencode(path)))
            self.has_news = True


def _is_ignored(path: str) -> bool:
    is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
    return is_standard or path.startswith(_SYSTEM_FOLDERS) or path.endswith(LITTER_ENDINGS)

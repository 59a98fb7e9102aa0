"""Notes the files that this worker's answers depend on, and the version of each that it read.

These are its sources:

- its modules, and what they read as they are imported;
- what a factory reads, looks for or is given, while that resident lives;
- the model of each ONNX Runtime session, whoever builds it;
- the weights that a call reads, which are known by their ending, and the links that it resolves.

Anything else that a call reads is an input, which replaces no worker. A shared pool notes the first inputs all the
same, so that a new load after a change gets new workers. A file is data, and not noted, if the call was given its
path, if later calls read its later versions, or if workers write to it and it is no module or model.
A source goes by the name that was used, so pointing a link elsewhere changes it.
"""

import functools
import gc
import os
import sys
import sysconfig
import time
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, filterfalse, islice, product
from threading import get_ident
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gpupool.model.files import external_data_names
from gpupool.protocol.host import MISSING, source_version
from gpupool.protocol.messages import CALLS, INPUTS, MODULES, Source, SourceKind, Sources
from gpupool.worker.hooks import watching_stat

_NOT_SOURCES = (b"/proc/", b"/sys/", b"/dev/")
# These packages read files and folders to find modules or to show their lines, or on the tracker's own behalf.
_SEARCHERS = {"importlib", "importlib_metadata", "pkgutil", "pkg_resources", "tokenize", "gpupool"}
_PATH_MODULES = ("genericpath", "posixpath", "pathlib", "pathlib._abc", "pathlib._local")
_BAD_NAME = (OSError, ValueError, TypeError)  # which the program's own call will report
_WEIGHTS_SUFFIXES = tuple(b".onnx .ort .safetensors .pt .pth .ckpt .gguf .engine".split())
_MODEL_SUFFIXES = (*_WEIGHTS_SUFFIXES, *b"_data .data .bin .model .json .yaml".split())
_MOST_FILES = 256  # of one folder, or of one resident's calls
_MOST_REMEMBERED = 4096

Versions = dict[Source, str]


@dataclass
class _Build:
    """A factory that is running."""

    owner: str  # the name under which its resident's sources are noted
    began: int = field(default_factory=time.time_ns)
    noted: list[Source] = field(default_factory=list)  # the sources that it has added so far


class SourceTracker:
    """Sorts the files that the hooks see into sources and data, and reports the changes to the coordinator."""

    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        # The sources, in groups that are each let go of as a whole. A group's key is its owner and one of:
        # "reads" for files that were opened, "unseen" for files that native code may have opened,
        # the number of a session that a call has built, or CALLS or INPUTS for what a resident's calls have read.
        self._held: dict[tuple[str, Hashable], Versions] = {}
        self._reported: Versions = {}
        self._news = Sources({}, set(), set(), {})  # the next report
        self.has_news = False
        self._paths: set[bytes] = set()  # of the reported sources
        self._names: set[str] = set()  # their last parts, which rule most paths out cheaply
        self._fixed: set[bytes] = set()  # modules and models, which never count as data
        self._data: set[bytes] = set()  # files that have turned out to be no source
        self._databases: set[bytes] = set()
        self._written: set[bytes] = set()  # by recent calls
        self._just_written: deque[Any] = deque(maxlen=_MOST_REMEMBERED)  # names that have yet to join those
        self._build: _Build | None = None
        self.called = CALLS  # the owner's name of the resident that this call is for
        self._sessions = count()
        self._freed: deque[int] = deque()  # the numbers of sessions that have gone since the last report
        self._thread = get_ident()
        self._standard_library = os.fsencode(sysconfig.get_path("stdlib"))

    def watch_argv(self) -> None:
        """Reports a read of `sys.argv`. Until one, programs that differ only in their arguments can share a pool."""
        has_read = False

        def noted(method: Any) -> Any:
            def note(*args: Any) -> Any:
                nonlocal has_read
                if not has_read and args[1:] != (0,):  # the program's own name is no argument
                    has_read = self._news.has_read_argv = self.has_news = True
                return method(*args)

            return note

        readers = {name: noted(getattr(list, name)) for name in ("__getitem__", "__iter__", "__contains__", "__len__")}
        readers["__reduce__"] = lambda argv: (list, (argv[:],))  # multiprocessing pickles it, unless it forks
        sys.argv = type("list", (list,), readers)(sys.argv)

    # Residents

    @contextmanager
    def building(self, owner: str) -> Iterator[None]:
        """Notes what is read inside the block as the sources of the resident that is being built."""
        outer, build = self._build, _Build(owner)
        self._build = build
        try:
            with watching_stat(self._looking_at):
                yield
        except BaseException:
            self.forget(owner)
            raise
        finally:
            self._build = outer
            self._review(build)

    def note_arguments(self, arguments: list[object]) -> None:
        """Counts the paths among a factory's arguments as read, since native code opens files unseen."""
        for argument in islice(_leaves(arguments), _MOST_REMEMBERED):
            with suppress(*_BAD_NAME):
                if issubclass(type(argument), str | os.PathLike) and 0 < len(os.fspath(argument)) < 4096:  # type: ignore[call-overload]
                    path = _absolute(argument)
                    if not any(argument is each for each in arguments):  # as in a list of inputs
                        paths = [path] if path.endswith(_MODEL_SUFFIXES) else []
                    elif os.path.isdir(path):  # not all of its files: a log may happen to lie beside the model
                        paths = sorted(os.path.join(path, n) for n in os.listdir(path) if n.endswith(_MODEL_SUFFIXES))
                    else:
                        paths = [path]
                    for each in filter(os.path.isfile, paths[:_MOST_FILES]):
                        self._hold(Source(self._reader(None), each, "file"), "unseen")

    def forget(self, owner: str) -> None:
        self._held = {group: versions for group, versions in list(self._held.items()) if group[0] != owner}
        self.has_news = True

    def hand_over(self, owner: str, heir: str) -> None:
        """What `owner` has read takes the place of what `heir` has."""
        self.forget(heir)
        for group in [group for group in list(self._held) if group[0] == owner]:
            self._held[heir, group[1]] = {
                source._replace(owner=heir) if source.owner == owner else source: version
                for source, version in self._held.pop(group).items()
            }

    # Reports

    def files_read(self) -> list[tuple[bytes, str, bool]]:
        """Each source file, with its version and whether a factory or an import has opened it."""
        return [
            (source.path, version, owner != CALLS and part == "reads")
            for (owner, part), versions in list(self._held.items())
            for source, version in list(versions.items())
            if source.kind == "file" and source.path not in self._data and source.path not in self._databases
        ]

    def take_report(self) -> Sources | None:
        """Says what has changed since the last report. Only the thread that runs calls gets one."""
        if get_ident() != self._thread:
            return None
        self.has_news = False
        while self._freed:
            self._fixed -= {source.path for source in self._held.pop((CALLS, self._freed.popleft()), ())}
        report, self._news, before = self._news, Sources({}, set(), set(), {}), self._reported
        held: Versions = {}
        for versions in reversed(list(self._held.values())):  # of two versions of a file, the older counts
            held |= versions
        report.versions = {source: version for source, version in held.items() if before.get(source) != version}
        report.versions |= dict.fromkeys(before.keys() - held.keys())
        self._reported, self._paths = held, {source.path for source in held}
        self._names = {os.fsdecode(path.rpartition(b"/")[2]) for path in self._paths}
        return report

    def _review(self, build: _Build) -> None:
        """Allows for what the factory itself has written, such as a download or a cache."""
        for source in build.noted:
            with suppress(OSError):
                if build.began <= os.stat(source.path).st_ctime_ns <= time.time_ns():
                    self._news.made[source.path] = version = source_version(source.path, source.kind)
                    for held in (self._held.get((source.owner, part), {}) for part in ("reads", "unseen")):
                        if source in held and (held[source] == MISSING or source.kind == "folder"):
                            held[source] = version

    # What the hooks see

    def importing(self, name: Any, is_module: bool, frame: FrameType) -> None:
        if not is_module:
            self.reading(name, "file", next(filterfalse(_is_searcher, _frames(frame)), frame))
            return
        with suppress(*_BAD_NAME):
            if self._was_written(path := _absolute(name)):  # code that a task has generated
                self._fixed.discard(path)
                self._note_data(path)
                return
            self._fixed.add(path)
            self._held.get((MODULES, "reads"), {}).pop(source := Source(MODULES, path, "file"), None)
            self._hold(source, "reads")

    def reading(self, name: Any, kind: SourceKind, frame: FrameType) -> None:
        if _is_searcher(frame):
            return
        with suppress(*_BAD_NAME):
            if (owner := self._reader(frame)) == CALLS:
                self._read_in_call(name, kind, frame)
            elif self._was_written(path := _absolute(name)):
                self._note_data(path)
            else:
                self._hold(Source(owner, path, kind), "reads")

    def writing(self, name: Any, is_whole: bool) -> None:
        if self._build is None:
            self._just_written.append(name)
            # Most writes are ruled out by the names of the file and its folder, with no path to work out.
            parts = (name if type(name) is str else str(name)).rsplit("/", 2)[-2:]
            if len(parts) == 2 and parts[0] != "." and self._names.isdisjoint(parts):
                return
        with suppress(*_BAD_NAME):
            path = _absolute(name)
            if self._build is None:
                for each in self._paths.intersection((path, os.path.dirname(path))):
                    self._note_data(each)
            elif is_whole:  # it counts again once the factory reads it
                for group in product((self._build.owner, MODULES), ("reads", "unseen")):
                    self._held.get(group, {}).pop(Source(group[0], path, "file"), None)
            else:
                self._note_data(path)

    def opening_database(self, name: Any) -> None:
        with suppress(*_BAD_NAME):
            if (path := _absolute(name)) not in self._databases and (self._build is not None or path in self._paths):
                _remember(self._databases, path)
                self._news.changing.add(path)
                self.has_news = True

    def opening_model(self, name: Any, session: object, frame: FrameType) -> None:
        owner = self._reader(frame)
        part: Hashable = "reads"
        if owner == CALLS:
            part = number = next(self._sessions)
            weakref.finalize(session, self._session_freed, number)
        with suppress(*_BAD_NAME):
            model = os.fsdecode(name)
            for file in _files_of(model, source_version(_absolute(model), "file")):
                if not self._was_written(path := _absolute(file)):
                    self._fixed.add(path)
                    self._hold(Source(owner, path, "file"), part)

    def _session_freed(self, number: int) -> None:
        self._freed.append(number)
        self.has_news = True

    def _looking_at(self, name: Any, frame: FrameType) -> None:
        """Notes a file that a factory looks for: optional settings, or weights that it then gives to native code."""
        while frame.f_globals.get("__name__") in _PATH_MODULES and frame.f_back is not None:
            frame = frame.f_back
        if self._build is not None and not _is_searcher(frame):
            with suppress(*_BAD_NAME):
                if (path := _absolute(name)).endswith(_MODEL_SUFFIXES) or not os.path.lexists(path):
                    owner = self._reader(frame)
                    if len(self._held.get((owner, "unseen"), ())) < _MOST_REMEMBERED:
                        self._hold(Source(owner, path, "file"), "unseen")

    # The rules

    def _read_in_call(self, name: Any, kind: SourceKind, frame: FrameType) -> None:
        is_source = kind == "link" or os.fsencode(name).endswith(_WEIGHTS_SUFFIXES)
        if not (is_source or self._is_shared):
            return
        source = Source(CALLS if is_source else INPUTS, path := _absolute(name), kind)
        held = self._held.setdefault((self.called, source.owner), {})
        if source in held:
            if path not in self._data and held[source] != source_version(path, kind):
                self._note_data(path)  # the program follows its changes by itself
        elif len(held) < _MOST_FILES and not (self._is_ignored(path) or self._was_written(path)):  # noqa: SIM102
            if not _is_argument(path, frame) and (version := source_version(path, kind)) != MISSING:
                held[source], self.has_news = version, True

    def _was_written(self, path: bytes) -> bool:
        """Whether a recent call in this worker has written the file."""
        while self._just_written:
            with suppress(IndexError, *_BAD_NAME):
                _remember(self._written, _absolute(self._just_written.popleft()))
        return path in self._written

    def _reader(self, running: FrameType | None) -> str:
        """The owner of what the running code reads: a module being imported, a resident being built, or a call."""
        while running is not None and (namespace := running.f_globals).get("__name__") != "gpupool.worker.residents":
            if running.f_code.co_name == "<module>" and getattr(namespace.get("__spec__"), "name", "") in sys.modules:
                return MODULES
            running = running.f_back
        return CALLS if self._build is None else self._build.owner

    def _hold(self, source: Source, part: Hashable) -> None:
        versions = self._held.setdefault((source.owner, part), {})
        if source not in versions and not self._is_ignored(source.path):
            versions[source], self.has_news = source_version(source.path, source.kind), True
            if self._build is not None:
                self._build.noted.append(source)

    def _note_data(self, path: bytes) -> None:
        if path not in self._fixed and path not in self._data:
            _remember(self._data, path)
            self._news.data.add(path)
            self.has_news = True

    def _is_ignored(self, path: bytes) -> bool:
        return path.startswith(_NOT_SOURCES) or (path.startswith(self._standard_library) and b"-packages/" not in path)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from `frame` outwards, up to where this worker called the user's code."""
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("gpupool.worker."):
        yield frame
        frame = frame.f_back


def _is_argument(path: bytes, frame: FrameType) -> bool:
    """Whether the task or method that is running was given this path."""
    *_, call = frame, *_frames(frame)
    code, variables = call.f_code, call.f_locals
    arguments = map(variables.get, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return any(issubclass(type(each), str | os.PathLike) and _absolute(each) == path for each in arguments)


@functools.lru_cache(64)
def _files_of(model: str, version: str) -> list[str]:
    """A model's file and its external data. It is cached by `version`, as finding those takes a pass over the model."""
    return [model, *(os.path.join(os.path.dirname(model), name) for name in external_data_names(model))]


def _leaves(arguments: list[object]) -> Iterator[object]:
    """The arguments, then the members of those that are collections or settings objects, and so on."""
    unseen = deque(arguments)
    while unseen:
        yield (value := unseen.popleft())
        if not issubclass(type(value), type | ModuleType | FunctionType):
            unseen += gc.get_referents(value)[:_MOST_FILES]


def _is_searcher(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _SEARCHERS


def _absolute(name: Any) -> bytes:
    return os.path.abspath(os.fsencode(name))


def _remember(recent: set[Any], member: object) -> None:
    """Adds to a set of bounded size, which starts afresh when it is full."""
    if len(recent) >= _MOST_REMEMBERED:
        recent.clear()
    recent.add(member)

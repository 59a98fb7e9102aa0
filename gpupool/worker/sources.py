"""Records the modules and model files that a shared pool's worker reads, so that a change can be noticed."""

import gc
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gpupool.model.files import external_data_names
from gpupool.protocol.host import file_version
from gpupool.protocol.messages import ARGV

_NOT_SOURCES = (b"/proc/", b"/sys/", b"/dev/")
_EVENTS = {"exec", "import", "open", "os.listdir", "os.scandir"}
_SEARCHERS = {"importlib", "_frozen_importlib_external", "pkgutil", "pkg_resources", "gpupool"}  # for modules
_MODEL_SUFFIXES = tuple(b".onnx .ort _data .data .safetensors .bin .pt .pth .gguf .engine .model .json .yaml".split())
_FILES_PER_FOLDER = 256


class SourceTracker:
    def __init__(self) -> None:
        self._stamps: dict[bytes, str | None] = {}
        self._unreported: dict[bytes, str | None] = {}
        self._is_building = False
        self._listed: set[bytes] = set()
        self._standard_library = os.fsencode(sysconfig.get_path("stdlib"))
        # A hook sees each file at the moment it is read. Looking afterwards would miss a change in between.
        sys.addaudithook(self._audit)

    def take_report(self) -> dict[bytes, str | None]:
        report, self._unreported = self._unreported, {}
        return report

    def watch_argv(self) -> None:
        """Two programs that differ only in their arguments share a pool, unless its workers have read those."""

        def noted(method: Any) -> Any:
            def note(*args: Any) -> Any:
                if ARGV not in self._stamps and args[1:] != (0,):
                    self._stamps[ARGV] = self._unreported[ARGV] = "read"
                return method(*args)

            return note

        readers = {name: noted(getattr(list, name)) for name in ("__getitem__", "__iter__", "__contains__", "__len__")}
        sys.argv = type("list", (list,), readers)(sys.argv)

    def record_arguments(self, arguments: Iterable[object]) -> None:
        """Native code opens files unseen, so a path among a factory's arguments counts as read."""
        for argument in arguments:
            if isinstance(argument, str | os.PathLike) and 0 < len(name := os.fsencode(argument)) < 4096:
                if not os.path.isdir(name):
                    self._record(name)
                with suppress(OSError, ValueError):
                    # Not all of a folder's files: a log may happen to lie beside the model.
                    for entry in [each for each in os.listdir(name) if each.endswith(_MODEL_SUFFIXES)][
                        :_FILES_PER_FOLDER
                    ]:
                        self._record(os.path.join(name, entry))

    @contextmanager
    def building(self) -> Iterator[None]:
        was_building, self._is_building = self._is_building, True
        try:
            yield
        finally:
            self._is_building = was_building
        while self._listed:  # only now, as the factory may have added its own cache
            self._record(self._listed.pop())
        for model in _session_models():
            self._record(model)
            with suppress(OSError):
                for weights in external_data_names(model):
                    self._record(os.path.join(os.path.dirname(model), weights))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event == "exec":
            if getattr(arguments[0], "co_filename", "").endswith(".py"):
                self._record(arguments[0].co_filename)
        elif event == "import":
            if arguments[1]:
                self._record(arguments[1])
        elif not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        elif event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                self._withdraw(arguments[0])
            elif self._is_building and not os.fsencode(arguments[0]).endswith(b".pyc") and os.path.isfile(arguments[0]):
                self._record(arguments[0])
        elif self._is_building and sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _SEARCHERS:
            self._listed.add(_absolute(arguments[0]))  # as when it looks for the latest checkpoint

    def _record(self, name: Any) -> None:
        path = _absolute(name)
        is_standard = path.startswith(self._standard_library) and b"-packages/" not in path
        if path in self._stamps or is_standard or path.startswith(_NOT_SOURCES):
            return
        if stamp := file_version(path):
            self._stamps[path] = self._unreported[path] = stamp

    def _withdraw(self, name: Any) -> None:
        """A file that the worker itself writes, such as a log or a cache, is no source."""
        path = _absolute(name)
        if self._stamps.get(path) or self._is_building:
            self._stamps[path] = self._unreported[path] = None


def _absolute(name: Any) -> bytes:
    try:
        return os.path.abspath(os.fsencode(name))
    except (OSError, ValueError):  # an audit hook that raises would fail the user's own call
        return b""


def _session_models() -> list[str]:
    """The model files of every ONNX Runtime session here, those that libraries have built included."""
    kind = getattr(sys.modules.get("onnxruntime"), "InferenceSession", None)
    sessions = [each for each in gc.get_objects() if issubclass(type(each), kind)] if kind else []
    return [path for session in sessions if (path := getattr(session, "_model_path", None))]

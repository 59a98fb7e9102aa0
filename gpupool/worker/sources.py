"""Records the modules and model files that a shared pool's worker reads, so that a change can be noticed."""

import gc
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from gpupool.wire.modelfiles import external_data_names
from gpupool.wire.stamps import file_stamp

_NOT_SOURCES = (b"/proc/", b"/sys/", b"/dev/")
_FILES_PER_FOLDER = 256


class SourceTracker:
    def __init__(self) -> None:
        self._stamps: dict[bytes, str | None] = {}
        self._unreported: dict[bytes, str | None] = {}
        self._is_building = False
        self._standard_library = os.fsencode(sysconfig.get_path("stdlib"))
        # A hook sees each file at the moment it is read. Looking afterwards would miss a change in between.
        sys.addaudithook(self._audit)

    def take_report(self) -> dict[bytes, str | None]:
        report, self._unreported = self._unreported, {}
        return report

    @contextmanager
    def building(self, arguments: Iterable[object]) -> Iterator[None]:
        """Native code opens files unseen, so paths among the arguments and in any session count too."""
        for argument in arguments:
            if isinstance(argument, str | os.PathLike) and 0 < len(name := os.fsencode(argument)) < 4096:
                self._record(name)
                with suppress(OSError, ValueError), os.scandir(name) as entries:
                    for entry in islice(entries, _FILES_PER_FOLDER):
                        self._record(entry.path)
        was_building, self._is_building = self._is_building, True
        try:
            yield
        finally:
            self._is_building = was_building
        for model in _session_models():
            self._record(model)
            with suppress(OSError):
                for weights in external_data_names(model):
                    self._record(os.path.join(os.path.dirname(model), weights))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                self._withdraw(arguments[0])
            elif self._is_building and not os.fsencode(arguments[0]).endswith(b".pyc"):
                self._record(arguments[0])
        elif event == "exec":
            self._record(getattr(arguments[0], "co_filename", ""))
        elif event == "import" and arguments[1]:
            self._record(arguments[1])

    def _record(self, name: Any) -> None:
        path = _absolute(name)
        is_standard = path.startswith(self._standard_library) and b"-packages/" not in path
        if path in self._stamps or is_standard or path.startswith(_NOT_SOURCES):
            return
        if stamp := file_stamp(path):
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

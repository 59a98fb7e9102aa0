"""Lets a session outlive its files.

- `KeptModels`: the coordinator keeps each session's files open, and lends them to a new worker that finds one deleted.
- `HeldModel`: each session also holds its own files open. So a freed session comes back in the same version, even if
  other files have been renamed into their place. Only a file that is overwritten in place is lost.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from gpupool.errors import StartupError
from gpupool.model.files import model_files
from gpupool.protocol import control
from gpupool.protocol.files import source_version
from gpupool.protocol.messages import WorkerSetup
from gpupool.worker.sources import SourceTracker

T = TypeVar("T")


class KeptModels:
    """Finds the model of each session that a factory builds."""

    def __init__(self, setup: WorkerSetup, sources: SourceTracker) -> None:
        self._setup = setup
        self._sources = sources
        self._keys: dict[bytes, int] = {}  # by path: the coordinator's number for each file that it keeps
        self._files_of_build: list[bytes] | None = None  # the running factory's model files; None during a call

    @contextmanager
    def building(self, keys: dict[bytes, int]) -> Iterator[list[bytes]]:
        """Gives a list, which gathers the files of the sessions that are built inside the block."""
        self._keys, self._files_of_build = keys, []
        try:
            yield self._files_of_build
        finally:
            self._keys, self._files_of_build = {}, None

    @contextmanager
    def readable(self, model: str) -> Iterator[str]:
        """Gives a path from which the model can be read during the block: its own, unless a file has been deleted."""
        with ExitStack() as stack:
            found_at = model if os.path.isfile(model) else self._fetch(model, stack)
            if found_at is not None and self._files_of_build is not None:
                paths = model_files(model, found_at=found_at)
                self._files_of_build += map(os.fsencode, paths)
                if not all(map(os.path.exists, paths)):
                    found = {path: kept for path in paths if (kept := self._fetch(path, stack))}
                    # The model must be the kept one too, or a newer model would be given an older one's weights.
                    if len(found) == len(paths) and os.path.samefile(found_at, found[model]):
                        for path, kept in found.items():
                            self._sources.note_kept(path, kept)
                        model = _restore(model, found, stack)
            yield model

    def _fetch(self, path: str, stack: ExitStack) -> str | None:
        """Returns where a kept file can be read until the stack closes, or None if the coordinator has none."""
        with suppress(KeyError, ConnectionError):
            fd = control.fetch(self._setup.address, self._setup.peer, self._keys[os.fsencode(path)])
            stack.callback(os.close, fd)
            return f"/proc/self/fd/{fd}"
        return None


class HeldModel:
    """Holds a model's files open, in the versions that they have when it is made."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._found: dict[str, str] = {}  # by path: the descriptor's own path, which outlasts a deletion or a rename
        for path in filter(os.path.isfile, model_files(model)):
            fd = os.open(path, os.O_PATH)
            weakref.finalize(self, os.close, fd)
            self._found[path] = f"/proc/self/fd/{fd}"
        self._versions = {path: _version(path, held) for path, held in self._found.items()}

    def overwritten(self) -> list[str]:
        """The files that have been changed in place, so that the held version no longer exists."""
        return [path for path, held in self._found.items() if _version(path, held) != self._versions[path]]

    def is_in_place(self) -> bool:
        """Whether each path still leads to the held version."""
        return all(_version(path, path) == version for path, version in self._versions.items())

    def load(self, build: Callable[[str], T]) -> T:
        """Calls `build` with a path to the held versions. They are checked again after it, as they may change."""
        if self.is_in_place():
            built = build(self._model)
            if self.is_in_place():
                return built
            del built
        if not self.overwritten():
            with ExitStack() as stack:
                built = build(_restore(self._model, self._found, stack))
            if not self.overwritten():
                return built
        raise StartupError(
            f"{self.overwritten()[0]} was overwritten while its session was freed, so the version that the pool serves "
            "is gone. Call reload() to serve the new one. A new file that is renamed into place does no such harm."
        )


def _version(path: str, found_at: str) -> str:
    return source_version(os.fsencode(path), "file", os.fsencode(found_at))


def _restore(model: str, found: dict[str, str], stack: ExitStack) -> str:
    """Returns a path to a model whose files are `found` elsewhere. The path works until the stack closes."""
    if len(found) == 1 and not model.endswith(".ort"):
        return found[model]
    # ONNX Runtime wants external data in real files beside the model, and knows its own format by the ending.
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpupool-"))
    for path, kept in found.items():
        copy = os.path.join(folder, os.path.relpath(path, os.path.dirname(model)))
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        shutil.copyfile(kept, copy)
    return os.path.join(folder, os.path.basename(model))

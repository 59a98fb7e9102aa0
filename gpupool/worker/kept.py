"""Lets a session outlive its files. The coordinator keeps them open for a worker that finds one deleted."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpupool.context import WorkerContext
from gpupool.model.files import model_files
from gpupool.protocol import control
from gpupool.worker.sources import SourceTracker


class KeptModels:
    """Finds the model of each session that a factory builds."""

    def __init__(self, worker: WorkerContext, sources: SourceTracker) -> None:
        self._worker = worker
        self._sources = sources
        self._keys: dict[bytes, int] = {}  # as in `Build`
        self._files_of_build: list[bytes] | None = None  # by the running factory; None during a call

    @contextmanager
    def building(self, keys: dict[bytes, int]) -> Iterator[list[bytes]]:
        """Gives a list, which gathers the files of the sessions that are built inside the block."""
        outer = self._keys, self._files_of_build
        self._keys, self._files_of_build = keys, []
        try:
            yield self._files_of_build
        finally:
            self._keys, self._files_of_build = outer

    @contextmanager
    def readable(self, model: str) -> Iterator[str]:
        """Gives a path from which the model can be read during the block: its own, unless a file has been deleted."""
        with ExitStack() as stack:
            own = model if os.path.isfile(model) else self._fetch(model, stack)
            if own is not None and self._files_of_build is not None:
                paths = model_files(model, found_at=own)
                self._files_of_build += map(os.fsencode, paths)
                if not all(map(os.path.exists, paths)):
                    found = {path: kept for path in paths if (kept := self._fetch(path, stack))}
                    # A newer model must not be given an older one's weights.
                    if len(found) == len(paths) and os.path.samefile(own, found[model]):
                        model = self._restore(model, found, stack)
            yield model

    def _fetch(self, path: str, stack: ExitStack) -> str | None:
        """Returns where a kept file can be read until the stack closes, or None if the coordinator has none."""
        with suppress(KeyError, ConnectionError):
            fd = control.fetch(self._worker.address, self._worker.peer, self._keys[os.fsencode(path)])
            stack.callback(os.close, fd)
            return f"/proc/self/fd/{fd}"
        return None

    def _restore(self, model: str, found: dict[str, str], stack: ExitStack) -> str:
        for path, kept in found.items():
            self._sources.note_kept(path, kept)
        if len(found) == 1 and not model.endswith(".ort"):
            return found[model]
        # ONNX Runtime wants external data in real files beside the model, and knows its own format by the ending.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpupool-"))
        for path, kept in found.items():
            copy = os.path.join(folder, os.path.relpath(path, os.path.dirname(model)))
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copyfile(kept, copy)
        return os.path.join(folder, os.path.basename(model))

"""Keeps a shared pool from serving old code or weights to a new caller, and from mixing versions."""

from collections.abc import Collection

from gpupool.coordinator.state import Stage, Worker
from gpupool.wire.messages import CheckSources
from gpupool.wire.stamps import file_stamp, locate


def is_current(workers: Collection[Worker], check: CheckSources) -> bool:
    """Whether the workers have what the caller would load itself."""
    stamps = {pair for worker in workers if worker.stage is Stage.UP for pair in worker.stamps.items()}
    return all(file_stamp(path) == stamp for path, stamp in stamps) and all(
        locate(kind, name) == found for kind, name, found in check.sources
    )


class Versions:
    def __init__(self) -> None:
        self._latest: dict[bytes, str] = {}

    def record(self, worker: Worker, stamps: dict[bytes, str | None]) -> bytes | None:
        """Returns a file that this worker has read in another version than the last worker did."""
        changed = None
        for path, stamp in stamps.items():
            if stamp is None:
                worker.stamps.pop(path, None)
                self._latest.pop(path, None)
            else:
                changed = path if self._latest.get(path, stamp) != stamp else changed
                worker.stamps[path] = self._latest[path] = stamp
        return changed

"""Keeps a shared pool from serving old code or weights to a new caller, and from mixing versions."""

from collections.abc import Collection

from gpupool.coordinator.state import Stage, Worker
from gpupool.wire.messages import ARGV, CheckSources
from gpupool.wire.stamps import file_stamp, locate


def find_difference(workers: Collection[Worker], argv: list[bytes], check: CheckSources) -> bytes | None:
    """Something that the workers have otherwise than the caller would load it itself."""
    for kind, name, found in check.sources:
        if locate(kind, name) != found:
            return name
    if argv[1:] != check.argv[1:] and any(ARGV in worker.stamps for worker in workers):
        return ARGV
    older = [worker for worker in workers if worker.stage is Stage.UP and worker.born < check.since]
    stamps = {pair for worker in older for pair in worker.stamps.items() if pair[0] != ARGV}
    return next((path for path, stamp in stamps if file_stamp(path) != stamp), None)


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

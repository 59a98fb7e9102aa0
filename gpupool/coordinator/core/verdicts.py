"""Gathers what the workers' checks of batching have found, so that one worker's finding holds for all."""

from collections.abc import Mapping

from gpupool.coordinator.core.state import Command, Send, Worker
from gpupool.protocol.messages import Verdict


class Verdicts:
    def __init__(self, workers: Mapping[int, Worker], outbox: list[Command]) -> None:
        self._workers = workers
        self._outbox = outbox
        self._known: dict[int, dict[int, Verdict]] = {}  # by resident and generation, as a reload may mend a model
        # The residents that gave answers in a way that was then refuted. None stands for sessions inside others.
        self.failed: set[int | None] = set()

    def note(self, worker: Worker, verdict: Verdict) -> None:
        if (resident := verdict.resident) is not None:
            known = self._known.setdefault(resident, {}).setdefault(worker.generation, Verdict(resident))
            is_news = bool(verdict.refuted.keys() - known.refuted.keys())
            known.used, known.refuted = known.used | verdict.used, verdict.refuted | known.refuted
            verdict = known
            for other in self._workers.values():
                if is_news and other.generation == worker.generation:
                    self.tell(other, resident)
        if not verdict.used.isdisjoint(verdict.refuted):
            self.failed.add(resident)

    def tell(self, worker: Worker, resident: int) -> None:
        """Lets a worker know what has been refuted, if anything has."""
        known = self._known.get(resident, {}).get(worker.generation)
        if known is not None and known.refuted:
            self._outbox.append(Send(worker.peer, Verdict(resident, refuted=known.refuted)))

    def forget(self, resident: int) -> None:
        self._known.pop(resident, None)

"""Knows who may still read each segment, so that slots are reused and segments dropped exactly on time."""

from collections import Counter

from gpupool.coordinator.state import Caller, Command, Discard, Send, Worker
from gpupool.wire.messages import Release


class Ledger:
    def __init__(self, outbox: list[Command]) -> None:
        self._outbox = outbox
        self._loans: dict[int, dict[int, int]] = {}  # caller -> loan -> the worker that lent
        self._lent: Counter[int] = Counter()
        self._dead_lenders: set[int] = set()

    def lend(self, worker: Worker, caller: Caller, loan: int) -> None:
        self._loans.setdefault(caller.peer, {})[loan] = worker.peer
        self._lent[worker.peer] += 1
        if caller.gone:
            self.caller_gone(caller)

    def release(self, caller: Caller, loan: int) -> None:
        lender = self._loans.get(caller.peer, {}).pop(loan, None)
        if lender is None:
            return
        self._lent[lender] -= 1
        if lender not in self._dead_lenders:
            self._outbox.append(Send(lender, Release(loan)))
        elif not self._lent[lender]:
            self._discard(lender)

    def caller_gone(self, caller: Caller) -> None:
        for loan in list(self._loans.get(caller.peer, ())):
            self.release(caller, loan)
        self._loans.pop(caller.peer, None)

    def worker_gone(self, worker: Worker) -> None:
        """Its segment outlives it until its last reply has been read."""
        self._dead_lenders.add(worker.peer)
        if not self._lent[worker.peer]:
            self._discard(worker.peer)

    def _discard(self, lender: int) -> None:
        self._dead_lenders.remove(lender)
        del self._lent[lender]
        self._outbox.append(Discard(lender))

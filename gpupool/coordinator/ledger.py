"""Knows who may still read each segment, so that slots are reused and segments dropped exactly on time."""

from collections import Counter
from collections.abc import Iterable

from gpupool.coordinator.state import Caller, Command, Discard, Send, Worker
from gpupool.wire.messages import Release


class Ledger:
    def __init__(self, outbox: list[Command]) -> None:
        self._outbox = outbox
        self._loans: dict[int, dict[int, int]] = {}  # caller -> loan -> the worker that lent
        self._lent: Counter[int] = Counter()
        self._dead_lenders: set[int] = set()
        self.untold: dict[int, list[int]] = {}  # released loans, by the worker that has yet to hear

    def lend(self, worker: Worker, caller: Caller, loan: int) -> None:
        self._loans.setdefault(caller.peer, {})[loan] = worker.peer
        self._lent[worker.peer] += 1
        if caller.gone:
            self.caller_gone(caller)

    def release(self, caller: Caller, loans: Iterable[int]) -> None:
        for loan in loans:
            lender = self._loans.get(caller.peer, {}).pop(loan, None)
            if lender is not None:
                self._lent[lender] -= 1
                if lender not in self._dead_lenders:
                    self.untold.setdefault(lender, []).append(loan)
                elif not self._lent[lender]:
                    self._discard(lender)

    def tell_lenders(self) -> None:
        while self.untold:
            lender, loans = self.untold.popitem()
            self._outbox.append(Send(lender, Release(loans)))

    def caller_gone(self, caller: Caller) -> None:
        self.release(caller, list(self._loans.get(caller.peer, ())))
        self._loans.pop(caller.peer, None)

    def worker_gone(self, worker: Worker) -> None:
        """Its segment outlives it until its last reply has been read."""
        self._dead_lenders.add(worker.peer)
        self.untold.pop(worker.peer, None)
        if not self._lent[worker.peer]:
            self._discard(worker.peer)

    def _discard(self, lender: int) -> None:
        self._dead_lenders.remove(lender)
        del self._lent[lender]
        self._outbox.append(Discard(lender))

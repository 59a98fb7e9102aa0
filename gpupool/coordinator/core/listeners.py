"""Lets every worker know which log records each caller wants, and passes those on. It does no I/O."""

from collections.abc import Mapping

from gpupool.coordinator.core.state import Caller, Command, Send, Stage, Worker
from gpupool.protocol import messages as m


class Listeners:
    def __init__(self, callers: Mapping[int, Caller], workers: Mapping[int, Worker], outbox: list[Command]) -> None:
        self._callers = callers
        self._workers = workers
        self._outbox = outbox
        self._known: dict[int, m.Listener] = {}

    def note(self, caller: Caller, listener: m.Listener | None) -> None:
        """None is for a caller that has left."""
        if self._known.get(caller.peer) == listener or caller.is_observer:
            return
        if listener is None:
            del self._known[caller.peer]
        else:
            self._known[caller.peer] = listener
        for worker in self._workers.values():
            if worker.stage is not Stage.STARTING:
                self.tell(worker)

    def tell(self, worker: Worker) -> None:
        self._outbox.append(Send(worker.peer, m.Listeners(dict(sorted(self._known.items())))))

    def pass_on(self, log: m.Log) -> None:
        if log.caller in self._callers:
            self._outbox.append(Send(log.caller, log))

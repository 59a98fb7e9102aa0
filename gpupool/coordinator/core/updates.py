"""Changes one resident in the workers that have it: by a broadcast, or by building it again. It does no I/O.

Updates take turns, and each holds in every worker or in none:

- A worker that has yet to take an update on serves nothing, so no call gets the old state after another got the new.
- If a broadcast fails anywhere, the workers in which it succeeded are replaced.
- A rebuild goes through the workers one at a time, while the others serve. Each builds a candidate beside the old
  object, and only when all have one do they switch.
- A new worker, and a candidate, repeats the last broadcast of each method before it serves.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from gpupool.coordinator.core.residents import UNLOADED, Request, Residents
from gpupool.coordinator.core.state import Command, Discard, Stage, Worker
from gpupool.protocol import messages as m


@dataclass(eq=False, slots=True)
class _Broadcast:
    asker: Request
    resident: int
    method: str
    order: m.Apply
    results: dict[tuple[int, int], bytes] = field(default_factory=dict)  # by generation and seat
    failure: m.Failure | None = None


@dataclass(eq=False, slots=True)
class _Rebuild:
    asker: Request
    resident: int
    unbuilt: list[Worker] | None = None  # those that hold the old version and no candidate; None until its turn
    candidates: dict[Worker, m.Updated] = field(default_factory=dict)
    is_switching: bool = False
    failure: m.Failure | None = None


class Updates:
    def __init__(
        self,
        workers: Mapping[int, Worker],
        residents: Residents,
        outbox: list[Command],
        retire: Callable[[Worker, str], None],
        on_rebuilt: Callable[[int], None],
    ) -> None:
        self._workers = workers
        self._residents = residents
        self._outbox = outbox
        self._retire = retire
        self._on_rebuilt = on_rebuilt
        self._waiting: deque[_Broadcast | _Rebuild] = deque()  # the first is under way
        self._last: dict[tuple[int, str], m.Apply] = {}  # by resident and method, the oldest first

    @property
    def are_pending(self) -> bool:
        return bool(self._waiting)

    @property
    def is_switching(self) -> bool:
        """Workers differ in their files for now, but only those with the new ones serve."""
        return bool(self._waiting) and isinstance(job := self._waiting[0], _Rebuild) and job.is_switching

    # Events

    def broadcast(self, asker: Request, request: m.Broadcast, origin: int) -> None:
        order = m.Apply(request.resident, request.recipe, origin)
        self._waiting.append(_Broadcast(asker, request.resident, request.method, order))

    def rebuild(self, asker: Request, key: int) -> None:
        self._waiting.append(_Rebuild(asker, key))

    def ended(self, worker: Worker, report: m.Updated) -> bool:
        """Takes the outcome of the worker's chore. False if the worker cannot be brought up to date."""
        chore, worker.update = worker.update, None
        job = self._waiting[0] if self._waiting else None
        if isinstance(chore, m.Apply):
            if report.failure is None:
                worker.broadcasts.add(chore.recipe)
            if not isinstance(job, _Broadcast) or job.order is not chore:
                return report.failure is None or chore not in self._last.values()
            job.failure = job.failure or report.failure
            job.results[worker.generation, worker.index] = report.value
            self._residents.all[job.resident].broadcast_needs.setdefault(chore.recipe, set()).update(report.needs)
        elif isinstance(chore, m.Rebuild) and isinstance(job, _Rebuild):
            job.failure = job.failure or report.failure
            if report.failure is None:
                job.candidates[worker] = report
                self._residents.all[job.resident].needs |= report.needs
        elif isinstance(chore, m.Switch) and isinstance(job, _Rebuild):
            built = job.candidates.pop(worker)
            if chore.to_candidate and report.failure is None:
                worker.overlaps[job.resident] = built.overlaps
                self._residents.all[job.resident].descriptions[worker.generation] = built.value
        return True

    # Decisions

    def is_up_to_date(self, worker: Worker) -> bool:
        return not any(self._lacking(worker))

    def next_chore(self, worker: Worker) -> m.Apply | m.Rebuild | m.Switch | None:
        if worker.stage is not Stage.UP:
            return None
        job = self._waiting[0] if self._waiting else None
        if (lacking := next(self._lacking(worker), None)) or job is None or job.resident not in worker.built:
            return lacking
        if isinstance(job, _Broadcast):
            return None if job.failure or job.order.recipe in worker.broadcasts else job.order
        if worker in job.candidates and (job.is_switching or job.failure):
            pins = [pin for pin in worker.pins if pin.resident == job.resident and not pin.is_stream]
            return m.Switch(job.resident, job.is_switching, [(pin.caller.peer, pin.key) for pin in pins])
        if job.unbuilt and job.unbuilt[0] is worker and worker not in job.candidates and not job.failure:
            return m.Rebuild(job.resident, [order for order in self._last.values() if order.resident == job.resident])
        return None

    def begin(self, worker: Worker, chore: m.Apply | m.Rebuild | m.Switch) -> None:
        worker.update = chore
        if isinstance(chore, m.Switch) and chore.to_candidate:
            for pin in worker.pins:
                pin.has_old_version |= (pin.caller.peer, pin.key) in chore.pins

    def settle(self, seats: Collection[int], generation: int, refusal: m.Failure | None) -> bool:
        """Moves the first update on. `refusal` is why no worker could. Returns whether any state changed."""
        for name in [name for name in self._last if name[0] not in self._residents.all]:
            self._forget(self._last.pop(name))
        if not self._waiting:
            return False
        job = self._waiting[0]
        if not self.is_switching:
            job.failure = job.failure or refusal or (None if self._residents.is_usable(job.resident) else UNLOADED)
        if isinstance(job, _Rebuild):
            return self._settle_rebuild(job)
        return self._settle_broadcast(job, [(generation, seat) for seat in sorted(seats)])

    def _lacking(self, worker: Worker) -> Iterator[m.Apply]:
        for order in self._last.values():
            if order.resident in worker.built and order.recipe not in worker.broadcasts:
                yield order

    def _settle_broadcast(self, job: _Broadcast, places: list[tuple[int, int]]) -> bool:
        workers = self._workers.values()
        if job.failure is not None:
            changed = [worker for worker in workers if job.order.recipe in worker.broadcasts]
            for worker in changed:
                worker.broadcasts.remove(job.order.recipe)
                self._retire(worker, "it has taken on a broadcast that failed elsewhere")
            if any(worker.update is job.order for worker in workers):
                return bool(changed)
            self._forget(job.order)
            self._outbox.append(job.asker.answer(failure=job.failure))
        elif job.results.keys() >= set(places):
            if earlier := self._last.pop((job.resident, job.method), None):
                self._forget(earlier)
            self._last[job.resident, job.method] = job.order
            self._outbox.append(job.asker.answer(m.pack([job.results[place] for place in places])))
        else:
            return False
        self._waiting.popleft()
        return True

    def _settle_rebuild(self, job: _Rebuild) -> bool:
        key, workers, before = job.resident, self._workers.values(), job.unbuilt
        holders = [worker for worker in workers if worker.stage is Stage.UP and key in (worker.chore, *worker.built)]
        if before is None and job.failure is None:
            job.failure = self._objection(key)
        # A worker that builds the resident from now on reads the new files by itself.
        job.unbuilt = [worker for worker in (holders if before is None else before) if worker in holders]
        job.unbuilt = [worker for worker in job.unbuilt if worker not in job.candidates]
        if job.unbuilt != before:
            return True
        if not job.is_switching and job.failure is None:
            job.is_switching = not job.unbuilt and any(worker.was_ready for worker in holders)
            return job.is_switching
        if any(isinstance(worker.update, m.Rebuild | m.Switch) for worker in workers):
            return False
        if any(worker in job.candidates for worker in holders):
            return False
        self._waiting.popleft()
        if job.is_switching:
            self._on_rebuilt(key)
        self._outbox.append(job.asker.answer(failure=None if job.is_switching else job.failure))
        return True

    def _objection(self, key: int) -> m.Failure | None:
        users = [other.name for other in self._residents.all.values() if other.holds_on_to(key)]
        if not users:
            return None
        name = self._residents.all[key].name
        return m.Failure(
            "invalid", f"{users[0]} holds on to {name}, and would keep its old version. Reload the whole pool instead."
        )

    def _forget(self, order: m.Apply) -> None:
        self._outbox.append(Discard(order.recipe))
        if resident := self._residents.all.get(order.resident):
            resident.broadcast_needs.pop(order.recipe, None)
        for worker in self._workers.values():
            worker.broadcasts.discard(order.recipe)

"""Changes one resident in the workers that have it: by a broadcast, or by building it again.

Updates take turns, and each holds in every worker or in none:

- A worker that has yet to take an update on serves nothing, so no call gets the old state after another got the new.
- If a broadcast fails anywhere, the workers in which its method began are replaced.
- A rebuild goes through the workers one at a time, while the others serve. Each builds a candidate beside the old
  object, and only when all have one do they switch. Each then reports its new files, and the rebuild ends with the
  last report: until then, versions.py would take the workers that have yet to report for outdated.
- A new worker, and a candidate, repeats the last broadcast of each method before it serves.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from gpupool.coordinator.core.residents import AT_ONCE, Asker, Residents
from gpupool.coordinator.core.state import UP, Discard, PoolState, Worker
from gpupool.protocol import messages as m


class _Broadcast(Struct, eq=False):
    """A broadcast that has not been answered."""

    asker: Asker
    resident: int
    method: str
    order: m.Apply  # what each worker is sent
    results: dict[tuple[int, int], bytes] = {}  # by generation and seat
    failure: m.Failure | None = None  # the first that any worker had


class _Rebuild(Struct, eq=False):
    """A reload of one resident that has not been answered."""

    asker: Asker
    resident: int
    unbuilt: list[Worker] | None = None  # those that hold the old version and no candidate; None until its turn
    candidates: dict[Worker, m.ChoreDone] = {}  # the reports of the workers that have built one and have yet to switch
    is_switching: bool = False  # every worker has its candidate, so the rebuild can no longer fail
    failure: m.Failure | None = None


class Updates:
    """The queue of broadcasts and rebuilds."""

    def __init__(
        self,
        pool: PoolState,
        residents: Residents,
        retire: Callable[[Worker, str], None],
        on_rebuilt: Callable[[int], None],
    ) -> None:
        self._workers = pool.workers
        self._residents = residents
        self._outbox = pool.outbox
        self._retire = retire
        self._on_rebuilt = on_rebuilt
        self._waiting: deque[_Broadcast | _Rebuild] = deque()  # the first is under way
        # The broadcasts to repeat, by resident and method, oldest first.
        self._last: dict[tuple[int, str], m.Apply] = {}

    @property
    def _current(self) -> _Broadcast | _Rebuild | None:
        return self._waiting[0] if self._waiting else None

    @property
    def are_pending(self) -> bool:
        return bool(self._waiting)

    @property
    def is_switching(self) -> bool:
        """Whether a rebuild is ending. Workers then differ in their files, but only those with the new serve."""
        return isinstance(change := self._current, _Rebuild) and change.is_switching

    @property
    def is_broadcasting(self) -> bool:
        return isinstance(self._current, _Broadcast)

    # Events

    def broadcast(self, asker: Asker, request: m.Broadcast, origin: int) -> None:
        order = m.Apply(request.resident, request.recipe, origin)
        self._waiting.append(_Broadcast(asker, request.resident, request.method, order))
        if (request.resident, request.method) in self._last and request.resident in self._residents.failures:
            self._residents.all[request.resident].retry_at = AT_ONCE  # the last broadcast may be why it has failed

    def rebuild(self, asker: Asker, key: int) -> None:
        self._waiting.append(_Rebuild(asker, key))

    def ended(self, worker: Worker, chore: m.Update, report: m.ChoreDone) -> bool:
        """Takes the outcome of the worker's chore. Returns False if the worker cannot be brought up to date."""
        change = self._current
        if isinstance(chore, m.Apply):
            if report.failure is None:
                worker.broadcasts.add(chore.recipe)
            if not isinstance(change, _Broadcast) or change.order is not chore:  # it has repeated an earlier one
                return report.failure is None or chore not in self._last.values()
            if report.is_half_done:
                worker.broadcasts.add(chore.recipe)  # so that it is replaced with those that took it on
            change.failure = change.failure or report.failure
            change.results[worker.generation, worker.index] = report.value
            self._residents.all[change.resident].broadcast_needs.setdefault(chore.recipe, set()).update(report.needs)
        elif isinstance(chore, m.Rebuild) and isinstance(change, _Rebuild):
            change.failure = change.failure or report.failure
            if report.failure is None:
                change.candidates[worker] = report
                self._residents.all[change.resident].needs |= report.needs
        elif isinstance(chore, m.Switch) and isinstance(change, _Rebuild):
            built = change.candidates.pop(worker)
            if chore.to_candidate and report.failure is None:
                worker.overlaps[change.resident] = built.overlaps
                self._residents.all[change.resident].descriptions[worker.generation] = built.value
                self._residents.keep_models(self._residents.all[change.resident], built.models)
        return True

    def dropped(self, worker: Worker, key: int) -> None:
        worker.broadcasts -= {order.recipe for order in self._last.values() if order.resident == key}

    # Decisions

    def is_up_to_date(self, worker: Worker, key: int | None = None) -> bool:
        """Returns whether the worker has repeated the broadcasts to one resident, or by default to all."""
        return not any(key in (None, order.resident) for order in self._lacking(worker))

    def next_chore(self, worker: Worker) -> m.Update | None:
        if worker.state not in UP:
            return None
        change = self._current
        if lacking := next(self._lacking(worker), None):
            return lacking
        if change is None or change.resident not in worker.built:
            return None
        if isinstance(change, _Broadcast):
            return None if change.failure or change.order.recipe in worker.broadcasts else change.order
        if worker in change.candidates and (change.is_switching or change.failure):
            pins = [pin for pin in worker.pins if pin.resident == change.resident and not pin.is_stream]
            return m.Switch(change.resident, change.is_switching, [(pin.caller.peer, pin.key) for pin in pins])
        if change.unbuilt and change.unbuilt[0] is worker and worker not in change.candidates and not change.failure:
            return m.Rebuild(
                change.resident, [order for order in self._last.values() if order.resident == change.resident]
            )
        return None

    def settle(self, seats: Collection[int], generation: int, refusal: m.Failure | None) -> bool:
        """Advances the current update, or fails it with `refusal`. Returns whether any state changed."""
        for name in [name for name in self._last if name[0] not in self._residents.all]:
            self._forget(self._last.pop(name))
        if (change := self._current) is None:
            return False
        if not self.is_switching:
            change.failure = change.failure or refusal
            if not self._waits_for_attempt(change):
                change.failure = change.failure or self._residents.refusal(change.resident)
        if isinstance(change, _Rebuild):
            return self._settle_rebuild(change)
        return self._settle_broadcast(change, [(generation, seat) for seat in sorted(seats)])

    def _lacking(self, worker: Worker) -> Iterator[m.Apply]:
        """Yields the broadcasts that the worker has yet to repeat, except one that the current update replaces."""
        change = self._current
        replaced = (change.resident, change.method) if isinstance(change, _Broadcast) and not change.failure else None
        for name, order in self._last.items():
            if order.resident in worker.built and order.recipe not in worker.broadcasts and name != replaced:
                yield order

    def _waits_for_attempt(self, change: _Broadcast | _Rebuild) -> bool:
        """Returns whether a broadcast waits for one more attempt to build its resident, which has failed."""
        is_possible = isinstance(change, _Broadcast) and self._residents.is_usable(change.resident)
        return is_possible and self._residents.all[change.resident].retry_at == AT_ONCE

    def _settle_broadcast(self, change: _Broadcast, places: list[tuple[int, int]]) -> bool:
        """Answers a broadcast that has failed, or has a result for each generation and seat in `places`."""
        workers = self._workers.values()
        if change.failure is not None:
            changed = [worker for worker in workers if change.order.recipe in worker.broadcasts]
            for worker in changed:
                worker.broadcasts.remove(change.order.recipe)
                self._retire(worker, "a broadcast that failed may have changed it")
            if any(worker.order is change.order for worker in workers):
                return bool(changed)
            self._forget(change.order)
            self._outbox.append(change.asker.answer(failure=change.failure))
        elif change.results.keys() >= set(places):
            if earlier := self._last.pop((change.resident, change.method), None):
                self._forget(earlier)
            self._last[change.resident, change.method] = change.order
            self._outbox.append(change.asker.answer(m.pack([change.results[place] for place in places])))
        else:
            return False
        self._waiting.popleft()
        return True

    def _settle_rebuild(self, change: _Rebuild) -> bool:
        key, workers, before = change.resident, self._workers.values(), change.unbuilt
        holders = [worker for worker in workers if worker.state in UP and key in (worker.chore, *worker.built)]
        if before is None and change.failure is None:
            change.failure = self._objection(key)
        # A worker that builds the resident from now on reads the new files by itself.
        change.unbuilt = [worker for worker in (holders if before is None else before) if worker in holders]
        change.unbuilt = [worker for worker in change.unbuilt if worker not in change.candidates]
        if change.unbuilt != before:
            return True
        if not change.is_switching and change.failure is None:
            change.is_switching = not change.unbuilt and any(worker.was_ready for worker in holders)
            return change.is_switching
        if any(isinstance(worker.order, m.Rebuild | m.Switch) for worker in workers):
            return False
        if any(worker in change.candidates for worker in holders):
            return False
        self._waiting.popleft()
        if change.is_switching:
            self._on_rebuilt(key)
        self._outbox.append(change.asker.answer(failure=None if change.is_switching else change.failure))
        return True

    def _objection(self, key: int) -> m.Failure | None:
        """Returns why the resident cannot be rebuilt by itself, if it cannot."""
        users = [other.name for other in self._residents.all.values() if other.holds_on_to(key)]
        if not users:
            return None
        name = self._residents.all[key].name
        return m.Failure(
            "invalid", f"{users[0]} holds on to {name}, and would keep its old version. Reload the whole pool instead."
        )

    def _forget(self, order: m.Apply) -> None:
        """Lets go of a broadcast that no worker need repeat."""
        self._outbox.append(Discard(order.recipe))
        if resident := self._residents.all.get(order.resident):
            resident.broadcast_needs.pop(order.recipe, None)
        for worker in self._workers.values():
            worker.broadcasts.discard(order.recipe)

"""Changes one resident in the workers that have it. An *update* is a broadcast, or a *rebuild* for `reload(handle)`.

Updates run one at a time, as chores, and each holds in every worker or in none:

- A worker that has yet to apply an update serves nothing, so no call sees the old state after another has seen the new.
- If a broadcast fails in any worker, every worker in which its method began is replaced.
- A rebuild goes through the workers one at a time, while the others serve. Each worker builds a *candidate* beside the
  old object, and the workers switch only when all have a candidate.
- A rebuilt resident keeps its key, as handles, other residents and the versions of files all name that key. Each worker
  reports its new files as it switches, and the rebuild ends with the last report. Until then, versions.py must not act:
  it would take the workers that have yet to report for outdated.
- A new worker repeats the last broadcast of each method before it serves, and so does a candidate.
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
    chore: m.Apply  # what each worker is sent
    results: dict[tuple[int, int], bytes] = {}  # by generation and seat
    failure: m.Failure | None = None  # the first that any worker had


class _Rebuild(Struct, eq=False):
    """A reload of one resident that has not been answered."""

    asker: Asker
    resident: int
    unbuilt: list[Worker] | None = None  # the workers that have no candidate yet; None until the rebuild begins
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
        self._failures = pool.failures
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
        """Whether workers are switching to their candidates. Only those that have switched serve meanwhile."""
        return isinstance(update := self._current, _Rebuild) and update.is_switching

    @property
    def is_broadcasting(self) -> bool:
        return isinstance(self._current, _Broadcast)

    # Events

    def broadcast(self, asker: Asker, request: m.Broadcast, origin: int) -> None:
        chore = m.Apply(request.resident, request.recipe, origin)
        self._waiting.append(_Broadcast(asker, request.resident, request.method, chore))
        if (request.resident, request.method) in self._last and request.resident in self._failures:
            self._residents.all[request.resident].retry_at = AT_ONCE  # the last broadcast may be why it has failed

    def rebuild(self, asker: Asker, key: int) -> None:
        self._waiting.append(_Rebuild(asker, key))

    def ended(self, worker: Worker, chore: m.Update, report: m.ChoreDone) -> bool:
        """Takes the outcome of a worker's chore. Returns False if the worker has failed to repeat a broadcast."""
        update = self._current
        if isinstance(chore, m.Apply):
            if report.failure is None:
                worker.broadcasts.add(chore.recipe)
            if not isinstance(update, _Broadcast) or update.chore is not chore:  # the repeat of an earlier broadcast
                return report.failure is None or chore not in self._last.values()
            if report.is_half_done:
                worker.broadcasts.add(chore.recipe)  # the method may have changed this worker, so it is replaced too
            update.failure = update.failure or report.failure
            update.results[worker.generation, worker.index] = report.value
            self._residents.all[update.resident].broadcast_needs.setdefault(chore.recipe, set()).update(report.needs)
        elif isinstance(chore, m.Rebuild) and isinstance(update, _Rebuild):
            update.failure = update.failure or report.failure
            if report.failure is None:
                update.candidates[worker] = report
                self._residents.all[update.resident].needs |= report.needs
        elif isinstance(chore, m.Switch) and isinstance(update, _Rebuild):
            built = update.candidates.pop(worker)
            if chore.to_candidate and report.failure is None:
                worker.overlaps[update.resident] = built.overlaps
                self._residents.all[update.resident].descriptions[worker.generation] = built.value
                self._residents.keep_models(self._residents.all[update.resident], built.models)
        return True

    def dropped(self, worker: Worker, key: int) -> None:
        """Notes that a worker has dropped a resident, and with it that resident's broadcasts."""
        worker.broadcasts -= {chore.recipe for chore in self._last.values() if chore.resident == key}

    # Decisions

    def is_up_to_date(self, worker: Worker, key: int | None = None) -> bool:
        """Returns whether the worker has repeated the broadcasts to one resident, or by default to all."""
        return not any(key in (None, chore.resident) for chore in self._lacking(worker))

    def next_chore(self, worker: Worker) -> m.Update | None:
        """Returns the update that the worker must make before it serves again, if any."""
        if worker.state not in UP:
            return None
        update = self._current
        if lacking := next(self._lacking(worker), None):
            return lacking
        if update is None or update.resident not in worker.built:
            return None
        if isinstance(update, _Broadcast):
            return None if update.failure or update.chore.recipe in worker.broadcasts else update.chore
        if worker in update.candidates and (update.is_switching or update.failure):
            pins = [pin for pin in worker.pins if pin.resident == update.resident and not pin.is_stream]
            return m.Switch(update.resident, update.is_switching, [(pin.caller.peer, pin.key) for pin in pins])
        is_next = update.unbuilt and update.unbuilt[0] is worker and worker not in update.candidates
        if is_next and not update.failure:
            repeats = [chore for chore in self._last.values() if chore.resident == update.resident]
            return m.Rebuild(update.resident, repeats)
        return None

    def settle(self, seats: Collection[int], generation: int, refusal: m.Failure | None) -> bool:
        """Advances the current update, or fails it with `refusal`. Returns whether any state changed."""
        for name in [name for name in self._last if name[0] not in self._residents.all]:
            self._forget(self._last.pop(name))
        if (update := self._current) is None:
            return False
        if not self.is_switching:
            update.failure = update.failure or refusal
            if not self._waits_for_attempt(update):
                update.failure = update.failure or self._residents.refusal(update.resident)
        if isinstance(update, _Rebuild):
            return self._settle_rebuild(update)
        return self._settle_broadcast(update, [(generation, seat) for seat in sorted(seats)])

    def _lacking(self, worker: Worker) -> Iterator[m.Apply]:
        """Yields the broadcasts that the worker has yet to repeat, except one that the current update replaces."""
        update = self._current
        replaced = (update.resident, update.method) if isinstance(update, _Broadcast) and not update.failure else None
        for name, chore in self._last.items():
            if chore.resident in worker.built and chore.recipe not in worker.broadcasts and name != replaced:
                yield chore

    def _waits_for_attempt(self, update: _Broadcast | _Rebuild) -> bool:
        """Returns whether a broadcast waits for one more attempt to build its resident, which has failed."""
        is_possible = isinstance(update, _Broadcast) and self._residents.is_usable(update.resident)
        return is_possible and self._residents.all[update.resident].retry_at == AT_ONCE

    def _settle_broadcast(self, update: _Broadcast, places: list[tuple[int, int]]) -> bool:
        """Answers a broadcast that has failed, or has a result for each generation and seat in `places`."""
        workers = self._workers.values()
        if update.failure is not None:
            changed = [worker for worker in workers if update.chore.recipe in worker.broadcasts]
            for worker in changed:
                worker.broadcasts.remove(update.chore.recipe)
                self._retire(worker, "a broadcast that failed may have changed it")
            if any(worker.chore is update.chore for worker in workers):
                return bool(changed)
            self._forget(update.chore)
            self._outbox.append(update.asker.answer(failure=update.failure))
        elif update.results.keys() >= set(places):
            if earlier := self._last.pop((update.resident, update.method), None):
                self._forget(earlier)
            self._last[update.resident, update.method] = update.chore
            self._outbox.append(update.asker.answer(m.pack([update.results[place] for place in places])))
        else:
            return False
        self._waiting.popleft()
        return True

    def _settle_rebuild(self, update: _Rebuild) -> bool:
        """Advances a rebuild through its stages: building, switching, and the answer. Returns whether it advanced."""
        key, workers, before = update.resident, self._workers.values(), update.unbuilt
        holders = [worker for worker in workers if worker.state in UP and key in (worker.chore_resident, *worker.built)]
        if before is None and update.failure is None:
            update.failure = self._objection(key)
        # The list only shrinks, as a worker that builds the resident from now on reads the new files by itself.
        expected = holders if before is None else before
        update.unbuilt = [worker for worker in expected if worker in holders and worker not in update.candidates]
        if update.unbuilt != before:
            return True
        if not update.is_switching and update.failure is None:
            update.is_switching = not update.unbuilt and any(worker.was_ready for worker in holders)
            return update.is_switching
        if any(isinstance(worker.chore, m.Rebuild | m.Switch) for worker in workers):
            return False
        if any(worker in update.candidates for worker in holders):
            return False
        self._waiting.popleft()
        if update.is_switching:
            self._on_rebuilt(key)
        self._outbox.append(update.asker.answer(failure=None if update.is_switching else update.failure))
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

    def _forget(self, chore: m.Apply) -> None:
        """Frees a broadcast that no worker will have to repeat."""
        self._outbox.append(Discard(chore.recipe))
        if resident := self._residents.all.get(chore.resident):
            resident.broadcast_needs.pop(chore.recipe, None)
        for worker in self._workers.values():
            worker.broadcasts.discard(chore.recipe)

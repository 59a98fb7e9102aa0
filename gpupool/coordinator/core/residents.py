"""The pool's residents, and which worker must build or drop which. It does no I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpupool.coordinator.core.state import Command, Discard, Send, Stage, Worker
from gpupool.protocol.messages import INITIALIZER, Answer, Failure, Loaded, pack

UNLOADED = Failure("invalid", "this resident has been unloaded")


@dataclass(frozen=True, slots=True)
class Request:
    """Somebody who waits for an answer."""

    peer: int
    request: int

    def answer(self, value: bytes = b"", failure: Failure | None = None) -> Send:
        return Send(self.peer, Answer(self.request, value, failure))


@dataclass(eq=False, slots=True)
class Resident:
    key: int
    name: str
    token: str | None = None
    is_loaded: bool = False  # from then on, no worker serves without it
    loaders: list[Request] = field(default_factory=list)
    holders: set[int] = field(default_factory=set)  # the callers that have loaded it
    # By generation. An entry also shows that one worker has built it, and so has filled any cache on disk.
    descriptions: dict[int, bytes] = field(default_factory=dict)
    seats: set[int] = field(default_factory=set)  # where it has been built
    needs: set[int] = field(default_factory=set)  # the residents that it was built from
    broadcast_needs: dict[int, set[int]] = field(default_factory=dict)  # those in each broadcast that is repeated
    unloading: bool = False  # refuses new calls
    dropping: bool = False  # its last call has ended
    unloaders: list[Request] = field(default_factory=list)

    def holds_on_to(self, key: int) -> bool:
        return key != self.key and any(key in needs for needs in (self.needs, *self.broadcast_needs.values()))


class Residents:
    def __init__(self, workers: dict[int, Worker], has_initializer: bool, outbox: list[Command]) -> None:
        self._workers = workers
        self._outbox = outbox
        self.all: dict[int, Resident] = {}  # in the order loaded, as a later one may use an earlier one
        if has_initializer:
            self.all[INITIALIZER] = Resident(INITIALIZER, "the initializer", is_loaded=True)

    def is_usable(self, key: int) -> bool:
        return key in self.all and not self.all[key].unloading

    def find(self, token: str | None) -> Resident | None:
        return next((r for r in self.all.values() if token and r.token == token and not r.unloading), None)

    def caller_left(self, peer: int) -> None:
        for resident in self.all.values():
            self.let_go(resident, peer)

    def let_go(self, resident: Resident, peer: int) -> None:
        resident.holders.discard(peer)
        resident.loaders = [loader for loader in resident.loaders if loader.peer != peer]
        # A shared load goes on: its loader may be a web worker that timed out, whose successor will want it.
        if not resident.is_loaded and not resident.loaders and resident.token is None:
            resident.unloading = resident.dropping = True

    def _is_needed(self, resident: Resident) -> bool:
        """A new worker could not build the others without it."""
        return any(other.holds_on_to(resident.key) for other in self.all.values())

    def release_unheld(self) -> None:
        for resident in self.all.values():
            resident.unloading |= resident.token is not None and not resident.holders

    def fail_load(self, resident: Resident, failure: Failure) -> None:
        self._outbox += [loader.answer(failure=failure) for loader in resident.loaders]
        resident.loaders.clear()
        resident.unloading = resident.dropping = True

    def has_all_loaded(self, worker: Worker) -> bool:
        return all(r.key in worker.built for r in self.all.values() if r.is_loaded and not r.dropping)

    def next_chore(self, worker: Worker) -> Resident | None:
        """A resident to drop or to build."""
        for resident in self.all.values():
            if resident.dropping and resident.key in worker.built:
                return resident
        for resident in self.all.values():
            if worker.stage is Stage.UP and not resident.dropping and resident.key not in worker.built:
                return None if self._must_wait(worker, resident) else resident
        return None

    def _must_wait(self, worker: Worker, resident: Resident) -> bool:
        """The first worker builds alone, as it may fill a cache on disk, or crash."""
        if resident.key == INITIALIZER or worker.generation in resident.descriptions:
            return False
        return any(
            other.chore == resident.key and other.generation == worker.generation
            for other in self._workers.values()
            if other.stage is not Stage.STOPPING
        )

    def settle(self, seats: set[int], generation: int, in_use: Iterable[int | None]) -> bool:
        """Answers the loads and unloads that are complete. Returns whether any state changed."""
        changed = False
        used = set(in_use) if self.is_any_unloading else set()
        for resident in list(self.all.values()):
            if resident.dropping:
                if not any(resident.key in w.built or w.chore == resident.key for w in self._workers.values()):
                    del self.all[resident.key]
                    changed = True
                    self._outbox += [Discard(resident.key), *(each.answer() for each in resident.unloaders)]
            elif resident.unloading and self._is_needed(resident):
                self._outbox += [each.answer() for each in resident.unloaders]
                resident.unloaders.clear()
            elif resident.unloading:
                resident.dropping = resident.key not in used
                changed |= resident.dropping
            elif resident.loaders if resident.is_loaded else seats and seats <= resident.seats:
                description = self.describe(resident, generation)
                for position, loader in enumerate(resident.loaders):
                    is_first = not position and not resident.is_loaded
                    self._outbox.append(loader.answer(pack(Loaded(resident.key, description, is_first))))
                resident.loaders.clear()
                resident.is_loaded = changed = True
        return changed

    def describe(self, resident: Resident, generation: int) -> bytes:
        return resident.descriptions.get(generation) or resident.descriptions[max(resident.descriptions)]

    @property
    def is_any_unloading(self) -> bool:
        return any(r.unloading and not r.dropping for r in self.all.values())

    @property
    def are_changing(self) -> bool:
        return any(r.loaders or not r.is_loaded or (r.unloading and not self._is_needed(r)) for r in self.all.values())

"""The pool's residents, and which worker must build or drop which.

A caller deposits a recipe, and then loads it. Once every seat has built the resident, it is *loaded*, and the load is
answered. From its unload on, the resident is *unloading*, and refuses new calls. When its last call has ended it is
*dropping*. When no worker has it any more it is forgotten, and the unload is answered.

- Several loads can get one resident. Each load then has a *share* in it, and giving up the last share unloads it.
- An unloading resident stays in the workers while a loaded one holds on to it, as a new worker must build both.
"""

from collections.abc import Callable, Container, Set
from typing import NamedTuple

from msgspec import Struct

from gpupool.coordinator.core.state import ENDING, UP, Discard, Keep, PoolState, ProtocolError, Send, Worker
from gpupool.protocol.files import MISSING
from gpupool.protocol.messages import INITIALIZER, Answer, Failure, Hold, Likeness, Load, Loaded, Variables, pack

UNLOADED = Failure("invalid", "this resident has been unloaded")
AT_ONCE = -1.0  # the `retry_at` of a failed resident that is to be tried without a pause


class Asker(NamedTuple):
    """A caller that waits for the answer to one request."""

    peer: int
    request: int

    def answer(self, value: bytes = b"", failure: Failure | None = None) -> Send:
        return Send(self.peer, Answer(self.request, value, failure))


class Resident(Struct, eq=False):
    """The core's record of one resident."""

    key: int
    name: str
    token: str | None = None  # as in `Load`
    variables: Variables = {}  # as in `Build`
    likeness: Likeness | None = None  # as in its first `Load`
    is_loaded: bool = False  # from then on, no worker serves without it, unless it has failed
    loaders: dict[int, Asker] = {}  # by share: the loads that have not been answered
    shares: dict[int, int] = {}  # by share: the caller that has it
    leavers: set[int] = set()  # callers that had a share and have left, while their successors may yet come
    # By generation. An entry also shows that a worker has built the resident, and so has filled any cache on disk.
    descriptions: dict[int, bytes] = {}
    seats: set[int] = set()  # the seats in which it has been built
    needs: set[int] = set()  # the residents that it was built from
    broadcast_needs: dict[int, set[int]] = {}  # by recipe: the residents that each kept broadcast has as arguments
    unloading: bool = False
    dropping: bool = False
    unloaders: list[Asker] = []  # the unloads that have not been answered
    kept: dict[bytes, int] = {}  # as in `Build`
    pause: float = 0.0  # while it has failed: the seconds between attempts to build it
    retry_at: float = 0.0

    def holds_on_to(self, key: int) -> bool:
        """Returns whether this resident was built from that one, or was sent it by a broadcast."""
        return key != self.key and any(key in needs for needs in (self.needs, *self.broadcast_needs.values()))

    def description(self, generation: int) -> bytes:
        """Returns the resident's packed description from that generation, or else from the latest."""
        return self.descriptions.get(generation) or self.descriptions[max(self.descriptions)]


class Residents:
    """All the pool's residents, and the recipes that have been deposited for more."""

    def __init__(self, pool: PoolState, has_initializer: bool) -> None:
        self._workers = pool.workers
        self._keys = pool.keys
        self._outbox = pool.outbox
        self._deposits: dict[int, int] = {}  # by key: the caller of each recipe that no request has named yet
        self.all: dict[int, Resident] = {}  # in the order loaded, as a later one may use an earlier one
        self._failures = pool.failures
        self._variables: Variables = {}  # all that a shared pool has taken on from its callers' loads
        if has_initializer:
            self.all[INITIALIZER] = Resident(INITIALIZER, "the initializer", is_loaded=True)

    def is_usable(self, key: int) -> bool:
        return key in self.all and not self.all[key].unloading

    def refusal(self, key: int) -> Failure | None:
        """Returns why a resident cannot be called or updated, if it cannot."""
        return self._failures.get(key) if self.is_usable(key) else UNLOADED

    def find(self, token: str | None) -> Resident | None:
        return next((r for r in self.all.values() if token and r.token == token and not r.unloading), None)

    # Events from callers

    def deposit(self, peer: int) -> int:
        """Returns the key for a recipe that this caller has sent."""
        key = next(self._keys)
        self._deposits[key] = peer
        return key

    def take_deposit(self, peer: int, key: int) -> None:
        if self._deposits.get(key) != peer:
            raise ProtocolError("a request names a recipe that was not deposited")
        del self._deposits[key]

    def take_on(self, token: str, variables: Variables, latest: Variables) -> bytes | None:
        """Takes on the environment variables of a shared pool's load, and returns None.

        If the workers may have read another value of some variable, returns that variable's name instead. A module
        keeps what it read at its import, so the caller of a new resident must have every variable that the pool has. A
        pure session that is loaded already can have read only ONNX Runtime's variables.
        """
        resident = self.find(token)
        is_pure = resident is not None and resident.likeness is not None
        if resident and not (is_pure and _of_onnxruntime(resident.variables) == _of_onnxruntime(variables)):
            theirs = resident.variables
        else:
            set_later = latest.keys() - variables.keys()
            theirs = variables | {name: value for name, value in self._variables.items() if name not in set_later}
        if differences := theirs.items() ^ variables.items():
            return min(name for name, _ in differences)
        self._variables = self._variables | variables
        return None

    def _find_alike(self, likeness: Likeness, is_current: Callable[[str], bool]) -> Resident | None:
        """In a private pool, finds a session that is just what a new load would build."""
        for each in self.all.values():
            is_alike = each.likeness and each.likeness.digest == likeness.digest and self.refusal(each.key) is None
            # Until the session is loaded, no worker has reported its file's version, so the loaders' must agree.
            if is_alike and (is_current(str(each.key)) if each.is_loaded else each.likeness == likeness):
                return each
        return None

    def load(
        self, asker: Asker, request: Load | Hold, refusal: Failure | None, is_current: Callable[[str], bool]
    ) -> None:
        """Gives the asker a share in a new resident, or in an equal one. `settle` answers once the resident is loaded.

        If there is a `refusal`, a resident that is not loaded yet fails with it. `is_current` is `Versions.is_current`.
        """
        resident = self.find(request.token)
        share = request.resident if isinstance(request, Load) else next(self._keys)
        if isinstance(request, Load):
            self.take_deposit(asker.peer, request.resident)
            if request.token is None and request.likeness is not None and request.likeness.version != MISSING:
                resident = self._find_alike(request.likeness, is_current)
            if resident is None:
                resident = self.all[share] = Resident(share, request.name, request.token, likeness=request.likeness)
                resident.variables = self._variables if request.variables is None else request.variables
            else:
                self._outbox.append(Discard(request.resident))
        if resident is None:
            self._outbox.append(asker.answer(failure=UNLOADED))
            return
        resident.loaders[share], resident.shares[share] = asker, asker.peer
        if not resident.is_loaded and refusal is not None:
            self.fail_load(resident, refusal)

    def describe(self, asker: Asker, key: int, generation: int) -> None:
        if self.is_usable(key) and self.all[key].descriptions:
            self._outbox.append(asker.answer(self.all[key].description(generation)))
        else:
            self._outbox.append(asker.answer(failure=UNLOADED))

    def unload(self, asker: Asker, share: int) -> bool:
        """Gives up a share. Returns whether that was the last share in a loaded resident, which is now unloading."""
        if resident := next((each for each in self.all.values() if share in each.shares), None):
            self._drop_share(resident, share)
            if resident.is_loaded and not resident.shares:
                resident.unloading = True
                resident.unloaders.append(asker)
                return True
        elif self._deposits.get(share) == asker.peer:  # a spare slot, or a recipe whose load was never sent
            self._discard_deposit(share)
        self._outbox.append(asker.answer())
        return False

    def caller_left(self, peer: int) -> None:
        for key in [key for key, its_peer in self._deposits.items() if its_peer == peer]:
            self._discard_deposit(key)
        for resident in self.all.values():
            for share in [share for share, its_peer in resident.shares.items() if its_peer == peer]:
                if resident.token is not None:
                    resident.leavers.add(peer)
                if resident.token is not None or share in resident.loaders:  # a private handle's copies keep its share
                    self._drop_share(resident, share)

    def _discard_deposit(self, key: int) -> None:
        del self._deposits[key]
        self._outbox.append(Discard(key))

    def _drop_share(self, resident: Resident, share: int) -> None:
        del resident.shares[share]
        resident.loaders.pop(share, None)  # if the load is still waiting, its caller has been interrupted or has left
        # A shared load goes on: its loader may be a web worker that timed out, whose successor will want it.
        if not resident.is_loaded and not resident.loaders and resident.token is None:
            resident.unloading = resident.dropping = True

    # Decisions

    def _users_of(self, resident: Resident) -> set[Resident]:
        """Returns the residents that hold on to this one, directly or through others. Broadcasts can make a circle."""
        users: set[Resident] = set()
        unvisited = [resident]
        while unvisited:
            key = unvisited.pop().key
            found = {other for other in self.all.values() if other.holds_on_to(key)} - users
            users |= found
            unvisited += found
        return users

    def _is_needed(self, resident: Resident) -> bool:
        """Returns whether a new worker would need this resident to build one that is still loaded."""
        return any(not user.unloading for user in self._users_of(resident))

    def release_unheld(self, bridged: Set[int]) -> None:
        """Unloads the shared residents whose callers have all left. `bridged` callers may yet get a successor."""
        for resident in self.all.values():
            resident.leavers &= bridged
            resident.unloading |= resident.token is not None and not resident.shares and not resident.leavers

    def fail_load(self, resident: Resident, failure: Failure) -> None:
        self._outbox += [loader.answer(failure=failure) for loader in resident.loaders.values()]
        resident.loaders.clear()
        resident.unloading = resident.dropping = True

    def keep_models(self, resident: Resident, paths: list[bytes]) -> None:
        """Keeps the files of a resident's sessions open, so that new workers can build them after a deletion."""
        earlier = resident.kept
        resident.kept = {path: earlier.pop(path, 0) or next(self._keys) for path in dict.fromkeys(paths)}
        self._outbox += [Keep(key, path) for path, key in resident.kept.items()]
        self._outbox += map(Discard, earlier.values())

    def failed(self) -> list[Resident]:
        """Returns the residents that cannot be built again: see outages.py."""
        return [r for r in self.all.values() if r.key in self._failures and not r.unloading] if self._failures else []

    def is_required(self, key: int) -> bool:
        """Returns whether a worker must have this resident before it serves."""
        return self.all[key].is_loaded and key not in self._failures

    def has_all_loaded(self, worker: Worker) -> bool:
        return all(key in worker.built for key, r in self.all.items() if self.is_required(key) and not r.dropping)

    def next_chore(self, worker: Worker) -> Resident | None:
        """Returns a resident that the worker should drop or build now."""
        for resident in reversed(self.all.values()):  # a later resident may use an earlier one, and so goes first
            if resident.dropping and resident.key in worker.built:
                return resident
        for resident in self.all.values():
            is_wanted = not resident.dropping and resident.key not in self._failures
            if worker.state in UP and is_wanted and resident.key not in worker.built:
                return None if self._must_wait(worker, resident) else resident
        return None

    def _must_wait(self, worker: Worker, resident: Resident) -> bool:
        """Returns whether another worker is making the resident's first build.

        That build runs alone, as it may fill a cache on disk, or crash its worker.
        """
        if resident.key == INITIALIZER or worker.generation in resident.descriptions:
            return False
        return any(
            other.chore_resident == resident.key and other.generation == worker.generation
            for other in self._workers.values()
            if other.state not in ENDING
        )

    def _can_answer_loaders(self, resident: Resident, seats: set[int]) -> bool:
        if not resident.is_loaded:
            return bool(seats) and seats <= resident.seats
        if not resident.loaders or resident.likeness is None or resident.key in self._failures or not seats:
            return bool(resident.loaders)
        # A later load of a session waits until some worker has it, as after `idle_timeout`. The file may have changed
        # meanwhile, and the loader must get the description of what is built.
        return any(worker.state in UP and resident.key in worker.built for worker in self._workers.values())

    def settle(self, seats: set[int], generation: int, in_use: Container[int | None]) -> bool:
        """Answers the loads and unloads that are complete. Returns whether any state changed.

        `seats` are those that have not been given up, and `in_use` has the resident of each open call.
        """
        changed = False
        for resident in list(self.all.values()):
            if resident.dropping:
                if not any(resident.key in w.built or w.chore_resident == resident.key for w in self._workers.values()):
                    del self.all[resident.key]
                    self._failures.pop(resident.key, None)
                    self.keep_models(resident, [])
                    changed = True
                    self._outbox += [Discard(resident.key), *(each.answer() for each in resident.unloaders)]
            elif resident.unloading and self._is_needed(resident):  # it stays for its users; the unload need not wait
                self._outbox += [each.answer() for each in resident.unloaders]
                resident.unloaders.clear()
            elif resident.unloading:
                resident.dropping = not any(each.key in in_use for each in (resident, *self._users_of(resident)))
                changed |= resident.dropping
            elif self._can_answer_loaders(resident, seats):
                description = resident.description(generation)
                for position, (share, loader) in enumerate(resident.loaders.items()):
                    is_first = not position and not resident.is_loaded
                    self._outbox.append(loader.answer(pack(Loaded(resident.key, share, description, is_first))))
                resident.loaders.clear()
                resident.is_loaded = changed = True
        return changed

    @property
    def are_changing(self) -> bool:
        """Whether a load or an unload is under way."""
        return any(r.loaders or not r.is_loaded or (r.unloading and not self._is_needed(r)) for r in self.all.values())


def _of_onnxruntime(variables: Variables) -> Variables:
    return {name: value for name, value in variables.items() if name.startswith(b"ORT_")}

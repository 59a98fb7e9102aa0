"""Callers' requests to load, describe and unload residents. It does no I/O."""

from collections.abc import Iterator

from gpupool.coordinator.residents import Request, Resident, Residents
from gpupool.coordinator.state import Command, Discard, ProtocolError
from gpupool.coordinator.supervisor import Supervisor
from gpupool.wire.messages import Failure, Hold, Load

UNLOADED = Failure("invalid", "this resident has been unloaded")


class Loading:
    def __init__(
        self, residents: Residents, supervisor: Supervisor, keys: Iterator[int], outbox: list[Command]
    ) -> None:
        self._residents = residents
        self._supervisor = supervisor
        self._keys = keys
        self._outbox = outbox
        self._deposits: dict[int, int] = {}  # recipes that are not loaded yet, and whose they are

    def deposit(self, peer: int) -> int:
        key = next(self._keys)
        self._deposits[key] = peer
        return key

    def caller_left(self, peer: int) -> None:
        for key in [key for key, its_peer in self._deposits.items() if its_peer == peer]:
            del self._deposits[key]
            self._outbox.append(Discard(key))
        self._residents.caller_left(peer)

    def load(self, asker: Request, request: Load | Hold, refusal: Failure | None) -> None:
        """`refusal` is why no worker could build it, if it is not built yet."""
        resident = self._residents.find(request.token)
        if isinstance(request, Load):
            if self._deposits.get(request.resident) != asker.peer:
                raise ProtocolError("a load names a recipe that was not deposited")
            del self._deposits[request.resident]
            if resident is None:
                resident = Resident(request.resident, request.name, request.token, request.is_plain_session)
                self._residents.all[resident.key] = resident
            else:
                self._outbox.append(Discard(request.resident))
        if resident is None:
            self._outbox.append(asker.answer(failure=UNLOADED))
            return
        resident.loaders.append(asker)
        resident.holders.add(asker.peer)
        if not resident.is_loaded and refusal is not None:
            self._residents.fail_load(resident, refusal)

    def describe(self, asker: Request, key: int) -> None:
        if self._residents.is_usable(key) and (resident := self._residents.all[key]).seats:
            self._outbox.append(asker.answer(self._residents.describe(resident, self._supervisor.generation)))
        else:
            self._outbox.append(asker.answer(failure=UNLOADED))

    def unload(self, asker: Request, key: int) -> None:
        resident = self._residents.all.get(key)
        if resident is not None and resident.is_loaded:
            resident.holders.discard(asker.peer)
            if resident.token is None or not resident.holders:
                resident.unloading = True
                resident.unloaders.append(asker)
                self._supervisor.revive()
                return
        elif resident is not None:  # its loader was interrupted
            self._residents.let_go(resident, asker.peer)
        self._outbox.append(asker.answer())

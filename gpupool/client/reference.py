"""What a handle knows: which resident it stands for, and how to reach it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from gpupool.client.connection import Connection
from gpupool.client.link import Link
from gpupool.client.traits import Batcher
from gpupool.client.work import Work
from gpupool.wire import context
from gpupool.wire.description import Description
from gpupool.wire.messages import Describe, Load, Loaded, Unload
from gpupool.wire.pickling import Pickled
from gpupool.wire.recipes import recipe_file

REMOTE = object()  # stands in for the local object everywhere but in the resident's own workers


class Reference:
    """A resident of a pool that has an owner. When that pool ends, so does the resident."""

    def __init__(self, link: Link, resident: int, description: Description) -> None:
        self.link = link
        self.resident = resident
        self.description = description
        self.classes: list[type] = []  # the recipe's, which results may be instances of
        self._batchers: dict[str, Batcher] = {}
        self._described_at = 0  # how many reloads its connection had seen

    @property
    def identity(self) -> object:
        return self.link.address, self.resident

    def local(self) -> Any:
        """For a handle that could not turn into the local object when it was made."""
        if context.worker is not None and context.worker.address == self.link.address:
            raise ValueError("this resident has been unloaded")
        return REMOTE

    def ready_connection(self) -> Connection | None:
        """The connection, if a call can be made without waiting for anything."""
        connection = self.link._connection
        return connection if connection is not None and not connection.inherited else None

    def connect(self) -> tuple[Connection, int]:
        return self.link.connection(), self.resident

    def work(self, method: str) -> Work:
        connection, resident = self.connect()
        work = Work(connection, self, None, resident, method)
        if (batchable := self.describe().batchable.get(method)) is not None:
            if method not in self._batchers or self._batchers[method].described is not batchable:
                self._batchers[method] = Batcher(batchable)
            work.batcher = self._batchers[method]
        return work

    def describe(self) -> Description:
        """As of the last reload."""
        connection = self.ready_connection()
        if connection is not None and connection.is_open and (reloads := connection.reloads) != self._described_at:
            self.set_description(connection.ask(partial(Describe, resident=self.resident)), reloads)
        return self.description

    def set_description(self, packed: bytes, reloads: int) -> None:
        self.description, self._described_at = msgspec.msgpack.decode(packed, type=Description), reloads

    def reduce(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """How another process gets the same reference."""
        return _rebuild, (self.link.address, self.resident, self.description)

    def in_own_worker(self) -> Any:
        worker = context.worker
        if worker is None or worker.address != self.link.address or self.resident not in worker.residents:
            return REMOTE
        worker.resolved.add(self.resident)
        return worker.residents[self.resident]


class PinnedReference(Reference):
    """It never moves to another pool, as the state that it is pinned to would not move with it."""

    def __init__(self, original: Reference) -> None:
        self.connection, resident = original.connect()
        super().__init__(original.link, resident, original.describe())
        self._original = original  # held, as a shared resident lives only while its reference does
        self.pin = self.connection.new_id()

    def local(self) -> Any:
        return REMOTE

    def ready_connection(self) -> Connection:
        return self.connection

    def connect(self) -> tuple[Connection, int]:
        return self.connection, self.resident

    def work(self, method: str) -> Work:
        return Work(self.connection, self, None, self.resident, method, pin=self.pin)

    def reduce(self) -> Any:
        raise TypeError("a pinned handle cannot leave its process; send the original, and pin it there")


def load(
    connection: Connection, recipe: Pickled, name: str, token: str | None = None, is_plain_session: bool = False
) -> Loaded:
    with recipe_file(recipe) as fd:
        key = connection.deposit(fd)
    printable = name.encode(errors="backslashreplace").decode()
    try:
        answer = connection.ask(
            partial(Load, resident=key, name=printable, token=token, is_plain_session=is_plain_session)
        )
    except KeyboardInterrupt:
        connection.send(Unload(0, key))  # there will be no handle to unload it by
        raise
    return msgspec.msgpack.decode(answer, type=Loaded)


def _rebuild(address: str, resident: int, description: Description) -> Reference:
    return Reference(Link(address), resident, description)

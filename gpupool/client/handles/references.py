"""A handle's reference knows how to reach its resident, and keeps a ready-made request for each method."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from gpupool import context
from gpupool.client.calls.encoding import Batcher, Work
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.link import Link
from gpupool.client.handles import shares
from gpupool.description import Description
from gpupool.forks import notice_fork
from gpupool.protocol.messages import ClosePin, Describe, Label, Likeness, Load, Loaded, Unload, Variables
from gpupool.reentry import unless_exiting
from gpupool.values.exceptions import exception_for, printable
from gpupool.values.pickling import Pickled
from gpupool.values.recipes import Recipe, pickle_recipe, recipe_file
from gpupool.values.script import Definitions

REMOTE = object()  # stands in for the local object everywhere but in the resident's own workers
_GONE = -1  # the key of no resident


class Reference:
    """Leads to a resident of a private pool. `shares.py` says when collecting it unloads the resident."""

    pin: int | None = None
    _own_share: shares.Share | None = None  # in the reference that a load gave

    def __init__(self, link: Link, resident: int, description: Description, share: int = _GONE) -> None:
        self.link = link
        self.resident = resident
        self.share = share  # the resident lives for as long as any load has a share in it
        self.description = description
        self.classes: list[type] = []  # the recipe's classes, kept alive as results may be instances of them
        self.works: dict[str, Work] = {}  # by method; they have no keeper, as that would make a cycle
        self.described_at = 0  # how many reloads the connection had seen when `description` was fetched

    @property
    def identity(self) -> object:
        """Equal for all references to the same resident."""
        return self.link.address, self.resident

    def local(self) -> Any:
        """Gives the resident itself if it lives in this process, and otherwise `REMOTE`.

        A handle that arrives in its own worker usually becomes the resident. It stays a handle if the resident has
        failed to build, and then finds the resident here once a later build has succeeded.
        """
        if context.worker is None or context.worker.setup.address != self.link.address:
            return REMOTE
        if self.resident in context.worker.residents:
            return self.in_own_worker()
        if failure := context.worker.failures.get(self.resident):
            raise exception_for(failure)
        raise ValueError("this resident has been unloaded")

    def ready_connection(self) -> Connection | None:
        """Gives the connection, if a call can be made without waiting for anything."""
        notice_fork()
        connection = self.link._connection
        return connection if connection is not None and not connection.inherited else None

    def connect(self) -> tuple[Connection, int]:
        return self.link.connection(), self.resident

    def is_ready(self) -> bool:
        """Whether `work` returns without waiting for a pool, a load or a description."""
        connection = self.ready_connection()
        if connection is not None:
            connection.receiver.catch_up()
        return connection is not None and (not connection.is_usable() or connection.reloads == self.described_at)

    def work(self, method: str) -> Work:
        """Gives what all the calls of a method have in common, which is worked out once and kept in `works`."""
        connection, resident = self.connect()
        self.describe()
        works, description = self.works, self.description  # `works` first, so no old work enters a new `works`
        work = works.get(method)
        if work is not None and work.connection is connection:
            return work
        work = Work(connection, None, None, resident, method, self.pin)
        work.takes_feed = description.signature is not None and method == "run"
        work.sets_mode = self.pin is None and method in description.mode_setters
        if (batchable := description.batchable.get(method)) is not None:
            work.batcher = Batcher(batchable)
        work.request = work.blank_request()
        works[method] = work
        return work

    def describe(self) -> Description:
        """Gives the resident's description, as of its last reload."""
        connection = self.ready_connection()
        if connection is not None and connection.is_usable():
            connection.receiver.catch_up()
            reloads = connection.reloads
            if connection.is_open and reloads != self.described_at:
                self.set_description(connection.ask(partial(Describe, resident=self.resident)), reloads)
        return self.description

    def set_description(self, packed: bytes, reloads: int) -> None:
        self.description = msgspec.msgpack.decode(packed, type=Description)
        self.works, self.described_at = {}, reloads

    def label(self, name: str) -> None:
        connection, resident = self.connect()
        connection.ask(partial(Label, resident=resident, name=name))

    def unload(self) -> None:
        """Gives up the share. This reference then stops working, even if an equal session keeps the resident."""
        self.link.connection().ask(partial(Unload, share=self.share))
        self.resident, self.works = _GONE, {}

    def reduce(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Says how another process builds the same reference, in the manner of `__reduce__`."""
        if self._own_share is not None:
            shares.keep(self._own_share)
        return _rebuild, (self.link.address, self.resident, self.description.brief(), self.share)

    def in_own_worker(self) -> Any:
        """Gives the resident itself to a handle that has just arrived in one of its workers, and otherwise `REMOTE`."""
        worker = context.worker
        if worker is None or worker.setup.address != self.link.address or self.resident not in worker.residents:
            return REMOTE
        worker.resolved.add(self.resident)
        worker.lend(worker.residents[self.resident])
        return worker.residents[self.resident]

    @unless_exiting
    def __del__(self) -> None:
        if self._own_share is not None:
            shares.give_up(self._own_share)


class PinnedReference(Reference):
    """Leads to one worker's resident. It never moves to another pool, as that worker's state would stay behind."""

    def __init__(self, original: Reference) -> None:
        self.connection, resident = original.connect()
        super().__init__(original.link, resident, original.describe(), original.share)
        self._original = original  # kept alive, as collecting it may unload the resident
        self.pin: int = self.connection.new_id()

    @unless_exiting
    def close(self) -> None:
        self.connection.send(ClosePin(self.pin))

    def local(self) -> Any:
        return REMOTE

    def is_ready(self) -> bool:
        return True

    def describe(self) -> Description:
        """A pin keeps the version that it began with."""
        self.described_at = self.connection.reloads
        return self.description

    def connect(self) -> tuple[Connection, int]:
        notice_fork()
        return self.connection, self.resident

    def reduce(self) -> Any:
        raise TypeError("a pinned handle cannot leave its process; send the original, and pin it there")


def load(
    connection: Connection,
    recipe: Pickled,
    name: str,
    likeness: Likeness | None,
    token: str | None = None,
    variables: Variables | None = None,
) -> Loaded:
    """Has every worker build a resident, and waits until they have."""
    shares.give_up_dropped()
    with recipe_file(recipe) as fd:
        key = connection.deposit(fd)
    try:
        answer = connection.ask(
            partial(Load, resident=key, name=printable(name), token=token, variables=variables, likeness=likeness)
        )
    except BaseException as error:
        if token is None or isinstance(error, KeyboardInterrupt):  # a server's load may be tried again after a timeout
            connection.send(Unload(0, key))  # there will be no handle to unload it by
        raise
    return msgspec.msgpack.decode(answer, type=Loaded)


def load_own(link: Link, connection: Connection, recipe: Recipe, name: str, likeness: Likeness | None) -> Reference:
    """Loads a resident in a private pool."""
    definitions = Definitions()
    loaded = load(connection, pickle_recipe(recipe, definitions), name, likeness)
    reference = Reference(link, loaded.resident, Description(name, []), loaded.share)
    reference._own_share = connection, loaded.share
    shares.hold_private(reference._own_share, reference)
    reference.set_description(loaded.description, connection.reloads)
    reference.classes = definitions.classes
    return reference


def _rebuild(address: str, resident: int, description: Description, share: int) -> Reference:
    return Reference(Link(address), resident, description, share)

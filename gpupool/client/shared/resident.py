"""The residents of the server's pool. A reference to one carries its recipe, and so outlives any one pool.

Loads share a resident when they have the same token. A pure session's token is a digest of its recipe. Any other token
also covers the line of code that loads the resident, and how often this process has made that load.

Before a load, the caller asks whether the pool has read the files that are on disk now. If not, the pool is outdated:
it goes on serving the residents that it has, and the load goes to a new pool.
"""

import linecache
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from types import FrameType
from typing import Any, NamedTuple

import msgspec

from gpupool import context
from gpupool.client import server
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.link import connection_to
from gpupool.client.connection.logs import logger
from gpupool.client.handles import shares
from gpupool.client.handles.references import REMOTE, Reference, load
from gpupool.client.handles.session import identity_of, likeness_of
from gpupool.client.settings import inheritance
from gpupool.client.shared.discovery import SharedLink
from gpupool.description import Description
from gpupool.errors import PoolBroken, StartupError
from gpupool.protocol.files import locate, open_files
from gpupool.protocol.host import naming_limits
from gpupool.protocol.messages import CheckSources, Hold, Likeness, Loaded, PoolSetup, Unload, Variables
from gpupool.reentry import LenientLock, alive, unless_exiting
from gpupool.values.digest import Hasher
from gpupool.values.exceptions import exception_for
from gpupool.values.modules import MAIN_NAMES, survey
from gpupool.values.pickling import Pickled
from gpupool.values.recipes import Recipe, pickle_recipe
from gpupool.values.script import Definitions

_ATTEMPTS = 5

# By the pool's key and the order's key, so that a handle that is unpickled many times takes only one share.
references: weakref.WeakValueDictionary[tuple[str, str], "SharedReference"] = weakref.WeakValueDictionary()


class _Order(NamedTuple):
    """All that any pool needs to load a resident."""

    key: str  # unique among the loads of one process
    likeness: Likeness | None
    name: str  # for statistics and errors
    recipe: Pickled
    sources: list[tuple[str, bytes, bytes]]  # each is "module" or "path", its name, and that name made absolute
    variables: Variables | None  # None in a worker and after pickling; the resident then gets the pool's variables

    @property
    def token(self) -> str:
        """Loads with equal tokens share a resident."""
        return self.key if self.likeness is None else self.likeness.digest


class SharedReference(Reference):
    """Reaches a shared resident, and loads it again if its pool has ended."""

    link: SharedLink
    _held_at: Connection | None = None  # to the resident's pool; set here, as Ctrl-C may cut `__init__` short
    recipe: Recipe | None = None  # as it was given, in the process that made the load

    def __init__(self, link: SharedLink, order: _Order) -> None:
        super().__init__(link, 0, Description(order.name, []))
        self._order = order
        self.token = order.token
        self._claims = count()  # the load that draws 0 gets this reference; drawing is atomic
        self._last_seen: tuple[int, str] | None = None  # the user and the address of the resident's last pool
        self._is_unloaded = False
        self._attaching = LenientLock(patience=None)

    @classmethod
    def create(cls, link: SharedLink, recipe: Recipe, name: str) -> "SharedReference":
        """The reference for a load that is being made now. It asks nothing of the pool yet."""
        definitions, hasher = Definitions(), Hasher()
        pickled = pickle_recipe(recipe, definitions)
        likeness = likeness_of(recipe)
        identity = likeness.digest if likeness else hasher.hexdigest([_place_of_load(), identity_of(recipe)])
        variables = link.note_variables() if context.worker is None else None
        order = _Order("", likeness, name, pickled, _sources(recipe, hasher.modules), variables)
        # A second equal load in one process gets its own reference, as a second constructor call would.
        for ordinal in count():
            key = f"{identity}-{ordinal}"
            reference = references.setdefault((link.key, key), cls(link, order._replace(key=key)))
            if next(reference._claims) == 0:  # it is new, or came in a pickle before its module was imported
                break
        reference.classes, reference.recipe = definitions.classes, recipe
        return reference

    @property
    def identity(self) -> object:
        return self.token

    def local(self) -> Any:
        if context.worker is None or not self.link.is_own_pool:
            return REMOTE
        failure = context.worker.failures.get(self.token)
        if failure is not None and self.token not in context.worker.tokens:
            raise exception_for(failure)
        resident = context.worker.shared_resident(self.token, self._order.recipe)
        context.worker.lend(resident)
        return resident

    def in_own_worker(self) -> Any:
        worker = context.worker
        if worker is None or self.token not in worker.tokens or not self.link.is_own_pool:
            return REMOTE
        worker.resolved.add(worker.tokens[self.token])
        return self.local()

    def ready_connection(self) -> Connection | None:
        held_at = self._held_at
        return held_at if held_at is not None and held_at.is_usable() else None

    def connect(self) -> tuple[Connection, int]:
        connection = self.ready_connection() or self._attaching.run(lambda: self.ready_connection() or self._attach())
        return connection, self.resident

    def describe(self) -> Description:
        if self._last_seen is None:  # a worker made this reference as it imported a module, and did not connect
            self.connect()
        return super().describe()

    def label(self, name: str) -> None:
        self._order = self._order._replace(name=name)  # for any later pool
        if context.worker is None:
            super().label(name)

    def unload(self) -> None:
        self._is_unloaded = True
        references.pop((self.link.key, self._order.key), None)
        connection, self._held_at, self.works = self.ready_connection(), None, {}
        if connection is not None:
            connection.ask(partial(Unload, share=self.share))
            _leave_if_unused(connection)

    def reduce(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # The environment stays behind: a pickle may end up in a task queue or on a disk.
        options = msgspec.structs.replace(self.link.setup, inheritance=None)
        order = self._order._replace(variables=None)
        pool = self.link.key, self.link.name, options, self.link.initializer
        return _rebuild, (*pool, order, self._last_seen, self.description.brief())

    @unless_exiting
    def __del__(self) -> None:
        if connection := self.ready_connection():
            self._held_at = None
            shares.give_up((connection, self.share))
            _leave_if_unused(connection)

    @naming_limits()
    def _attach(self) -> Connection:
        """Takes a share in the resident, in the pool that had it before or else in the current pool."""
        if self._is_unloaded:
            raise ValueError("this resident has been unloaded")
        connection, loaded = self._hold_again() or self._load()
        shares.hold_shared((connection, loaded.share), self)
        self.resident, self.share, self._last_seen = loaded.resident, loaded.share, (os.geteuid(), connection.address)
        self.set_description(loaded.description, connection.reloads)
        self._held_at = connection
        return connection

    def _hold_again(self) -> tuple[Connection, Loaded] | None:
        """Goes back to the pool that last had the resident, so that a forked or unpickled handle keeps its version."""
        if self._last_seen is not None and self._last_seen[0] == os.geteuid():
            with suppress(PoolBroken, ValueError, PermissionError):
                connection = connection_to(self._last_seen[1])
                return connection, msgspec.msgpack.decode(connection.ask(partial(Hold, token=self.token)), type=Loaded)
        return None

    def _load(self) -> tuple[Connection, Loaded]:
        since, order = time.monotonic(), self._order
        for _ in range(_ATTEMPTS):
            connection = self.link.connection()
            with suppress(PoolBroken):
                if _is_current(self.link, connection, since, order):
                    loaded = load(connection, order.recipe, order.name, order.likeness, order.token, order.variables)
                    # If another caller's load was under way, a file may have changed since it was read.
                    if loaded.is_first or _is_current(self.link, connection, since, order):
                        return connection, loaded
                    connection.send(Unload(0, loaded.share))
            self.link.move_on(connection)
            _leave_if_unused(connection)
        raise StartupError(f"could not load {order.name}: {_ATTEMPTS} pools in a row ended, or had outdated files")


def held_through(link: SharedLink) -> list[SharedReference]:
    """This process's references to the residents of a link's pool, and of the outdated pools before it."""
    return [reference for reference in alive(references) if reference.link.key == link.key]


def current_connection(link: SharedLink) -> Connection:
    """Connects to a pool that has the files now on disk. A process that holds a resident keeps its pool."""
    connection = link.connection()
    if held_through(link):
        return connection
    with suppress(PoolBroken):
        if _is_current(link, connection, time.monotonic(), None):
            return connection
    link.move_on(connection)
    _leave_if_unused(connection)
    return link.connection()


def _is_current(link: SharedLink, connection: Connection, since: float, order: _Order | None) -> bool:
    """Whether the pool has the files that a load which began at `since` would read. If not, it becomes outdated."""
    # A file that this process appends to is a log, whose changes do not count.
    logs = {file.path for file in open_files() if file.flags & os.O_APPEND}
    check = partial(CheckSources, sources=[], argv=link.setup.inheritance.argv, logs=logs, since=since)
    if order is not None:
        # Links are followed only now, as a deployment may have pointed one elsewhere.
        path = link.server.path
        sources = [(kind, name, locate(kind, absolute, path)) for kind, name, absolute in order.sources]
        check = partial(check, sources=sources, token=order.token, variables=order.variables, latest=link.variables)
    if reason := connection.ask(check):
        logger.warning("this process moves to a second pool, as %s.", reason.decode(errors="backslashreplace"))
    return not reason


def _leave_if_unused(connection: Connection) -> None:
    """Leaves an outdated pool in which this process holds no resident. That pool ends with its last caller."""
    if connection.is_outdated and not any(reference._held_at is connection for reference in alive(references)):
        connection.close()


def _sources(recipe: Recipe, modules: set[str]) -> list[tuple[str, bytes, bytes]]:
    """The modules and paths that a recipe names. In a pool that another app started, they may mean other files."""
    named = [recipe.factory.partition(":")[0]] if isinstance(recipe.factory, str) else []
    packages = {module.partition(".")[0] for module in (*modules, *named)}
    packages -= {*MAIN_NAMES, *sys.stdlib_module_names}
    sources = [("module", name, name) for name in map(os.fsencode, sorted(packages))]
    for argument in (*recipe.args, *recipe.kwargs.values()):
        if isinstance(argument, str | os.PathLike) and os.path.exists(argument):
            path = os.fsencode(argument)
            sources.append(("path", path, os.path.join(os.getcwdb(), path)))
    return sources


def _rebuild(
    key: str,
    name: str | None,
    options: PoolSetup,
    initializer: Pickled | None,
    order: _Order,
    last_seen: tuple[int, str] | None,
    description: Description,
) -> SharedReference:
    """Unpickles a reference, as the one that this process has already if there is one."""
    reference = references.get((key, order.key))
    if reference is None:
        setup = msgspec.structs.replace(options, inheritance=inheritance(server.this_server()))
        survey.note_new_pool()
        link = SharedLink(name, setup, initializer)
        if context.worker is not None:  # a worker belongs to its caller's server, but might compute another key
            link.key = key
        reference = SharedReference(link, order)
        reference._last_seen, reference.description = last_seen, description
        reference = references.setdefault((key, order.key), reference)
    return reference


def _place_of_load() -> list[tuple[str, str, str]]:
    """The line that calls gpupool, and the line of the module whose import has led there, if any.

    The lines in between would differ with the request or the signal that a server happens to be handling. A line is
    known by its text and not its number, so that an edit above it does not make a worker build a second copy.
    """
    frames = list(_users_frames())
    importing = [frame for frame in frames if _is_top_level(frame)][:1]
    imported = [frame for frame in importing if frame.f_globals.get("__name__") not in MAIN_NAMES]
    return list(map(_line, dict.fromkeys(frames[:1] + imported)))


def is_importing() -> bool:
    """Whether a module's top level is nearer on the stack than the worker's call of a factory or task."""
    return any(map(_is_top_level, _users_frames()))


def _users_frames() -> Iterator[FrameType]:
    """The stack outwards from here, without gpupool's own frames. In a worker it ends at the factory or task."""
    frames = context.frames_of_call(sys._getframe(1))
    return (frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("gpupool."))


def _is_top_level(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _line(frame: FrameType) -> tuple[str, str, str]:
    file = frame.f_code.co_filename
    linecache.checkcache(file)  # the module may have been edited and reloaded
    return os.path.abspath(file), frame.f_code.co_qualname, linecache.getline(file, frame.f_lineno).strip()

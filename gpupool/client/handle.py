"""A handle is the caller's picklable stand-in for a resident. Its reference knows how to reach that resident.

A handle reserves no names, so all of its own state lies under one dunder.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec

from gpupool import context
from gpupool.client.calls import Call
from gpupool.client.connection import Connection
from gpupool.client.encoding import Batcher, Work
from gpupool.client.link import Link
from gpupool.description import Description, Manual
from gpupool.forks import after_fork, notice_children, notice_fork, when_forking
from gpupool.protocol.messages import CallKind, ClosePin, Describe, Label, Load, Loaded, Unload, Variables
from gpupool.reentry import unless_exiting
from gpupool.values.attributes import MethodMarker
from gpupool.values.exceptions import exception_for
from gpupool.values.pickling import Pickled
from gpupool.values.recipes import recipe_file

REMOTE = object()  # stands in for the local object everywhere but in the resident's own workers

H = TypeVar("H", bound="Handle")

_only_references: set[object] = set()  # the identities of residents whose handles have never left this process
when_forking(_only_references.clear)
after_fork(_only_references.clear)  # a fork from C runs no hook beforehand


class Reference:
    """Leads to a resident of a private pool. When that pool ends, so does the resident."""

    def __init__(self, link: Link, resident: int, description: Description) -> None:
        self.link = link
        self.resident = resident
        self.description = description
        self.classes: list[type] = []  # the recipe's, which results may be instances of
        self._batchers: dict[str, Batcher] = {}
        self._described_at = 0  # how many reloads its connection had seen

    @property
    def identity(self) -> object:
        """Equal for all references to the same resident."""
        return self.link.address, self.resident

    def local(self) -> Any:
        """Gives the resident itself if it lives in this process, and otherwise `REMOTE`.

        A handle that arrives in its own worker turns into the resident. One that arrived while that had failed finds it
        here once it is back.
        """
        if context.worker is None or context.worker.address != self.link.address:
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

    def work(self, method: str) -> Work:
        connection, resident = self.connect()
        work = Work(connection, self, None, resident, method)
        description = self._describe_over(connection)
        work.takes_feed = description.signature is not None and method == "run"
        if (batchable := description.batchable.get(method)) is not None:
            if method not in self._batchers or self._batchers[method].described is not batchable:
                self._batchers[method] = Batcher(batchable)
            work.batcher = self._batchers[method]
        return work

    def describe(self) -> Description:
        """Gives the resident's description, as of its last reload."""
        return self._describe_over(self.ready_connection())

    def _describe_over(self, connection: Connection | None) -> Description:
        if connection is not None and connection.is_open and (reloads := connection.reloads) != self._described_at:
            self.set_description(connection.ask(partial(Describe, resident=self.resident)), reloads)
        return self.description

    def set_description(self, packed: bytes, reloads: int) -> None:
        self.description, self._described_at = msgspec.msgpack.decode(packed, type=Description), reloads

    def label(self, name: str) -> None:
        connection, resident = self.connect()
        connection.ask(partial(Label, resident=resident, name=name))

    def reduce(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Says how another process builds the same reference, in the manner of `__reduce__`."""
        return _rebuild, (self.link.address, self.resident, self.description.brief())

    def in_own_worker(self) -> Any:
        """Gives the resident itself to a handle that has just arrived in one of its workers, and otherwise `REMOTE`."""
        worker = context.worker
        if worker is None or worker.address != self.link.address or self.resident not in worker.residents:
            return REMOTE
        worker.resolved.add(self.resident)
        worker.lend(worker.residents[self.resident])
        return worker.residents[self.resident]


class OwnReference(Reference):
    """The reference that a load gave. If it was never pickled or forked, it frees the resident when it is collected."""

    _is_built = False  # Ctrl-C can leave it otherwise

    def __init__(self, link: Link, resident: int, description: Description) -> None:
        super().__init__(link, resident, description)
        with suppress(OSError):  # with no descriptor left to watch for forks by, the resident stays
            notice_children()
            _only_references.add(self.identity)
        self._is_built = True

    def reduce(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        _only_references.discard(self.identity)
        return super().reduce()

    @unless_exiting
    def __del__(self) -> None:
        if self._is_built and self.identity in _only_references and (connection := self.ready_connection()):
            with suppress(OSError, KeyError):
                notice_children()  # a fork from C has the handle too
                _only_references.remove(self.identity)
                connection.send(Unload(0, self.resident))


class PinnedReference(Reference):
    """Leads to one worker's resident. It never moves to another pool, as that worker's state would stay behind."""

    def __init__(self, original: Reference) -> None:
        self.connection, resident = original.connect()
        super().__init__(original.link, resident, original.describe())
        self._original = original  # held, as a resident may live only while its reference does
        self.pin = self.connection.new_id()

    @unless_exiting
    def close(self) -> None:
        self.connection.send(ClosePin(self.pin))

    def local(self) -> Any:
        return REMOTE

    def ready_connection(self) -> Connection:
        return self.connection

    def connect(self) -> tuple[Connection, int]:
        return self.connection, self.resident

    def work(self, method: str) -> Work:
        takes_feed = self.description.signature is not None and method == "run"
        return Work(self.connection, self, None, self.resident, method, pin=self.pin, takes_feed=takes_feed)

    def reduce(self) -> Any:
        raise TypeError("a pinned handle cannot leave its process; send the original, and pin it there")


def load(
    connection: Connection, recipe: Pickled, name: str, token: str | None = None, variables: Variables | None = None
) -> Loaded:
    """Has every worker build a resident, and waits until they have."""
    with recipe_file(recipe) as fd:
        key = connection.deposit(fd)
    printable = name.encode(errors="backslashreplace").decode()
    try:
        answer = connection.ask(partial(Load, resident=key, name=printable, token=token, variables=variables))
    except KeyboardInterrupt:
        connection.send(Unload(0, key))  # there will be no handle to unload it by
        raise
    return msgspec.msgpack.decode(answer, type=Loaded)


def _rebuild(address: str, resident: int, description: Description) -> Reference:
    return Reference(Link(address), resident, description)


class Handle:
    """Stands for an object that lives in a pool's workers. Calling it or its methods calls that object."""

    __slots__ = ("__gpupool__", "__weakref__")
    __gpupool__: Reference

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Method(self, "")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Protocols and notebooks probe for such names, and a probe must not wait behind the pool's queue.
        if name.startswith(("__", "_ipython_", "_repr_")):
            raise AttributeError(name)
        reference = self.__gpupool__
        if (local := reference.local()) is not REMOTE:
            return getattr(local, name)
        if name not in reference.description.methods:
            value = Call(reference.work("")).send(CallKind.ATTRIBUTE, name).result()
            if not isinstance(value, MethodMarker):
                return value
        return Method(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_local_to_change(self, name), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_local_to_change(self, name), name)

    def __dir__(self) -> list[str]:
        return self.__gpupool__.description.methods

    def __repr__(self) -> str:
        return f"<gpupool handle of {self.__gpupool__.description.type_name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return arrive, (type(self), *self.__gpupool__.reduce())

    def __deepcopy__(self, memo: object = None) -> "Handle":
        return self

    __copy__ = __deepcopy__


class Method:
    # A resident's method, or with no name the resident itself, ready to be called. Its docstring is that method's.

    __slots__ = ("_handle", "_name", "_settings")

    def __init__(self, handle: Handle, name: str, settings: dict[str, Any] | None = None) -> None:
        self._handle = handle
        self._name = name
        self._settings = settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        local = self._handle.__gpupool__.local()
        if local is not REMOTE:
            return (getattr(local, self._name) if self._name else local)(*args, **kwargs)
        return Call(self.work()).start(args, kwargs).result()

    @property
    def is_ready(self) -> bool:
        """Whether `work` returns without waiting for a pool or a load."""
        return self._handle.__gpupool__.ready_connection() is not None

    def work(self) -> Work:
        work = self._handle.__gpupool__.work(self._name)
        if work.connection.pool.limits.retries is None and work.takes_feed:
            work.retries = 1  # a session's `run` is pure
        return replace(work, **self._settings) if self._settings else work

    def with_settings(self, settings: dict[str, Any]) -> "Method":
        """Gives the same method with further fields of `Work` set, as `gpupool.options` does."""
        return Method(self._handle, self._name, {**(self._settings or {}), **settings})

    # What `help`, IPython and `inspect` ask. None of it needs a call to a worker.

    @property
    def __name__(self) -> str:
        return self._name or "__call__"

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self._manual().doc

    @property
    def __signature__(self) -> inspect.Signature:
        return self._manual().signature()

    def __get__(self, instance: object, owner: object = None) -> "Method":
        """It is bound already. Having this makes `help` take it for a routine."""
        return self

    def _manual(self) -> Manual:
        return self._handle.__gpupool__.description.manuals.get(self.__name__, Manual())

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._handle!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _method_arrives, (self._handle, self._name, self._settings)


def make_handle(kind: type[H], reference: Reference) -> H:
    handle = object.__new__(kind)
    object.__setattr__(handle, "__gpupool__", reference)
    return handle


def remote_method(target: object) -> Method | None:
    """Gives `target` as a `Method`, or None if calling it would run it in this process."""
    if isinstance(target, Handle):
        target = Method(target, "")
    return target if isinstance(target, Method) and target._handle.__gpupool__.local() is REMOTE else None


def _local_to_change(handle: Handle, name: str) -> object:
    local = handle.__gpupool__.local()
    if local is REMOTE:
        raise AttributeError(
            f"cannot change {name!r} through a handle, as each worker has its own "
            f"{handle.__gpupool__.description.type_name}. Pass the value to the factory, or to each call."
        )
    return local


def arrive(kind: type[Handle], rebuild: Callable[..., Reference], arguments: tuple[Any, ...]) -> object:
    """Unpickles a handle. In one of the resident's own workers it gives the resident itself."""
    reference = rebuild(*arguments)
    local = reference.in_own_worker()
    return make_handle(kind, reference) if local is REMOTE else local


def _method_arrives(target: Any, name: str, settings: dict[str, Any] | None) -> object:
    if isinstance(target, Handle):
        return Method(target, name, settings)
    return getattr(target, name) if name else target

"""A handle is the caller's picklable stand-in for a resident. Its reference knows how to reach that resident.

Any ordinary name may belong to the resident, so a handle keeps all of its own state in `__gpupool__`.
"""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

from msgspec import structs

from gpupool import context
from gpupool.client.calls.broadcasts import call_in_all_workers
from gpupool.client.calls.call import Call
from gpupool.client.calls.encoding import Work
from gpupool.client.handles.references import REMOTE, Reference
from gpupool.description import Manual
from gpupool.protocol.messages import CallKind
from gpupool.values.attributes import MethodMarker

H = TypeVar("H", bound="Handle")


class Handle:
    """Stands for an object that lives in a pool's workers. Calling it or its methods calls that object.

    An attribute that is plain data is read as a copy. Operators such as `len` are not forwarded. A handle works from
    any thread, and in any of the user's processes on this machine. In one of its own workers it becomes the object.

    A method that returns its own object gives the handle, if the call has reached every copy that the handle leads to:
    the pool has one worker, or the call is pinned or broadcast. Otherwise the call raises `GpuPoolError`.
    """

    __slots__ = ("__gpupool__", "__weakref__")
    __gpupool__: Reference

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Method(self, "")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Protocols and notebooks probe for such names, and a probe must not wait behind the pool's queue.
        if name.startswith(("__", "_ipython_", "_repr_")):
            raise AttributeError(name)
        reference = self.__gpupool__
        if context.worker is not None and (local := reference.local()) is not REMOTE:
            return getattr(local, name)
        if name not in reference.description.methods:
            value = Call(Method(self, "").work()).send(CallKind.ATTRIBUTE, name).result()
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
    # A resident's method, ready to be called. The name "" stands for the resident itself.
    # This class has no docstring, as its `__doc__` gives the method's.

    __slots__ = ("_handle", "_name", "_settings")

    def __init__(self, handle: Handle, name: str, settings: dict[str, Any] | None = None) -> None:
        self._handle = handle
        self._name = name
        self._settings = settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if context.worker is not None and (local := self._handle.__gpupool__.local()) is not REMOTE:
            return (getattr(local, self._name) if self._name else local)(*args, **kwargs)
        work = self.ready_work() or self.work()
        if work.sets_mode:
            return call_in_all_workers(work, args, kwargs)[0]
        return Call(work).start(args, kwargs).result()

    def ready_work(self) -> Work | None:
        """Gives the method's `Work`, or None if making it may have to wait for a pool, a load or a description."""
        reference = self._handle.__gpupool__
        work = reference.works.get(self._name)
        if work is None or not work.connection.is_usable() or work.connection.reloads != reference.described_at:
            return self.work() if reference.is_ready() else None
        if self._settings:
            return structs.replace(work, keeper=self._handle, request=None, **self._settings)
        return structs.replace(work, keeper=self._handle)

    def work(self) -> Work:
        work = self._handle.__gpupool__.work(self._name)
        return structs.replace(work, keeper=self._handle, request=None, **(self._settings or {}))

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

    @property
    def __code__(self) -> CodeType:
        """With the two names below, this makes a generator method pass `inspect.isgeneratorfunction`."""
        if self.__name__ not in self._handle.__gpupool__.description.generators:
            raise AttributeError("__code__")
        return _any_generator.__code__

    __defaults__ = __kwdefaults__ = None

    def __get__(self, instance: object, owner: object = None) -> "Method":
        """The method is bound already. `help` needs `__get__` to take it for a routine."""
        return self

    def _manual(self) -> Manual:
        return self._handle.__gpupool__.description.manuals.get(self.__name__, Manual())

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._handle!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _method_arrives, (self._handle, self._name, self._settings)


def _any_generator(*args: Any, **kwargs: Any) -> Iterator[Any]:
    yield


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

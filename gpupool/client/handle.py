"""A handle: the caller's picklable stand-in for a resident.

A handle reserves no names, so all of its own state lies under one dunder.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from gpupool.client.calls import Call
from gpupool.client.reference import REMOTE, Reference
from gpupool.client.work import Work
from gpupool.wire.frozen import MethodMarker
from gpupool.wire.messages import Spread

H = TypeVar("H", bound="Handle")


class Handle:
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
            value = Call(reference.work("")).send(Spread.ATTRIBUTE, name).result()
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
        return _arrive, (type(self), *self.__gpupool__.reduce())

    def __deepcopy__(self, memo: object = None) -> "Handle":
        return self

    __copy__ = __deepcopy__


class Method:
    """A resident's method, or with no name the resident itself, ready to be called."""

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
        if work.connection.pool.limits.retries is None and self._name in getattr(type(self._handle), "__pure__", ()):
            work.retries = 1
        return replace(work, **self._settings) if self._settings else work

    def with_settings(self, settings: dict[str, Any]) -> "Method":
        return Method(self._handle, self._name, {**(self._settings or {}), **settings})

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._handle!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _method_arrives, (self._handle, self._name, self._settings)


def make_handle(kind: type[H], reference: Reference) -> H:
    handle = object.__new__(kind)
    object.__setattr__(handle, "__gpupool__", reference)
    return handle


def remote_method(target: object) -> Method | None:
    """None if calling `target` would run it in this process."""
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


def _arrive(kind: type[Handle], rebuild: Callable[..., Reference], arguments: tuple[Any, ...]) -> object:
    reference = rebuild(*arguments)
    local = reference.in_own_worker()
    return make_handle(kind, reference) if local is REMOTE else local


def _method_arrives(target: Any, name: str, settings: dict[str, Any] | None) -> object:
    if isinstance(target, Handle):
        return Method(target, name, settings)
    return getattr(target, name) if name else target

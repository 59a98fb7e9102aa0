"""A handle: the caller's picklable stand-in for a resident.

A handle reserves no names, so all of its own state lies under one dunder.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from gpupool.client.calls import Call
from gpupool.client.link import Link
from gpupool.client.work import Work
from gpupool.wire import context
from gpupool.wire.frozen import MethodMarker
from gpupool.wire.messages import Spread


@dataclass(slots=True)
class Reference:
    link: Link
    resident: int
    type_name: str
    methods: tuple[str, ...]
    classes: list[type] = field(default_factory=list)  # the recipe's, which results may be instances of

    def work(self, method: str) -> Work:
        if context.worker is not None and context.worker.address == self.link.address:
            # Otherwise the handle would have become the local object.
            raise ValueError("this resident has been unloaded")
        return Work(self.link, None, self.resident, method)


class Handle:
    __slots__ = ("__gpupool__", "__weakref__")
    __gpupool__: Reference

    def __init__(self, reference: Reference) -> None:
        object.__setattr__(self, "__gpupool__", reference)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Method(self, "")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Protocols and notebooks probe for such names, and a probe must not wait behind the pool's queue.
        if name.startswith(("__", "_ipython_", "_repr_")):
            raise AttributeError(name)
        if name not in self.__gpupool__.methods:
            value = Call(self.__gpupool__.work("")).send(Spread.ATTRIBUTE, name).result()
            if not isinstance(value, MethodMarker):
                return value
        return Method(self, name)

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(
            f"cannot change {name!r} through a handle, as each worker has its own {self.__gpupool__.type_name}. "
            "Pass the value to the factory, or to each call."
        )

    __delattr__ = __setattr__

    def __dir__(self) -> tuple[str, ...]:
        return self.__gpupool__.methods

    def __repr__(self) -> str:
        return f"<gpupool handle of {self.__gpupool__.type_name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        it = self.__gpupool__
        return _arrive, (type(self), it.link.address, it.resident, it.type_name, it.methods)

    def __deepcopy__(self, memo: object = None) -> "Handle":
        return self

    __copy__ = __deepcopy__


class Method:
    """A resident's method, or with no name the resident itself, ready to be called."""

    __slots__ = ("_handle", "_name")

    def __init__(self, handle: Handle, name: str) -> None:
        self._handle = handle
        self._name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Call(self.work()).start(args, kwargs).result()

    def work(self) -> Work:
        work = self._handle.__gpupool__.work(self._name)
        return replace(work, is_pure=True) if self._name in getattr(type(self._handle), "__pure__", ()) else work

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._handle!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._handle, self._name or "__call__")


def remote_work(target: object) -> Work | None:
    """What calling `target` would ask of a pool, or None if it is a local callable."""
    if isinstance(target, Handle):
        target = Method(target, "")
    return target.work() if isinstance(target, Method) else None


def _arrive(kind: type[Handle], address: str, resident: int, type_name: str, methods: tuple[str, ...]) -> object:
    worker = context.worker
    if worker is not None and worker.address == address and resident in worker.residents:
        worker.resolved.add(resident)
        return worker.residents[resident]
    handle = object.__new__(kind)
    Handle.__init__(handle, Reference(Link(address), resident, type_name, methods))
    return handle

"""Tells whether a call has kept something: whether a resident or a global holds more than it did.

That is what sets weights that load on first use apart from data that is read and forgotten. An empty place that
is filled counts, and so does a new key. A value that replaces another does not, nor does a list that grows.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from gpupool.values.pickling import CachedFunction

_MOST_OBJECTS = 2000  # the nearest ones
_MOST_MEMBERS = 200  # of one collection

_COLLECTIONS = (dict, list, set, tuple, deque)
_MAY_BE_EMPTY = (type(None), bool, str, bytes)
_LEAVES = (*_MAY_BE_EMPTY, int, float, CodeType, FrameType)


class Snapshot:
    """How full the objects are that the running code can reach, from its globals and from `resident`."""

    def __init__(self, frames: Iterable[FrameType], resident: object) -> None:
        own = [frame for frame in frames if _package(frame.f_globals) not in sys.stdlib_module_names]
        self._names = {name for frame in own for name in frame.f_code.co_names}
        namespaces = {id(frame.f_globals): frame.f_globals for frame in own}
        self._roots = [resident, *(_Named(each, self._names) for each in namespaces.values())]
        self._sizes = dict(self._walk())

    def has_grown(self) -> bool:
        return any(size > self._sizes.get(route, size) for route, size in self._walk())

    def _walk(self) -> Iterator[tuple[int, int]]:
        """Names each object by the route to it. To hold the object itself would keep a discarded model alive."""
        unseen, seen = deque(enumerate(self._roots)), set[int]()
        while unseen and len(seen) < _MOST_OBJECTS:
            route, value = unseen.popleft()
            if (identity := id(value)) not in seen:
                seen.add(identity)
                members = self._members(value)
                yield route, self._size(value, members)
                unseen += ((hash((route, n)), each) for n, each in enumerate(members) if type(each) not in _LEAVES)

    def _size(self, value: Any, members: list[Any]) -> int:
        kind = type(value)
        if kind is CachedFunction:
            return int(value.cache_info().currsize)
        filled = sum(type(member) not in _MAY_BE_EMPTY or bool(member) for member in members)
        if issubclass(kind, dict):
            return filled + dict.__len__(value)
        return min(filled, 1) if kind in _COLLECTIONS else filled

    def _members(self, value: Any) -> list[Any]:
        """No code of the object's own runs here."""
        kind = type(value)
        with suppress(RuntimeError):  # another thread is changing it
            if issubclass(kind, dict):
                attributes = [] if kind is dict else list(_attributes(value))
                return [*islice(dict.values(value), _MOST_MEMBERS), *attributes]
            if kind in _COLLECTIONS:
                return list(islice(value, _MOST_MEMBERS))
        if kind is _Named:
            return [value.namespace.get(name) for name in value.names]
        if issubclass(kind, ModuleType | type):
            namespaces = [vars(each) for each in value.__mro__] if issubclass(kind, type) else _namespace(value)
            own = [each for each in namespaces if _package(each) not in sys.stdlib_module_names]
            return [each.get(name) for each in own for name in self._names]
        if kind is FunctionType:
            return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return list(islice(_attributes(value), _MOST_MEMBERS))


class _Named:
    """The part of a module's globals that the running code names."""

    def __init__(self, namespace: dict[str, Any], names: set[str]) -> None:
        self.namespace = namespace
        self.names = names


def _attributes(value: object) -> Iterator[Any]:
    _namespace(value)  # so that the instance's dict exists, and is what the collector shows from now on
    return iter(gc.get_referents(value))


def _namespace(value: object) -> list[Any]:
    """An object's own dict, if it has one. A proxy's `__dict__` is a property, which may do anything."""
    for base in type(value).__mro__:
        if (descriptor := vars(base).get("__dict__")) is not None:
            is_plain = type(descriptor) in (GetSetDescriptorType, MemberDescriptorType)
            with suppress(Exception):
                return [descriptor.__get__(value)] if is_plain else []
    return []


def _package(namespace: Any) -> str:
    return str(namespace.get("__name__") or namespace.get("__module__") or "builtins").partition(".")[0]

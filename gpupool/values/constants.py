"""Reuses a function's last prelude while its globals are small, plain and unchanged. Most calls then skip a pickle."""

import pickle
import sys
import weakref
from argparse import Namespace
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from gpupool import forks
from gpupool.protocol.messages import pack
from gpupool.values import originals, payloads
from gpupool.values.modules import MAIN_NAMES, goes_by_name
from gpupool.values.objects import ABSENT, ATOMS
from gpupool.values.pickling import INLINE_LIMIT
from gpupool.values.script import Definitions
from gpupool.values.wants import names_used_by

_MOST_CACHED = 64
_MOST_BYTES = 8 * INLINE_LIMIT  # of all a function's constants. More than that would never fit in a message.
_MOST_ENTRIES = 128  # in all its containers. With more, pickling is as quick as checking each entry.


class _Cached(NamedTuple):
    preludes: list[bytes]
    # The versions in the prelude. They are outdated if another call has sent a change that the script has since undone.
    sent: list[tuple["weakref.ref[originals.Record]", object]]


_cache: dict[object, _Cached] = {}  # by process, as a forked child has versions of its own, and by `_cache_key`


def constant_preludes(function: Callable[..., Any]) -> list[bytes]:
    """A list with the function's encoded prelude, or an empty list unless its globals are all small and plain."""
    seen: set[int] = set()
    key = _cache_key(function, seen)
    if key is None:
        return []
    origin = forks.origin
    cached = _cache.get((origin, key))
    if cached is None or any(getattr(record(), "sent", None) is not sent for record, sent in cached.sent):
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        cached = _cache[origin, key] = _encode(function, seen)
    return cached.preludes


def _encode(function: object, seen: set[int]) -> _Cached:
    definitions = Definitions()
    stream = pickle.dumps(definitions.prelude_of(function)._replace(is_constant=True), 5)
    drafts = definitions.collector.drafts.values() if definitions.collector else ()
    changeable = [draft.record for draft in drafts if draft.has_state]
    # An object may be a part of another global. That global is then in the prelude, but the key would miss its changes.
    if len(stream) >= INLINE_LIMIT or not seen.issuperset(id(each.value) for each in changeable):
        return _Cached([], [])
    return _Cached([pack(payloads.Short(stream))], [(weakref.ref(each), each.sent) for each in changeable])


def _cache_key(function: object, seen: set[int]) -> tuple[object, ...] | None:
    """A key that changes with anything that the function refers to, or None. `seen` gains the containers' ids."""
    # The submodules and whereabouts that go with a function depend on what has been imported, and from where.
    parts: list[object] = [len(sys.modules), *sys.path, *originals.rebindings().items()]
    unseen: list[Any] = [function]
    size = entries = 0  # a cache must not keep large values alive
    while unseen:
        value = unseen.pop()
        kind = type(value)
        parts.append(id(value))  # as 0.0 == -0.0 and 1 == True
        if kind in ATOMS or value is ABSENT:
            parts.append(value)
            size += value.__sizeof__()
        elif id(value) in seen:
            continue
        elif kind in (tuple, list, set, dict, Namespace, SimpleNamespace):
            contents = vars(value) if kind in (Namespace, SimpleNamespace) else value
            entries += len(contents)
            if entries > _MOST_ENTRIES:
                return None
            parts += kind, len(contents)
            unseen += [*contents, *contents.values()] if type(contents) is dict else contents
            seen.add(id(value))
        elif kind is FunctionType and value.__globals__.get("__name__") in MAIN_NAMES:
            if value.__closure__ or value.__kwdefaults__ or value.__dict__:
                return None
            named, guessed = names_used_by(value)
            names, namespace = named + guessed, value.__globals__
            parts += weakref.ref(value), value.__code__, *names
            unseen += value.__defaults__, *[namespace.get(name, ABSENT) for name in names]
            seen.add(id(value))
        elif hasattr(kind, "__gpupool__"):
            parts.append(weakref.ref(value))  # a handle, which must not keep its pool alive from here
            unseen.append(getattr(value, "__dict__", None))  # a session may have attributes of its own
            seen.add(id(value))
        elif isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type) and goes_by_name(value):
            parts.append(value)
        else:
            return None
    return tuple(parts) if size <= _MOST_BYTES else None

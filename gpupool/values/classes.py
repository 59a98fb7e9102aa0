"""Keeps one identity for each class that travels by value, such as those of `__main__`.

With plain cloudpickle, an instance that comes back from a worker overwrites the methods and attributes of
the caller's own class. Here a class has an id, and only a copy is ever written to.
"""

import os
import threading
import weakref
from collections.abc import Callable
from itertools import count
from typing import Any

ClassId = tuple[int, int]  # the process that defined it, and a serial number

origin = int.from_bytes(os.urandom(7))

_lock = threading.RLock()
_serials = count()
_ids: weakref.WeakKeyDictionary[type, ClassId] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[ClassId, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakSet[type] = weakref.WeakSet()


def known_id(cls: type) -> ClassId | None:
    return _ids.get(cls)


def reduce_by_value(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rewrites cloudpickle's reduction of a class."""
    make_skeleton, arguments, state, _, _, set_state = reduced
    # Pickling an instance adds this cache, which would make an unchanged class look changed.
    state[0].pop("__slotnames__", None)
    with _lock:
        if cls not in _ids:
            _register(cls, (origin, next(_serials)))
    return _skeleton, (_ids[cls], make_skeleton, arguments), (set_state, state), None, None, _fill


def by_id(class_id: ClassId, name: str) -> type:
    cls = _classes.get(class_id)
    if cls is None:
        raise TypeError(f"the class {name} no longer exists in the process that defined it")
    return cls


def _register(cls: type, class_id: ClassId) -> None:
    _ids[cls] = class_id
    _classes[class_id] = cls


def _skeleton(class_id: ClassId, make_skeleton: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    with _lock:
        cls = _classes.get(class_id)
        if cls is None:
            cls = make_skeleton(*arguments)
            _register(cls, class_id)
            _copies.add(cls)
        return cls


def _fill(cls: type, setter_and_state: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls in _copies:
        set_state, state = setter_and_state
        set_state(cls, state)


def _after_fork() -> None:
    global origin, _lock
    origin, _lock = int.from_bytes(os.urandom(7)), threading.RLock()


os.register_at_fork(after_in_child=_after_fork)

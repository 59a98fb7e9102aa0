"""Finds a call that waits for a lock which a paused generator holds. It reads their frames from another thread.

A worker runs one piece of code at a time, so that generator could never take the step that frees the lock.
"""

import dis
import gc
import inspect
import sys
import threading
from collections import deque
from collections.abc import Iterable
from types import AsyncGeneratorType, BuiltinMethodType, CellType, CodeType, FrameType, GeneratorType, MethodType
from typing import Any

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore)
_TAKING = ("acquire", "__enter__")
_PARTS_OF_A_CALL = ("CALL", "LOAD_CONST", "KW_NAMES")  # instructions that follow the name in `acquire(blocking=True)`
_MOST_DOTS = 3  # in the name of a lock, such as `self.predictor.lock`


def held_by(generator: Any) -> set[Any]:
    """The locks that a paused generator holds, or any generator that it is reading, as through `enumerate`."""
    locks, unseen = set(), [generator]
    seen: dict[int, object] = {}
    while unseen:
        value = unseen.pop()
        is_entered = False
        if type(value) in (MethodType, BuiltinMethodType):  # a `with` block keeps its object's `__exit__`
            is_entered, value = getattr(value, "__name__", "") in ("__exit__", "__aexit__"), value.__self__
        if _is_lock(value):
            locks.add(value)
        elif (is_entered or _may_lead_to_generator(type(value))) and id(value) not in seen:
            seen[id(value)] = value
            parts = gc.get_referents(value)  # of a generator, its variables and its stack
            if type(value) in (GeneratorType, AsyncGeneratorType):
                frame = value.gi_frame if type(value) is GeneratorType else value.ag_frame
                if frame is not None and "release" in frame.f_code.co_names:
                    locks |= _named_in(frame)
            else:  # an object may keep its attributes in a dict
                parts += gc.get_referents(*[each for each in parts if type(each) is dict])
            unseen += parts
    return locks


def _may_lead_to_generator(kind: type) -> bool:
    return kind in (tuple, deque, CellType) or hasattr(kind, "__next__") or hasattr(kind, "__anext__")


def awaited_by(threads: Iterable[int | None]) -> set[tuple[object, Any]]:
    """The locks that these threads may be waiting for, each with the place of that wait."""
    frames = sys._current_frames()
    awaited: set[tuple[object, Any]] = set()
    for thread in threads:
        frame = frames.get(thread or 0)
        while frame is not None and frame.f_globals is vars(threading):
            frame = frame.f_back
        if frame is not None and _takes_lock(frame.f_code, frame.f_lasti):
            awaited |= {((frame, frame.f_lasti), lock) for lock in _named_in(frame)}
    return awaited


def is_awaited_by_task(lock: object) -> bool:
    return _is_asyncios(lock) and bool(getattr(lock, "_waiters", None))


def _takes_lock(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` enters a `with` block, or calls `acquire()`."""
    steps = [each for each in dis.get_instructions(code) if each.offset <= offset]
    steps = [each for each in steps if not any(word in each.opname for word in _PARTS_OF_A_CALL)]
    return bool(steps) and (steps[-1].opname == "BEFORE_WITH" or steps[-1].argrepr.split(" ")[0] in _TAKING)


def _named_in(frame: FrameType) -> set[Any]:
    """The locks that a frame's code can name. Looking for them runs none of the user's code."""
    names = frame.f_code.co_names
    values: list[Any] = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    found = values.copy()
    for _ in range(_MOST_DOTS):
        attributes = [inspect.getattr_static(value, name, None) for value in values for name in names]
        values = list({id(each): each for each in attributes}.values())
        found += values
    found += [entry for value in found if issubclass(type(value), dict) for entry in list(dict.values(value))]
    return set(filter(_is_lock, found))


def _is_lock(value: object) -> bool:
    return issubclass(type(value), _LOCKS) or _is_asyncios(value)


def _is_asyncios(value: object) -> bool:
    return type(value).__module__ == "asyncio.locks" and hasattr(type(value), "release")

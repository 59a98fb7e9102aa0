"""Finds the locks that a call is waiting for, and the paused generators that hold them.

A lock does not record its holder, and a thread does not record what it waits for. So both are read from frames, in ways
that run none of the user's code.
"""

import dis
import gc
import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from itertools import pairwise
from types import (
    AsyncGeneratorType,
    BuiltinMethodType,
    CellType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
)
from typing import Any

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore)
_TAKING, _LEAVING = ("acquire", "__enter__"), ("__exit__", "__aexit__")
_PARTS_OF_A_CALL = ("CALL", "LOAD_CONST", "KW_NAMES")  # instructions that follow the name in `acquire(blocking=True)`
# A generator that is reached through one of these is being read by other code, which can still make it free its lock.
_RUN_BY_THEMSELVES = (FrameType, CoroutineType, threading.Thread)
_MOST_DOTS = 3  # in the name of a lock, such as `self.predictor.lock`

Wait = tuple[object, Any]  # where some code waits, and for which lock


def waits_of_threads(threads: Iterable[int]) -> set[Wait]:
    """For each thread that is at a `with` or an `acquire()`, a wait for every lock that its function names."""
    waits: set[Wait] = set()
    for frame in map(sys._current_frames().get, threads):
        while frame is not None and frame.f_globals is vars(threading):
            frame = frame.f_back
        if frame is not None and _takes_lock(frame.f_code, frame.f_lasti):
            waits |= {((frame, frame.f_lasti), lock) for lock in _locks_named_in(frame)}
    return waits


def waits_of_tasks(loop: Any) -> set[Wait]:
    """The waits for asyncio's locks. Such a lock is a variable of the innermost coroutine that a task awaits."""

    def parts_of(value: object) -> list[object]:
        is_awaited = type(value) is AsyncGeneratorType or hasattr(type(value), "__await__")
        return gc.get_referents(value) if is_awaited else []

    coroutines = [task.get_coro() for task in sys.modules["asyncio"].all_tasks(loop)]
    return {(loop, each) for each in _reachable(coroutines, parts_of) if _is_asyncio_lock(each) and each._waiters}


class Search:
    """One search for the holders of some locks. It may visit a whole model, so it is made only once a call waits."""

    def __init__(self, locks: set[Any]) -> None:
        self._locks = locks
        # By id, the objects not to look into. Through a module's globals, every object could be reached.
        self._skipped = set(map(id, gc.get_referents(*sys.modules.values())))
        # Another thread may be reading any generator that it can reach. Closing one would end its loop in silence.
        self._shared = set(map(id, _reachable(_values_of_other_threads(), self._parts_of)))

    def holders(self, generator: Any) -> list[Any]:
        """The paused generators that hold one of the locks: `generator` itself, and any that it alone can reach."""
        reached = _reachable([generator], self._parts_of)
        own = [each for each in reached if each is generator or id(each) not in self._shared]
        holders = [each for each in own if _paused_frame(each) and _locks_held_by(each) & self._locks]
        if not holders:  # so a model that many streams share is visited once
            self._skipped.update(map(id, reached))
        return holders

    def _parts_of(self, value: object) -> list[object]:
        if id(value) in self._skipped or issubclass(type(value), (type, *_RUN_BY_THEMSELVES)):
            return []
        parts = list(filter(gc.is_tracked, gc.get_referents(value)))
        if type(value) not in (GeneratorType, AsyncGeneratorType):
            return parts
        frame = _paused_frame(value)
        return [] if frame is None else [*parts, *map(frame.f_globals.get, frame.f_code.co_names)]


def _values_of_other_threads() -> list[object]:
    """The variables of the threads that the user's code has started, and the globals that their functions name."""
    frames, values = sys._current_frames(), list[object]()
    for thread in threading.enumerate():
        # The worker's own threads are no `Thread`s, but get a dummy one if they log.
        if thread is not threading.main_thread() and not isinstance(thread, threading._DummyThread):
            frame = frames.get(thread.ident or 0)
            while frame is not None:
                values += _values_in(frame)
                frame = frame.f_back
    return values


def _values_in(frame: FrameType) -> list[Any]:
    return [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]


def _reachable(roots: Iterable[object], parts_of: Callable[[Any], list[object]]) -> list[Any]:
    """The roots, their parts, the parts of those, and so on. The nearest come first."""
    found: dict[int, object] = {}
    waiting = deque(roots)
    while waiting:
        value = waiting.popleft()
        if id(value) not in found:
            found[id(value)] = value
            waiting += parts_of(value)
    return list(found.values())


def _paused_frame(value: Any) -> FrameType | None:
    if type(value) is GeneratorType and not value.gi_running:
        return value.gi_frame
    if type(value) is AsyncGeneratorType and not value.ag_running:
        return value.ag_frame
    return None


def _locks_held_by(generator: Any) -> set[Any]:
    """The locks in a generator's variables and `with` blocks. If it calls `release`, also every lock that it names."""
    parts = gc.get_referents(generator)
    for function, entered in pairwise(parts.copy()):  # from Python 3.14, a `with` block keeps its `__exit__` unbound
        if type(function) is FunctionType and function.__name__ in _LEAVING:
            parts.append(MethodType(function, entered))
    locks = set(filter(_is_lock, _reachable(parts, _entered_objects)))
    frame = _paused_frame(generator)
    if frame is not None and "release" in frame.f_code.co_names:
        locks |= _locks_named_in(frame)
    return locks


def _entered_objects(value: Any) -> list[object]:
    """A `with` block keeps its object's `__exit__`. That object may be a lock, or keep one, as an `ExitStack` does."""
    if type(value) in (tuple, deque, CellType):
        return gc.get_referents(value)
    if type(value) not in (MethodType, BuiltinMethodType) or getattr(value, "__name__", "") not in _LEAVING:
        return []
    attributes = gc.get_referents(value.__self__)
    dicts = [each for each in attributes if type(each) is dict]  # an object may keep its attributes in one
    return [value.__self__, *attributes, *gc.get_referents(*dicts)]


def _takes_lock(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` enters a `with` block, or calls `acquire()`."""
    steps = [each for each in dis.get_instructions(code) if each.offset <= offset]
    steps = [each for each in steps if not any(word in each.opname for word in _PARTS_OF_A_CALL)]
    return bool(steps) and (steps[-1].opname == "BEFORE_WITH" or steps[-1].argrepr.split(" ")[0] in _TAKING)


def _locks_named_in(frame: FrameType) -> set[Any]:
    """The locks among a frame's variables, the globals and attributes that its code names, and their dicts' values."""
    names = frame.f_code.co_names
    values = _values_in(frame)
    found = values.copy()
    for _ in range(_MOST_DOTS):
        attributes = [inspect.getattr_static(value, name, None) for value in values for name in names]
        values = list({id(each): each for each in attributes}.values())
        found += values
    dicts = [value for value in found if issubclass(type(value), dict)]
    for each in dicts:
        found += dict.values(each)
    return set(filter(_is_lock, found))


def _is_lock(value: object) -> bool:
    return issubclass(type(value), _LOCKS) or _is_asyncio_lock(value)


def _is_asyncio_lock(value: object) -> bool:
    return type(value).__module__ == "asyncio.locks" and hasattr(type(value), "release")

"""Gives a resident's methods the globals of its load, when a task that needs other values calls them.

In its own worker a handle is the resident itself, so nothing stands between a task and a method. Python's profile hook
sees such a call, and switches the globals as it starts and ends. The hook slows Python down, so it is set only while
the running call and a resident within its reach need different values of one global.

All threads have the same globals. So the call fails if another thread needs a switch, if the task has replaced the
hook, or if the hook cannot tell whose code is running. On Python 3.11 a thread that is older than the call cannot be
given a hook. Such a thread can call a resident unnoticed, and then sees the call's globals.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType

from gpupool.errors import GpuPoolError
from gpupool.values.cloudpickle_internals import global_names
from gpupool.values.originals import main_namespace
from gpupool.worker.scopes import Scope, disputed_names

# Before Python 3.12, only the threads that start later can be given a hook.
_set_hook_of_threads = getattr(threading, "setprofile_all_threads", threading.setprofile)


class Switcher:
    """The profile hooks of one call."""

    def __init__(self, running: Scope, residents: list[Scope], apply: Callable[[Scope], None]) -> None:
        self._running, self._residents, self._apply = running, residents, apply
        self._script = main_namespace()
        # Each frame that has switched the globals, with the scope that it switched to.
        self._stack: list[tuple[FrameType | None, Scope]] = [(None, running)]
        self._candidates: dict[str, list[Scope]] = {}  # by a function's name, the residents whose method it may be
        self._is_disputed: dict[CodeType, bool] = {}
        self._fault: tuple[set[str], str] | None = None  # the globals that had wrong values, and why
        self._is_stopped = False
        _set_hook_of_threads(self._watch_thread)
        sys.setprofile(self._switch)

    def stop(self) -> None:
        self._is_stopped = True
        _set_hook_of_threads(None)
        sys.setprofile(None)

    def check(self) -> None:
        """Raises if any code may have run with the wrong globals since the last check."""
        fault, self._fault = self._fault, None
        if sys.getprofile() != self._switch:
            fault = disputed_names([self._running, *self._residents]), "the call has set a profiler of its own"
        if fault is not None:
            raise GpuPoolError(
                f"the script's global {min(fault[0])!r} has changed since an object that this call uses was loaded. "
                f"That object must see the old value, and cannot, as {fault[1]}. Load it again, or pass the new "
                "value as an argument under another name."
            )

    def _switch(self, frame: FrameType, event: str, _: object) -> None:
        stack = self._stack
        if event == "call":
            scope = self._scope_of(frame, stack[-1][1])
            if scope is not stack[-1][1]:
                stack.append((frame, scope))
                self._apply(scope)
        elif frame is stack[-1][0] and event == "return":
            stack.pop()
            self._apply(stack[-1][1])

    def _scope_of(self, frame: FrameType, callers: Scope) -> Scope:
        """The scope that a frame must run in. `callers` is the scope of the frame that calls it."""
        code, running = frame.f_code, self._running
        name = code.co_qualname
        if name not in self._candidates:
            self._candidates[name] = [each for each in self._residents if each.methods.may_include(name)]
        for resident in self._candidates[name]:
            if resident.methods.is_running_in(frame):
                return resident
        if frame.f_globals is not self._script or (callers is not running and id(code) in callers.codes):
            return callers
        # Any other function of the script runs in the scope that brought it. The call's scope has priority.
        if id(code) in running.codes:
            owners = [running, *(each for each in self._residents if each.methods.own_code is code)]
        else:
            owners = [each for each in self._residents if id(code) in each.codes] or [running]
        if len(owners) > 1 and (names := disputed_names(owners)):
            self._fault = names, f"it cannot be told for whom {name} is running"
        return owners[0]

    def _watch_thread(self, frame: FrameType, event: str, _: object) -> None:
        """The hook of every other thread. It switches nothing, and only notes a fault for `check`."""
        if self._is_stopped:
            sys.setprofile(None)
        elif event == "call" and frame.f_globals is self._script and self._may_be_disputed(frame.f_code):
            needed = applied = self._stack[-1][1]
            for outer, _ in reversed(list(traceback.walk_stack(frame))):
                needed = self._scope_of(outer, needed)
            is_wrong = needed is not applied and needed is not self._running
            if is_wrong and (names := _disputed_in(frame.f_code, needed, applied)):
                self._fault = names, "it was called from another thread"

    def _may_be_disputed(self, code: CodeType) -> bool:
        if code not in self._is_disputed:
            self._is_disputed[code] = any(_disputed_in(code, each, self._running) for each in self._residents)
        return self._is_disputed[code]


def _disputed_in(code: CodeType, needed: Scope, applied: Scope) -> set[str]:
    """The disputed globals that code refers to, and the classes with a disputed attribute that it names."""
    names = disputed_names([needed, applied]).intersection(global_names(code))
    others = {each.lineage: each for each in applied.keyed if isinstance(each.value, type)}
    for each in needed.keyed:
        if not all(each.is_same_at(attribute, others.get(each.lineage, each)) for attribute in code.co_names):
            names.add(each.name)
    return names

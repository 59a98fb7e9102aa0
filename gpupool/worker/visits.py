"""Gives a resident's methods the resident's globals when other code in the worker calls them.

In its own worker a handle is the resident itself, so nothing stands between a task and a method. Python's profile
hook is what sees such a call. The hook slows Python down, so it is set only while a resident that the running code
can reach has other globals than that code.
"""

import inspect
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Generic, TypeVar

from gpupool.values.identities import main_namespace
from gpupool.values.script import CodeKey, code_key

S = TypeVar("S")


class Host:
    """Recognises the methods of one resident, without keeping it alive."""

    def __init__(self, resident: object, codes: frozenset[CodeKey]) -> None:
        self.codes = codes
        self._id = id(resident)
        self._kind = type(resident)
        self._class_names = {each.__qualname__ for each in self._kind.__mro__}
        self._own_code = resident.__code__ if isinstance(resident, FunctionType) else None

    def is_running_in(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_qualname.rpartition(".")[0] not in self._class_names:
            return code is self._own_code
        if isinstance(inspect.getattr_static(self._kind, code.co_name, None), staticmethod | classmethod):
            return True
        return code.co_argcount > 0 and id(frame.f_locals.get(code.co_varnames[0])) == self._id


class Visits(Generic[S]):
    """A profile hook. It calls `apply` with a resident's scope as a method starts, and with the last as it ends."""

    def __init__(self, running: S, hosts: list[tuple[Host, S]], apply: Callable[[S], None]) -> None:
        self._hosts = hosts
        self._apply = apply
        self._globals = main_namespace()
        self._stack: list[tuple[FrameType | None, Host | None, S]] = [(None, None, running)]

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        stack = self._stack
        if event == "call":
            visited = stack[-1][1]
            for host, scope in self._hosts:
                if host.is_running_in(frame):
                    if host is not visited:
                        stack.append((frame, host, scope))
                        self._apply(scope)
                    return
            if visited and frame.f_globals is self._globals and code_key(frame.f_code) not in visited.codes:
                stack.append((frame, None, stack[0][2]))  # a callback that came with the call
                self._apply(stack[0][2])
        elif event == "return" and frame is stack[-1][0]:
            stack.pop()
            self._apply(stack[-1][2])

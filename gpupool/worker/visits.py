"""Gives a resident's methods the resident's globals when other code in the worker calls them.

In its own worker a handle is the resident itself, so nothing stands between a task and a method. Python's profile
hook is what sees such a call. The hook slows Python down, so it is set only while the running call and a resident
that it refers to need different values of one global.
"""

import inspect
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, TypeVar

from gpupool.values.identities import main_namespace
from gpupool.values.script import CodeKey, code_key

S = TypeVar("S")


class Host:
    """Recognises the methods of one resident, without keeping it alive."""

    def __init__(self, resident: object, codes: frozenset[CodeKey]) -> None:
        self.codes = codes
        self._id = id(resident)
        self._kind = type(resident)
        self._own_code = resident.__code__ if isinstance(resident, FunctionType) else None
        self.classes = {each.__qualname__ for each in self._kind.__mro__}
        self.own_name = self._own_code and self._own_code.co_qualname

    def is_running_in(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_qualname.rpartition(".")[0] not in self.classes:
            return code is self._own_code
        if isinstance(inspect.getattr_static(self._kind, code.co_name, None), staticmethod | classmethod):
            return True
        return code.co_argcount > 0 and id(frame.f_locals.get(code.co_varnames[0])) == self._id


def visits(running: S, hosts: list[tuple[Host, S]], apply: Callable[[S], None]) -> Callable[..., Any]:
    """A profile hook. It calls `apply` with a resident's scope as a method starts, and with the last as it ends."""
    script = main_namespace()
    stack: list[tuple[FrameType | None, Host | None, S]] = [(None, None, running)]
    candidates: dict[str, list[tuple[Host, S]]] = {}  # by a function's name, as nearly all have none

    def hook(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            if (found := candidates.get(name := frame.f_code.co_qualname)) is None:
                owner = name.rpartition(".")[0]
                found = candidates[name] = [
                    each for each in hosts if owner in each[0].classes or name == each[0].own_name
                ]
            visited = stack[-1][1]
            for host, scope in found:
                if host.is_running_in(frame):
                    if host is not visited:
                        stack.append((frame, host, scope))
                        apply(scope)
                    return
            if visited and frame.f_globals is script and code_key(frame.f_code) not in visited.codes:
                stack.append((frame, None, running))  # a callback that came with the call
                apply(running)
        elif frame is stack[-1][0] and event == "return":
            stack.pop()
            apply(stack[-1][2])

    return hook

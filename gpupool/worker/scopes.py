"""A scope is what one call, map or resident needs in the worker's `__main__`."""

import inspect
from collections.abc import Iterable
from functools import cached_property, partial
from types import FrameType, FunctionType, MethodType
from typing import Any

from gpupool.digests import nested_codes
from gpupool.values.objects import ABSENT
from gpupool.values.originals import Rebindings
from gpupool.values.pickling import CachedFunction
from gpupool.worker.replicas import KeyedReplica, Replica


class Binding:
    """One value that the caller has given a global. All the scopes that want that value have the same binding."""

    def __init__(self, times_rebound: int, replica: Replica | None = None, part: int | None = None) -> None:
        self.times_rebound = times_rebound  # how often the script had bound the name anew
        self.replica = replica
        self.age = times_rebound, 0 if replica is None else replica.version  # greater for a caller's later bindings
        self.sent: Any = ABSENT if replica is None else replica.part(part)
        self.own: Any = ABSENT  # the name's value in this worker, when another binding last replaced this one


class Methods:
    """Recognises the methods of one resident, without keeping it alive."""

    def __init__(self, resident: Any) -> None:
        target = resident
        while type(target) in (partial, CachedFunction):
            target = target.func if type(target) is partial else target.__wrapped__
        # A resident may be a function, or wrap one. Such a frame has no `self`, so only its code identifies it.
        self.own_code = target.__code__ if type(target) is FunctionType else None
        target = target.__self__ if type(target) is MethodType else target
        self._id, self._kind = id(target), type(target)
        self._classes = {each.__qualname__ for each in self._kind.__mro__}

    def may_include(self, qualname: str) -> bool:
        return qualname.rpartition(".")[0] in self._classes

    def is_running_in(self, frame: FrameType) -> bool:
        code = frame.f_code
        if isinstance(inspect.getattr_static(self._kind, code.co_name, None), staticmethod | classmethod):
            return True
        return code.co_argcount > 0 and id(frame.f_locals.get(code.co_varnames[0])) == self._id


class Scope:
    """The definitions and names that some preludes have brought. The definitions live as long as the scope does."""

    methods: Any = None  # the `Methods` of a resident that uses the script

    def __init__(self) -> None:
        self.definitions: list[Replica] = []
        self.keyed: list[KeyedReplica] = []  # the keyed definitions
        self.imported: list[Replica] = []  # the definitions that are also a module's objects
        self.bindings: dict[str, Binding] = {}
        self.rebindings: Rebindings = {}  # see `Prelude.rebindings`
        self.residents: set[int] = set()  # the keys of the residents that its function or recipe refers to
        self.obtained: set[int] = set()  # the ids of the residents that its code has obtained while it ran
        self.functions: list[FunctionType] = []  # the functions in the pickle of its function or recipe
        self.has_function = False  # False for the scope of a method's arguments

    def absorb(self, other: "Scope") -> None:
        self.definitions += other.definitions
        self.keyed += other.keyed
        self.imported += other.imported
        self.bindings |= other.bindings
        self.residents |= other.residents
        if other.has_function:
            self.rebindings, self.functions, self.has_function = other.rebindings, other.functions, True

    @cached_property
    def defined_names(self) -> set[str]:
        return {name for name, binding in self.bindings.items() if binding.sent is not ABSENT}

    @cached_property
    def codes(self) -> set[int]:
        """The ids of the code objects of all the functions in this scope."""
        parts = (part for each in self.definitions if not each.is_handle for part in (each.value, *each.parts.values()))
        functions = [*self.functions, *(part for part in parts if type(part) is FunctionType)]
        return {id(code) for function in functions for code in nested_codes(function.__code__)}


def disputed_names(scopes: Iterable[Scope]) -> set[str]:
    """The globals of which these scopes need different values."""
    first: dict[object, object] = {}
    names = set()
    for scope in scopes:
        names |= {name for name, binding in scope.bindings.items() if first.setdefault(name, binding) is not binding}
        names |= {each.name for each in scope.keyed if first.setdefault(each.lineage, each) is not each}
    return names

"""Describes a resident for its handles: its methods, their manuals, and which are batched or are generators."""

import dis
import inspect
import sys
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from types import FunctionType, MethodDescriptorType
from typing import Any, cast

from gpupool.batching.methods import pickle_length
from gpupool.batching.options import batched_method
from gpupool.description import Batchable, Description, Manual
from gpupool.protocol.messages import BatchLimits, pack
from gpupool.worker.pipeline import ResidentWithStages

# The methods that change how a PyTorch module computes. `train` is left out, as it often means something else.
_MODE_SETTERS = ("eval", "to", "cuda", "cpu", "half", "bfloat16", "float", "double", "requires_grad_")
_MOST_MANUAL_BYTES = 32 << 10
_BINDABLE = (FunctionType, MethodDescriptorType, classmethod, staticmethod)  # binding these runs no code of the user's


def describe_resident(resident: object) -> Description:
    """No attribute is evaluated here, as a property may do anything."""
    members = {name: member for name, member in inspect.getmembers_static(resident) if _is_method(member)}
    methods = [name for name in members if not name.startswith("__")]
    manuals = _manuals(resident, members)
    if ResidentWithStages in type(resident).__mro__:
        return replace(cast(ResidentWithStages, resident)._describe(methods), manuals=manuals)
    batchable = {}
    for name, member in members.items():
        if method := batched_method(member):
            limits = BatchLimits(int(method.max_batch), float(method.max_wait))
            batchable["" if name == "__call__" else name] = Batchable(limits, length=pickle_length(method.length))
    generators = tuple(name for name, member in members.items() if _is_generator(member))
    is_torch_module = issubclass(type(resident), getattr(sys.modules.get("torch.nn"), "Module", ()))
    names = [name for name in _MODE_SETTERS if is_torch_module or _returns_self(members.get(name))]
    mode_setters = tuple(name for name in names if name == "to" or not _needs_arguments(members.get(name)))
    return Description(type(resident).__qualname__, methods, None, batchable, manuals, generators, mode_setters)


def _returns_self(member: Any) -> bool:
    """Whether a method's code says `return self`, as does the `to` of a class that wraps PyTorch modules."""
    if not inspect.isfunction(member) or not inspect.isfunction(function := inspect.unwrap(member)):
        return False
    first_parameter = function.__code__.co_varnames[:1]
    return any(
        load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and (load.argval,) == first_parameter
        for load, following in pairwise(dis.get_instructions(function))
        if following.opname == "RETURN_VALUE"
    )


def _needs_arguments(member: Any) -> bool:
    """Tells a method of the user's own, such as `eval(self, batch)`, from the mode setter whose name it has."""
    return inspect.isfunction(member) and member.__code__.co_argcount - len(member.__defaults__ or ()) > 1


def _is_generator(member: Any) -> bool:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if not inspect.isfunction(function):
        return False
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _manuals(resident: object, members: dict[str, Any]) -> dict[str, Manual]:
    """The methods' docstrings and signatures, up to a limit in bytes. Inherited methods are left out first."""
    manuals: dict[str, Manual] = {}
    room = _MOST_MANUAL_BYTES
    own = _own_attributes(resident)
    for name in dict.fromkeys([*own, *(name for kind in type(resident).__mro__ for name in vars(kind))]):
        if name in members and (name == "__call__" or not name.startswith("__")):
            member = members[name]
            if name == "__call__" and inspect.isroutine(resident):
                member = resident
            elif name not in own and isinstance(member, _BINDABLE):
                member = member.__get__(resident, type(resident))
            manual = Manual.of(member)
            if (size := len(pack(manual))) <= room:
                manuals[name], room = manual, room - size
    return manuals


def _own_attributes(resident: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(resident, "__dict__"))
    except AttributeError:
        return {}


def _is_method(member: object) -> bool:
    return not isinstance(member, cached_property) and inspect.isroutine(member)

"""Every use of cloudpickle's private names, and of the layout of its reductions.

cloudpickle promises none of this, so setup.cfg caps it at the minor version that the tests have run with.
"""

from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle


def global_names(code: CodeType) -> Iterable[str]:
    """The globals that `code`, or a function nested in it, reads, assigns or deletes."""
    return cloudpickle._extract_code_globals(code)  # type: ignore[no-any-return]


def is_registered_by_value(module: ModuleType) -> bool:
    """Whether `cloudpickle.register_pickle_by_value` was given the module, or a package above it."""
    return bool(cloudpickle._PICKLE_BY_VALUE_MODULES and cloudpickle._is_registered_pickle_by_value(module))


def reduce_module_by_value(module: ModuleType) -> tuple[Any, ...]:
    contents = {name: value for name, value in vars(module).items() if name != "__builtins__"}
    return cloudpickle.dynamic_subimport, (module.__name__, contents)


def reduce_function_by_value(pickler: Any, function: FunctionType) -> tuple[Any, ...]:
    """The copy gets globals of its own, with copies of those that the function refers to."""
    return pickler._dynamic_function_reduce(function)  # type: ignore[no-any-return]


def reduce_function_without_globals(
    pickler: Any, function: FunctionType, make: Callable[[CodeType, Any], FunctionType]
) -> tuple[tuple[Any, ...], dict[str, Any], list[ModuleType]]:
    """A reduction that calls `make(code, closure)`, and what it leaves out: the globals and the submodules used."""
    _, (code, _, _, _, closure), state, *rest = reduce_function_by_value(pickler, function)
    slots = state[1]
    used, submodules = slots["__globals__"], slots["_cloudpickle_submodules"]
    slots.update(__globals__={}, _cloudpickle_submodules=[])
    return (make, (code, closure), state, *rest), used, submodules

"""Every use of cloudpickle's private names, and of the layout of its reductions.

cloudpickle promises none of this, so setup.cfg caps it at the minor version that the tests have run with.
"""

from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

from gpupool.values.hints import with_readable_annotations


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
    make, arguments, (attributes, slots), *rest = pickler._dynamic_function_reduce(with_readable_annotations(function))
    if parameters := getattr(function, "__type_params__", ()):
        slots["__type_params__"] = parameters
    return make, arguments, (attributes, slots), *rest


def reduce_function_without_globals(
    pickler: Any, function: FunctionType, make: Callable[[CodeType, Any], FunctionType]
) -> tuple[tuple[Any, ...], list[str]]:
    """Reduces a function to `make(code, closure)`, and names the submodules that it reaches through their packages."""
    _, (code, _, _, _, closure), (attributes, slots), *rest = reduce_function_by_value(pickler, function)
    submodules = [module.__name__ for module in slots["_cloudpickle_submodules"]]
    slots.update(__globals__={}, _cloudpickle_submodules=[])
    return (make, (code, closure), (attributes, slots), *rest), submodules

"""How to send the objects that pickle gets wrong, or refuses without saying what to do."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

_INHERITED_ONLY = {
    f"multiprocessing.{name}" for name in ("connection", "heap", "queues", "sharedctypes", "synchronize")
}

CachedFunction = type(functools.cache(id))


def is_from_onnxruntime(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "onnxruntime"


def reduce_special(value: Any) -> Any:
    kind = type(value)
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if kind.__module__ in _INHERITED_ONLY:
        # A Pipe's end would pickle as a bare number, which in a worker is some other file.
        raise TypeError(
            f"a multiprocessing {kind.__name__} cannot be sent to a gpupool worker. Use the same object from "
            "multiprocessing.Manager(). To tell workers apart, use gpupool.current_worker()."
        )
    return _reduce_onnxruntime_object(value) if is_from_onnxruntime(kind) else NotImplemented


def reduce_cached(function: Any) -> tuple[Any, ...]:
    return _cache_again, (function.__wrapped__, function.cache_parameters())


def reduce_dispatcher(function: FunctionType) -> tuple[Any, ...] | None:
    """For a `functools.singledispatch` function."""
    if function.__globals__ is vars(functools) and hasattr(function, "registry"):
        return _dispatch_again, (dict(function.registry),)
    return None


def imported_as(name: str, value: object) -> tuple[str, str] | None:
    """The module and name of a global that was made by `from module import name`, where a copy would be wrong.

    A copy of `random.random` gives every worker the same numbers, and one of `os.environ` is the caller's.
    """
    if isinstance(value, type | FunctionType | ModuleType) or hasattr(type(value), "__gpupool__"):
        return None
    if type(value) is object:  # a sentinel
        homes = [
            home for home, module in list(sys.modules.items()) if getattr(module, "__dict__", {}).get(name) is value
        ]
        return next(((home, name) for home in homes if not home.startswith("__")), None)
    home = str(type(value.__self__ if callable(value) and hasattr(type(value), "__self__") else value).__module__)  # type: ignore[attr-defined]
    if home != "builtins" and (home.partition(".")[0] in sys.stdlib_module_names or home.startswith("numpy.random")):
        for exported, candidate in list(getattr(sys.modules.get(home), "__dict__", {}).items()):
            if candidate is value and not exported.startswith("_"):
                return home, exported
    return None


def _cache_again(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dispatch_again(registry: dict[type, Callable[..., Any]]) -> Any:
    dispatcher = functools.singledispatch(registry.pop(object))
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    return dispatcher


def _reduce_onnxruntime_object(value: Any) -> Any:
    name = type(value).__name__
    if name == "OrtValue":
        return np.asarray, (value.numpy(),)
    if name == "InferenceSession":
        raise TypeError(
            "an onnxruntime.InferenceSession cannot be sent to another process. Build it in the workers "
            "with `model = pool.session(path)`, and use that handle wherever you used the session."
        )
    if name in ("SessionOptions", "RunOptions"):
        raise TypeError(
            f"onnxruntime.{name} cannot be sent to another process. Use gpupool.{name}, which has the "
            "same attributes and methods."
        )
    return NotImplemented

"""Watches ONNX Runtime in a process whose own code imports it. Nothing here imports it.

ONNX Runtime's option objects cannot list their config entries or their libraries. So after `import gpupool`, the
method calls on each new option object are recorded, and a worker repeats them to make an equal object.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from gpupool import importing

_OPTION_CLASSES = ("SessionOptions", "RunOptions")

# The methods whose arguments can be pickled. The others take devices, callbacks or adapters, which cannot.
_REPEATABLE = {
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "add_initializer",
    "add_provider",
    "add_run_config_entry",
    "add_session_config_entry",
    "register_custom_ops_library",
}

# For each option object, the methods that have been called on it, with their arguments.
_calls: weakref.WeakKeyDictionary[Any, list[tuple[str, tuple[Any, ...]]]] = weakref.WeakKeyDictionary()
seed: int | None = None  # the last one that this process gave to `onnxruntime.set_seed`


class Settings(NamedTuple):
    """All that one of ONNX Runtime's option objects holds."""

    class_name: str
    attributes: dict[str, Any]
    calls: list[tuple[str, tuple[Any, ...]]]


def imported() -> Any:
    """The onnxruntime module, or None unless this process has imported a working one."""
    module = sys.modules.get("onnxruntime")
    return module if hasattr(module, "InferenceSession") else None


def when_imported(listener: Callable[[Any], None]) -> None:
    """Calls `listener` with the onnxruntime module: now if it has been imported, and otherwise as soon as it is."""
    importing.when_imported("onnxruntime", lambda module: listener(module) if module is imported() else None)


def start() -> None:
    """Begins the watch. `import gpupool` calls it."""
    when_imported(_note_calls)
    when_imported(_note_seeds)


def settings_of(options: object) -> Settings | None:
    """Reads an ONNX Runtime option object, or gives None for any other. Raises TypeError if a worker cannot copy it."""
    ort = imported()
    name = ort and next((name for name in _OPTION_CLASSES if isinstance(options, getattr(ort, name))), None)
    if not name:
        return None
    if (calls := _calls.get(options)) is None:
        raise TypeError(
            f"this onnxruntime.{name} was made before gpupool was imported, or by a session, and its config entries "
            f"cannot be read back. Import gpupool first, or use gpupool.{name}, which has the same attributes."
        )
    for method, _ in calls:
        if method not in _REPEATABLE:
            raise TypeError(
                f"onnxruntime.{name}.{method} cannot be repeated in a worker. Leave it out, or build the session "
                "with ONNX Runtime itself in a class that is loaded with gpupool.preload or pool.load."
            )
    properties = (key for key, member in vars(getattr(ort, name)).items() if isinstance(member, property))
    values = {key: getattr(options, key) for key in properties}
    plain = {key: value if type(value) in (str, bool) else int(value) for key, value in values.items()}  # no enums
    return Settings(name, plain, list(calls))


def _note_calls(ort: Any) -> None:
    """Wraps the constructors of the option classes, and each of their methods that changes something."""
    for kind in (getattr(ort, name) for name in _OPTION_CLASSES):
        for name in list(vars(kind)):
            may_change = name == "__init__" or not name.startswith(("_", "get_", "has_"))
            if may_change and callable(method := getattr(kind, name)):
                setattr(kind, name, _noting(name, method))
        kind._gpupool_settings = settings_of  # for gpupool.digests, which imports nothing of gpupool's


def _note_seeds(ort: Any) -> None:
    set_seed = ort.set_seed

    @functools.wraps(set_seed)
    def set_and_note(value: int, /) -> None:
        global seed
        set_seed(value)
        seed = int(value)

    ort.set_seed = set_and_note


def _noting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call_and_note(options: object, /, *args: Any, **kwargs: Any) -> Any:
        result = method(options, *args, **kwargs)
        with suppress(KeyError):  # the object was made before the watch began
            if name == "__init__":
                _calls[options] = []
            else:
                # ONNX Runtime has copied these, so a later change to the user's list must not reach a worker.
                copies = (each.copy() if type(each) in (list, dict) else each for each in (*args, *kwargs.values()))
                _calls[options].append((name, tuple(copies)))
        return result

    return call_and_note

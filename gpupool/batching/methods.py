"""What a caller needs in order to say which calls of a `@batched` method can merge: their keywords and lengths.

A method's `length` comes from a worker, and the caller imports nothing for it. The workers' module may initialise CUDA
as it is imported, and so may any library that it uses.
"""

import io
import logging
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from types import ModuleType
from typing import Any

import cloudpickle

from gpupool.batching.layout import kind_of

_LARGEST_COPY = 1 << 16  # bytes; it travels with every handle
_MOST_LENGTH = 1 << 40


def kind_of_keywords(keywords: Mapping[str, Any]) -> int:
    """A number that calls share only if their keywords are equal. It raises for a value that plain pickle refuses."""
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.fast = True  # so that equal values give equal bytes, whether or not they are one object
    pickler.dump(sorted(keywords.items()))
    return kind_of(stream.getvalue())


class Lengths:
    """Measures items in a caller, with the function that `pickle_length` sent. If that fails, the length is 1."""

    def __init__(self, pickles: list[bytes]) -> None:
        self._pickles = pickles
        self._has_warned = False

    def of(self, item: Any) -> int:
        if not self._pickles:
            return 1
        try:
            return min(max(int(self._function(item)), 1), _MOST_LENGTH)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                message = "a @batched method's length failed, so items of any length may share a batch: %r"
                logging.getLogger("gpupool").warning(message, error)
            return 1

    @cached_property
    def _function(self) -> Any:
        """The function, from the first of its pickles that needs no import."""
        for data in self._pickles[:-1]:
            with suppress(ImportError):
                return _WithoutImports(io.BytesIO(data)).load()
        return _WithoutImports(io.BytesIO(self._pickles[-1])).load()


def pickle_length(length: Callable[[Any], int] | None) -> list[bytes]:
    """Pickles the function by name where it has one, and also as a copy that needs no import of its module."""
    if length is None:
        return []
    pickles, module = [cloudpickle.dumps(length)], sys.modules.get(getattr(length, "__module__", ""))
    if module is None or _is_standard(module.__name__):
        return pickles
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():  # by the user, whose choice must stand
        return pickles
    with suppress(Exception):  # it may use a global that cannot be pickled, such as a lock
        cloudpickle.register_pickle_by_value(module)
        try:
            copy = cloudpickle.dumps(length)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
        if len(copy) <= _LARGEST_COPY and copy not in pickles:
            pickles.append(copy)
    return pickles


class _WithoutImports(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        _harmless_module(module)
        return _harmless_module if name == "subimport" and "cloudpickle" in module else super().find_class(module, name)


def _harmless_module(name: str) -> ModuleType:
    """A module that has been imported already, or that is in the standard library."""
    if name not in sys.modules and not _is_standard(name):
        raise ImportError(f"it needs {name}, which this process has not imported")
    __import__(name)
    return sys.modules[name]


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names

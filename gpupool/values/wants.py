"""Finds what a worker must have beside a pickle: the globals that its functions use, and the modules that it imports.

The script's functions carry no globals of their own. In a worker they all share its `__main__`.

A *guess* is a global that a function may read through a string, as with `eval` or pandas' `@name`. Only a global that
has been sent before is guessed, because a worker may have an older value of it. If a guess cannot be sent, the call
goes on without it.
"""

import builtins
import re
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gpupool.digests import nested_codes
from gpupool.values import originals
from gpupool.values.cloudpickle_internals import global_names, reduce_function_without_globals
from gpupool.values.modules import MAIN_NAMES
from gpupool.values.objects import ABSENT
from gpupool.values.pickling import Pickler, reduce_by_name, reduce_to_file

_READ_ANY_GLOBAL = {"eval", "exec", "globals"}


class Wants:
    """What the pickles of one call, one map or one recipe have asked for."""

    def __init__(self) -> None:
        self.names: dict[str, bool] = {}  # for each global, whether it is only a guess that the call uses it
        # The globals that have yet to be defined, with their namespaces and values.
        self.unbound: list[tuple[dict[str, Any], str, object]] = []
        self.unbound_guesses: list[tuple[dict[str, Any], str, object]] = []
        self.is_guessing = False  # a guess is being defined, so any global that it refers to is a guess too
        self.modules: set[str] = set()  # those that the pickles import
        self.submodules: list[str] = []  # those that functions reach as attributes of a package
        self.has_exports = False  # some global is also a module's
        # Results name classes by id alone, so whoever will unpickle the results holds on to this list.
        self.classes: list[Any] = []

    def name(self, namespace: dict[str, Any], name: str, is_guess: bool = False) -> None:
        """Asks for a global once, or again if it was a guess and is now certain."""
        is_guess |= self.is_guessing
        if name not in self.names or (self.names[name] and not is_guess):
            self.names[name] = is_guess
            queue = self.unbound_guesses if is_guess else self.unbound
            queue.append((namespace, name, namespace.get(name, ABSENT)))

    def module(self, name: str) -> None:
        if not name.startswith(("gpupool.", "builtins")):
            self.modules.add(name)


class ScriptPickler(Pickler):
    """Pickles the script's objects, and notes what they want."""

    def __init__(self, wants: Wants) -> None:
        super().__init__()
        self._wants = wants

    def reduce_imported(self, value: Any) -> Any:
        self._wants.module(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        return reduce_by_name(value)

    def reduce_instance(self, value: Any) -> Any:
        kind: Any = type(value)
        if _pickles_its_cache(kind):
            vars(value).setdefault("_cache", {}).clear()  # reading a DataFrame fills it, which must not be a change
        return super().reduce_instance(value)

    def reduce_memmap(self, array: Any) -> Any:
        return reduce_to_file(array)

    def reduce_array(self, array: Any) -> Any:
        reduced = NotImplemented if array.base is None else reduce_to_file(array)
        return super().reduce_array(array) if reduced is NotImplemented else reduced

    def reduce_copied_function(self, function: FunctionType) -> Any:
        namespace = function.__globals__
        if namespace.get("__name__") not in MAIN_NAMES:
            return super().reduce_copied_function(function)
        originals.note_namespace(namespace)
        for is_guess, names in zip((False, True), names_used_by(function), strict=True):
            for name in names:
                self._wants.name(namespace, name, is_guess)
        reduced, submodules = reduce_function_without_globals(self, function, _script_function)
        self._wants.submodules += submodules  # not in the pickle, or a later import would look like a change
        return reduced


def names_used_by(function: FunctionType) -> tuple[list[str], list[str]]:
    """The globals that a script's function names, whether or not they exist, and its guesses."""
    namespace, sent = function.__globals__, originals.sent_names()
    named, quoted = _names_in(function.__code__)
    names = [name for name in named if name in namespace or name in sent or name not in vars(builtins)]
    if is_named(function):
        names.append(function.__qualname__)
    guesses = filter(sent.__contains__, quoted) if _READ_ANY_GLOBAL.isdisjoint(named) else sent
    return names, list(guesses)


def is_named(function: FunctionType) -> bool:
    """Whether a function is the script's, and is found there by its own name."""
    namespace = function.__globals__
    return namespace.get("__name__") in MAIN_NAMES and namespace.get(function.__qualname__) is function


@lru_cache(1024)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that code names, and the names that its strings have after an @, as in pandas' `query`."""
    texts = (each for nested in nested_codes(code) for each in nested.co_consts if type(each) is str)
    return list(global_names(code)), re.findall(r"@(\w+)", " ".join(texts))


@lru_cache(256)
def _pickles_its_cache(kind: type) -> bool:
    is_extension = any(base.__name__ in ("ExtensionArray", "ExtensionDtype") for base in kind.__mro__)
    return is_extension and kind.__module__.partition(".")[0] == "pandas"


def _script_function(code: CodeType, closure: Any) -> FunctionType:
    namespace = originals.main_namespace()
    namespace.setdefault("__builtins__", builtins)  # without which native code can import nothing
    return FunctionType(code, namespace, None, None, closure)

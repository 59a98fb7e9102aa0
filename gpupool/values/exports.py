"""Finds the module that a global of the script came from, as in `from loguru import logger`.

A worker has its own object of that name, and a second one beside it would part the script from the module.
"""

import sys
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpupool.values.modules import MAIN_NAMES, contents_of, is_library
from gpupool.values.objects import ATOMS
from gpupool.values.originals import main_namespace
from gpupool.values.pickling import Pickler, find

ModuleGlobal = tuple[str, str]  # a module, and a name in it

_NEVER_EXPORTS = (type, FunctionType, BuiltinFunctionType, ModuleType, tuple, frozenset, *ATOMS)


class Export(NamedTuple):
    """Says that one of the script's globals is also a module's global, which is its home."""

    home: ModuleGlobal
    is_library_object: bool  # it stands for a library's state in one process, so a copy of it is never right


def export_of(name: str, value: Any) -> Export | None:
    """Which module the script's global `name` came from, or None for one of the script's own objects."""
    if home := _standard_home(name, value):
        return Export(home, True)
    return _trace(name, value) if _may_be_export(value) else None


def home_instead_of_copy(name: str, value: Any) -> ModuleGlobal | None:
    """Where a worker finds this global for itself, or None if it gets a copy."""
    if (export := export_of(name, value)) is None:
        return None
    if not export.is_library_object:
        with suppress(Exception):
            Pickler().pickle(value)
            return None
    return export.home


def imported_from(module: str) -> list[ModuleGlobal]:
    """The objects that the script has imported from `module`, if that is one of the user's own."""
    if is_library(module):
        return []
    contents, script = contents_of(sys.modules.get(module)), main_namespace()
    names = [name for name in contents.keys() & script.keys() if not name.startswith("_")]
    return [(module, name) for name in names if contents[name] is script.get(name) and _may_be_export(contents[name])]


def workers_own(home: ModuleGlobal, kind: str) -> Any:
    """In a worker, the module's object. The script may have put one there that the module does not make itself."""
    value = find(*home)
    if type(value).__qualname__ != kind:
        raise TypeError(f"{'.'.join(home)} is a {kind} in the caller, which cannot be sent, and not so in the worker")
    return value


def _may_be_export(value: object) -> bool:
    return not issubclass(type(value), _NEVER_EXPORTS) and not hasattr(type(value), "__gpupool__")


def _standard_home(name: str, value: Any) -> ModuleGlobal | None:
    """Where a sentinel, or an object of the standard library or of `numpy.random`, has been imported from.

    A copy of `random.random` gives every worker the same numbers, and one of `os.environ` is the caller's.
    """
    if isinstance(value, type | FunctionType | ModuleType) or hasattr(type(value), "__gpupool__"):
        return None
    if type(value) is object:  # a sentinel
        holders = (key for key, module in sys.modules.copy().items() if contents_of(module).get(name) is value)
        return next(((holder, name) for holder in holders if not holder.startswith("__")), None)
    is_bound_method = callable(value) and hasattr(type(value), "__self__")
    maker = str(type(value.__self__ if is_bound_method else value).__module__)
    if maker != "builtins" and (maker.partition(".")[0] in sys.stdlib_module_names or maker.startswith("numpy.random")):
        for exported, candidate in contents_of(sys.modules.get(maker)).copy().items():
            if candidate is value and not exported.startswith("_"):
                return maker, exported
    return None


def _trace(name: str, value: object) -> Export | None:
    """Looks through all modules for one that has the object among its globals."""
    maker = str(type(value).__module__)
    package = maker.partition(".")[0]
    if package in MAIN_NAMES:
        return None
    exports = []
    for module_name, module in sys.modules.copy().items():
        contents = contents_of(module)
        exported = name if contents.get(name) is value else None
        if not exported and module_name in (package, maker):  # the script may have imported it under another name
            aliases = (key for key, each in contents.copy().items() if each is value and not key.startswith("_"))
            exported = next(aliases, None)
        if exported and module_name not in MAIN_NAMES and "__file__" in contents:
            is_its_maker = module_name.partition(".")[0] == package and package not in sys.stdlib_module_names
            exports.append(Export((module_name, exported), is_its_maker and is_library(module_name)))
    # `sys.modules` has a module after those that it imports, so the first is the one that made the object.
    return next((each for each in exports if each.is_library_object), exports[0] if exports else None)

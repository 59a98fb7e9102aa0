"""Finds the module that a global of the script came from, as in `from loguru import logger`.

A worker has its own object of that name, and a second one beside it would part the script from the module.
"""

import os
import sys
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpupool.values import identities
from gpupool.values.modules import MAIN_NAMES, contents_of
from gpupool.values.pickling import Pickler, find

Source = tuple[str, str]  # a module, and a name in it

_LIBRARY_FOLDER = f"-packages{os.sep}"
_NEVER_EXPORTS = (type, FunctionType, BuiltinFunctionType, ModuleType, tuple, frozenset, *identities.ATOMS)


class Export(NamedTuple):
    """The global of a module that a global of the script also is."""

    source: Source
    is_library_object: bool  # it stands for a library's state in one process, so a copy of it is never right


def export_of(name: str, value: Any) -> Export | None:
    """The module's global that the script's global `name` is. None for the script's own objects."""
    if source := _standard_source(name, value):
        return Export(source, True)
    if not _may_be_export(value):
        return None
    identity = identities.identity_of(value)
    if not identity.has_been_traced:  # once for each object, as this looks through every module
        identity.export, identity.has_been_traced = _trace(name, value), True
    return identity.export  # type: ignore[no-any-return]


def source_instead_of_copy(name: str, value: Any, unless_picklable: bool = False) -> Source | None:
    """Where a worker finds this global for itself, or None if it gets a copy.

    With `unless_picklable`, even a library's object counts as copied if it can be.
    """
    if (export := export_of(name, value)) is None:
        return None
    if unless_picklable or not export.is_library_object:
        with suppress(Exception):
            Pickler().pickle(value)
            return None
    return export.source


def imported_from(module: str) -> list[Source]:
    """The objects that the script has imported from `module`, if that is one of the user's own."""
    contents, script = contents_of(sys.modules.get(module)), identities.main_namespace()
    if _LIBRARY_FOLDER in str(contents.get("__file__")) or module.partition(".")[0] in sys.stdlib_module_names:
        return []
    names = [name for name in contents.keys() & script.keys() if not name.startswith("_")]
    return [(module, name) for name in names if contents[name] is script.get(name) and _may_be_export(contents[name])]


def workers_own(source: Source, kind: str) -> Any:
    """In a worker, the module's object. The script may have put one there that the module does not make itself."""
    value = find(*source)
    if type(value).__qualname__ != kind:
        raise TypeError(f"{'.'.join(source)} is a {kind} in the caller, which cannot be sent, and not so in the worker")
    return value


def _may_be_export(value: object) -> bool:
    return not issubclass(type(value), _NEVER_EXPORTS) and not hasattr(type(value), "__gpupool__")


def _standard_source(name: str, value: Any) -> Source | None:
    """Where a sentinel, or an object of the standard library or of `numpy.random`, has been imported from.

    A copy of `random.random` gives every worker the same numbers, and one of `os.environ` is the caller's.
    """
    if isinstance(value, type | FunctionType | ModuleType) or hasattr(type(value), "__gpupool__"):
        return None
    if type(value) is object:  # a sentinel
        homes = [home for home, module in sys.modules.copy().items() if contents_of(module).get(name) is value]
        return next(((home, name) for home in homes if not home.startswith("__")), None)
    is_bound_method = callable(value) and hasattr(type(value), "__self__")
    home = str(type(value.__self__ if is_bound_method else value).__module__)
    if home != "builtins" and (home.partition(".")[0] in sys.stdlib_module_names or home.startswith("numpy.random")):
        for exported, candidate in contents_of(sys.modules.get(home)).copy().items():
            if candidate is value and not exported.startswith("_"):
                return home, exported
    return None


def _trace(name: str, value: object) -> Export | None:
    """Looks through all modules for one that has the object among its globals."""
    maker = str(type(value).__module__)
    package = maker.partition(".")[0]
    if package in MAIN_NAMES:
        return None
    exports = []
    for home, module in sys.modules.copy().items():
        contents = contents_of(module)
        exported = name if contents.get(name) is value else None
        if not exported and home in (package, maker):  # the script may have imported it under another name
            aliases = (key for key, each in contents.copy().items() if each is value and not key.startswith("_"))
            exported = next(aliases, None)
        if exported and home not in MAIN_NAMES and "__file__" in contents:
            is_library = home.partition(".")[0] == package and _LIBRARY_FOLDER in str(contents["__file__"])
            exports.append(Export((home, exported), is_library))
    # `sys.modules` has a module after those that it imports, so the first is the one that made the object.
    return next((each for each in exports if each.is_library_object), exports[0] if exports else None)

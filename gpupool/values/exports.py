"""Finds the module that a global of the script came from, as in `from loguru import logger`.

A worker imports the module, and so has an object of its own. A copy beside that one would leave the script and the
module with different objects. gpupool.worker.imported keeps the two as one.
"""

import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from gpupool.digests import homes_of, may_be_imported, standard_name
from gpupool.values.modules import MAIN_NAMES, contents_of, is_library
from gpupool.values.originals import main_namespace
from gpupool.values.pickling import Pickler, find

ModuleGlobal = tuple[str, str]  # a module, and a name in it


class Export(NamedTuple):
    """Says that one of the script's globals is also a module's global, which is its home."""

    home: ModuleGlobal
    is_workers_own: bool  # no copy is sent, as the object is a library's own or cannot be pickled
    first_mark: object = None  # of the object, when it was first sent. See gpupool.worker.imported.
    is_changed: bool = False  # the version that is being sent is not the first

    def is_still(self, *marks: object) -> bool:
        """Whether the caller's object is unchanged since it was first sent, and then had one of these marks."""
        return not self.is_changed and self.first_mark in marks


def export_of(name: str, value: Any) -> Export | None:
    """Which module the script's global `name` came from, or None for one of the script's own objects."""
    if not hasattr(type(value), "__gpupool__") and (home := standard_name(name, value)):
        return Export(home, True)  # a copy of `random.random` would give every worker the same numbers
    libraries, others = homes_of(name, value)
    homes = libraries + others
    return Export(homes[0], bool(libraries)) if homes else None


def home_instead_of_copy(name: str, value: Any) -> ModuleGlobal | None:
    """Where a worker finds this global for itself, or None if it gets a copy."""
    if (export := export_of(name, value)) is None:
        return None
    if not export.is_workers_own:
        with suppress(Exception):
            Pickler().pickle(value)
            return None
    return export.home


def imported_objects() -> list[ModuleGlobal]:
    """The objects that the script has imported from the user's own modules."""
    return _imported_objects(len(sys.modules), len(main_namespace()))


@lru_cache(1)
def _imported_objects(*_counts: int) -> list[ModuleGlobal]:
    """The search is slow, so it is repeated only when the number of modules or of globals changes."""
    script, homes = main_namespace().copy(), dict[str, ModuleGlobal]()
    for module_name, module in sys.modules.copy().items():
        contents = contents_of(module)
        if "__file__" in contents and module_name not in MAIN_NAMES and not is_library(module_name):
            for name in contents.keys() & script.keys():
                if not name.startswith("_") and contents.get(name) is script[name] and may_be_imported(script[name]):
                    homes.setdefault(name, (module_name, name))
    return list(homes.values())


def workers_own(home: ModuleGlobal, kind: str) -> Any:
    """In a worker, the module's own object. Its type is checked, as the caller may have replaced the module's."""
    value = find(*home)
    if type(value).__qualname__ != kind:
        raise TypeError(f"{'.'.join(home)} is a {kind} in the caller, which cannot be sent, and not so in the worker")
    return value

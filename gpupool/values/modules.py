"""Says what a worker can import for itself, and tells it where the modules are that it would not find.

A worker starts with its caller's `sys.path`. Folders that the caller adds later, and modules that it loads by
file name, go along with its calls as `Whereabouts`.
"""

import os
import sys
from importlib import machinery
from importlib.machinery import ModuleSpec
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

from gpupool import importing
from gpupool.digests import contents_of as contents_of
from gpupool.importing import Place
from gpupool.values.cloudpickle_internals import is_registered_by_value

MAIN_NAMES = ("__main__", "__mp_main__")  # the second is a script's name in a child that multiprocessing spawned

_FILE_LOADERS = (machinery.SourceFileLoader, machinery.SourcelessFileLoader, machinery.ExtensionFileLoader)


def goes_by_name(value: Any) -> bool:
    """Whether a worker imports this module, class or function, and so needs no copy of it."""
    home = _home(value)
    if home is None or is_registered_by_value(home):
        return False
    contents = contents_of(home)
    # A module that was filled in memory has nothing to be imported from, unless its package makes it.
    return contents.get("__spec__") is not None or "__file__" in contents or "." in contents.get("__name__", "")


def is_library(module: str) -> bool:
    """Whether a module is installed or comes with Python, and so is not one of the user's own."""
    file, package = str(contents_of(sys.modules.get(module)).get("__file__")), module.partition(".")[0]
    return f"-packages{os.sep}" in file or package in sys.stdlib_module_names or package == "gpupool"


def _home(value: Any) -> ModuleType | None:
    """The module in which a value is found by its own name, unless that is the script. For a module, itself."""
    if isinstance(value, ModuleType):
        return value if sys.modules.get(value.__name__) is value else None
    if value.__module__ in MAIN_NAMES:
        return None
    home = sys.modules.get(value.__module__)
    found: Any = home
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return home if found is value else None


class Whereabouts(NamedTuple):
    """What a worker must be told, to import the same modules as its caller."""

    added: dict[str, str | None]  # the new folders of `sys.path` in order, each with the one that it follows, if any
    places: dict[str, Place]  # by name, the modules that the inherited `sys.path` does not lead to


class _Survey:
    """Works out the caller's whereabouts. It looks at each module once, and again only when a pool starts."""

    def __init__(self) -> None:
        self._inherited = set(_folders())  # what every pool of this process has on its path
        self._has_pool = False
        self._seen: dict[str, tuple[int, Place | None]] = {}  # by name: the module's id, and its place if unusual
        # The last answer, and what must stay the same for it to hold: the number of modules with `sys.path`, and the
        # modules that its `places` name.
        self._latest: tuple[object, list[object], Whereabouts | None] = None, [], None

    def note_new_pool(self) -> None:
        folders = set(_folders())
        inherited = self._inherited & folders if self._has_pool else folders
        self._has_pool = True
        if inherited != self._inherited:
            self._inherited, self._seen, self._latest = inherited, {}, (None, [], None)

    def whereabouts(self) -> Whereabouts | None:
        """The whereabouts as of now, or None while workers can find every module by themselves."""
        state, modules, found = self._latest
        now = len(sys.modules), *sys.path
        if state == now and (found is None or all(map(is_, modules, map(sys.modules.get, found.places)))):
            return found
        folders = _folders()
        neighbours = zip(folders, [None, *folders], strict=False)
        added = {folder: before for folder, before in neighbours if folder not in self._inherited}
        places = {name: place for name, module in sys.modules.copy().items() if (place := self._place(name, module))}
        found = Whereabouts(added, places) if added or places else None
        self._latest = now, list(map(sys.modules.get, places)), found
        return found

    def _place(self, name: str, module: object) -> Place | None:
        seen, place = self._seen.get(name, (0, None))
        if seen != id(module) or place is not None:
            spec = contents_of(module).get("__spec__")
            is_named = isinstance(spec, ModuleSpec) and spec.name == name and name not in MAIN_NAMES
            place = self._unusual_place(spec) if is_named else None  # type: ignore[arg-type]
            self._seen[name] = id(module), place
        return place

    def _unusual_place(self, spec: ModuleSpec) -> Place | None:
        """Where a module lies, or None if a worker's own search would find it there."""
        package, _, stem = spec.name.rpartition(".")
        if type(spec.loader) in _FILE_LOADERS and spec.origin is not None:
            file = os.path.abspath(spec.origin)
        elif type(spec.loader) is machinery.NamespaceLoader and not package:
            file = None
        else:
            return None
        locations = spec.submodule_search_locations
        folders = None if locations is None else list(map(os.path.abspath, locations))
        folder, entry = os.path.split(folders[0] if folders else file or "")
        searched = contents_of(sys.modules.get(package)).get("__path__", ()) if package else self._inherited
        if entry.partition(".")[0] == stem and folder in map(os.path.abspath, searched):
            return None
        # An editable install has a finder of its own, which workers have too.
        found = None if package else importing.found_by_others(spec.name, but=machinery.PathFinder)
        return None if found is not None and found.origin == spec.origin else (file, folders)


def _folders() -> list[str]:
    return list(dict.fromkeys(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)))


survey = _Survey()


def learn(whereabouts: Whereabouts) -> None:
    """Makes this process import what its caller would."""
    path = [folder for folder in sys.path if folder not in whereabouts.added]
    for folder, before in whereabouts.added.items():
        if before in path:
            path.insert(path.index(before) + 1, folder)
        else:
            path.insert(0 if before is None else len(path), folder)
    sys.path[:] = path
    for name, place in whereabouts.places.items():
        if importing.places.get(name) != place:
            importing.places[name] = place
            if name in sys.modules and contents_of(sys.modules[name]).get("__file__") != place[0]:
                for loaded in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                    del sys.modules[loaded]  # the caller now has another file under this name

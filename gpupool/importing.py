"""gpupool's one import hook. It reports imports, and finds the modules that a worker has been told the places of."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Place = tuple[str | None, list[str] | None]  # a module's file, and a package's folders

observers: list[Callable[[str], None]] = []  # called with the name of each module that is imported or reloaded
places: dict[str, Place] = {}  # by name, the modules that `sys.path` does not lead to

_listeners: dict[str, list[Callable[[Any], None]]] = {}  # by the name of the module that they are waiting for


def when_imported(name: str, listener: Callable[[Any], None]) -> None:
    """Calls `listener` with a module: now if it has been imported, and otherwise as soon as it is."""
    if name in sys.modules:
        listener(sys.modules[name])
    else:
        _listeners.setdefault(name, []).append(listener)


def found_by_others(name: str, path: Any = None, but: object = None) -> ModuleSpec | None:
    """Asks the finders after this hook, except `but`. An earlier finder is not asked, as it might call this hook."""
    later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :] if _Finder in sys.meta_path else sys.meta_path
    finders = [finder for finder in later if finder is not but and hasattr(finder, "find_spec")]
    return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        for observer in observers:
            observer(name)
        spec = _at_its_place(name, path) if places else None
        if not _listeners.get(name):
            return spec
        spec = spec or found_by_others(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                while module.__name__ == name and _listeners[name]:  # a zip file's loader also loads other modules
                    _listeners[name].pop(0)(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


def _at_its_place(name: str, path: Any) -> ModuleSpec | None:
    if name not in places:
        # A module can be loaded under a dotted name whose package does not exist.
        is_missing_package = any(each.startswith(f"{name}.") for each in places) and not found_by_others(name, path)
        return ModuleSpec(name, None, is_package=True) if is_missing_package else None
    file, folders = places[name]
    if file is not None:
        return importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders)
    spec = ModuleSpec(name, None)
    spec.submodule_search_locations = folders
    return spec


sys.meta_path.insert(0, _Finder)

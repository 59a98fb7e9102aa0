"""Says what a worker can import for itself."""

import sys
from types import ModuleType
from typing import Any

MAIN_NAMES = ("__main__", "__mp_main__")  # the second is a script's name in a child that multiprocessing spawned


def is_importable(value: Any) -> bool:
    """Whether a module, class or function is found again by its name, outside the script."""
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value
    found: Any = None if value.__module__ in MAIN_NAMES else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or value.__module__ == "builtins"

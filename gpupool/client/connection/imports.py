"""Tells a pool which modules this process has newly imported or reloaded, as a notebook does after an edit.

The pool then replaces any worker that holds another version of one of those modules.
"""

import inspect
import os
import sys
import weakref
from typing import Any

from gpupool import importing
from gpupool.client.connection.connection import Connection
from gpupool.protocol.messages import Imported

_PATHS_PER_MESSAGE = 512

_untold: weakref.WeakKeyDictionary[Connection, set[str]] = weakref.WeakKeyDictionary()


def _note_import(name: str) -> None:
    for reference in _untold.keyrefs():
        if (connection := reference()) is not None:
            _untold[connection].add(name)


importing.observers.append(_note_import)


def tell_of_imports(connection: Connection) -> None:
    """Sends the paths of the modules imported since the last call. The first call only begins to watch."""
    names = _untold.get(connection)
    if names is None:
        _untold[connection] = set()
    elif names:
        told = set(names)
        specs = (_spec(sys.modules[name]) for name in told if name in sys.modules)
        paths = [os.path.abspath(os.fsencode(spec.origin)) for spec in specs if spec and spec.has_location]
        for start in range(0, len(paths), _PATHS_PER_MESSAGE):
            connection.send(Imported(paths[start : start + _PATHS_PER_MESSAGE]))
        names -= told


def _spec(module: object) -> Any:
    """Reads a module's spec in a way that leaves a lazy module unloaded."""
    return inspect.getattr_static(module, "__spec__", None)

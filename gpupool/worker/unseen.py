"""Finds the files that native code may have read, which no hook sees: those that a build names, or that are left open.

A path that is computed, and that native code opens, reads and closes, leaves no trace. It is never found.
"""

import gc
import inspect
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from gpupool.protocol.files import SETTINGS_ENDINGS, WEIGHTS_ENDINGS, OpenFile, open_files

MODEL_ENDINGS = WEIGHTS_ENDINGS + SETTINGS_ENDINGS
_MOST_MEMBERS = 256  # of one folder or collection
_MOST_VALUES = 4096
_LONGEST_PATH = 4096


def files_in_use() -> set[OpenFile]:
    """The files that this process has open or has mapped, but for shared libraries."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps.read().split(b"\n") if not line.endswith(b".so") and b".so." not in line]
    rows = [line.split(maxsplit=5) for line in lines if b" /" in line]
    opened = {file for file in open_files() if not file.flags & os.O_PATH}  # O_PATH gives no right to read
    mapped = {
        OpenFile(addresses, path, os.O_RDWR if rights == b"rw-s" else os.O_RDONLY)
        for addresses, rights, *_, path in rows
    }
    return opened | mapped


def named_files(function: Any, arguments: list[object]) -> Iterator[str]:
    """The files that a function is given, or that its own code names.

    Inside a folder or a collection, only weights and settings count, as the other files may be thousands of inputs.
    """
    members = list(paths_among(islice(_members(arguments), _MOST_VALUES)))
    for folder in filter(os.path.isdir, paths_among(arguments)):
        with suppress(OSError):
            names = sorted(name for name in os.listdir(folder) if name.endswith(MODEL_ENDINGS))
            members += [os.path.join(folder, name) for name in names[:_MOST_MEMBERS]]
    paths = list(paths_among(arguments + _constants(function)))
    paths += [path for path in members if path.endswith(MODEL_ENDINGS)]
    return filter(os.path.isfile, paths)


def paths_among(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if issubclass(type(value), str | os.PathLike):
            with suppress(TypeError):
                if len(path := os.fsdecode(value)) < _LONGEST_PATH:
                    yield path


def _constants(function: Any) -> list[object]:
    """The literals, defaults and outer variables of a function, or a class's attributes and those of its `__init__`."""
    if inspect.isclass(function):
        return [*vars(function).values(), *_constants(function.__init__)]
    if inspect.ismethod(function):
        function = function.__func__
    if not inspect.isfunction(function):
        return []
    code = function.__code__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    outer = [*gc.get_referents(*function.__closure__ or ()), *map(function.__globals__.get, code.co_names)]
    return [*code.co_consts, *defaults, *outer]


def _members(arguments: list[object]) -> Iterator[object]:
    """The arguments, then the members of those that are collections or settings objects, and so on."""
    waiting = deque(arguments)
    while waiting:
        yield (value := waiting.popleft())
        if not issubclass(type(value), type | ModuleType | FunctionType):
            waiting += gc.get_referents(value)[:_MOST_MEMBERS]

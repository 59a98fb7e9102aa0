"""Reads the stack to tell why a file is being opened: for an import, in a search, or as a call's own argument."""

import inspect
import os
import sys
from itertools import filterfalse, islice
from types import FrameType
from typing import Any

from gpupool.context import frames_of_call
from gpupool.worker.unseen import paths_among

# *Searchers* read files and folders to find modules, to show their lines or for gpupool. No answer depends on those.
_SEARCHERS = {"importlib", "importlib_metadata", "pkgutil", "pkg_resources", "tokenize", "gpupool"}
_PATH_MODULES = ("genericpath", "posixpath", "pathlib", "pathlib._abc", "pathlib._local")
_CALLERS = ("gpupool.worker.residents", "gpupool.worker.runner")  # these call the user's code
_MOST_ARGUMENTS = 1024  # counting the members of lists and dicts


def is_searcher(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _SEARCHERS


def past_searchers(frame: FrameType) -> FrameType:
    """The nearest frame of the user's that is no searcher's, or else `frame` itself."""
    return next(filterfalse(is_searcher, frames_of_call(frame)), frame)


def past_path_modules(frame: FrameType) -> FrameType:
    """The frame that has called `os.path` or `pathlib`."""
    while frame.f_globals.get("__name__") in _PATH_MODULES and frame.f_back is not None:
        frame = frame.f_back
    return frame


def is_importing(frame: FrameType | None) -> bool:
    """Whether a module's top level is nearer on the stack than the worker's call of a factory or a task."""
    while frame is not None and frame.f_globals.get("__name__") not in _CALLERS:
        if frame.f_code.co_name == "<module>" and getattr(frame.f_globals.get("__spec__"), "name", "") in sys.modules:
            return True
        frame = frame.f_back
    return False


def is_argument(path: str, frame: FrameType) -> bool:
    """Whether the task or method that is running was given this path, by itself or in a list or a dict."""
    *_, call = frame, *frames_of_call(frame)  # the outermost frame is the task's or the method's own
    names, *starred = inspect.getargs(call.f_code)
    given: list[Any] = list(map(call.f_locals.get, [*names, *filter(None, starred)]))
    for each in given:  # the list grows as the members of its lists and dicts are added
        if type(each) in (list, tuple, dict) and len(given) < _MOST_ARGUMENTS:
            given += islice(each.values() if type(each) is dict else each, _MOST_ARGUMENTS)
    name = os.path.basename(path)
    return any(each.endswith(name) and os.path.abspath(each) == path for each in paths_among(given))

"""Says where in the program a load comes from, in a form that is the same in each of its processes."""

import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType

from gpupool.values.modules import MAIN_NAMES


def place_of_load() -> list[tuple[str, str, str]]:
    """The line that calls gpupool, and the line of the module whose import has led there, if any.

    The lines in between would differ with the request or the signal that a server happens to be handling. A line
    goes by its text, so that an edit above it does not make a worker build a second copy.
    """
    frames = list(_users_frames())
    importing = [frame for frame in frames if _is_top_level(frame)][:1]
    imported = [frame for frame in importing if frame.f_globals.get("__name__") not in MAIN_NAMES]
    return list(map(_line, dict.fromkeys(frames[:1] + imported)))


def is_importing() -> bool:
    """Whether a module's top level is nearer on the stack than the worker's call of a factory or task."""
    return any(map(_is_top_level, _users_frames()))


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (module := str(frame.f_globals.get("__name__"))).startswith("gpupool.worker."):
        if not module.startswith("gpupool."):
            yield frame
        frame = frame.f_back


def _is_top_level(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _line(frame: FrameType) -> tuple[str, str, str]:
    file = frame.f_code.co_filename
    linecache.checkcache(file)  # the module may have been edited and reloaded
    return os.path.abspath(file), frame.f_code.co_qualname, linecache.getline(file, frame.f_lineno).strip()

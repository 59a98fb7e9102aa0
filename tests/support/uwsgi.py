"""A script that imports this poses as uWSGI's master, in which gpupool starts no thread for loads and lone calls."""

import ctypes
import os
import sys
from types import SimpleNamespace

_MASTER = os.getpid()
sys.modules["uwsgi"] = SimpleNamespace(worker_id=lambda: int(os.getpid() != _MASTER))


def fork_from_c():
    """Forks, and runs none of Python's hooks."""
    assert len(sys._current_frames()) == 1, "another thread could be waiting for the GIL, and so hang the child"
    return ctypes.PyDLL(None).fork()

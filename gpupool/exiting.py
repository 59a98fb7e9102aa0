"""Runs gpupool's clean-up at exit, after the program's own `atexit` handlers, which may still call a pool.

Python runs those handlers last first. So this one is registered as gpupool is imported, and not at the first use.
"""

import atexit
from contextlib import ExitStack

_hooks = ExitStack()
atexit.register(_hooks.close)

at_exit = _hooks.callback  # registers a function; these too run last first

"""All that a worker asks of the CUDA driver directly."""

import ctypes
import os

# After one of these the process can do no more CUDA work. Running out of memory (2) is not among them.
FATAL_ERRORS = (226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911)


def context_is_broken() -> bool:
    """Loads nothing and creates no context: it only asks one that this thread has already."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuCtxSynchronize() in FATAL_ERRORS

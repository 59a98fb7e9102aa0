"""Optional hooks: `gunicorn -c python:gpupool.gunicorn`, or import them into your own configuration file.

With GPUPOOL_PATCH=1, importing this module also calls `gpupool.patch()`, before gunicorn imports the app.
"""

import concurrent.futures
import ctypes
import os
from typing import Any

from gpupool.client.shared.patch import patch
from gpupool.client.shared.pool import detach_all
from gpupool.client.shared.resident import references

__all__ = ["post_worker_init", "when_ready"]

_NOT_INITIALIZED = 3  # CUDA's error code

_has_released = False  # the master has let go of its pool, as the web workers run as another user

if (_wanted := os.environ.get("GPUPOOL_PATCH", "")) not in ("", "0", "1"):
    raise ValueError(f"GPUPOOL_PATCH must be 1 or 0, not {_wanted!r}")
if _wanted == "1":
    patch()


def when_ready(server: Any) -> None:
    """Warns if the app has initialised CUDA in the master, and lets go of a pool that web workers could not use.

    gunicorn calls it in the master, after a preloaded app has been imported and before any fork.
    """
    global _has_released
    if _cuda_is_initialised():
        server.log.warning(
            "The app has initialised CUDA in gunicorn's master, so any use of CUDA in a web worker will fail with "
            "error 3. Even torch.cuda.is_available() does this. Move that code into gpupool.preload(factory)."
        )
    if server.cfg.uid != os.geteuid():
        # The web workers will start a pool as their own user, so nobody would ever call the master's.
        detach_all()
        _has_released = True


def post_worker_init(worker: Any) -> None:
    """Loads the models as the web workers' user now, and not during the first request."""
    if _has_released:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            loading = thread.submit(lambda: [reference.connect() for reference in list(references.values())])
            while concurrent.futures.wait([loading], timeout=0.5).not_done:
                worker.notify()  # or gunicorn's timeout would kill this web worker during a long load
            loading.result()


def _cuda_is_initialised() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)

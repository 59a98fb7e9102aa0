"""All that is particular to CUDA: its providers, its libraries, and calls to the driver through ctypes."""

import ctypes
import io
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from typing import Any

from gpupool import context

CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
TENSORRT_RTX = "NvTensorRTRTXExecutionProvider"
PROVIDERS = (CUDA, TENSORRT, TENSORRT_RTX)

# After one of these the process can do no more CUDA work. Running out of memory (2) is not among them.
FATAL_ERRORS = (226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911)

CUDNN = "libcudnn.so.9"
TENSORRT_LIBRARIES = ("libnvinfer.so.10", "libnvonnxparser.so.10")
_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 20, 75, 76  # a device's attributes
PROHIBITED, EXCLUSIVE_PROCESS = 2, 3  # compute modes

# The default, EXHAUSTIVE, times every convolution algorithm again for each new input shape.
_DEFAULT_OPTIONS = {CUDA: {"cudnn_conv_algo_search": "HEURISTIC"}}


def has_gpu() -> bool:
    """Whether this process is a worker that has been given a GPU."""
    return context.worker is not None and context.worker.setup.device != "cpu"


def require_own_device(provider: str, given: dict[str, Any]) -> None:
    if provider in PROVIDERS and str(given.get("device_id", 0)) != "0":
        raise ValueError(
            f"device_id={given['device_id']} does not exist here, as a worker sees only its own GPU. "
            "Leave it out, and choose GPUs with Pool(devices=[...])."
        )


def provider_options(provider: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options that a provider gets: those given, over gpupool's defaults. Unsafe ones are refused."""
    require_own_device(provider, given)
    if str(given.get("trt_cuda_graph_enable")).lower() in ("1", "true"):
        raise ValueError(
            "trt_cuda_graph_enable is not supported: its replays cannot be checked against a plain run, and could "
            "give stale outputs. Leave it out, or use the CUDA provider with graphs=True."
        )
    return _DEFAULT_OPTIONS.get(provider, {}) | given


def preload_libraries(ort: Any) -> None:
    """Loads the NVIDIA libraries that pip installed. `library_errors` reports missing ones, so nothing is printed."""
    with redirect_stdout(io.StringIO()):
        ort.preload_dlls()


def toolkit_libraries(cuda_major: int) -> list[str]:
    return [*(f"lib{name}.so.{cuda_major}" for name in ("cudart", "cublas", "cublasLt")), "libcurand.so.10"]


def library_errors(names: Iterable[str]) -> list[str]:
    """Tries to load each library, and returns the loader's error for each that fails."""
    errors = []
    for name in names:
        try:
            ctypes.CDLL(name)
        except OSError as error:
            errors.append(str(error))
    return errors


def cudnn_version() -> str:
    version = ctypes.CDLL(CUDNN).cudnnGetVersion()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def gpu_name() -> str:
    driver, device, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(256)
    status = (
        driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device)
    )
    return f"unknown (CUDA error {status})" if status else name.value.decode()


def compute_capability() -> int | None:
    """The compute capability of this worker's GPU, as in 86 for 8.6. It is None if the driver does not say."""
    major, minor = _attribute(_CAPABILITY_MAJOR), _attribute(_CAPABILITY_MINOR)
    return None if major is None or minor is None else 10 * major + minor


def compute_mode() -> int | None:
    """How many processes may use this worker's GPU, as one of CUDA's compute modes."""
    return _attribute(_COMPUTE_MODE)


def _attribute(number: int) -> int | None:
    driver, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetAttribute(ctypes.byref(value), number, 0)
    return None if status else value.value


def synchronize() -> None:
    """Waits for all that any thread or library of this process has queued on the GPU."""
    with _primary_context() as driver:
        _check(driver.cuCtxSynchronize())


def is_context_broken() -> bool:
    """Whether waiting on this process's context fails twice running. Only a fatal error outlasts being reported."""
    try:
        driver = _driver()
    except OSError:
        return False
    current, flags, is_active = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_int()
    if status := driver.cuCtxGetCurrent(ctypes.byref(current)):
        return status in FATAL_ERRORS  # any other status means that CUDA was never initialised
    if current.value:
        return bool(driver.cuCtxSynchronize() and driver.cuCtxSynchronize())
    # This thread has no context, but a task's threads may have used the primary one. Only the main thread checks
    # that, as a wait by any other could break a graph that the main thread is capturing.
    if threading.current_thread() is not threading.main_thread():
        return False
    if driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active)) or not is_active.value:
        return False
    try:
        with _primary_context():
            return is_context_broken()
    except OSError:
        return True


def allocate_page_locked(size: int) -> int:
    """The address of `size` bytes that the GPU can copy by itself. It raises OSError if the driver has none to give."""
    address = ctypes.c_void_p()
    with _primary_context() as driver:
        _check(driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), 0))
    assert address.value is not None
    return address.value


def free_page_locked(address: int) -> None:
    """Frees page-locked memory. Errors are ignored: they mean that the context has gone, or this worker soon will."""
    with suppress(OSError), _primary_context() as driver:
        driver.cuMemFreeHost(ctypes.c_void_p(address))


@contextmanager
def _primary_context() -> Iterator[ctypes.CDLL]:
    """Makes the context that ONNX Runtime uses current, as a thread that has run nothing yet has none."""
    driver = _driver()
    _check(driver.cuCtxPushCurrent_v2(_retain_primary_context()))
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@cache
def _retain_primary_context() -> ctypes.c_void_p:
    """The device's primary context. It is never released, as page-locked memory would go with it."""
    primary = ctypes.c_void_p()
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(primary), 0))
    return primary


@cache
def _driver() -> ctypes.CDLL:
    """The driver, if this process has loaded it already. Otherwise it raises OSError."""
    return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)


def _check(status: int) -> None:
    if status:
        raise OSError(f"the NVIDIA driver answered with error {status}")

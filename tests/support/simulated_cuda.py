"""A simulated CUDA provider: ONNX Runtime's CPU session, dressed up so that gpupool takes it for a GPU's.

    driver = StandInDriver(compile_driver(folder), folder / "log")
    with gpupool.Pool(1, simulated_cuda.install, [4.0], env=driver.env("0")) as pool:  # runs last 4 ms
        ...
        print(simulated_cuda.busy_share(pool.apply(simulated_cuda.take_runs)), driver.misuses())

It shows what the host does round a run. It says nothing of a real GPU's speed: copies and replays cost nothing
extra. It imports nothing of gpupool, so that it can measure any version.
"""

import ctypes
import time
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


class Run(NamedTuple):
    start: float  # by time.monotonic
    end: float  # when the device was done, which may be before its thread had the GIL again
    shapes: dict  # of the inputs that were given as arrays
    locked_inputs: list  # the names of those that the run read from page-locked memory
    locked_outputs: list


_runs = []


def take_runs():
    """The runs of this worker since the last call."""
    taken = _runs[:]
    del _runs[: len(taken)]
    return taken


def busy_share(runs):
    """The part of the time from the first run's start to the last one's end in which the device was running."""
    return sum(run.end - run.start for run in runs) / (runs[-1].end - runs[0].start)


def locked_bytes():
    """How much page-locked memory this worker holds."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.standinLockedBytes.restype = ctypes.c_size_t
    return driver.standinLockedBytes()


def install(milliseconds=0.0, version=None):
    """A pool's initializer. Each run lasts `milliseconds` with the GIL released, or as long as the CPU needs."""
    import onnxruntime as ort

    # These calls keep the GIL, so that the simulation adds no waits for it.
    driver, context = ctypes.PyDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.standinUse.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    wait_until = ctypes.CDLL("libcuda.so.1").standinWaitUntil
    wait_until.argtypes = [ctypes.c_double]

    def page_locked(buffers, is_written):
        return [name for name, address, size in buffers if size and driver.standinUse(address, size, is_written)]

    @contextmanager
    def on_device(shapes, reads, writes=()):
        start = time.monotonic()
        driver.standinBeginRun()
        try:
            locked_inputs = page_locked(reads, False)
            yield
            locked_outputs = page_locked(writes, True)
            now = time.monotonic()
            end = max(now, start + milliseconds / 1000)
            if end > now:
                wait_until(end)
            _runs.append(Run(start, end, shapes, locked_inputs, locked_outputs))
        finally:
            driver.standinEndRun()

    class Binding(ort.IOBinding):
        def bind_output(self, name, device_type="cpu", *args, **kwargs):
            super().bind_output(name, "cpu", *args, **kwargs)

    class Session(ort.InferenceSession):
        def __init__(self, model, options=None, providers=(), **kwargs):
            asked = dict((each, {}) if isinstance(each, str) else each for each in providers)
            self._cuda_options = asked.get(CUDA)
            super().__init__(model, options, [CPU], **kwargs)
            if self._cuda_options is not None:
                # As CUDA's runtime does, this leaves the primary context current.
                assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
                driver.cuCtxPushCurrent_v2(context)

        def get_providers(self):
            return [CPU] if self._cuda_options is None else [CUDA, CPU]

        def get_provider_options(self):
            return {CPU: {}} if self._cuda_options is None else {CUDA: dict(self._cuda_options), CPU: {}}

        def get_input_memory_infos(self):
            return [SimpleNamespace(name="Cuda") for _ in self.get_inputs()]

        def get_output_memory_infos(self):
            return [SimpleNamespace(name="Cuda") for _ in self.get_outputs()]

        def io_binding(self):
            return Binding(self)

        def run(self, names, feed, options=None):
            if self._cuda_options is None:
                return super().run(names, feed, options)
            arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
            reads = [(name, each.ctypes.data, each.nbytes) for name, each in arrays.items() if each.flags.c_contiguous]
            with on_device({name: each.shape for name, each in arrays.items()}, reads):
                return super().run(names, feed, options)

        def run_with_ortvaluevector(self, options, feed_names, feeds, fetch_names, fetches, devices):
            def buffers(names, values):
                return [(name, values[n].data_ptr(), values[n].tensor_size_in_bytes()) for n, name in enumerate(names)]

            shapes = {name: tuple(feeds[n].shape()) for n, name in enumerate(feed_names)}
            with on_device(shapes, buffers(feed_names, feeds), buffers(fetch_names, fetches)):
                super().run_with_ortvaluevector(options, feed_names, feeds, fetch_names, fetches, devices)

        def run_with_iobinding(self, binding, options=None):
            if self._cuda_options is None:
                return super().run_with_iobinding(binding, options)
            with on_device({}, []):
                return super().run_with_iobinding(binding, options)

    from_numpy, available = ort.OrtValue.ortvalue_from_numpy, ort.get_available_providers()

    def upload(array, device_type="cpu", *args):
        return from_numpy(array.copy()) if device_type == "cuda" else from_numpy(array, device_type, *args)

    ort.InferenceSession = Session
    ort.OrtValue.ortvalue_from_numpy = staticmethod(upload)
    ort.get_available_providers = lambda: [CUDA, *available]
    ort.preload_dlls = lambda: None
    ort.cuda_version, ort.__version__ = "13.0", version or ort.__version__

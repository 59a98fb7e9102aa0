"""The emulator keeps the rules that README.md gives. Each test runs in a new process, with no gpupool."""

import ctypes
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest

from tests.emulator import break_context, fail_next_wait, page_locked_bytes
from tests.support import models
from tests.support.wheels import RUNTIME

ANY_DIRECTION, NON_BLOCKING = 4, 1
SQUARE = "g (float[N,8] x, float[8,8] w) => (float[N,8] y) { a = MatMul(x, w) y = MatMul(a, w) }"


# The driver


def driver_with_context():
    library, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert library.cuCtxPushCurrent_v2(context) == 0
    return library


@pytest.mark.parametrize(
    ("visible", "settings", "names"),
    [
        (None, {"gpus": 2}, "01"),
        ("5,GPU-e2e2,8,1", {}, "52"),
        ("3,GPU-f0,1", {}, "3"),
        ("MIG-a,MIG-b", {}, "00"),
        ("MIG-a,MIG-b", {"version": 12040}, "0"),
    ],
)
def test_the_visible_gpus_end_at_a_bad_entry(scripts, driver, visible, settings, names):
    def list_names():
        library, count, name = driver_with_context(), c_int(), ctypes.create_string_buffer(32)
        library.cuDeviceGetCount(byref(count))
        return [library.cuDeviceGetName(name, len(name), device) or name.value for device in range(count.value)]

    found = scripts.call(list_names, env=driver.env(visible, **settings))
    assert found == [f"Emulated GPU {gpu}".encode() for gpu in names]


def test_the_driver_needs_cuinit_and_then_a_context_on_each_thread(scripts, driver):
    def statuses():
        wait = ctypes.CDLL("libcuda.so.1").cuCtxSynchronize
        before = wait()
        driver_with_context()
        with ThreadPoolExecutor(1) as other:
            return before, wait(), other.submit(wait).result()

    assert scripts.call(statuses, env=driver.env()) == (3, 0, 201)
    assert driver.errors() == [201]


def test_a_passing_error_is_reported_once_and_a_sticky_one_for_ever(scripts, driver):
    def statuses():
        wait = driver_with_context().cuCtxSynchronize
        fail_next_wait(999)
        passing = [wait(), wait()]
        break_context(700)
        return passing, [wait(), wait()]

    assert scripts.call(statuses, env=driver.env()) == ([999, 0], [700, 700])


def test_page_locked_memory_is_counted_and_bounded_and_freed_once(scripts, driver):
    def steps():
        library, address, size = driver_with_context(), c_void_p(), c_size_t(600_000)
        yield library.cuMemHostAlloc(byref(address), size, 0), page_locked_bytes()
        yield library.cuMemHostAlloc(byref(c_void_p()), size, 0), page_locked_bytes()
        for _ in range(2):
            yield library.cuMemFreeHost(address), page_locked_bytes()

    seen = scripts.call(lambda: list(steps()), env=driver.env(locked_mib=1))
    assert (seen, driver.errors()) == ([(0, 600_000), (2, 600_000), (0, 0), (1, 0)], [2, 1])


def test_the_host_cannot_touch_device_memory(scripts, driver):
    source = """
        import ctypes
        from tests.emulator.test_rules import driver_with_context
        assert driver_with_context().cuMemAlloc_v2(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(4)) == 0
        ctypes.string_at(address, 4)
        """
    assert scripts.start(source, env=driver.env()).wait(100) == -signal.SIGSEGV


def test_a_misspelt_setting_is_refused(driver):
    with pytest.raises(TypeError, match="no setting CUDA_EMU_MB"):
        driver.env(mb=1)


# The runtime


class Runtime:
    """A stream, and three floats each of device memory and page-locked memory."""

    def __init__(self):
        self.library, self.stream, self.device, locked = ctypes.CDLL(RUNTIME), c_void_p(), c_void_p(), c_void_p()
        assert self.library.cudaStreamCreateWithFlags(byref(self.stream), NON_BLOCKING) == 0
        assert self.library.cudaMalloc(byref(self.device), c_size_t(12)) == 0
        assert self.library.cudaMallocHost(byref(locked), c_size_t(12)) == 0
        self.locked = np.ctypeslib.as_array(ctypes.cast(locked, ctypes.POINTER(ctypes.c_float)), [3])

    def copy(self, to, source, size=12):
        to, source = (c_void_p(each.ctypes.data) if isinstance(each, np.ndarray) else each for each in (to, source))
        return self.library.cudaMemcpyAsync(to, source, c_size_t(size), ANY_DIRECTION, self.stream)

    def wait(self):
        return self.library.cudaStreamSynchronize(self.stream)

    def download(self):
        array = np.zeros(3, "f4")
        assert self.copy(array, self.device) == 0
        return array.tolist()


@pytest.mark.gpu
def test_new_memory_is_nan_and_only_pageable_memory_is_read_at_the_call(scripts, emulator):
    def uploads():
        cuda, seen = Runtime(), []
        assert np.isnan(cuda.download()).all()
        for source in (np.empty(3, "f4"), cuda.locked):
            source[:] = 1
            cuda.copy(cuda.device, source)
            source[:] = 2
            seen.append(cuda.download())
        return seen

    assert scripts.call(uploads, env=emulator.env()) == [[1] * 3, [2] * 3]


@pytest.mark.gpu
@pytest.mark.parametrize(("settings", "before_the_wait"), [({}, 0), ({"on_time": 1}, 5)])
def test_a_download_lands_only_at_the_wait_unless_work_is_on_time(scripts, emulator, settings, before_the_wait):
    def download():
        cuda = Runtime()
        cuda.locked[:] = 0
        cuda.copy(cuda.device, np.full(3, 5, "f4"))
        cuda.copy(cuda.locked, cuda.device)
        return cuda.locked[0], cuda.wait(), cuda.locked[0]

    assert scripts.call(download, env=emulator.env(**settings)) == (before_the_wait, 0, 5)


@pytest.mark.gpu
def test_copies_take_their_simulated_time_in_turn_and_a_wait_lasts_until_the_end(scripts, emulator):
    def end_of_wait():
        cuda = Runtime()
        cuda.copy(cuda.device, cuda.locked)
        cuda.copy(cuda.device, np.zeros(3, "f4"))
        cuda.wait()
        return time.monotonic()

    waited_until = scripts.call(end_of_wait, env=emulator.env(gb_per_s=12e-9 / 0.05))
    times = [float(each) for event in emulator.events("upload") for each in event.details[:2]]
    assert np.diff(times)[::2] == pytest.approx([0.05, 0.1], abs=1e-5)
    assert [*times, waited_until] == sorted([*times, waited_until])


@pytest.mark.gpu
@pytest.mark.parametrize("mistake", ["too long", "freed"])
def test_a_stray_address_is_a_sticky_error_700_at_the_wait(scripts, emulator, mistake):
    def statuses():
        cuda = Runtime()
        if mistake == "freed":
            cuda.library.cudaFree(cuda.device)
        queued = cuda.copy(cuda.device, np.zeros(4, "f4"), 16 if mistake == "too long" else 12)
        return queued, cuda.wait(), cuda.library.cudaMalloc(byref(c_void_p()), c_size_t(4))

    assert scripts.call(statuses, env=emulator.env()) == (0, 700, 700)


@pytest.mark.gpu
@pytest.mark.parametrize(("call", "statuses"), [("allocate", (900, 901)), ("wait", (900, 901)), ("copy", (0, 0))])
def test_an_illegal_call_on_any_thread_spoils_a_capture(scripts, emulator, call, statuses):
    def capture():
        cuda = Runtime()
        calls = {
            "allocate": lambda: cuda.library.cudaMalloc(byref(c_void_p()), c_size_t(4)),
            "wait": cuda.library.cudaDeviceSynchronize,
            "copy": lambda: cuda.copy(cuda.device, np.zeros(3, "f4")),
        }
        assert cuda.library.cudaStreamBeginCapture(cuda.stream, 0) == 0
        with ThreadPoolExecutor(1) as other:
            return other.submit(calls[call]).result(), cuda.library.cudaStreamEndCapture(cuda.stream, byref(c_void_p()))

    assert scripts.call(capture, env=emulator.env()) == statuses


# ONNX Runtime's CUDA provider


def plain_session(**options):
    import onnxruntime

    providers = [("CUDAExecutionProvider", options)]
    return onnxruntime.InferenceSession(models.model_bytes(SQUARE), providers=providers, enable_fallback=False)


def ones(rows, value=1):
    return np.full((rows, 8), value, "f4")


@pytest.mark.gpu
@pytest.mark.parametrize(("captures", "last"), [(False, 9), (True, 5)])
def test_a_replay_reads_new_values_but_ignores_a_new_binding(scripts, emulator, captures, last):
    def outputs():
        import onnxruntime

        session, upload = plain_session(enable_cuda_graph=int(captures)), onnxruntime.OrtValue.ortvalue_from_numpy
        x, w, y, other = (upload(array, "cuda") for array in (ones(2), ones(8), ones(2), ones(2, 9)))
        binding = session.io_binding()
        binding.bind_ortvalue_input("w", w)
        binding.bind_ortvalue_output("y", y)
        for value in range(7):
            x.update_inplace(ones(2, min(value, 5)))
            binding.bind_ortvalue_input("x", other if value == 6 else x)
            session.run_with_iobinding(binding)
            yield y.numpy()[0, 0] / 64

    assert scripts.call(lambda: list(outputs()), env=emulator.env()) == [0, 1, 2, 3, 4, 5, last]
    assert bool(emulator.events("launch-graph")) == captures

"""The tests that also run on a real NVIDIA GPU, as scripts/gpu-check does. Where there is none, they use the emulator.

Each library is optional. With a real GPU so is conftest.py, which needs packages that such a machine may lack.
"""

import gc
import importlib
import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import CDLL, addressof, byref, c_int, c_uint64, c_void_p

import numpy as np
import pytest

import gpupool
from benchmarks.gpu import Driver, why_unusable
from tests.support.processes import ROOT, libraries, note, notes

CUDA = "CUDAExecutionProvider"
ILLEGAL_ADDRESS = 700
# The driver compiles this itself, so no toolkit is needed.
KERNEL = b"""
.version 6.3
.target sm_50
.address_size 64
.visible .entry write_answer(.param .u64 destination)
{
    .reg .b64 %where;
    .reg .b32 %answer;
    ld.param.u64 %where, [destination];
    mov.u32 %answer, 42;
    st.global.u32 [%where], %answer;
    ret;
}
"""


def require(library):
    if library in ("cupy", "torch") and why_unusable("driver"):
        pytest.skip(f"this needs a real GPU, as the emulator has no kernels of {library}")
    if library != "driver" and (reason := why_unusable(library)):
        pytest.skip(f"this needs {library} on CUDA: {reason}")


@pytest.fixture(autouse=True)
def _gpu(request, monkeypatch):
    if why_unusable("driver"):
        for name, value in request.getfixturevalue("emulator").env("0,1").items():
            monkeypatch.setenv(name, value)


@pytest.fixture(params=["driver", "cupy", "torch", pytest.param("onnxruntime", marks=pytest.mark.gpu)])
def library(request, _gpu):
    require(request.param)
    return request.param


@pytest.fixture
def models(_gpu):
    require("onnxruntime")
    return importlib.import_module("tests.support.models")


@pytest.fixture
def gpu_pool(_gpu):
    with gpupool.Pool(1, devices="cuda", timeout=100) as pool:
        yield pool


def write_answer(driver, address):
    """Runs the kernel, and returns the status that it leaves the context with."""
    module, function = c_void_p(), c_void_p()
    driver.call("cuModuleLoadData", byref(module), KERNEL)
    driver.call("cuModuleGetFunction", byref(function), module, b"write_answer")
    grid = block = 1, 1, 1
    driver.call("cuLaunchKernel", function, *grid, *block, 0, None, (c_void_p * 1)(addressof(address)), None)
    return driver.library.cuCtxSynchronize()


def compute(library):
    """42, from a kernel."""
    if library == "driver":
        driver = Driver()
        address = driver.allocate(4)
        write_answer(driver, address)
        return int.from_bytes(driver.download(address, 4), "little")
    module = importlib.import_module(library)
    if library == "onnxruntime":
        from tests.support.models import add

        module.preload_dlls()
        session = module.InferenceSession(add(41), providers=[CUDA], enable_fallback=False)
        assert session.get_providers()[0] == CUDA
        return int(session.run(None, {"x": np.ones(1, "f4")})[0][0])
    return int((module.ones(1, **({"device": "cuda"} if library == "torch" else {})) + 41).item())


FORK_THEN_POOL = """
import os, signal, sys
import gpupool
from tests.test_gpu import compute

library = sys.argv[1]
print("parent:", compute(library), flush=True)
if (child := os.fork()) == 0:
    signal.alarm(20)
    try:
        print("fork:", compute(library), flush=True)
    except Exception as error:
        print("fork raised:", error, flush=True)
    finally:
        os._exit(0)
os.waitpid(child, 0)
with gpupool.Pool(1, devices="cuda") as pool:
    print("pool:", pool.apply(compute, [library]))
"""


def test_after_the_parent_has_used_cuda_fork_fails_and_gpupool_works(library):
    command = [sys.executable, "-c", FORK_THEN_POOL, library]
    script = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    lines, output = script.stdout.splitlines(), script.stdout + script.stderr
    assert script.returncode == 0 and {"parent: 42", "pool: 42"} <= set(lines), output
    assert "fork: 42" not in lines, output  # a library may raise, crash or hang there
    assert library != "driver" or "fork raised: cuInit: CUDA_ERROR_NOT_INITIALIZED (3)" in lines, output


class Contexts:
    def __init__(self, library):
        assert compute(library) == 42
        driver, self._gpus, self._current = CDLL("libcuda.so.1"), c_int(), c_void_p()
        assert driver.cuDeviceGetCount(byref(self._gpus)) == driver.cuCtxGetCurrent(byref(self._current)) == 0

    def report(self):
        """The pid, how many GPUs it sees, and whether the library used the primary context, of which a GPU has one."""
        return os.getpid(), self._gpus.value, self._current.value == Driver().context.value


def contexts_by_pid():
    """Empty without nvidia-smi. In a container it may give the host's pids, or none."""
    if shutil.which("nvidia-smi") is None:
        return Counter()
    command = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    listed = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.split()
    return Counter(int(pid) for pid in listed if pid.isdigit())


def test_each_worker_has_one_context_and_no_other_process_loads_the_driver(library):
    with gpupool.Pool(2, devices="cuda") as pool, ExitStack() as pins:
        contexts, stats = pool.load(Contexts, library), pool.stats()
        each_worker = [pins.enter_context(gpupool.pinned(contexts)) for _ in stats.workers]
        assert {each.report() for each in each_worker} == {(worker.pid, 1, True) for worker in stats.workers}
        assert not any("libcuda.so" in libraries(pid) for pid in (os.getpid(), stats.coordinator_pid))


def test_nvidia_smi_lists_each_worker_once_and_nothing_else_of_ours():
    with gpupool.Pool(2, compute, ["driver"], devices="cuda") as pool:
        stats, listed = pool.stats(), contexts_by_pid()
    counts = [listed[pid] for pid in (os.getpid(), stats.coordinator_pid, *(each.pid for each in stats.workers))]
    if not any(counts):
        pytest.skip("nvidia-smi is missing, or does not show this container's pids")
    assert counts == [0, 0, 1, 1]


@pytest.mark.gpu
def test_a_cpu_pool_leaves_the_driver_alone(models):
    with gpupool.Pool(1, devices="cpu") as pool:
        assert pool.session(models.add(1)).run(None, {"x": [1]})[0] == 2
        assert "libcuda.so" not in libraries(pool.apply(os.getpid))


def fault_the_first_time(library, log):
    compute(library)
    if not notes(log):
        note(log, write_answer(Driver(), c_uint64(8)))
    return compute(library), os.getpid()  # after the fault, this raises in the library's own words


def test_an_illegal_memory_access_costs_one_worker_and_the_call_is_retried(library, tmp_path):
    with gpupool.Pool(1, devices="cuda", retries=1, timeout=100) as pool:
        before = pool.apply(os.getpid)
        answer, after = pool.apply(fault_the_first_time, [library, tmp_path / "log"])
        assert notes(tmp_path / "log") == [str(ILLEGAL_ADDRESS)]
        assert (answer, after != before, pool.stats().restarts) == (42, True, 1)


@pytest.mark.gpu
def test_a_session_answers_after_another_task_has_broken_its_context(models, gpu_pool):
    session = gpu_pool.session(models.add(1))
    assert (session.get_providers()[0], session.run(None, {"x": [1]})[0]) == (CUDA, 2)
    assert gpu_pool.apply(lambda: write_answer(Driver(), c_uint64(8))) == ILLEGAL_ADDRESS
    assert (session.run(None, {"x": [2]})[0], gpu_pool.stats().restarts) == (3, 1)


@pytest.mark.gpu
def test_a_chain_stays_on_the_gpu_for_eight_threads(models, gpu_pool):
    import model_chain

    chain, inputs = gpu_pool.load(model_chain.Chain), model_chain.make_inputs(200)
    assert chain.device() == "cuda"
    with ThreadPoolExecutor(model_chain.THREADS) as threads:
        for x, y in zip(inputs, threads.map(chain, inputs), strict=True):
            np.testing.assert_allclose(y, model_chain.in_numpy(x), atol=5e-3)  # TF32 is on by default


@pytest.mark.gpu
def test_staging_is_page_locked_in_the_drivers_eyes_and_goes_with_the_last_session(models, gpu_pool):
    def is_page_locked(address):
        return CDLL("libcuda.so.1").cuMemHostGetFlags(byref(c_int()), c_void_p(address)) == 0

    def work():
        from gpupool.worker.onnx.engine import Engine

        engine = Engine(models.add(1), gpupool.SessionOptions(), {}, graphs=False)
        for value in range(8):
            feed = engine.page_locked({"x": np.full(1 << 20, value, "f4")})
            (y,) = engine.run(["y"], feed, uses_staging=True)
            assert (y == value + 1).all()
        addresses = [feed["x"].ctypes.data]
        if engine._output_buffers is not None:  # from ONNX Runtime 1.32
            addresses.append(y.ctypes.data)
            assert all(engine._output_buffers._forms.values())  # no run into buffers has had to be repeated plainly
        in_use = set(map(is_page_locked, addresses))
        del engine, feed, y
        gc.collect()
        return in_use, set(map(is_page_locked, addresses))

    assert gpu_pool.apply(work) == ({True}, {False})


# Replays of Gemm, Split, Concat and MatMul have read scratch memory that another shape's run had freed.
SCRATCH_USERS = """
    g (float[N,64] x, float[64,64] w, float[64] b) => (float[N,64] y) <int64[3] parts = {8, 24, 32}> {
        h = Gemm(x, w, b)
        p, q, r = Split<axis=1>(h, parts)
        joined = Concat<axis=1>(r, p, q)
        y = MatMul(joined, w)
    }
"""


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True, "auto"])
def test_every_answer_of_a_map_is_right_as_shapes_grow_and_recur(models, gpu_pool, graphs, caplog):
    random = np.random.default_rng(0)
    rows = [size for largest in (8, 512, 4096) for size in random.choice([1, 8, largest], 60)]
    # Small whole numbers, which TF32 multiplies exactly.
    shapes = [{"x": (size, 64), "w": (64, 64), "b": 64} for size in rows]
    feeds = [{name: random.integers(-2, 3, shape).astype("f4") for name, shape in each.items()} for each in shapes]
    session = gpu_pool.session(models.model_bytes(SCRATCH_USERS), graphs=graphs)
    for feed, (y,) in zip(feeds, session.map(feeds), strict=True):
        np.testing.assert_array_equal(y, np.roll(feed["x"] @ feed["w"] + feed["b"], 32, axis=1) @ feed["w"])
    if "Install onnxruntime-gpu" in caplog.text:
        pytest.skip("this ONNX Runtime is too old for CUDA graphs")
    assert "graph capture is off" not in caplog.text and gpu_pool.stats().restarts == 0
    assert graphs is not True or gpu_pool.apply(lambda: session._engine._graphs.replays) > 100


@pytest.mark.gpu
def test_a_model_with_control_flow_runs_on_cuda_without_graphs(models, gpu_pool):
    branches = "then_branch = t () => (float[N] a) { a = Neg(x) }, else_branch = e () => (float[N] b) { b = Abs(x) }"
    model = models.model_bytes(f"g (float[N] x, bool c) => (float[N] y) {{ y = If(c) <{branches}> }}")
    session = gpu_pool.session(model, graphs=True)
    assert session.get_providers()[0] == CUDA
    assert [session.run(None, {"x": [2], "c": n % 2 == 0})[0].item() for n in range(8)] == [-2, 2] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"], indirect=True)
def test_another_library_changes_a_device_tensor_in_place(library, models, gpu_pool):
    session = gpu_pool.session(models.add(1))

    def work():
        (tensor,) = session.run_on_device(None, {"x": [1, 2]})
        view = importlib.import_module(library).from_dlpack(tensor)
        view *= 10
        importlib.import_module(library).from_dlpack(tensor.__dlpack__(copy=True))[:] = 0
        return tensor.device, session.run_on_device(None, {"x": tensor})[0].numpy().tolist()

    assert gpu_pool.apply(work) == ("cuda", [21, 31])

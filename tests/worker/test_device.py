"""Device tensors, on the CPU and on the CUDA provider over the emulated device. No real GPU."""

import ctypes
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpupool
from gpupool.worker import cuda
from tests.emulator import break_context, fail_next_wait
from tests.support import models
from tests.support.processes import note, notes, pool_pids
from tests.support.wheels import HAS_CUDA_GRAPHS

MULTIPLY = models.model_bytes("g (float[N] x, float[1] k) => (float[N] y, float[N] z) { y = Mul(x, k) z = Neg(y) }")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module, device, request):
    env = request.getfixturevalue("module_emulator").env() if device == "cuda" else {}
    with gpupool.Pool(1, devices=device, env=env) as pool:
        yield pool


class Chain:
    def __init__(self):
        self.first = gpupool.InferenceSession(models.add(1))
        self.second = gpupool.InferenceSession(MULTIPLY)
        source = np.array([2], ">f4")
        self.constant = self.second.to_device(source)
        source[:] = 0
        self.held = []

    def __call__(self, x):
        (middle,) = self.first.run_on_device(None, {"x": x})
        self.held.append(middle)
        return self.second.run_on_device(["z", "y"], {"x": middle, "k": self.constant})

    def inspect(self):
        return [(each.device, each.shape, each.dtype.name, each.numpy().tolist()) for each in self.held]


def test_a_chain_with_changing_shapes_never_overwrites_a_held_tensor(pool, device):
    chain, inputs = pool.load(Chain), [[1, 2], [5, 6], [], [7] * 5000]
    for x in inputs:
        z, y = chain(np.array(x, "f4"))
        assert (type(y), y.tolist(), (-z).tolist()) == (np.ndarray, *[[2 * (n + 1) for n in x]] * 2)
    assert chain.inspect() == [(device, (len(x),), "float32", [n + 1 for n in x]) for x in inputs]


def test_any_session_and_plain_run_take_a_device_tensor(pool):
    there, on_cpu = pool.session(models.add(1)), pool.session(models.add(10), providers=["CPUExecutionProvider"])

    def work():
        (tensor,) = there.run_on_device(None, {"x": [1]})
        outputs = there.run(None, {"x": tensor}) + on_cpu.run(None, {"x": tensor})
        return outputs + on_cpu.run_on_device(None, {"x": tensor}) + [np.asarray(tensor)]

    assert [array.item() for array in pool.apply(work)] == [3, 12, 12, 2]


def test_strings_and_wrong_inputs_on_the_device_path(pool):
    graph = "g (string[N] s, float[N] x) => (string[N] t, float[N] y) { t = Identity(s) y = Neg(x) }"
    mixed, add = (pool.session(model) for model in (models.model_bytes(graph), models.add(1)))
    kinds = pool.apply(lambda: [type(each).__name__ for each in mixed.run_on_device(None, {"s": ["a"], "x": [1]})])
    assert kinds == ["ndarray", "DeviceTensor"]
    with pytest.raises(RuntimeError, match="Input 'x' is float64"):
        pool.apply(lambda: add.run_on_device(None, {"x": np.ones(2)}))
    with pytest.raises(RuntimeError, match="only in the session's own workers"):
        add.run_on_device(None, {"x": [1]})


def test_a_tensor_outlives_the_sessions_and_arrays_that_it_came_from(pool):
    def work():
        first, second = (gpupool.InferenceSession(models.add(n)) for n in (1, 2))
        (chained,) = second.run_on_device(None, {"x": first.run_on_device(None, {"x": [1]})[0]})
        both = gpupool.InferenceSession(models.model_bytes("g (float[N] x) => (float[N] x, float[N] y) { y = Neg(x) }"))
        source = np.ones(1, "f4")
        passed, _ = both.run_on_device(None, {"x": source})
        source[:] = 7
        return chained, passed

    assert [array.item() for array in pool.apply(work)] == [4, 1]


def test_dlpack_shares_a_host_tensor_in_place(pool):
    add = pool.session(models.add(1), providers=["CPUExecutionProvider"])

    def work():
        (tensor,) = add.run_on_device(None, {"x": [1, 2]})
        view = np.from_dlpack(tensor)
        return view.tolist(), view.ctypes.data == tensor._value.data_ptr(), np.shares_memory(view, tensor.numpy())

    assert pool.apply(work) == ([2, 3], True, False)


def test_dlpack_copies_when_asked_to_and_what_it_shares_outlives_the_tensor(pool, device):
    add = pool.session(models.add(1))

    def work():
        (tensor,) = add.run_on_device(None, {"x": [1, 2]})
        copy = np.from_dlpack(tensor, device="cpu", copy=True)
        copy += 10
        if device == "cpu":
            view = np.from_dlpack(add.to_device(np.full(1 << 24, 7, "f4")))  # so large that freeing unmaps it
            assert view[-1] == 7 and not np.shares_memory(np.from_dlpack(tensor, copy=True), np.from_dlpack(tensor))
        else:
            with pytest.raises(BufferError, match="cannot be shared"):
                np.from_dlpack(tensor, device="cpu", copy=False)
        return copy.tolist(), tensor.numpy().tolist()

    assert pool.apply(work) == ([12, 13], [2, 3])


@pytest.mark.parametrize("array", [np.float32(3), np.ones((0, 2), "i8"), np.eye(3, dtype=bool)[::2], np.ones(2, "f2")])
def test_to_device_keeps_any_numeric_array(pool, array):
    add = pool.session(models.add(1))
    np.testing.assert_array_equal(pool.apply(lambda: add.to_device(array)), array, strict=True)


def test_threads_inside_a_task_take_turns_on_a_session(pool):
    add = pool.session(models.add(1))

    def work():
        inside, run = [], add._engine.session.run

        def watched(*args):
            inside.append(1)
            time.sleep(0.01)
            return [np.array(len(inside)), inside.pop(), run(*args)][:1]

        add._engine.session.run = watched
        with ThreadPoolExecutor(4) as threads:
            return max(outputs[0] for outputs in threads.map(lambda _: add.run(None, {"x": [1]}), range(8)))

    assert pool.apply(work) == 1


def test_cuda_defaults_suit_changing_shapes_and_the_users_options_win():
    assert cuda.provider_options(cuda.CUDA, {"gpu_mem_limit": 1}) == {
        "cudnn_conv_algo_search": "HEURISTIC",
        "gpu_mem_limit": 1,
    }
    assert cuda.provider_options(cuda.CUDA, {"cudnn_conv_algo_search": "DEFAULT"}) == {
        "cudnn_conv_algo_search": "DEFAULT"
    }
    with pytest.raises(ValueError, match="sees only its own GPU"):
        cuda.provider_options(cuda.TENSORRT, {"device_id": 1})
    with pytest.raises(ValueError, match="stale outputs"):
        cuda.provider_options(cuda.TENSORRT, {"trt_cuda_graph_enable": True})


def test_nvidias_pip_libraries_are_on_a_gpu_workers_path(driver, tmp_path, monkeypatch):
    installed = [tmp_path / "nvidia/cudnn/lib", tmp_path / "tensorrt_libs"]
    for folder in installed:
        folder.mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    with gpupool.Pool(env=driver.env("0")) as pool:
        folders = pool.apply(os.getenv, ["LD_LIBRARY_PATH"]).split(":")
    assert set(map(str, installed)) <= set(folders[1:])


def test_the_tensorrt_rtx_plugin_is_loaded_only_for_a_gpu_worker_that_asks_for_it(driver, scripts, monkeypatch):
    rtx = [cuda.TENSORRT_RTX]
    with gpupool.Pool(env=driver.env("0")) as pool, pytest.raises(gpupool.StartupError) as caught:
        pool.session(models.add(1), providers=rtx)
    assert "Fix: pip install onnxruntime-ep-nv-tensorrt-rtx" in str(caught.value)
    module = "onnxruntime_ep_nv_tensorrt_rtx"
    scripts.write(f"{module}.py", f"get_ep_names = lambda: {rtx}\nget_library_path = lambda: '/absent/librtx.so'\n")
    monkeypatch.syspath_prepend(scripts.folder)
    with gpupool.Pool(env=driver.env("0")) as pool, pytest.raises(gpupool.StartupError, match=r"not load.*librtx"):
        pool.session(models.add(1), providers=rtx)
    with gpupool.Pool(1, devices="cpu") as pool:
        session = pool.session(models.add(1), providers=[*rtx, "DmlExecutionProvider", "CPUExecutionProvider"])
        assert session.run(None, {"x": [1]})[0] == 2 and not pool.apply(lambda: module in sys.modules)


@pytest.mark.parametrize(
    ("history", "restarts"),
    [
        ("", 0),
        ("init", 0),
        ("init retain", 0),
        ("init retain push stumble", 0),
        ("init retain push fault", 1),
        ("init retain fault", 1),  # as when a task's thread has used CUDA
    ],
)
def test_a_worker_is_replaced_if_its_context_stays_broken_whatever_the_number(driver, history, restarts):
    def fail():
        library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        steps = {
            "init": lambda: library.cuInit(0),
            "retain": lambda: library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
            "push": lambda: library.cuCtxPushCurrent_v2(context),
            "stumble": lambda: fail_next_wait(999),
            "fault": lambda: break_context(999),
        }
        for step in history.split():
            steps[step]()
        raise RuntimeError("something failed")

    with gpupool.Pool(env=driver.env("0")) as pool:
        before = pool.apply(os.getpid)
        with pytest.raises(Exception, match="something failed"):
            pool.apply(fail)
        assert (pool.apply(os.getpid) != before, pool.stats().restarts) == (bool(restarts), restarts)


def test_every_worker_is_warmed_before_it_takes_a_call(tmp_path):
    def log_runs():
        import onnxruntime

        run = onnxruntime.InferenceSession.run
        onnxruntime.InferenceSession.run = lambda *args: note(tmp_path / "log", len(args[2]["x"])) or run(*args)

    with gpupool.Pool(1, log_runs, devices="cpu") as pool:
        session = pool.session(models.add(1), warmup=[{"x": np.ones(size, "f4")} for size in (8, 16)])
        assert notes(tmp_path / "log") == ["16", "8"]
        os.kill(pool_pids(pool)[1], signal.SIGKILL)
        session.run(None, {"x": [1]})
        assert notes(tmp_path / "log") == ["16", "8", "16", "8", "1"]
        with pytest.raises(gpupool.StartupError, match="no input named 'z'"):
            pool.session(models.add(1), warmup={"z": [1]})


@pytest.mark.gpu
@pytest.mark.parametrize(("version", "captures"), [(None, HAS_CUDA_GRAPHS), ("1.31.0", False), ("1.31.1", True)])
def test_cuda_captures_only_where_replays_stay_right(emulator, caplog, version, captures):
    if captures and not HAS_CUDA_GRAPHS:
        pytest.skip("this wheel lacks a method of 1.31.1 that a capture uses")

    def claim_version():
        import onnxruntime

        onnxruntime.__version__ = version or onnxruntime.__version__

    with gpupool.Pool(1, claim_version, env=emulator.env()) as pool:
        session = pool.session(models.add(1), providers=[(cuda.CUDA, {"enable_cuda_graph": True})])
        assert [session.run(None, {"x": [n]})[0].item() for n in range(6)] == list(range(1, 7))
        pool.close(), pool.join()  # so that every warning has arrived
    assert bool(emulator.events("begin-capture")) == captures
    assert ("Install onnxruntime-gpu 1.31.1" in caplog.text) != captures

"""Starting the CUDA provider on the emulated device: which provider a session gets, and what a failure says."""

import ctypes
import os

import numpy as np
import onnx.numpy_helper
import onnxruntime
import pytest
from click.testing import CliRunner

import gpupool
from gpupool.cli.main import main
from gpupool.worker.cuda import CUDA, TENSORRT, TENSORRT_RTX
from gpupool.worker.health import is_out_of_memory
from gpupool.worker.onnx import providers
from gpupool.worker.onnx.diagnosis import version_of
from tests.support import models, wheels
from tests.support.processes import wait_until

CPU = providers.CPU
lacks_cudnn = pytest.mark.skipif(version_of(onnxruntime) < (1, 32), reason="this wheel cannot start without cuDNN")


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module, module_emulator):
    with gpupool.Pool(env=module_emulator.env("0")) as pool:
        yield pool


def widening(width, depth=1):
    """A model that gives `width` times its input's sums, with `width` floats in between for each of 64 cells a row."""
    graph = f"g (float[N,64,{depth}] x) => (float[N,64,1] y) {{ a = MatMul(x, u) b = Relu(a) y = MatMul(b, v) }}"
    model = models.model(graph)
    for name, shape in (("u", (depth, width)), ("v", (width, 1))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f4"), name))
    return model.SerializeToString()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("first", "cause"),
    [
        (TENSORRT, "pip install 'tensorrt-cu"),
        ("DmlExecutionProvider", "has no DmlExecutionProvider"),
        ("RetiredExecutionProvider", "no provider called"),
    ],
)
def test_an_accelerator_that_does_not_start_makes_way_for_the_next_with_its_options(pool, caplog, first, cause):
    session = pool.session(models.add(1), providers=[first, (CUDA, {"gpu_mem_limit": 1 << 30}), CPU])
    assert (session.get_providers(), session.run(None, {"x": [1]})[0]) == ([CUDA, CPU], 2)
    assert session.get_provider_options()[CUDA]["gpu_mem_limit"] == str(1 << 30)
    wait_until(lambda: f"runs on {CUDA}, without {first}" in caplog.text and cause in caplog.text)


@pytest.mark.gpu
def test_all_available_providers_give_cuda_and_no_list_slides_to_the_cpu(pool):
    for names in (onnxruntime.get_available_providers(), [CUDA, TENSORRT, CPU], [TENSORRT, CPU, CUDA]):
        assert pool.session(models.add(1), providers=names).get_providers()[0] == CUDA
    for names in ([TENSORRT, CPU], [TENSORRT, (CUDA, {"no_such_option": 1}), CPU]):
        with pytest.raises(gpupool.StartupError, match=r"libnvinfer|no_such_option"):
            pool.session(models.add(1), providers=names)
    with pytest.raises(gpupool.StartupError, match="PROTOBUF") as caught:
        pool.session(b"no model", providers=[TENSORRT, CUDA, CPU])
    assert "Fix:" not in str(caught.value)


def with_onnx_runtime_itself(model, names):
    return onnxruntime.InferenceSession(model, providers=names).get_providers()


@pytest.mark.gpu
@pytest.mark.parametrize(("mib", "options"), [(8, {}), (4096, {"gpu_mem_limit": 1 << 20})], ids=["device", "limit"])
def test_a_load_that_finds_no_memory_says_so_and_nothing_else(emulator, mib, options):
    model, names = widening(4096, depth=1024), [(CUDA, options), CPU]
    with gpupool.Pool(env=emulator.env("0", mib=mib)) as pool:
        loads = [
            lambda: pool.session(model, providers=names),
            lambda: pool.session(model, providers=[TENSORRT, *names], graphs=True),
            lambda: pool.session(widening(1024), providers=names, warmup={"x": np.ones((64, 64, 1), "f4")}),
            lambda: pool.load(with_onnx_runtime_itself, model, names),
        ]
        for load in loads:
            with pytest.raises(gpupool.StartupError, match="The device is out of memory") as caught:
                load()
            assert "cudnn" not in str(caught.value).lower()
        assert (pool.session(models.add(1)).run(None, {"x": [1]})[0], pool.stats().restarts) == (2, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("mib", "options"), [(7, {}), (4096, {"gpu_mem_limit": 6 << 20})], ids=["device", "limit"])
def test_a_batch_that_finds_no_memory_does_not_end_batching(emulator, mib, options):
    feeds = [{"x": np.full((1, 64, 1), n, "f4")} for n in range(64)]
    with gpupool.Pool(env=emulator.env("0", mib=mib)) as pool:
        session = pool.session(widening(1024), providers=[(CUDA, options)], batching=gpupool.Batching(32))
        with pytest.raises(Exception) as caught:
            session.run(None, {"x": np.ones((32, 64, 1), "f4")}, gpupool.RunOptions())
        assert is_out_of_memory(caught.value)
        assert [set(y.flat) for (y,) in session.map(feeds)] == [{1024 * n} for n in range(64)]
        assert session.why_unbatched() is None


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA failure 2: out of memory ; GPU=0"),
        RuntimeError("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("CUBLAS failure 3: the resource allocation failed"),
        RuntimeError("CUDNN failure 4004: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CudaMempoolArena::Alloc: cudaMallocFromPoolAsync failed: cudaErrorMemoryAllocation"),
        RuntimeError("Error Code 2: OutOfMemory (no further information)"),
        RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("std::bad_alloc"),
        MemoryError(),
    ],
)
def test_each_librarys_words_for_a_lack_of_memory_count(error):
    assert is_out_of_memory(error)
    assert not is_out_of_memory(RuntimeError("CUDA failure 700: an illegal memory access was encountered"))


def with_entry(method, *args):
    options = gpupool.SessionOptions()
    getattr(options, method)(*args)
    return {"sess_options": options}


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": [(CUDA, {"user_compute_stream": "94000"}), CPU]},
        {"providers": [CUDA, CPU], "provider_options": [{"gpu_external_alloc": 94000}, {}]},
        {"providers": [(TENSORRT, {"trt_onnx_bytestream": "94000"}), CPU]},
        {"providers": [(TENSORRT_RTX, {"user_aux_stream_array": "94000"}), CPU]},
        with_entry("add_provider", CUDA, {"gpu_external_free": "94000"}),
        with_entry("add_session_config_entry", "ep.cudaexecutionprovider.user_compute_stream", "94000"),
    ],
)
def test_an_address_in_the_caller_is_refused(pool, arguments):
    with pytest.raises(ValueError, match="holds an address in this process"):
        pool.session(models.add(1), **arguments)


@pytest.mark.gpu
def test_a_null_address_passes_and_so_does_one_that_the_worker_gives_itself(pool):
    session = pool.session(models.add(1), providers=[(CUDA, {"user_compute_stream": "0", "gpu_external_alloc": 0})])
    with pytest.raises(ValueError, match="user_compute_stream holds an address"):
        session.set_providers([(CUDA, {"user_compute_stream": "94000"})])
    assert session.run(None, {"x": [1]})[0] == 2

    def work():
        runtime, stream = ctypes.CDLL(wheels.RUNTIME), ctypes.c_void_p()
        assert runtime.cudaStreamCreate(ctypes.byref(stream)) == 0
        own = gpupool.InferenceSession(models.add(2), providers=[(CUDA, {"user_compute_stream": str(stream.value)})])
        return own.run(None, {"x": [1]})[0]

    assert pool.apply(work) == 3


@pytest.mark.parametrize("value", [False, True])
def test_tensorrt_rtx_keeps_its_own_graph_option(value):
    chosen = {TENSORRT_RTX: {"enable_cuda_graph": value}, CUDA: {}}
    assert providers.graphs_asked_for(chosen, None) is False
    assert providers.with_capture(chosen, False) == chosen


def shapes_of_warm_up(model, **options):
    """The shape of each run, as TensorRT would see them."""
    shapes, run = [], onnxruntime.InferenceSession.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            onnxruntime.InferenceSession, "run", lambda *args: shapes.append(args[2]["x"].shape) or run(*args)
        )
        gpupool.InferenceSession(model, **options)
    return shapes


@pytest.mark.gpu
def test_a_warm_up_runs_the_largest_shape_and_then_the_smallest(pool):
    model = models.model_bytes("g (float[N,L] x) => (float[N,L] y) { y = Neg(x) }")
    feeds = [{"x": np.ones((1, length), "f4")} for length in (20, 5, 60, 40)]
    assert pool.apply(shapes_of_warm_up, [model], {"warmup": feeds})[:2] == [(1, 60), (1, 5)]
    batching = gpupool.Batching(8, pad={"x": 0})
    assert pool.apply(shapes_of_warm_up, [model], {"warmup": feeds[2], "batching": batching})[:2] == [(8, 64), (1, 16)]


def doctor(env, *arguments):
    result = CliRunner().invoke(main, ["doctor", *map(os.fspath, arguments)], env=env)
    return result.exit_code, result.stdout


@pytest.mark.gpu
@lacks_cudnn
@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("Conv(x, w)", "PROBLEM The model cannot run, as it needs cuDNN"),
        ("ArgMax<axis=1>(w)", "PROBLEM The model cannot run, as it needs cuDNN"),
        ("RNN<hidden_size=2>(x, w, w)", "PROBLEM The model did not load"),
        ("MatMul(x, w)", None),
    ],
)
def test_the_doctor_fails_only_a_model_that_needs_the_missing_cudnn(emulator, tmp_path, node, problem):
    model = models.model(f"g (float[N,2,2] x, float[1,2,2] w) => (float[] y) {{ y = {node} }}")
    model.graph.output[0].ClearField("type")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    status, text = doctor(emulator.env("0"), tmp_path / "model.onnx")
    assert status == (problem is not None), text
    assert problem is None or "Fix: pip install 'onnxruntime-gpu[cuda,cudnn]'" in text.partition(problem)[2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "status", "line"),
    [(3, 0, "note    cuda:5 is in exclusive-process mode"), (2, 1, "PROBLEM cuda:5 is in prohibited mode"), (0, 0, "")],
)
def test_the_doctor_reports_a_gpu_that_cannot_be_shared(emulator, mode, status, line):
    found, text = doctor(emulator.env("5", compute_mode=mode))
    assert (found, line in text, " mode, so" in text) == (status, True, bool(line)), text

"""Ways in which the CUDA provider can give a stale or frozen answer, on the emulated device."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import gpupool
from tests.support import models, wheels
from tests.support.processes import wait_until

pytestmark = pytest.mark.gpu

NEGATE = "g (float[N] x) => (float[N] y) { y = Neg(x) }"


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module, module_emulator):
    with gpupool.Pool(env=module_emulator.env("0")) as pool:
        yield pool


def replays(pool, session):
    return pool.apply(lambda: session._engine._graphs.replays)


@wheels.needs_cuda_graphs
def test_a_count_that_the_host_reads_is_not_frozen_though_it_never_changed_during_the_checks(pool, caplog):
    graph = """g (float[3] x, float[3,1] w) => (float[3] y, float[1,1,1] total) <float limit = {9}> {
        y = Neg(x)   is_over = Greater(x, limit)   places = NonZero(is_over)
        picked = Gather(w, places)   across = Transpose<perm=[0,2,1]>(picked)   total = MatMul(across, picked) }"""
    session, w = pool.session(models.model_bytes(graph), graphs=True), [[2], [3], [4]]
    totals = [session.run(None, {"x": [0, n, 0], "w": w})[1].item() for n in range(12)]
    assert totals == [0] * 10 + [9] * 2
    wait_until(lambda: "graph capture is off, as the model's NonZero operator" in caplog.text)


@wheels.needs_cuda_graphs
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("keep = Cast<to=9>(x)   y = Compress(x, keep)", "Compress operator does part"),
        ("noise = RandomNormalLike<scale=1e-9>(x)   y = Add(x, noise)", "RandomNormalLike operator does part"),
        ("y = com.microsoft.Inverse(x)", "Inverse operator is not known"),
    ],
)
def test_no_graph_is_made_of_an_operator_that_may_work_on_the_host(pool, caplog, body, reason):
    model = models.model(f"g (float[N,N] x) => (float[] y) {{ {body} }}", '"": 18, "com.microsoft": 1')
    model.graph.output[0].type.tensor_type.ClearField("shape")
    pool.session(model.SerializeToString(), graphs=True)
    wait_until(lambda: f"graph capture is off, as the model's {reason}" in caplog.text)


@wheels.needs_cuda_graphs
@pytest.mark.parametrize("defaults", ["", "<int64[1] start = {0}, int64[1] end = {2}>"], ids=["input", "initializer"])
def test_a_setting_that_the_host_reads_is_not_frozen(pool, defaults):
    signature = "(float[N] x, int64[1] start, int64[1] end) => (float[M] y)"
    session = pool.session(models.model_bytes(f"g {signature} {defaults} {{ y = Slice(x, start, end) }}"), graphs=True)
    for n, start in enumerate([1] * 8 + [2, 0]):
        x = np.arange(n, n + 4, dtype="f4")
        assert session.run(None, {"x": x, "start": [start], "end": [start + 2]})[0].tolist() == [x[start], x[start + 1]]
    if defaults:  # runs that leave the initializers alone are still replayed
        assert [session.run(None, {"x": [n, 1, 2]})[0][0] for n in range(8)] == list(range(8))
    assert (replays(pool, session) > 0) == bool(defaults)


@pytest.mark.parametrize("size", [10, 30_000])
@pytest.mark.parametrize("settings", [{}, {"on_time": 1, "gb_per_s": 0.05}], ids=["late", "timed"])
def test_an_input_that_is_also_an_output_comes_back_as_given(emulator, size, settings):
    with gpupool.Pool(env=emulator.env("0", **settings)) as pool:
        for kept, other in (("a", "b"), ("b", "a")):  # the order of the uploads goes by name
            outputs = f"float[N] {kept}, float[N] y, float[M] z"
            graph = f"g (float[N] {kept}, float[M] {other}) => ({outputs}) {{ y = Neg({kept}) z = Neg({other}) }}"
            session = pool.session(models.model_bytes(graph))
            for n in range(4):
                same, negated, _ = session.run(None, {kept: np.full(size, n, "f4"), other: np.ones(300_000, "f4")})
                assert (set(same), set(negated)) == ({n}, {-n})


@pytest.mark.parametrize("method", ["run", "run_with_ort_values"])
def test_an_ort_value_that_is_also_an_output_comes_back_as_given(pool, method):
    session = pool.session(models.model_bytes("g (float[N] x) => (float[N] x, float[N] y) { y = Neg(x) }"))

    def work(n):
        feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(np.full(30_000, n, "f4"))}
        same, _ = getattr(session, method)(None, feed)
        return set(same if method == "run" else same.numpy())

    assert pool.map(work, [1, 2, 3]) == [{1}, {2}, {3}]


def test_a_bound_input_that_is_also_an_output_comes_back_as_given(pool):
    session = pool.session(models.model_bytes("g (float[N] x) => (float[N] x, float[N] y) { y = Neg(x) }"))

    def work(n):
        binding = session.io_binding()
        binding.bind_cpu_input("x", np.full(30_000, n, "f4"))
        binding.bind_output("x"), binding.bind_output("y")
        session.run_with_iobinding(binding)
        return [set(array) for array in binding.copy_outputs_to_cpu()]

    def fetch_through_vectors():
        feeds = onnxruntime.capi._pybind_state.OrtValueVector()
        value = onnxruntime.OrtValue.ortvalue_from_numpy(np.ones(3, "f4"))
        feeds.push_back(value._get_c_value())
        session.run_with_ortvaluevector(None, ["x"], feeds, ["x", "y"], None, None)

    assert pool.map(work, [1, 2, 3]) == [[{n}, {-n}] for n in (1, 2, 3)]
    with pytest.raises(ValueError, match="'x' is an input too"):
        pool.apply(fetch_through_vectors)


def zero_on_a_stream_of_its_own(tensor):
    """Does what another library does to a tensor that it shares, and does not wait."""
    runtime, stream = ctypes.CDLL(wheels.RUNTIME), ctypes.c_void_p()
    address = ctypes.c_void_p(onnxruntime.OrtValue.from_dlpack(tensor).data_ptr())
    assert runtime.cudaStreamCreateWithFlags(ctypes.byref(stream), 1) == 0  # it does not block the default stream
    assert runtime.cudaMemsetAsync(address, 0, ctypes.c_size_t(8), stream) == 0


@pytest.mark.parametrize("is_on_new_thread", [False, True])
@pytest.mark.parametrize("reader", ["run", "run_on_device", "numpy", "copy"])
def test_whoever_reads_a_shared_tensor_waits_for_the_other_library(pool, reader, is_on_new_thread):
    session = pool.session(models.model_bytes(NEGATE))

    def work():
        tensor = session.to_device(np.ones(2, "f4"))
        read = {
            "run": lambda: session.run(None, {"x": tensor})[0],
            "run_on_device": lambda: session.run_on_device(None, {"x": tensor})[0],
            "numpy": tensor.numpy,
            "copy": lambda: np.from_dlpack(tensor, device="cpu", copy=True),
        }[reader]
        zero_on_a_stream_of_its_own(tensor)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(read).result() if is_on_new_thread else read()

    assert pool.apply(work).tolist() == [0, 0]


class PageLockedTensor:
    """What DLPack sees of a PyTorch tensor after `pin_memory()`."""

    def __dlpack_device__(self):
        return 3, 0

    def __dlpack__(self, **options):
        return self.__array__().__dlpack__(**options)

    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2], "f4")


def test_to_device_uploads_a_page_locked_host_tensor(pool):
    session = pool.session(models.model_bytes(NEGATE))

    def work():
        tensor = session.to_device(PageLockedTensor())
        return tensor.device, session.run(None, {"x": tensor})[0].tolist()

    assert pool.apply(work) == ("cuda", [-1, -2])


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "CPUExecutionProvider"])
def test_run_on_device_overrides_an_initializer_as_run_does(pool, provider):
    model = models.model_bytes("g (float[2] x, float[2] k) => (float[2] y) <float[2] k = {1, 1}> { y = Add(x, k) }")
    session = pool.session(model, providers=[provider])

    def work():
        values = [{"k": [5, 6]}, {}, {"k": session.to_device(np.full(2, 7, "f4"))}]
        return [session.run_on_device(None, {"x": [1, 1], **each})[0].numpy().tolist() for each in values]

    assert pool.apply(work) == [[6, 7], [2, 2], [8, 8]]

"""The emulator's kernels give what the CPU provider gives, with plain ONNX Runtime."""

import signal

import numpy as np
import pytest

from tests.support import models

pytestmark = pytest.mark.gpu

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
CONSTANTS = """<int64[3] thirds = {8, 24, 32}, int64[2] halves = {1, 2}, int64[4] rows = {3, 0, -1, 3},
    int64[2] starts = {1, -1}, int64[2] ends = {4, 0}, int64[2] axes = {0, 1}, int64[2] steps = {1, -2},
    float two = {2}>"""
MATRIX, BOX = (5, 64), (2, 3, 4, 8)

# Each has a body that makes y from the inputs a, b and c, and the shapes of those that it uses.
CASES = [
    *((f"y = {name}(a)", [MATRIX]) for name in ("Neg", "Abs", "Relu", "Exp", "Erf", "Tanh", "Sigmoid")),
    *((f"y = {name}(a, b)", [MATRIX, MATRIX]) for name in ("Add", "Sub", "Mul", "Max", "Min")),
    *((f"t = {name}(a, b) y = Cast<to=1>(t)", [MATRIX, MATRIX]) for name in ("Greater", "Less", "Equal")),
    *(
        (f"s = Cast<to=9>(a) t = Cast<to=9>(b) u = Not(t) v = {name}(s, u) y = Cast<to=1>(v)", [MATRIX, MATRIX])
        for name in ("And", "Or")
    ),
    *((f"t = Cast<to={number}>(a) y = Cast<to=1>(t)", [MATRIX]) for number in (3, 5, 6, 7, 10, 11, 16)),
    ("s = Pow(a, two) t = Sqrt(s) y = Div(t, two)", [MATRIX]),
    ("y = Sub(two, a)", [MATRIX]),
    *(("y = Sub(a, b)", shapes) for shapes in ([(1, 3, 4), (3, 1)], [BOX, (3, 1, 1)], [BOX, (2, 1, 1, 8)])),
    *(("y = Sub(a, b)", shapes) for shapes in ([(3, 1, 8), BOX], [(5, 1), (1, 7)])),
    ("s = Shape(a) t = ConstantOfShape<value=float[1] {7}>(s) y = Add(a, t)", [MATRIX]),
    *(("y = MatMul(a, b)", shapes) for shapes in ([MATRIX, (64, 33)], [(700, 64), (64, 1)], [BOX, (2, 3, 8, 5)])),
    ("y = MatMul(a, b)", [(2, 1, 4, 8), (3, 8, 5)]),
    ("s = Cast<to=10>(a) t = Cast<to=10>(b) u = MatMul(s, t) y = Cast<to=1>(u)", [MATRIX, (64, 64)]),
    ("y = Gemm<transB=1>(a, b, c)", [MATRIX, (19, 64), (19,)]),
    ("y = Gemm<transA=1, alpha=2.0, beta=0.5>(a, b, c)", [MATRIX, (5, 7), (64, 7)]),
    ("y = Softmax(a)", [(3, 5, 17)]),
    ("y = LayerNormalization(a, b, c)", [MATRIX, (64,), (64,)]),
    *(("y = com.microsoft.BiasGelu(a, b)", [(5, width), (width,)]) for width in (7, 1536)),
    ("y = com.microsoft.Gelu(a)", [MATRIX]),
    *((f"y = Gather<axis={axis}>(a, rows)", [(5, 6, 7)]) for axis in (0, 1)),
    ("y = Slice(a, starts, ends, axes, steps)", [MATRIX]),
    ("y = Transpose(a)", [MATRIX]),
    ("y = Transpose<perm=[0,2,1]>(a)", [(3, 40, 50)]),
    *(("y = Transpose<perm=[0,2,1,3]>(a)", [shape]) for shape in (BOX, (2, 3, 4, 5))),
    ("y = Transpose<perm=[3,1,0,2]>(a)", [BOX]),
    ("y = Transpose<perm=[4,2,0,3,1]>(a)", [(2, 3, 4, 5, 6)]),
    ("p, q, r = Split<axis=1>(a, thirds) y = Concat<axis=1>(r, p, q)", [MATRIX]),
    ("p, q = Split<axis=1>(a, halves) y = Concat<axis=1>(q, p)", [BOX]),
    ("p, q = Split<axis=2, num_outputs=2>(a) y = Concat<axis=1>(q, p)", [BOX]),
    *(("t = NonZero(a) y = Cast<to=1>(t)", [shape]) for shape in ((700,), BOX, (2, 2, 2, 2, 3))),
]


def run(provider, body, shapes):
    import onnxruntime

    draw = np.random.default_rng(0)
    feed = {name: draw.integers(-2, 3, shape).astype("f4") for name, shape in zip("abc", shapes, strict=False)}
    inputs = ", ".join(f"float[{','.join('?' * array.ndim)}] {name}" for name, array in feed.items())
    model = models.model(f"g ({inputs}) => (float[] y) {CONSTANTS} {{ {body} }}", '"": 18, "com.microsoft": 1')
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=False)
    assert session.get_providers()[0] == provider
    return session.run(None, feed)[0]


def test_each_kernel_matches_the_cpu_provider(scripts, emulator):
    def run_all():
        results = []
        for case in CASES:
            emulator.forget()
            results.append((run(CUDA, *case), len(emulator.events("compute"))))
        return results

    for case, (output, kernels) in zip(CASES, scripts.call(run_all, env=emulator.env()), strict=True):
        assert kernels > 0, case
        np.testing.assert_allclose(output, run(CPU, *case), rtol=1e-5, atol=1e-6, strict=True, err_msg=str(case))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("run(CUDA, 'y = Floor(a)', [(3,)])", "OP_Floor"),
        ("run(CUDA, 'y = LogSoftmax(a)', [(3,)])", "softmax_warp_forward"),
        ("run(CUDA, 'y = Neg(a)', [(3,)]); ctypes.CDLL(RUNTIME).cudaMemPoolCreate()", "cudaMemPoolCreate"),
    ],
)
def test_what_is_not_emulated_ends_the_process_with_its_name(scripts, emulator, code, name):
    imports = (
        "import ctypes; from tests.emulator.test_kernels import CUDA, run; from tests.support.wheels import RUNTIME"
    )
    process = scripts.start(f"{imports}; {code}", env=emulator.env())
    last_line = process.communicate(timeout=100)[1].splitlines()[-1]
    assert process.returncode == -signal.SIGABRT and name in last_line and last_line.endswith("is not emulated")

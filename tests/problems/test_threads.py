"""Many threads that use one session, or one chain of sessions, on the GPU."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import model_chain
import numpy as np
import pytest

import gpupool
from tests.emulator import Copy
from tests.support import models
from tests.support.wheels import HAS_CUDA_GRAPHS

pytestmark = pytest.mark.gpu

CUDA = "CUDAExecutionProvider"


def call_from_threads(function, inputs, threads):
    with ThreadPoolExecutor(threads) as executor:
        return list(executor.map(function, inputs))


def count_right(inputs, outputs):
    return sum(np.allclose(y, model_chain.in_numpy(x), atol=1e-5) for x, y in zip(inputs, outputs, strict=True))


# Three chained models


class BoundChain:
    """The chain in plain ONNX Runtime, with an IOBinding for each model, and a lock round each run."""

    def __init__(self, after_binding=lambda: None):
        import onnxruntime

        self.upload = lambda array: onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda")
        self.sessions = [onnxruntime.InferenceSession(model, providers=[CUDA]) for model in model_chain.MODELS]
        self.bindings = [session.io_binding() for session in self.sessions]
        for binding, weights in zip(self.bindings, model_chain.WEIGHTS, strict=True):
            binding.bind_ortvalue_input("weights", self.upload(weights))
        self.lock, self.after_binding = threading.Lock(), after_binding

    def __call__(self, x):
        tensor = self.upload(x)
        for session, binding in zip(self.sessions, self.bindings, strict=True):
            binding.bind_ortvalue_input("x", tensor)
            binding.bind_output("y", "cuda")
            self.after_binding()
            with self.lock:
                session.run_with_iobinding(binding)
                (tensor,) = binding.get_outputs()
        return tensor.numpy()


def test_threads_that_share_a_plain_chain_get_each_others_answers_but_not_through_gpupool(scripts, emulator):
    threads = model_chain.THREADS
    inputs = list(np.random.default_rng(0).standard_normal((threads, 2, model_chain.WIDTHS[0]), "f4"))

    def plainly():
        # The barrier makes certain what the threads would otherwise do by chance.
        together = BoundChain(after_binding=threading.Barrier(threads).wait)
        return list(map(BoundChain(), inputs)), call_from_threads(together, inputs, threads)

    env = emulator.env(kernel_us=500)
    alone, together = scripts.call(plainly, env=env)
    assert (count_right(inputs, alone), count_right(inputs, together)) == (threads, 1)
    with gpupool.Pool(env=emulator.env(kernel_us=500)) as pool:
        assert count_right(inputs * 8, call_from_threads(pool.load(BoundChain), inputs * 8, threads)) == threads * 8


def upload(*shape):
    return Copy("pageable", "device", 4 * int(np.prod(shape)))


def download(*shape):
    return Copy("device", "pageable", 4 * int(np.prod(shape)))


def test_a_chain_on_device_tensors_copies_only_its_input_and_output_and_its_constants_once(emulator):
    inputs = model_chain.make_inputs(64)
    with gpupool.Pool(env=emulator.env()) as pool:
        chain = pool.load(model_chain.Chain)
        assert emulator.copies() == [upload(*weights.shape) for weights in model_chain.WEIGHTS]
        emulator.forget()
        assert count_right(inputs, call_from_threads(chain, inputs, model_chain.THREADS)) == len(inputs)
    expected = [copy for x in inputs for copy in (upload(*x.shape), download(len(x), model_chain.WIDTHS[-1]))]
    assert (Counter(emulator.copies()), emulator.errors()) == (Counter(expected), [])


def test_threads_inside_a_worker_can_share_a_chain_too(emulator):
    inputs = model_chain.make_inputs(64)
    with gpupool.Pool(env=emulator.env(kernel_us=200)) as pool:
        outputs = pool.apply(lambda: call_from_threads(model_chain.Chain(), inputs, model_chain.THREADS))
    assert (count_right(inputs, outputs), emulator.errors()) == (len(inputs), [])
    assert len({kernel.thread for kernel in emulator.events("compute")}) > 1


# Ten threads on one session. Plain runs from many threads are sound on this device, so the failure needs graphs.

THREADS = 10
LAYERS = 201  # so many that a capture lasts long enough for other threads to run meanwhile
NAMES = ["x", *(f"t{n}" for n in range(1, LAYERS)), "y"]
NEGATIONS = " ".join(f"{result} = Neg({source})" for source, result in itertools.pairwise(NAMES))
NEGATE = f"g (float[N] x) => (float[N] y) {{ {NEGATIONS} }}"


def test_ten_threads_spoil_the_graph_captures_of_a_plain_session(scripts, emulator):
    def errors_of_threads():
        import onnxruntime as ort

        session = ort.InferenceSession(models.model_bytes(NEGATE), providers=[(CUDA, {"enable_cuda_graph": True})])
        errors = []

        def serve(thread):
            """Each graph has buffers and a number of its own, as ONNX Runtime asks."""
            try:
                for graph in range(1000 * thread + 1, 1000 * thread + 100):
                    x, y = (ort.OrtValue.ortvalue_from_numpy(np.ones(4, "f4"), "cuda") for _ in range(2))
                    binding, options = session.io_binding(), ort.RunOptions()
                    binding.bind_ortvalue_input("x", x)
                    binding.bind_ortvalue_output("y", y)
                    options.add_run_config_entry("gpu_graph_id", str(graph))
                    session.run_with_iobinding(binding, options)
                    if errors:
                        return
            except Exception as error:
                errors.append(str(error))

        call_from_threads(serve, range(THREADS), THREADS)
        return errors

    errors = scripts.call(errors_of_threads, env=emulator.env())
    assert any("CUDA failure 900: operation not permitted when stream is capturing" in error for error in errors)


@pytest.mark.parametrize("graphs", [False, True])
def test_ten_threads_get_their_own_answers_from_gpupools_session(emulator, graphs):
    inputs = [np.full(1 + n % 3, n, "f4") for n in range(200)]
    with gpupool.Pool(env=emulator.env()) as pool:
        session = pool.session(models.model_bytes(NEGATE), graphs=graphs)
        outputs = call_from_threads(lambda x: session.run(None, {"x": x})[0], inputs, THREADS)
        assert [y.tolist() for y in outputs] == [(-x).tolist() for x in inputs]
        assert (pool.stats().restarts, emulator.errors()) == (0, [])
    assert (len(emulator.events("launch-graph")) > 100) == (graphs and HAS_CUDA_GRAPHS)

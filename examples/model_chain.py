"""Three chained models, called from 8 threads. Their tensors stay on the device between one model and the next.

It needs only the `gpu` or `cpu` extra, and downloads nothing.

    python examples/model_chain.py                           # CUDA, or the CPU if there is no GPU
    python examples/model_chain.py WebGpuExecutionProvider   # pip install onnxruntime-ep-webgpu
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
from numpy.typing import NDArray

import gpupool

Floats = NDArray[np.float32]

WIDTHS = [64, 128, 96, 10]
THREADS = 8


def make_layer(activation: str) -> bytes:
    text = f"""
        <ir_version: 9, opset_import: ["": 18]>
        layer (float[rows, n] x, float[n, m] weights) => (float[rows, m] y) {{
            product = MatMul(x, weights)
            y = {activation}(product)
        }}"""
    return bytes(onnx.parser.parse_model(text).SerializeToString())


MODELS = [make_layer(activation) for activation in ("Relu", "Tanh", "Sigmoid")]
WEIGHTS = [np.random.default_rng(n).standard_normal(WIDTHS[n : n + 2], np.float32) / 8 for n in range(len(MODELS))]


class Chain:
    def __init__(self, providers: list[str] | None = None) -> None:
        self.sessions = [gpupool.InferenceSession(model, providers=providers) for model in MODELS]
        self.weights = [session.to_device(array) for session, array in zip(self.sessions, WEIGHTS, strict=True)]

    def __call__(self, x: Floats) -> Floats:
        tensor = self.sessions[0].to_device(x)
        for session, weights in zip(self.sessions, self.weights, strict=True):
            (tensor,) = session.run_on_device(["y"], {"x": tensor, "weights": weights})
        return tensor.numpy()

    def device(self) -> str:
        return self.weights[0].device


def in_numpy(x: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-np.tanh(np.maximum(x @ WEIGHTS[0], 0) @ WEIGHTS[1]) @ WEIGHTS[2])))


def make_inputs(count: int) -> list[Floats]:
    """Their shapes change from call to call."""
    return [np.random.default_rng(n).standard_normal((1 + n % 7, WIDTHS[0]), np.float32) for n in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("providers", nargs="*")
    providers, inputs = parser.parse_args().providers or None, make_inputs(64)
    with gpupool.Pool(1) as pool, ThreadPoolExecutor(THREADS) as threads:
        chain = pool.load(Chain, providers)
        error = max(np.abs(y - in_numpy(x)).max() for x, y in zip(inputs, threads.map(chain, inputs), strict=True))
        print(f"{len(inputs)} calls from {THREADS} threads on {chain.device()}, within {error:.0e} of NumPy")


if __name__ == "__main__":
    main()

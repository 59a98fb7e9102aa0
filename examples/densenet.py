"""DenseNet-121 on a GPU, or on the CPU if there is none, even with the onnxruntime-gpu wheel.

It needs only the `gpu` or `cpu` extra, and downloads nothing: the onnx package has the real graph with constant
weights, and the output that it should give.

    python examples/densenet.py
"""

from importlib.resources import files

import numpy as np
import onnx

import gpupool

DATA = files("onnx") / "backend/test/data/light"
SHAPE = (1, 3, 224, 224)


def main() -> None:
    image = np.linspace(0, 1, np.prod(SHAPE), endpoint=False, dtype=np.float32).reshape(SHAPE)  # as in ONNX's tests
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(str(DATA / "light_densenet121_output_0.pb")))
    with gpupool.Pool(1) as pool:
        model = pool.session(str(DATA / "light_densenet121.onnx"))
        (scores,) = model.run(None, {"data_0": image})
        np.testing.assert_allclose(scores, expected, rtol=2e-3)
        print(f"{scores.size} scores as expected, from {model.get_providers()[0]}")


if __name__ == "__main__":
    main()

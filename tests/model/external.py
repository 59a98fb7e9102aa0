"""A model whose weights lie in a file of their own."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import models


def save_with_external_data(path, location="weights é.bin", first=0):
    """The model adds `first`, `first + 1` and so on to its input, for a thousand values."""
    model = models.model("g (float[N] x) => (float[1000] y) { y = Add(x, k) }")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(first, first + 1000, dtype="f4"), "k"))
    helper.set_model_props(model, {"location": "not a file"})
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location)

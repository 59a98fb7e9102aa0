"""ONNX's element types as NumPy's."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


@cache
def element_dtype(onnx_type: str) -> np.dtype[Any] | None:
    """The dtype of `tensor(float)` or `seq(tensor(float))`, where NumPy has one."""
    name = onnx_type.rpartition("(")[2].rstrip(")")
    name = _NUMPY_NAMES.get(name, name)
    has_one = "tensor(" in onnx_type and "map(" not in onnx_type and name in np.sctypeDict
    return np.dtype(name) if has_one else None


def cast_if_it_fits(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Floats may be rounded. For any other dtype, no value may change."""
    if array.dtype.kind not in "fiub":
        return None
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    return cast if dtype.kind == "f" or np.array_equal(cast, array) else None

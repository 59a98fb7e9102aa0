"""Puts a session's inputs into the form that ONNX Runtime reads correctly.

Left alone, it misreads big-endian arrays, corrupts `bytes` strings and truncates a list of floats that is
fed to an integer input, all without an error.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.model.interface import DeviceTensor, cast_if_it_fits, element_dtype
from gpupool.values.pickling import is_from_onnxruntime
from gpupool.values.tensors import bfloat16, torch_tensor_class


def prepare_feed(feed: Mapping[str, Any], types: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(feed, Mapping):
        raise TypeError(f"input_feed must be a dict of input names and values, not {type(feed).__name__}")
    prepared = {}
    for name, value in feed.items():
        if name not in types:
            raise ValueError(f"the model has no input named {name!r}; its inputs are {list(types)}")
        prepared[name] = _prepare(name, value, types[name].removeprefix("optional("))
    return prepared


def dtype_mismatches(feed: Mapping[str, Any], types: Mapping[str, str]) -> list[str]:
    """ONNX Runtime's own message does not say which input it means."""
    return [
        f"Input {name!r} is {value.dtype}, but the model takes {wanted}: convert it with .astype('{wanted}')."
        for name, value in feed.items()
        if isinstance(value, np.ndarray) and (wanted := element_dtype(types[name])) is not None
        if value.dtype != wanted and value.dtype.kind not in "OU"
    ]


def check_fill_values(pad: Mapping[str, Any], types: Mapping[str, str]) -> None:
    for name, fill in pad.items():
        try:
            if name in types and _prepare(name, [fill], types[name]).shape != (1,):
                raise ValueError("it is not one value")
        except (ValueError, TypeError) as error:
            raise ValueError(f"pad cannot fill {name!r} with {fill!r}: {error}") from None


def _prepare(name: str, value: Any, onnx_type: str) -> Any:
    if type(value) is np.ndarray and value.dtype.kind in "fiub" and value.dtype.isnative:
        return value
    if value is None or isinstance(value, DeviceTensor) or is_from_onnxruntime(type(value)):
        return value
    if onnx_type.startswith("seq(") and isinstance(value, list | tuple):
        return [_prepare(name, element, onnx_type.removeprefix("seq(")) for element in value]
    if not onnx_type.startswith("tensor("):
        return dict(value) if isinstance(value, Mapping) else value
    if np.ma.is_masked(value):
        raise ValueError(f"input {name!r} has masked elements, which a model cannot see: use .filled()")
    if onnx_type.startswith("tensor(string"):
        return _strings(name, np.asarray(value, dtype=object))
    if isinstance(value, torch_tensor_class()) and str(value.dtype) == "torch.bfloat16":
        return value.detach().float().numpy().astype(bfloat16())
    array = np.asarray(value)
    wanted = element_dtype(onnx_type)
    if wanted is not None and isinstance(value, list | tuple | int | float):
        return _cast(name, array, wanted)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _cast(name: str, array: NDArray[Any], wanted: np.dtype[Any]) -> NDArray[Any]:
    """A list has no dtype of its own, so it takes the model's, provided that its values fit."""
    if (cast := cast_if_it_fits(array, wanted)) is None:
        raise ValueError(f"input {name!r} takes {wanted}, and some of the values given are not of that type")
    return cast


def _strings(name: str, array: NDArray[Any]) -> NDArray[Any]:
    def text(element: object) -> str:
        if isinstance(element, str):
            return str(element)
        if not isinstance(element, bytes):
            raise TypeError(f"input {name!r} takes strings, but holds a {type(element).__name__}")
        try:
            return element.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"input {name!r} takes text, but holds bytes that are not UTF-8: {error}") from None

    return np.array([text(element) for element in array.flat], dtype=object).reshape(array.shape)

"""Turns the tensors of ONNX Runtime and PyTorch into NumPy arrays, and back. It imports neither until one arrives."""

import ctypes
import importlib
import math
import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import context
from gpupool.values.modules import contents_of

ONNX_BFLOAT16 = 16  # its number among ONNX's element types

_TORCH_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}  # by their size in bytes


@cache
def bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "V" and value.dtype.name == "bfloat16"


def array_at(address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """A view of host memory that somebody else keeps alive."""
    size = math.prod(shape) * dtype.itemsize
    memory: Any = (ctypes.c_char * size).from_address(address) if size else None
    return np.ndarray(shape, dtype, memory)


def from_ort_value(value: Any) -> NDArray[Any]:
    """The array that `OrtValue.numpy` gives, and for bfloat16 too, which that method refuses."""
    if not value.is_tensor() or value.element_type() != ONNX_BFLOAT16:
        return value.numpy()  # type: ignore[no-any-return]
    if value.device_name().lower() != "cpu":
        on_device, value = value, value.ortvalue_from_shape_and_type(value.shape(), ONNX_BFLOAT16)
        value.update_inplace(on_device)
    return array_at(value.data_ptr(), bfloat16(), tuple(value.shape())).copy()


def to_ort_value(ort: Any, array: NDArray[Any]) -> Any:
    """An OrtValue on the host, which is a view of the array if that is in native C order."""
    if is_bfloat16(array):
        bits = np.asarray(array, order="C").view(np.uint16)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, ONNX_BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, array.dtype.newbyteorder("="), order="C"))


def copy_to_ort_value(ort: Any, array: NDArray[Any], device: str = "cpu") -> Any:
    """An OrtValue that owns its memory. What `numpy()` or DLPack takes from a view does not keep the array alive."""
    view = to_ort_value(ort, array)
    owned = ort.OrtValue.ortvalue_from_shape_and_type(view.shape(), view.element_type(), device)
    owned.update_inplace(view)
    return owned


def torch_tensor_class() -> Any:
    """`torch.Tensor` if PyTorch has been imported. Otherwise an empty tuple, which `isinstance` never matches."""
    kind = contents_of(sys.modules.get("torch")).get("Tensor")
    return kind if isinstance(kind, type) else ()


def plain_tensor_as_array(tensor: Any) -> NDArray[Any] | None:
    """A tensor as a NumPy view, or None if `tensor_from_array` could not rebuild the whole tensor from that."""
    try:
        return tensor.numpy() if tensor.is_contiguous() and not vars(tensor) else None
    except (TypeError, RuntimeError):  # NumPy cannot take its device, layout or dtype, or it needs a gradient
        return None


def tensor_from_array(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"] if torch_tensor_class() else importlib.import_module("torch")
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def reduce_tensor(tensor: Any) -> Any:
    """Reduces a `torch.Tensor` to an array of its own elements, which a worker first brings to the host.

    PyTorch's own pickle holds a view's whole storage, copies it several times, and reloads it onto its device.
    """
    torch = sys.modules["torch"]
    if isinstance(tensor, torch.nn.Parameter):  # its own pickle holds a plain tensor, which comes here
        return NotImplemented
    if tensor.device.type not in ("cpu", "meta") and context.worker is not None:
        on_host = tensor.detach().cpu().requires_grad_(tensor.requires_grad)  # or the caller would initialise CUDA
        vars(on_host).update(vars(tensor))
        return _same, (on_host,)
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or not is_dense:
        return NotImplemented
    # The axes go in the order in which they lie in memory, so that a layout such as channels_last is kept.
    order = list(range(tensor.ndim))
    if not tensor.is_contiguous() and all(tensor.stride()):
        order.sort(key=lambda axis: -tensor.stride(axis))
    values = tensor.detach().resolve_conj().resolve_neg().permute(order)
    try:
        array = values.numpy()
    except TypeError:  # a dtype that NumPy lacks
        array = values.view(getattr(torch, _TORCH_INTEGERS[tensor.element_size()])).numpy()
    arguments = array, tensor.dtype, order, tensor.requires_grad
    return _rebuild_tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def _rebuild_tensor(array: NDArray[Any], dtype: Any, order: list[int], requires_grad: bool) -> Any:
    """As after `torch.from_numpy`, the new tensor's storage cannot be resized."""
    tensor = tensor_from_array(array)
    if tensor.dtype is not dtype or order != sorted(order):
        tensor = tensor.view(dtype).permute([order.index(axis) for axis in range(len(order))]).detach()
    return tensor.requires_grad_() if requires_grad else tensor


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _same(value: Any) -> Any:
    return value

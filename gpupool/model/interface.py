"""A model as its callers see it, with no need for ONNX Runtime: its signature, its types and its tensors."""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.checks import public
from gpupool.values.tensors import bfloat16, from_ort_value, is_bfloat16

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_DLPACK_CPU = (1, 0)
_DLPACK_DEVICES = {"cpu": _DLPACK_CPU, "cuda": (2, 0)}  # a worker sees one GPU


@cache
def element_dtype(onnx_type: str) -> np.dtype[Any] | None:
    """The dtype of `tensor(float)` or `seq(tensor(float))`, where NumPy or ml_dtypes has one."""
    name = onnx_type.rpartition("(")[2].rstrip(")")
    if name == "bfloat16" and "map(" not in onnx_type:
        return bfloat16()
    name = _NUMPY_NAMES.get(name, name)
    has_one = "tensor(" in onnx_type and "map(" not in onnx_type and name in np.sctypeDict
    return np.dtype(name) if has_one else None


def cast_if_it_fits(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Casts an array, or gives None if a value would change. Only a cast to floats may round, and not to infinity."""
    if array.dtype.kind not in "fiub":
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    if dtype.kind == "f" or is_bfloat16(cast):
        fits = np.array_equal(np.isinf(cast), np.isinf(array))
    else:
        fits = np.array_equal(cast, array)
    return cast if fits else None


@public
class DeviceTensor:
    """A tensor that stays on a worker's device, as made by a session's `run_on_device` and `to_device`.

    Any session of the same worker takes it as an input, and no later run overwrites it. Returning it to a caller
    downloads it, as a NumPy array.
    """

    __slots__ = ("_is_shared", "_value", "_wait_for_gpu")

    def __init__(self, value: Any, wait_for_gpu: Callable[[], None], is_shared: bool = False) -> None:
        self._value = value  # an OrtValue
        self._wait_for_gpu = wait_for_gpu
        self._is_shared = is_shared  # with another library, which may still be writing to it on its own stream

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._value.shape())

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The NumPy dtype, or None for a type that NumPy lacks, such as int4."""
        return element_dtype(self._value.data_type())

    @property
    def device(self) -> str:
        """Where the tensor lies: "cpu", "cuda" or "webgpu"."""
        return str(self._value.device_name()).lower()

    def numpy(self) -> NDArray[Any]:
        """Downloads a copy of the tensor."""
        array = from_ort_value(self._finished_value())
        return array.copy() if self.device == "cpu" else array

    def _finished_value(self) -> Any:
        """The OrtValue, once no other library is writing to it. All code that reads its elements must use this."""
        if self._is_shared and self.device == "cuda":
            self._wait_for_gpu()
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceTensor cannot become an array without a copy; use DLPack")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Shares the tensor in place. It is copied if `copy` is set, or if it is wanted on the CPU and is not there."""
        own = _DLPACK_DEVICES.get(self.device)
        wanted = own if dl_device is None else tuple(dl_device)
        if wanted != own and (copy is False or wanted != _DLPACK_CPU):
            raise BufferError(f"a DeviceTensor on {self.device} cannot be shared with DLPack's device {wanted}")
        if wanted == _DLPACK_CPU and (copy or wanted != own):
            return self.numpy().__dlpack__(**({} if max_version is None else {"max_version": max_version}))
        if copy:
            return self._value.ortvalue_from_numpy(self.numpy(), self.device).__dlpack__()
        value = self._finished_value()  # so the other library's stream has nothing to wait for
        self._is_shared = True
        return value.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, number = self._value.__dlpack_device__()
        return kind, number

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceTensor(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


@dataclass(frozen=True)
class NodeArg:
    """One of a model's inputs or outputs, as ONNX Runtime describes it."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]  # a size that varies has a name, or is None


@dataclass(frozen=True)
class ModelMetadata:
    """What `get_modelmeta` returns, with the fields of ONNX Runtime's class."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Signature:
    """All that a session's `get_` methods return, so that a handle can answer them without a worker."""

    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable_initializers: list[NodeArg]
    metadata: ModelMetadata
    providers: list[str]
    provider_options: dict[str, dict[str, str]]


@dataclass(frozen=True)
class AssignedNode:
    """A node of an `AssignedSubgraph`."""

    name: str
    domain: str
    op_type: str


@dataclass(frozen=True)
class AssignedSubgraph:
    """The part of a model that one provider runs, as `get_provider_graph_assignment_info` returns it."""

    ep_name: str
    nodes: list[AssignedNode]

    def get_nodes(self) -> list[AssignedNode]:
        return self.nodes


class SessionBase:
    """What a session's handle and the session in a worker have in common."""

    __slots__ = ()

    def _current_signature(self) -> Signature:
        raise NotImplementedError

    def get_inputs(self) -> list[NodeArg]:
        """The name, type and shape of each of the model's inputs."""
        return _copied(self._current_signature().inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The name, type and shape of each of the model's outputs."""
        return _copied(self._current_signature().outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default value in the model."""
        return _copied(self._current_signature().overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._current_signature().metadata)

    def get_providers(self) -> list[str]:
        """The execution providers that the session has, in order of preference."""
        return list(self._current_signature().providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return deepcopy(self._current_signature().provider_options)

    def disable_fallback(self) -> None:
        """Does nothing, as a failed run never moves a session to the CPU."""

    def enable_fallback(self) -> None:
        """Only logs a warning, as a failed run never moves a session to the CPU."""
        logging.getLogger("gpupool").warning("enable_fallback does nothing: a session never falls back to the CPU")


def _copied(args: list[NodeArg]) -> list[NodeArg]:
    return [NodeArg(arg.name, arg.type, list(arg.shape)) for arg in args]


@dataclass(frozen=True)
class SparseTensor:
    """A sparse output in coordinate form, read as ONNX Runtime's is."""

    _values: NDArray[Any]
    _indices: NDArray[Any]
    _dense_shape: list[int]

    def values(self) -> NDArray[Any]:
        return self._values

    def indices(self) -> NDArray[Any]:
        return self._indices

    def dense_shape(self) -> list[int]:
        return self._dense_shape

    def get_coo_data(self) -> "SparseTensor":
        return self

    as_coo_view = get_coo_data

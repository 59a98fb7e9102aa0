"""What a resident tells callers about itself, in plain records that need no ONNX Runtime to read."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from gpupool.wire.layout import Layout
from gpupool.wire.messages import BatchLimits


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Signature:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable_initializers: list[NodeArg]
    metadata: ModelMetadata
    providers: list[str]
    provider_options: dict[str, dict[str, str]]


class SessionBase:
    """What a session's handle and the session in a worker have in common."""

    __slots__ = ()

    def _current_signature(self) -> Signature:
        raise NotImplementedError

    def get_inputs(self) -> list[NodeArg]:
        return _copied(self._current_signature().inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copied(self._current_signature().outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copied(self._current_signature().overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._current_signature().metadata)

    def get_providers(self) -> list[str]:
        return list(self._current_signature().providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return deepcopy(self._current_signature().provider_options)


def _copied(args: list[NodeArg]) -> list[NodeArg]:
    return [NodeArg(arg.name, arg.type, list(arg.shape)) for arg in args]


@dataclass(frozen=True)
class Batchable:
    limits: BatchLimits
    layout: Layout | None = None  # a session's
    length: bytes | None = None  # a `@batched` method's function, pickled


@dataclass(frozen=True)
class Finding:
    """One line of a diagnosis. It is a problem if it has a fix."""

    text: str
    fix: str | None = None
    is_fatal: bool = True


@dataclass(frozen=True)
class Description:
    type_name: str
    methods: list[str]
    signature: Signature | None = None  # of an ONNX Runtime session
    batchable: dict[str, Batchable] = field(default_factory=dict)  # by method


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

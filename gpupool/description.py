"""What a resident tells callers about itself, in plain records that need no ONNX Runtime to read."""

from dataclasses import dataclass, field

from gpupool.batching.layout import Layout
from gpupool.model.interface import Signature
from gpupool.protocol.messages import BatchLimits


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

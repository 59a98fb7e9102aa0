"""The one record of a job's options, which the driver and every CPU worker read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpupool.jobs.arrow import Shape
from gpupool.jobs.folder import FORMAT_VERSION
from gpupool.jobs.items import ItemRules
from gpupool.jobs.names import Format
from gpupool.model.options import SessionOptions

Function = Callable[..., Any] | str | None  # a string is "module:name"


@dataclass(frozen=True)
class Plan:
    """A job, apart from its input and its folder. The first fields are the options of `run_job`."""

    model: Any = None
    is_factory: bool = False  # whether `model` is a factory of a Python object, and not an ONNX model
    preprocess: Function = None
    collate: Function = None
    postprocess: Function = None
    outputs: list[str] | None = None
    batch: int | None = None
    pad: dict[str, Any] | None = None
    providers: list[Any] | None = None
    sess_options: SessionOptions | None = None
    shapes: dict[str, Shape] = field(default_factory=dict)
    format: Format | None = None
    key: str | None = None
    keep: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    limit: int | None = None
    shard: int = 0
    shards: int = 1
    ray: str | None = None
    cpu_processes: int | None = None
    progress: bool = False
    pool_options: dict[str, Any] = field(default_factory=dict)
    # `Job` fills these in, from the folder and the input:
    version: int = FORMAT_VERSION  # the folder's format. An older folder's input is read as its own release read it.
    fingerprints: dict[str, Any] = field(default_factory=dict)  # for the model and each function
    rules: ItemRules = field(default_factory=ItemRules)

    @property
    def max_batch(self) -> int:
        return self.batch or 32

    @property
    def named_columns(self) -> tuple[str, ...]:
        """All the input's columns that the options name."""
        return tuple(dict.fromkeys([*self.columns, *([self.key] if self.key else []), *self.keep]))

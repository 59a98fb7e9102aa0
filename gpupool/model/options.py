"""Picklable twins of ONNX Runtime's option objects, which record what was set for a worker to replay.

ONNX Runtime's own objects cannot be pickled. `twin_of` converts one, if `ort_watch` has seen all that was set on it.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, Literal

from gpupool.checks import public
from gpupool.ort_watch import Settings

Graphs = bool | Literal["auto"] | None  # None is the provider's default
Providers = dict[str, dict[str, Any]]  # names and their options, in order of preference

# The options of NVIDIA's providers that hold an address, which means nothing in another process.
_ADDRESSES = (
    "user_compute_stream",
    "user_aux_stream_array",
    "gpu_external_alloc",
    "gpu_external_free",
    "gpu_external_empty_cache",
    "_bytestream",
)


@public
class GraphOptimizationLevel(IntEnum):
    """The values of `SessionOptions.graph_optimization_level`, as in ONNX Runtime."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@public
class ExecutionMode(IntEnum):
    """The values of `SessionOptions.execution_mode`, as in ONNX Runtime."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@public
class ExecutionOrder(IntEnum):
    """The values of `SessionOptions.execution_order`, as in ONNX Runtime."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class Options:
    """Records attributes and method calls. A wrong name or type fails where it is set, not later in a worker."""

    calls: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list, init=False)  # methods, with their arguments

    def __setattr__(self, name: str, value: Any) -> None:
        known = self.__dataclass_fields__.get(name)
        if known is None:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        kind = type(known.default)
        if issubclass(kind, IntEnum):
            value = kind(int(value))  # ONNX Runtime's own members convert too
        elif kind is str and isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif name != "calls" and not isinstance(value, int if kind is bool else kind):
            raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
        object.__setattr__(self, name, value)

    def changed(self) -> dict[str, Any]:
        """The attributes that differ from their defaults."""
        values = ((option, getattr(self, option.name)) for option in fields(self) if option.init)
        return {option.name: value for option, value in values if value != option.default}

    def _record(self, method: str, *args: Any) -> None:
        self.calls.append((method, args))

    def _entry(self, method: str, key: str) -> str:
        for name, args in reversed(self.calls):
            if name == method and args[0] == key:
                return str(args[1])
        raise RuntimeError(f"{type(self).__name__} has no config entry {key!r}")


@public
@dataclass(slots=True)
class SessionOptions(Options):
    """A session's options. It is used like `onnxruntime.SessionOptions`, but needs no ONNX Runtime and pickles."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0  # 0 is the pool's `threads`
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._record("add_session_config_entry", key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._entry("add_session_config_entry", key)

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        # A bare name is left for the loader to search for.
        found = os.path.abspath(path) if os.path.exists(path) else os.fspath(path)
        self._record("register_custom_ops_library", found)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._record("add_free_dimension_override_by_name", name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._record("add_free_dimension_override_by_denotation", denotation, size)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replaces one of the model's initializers with an array or an OrtValue."""
        self._record("add_initializer", name, value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._record("add_external_initializers", list(names), list(values))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        contents = [bytes(buffer) for buffer in buffers]
        self._record("add_external_initializers_from_files_in_memory", list(names), contents, list(lengths))

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        self._record("add_provider", name, dict(options))

    def has_providers(self) -> bool:
        return bool(self.added_providers)

    def _copy(self) -> "SessionOptions":
        copy = SessionOptions(**self.changed())
        copy.calls = list(self.calls)
        return copy

    @property
    def _has_initializers(self) -> bool:
        return any(method in ("add_initializer", "add_external_initializers") for method, _ in self.calls)

    @property
    def has_own_operators(self) -> bool:
        return any(method == "register_custom_ops_library" for method, _ in self.calls)

    @property
    def added_providers(self) -> Providers:
        return {args[0]: args[1] for method, args in self.calls if method == "add_provider"}

    @property
    def config_entries(self) -> dict[str, str]:
        return {args[0]: args[1] for method, args in self.calls if method == "add_session_config_entry"}

    @property
    def paths(self) -> list[str]:
        """The files and folders that the session is told to read or write."""
        entries = [value for key, value in self.config_entries.items() if key.endswith("_path")]
        profile = self.profile_file_prefix if self.enable_profiling else ""
        return [path for path in (self.optimized_model_filepath, profile, *entries) if path]


@public
@dataclass(slots=True)
class RunOptions(Options):
    """One run's options, used like `onnxruntime.RunOptions`. A call sees them as they were when it was made."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._record("add_run_config_entry", key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entry("add_run_config_entry", key)


def twin_of(settings: Settings) -> Options:
    """Makes gpupool's options from the settings that `ort_watch` has noted of ONNX Runtime's own."""
    twin = RunOptions() if settings.class_name == "RunOptions" else SessionOptions()
    for name, value in settings.attributes.items():
        setattr(twin, name, value)
    for method, args in settings.calls:
        getattr(twin, method)(*args)
    return twin


def providers_as_dict(providers: Sequence[Any] | None, options: Sequence[Mapping[str, Any]] | None) -> Providers:
    """Puts either of the forms in which ONNX Runtime takes providers and their options into one dict."""
    if isinstance(providers, str):
        raise TypeError(f"providers must be a list, such as [{providers!r}]")
    pairs: list[Any]
    if options is None:
        pairs = [(entry, {}) if isinstance(entry, str) else entry for entry in providers or ()]
    elif providers is None or len(options) != len(providers) or not all(isinstance(p, str) for p in providers):
        raise ValueError("provider_options must have one dict for each name in providers")
    else:
        pairs = list(zip(providers, options, strict=True))
    return {name: dict(settings) for name, settings in pairs}


def refuse_addresses(providers: Providers, options: SessionOptions) -> None:
    """Raises if an option holds an address other than 0, which would mean nothing in the worker's process."""
    for settings in (*providers.values(), *options.added_providers.values(), options.config_entries):
        for key, value in settings.items():
            is_address = str(key).endswith(_ADDRESSES) and not key.endswith("has_user_compute_stream")
            if is_address and str(value) not in ("0", ""):
                raise ValueError(
                    f"the option {key} holds an address in this process, which would crash a worker. Leave it out, or "
                    "make the session in a class that is loaded with gpupool.preload or pool.load."
                )

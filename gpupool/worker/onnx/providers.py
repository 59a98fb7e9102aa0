"""Chooses a session's execution providers, and makes sure that it got them.

ONNX Runtime has several ways of ending up on the CPU without an error. Here each of them raises. An *accelerator* is a
provider other than the CPU. One that does not start makes way for the next in the list, and the log says why.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import takewhile
from typing import Any

from gpupool import context
from gpupool.errors import StartupError
from gpupool.model.options import Graphs, Providers, SessionOptions
from gpupool.worker import cuda
from gpupool.worker.health import broke_device
from gpupool.worker.onnx import diagnosis, plugins
from gpupool.worker.onnx.plugins import WEBGPU

CPU = "CPUExecutionProvider"

_DEVICES = dict.fromkeys(cuda.PROVIDERS, "cuda") | {WEBGPU: "webgpu"}
# The providers on which gpupool captures graphs. Any other keeps an option of the same name for itself.
_CAPTURE_OPTIONS = {cuda.CUDA: "enable_cuda_graph", WEBGPU: "enableGraphCapture"}


def start(ort: Any, asked: Providers, build: Callable[[Providers], Any]) -> Any:
    """Calls `build` to make a session, on the first of the providers `asked` for that starts."""
    asked = asked or {name: {} for name in ((cuda.CUDA, CPU) if cuda.has_gpu() else (CPU,))}
    chosen = _choose(ort, asked)
    errors: dict[str, Exception] = {}  # by provider
    attempts = _attempts(chosen)
    for attempt in attempts:
        try:
            session = build(attempt)
            break
        except Exception as error:
            if not (accelerators := _accelerators(attempt)):
                raise
            # A provider that cannot start raises one of these two. A model's own faults have other classes.
            if attempt is attempts[-1] or not isinstance(error, RuntimeError | ValueError) or broke_device(error):
                diagnosis.explain(ort, accelerators[0], error)
                raise
            errors[accelerators[0]] = error
    active = session.get_providers()
    require_active(ort, chosen, active)
    passed_over = list(takewhile(lambda name: name != active[0], asked))
    if errors:  # the session was then built with one accelerator, so those later in the list are missing too
        passed_over += chosen
    for name in _accelerators(dict.fromkeys(passed_over)):
        # On a CPU worker, a list of GPU providers that ends with the CPU is ordinary.
        is_ordinary = active[0] == CPU and not cuda.has_gpu() and plugins.is_known(ort, name)
        if name not in active and not is_ordinary:
            why = _why(ort, name, errors.get(name))
            context.warn(f"a session runs on {active[0]}, without {name}:\n{why}")
    return session


def _attempts(chosen: Providers) -> list[Providers]:
    """The whole list, and then each accelerator alone before the CPU, as an error does not say which one failed."""
    accelerators = _accelerators(chosen)
    if len(accelerators) < 2:
        return [chosen]
    others = {name: options for name, options in chosen.items() if name not in accelerators}
    return [chosen, *({name: chosen[name], **others} for name in accelerators)]


def _choose(ort: Any, asked: Providers) -> Providers:
    """Leaves out the providers that this machine lacks. It raises if none is left, or a GPU worker has only the CPU."""
    plugins.register_all(ort, asked)
    available = ort.get_available_providers()
    usable = [name for name in asked if name in available and (cuda.has_gpu() or name not in cuda.PROVIDERS)]
    needs_accelerator = cuda.has_gpu() and list(asked) != [CPU]
    if not usable or (needs_accelerator and not _accelerators(usable)):
        raise _not_started(ort, [*_accelerators(asked), cuda.CUDA][0])
    if set(usable) & set(cuda.PROVIDERS):
        cuda.preload_libraries(ort)
    return {name: cuda.provider_options(name, asked[name]) for name in usable}


def require_active(ort: Any, chosen: Collection[str], active: list[str]) -> None:
    """Raises if a session has fallen back to the CPU, which ONNX Runtime does when a library is missing."""
    wanted = _accelerators(chosen)
    if wanted and not _accelerators(active) and (cuda.has_gpu() or CPU not in chosen):
        raise _not_started(ort, wanted[0])


def device_of(active: list[str]) -> str:
    """The device on which a session with these providers keeps its tensors. It is the CPU for unknown providers."""
    return _DEVICES.get(active[0], "cpu")


def graphs_asked_for(chosen: Providers, graphs: Graphs) -> Graphs:
    """Whether graphs are wanted: by `graphs`, or else by the providers' own options. They are off by default."""
    if graphs is not None:
        return graphs
    values = (chosen[name].get(key) for name, key in _CAPTURE_OPTIONS.items() if name in chosen)
    return any(str(value).lower() in ("1", "true") for value in values)


def with_capture(chosen: Providers, is_on: bool) -> Providers:
    """The same providers, with capture on for the first of them, or off for all."""
    plain = {
        name: {key: value for key, value in options.items() if key != _CAPTURE_OPTIONS.get(name)}
        for name, options in chosen.items()
    }
    if is_on:
        first = next(iter(plain))
        plain[first][_CAPTURE_OPTIONS[first]] = "1"
    return plain


def why_no_capture(ort: Any, provider: str, options: SessionOptions) -> str | None:
    if provider not in _CAPTURE_OPTIONS:
        return f"gpupool captures only on CUDA and WebGPU, and not on {provider}"
    if provider == cuda.CUDA and diagnosis.version_of(ort) < (1, 31, 1):
        return (
            f"a CUDA graph's replays can turn wrong in ONNX Runtime {ort.__version__}. "
            "Install onnxruntime-gpu 1.31.1 or later"
        )
    if provider == cuda.CUDA and options.config_entries.get("session.use_env_allocators") == "1":
        return "session.use_env_allocators lets other sessions use the memory that a replay writes to"
    return None


def checks_output_buffers(ort: Any) -> bool:
    """Whether ONNX Runtime checks the size of an output's buffer. Earlier versions write past the end of it."""
    return diagnosis.version_of(ort) >= (1, 32)


def _accelerators(providers: Iterable[str]) -> list[str]:
    return [name for name in providers if name not in (CPU, "AzureExecutionProvider")]


def _not_started(ort: Any, provider: str) -> StartupError:
    return StartupError(f"{provider} did not start, and the CPU will not be used in its place.\n{_why(ort, provider)}")


def _why(ort: Any, provider: str, error: Exception | None = None) -> str:
    problems = diagnosis.causes(ort, provider, error)
    return diagnosis.as_text(problems) or str(error or "ONNX Runtime has printed the reason on stderr.")

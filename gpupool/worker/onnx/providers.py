"""Chooses a session's execution providers, makes sure that it got them, and says why if it did not.

ONNX Runtime has several ways of ending up on the CPU without an error. None of them passes here. `StartupError`
and `gpupool doctor` give the same findings.
"""

import importlib
import pkgutil
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpupool import context
from gpupool.description import Finding
from gpupool.errors import StartupError
from gpupool.model.options import Graphs
from gpupool.worker import cuda
from gpupool.worker.onnx import kernels

CPU = "CPUExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

_DEVICES = dict.fromkeys(cuda.PROVIDERS, "cuda") | {WEBGPU: "webgpu"}
_CAPTURE_OPTIONS = {cuda.CUDA: "enable_cuda_graph", WEBGPU: "enableGraphCapture"}

Providers = dict[str, dict[str, Any]]  # names and their options, in order of preference

_GPU_WHEEL = "'onnxruntime-gpu[cuda,cudnn]'"
# The last wheel for CUDA 12. It also has kernels for compute capabilities 6 and 7.0, and PTX for all above 9.
_CUDA_12_WHEEL = "'onnxruntime-gpu[cuda,cudnn]==1.26.*'"
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
# The packages of the providers that come only as plugins, and what to do if one finds no device.
_PLUGINS = {
    WEBGPU: ("onnxruntime-ep-webgpu", "WebGPU", "Install the Vulkan loader and your GPU's Vulkan driver."),
    cuda.TENSORRT_RTX: (
        "onnxruntime-ep-nv-tensorrt-rtx",
        "TensorRT RTX",
        "It needs an RTX GPU, and the package whose name ends in your driver's CUDA version, -cu12 or -cu13.",
    ),
}


def as_dict(providers: Sequence[Any] | None, options: Sequence[dict[str, Any]] | None) -> Providers:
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


def choose(ort: Any, asked: Providers) -> Providers:
    """The providers to build a session with. Those that this machine lacks are left out, if a fit one remains."""
    asked = asked or {name: {} for name in ((cuda.CUDA, CPU) if cuda.has_gpu() else (CPU,))}
    register_plugins(ort, asked)
    available = ort.get_available_providers()
    for name in asked.keys() - {*ort.get_all_providers(), *available, *_PLUGINS}:
        unknown = f"there is no provider called {name!r}; this ONNX Runtime has {', '.join(available)}"
        raise ValueError("; ".join(filter(None, [unknown, _register_plugin(ort, name)])))
    usable = [name for name in asked if name in available and (cuda.has_gpu() or name not in cuda.PROVIDERS)]
    if not usable or (cuda.has_gpu() and not _accelerators(usable) and list(asked) != [CPU]):
        raise _not_started(ort, [*_accelerators(asked), cuda.CUDA][0])
    if set(usable) & set(cuda.PROVIDERS):
        cuda.preload_libraries(ort)
    return {name: cuda.provider_options(name, asked[name]) for name in usable}


def require_active(ort: Any, chosen: Providers, active: list[str]) -> None:
    """Raises if a session has fallen back to the CPU, which ONNX Runtime does when a library is missing."""
    wanted = _accelerators(chosen)
    if wanted and not _accelerators(active) and (cuda.has_gpu() or CPU not in chosen):
        raise _not_started(ort, wanted[0])


def explain(ort: Any, error: Exception, chosen: Providers) -> None:
    """Adds what is wrong with the machine, if anything is, to an error from a session."""
    if wanted := _accelerators(chosen):
        for problem in _problems(ort, wanted[0]):
            error.add_note(problem)


def device_of(active: list[str]) -> str:
    """The device on which a session with these providers keeps its tensors. It is the CPU for unknown providers."""
    return _DEVICES.get(active[0], "cpu")


def graphs_asked_for(chosen: Providers, graphs: Graphs) -> Graphs:
    """Whether graphs are wanted: by `graphs`, or else by the providers' own options. They are off by default."""
    if graphs is not None:
        return graphs
    values = (options.get(key) for options in chosen.values() for key in _CAPTURE_OPTIONS.values())
    return any(str(value).lower() in ("1", "true") for value in values)


def with_capture(chosen: Providers, is_on: bool) -> Providers:
    """The same providers, with capture on for the first of them, or off for all."""
    plain = {
        name: {key: value for key, value in options.items() if key not in _CAPTURE_OPTIONS.values()}
        for name, options in chosen.items()
    }
    if is_on:
        first = next(iter(plain))
        plain[first][_CAPTURE_OPTIONS[first]] = "1"
    return plain


def why_no_capture(ort: Any, provider: str, shares_allocators: bool) -> str | None:
    if provider not in _CAPTURE_OPTIONS:
        return f"gpupool captures only on CUDA and WebGPU, and not on {provider}"
    if provider == cuda.CUDA and _version(ort) < (1, 31, 1):
        return (
            f"a CUDA graph's replays can turn wrong in ONNX Runtime {ort.__version__}. "
            "Install onnxruntime-gpu 1.31.1 or later"
        )
    if provider == cuda.CUDA and shares_allocators:
        return "session.use_env_allocators lets other sessions use the memory that a replay writes to"
    return None


def checks_output_buffers(ort: Any) -> bool:
    """Whether ONNX Runtime checks the size of an output's buffer. Earlier versions write past the end of it."""
    return _version(ort) >= (1, 32)


def _version(ort: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ort.__version__)[:3]))


def _accelerators(providers: Iterable[str]) -> list[str]:
    return [name for name in providers if name not in (CPU, "AzureExecutionProvider")]


def _not_started(ort: Any, provider: str) -> StartupError:
    problems = _problems(ort, provider) or ["ONNX Runtime has printed the reason on stderr."]
    return StartupError("\n".join([f"{provider} did not start, and the CPU will not be used in its place.", *problems]))


def _problems(ort: Any, provider: str) -> list[str]:
    reason = None if cuda.has_gpu() or context.worker is None else context.worker.no_gpu_reason
    return [f"- {each.text}\n  Fix: {each.fix}" for each in examine(ort, provider, reason) if each.fix]


def register_plugins(ort: Any, providers: Iterable[str]) -> None:
    """Registers the plugin of each of these providers that is not built in.

    The others are not even imported, as NVIDIA's would touch the driver from a CPU worker.
    """
    for provider in providers:
        if provider not in ort.get_available_providers() and (cuda.has_gpu() or provider not in cuda.PROVIDERS):
            _register_plugin(ort, provider)


@cache
def _register_plugin(ort: Any, provider: str) -> str:
    """Registers a provider from the installed onnxruntime_ep_* modules, and returns the errors of those that fail."""
    known = {name: package.replace("-", "_") for name, (package, _, _) in _PLUGINS.items()}
    installed = {module.name for module in pkgutil.iter_modules() if module.name.startswith("onnxruntime_ep_")}
    failures = []
    for name in sorted(installed & {known[provider]} if provider in known else installed - {*known.values()}):
        try:
            plugin = importlib.import_module(name)
            if provider in plugin.get_ep_names():
                # Some plugins call their provider by the name that they are registered under.
                ort.register_execution_provider_library(provider, plugin.get_library_path())
        except Exception as error:
            failures.append(f"{name} did not load: {error}")
    return "; ".join(failures)


def import_onnxruntime() -> Any | Finding:
    """Imports ONNX Runtime, or says what is wrong with it. Removing one of two wheels leaves the other in pieces."""
    try:
        import onnxruntime

        onnxruntime.get_available_providers()
    except (ImportError, AttributeError) as error:
        state = "is damaged" if _installed_wheels() else "is not installed"
        return Finding(f"ONNX Runtime {state} ({error}).", _reinstall(cuda.has_gpu()))
    return onnxruntime


def examine(ort: Any, provider: str, no_gpu_reason: str | None) -> Iterator[Finding]:
    """Checks all that a provider needs on this machine. The findings that have a fix are problems."""
    needs_cuda = provider in cuda.PROVIDERS
    wheels = _installed_wheels()
    yield Finding(f"ONNX Runtime is {ort.__version__}, from the {ort.package_name} wheel.")
    if len(wheels) > 1:
        yield Finding(
            f"{' and '.join(wheels)} are both installed. They share one folder, and the last one installed wins.",
            _reinstall(needs_cuda or "gpu" in ort.package_name),
        )
    if needs_cuda and no_gpu_reason is not None:
        yield Finding(
            f"This worker has no GPU: {no_gpu_reason}.",
            "Install the NVIDIA driver and check `nvidia-smi` (in Docker, pass --gpus all), or allow the CPU by "
            "adding CPUExecutionProvider to the providers.",
        )
    if provider in ort.get_available_providers():
        if provider in (cuda.CUDA, cuda.TENSORRT) and no_gpu_reason is None and ort.cuda_version:
            yield from _examine_cuda(ort, provider)
    elif provider not in _PLUGINS:
        fix = _reinstall(True) if needs_cuda else "Install a build of ONNX Runtime that has it."
        yield Finding(f"The live wheel, {ort.package_name}, has no {provider}.", fix)
        if not needs_cuda and (failures := _register_plugin(ort, provider)):
            yield Finding(f"{failures}.", "Reinstall that plugin.")
    elif not needs_cuda or no_gpu_reason is None:
        package, name, fix = _PLUGINS[provider]
        if find_spec(package.replace("-", "_")):
            yield Finding(f"{_register_plugin(ort, provider) or f'{name} found no adapter'}.", fix)
        else:
            yield Finding(f"The {name} provider is not installed.", f"pip install {package}")


def _examine_cuda(ort: Any, provider: str) -> Iterator[Finding]:
    needed, (major, minor) = int(ort.cuda_version.partition(".")[0]), cuda.driver_version()
    update = f"Update the driver to {_FIRST_DRIVERS.get(needed, f'one for CUDA {needed}')} or later"
    fix = None
    if major < needed:
        fix = f"{update}, or: pip install {_CUDA_12_WHEEL}" if major == 12 else f"{update}."
    yield Finding(
        f"The driver supports CUDA {major}.{minor}, and this wheel was built for CUDA {ort.cuda_version}.",
        fix,
    )
    yield from _examine_kernels(ort)
    cuda.preload_libraries(ort)
    if provider == cuda.TENSORRT and (errors := cuda.library_errors(cuda.TENSORRT_LIBRARIES)):
        yield Finding(f"TensorRT did not load: {'; '.join(errors)}.", f"pip install 'tensorrt-cu{needed}==10.*'")
    errors, cudnn_errors = cuda.library_errors(cuda.toolkit_libraries(needed)), cuda.library_errors([cuda.CUDNN])
    fix = f"pip install {_gpu_wheel()}"
    if errors or (cudnn_errors and (provider == cuda.TENSORRT or _version(ort) < (1, 32))):
        yield Finding(f"NVIDIA's libraries did not load: {'; '.join(errors + cudnn_errors)}.", fix)
    elif cudnn_errors:
        text = f"The CUDA {needed} libraries load. Some operators, such as Conv, also need cuDNN: {cudnn_errors[0]}."
        yield Finding(text, fix, is_fatal=False)
    else:
        yield Finding(f"The CUDA {needed} libraries and cuDNN {cuda.cudnn_version()} load.")


def _examine_kernels(ort: Any) -> Iterator[Finding]:
    capability = cuda.compute_capability()
    targets = kernels.targets_of(Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so")
    if capability is None or not targets:
        return
    if any(target.runs_on(capability) for target in targets):
        yield Finding(f"This wheel has kernels for compute capability {capability / 10}.")
        return
    listed = ", ".join(str(each / 10) for each in sorted({target.capability for target in targets}))
    yield Finding(
        f"This wheel has no kernels for the GPU's compute capability, {capability / 10}. It has them for {listed}.",
        f"pip install {_CUDA_12_WHEEL}" if capability >= 60 else "Use a newer GPU, or pass devices='cpu'.",
    )


def _gpu_wheel() -> str:
    """The GPU wheel to install, which suits this worker's driver if it has one."""
    return _CUDA_12_WHEEL if cuda.has_gpu() and cuda.driver_version()[0] == 12 else _GPU_WHEEL


def _installed_wheels() -> list[str]:
    from importlib import metadata  # slow to import

    return sorted(set(metadata.packages_distributions().get("onnxruntime", ())))


def _reinstall(for_gpu: bool) -> str:
    install = f"pip install {_gpu_wheel() if for_gpu else 'onnxruntime'}"
    wheels = _installed_wheels()
    return f"pip uninstall -y {' '.join(wheels)} && {install}" if wheels else install

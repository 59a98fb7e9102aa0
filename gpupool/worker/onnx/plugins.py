"""Registers the execution providers that come as packages of their own."""

import importlib
import pkgutil
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from gpupool.worker import cuda

WEBGPU = "WebGpuExecutionProvider"


class Plugin(NamedTuple):
    package: str
    title: str
    fix: str  # for when it finds no device

    @property
    def module(self) -> str:
        return self.package.replace("-", "_")


KNOWN = {
    WEBGPU: Plugin("onnxruntime-ep-webgpu", "WebGPU", "Install the Vulkan loader and your GPU's Vulkan driver."),
    cuda.TENSORRT_RTX: Plugin(
        "onnxruntime-ep-nv-tensorrt-rtx",
        "TensorRT RTX",
        "It needs an RTX GPU, and the package whose name ends in your driver's CUDA version, -cu12 or -cu13.",
    ),
}


def register_all(ort: Any, providers: Iterable[str]) -> None:
    """Registers the plugin of each of these providers that is not built in.

    Other plugins are not even imported, as NVIDIA's would touch the driver from a CPU worker.
    """
    for provider in providers:
        if provider not in ort.get_available_providers() and (cuda.has_gpu() or provider not in cuda.PROVIDERS):
            register(ort, provider)


@cache
def register(ort: Any, provider: str) -> str:
    """Registers a provider from the installed onnxruntime_ep_* modules, and returns the errors of those that fail."""
    modules = {module.name for module in pkgutil.iter_modules() if module.name.startswith("onnxruntime_ep_")}
    if provider in KNOWN:
        modules &= {KNOWN[provider].module}
    else:
        modules -= {plugin.module for plugin in KNOWN.values()}
    failures = []
    for name in sorted(modules):
        try:
            plugin = importlib.import_module(name)
            if provider in plugin.get_ep_names():
                # Some plugins call their provider by the name that they are registered under.
                ort.register_execution_provider_library(provider, plugin.get_library_path())
        except Exception as error:
            failures.append(f"{name} did not load: {error}")
    return "; ".join(failures)


def is_known(ort: Any, provider: str) -> bool:
    """Whether some build or plugin of this ONNX Runtime has the provider."""
    return provider in (*ort.get_all_providers(), *ort.get_available_providers(), *KNOWN)

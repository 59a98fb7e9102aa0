"""Says why a provider does or does not work here. `StartupError` and `gpupool doctor` give the same findings."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from gpupool.wire.description import Finding
from gpupool.worker import cuda

_GPU_WHEEL = "'onnxruntime-gpu[cuda,cudnn]'"


def import_onnxruntime(on_gpu: bool) -> Any | Finding:
    """The module, or what is wrong with it. Removing one of two wheels leaves the other in pieces."""
    try:
        import onnxruntime

        onnxruntime.get_available_providers()
    except (ImportError, AttributeError) as error:
        state = "is damaged" if _installed_wheels() else "is not installed"
        return Finding(f"ONNX Runtime {state} ({error}).", _reinstall(on_gpu))
    return onnxruntime


def examine(ort: Any, provider: str, no_gpu_reason: str | None) -> Iterator[Finding]:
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
        if needs_cuda and no_gpu_reason is None:
            yield from _examine_cuda(ort, provider)
    elif provider != "WebGpuExecutionProvider":
        fix = _reinstall(True) if needs_cuda else "Install a build of ONNX Runtime that has it."
        yield Finding(f"The live wheel, {ort.package_name}, has no {provider}.", fix)
    elif find_spec("onnxruntime_ep_webgpu"):
        yield Finding("WebGPU found no adapter.", "Install the Vulkan loader and your GPU's Vulkan driver.")
    else:
        yield Finding("The WebGPU provider is not installed.", "pip install onnxruntime-ep-webgpu")


def _examine_cuda(ort: Any, provider: str) -> Iterator[Finding]:
    needed, (major, minor) = int(ort.cuda_version.partition(".")[0]), cuda.driver_version()
    versions = f"The driver supports CUDA {major}.{minor}, and this wheel was built for CUDA {ort.cuda_version}."
    yield Finding(
        versions, None if major >= needed else f"Update the driver, or install an onnxruntime-gpu for CUDA {major}."
    )
    cuda.preload_libraries(ort)
    errors = cuda.library_errors(needed, provider)
    if reason := errors.pop("libnvinfer.so.10", None):
        yield Finding(f"TensorRT did not load: {reason}.", "pip install 'tensorrt==10.*'")
    if errors:
        yield Finding(f"NVIDIA's libraries did not load: {'; '.join(errors.values())}.", f"pip install {_GPU_WHEEL}")
    else:
        yield Finding(f"The CUDA {needed} libraries and cuDNN {cuda.cudnn_version()} load.")


def _installed_wheels() -> list[str]:
    from importlib import metadata  # slow to import

    return sorted(set(metadata.packages_distributions().get("onnxruntime", ())))


def _reinstall(for_gpu: bool) -> str:
    install = f"pip install {_GPU_WHEEL if for_gpu else 'onnxruntime'}"
    wheels = _installed_wheels()
    return f"pip uninstall -y {' '.join(wheels)} && {install}" if wheels else install

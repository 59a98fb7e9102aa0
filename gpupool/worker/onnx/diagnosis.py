"""Finds out why a provider does not work on this machine. Errors and `gpupool doctor` give the same findings."""

import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpupool import context
from gpupool.description import Finding
from gpupool.worker import cuda
from gpupool.worker.health import is_out_of_memory
from gpupool.worker.onnx import kernels, plugins

_GPU_WHEEL = "'onnxruntime-gpu[cuda,cudnn]'"
# The last wheel for CUDA 12. It also has kernels for compute capabilities 6 and 7.0, and PTX for all above 9.
_CUDA_12_WHEEL = "'onnxruntime-gpu[cuda,cudnn]==1.26.*'"
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA

_NO_MEMORY = Finding(
    "The device is out of memory, or the session has reached its gpu_mem_limit. The model, or this run of it, does not "
    "fit beside what the worker cannot free.",
    "Use a smaller model or input, run one worker on each GPU, or raise gpu_mem_limit. `nvidia-smi` shows who uses it.",
)


def version_of(ort: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ort.__version__)[:3]))


def causes(ort: Any, provider: str, error: Exception | None = None) -> list[Finding]:
    """The problems of this machine that could have made a provider fail. `error` is what it raised, if anything."""
    if error is not None and is_out_of_memory(error):
        return [_NO_MEMORY]
    problems = [finding for finding in examine(ort, provider) if finding.fix]
    return [problem for problem in problems if problem.is_fatal or problem.explains(str(error))]


def as_text(problems: Iterable[Finding]) -> str:
    return "\n".join(f"- {problem.text}\n  Fix: {problem.fix}" for problem in problems)


def explain(ort: Any, provider: str, error: Exception) -> None:
    """Adds what is wrong with the machine, if anything is, to an error from a session."""
    if problems := causes(ort, provider, error):
        error.add_note(as_text(problems))


def import_onnxruntime() -> Any | Finding:
    """Imports ONNX Runtime, or says what is wrong. Its two wheels share a folder, so removing one damages the other."""
    try:
        import onnxruntime

        onnxruntime.get_available_providers()
    except (ImportError, AttributeError) as error:
        state = "is damaged" if _installed_wheels() else "is not installed"
        return Finding(f"ONNX Runtime {state} ({error}).", _reinstall(cuda.has_gpu()))
    return onnxruntime


def examine(ort: Any, provider: str) -> Iterator[Finding]:
    """Checks all that a provider needs on this machine. The findings that have a fix are problems."""
    needs_cuda = provider in cuda.PROVIDERS
    no_gpu_reason = context.worker and context.worker.setup.no_gpu_reason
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
    elif needs_cuda:
        yield from _examine_compute_mode()
    if provider in ort.get_available_providers():
        if provider in (cuda.CUDA, cuda.TENSORRT) and no_gpu_reason is None and ort.cuda_version:
            yield from _examine_cuda(ort, provider)
    elif provider not in plugins.KNOWN:
        yield from _examine_absent(ort, provider)
    elif not needs_cuda or no_gpu_reason is None:
        plugin = plugins.KNOWN[provider]
        if find_spec(plugin.module):
            problem = plugins.register(ort, provider) or f"{plugin.title} found no adapter"
            yield Finding(f"{problem}.", plugin.fix)
        else:
            yield Finding(f"The {plugin.title} provider is not installed.", f"pip install {plugin.package}")


def _examine_absent(ort: Any, provider: str) -> Iterator[Finding]:
    """Says why ONNX Runtime lacks a provider that does not come from a known plugin."""
    absent = f"The live wheel, {ort.package_name}, has no {provider}."
    if provider in cuda.PROVIDERS:
        yield Finding(absent, _reinstall(for_gpu=True))
    elif failures := plugins.register(ort, provider):
        yield Finding(f"{failures}.", "Reinstall that plugin.")
    elif plugins.is_known(ort, provider):
        yield Finding(absent, "Install a build of ONNX Runtime that has it.")
    else:
        available = ", ".join(ort.get_available_providers())
        yield Finding(f"There is no provider called {provider!r}.", f"Name one of {available}.")


def _examine_compute_mode() -> Iterator[Finding]:
    mode, gpu = cuda.compute_mode(), context.worker and context.worker.setup.device
    fix = "To share it, run as root: nvidia-smi --compute-mode=DEFAULT"
    if mode == cuda.EXCLUSIVE_PROCESS:
        text = (
            f"{gpu} is in exclusive-process mode, so only one process can use it. A second worker or pool there "
            "fails with CUDA error 46, and so does pool.reload(), which starts new workers beside the old."
        )
        yield Finding(text, fix, is_fatal=False, symptom=r"failure 46\b|busy or unavailable")
    elif mode == cuda.PROHIBITED:
        yield Finding(f"{gpu} is in prohibited mode, so no process can use it.", fix)


def _examine_cuda(ort: Any, provider: str) -> Iterator[Finding]:
    needed = int(ort.cuda_version.partition(".")[0])
    major, minor = cuda.driver_version()
    update = f"Update the driver to {_FIRST_DRIVERS.get(needed, f'one for CUDA {needed}')} or later"
    fix = None
    if major < needed:
        fix = f"{update}, or: pip install {_CUDA_12_WHEEL}" if major == 12 else f"{update}."
    yield Finding(
        f"The driver supports CUDA {major}.{minor}, and this wheel was built for CUDA {ort.cuda_version}.", fix
    )
    yield from _examine_kernels(ort)
    cuda.preload_libraries(ort)
    if provider == cuda.TENSORRT and (errors := cuda.library_errors(cuda.TENSORRT_LIBRARIES)):
        yield Finding(f"TensorRT did not load: {'; '.join(errors)}.", f"pip install 'tensorrt-cu{needed}==10.*'")
    errors, cudnn_errors = cuda.library_errors(cuda.toolkit_libraries(needed)), cuda.library_errors([cuda.CUDNN])
    fix = f"pip install {gpu_wheel()}"
    needs_cudnn = provider == cuda.TENSORRT or version_of(ort) < (1, 32)  # whatever the model's operators
    if errors or (cudnn_errors and needs_cudnn):
        yield Finding(f"NVIDIA's libraries did not load: {'; '.join(errors + cudnn_errors)}.", fix)
    elif cudnn_errors:
        text = f"The CUDA {needed} libraries load. Some operators, such as Conv, also need cuDNN: {cudnn_errors[0]}."
        yield Finding(text, fix, is_fatal=False, symptom="cudnn")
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


def gpu_wheel() -> str:
    """The GPU wheel to install, which suits this worker's driver if it has one."""
    return _CUDA_12_WHEEL if cuda.has_gpu() and cuda.driver_version()[0] == 12 else _GPU_WHEEL


def _installed_wheels() -> list[str]:
    from importlib import metadata  # slow to import

    return sorted(set(metadata.packages_distributions().get("onnxruntime", ())))


def _reinstall(for_gpu: bool) -> str:
    install = f"pip install {gpu_wheel() if for_gpu else 'onnxruntime'}"
    wheels = _installed_wheels()
    return f"pip uninstall -y {' '.join(wheels)} && {install}" if wheels else install

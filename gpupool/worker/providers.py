"""Chooses a session's execution providers, and makes sure that it got them.

ONNX Runtime has several ways of ending up on the CPU without an error. None of them passes here.
"""

from collections.abc import Sequence
from typing import Any

from gpupool.wire.errors import StartupError

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
NVIDIA = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")

Providers = dict[str, dict[str, Any]]  # names and their options, in order of preference


def choose(providers: Sequence[Any] | None, options: Sequence[dict[str, Any]] | None, on_gpu: bool) -> Providers:
    chosen = _as_dict(providers, options) or {name: {} for name in ((CUDA, CPU) if on_gpu else (CPU,))}
    for name in chosen.keys() & NVIDIA:
        if on_gpu and str(chosen[name].get("device_id", 0)) != "0":
            raise ValueError(
                f"device_id={chosen[name]['device_id']} does not exist here, as a worker sees only its own GPU. "
                "Leave it out, and choose GPUs with Pool(devices=[...])."
            )
    if on_gpu:
        return chosen
    usable = {name: options for name, options in chosen.items() if name not in NVIDIA}
    if not usable:
        raise StartupError(
            f"the session asks for {', '.join(chosen)} alone, but this worker has no GPU: either the pool was "
            f"made with devices='cpu', or no GPU is visible. Add {CPU} to the providers to allow the CPU."
        )
    return usable


def require_available(ort: Any, chosen: Providers) -> Providers:
    """Leaves out what this build of ONNX Runtime lacks, unless that leaves no provider of the kind wanted."""
    available = {name: options for name, options in chosen.items() if name in ort.get_available_providers()}
    if not available or (chosen.keys() & NVIDIA and not available.keys() & NVIDIA):
        missing = ", ".join(name for name in chosen if name not in available)
        raise StartupError(
            f"the installed {ort.package_name} wheel has no {missing}; it has "
            f"{', '.join(ort.get_available_providers())}. For a GPU, run: pip uninstall -y onnxruntime "
            "onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    return available


def require_active(chosen: Providers, active: list[str]) -> None:
    """With CUDA's libraries missing, ONNX Runtime prints two lines and returns a session on the CPU."""
    if chosen.keys() & NVIDIA and not set(active) & set(NVIDIA):
        raise StartupError(
            f"{next(name for name in chosen if name in NVIDIA)} did not start, and the model would have run on "
            "the CPU. ONNX Runtime has printed the reason on stderr; most often CUDA or cuDNN is missing: "
            "pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )


def _as_dict(providers: Sequence[Any] | None, options: Sequence[dict[str, Any]] | None) -> Providers:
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

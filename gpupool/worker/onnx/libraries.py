"""Looks after the sessions and options of ONNX Runtime's own that a library uses inside a worker."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from gpupool.model.options import providers_as_dict, twin_of
from gpupool.ort_watch import Settings
from gpupool.worker import cuda
from gpupool.worker.onnx import diagnosis, providers
from gpupool.worker.onnx.engine import OWNED_BY_ENGINE
from gpupool.worker.onnx.options import replay


def rebuild_options(settings: Settings) -> Any:
    """Makes ONNX Runtime's own SessionOptions or RunOptions from the settings that a caller has sent."""
    import onnxruntime

    # Nothing need be kept here: `ort_watch` notes these calls, and so keeps their arguments alive.
    return replay(onnxruntime, twin_of(settings), kept=[], with_providers=True)


def guard_sessions(ort: Any) -> None:
    """On a GPU worker, makes a session that asks for CUDA find pip's NVIDIA libraries, and get the GPU or fail."""
    if cuda.has_gpu():
        for name in ("__init__", "set_providers"):
            setattr(ort.InferenceSession, name, _guarded(ort, getattr(ort.InferenceSession, name)))


def _guarded(ort: Any, build: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(build)

    @functools.wraps(build)
    def build_on_gpu(session: Any, /, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(session, *args, **kwargs).arguments
        names = [each if isinstance(each, str) else each[0] for each in given.get("providers") or ()]
        wanted = [name for name in dict.fromkeys(names) if name in cuda.PROVIDERS]
        if not wanted or OWNED_BY_ENGINE in vars(session):
            return build(session, *args, **kwargs)
        for name, options in providers_as_dict(given["providers"], given.get("provider_options")).items():
            cuda.require_own_device(name, options)
        cuda.preload_libraries(ort)
        if build.__name__ == "__init__" and len(wanted) == 1:
            # With one GPU provider, ONNX Runtime's fallback is the CPU, and it hides the error that caused it.
            kwargs["enable_fallback"] = False
        try:
            build(session, *args, **kwargs)
        except Exception as error:
            diagnosis.explain(ort, wanted[-1], error)
            raise
        providers.require_active(ort, wanted, session.get_providers())
        session.disable_fallback()  # or one failed run would move it to the CPU for good
        return None

    return build_on_gpu

"""How a job fails."""

import importlib
from types import ModuleType

import gpupool


class JobError(gpupool.GpuPoolError):
    """A job was refused, or had to stop. What it had written is whole, and the same call resumes it."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise JobError(f"this needs {module}, which is in gpupool's `{extra}` extra: pip install {module}") from error


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, gpupool.RemoteError) else f"{type(error).__name__}: {error}"
    return "\n".join([text, *getattr(error, "__notes__", ())])

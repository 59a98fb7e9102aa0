"""What a job's command needs before pyarrow is known to be there: how a job fails, and how its paths are given."""

import importlib
from types import ModuleType

import gpupool
from gpupool.errors import JobError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise JobError(f"this needs {module}, which is in gpupool's `{extra}` extra: pip install {module}") from error


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, gpupool.RemoteError) else f"{type(error).__name__}: {error}"
    return "\n".join([text, *getattr(error, "__notes__", ())])


class Paths(tuple[str, ...]):
    """Several inputs, as on the command line. Any other sequence is the items themselves."""


class WrongOption(JobError, ValueError):
    """An option's value, or a combination of options, is wrong whatever the files hold."""

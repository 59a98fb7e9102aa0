"""A job's errors, and the type for several input paths. The command imports these, so they must not need pyarrow."""

import importlib
from types import ModuleType

import gpupool
from gpupool.errors import JobError


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports a package that only one of gpupool's extras installs, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise JobError(f"this needs {module}, which is in gpupool's `{extra}` extra: pip install {module}") from error


def describe(error: BaseException) -> str:
    """An error as the list of failed items shows it: its type, message and notes."""
    text = str(error) if isinstance(error, gpupool.RemoteError) else f"{type(error).__name__}: {error}"
    return "\n".join([text, *getattr(error, "__notes__", ())])


class Paths(tuple[str, ...]):
    """Several files, folders or globs, as on the command line. Any other sequence is taken for the items."""


class WrongOption(JobError, ValueError):
    """An option's value, or a combination of options, is wrong whatever the files hold."""

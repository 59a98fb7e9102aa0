"""The files that a factory reads, such as its weights. A job records their digests, and is refused if they change.

The worker knows what Python and ONNX Runtime have opened. Other native code opens files unseen, so weights also
count if the job's code names them, or if they lie beside a `config.json` that was read.
"""

import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from gpupool import context
from gpupool.errors import JobError
from gpupool.jobs.fingerprints import file_digest
from gpupool.protocol.host import MISSING, source_version

_WEIGHTS: tuple[str, ...] = (
    ".onnx",
    ".ort",
    "_data",
    ".data",
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".engine",
)
_WEIGHTS += (".plan", ".h5", ".keras", ".tflite", ".model", ".joblib")
_CODE = (".py", ".pyc", ".so")
_INSTALLED = ("/etc/", "/usr/lib", "/usr/share/", f"{sys.base_prefix}/lib", f"{sys.prefix}/lib")


class Read(NamedTuple):
    version: str  # when it was read
    is_at_load: bool  # and so in every run, whichever items that has


class Seen(NamedTuple):
    digest: str
    is_at_load: bool


def files_read() -> dict[str, Read]:
    """In a worker of the model's pool."""
    assert context.worker is not None
    found: dict[str, Read] = {}
    for name, version, is_at_load in context.worker.files_read():
        path = os.fsdecode(name)
        if os.path.basename(path) == "config.json":
            folder = os.path.dirname(path)
            found |= named([os.path.join(folder, each) for each in os.listdir(folder)], is_at_load)
        if version != MISSING and (path.endswith(_WEIGHTS) or (is_at_load and _is_users(path))):
            found[path] = Read(version, is_at_load)
    return found


def named(texts: Iterable[str], is_at_load: bool = False) -> dict[str, Read]:
    """The weights that these texts are the paths of."""
    paths = [os.path.abspath(os.path.expanduser(text)) for text in texts if text.endswith(_WEIGHTS)]
    return {path: Read(_version(path), is_at_load) for path in paths if os.path.isfile(path)}


def digests(files: dict[str, Read]) -> dict[str, Seen]:
    """By their names in a manifest: within the current directory, those are relative."""
    seen, here = {}, os.path.join(os.getcwd(), "")
    for path, read in files.items():
        if (version := _version(path)) == MISSING:  # the factory's own scratch file
            continue
        if version != read.version:
            raise _changed(f"{path} has changed since it was read")
        seen[path.removeprefix(here)] = Seen(_digest(path, version), read.is_at_load)
    return seen


def require_unchanged(recorded: dict[str, Any]) -> None:
    for path, (digest, _) in recorded.items():
        if (version := _version(path)) != MISSING and _digest(os.path.abspath(path), version) != digest:
            raise _changed(f"{path} is not what it was")


def agree(recorded: dict[str, Any], seen: dict[str, Seen]) -> None:
    """Adds to `recorded`. A file may have moved, but no other may take its place, as a newer checkpoint would."""
    known, current = {digest for digest, _ in recorded.values()}, {each.digest for each in seen.values()}
    unread = [path for path, (digest, is_at_load) in recorded.items() if is_at_load and digest not in current]
    for path, each in seen.items():
        if recorded.get(path, each)[0] != each.digest:
            raise _changed(f"{path} is not what it was")
        rivals = [other for other in unread if os.path.splitext(other)[1] == os.path.splitext(path)[1]]
        if rivals and each.is_at_load and each.digest not in known:
            raise _changed(f"it now reads {path} in place of {rivals[0]}")
    recorded |= {path: list(each) for path, each in seen.items() if path not in recorded}


def _is_users(path: str) -> bool:
    """Libraries read much that differs between machines: their own files, caches and settings."""
    is_hidden = "/." in path.removeprefix(os.getcwd())
    return not (path.endswith(_CODE) or path.startswith(_INSTALLED) or "-packages/" in path or is_hidden)


def _version(path: str) -> str:
    return source_version(os.fsencode(path), "file")


@lru_cache(4096)
def _digest(path: str, version: str) -> str:
    return file_digest(path)


def _changed(how: str) -> JobError:
    return JobError(
        f"the factory's weights have changed, and results must not be mixed: {how}. "
        "Undo the change to resume, or choose another folder."
    )

"""What makes two runs the same job, so that a folder never mixes results, and a change can be named.

- The model and each function have a *fingerprint* in the manifest: digests of the model's files, or of the code.
- A factory's *weights* are the files that it reads, which are known only once it has run. Its pool knows what
  Python, ONNX Runtime and safetensors have opened. Other native code opens files unseen, so weights also count if
  the job's code names them, or if they lie beside a `config.json` that was read.
"""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from gpupool import digests
from gpupool.digests import Format1Hasher, Format2Hasher, file_digest, is_importable, users_modules
from gpupool.errors import JobError
from gpupool.jobs.errors import WrongOption
from gpupool.model.files import external_data_names, locate_model
from gpupool.protocol.files import MISSING, WEIGHTS_ENDINGS, source_version
from gpupool.protocol.host import file_version
from gpupool.protocol.messages import CALLS, Reading, Source

_CODE = (".py", ".pyc", ".so")
_INSTALLED = ("/etc/", "/usr/lib", "/usr/share/", f"{sys.base_prefix}/lib", f"{sys.prefix}/lib")


def model_fingerprint(model: Any) -> dict[str, Any]:
    located = locate_model(model)
    if isinstance(located, bytes):
        return {"sha256": hashlib.sha256(located).hexdigest(), "external_data": []}
    try:
        weights = [os.path.join(os.path.dirname(located), name) for name in external_data_names(located)]
        return {"sha256": file_digest(located), "external_data": [file_digest(path) for path in weights]}
    except OSError as error:
        raise JobError(f"could not read the model: {error}") from error


def function_fingerprint(function: Any, version: int) -> dict[str, Any] | None:
    """The fingerprint of a function, or of "module:name", in this version of the folder's format.

    One that can be imported counts by its module, and the user's modules that this imports. Any other counts by its
    own code and values, and the user's modules that it refers to. Comments and layout never count.
    """
    if function is None:
        return None
    if isinstance(getattr(function, "__qualname__", None), str) and is_importable(function):
        function = f"{function.__module__}:{function.__qualname__}"
    if isinstance(function, str):
        module, _, name = function.partition(":")
        if not name or not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
            raise WrongOption(f"{function!r} is not of the form module:function")
        return {"name": function, "code": _source_digest(module, version)}
    hasher = Format1Hasher() if version == 1 else Format2Hasher()
    code = hasher.hexdigest(function)
    own = users_modules(hasher.modules)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return {"name": name, "code": code, "modules": {module: _source_digest(module, version) for module in own}}


def fingerprints_on_disk(fingerprints: dict[str, Any], model: Any, version: int) -> dict[str, Any]:
    """A job's fingerprints with their files read again, as a new worker would find them."""
    now: dict[str, Any] = {}
    for role, then in fingerprints.items():
        if then is not None and "sha256" in then:
            now[role] = model_fingerprint(model)
        elif then is not None and "modules" in then:
            now[role] = then | {"modules": {module: _source_digest(module, version) for module in then["modules"]}}
        else:
            now[role] = then and function_fingerprint(then["name"], version)
    return now


def texts_in(function: Any) -> set[str]:
    """The strings in a function's code, and in the values that it refers to."""
    finder = _TextFinder()
    if not isinstance(function, str):
        finder.hexdigest(function)
    modules = [function.partition(":")[0]] if isinstance(function, str) else finder.modules
    nodes = (
        node for name in users_modules(modules) for tree in _syntax_trees(name).values() for node in ast.walk(tree)
    )
    return finder.texts | {node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str}


class _TextFinder(Format1Hasher):
    """Collects the strings and paths that a hasher meets on its walk through a value."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: set[str] = set()

    def kind_name(self, value: object) -> str:
        if issubclass(type(value), str | PurePath):
            self.texts.add(str(value))
        return super().kind_name(value)


def _source_digest(module: str, version: int) -> str:
    return digests.source_digest(_syntax_trees(module), version)


def _syntax_trees(module: str) -> dict[str, ast.AST]:
    if digests.find_module(module) is None:
        raise JobError(f"there is no module {module!r} in {os.getcwd()} or among the installed packages")
    try:
        return digests.syntax_trees(module)
    except SyntaxError as error:
        raise JobError(f"{error.filename} is not valid Python: {error}") from error


# A factory's weights


class FileRead(NamedTuple):
    """A file as a worker read it."""

    version: str
    is_at_load: bool  # whether it was read as the factory loaded, and so is in every run, whatever the items


class FileDigest(NamedTuple):
    """A file as the manifest records it."""

    digest: str
    is_at_load: bool


def weights_read(files: dict[Source, Reading]) -> dict[str, FileRead]:
    """The weights among the files that the model's pool has read."""
    found: dict[str, FileRead] = {}
    for source, (version, use) in files.items():
        if source.kind != "file" or use == "given":
            continue
        path, is_at_load = os.fsdecode(source.path), source.owner != CALLS and use != "named"
        if os.path.basename(path) == "config.json" and os.path.isdir(os.path.dirname(path)):
            folder = os.path.dirname(path)
            found |= weights_named([os.path.join(folder, each) for each in os.listdir(folder)], is_at_load)
        if version != MISSING and (path.endswith(WEIGHTS_ENDINGS) or (is_at_load and _is_users_file(path))):
            found[path] = FileRead(version, is_at_load)
    return found


def weights_named(texts: Iterable[str], is_at_load: bool = False) -> dict[str, FileRead]:
    """The weights that these texts are the paths of."""
    paths = [os.path.abspath(os.path.expanduser(text)) for text in texts if text.endswith(WEIGHTS_ENDINGS)]
    return {path: FileRead(_version(path), is_at_load) for path in paths if os.path.isfile(path)}


def weight_digests(files: dict[str, FileRead]) -> dict[str, FileDigest]:
    """The digests of files that were read, by their names in a manifest: relative, if within the current directory."""
    seen, here = {}, os.path.join(os.getcwd(), "")
    for path, read in files.items():
        if (version := _version(path)) == MISSING:  # the factory's own scratch file
            continue
        if version != read.version:
            raise _weights_changed(f"{path} has changed since it was read")
        seen[path.removeprefix(here)] = FileDigest(_cached_digest(path, file_version(path)), read.is_at_load)
    return seen


def require_same_weights(recorded: dict[str, Any]) -> None:
    """Raises if one of the recorded files is still there, and has other contents."""
    for path, (digest, _) in recorded.items():
        if _version(path) != MISSING and _cached_digest(os.path.abspath(path), file_version(path)) != digest:
            raise _weights_changed(f"{path} is not what it was")


def record_weights(recorded: dict[str, Any], seen: dict[str, FileDigest]) -> None:
    """Adds the files that a run has read to `recorded`, or raises if they are not the job's.

    A file may have moved, but no other may take its place, as a newer checkpoint would.
    """
    known, current = {digest for digest, _ in recorded.values()}, {each.digest for each in seen.values()}
    unread = [path for path, (digest, is_at_load) in recorded.items() if is_at_load and digest not in current]
    for path, each in seen.items():
        if recorded.get(path, each)[0] != each.digest:
            raise _weights_changed(f"{path} is not what it was")
        rivals = [other for other in unread if os.path.splitext(other)[1] == os.path.splitext(path)[1]]
        if rivals and each.is_at_load and each.digest not in known:
            raise _weights_changed(f"it now reads {path} in place of {rivals[0]}")
    recorded |= {path: list(each) for path, each in seen.items() if path not in recorded}


def _is_users_file(path: str) -> bool:
    """Whether a file is the user's data. Libraries' own files, caches and settings differ between machines."""
    is_hidden = "/." in path.removeprefix(os.getcwd())
    return not (path.endswith(_CODE) or path.startswith(_INSTALLED) or "-packages/" in path or is_hidden)


def _version(path: str) -> str:
    return source_version(os.fsencode(path), "file")


@lru_cache(4096)
def _cached_digest(path: str, version: tuple[int, ...] | None) -> str:
    """Unlike the version of a pool's source, this one changes with every write."""
    return file_digest(path)


def _weights_changed(how: str) -> JobError:
    return JobError(
        f"the factory's weights have changed, and results must not be mixed: {how}. "
        "Undo the change to resume, or choose another folder."
    )

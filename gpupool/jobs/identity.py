"""What makes two runs the same job, so that a folder never mixes results, and a change can be named.

- The model and each function have a *fingerprint* in the manifest: digests of the model's files, or of the code.
- The *files* that the job's code reads are known only once it has run. Its pools know the modules, and what Python
  and a few libraries have opened. Other native code opens files unseen, so weights also count if the job's code
  names them, or if they lie beside a `config.json` that was read.
"""

import ast
import hashlib
import mimetypes
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from gpupool import digests
from gpupool.digests import Format1Hasher, Format2Hasher, Format3Hasher, file_digest, is_importable, users_modules
from gpupool.errors import JobError
from gpupool.jobs.errors import WrongOption
from gpupool.model.files import external_data_names, locate_model
from gpupool.protocol.files import MISSING, WEIGHTS_ENDINGS, source_version
from gpupool.protocol.host import file_version
from gpupool.protocol.messages import CALLS, Reading, Source

_HASHERS = {1: Format1Hasher, 2: Format2Hasher, 3: Format3Hasher}
_INSTALLED: tuple[str, ...] = ("/etc/", "/usr/lib", "/usr/share/", f"{sys.base_prefix}/lib", f"{sys.prefix}/lib")
_INSTALLED += (os.path.dirname(digests.__file__) + "/",)
_WRITTEN = "written"  # in place of a digest, for a file that the job's own code writes, such as a cache
_HUB = "/snapshots/"  # in the path of each file in the Hub's cache


def model_fingerprint(model: Any) -> dict[str, Any]:
    located = locate_model(model)
    if isinstance(located, bytes):
        return {"sha256": hashlib.sha256(located).hexdigest(), "external_data": []}
    try:
        weights = [os.path.join(os.path.dirname(located), name) for name in external_data_names(located)]
        return {"sha256": _digest(located), "external_data": list(map(_digest, weights))}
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
    hasher = _HASHERS[version]()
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


def _texts_in(function: Any) -> set[str]:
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
    trees = _syntax_trees(module)
    if version > 2:  # to import a module is to run its packages too
        packages = {name.rsplit(".", up)[0] for name in trees for up in range(1, name.count(".") + 1)}
        for package in users_modules(packages - trees.keys()):
            trees |= _syntax_trees(package)
    return digests.source_digest(trees, version)


def _syntax_trees(module: str) -> dict[str, ast.AST]:
    if digests.find_module(module) is None:
        raise JobError(f"there is no module {module!r} in {os.getcwd()} or among the installed packages")
    try:
        return digests.syntax_trees(module)
    except SyntaxError as error:
        raise JobError(f"{error.filename} is not valid Python: {error}") from error


# The files that the job's code reads


class FileDigest(NamedTuple):
    """A file as the manifest records it."""

    digest: str  # or MISSING, for one that was looked for in vain
    is_at_load: bool  # whether it is read before the first item, and so in every run


class FilesRead:
    """Picks the files that decide a job's rows from its pools' lists, and digests each as soon as it appears there."""

    def __init__(self, functions: list[Any]) -> None:
        self.digests: dict[str, FileDigest] = {}  # by path, which is relative if within the current directory
        self._seen: set[tuple[Source, Reading]] = set()
        self._read_by_calls: list[str] = []  # which any call may read again
        self._here = os.path.join(os.getcwd(), "")
        self._add_weights(text for function in filter(None, functions) for text in _texts_in(function))

    def add(self, read: set[tuple[Source, Reading]], items: Iterable[Any], is_at_load: bool) -> None:
        """`items` are those that have run since the last call. A file that is named after one is part of that item."""
        news, names = read - self._seen, None
        self._seen |= news
        # A pool takes a file off its list once a worker has written to it. A broken one gives no list.
        for source in dict(self._seen).keys() - dict(read).keys() if read else ():
            name = (path := os.fsdecode(source.path)).removeprefix(self._here)
            if source.owner != CALLS and name in self.digests and path not in self._read_by_calls:
                self.digests[name] = FileDigest(_WRITTEN, False)
        for path in filter(os.path.isfile, self._read_by_calls):
            self._add(path, False)
        for source, (version, use) in news:
            path = os.fsdecode(source.path)
            folder, name = os.path.split(path)
            if name == "config.json" and os.path.isdir(folder):
                self._add_weights((os.path.join(folder, each) for each in os.listdir(folder)), is_at_load)
            if source.kind != "file" or use == "given" or not self._counts(path, version, use):
                continue
            if source.owner == CALLS:
                names = set(_names_in(list(items))) if names is None else names
                if _is_named_after(path, names):
                    continue
                self._read_by_calls.append(path)
            if _version(path) == version:
                self._add(path, is_at_load and (use != "named" or _HUB in path or version == MISSING))
            elif MISSING not in (version, _version(path)):  # else it is the code's own scratch file, or download
                raise _files_changed(f"{path} has changed since it was read")

    def _counts(self, path: str, version: str, use: str) -> bool:
        """Whether a file is weights, or the user's. Libraries' files, caches and settings differ between machines."""
        is_installed = path.startswith(_INSTALLED) or "-packages/" in path or path.endswith((".pyc", ".so"))
        is_users = not is_installed and ("/." not in f"/{path.removeprefix(self._here)}" or _HUB in path)
        if version == MISSING:
            return is_users and path.startswith(self._here) and not os.path.lexists(path)
        return path.endswith(WEIGHTS_ENDINGS) or (is_users and (use != "named" or path.endswith((".json", ".yaml"))))

    def _add_weights(self, texts: Iterable[str], is_at_load: bool = False) -> None:
        for text in texts:
            if text.endswith(WEIGHTS_ENDINGS) and os.path.isfile(path := os.path.abspath(os.path.expanduser(text))):
                self._add(path, is_at_load)

    def _add(self, path: str, is_at_load: bool) -> None:
        name, digest = path.removeprefix(self._here), MISSING if _version(path) == MISSING else _digest(path)
        if digest != MISSING and path in map(os.path.abspath, sys.path) and zipfile.is_zipfile(path):
            name, digest = f"{name}/", _digest_of_data_in(path)
        earlier = self.digests.get(name, FileDigest(digest, False))
        if earlier.digest == _WRITTEN:
            return
        if earlier.digest != digest:
            raise _files_changed(f"{name} is not what it was")
        self.digests[name] = FileDigest(digest, is_at_load or earlier.is_at_load)


def _is_named_after(path: str, names: set[str]) -> bool:
    """Whether a file has one of these names. A picture, sound or film need only have it as a word, or as its folder."""
    file = PurePath(path)
    if (mimetypes.guess_type(path)[0] or "").startswith(("image/", "audio/", "video/")):
        end = f"{file.parent.name}/{file.name}"
        words = (re.escape(name) for name in names if name and name in end)
        return any(re.search(rf"(?<![^\W_])0*{word}(?![^\W_])", end) for word in words)
    stems = () if path.endswith(WEIGHTS_ENDINGS) else (file.stem, file.stem.lstrip("0") or "0")
    return not names.isdisjoint([file.name, *stems])


def _names_in(value: Any) -> Iterator[str]:
    """The last part of each text, path or integer in an item, and of a whole path without its ending too."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _names_in(each)
    elif isinstance(value, str | PurePath | Integral):
        yield os.path.basename(str(value))
        yield from [PurePath(str(value)).stem] if os.path.isabs(str(value)) else ()


def require_same_files(recorded: dict[str, Any]) -> None:
    """Raises if one of the recorded files is there, and has other contents."""
    for path, (digest, _) in recorded.items():
        if digest != _WRITTEN and _version(path) != MISSING and _digest(path) != digest:
            raise _files_changed(f"{path} is not what it was")


def record(recorded: dict[str, Any], seen: dict[str, FileDigest]) -> None:
    """Adds the files that a run has read to `recorded`, or raises if they are not the job's.

    A file may have moved, but no other may take its place, as a newer checkpoint would.
    """
    known, current = {digest for digest, _ in recorded.values()}, {each.digest for each in seen.values()} | {MISSING}
    unread = [path for path, (digest, is_at_load) in recorded.items() if is_at_load and digest not in current]
    for path, each in seen.items():
        if _WRITTEN in (each.digest, recorded.get(path, each)[0]):
            recorded[path] = [_WRITTEN, False]
            continue
        if recorded.get(path, each)[0] != each.digest:
            raise _files_changed(f"{path} is not what it was")
        rivals = [other for other in unread if os.path.splitext(other)[1] == os.path.splitext(path)[1]]
        if rivals and each.is_at_load and each.digest not in (*known, MISSING):
            raise _files_changed(f"it now reads {path} in place of {rivals[0]}")
    recorded |= {path: list(each) for path, each in seen.items() if path not in recorded}


def _version(path: str) -> str:
    return source_version(os.fsencode(path), "file")


def _digest(path: str) -> str:
    return _cached_digest(os.path.abspath(path), file_version(path))


@lru_cache(4096)
def _cached_digest(path: str, version: tuple[int, ...] | None) -> str:
    """Unlike the version of a pool's source, this one changes with every write."""
    if path.endswith(".py"):  # its comments and layout do not count
        with suppress(SyntaxError, ValueError):
            return digests.source_digest({"": ast.parse(Path(path).read_bytes())}, 3)
    return file_digest(path)


def _digest_of_data_in(program: str) -> str:
    """A zipped program's modules count as any others do, and building it again changes nothing."""
    with zipfile.ZipFile(program) as archive:
        members = [each for each in archive.infolist() if not each.filename.endswith((".py", ".pyc", "/"))]
    return digests.digest({each.filename: each.CRC for each in members})


def _files_changed(how: str) -> JobError:
    return JobError(
        f"the job's files or weights have changed, and results must not be mixed: {how}. "
        "Undo the change to resume, or choose another folder."
    )

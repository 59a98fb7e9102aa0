"""Says what makes two runs the same job, so that a folder never mixes results, and a change can be named.

The model and each function have a *fingerprint* in the manifest: digests of the model's files, or of the code.

The files that the job's code reads are known only once it has run, and the manifest's `weights` gains each before a
row that came from it is saved. They are:

- the user's files on the pools' list (`worker/sources.py`). It has the modules, what Python and a few libraries have
  opened, and for other native code what a factory names, or leaves open or mapped.
- weights whose whole path is one string anywhere in the job's modules, or that lie beside a `config.json` that was
  read. A pool looks only at a factory's own code, so the job looks for these itself.

Three kinds are left out: libraries' own files and settings, which differ between machines; files that the job's code
writes, such as a cache; and a file that belongs to one item, which may be mended without a new folder.
"""

import ast
import hashlib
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
from gpupool.jobs.names import is_media
from gpupool.model.files import external_data_names, locate_model
from gpupool.protocol.files import MISSING, WEIGHTS_ENDINGS, source_version
from gpupool.protocol.host import file_version
from gpupool.protocol.messages import CALLS, Reading, Source

_HASHERS = {1: Format1Hasher, 2: Format2Hasher, 3: Format3Hasher}
_INSTALLED: tuple[str, ...] = ("/etc/", "/usr/lib", "/usr/share/", f"{sys.base_prefix}/lib", f"{sys.prefix}/lib")
_INSTALLED += (os.path.dirname(digests.__file__) + "/",)
_WRITTEN = "written"  # in place of a digest, for a file that the job's own code writes, such as a cache
_HUB = "/snapshots/"  # in the path of each file in the Hub's cache
# To name such a file does not show that it is read: code names itself in `__file__`, and a database may take results.
_OFTEN_ONLY_NAMED = (".py", ".db", ".sqlite", ".sqlite3", ".duckdb")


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

    For a function that can be imported, it covers the function's module and the user's modules which that imports. For
    any other, it covers the function's code, the values that it uses, and the user's modules that it refers to.
    Comments and layout never count, but a function that was typed at a prompt has only its bytecode to go by.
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

    def __init__(self, functions: list[Any], key: str | None) -> None:
        self.digests: dict[str, FileDigest] = {}  # by path, which is relative if within the current directory
        self._key = key  # the input's column that names each item
        self._seen: set[tuple[Source, Reading]] = set()
        self._read_by_calls: list[str] = []  # any call may read these again, so each `add` compares them again
        self._here = os.path.join(os.getcwd(), "")
        self._add_weights(text for function in filter(None, functions) for text in _texts_in(function))

    def add(self, read: set[tuple[Source, Reading]], items: Iterable[Any], is_at_load: bool) -> None:
        """Takes in the pools' list. `items` are those that may have run since the last call."""
        news, names = read - self._seen, None
        self._seen |= news
        if read:  # a broken pool gives no list
            self._mark_written(dict(self._seen).keys() - dict(read).keys())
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
                names = names or _ItemNames(list(items), self._key)
                if names.owns(path):
                    continue
                self._read_by_calls.append(path)
            if _version(path) == version:
                is_only_named = use == "named" and _HUB not in path and version != MISSING
                self._add(path, is_at_load and not is_only_named)
            elif MISSING not in (version, _version(path)):  # one that came or went is a download, or a scratch file
                raise _files_changed(f"{path} has changed since it was read")

    def _mark_written(self, unlisted: Iterable[Source]) -> None:
        """Stops comparing files that a pool has taken off its list, as it does once a worker has written to them."""
        for source in unlisted:
            path = os.fsdecode(source.path)
            name = path.removeprefix(self._here)
            if source.owner != CALLS and name in self.digests and path not in self._read_by_calls:
                self.digests[name] = FileDigest(_WRITTEN, False)

    def _counts(self, path: str, version: str, use: str) -> bool:
        """Whether a file is weights, or the user's. Libraries' files, caches and settings differ between machines."""
        is_installed = path.startswith(_INSTALLED) or "-packages/" in path or path.endswith((".pyc", ".so"))
        is_hidden = "/." in f"/{path.removeprefix(self._here)}" and _HUB not in path
        is_users = not is_installed and not is_hidden
        if version == MISSING:
            return is_users and path.startswith(self._here) and not os.path.lexists(path)
        if use == "named" and path.endswith(_OFTEN_ONLY_NAMED):
            return False
        return is_users or path.endswith(WEIGHTS_ENDINGS)

    def _add_weights(self, texts: Iterable[str], is_at_load: bool = False) -> None:
        for text in texts:
            if text.endswith(WEIGHTS_ENDINGS) and os.path.isfile(path := os.path.abspath(os.path.expanduser(text))):
                self._add(path, is_at_load)

    def _add(self, path: str, is_at_load: bool) -> None:
        name = path.removeprefix(self._here)
        digest = MISSING if _version(path) == MISSING else _digest(path)
        if digest != MISSING and path in map(os.path.abspath, sys.path) and zipfile.is_zipfile(path):
            name, digest = f"{name}/", _digest_of_data_in(path)
        earlier = self.digests.get(name, FileDigest(digest, False))
        if earlier.digest == _WRITTEN:
            return
        if earlier.digest != digest:
            raise _files_changed(f"{name} is not what it was")
        self.digests[name] = FileDigest(digest, is_at_load or earlier.is_at_load)


class _ItemNames:
    """Tells whether a file that a call has read belongs to one of these items, and so is no part of the job.

    It does if an item holds its name, or if it is named after an item's key, as `0017.npy` is after the id 17. Other
    cells do not count, as `en.json` serves every row whose language is `en`. A picture, sound or film is taken for an
    item's if any cell is a word of its name or its folder.
    """

    def __init__(self, items: list[Any], key: str | None) -> None:
        self._cells = set(_names_in(items))
        self._keys = set(_names_in([item.get(key) if isinstance(item, Mapping) else item for item in items]))

    def owns(self, path: str) -> bool:
        file = PurePath(path)
        if is_media(path):
            end = f"{file.parent.name}/{file.name}"
            words = (re.escape(cell) for cell in self._cells if cell and cell in end)
            return any(re.search(rf"(?<![^\W_])0*{word}(?![^\W_])", end) for word in words)
        if file.name in self._cells:
            return True
        stems = {file.stem, file.stem.lstrip("0") or "0"}
        return bool(stems & self._keys) and not path.endswith(WEIGHTS_ENDINGS)


def _names_in(value: Any) -> Iterator[str]:
    """The last part of each text, path or integer in a value. For an absolute path, that part's stem too."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _names_in(each)
    elif isinstance(value, str | PurePath | Integral):
        yield os.path.basename(str(value))
        if os.path.isabs(str(value)):
            yield PurePath(str(value)).stem


def require_same_files(recorded: dict[str, Any]) -> None:
    """Raises if one of the recorded files is there, and has other contents."""
    for path, (digest, _) in recorded.items():
        if digest != _WRITTEN and _version(path) != MISSING and _digest(path) != digest:
            raise _files_changed(f"{path} is not what it was")


def record(recorded: dict[str, Any], seen: dict[str, FileDigest]) -> None:
    """Adds the files that a run has read to `recorded`, or raises if they are not the job's.

    A file may have moved. But if a file that was read at load is no longer read, no new file with the same ending may
    be read at load: that is how a newer checkpoint would replace it.
    """
    known = {digest for digest, _ in recorded.values()}
    current = {each.digest for each in seen.values()} | {MISSING}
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
    """A file's digest. `version` is only the cache's key, and has the ctime, so that any write changes it."""
    if path.endswith(".py"):  # its comments and layout do not count
        with suppress(SyntaxError, ValueError):
            return digests.source_digest({"": ast.parse(Path(path).read_bytes())}, 3)
    return file_digest(path)


def _digest_of_data_in(program: str) -> str:
    """A digest of a zipped program's data files. Its modules are in the fingerprints, and its times do not count."""
    with zipfile.ZipFile(program) as archive:
        members = [each for each in archive.infolist() if not each.filename.endswith((".py", ".pyc", "/"))]
    return digests.digest({each.filename: each.CRC for each in members})


def _files_changed(how: str) -> JobError:
    return JobError(
        f"the job's files or weights have changed, and results must not be mixed: {how}. "
        "Undo the change to resume, or choose another folder."
    )

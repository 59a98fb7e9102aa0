"""Shows a watcher the files that Python code in this process is about to import, read or write.

It wraps the few functions that do so. An audit hook would see the same, but runs for every `id()` too, which makes
a task such as `copy.deepcopy` a quarter slower or worse. A link that is being resolved has no audit event at all.
"""

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pkgutil import resolve_name
from types import FrameType, ModuleType
from typing import Any, Protocol

from gpupool.importing import when_imported
from gpupool.protocol.messages import SourceKind


class FileWatcher(Protocol):
    """Is told of each use of a file, and of the `frame` of the code that uses it.

    A `name` is as the program gave it, and may be wrong in any way. `is_whole` says that a write replaces the file.
    """

    def importing(self, name: Any, is_module: bool, frame: FrameType) -> None: ...
    def reading(self, name: Any, kind: SourceKind, frame: FrameType) -> None: ...
    def writing(self, name: Any, is_whole: bool) -> None: ...
    def opening_database(self, name: Any) -> None: ...
    def opening_model(self, name: Any, session: object, frame: FrameType) -> None: ...


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """A wrapper that acts like the built-in function it replaces: it pickles by name, and binds to no instance."""

    def __reduce__(self) -> str:
        return self.__name__


def install(watcher: FileWatcher) -> None:
    reading, writing, here = watcher.reading, watcher.writing, sys._getframe
    plain_open, os_open, readlink = io.open, os.open, os.readlink

    def open_file(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if type(mode) is str:
            if "r" in mode and "+" not in mode:
                reading(file, "file", here(1))
            else:
                writing(file, "w" in mode or "x" in mode)
        return plain_open(file, mode, *args, **kwargs)

    def open_descriptor(path: Any, flags: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(flags, int) and kwargs.get("dir_fd") is None:
            if flags & os.O_ACCMODE == os.O_RDONLY:
                reading(path, "file", here(1))
            else:
                writing(path, bool(flags & (os.O_TRUNC | os.O_EXCL)))
        return os_open(path, flags, *args, **kwargs)

    def read_link(path: Any, *, dir_fd: int | None = None) -> Any:
        target = readlink(path, dir_fd=dir_fd)
        if dir_fd is None:
            reading(path, "link", here(1))
        return target

    def listing(plain: Callable[..., Any]) -> Callable[..., Any]:
        def list_folder(path: Any = None) -> Any:
            reading("." if path is None else path, "folder", here(1))
            return plain(path)

        return list_folder

    def moving(plain: Callable[..., Any]) -> Callable[..., Any]:
        def move(*paths: Any, **kwargs: Any) -> Any:
            if not any(kwargs.values()):
                for path in paths:
                    writing(path, True)
            return plain(*paths, **kwargs)

        return move

    _replace(io, "open", open_file)
    builtins.open = io.open
    _replace(os, "open", open_descriptor)
    _replace(os, "readlink", read_link)
    for name in ("listdir", "scandir"):
        _replace(os, name, listing(getattr(os, name)))
    for name in ("remove", "unlink", "rename", "replace"):
        _replace(os, name, moving(getattr(os, name)))
    _watch_loaders(watcher)
    for name, watch in _LIBRARIES.items():
        when_imported(name, functools.partial(watch, watcher=watcher))


@contextmanager
def watching_stat(looking_at: Callable[[Any, FrameType], None]) -> Iterator[None]:
    """Shows which paths `exists` and `isfile` ask about. It lasts only a while, as it makes `stat` much slower."""
    plain = os.stat

    def stat(path: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            looking_at(path, sys._getframe(1))
        return plain(path, **options)

    _replace(os, "stat", stat)
    try:
        yield
    finally:
        os.stat = plain


def _replace(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    plain = getattr(module, name)
    functools.update_wrapper(wrapper, plain).__module__ = module.__name__
    setattr(module, name, builtin := _Builtin(wrapper))
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):  # which shutil consults
        if plain in able:
            able.add(builtin)


def _watch_loaders(watcher: FileWatcher) -> None:
    """Wraps the loaders' methods that return before a module's code runs, so that no traceback shows a wrapper."""
    get_code, create_extension = SourceFileLoader.get_code, ExtensionFileLoader.create_module

    def read_source(loader: Any, name: str) -> Any:
        # A file that is not in sys.modules is being run by its path, perhaps for each call, and so is no module.
        watcher.importing(loader.path, name in sys.modules, sys._getframe(1))
        return get_code(loader, name)

    def load_extension(loader: Any, spec: ModuleSpec) -> Any:
        watcher.importing(loader.path, True, sys._getframe(1))
        return create_extension(loader, spec)

    SourceFileLoader.get_code = read_source  # type: ignore[method-assign,assignment]
    ExtensionFileLoader.create_module = load_extension  # type: ignore[method-assign,assignment]


def _watch_onnxruntime(onnxruntime: Any, watcher: FileWatcher) -> None:
    plain = onnxruntime.InferenceSession.__init__

    @functools.wraps(plain)
    def construct(session: object, path_or_bytes: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(path_or_bytes, str | os.PathLike):
            watcher.opening_model(path_or_bytes, session, sys._getframe(1))
        plain(session, path_or_bytes, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = construct
    resolve_name("gpupool.worker.onnx.libraries:guard_sessions")(onnxruntime)


def _watch_safetensors(safetensors: Any, watcher: FileWatcher) -> None:
    """Gives `safe_open`, which `load_file` uses too, an `__init__`. It has none, as its `__new__` opens the file."""

    def note_file(_: object, filename: Any, *args: Any, **kwargs: Any) -> None:
        watcher.reading(filename, "file", sys._getframe(1))

    with suppress(AttributeError, TypeError):  # a user's module of this name, or a class that cannot be changed
        safetensors.safe_open.__init__ = note_file


def _watch_sqlite(dbapi2: Any, watcher: FileWatcher) -> None:
    plain = dbapi2.connect

    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        watcher.opening_database(database)
        return plain(database, *args, **kwargs)

    _replace(dbapi2, "connect", connect)


# These libraries open their files in native code, and so need wrappers of their own.
_LIBRARIES: dict[str, Callable[..., None]] = {
    "onnxruntime": _watch_onnxruntime,
    "safetensors": _watch_safetensors,
    "sqlite3.dbapi2": _watch_sqlite,
}

"""Shows a watcher the files that Python code in this process is about to import, read or write.

It wraps the few functions that open, list and move files, and those of ONNX Runtime, safetensors and tokenizers. An
audit hook would also run for every `id()`, which makes a task such as `copy.deepcopy` twice as slow, and it would not
see a link being resolved.
"""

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

# shutil looks functions up in these sets, so a wrapper must be in the same ones as the function that it replaces.
_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)


class FileWatcher(Protocol):
    """The hooks tell a watcher of each use of a file, with the `frame` of the code that uses it.

    Paths are absolute, with links left as they are. A file that is opened for `updating` may never be written:
    that is how `numpy.memmap` opens one by default.
    """

    def importing(self, path: str, is_module: bool, frame: FrameType) -> None: ...
    def reading(self, path: str, kind: SourceKind, frame: FrameType) -> None: ...
    def updating(self, path: str, frame: FrameType) -> None: ...
    def writing(self, path: str, replaces_file: bool) -> None: ...
    def opening_model(self, path: str, session: object, frame: FrameType) -> None: ...


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """A wrapper that acts like the built-in function it replaces: it pickles by name, and binds to no instance."""

    def __reduce__(self) -> str:
        return self.__name__


def _absolute(name: Any) -> str:
    """The absolute path, or "" for a descriptor or an invalid name. The wrapped function reports an invalid name."""
    try:
        path = name if type(name) is str else os.fsdecode(name)
        if "\0" in path:
            return ""
        return os.path.normpath(path if path[0] == "/" else f"{os.getcwd()}/{path}")
    except (OSError, TypeError, IndexError):
        return ""


def install(watcher: FileWatcher) -> None:
    reading, writing, here = watcher.reading, watcher.writing, sys._getframe
    plain_open, os_open, readlink = io.open, os.open, os.readlink

    def open_file(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if type(mode) is str and (found := _absolute(file)):
            if "r" in mode and "+" not in mode:
                reading(found, "file", here(1))
            elif "r" in mode:
                watcher.updating(found, here(1))
            else:
                writing(found, "w" in mode or "x" in mode)
        return plain_open(file, mode, *args, **kwargs)

    def open_descriptor(path: Any, flags: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(flags, int) and kwargs.get("dir_fd") is None and (found := _absolute(path)):
            if flags & os.O_ACCMODE == os.O_RDONLY:
                reading(found, "file", here(1))
            elif flags & os.O_RDWR and not flags & (os.O_CREAT | os.O_TRUNC | os.O_APPEND):
                watcher.updating(found, here(1))
            else:
                writing(found, bool(flags & (os.O_TRUNC | os.O_EXCL)))
        return os_open(path, flags, *args, **kwargs)

    def read_link(path: Any, *, dir_fd: int | None = None) -> Any:
        target = readlink(path, dir_fd=dir_fd)
        if dir_fd is None and (found := _absolute(path)):
            reading(found, "link", here(1))
        return target

    def listing(plain: Callable[..., Any]) -> Callable[..., Any]:
        def list_folder(path: Any = None) -> Any:
            if found := _absolute("." if path is None else path):
                reading(found, "folder", here(1))
            return plain(path)

        return list_folder

    def moving(plain: Callable[..., Any]) -> Callable[..., Any]:
        def move(*paths: Any, **kwargs: Any) -> Any:
            if not any(kwargs.values()):
                for path in filter(None, map(_absolute, paths)):
                    writing(path, True)
            return plain(*paths, **kwargs)

        return move

    _replace(io, "open", open_file)
    for module in list(sys.modules.values()):  # `builtins`, and the modules that have a copy of `open`, such as bz2
        names = vars(module) if type(module) is ModuleType and module.__name__ != "_io" else {}
        names.update({name: io.open for name, value in names.items() if value is plain_open})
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
def watching_stat(looking_at: Callable[[str, FrameType], None]) -> Iterator[None]:
    """Reports the paths that `exists` and `isfile` ask about. It is only for a build, as it slows `stat` down."""
    plain = os.stat

    def stat(path: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None and (found := _absolute(path)):
            looking_at(found, sys._getframe(1))
        return plain(path, **options)

    _replace(os, "stat", stat)
    wrapper = os.stat
    try:
        yield
    finally:
        for able in _ABILITIES:
            able.discard(wrapper)
        os.stat = plain


def watch_argv(on_read: Callable[[], None]) -> None:
    """Reports the first read of `sys.argv`. Until then, programs that differ only in arguments share a pool."""
    tell_once = functools.cache(on_read)

    def noted(method: Any) -> Any:
        def note(*args: Any) -> Any:
            if args[1:] != (0,):  # the program's own name is no argument
                tell_once()
            return method(*args)

        return note

    readers = {name: noted(getattr(list, name)) for name in ("__getitem__", "__iter__", "__contains__", "__len__")}
    readers["__reduce__"] = lambda argv: (list, (argv[:],))  # multiprocessing pickles it, unless it forks
    sys.argv = type("list", (list,), readers)(sys.argv)


def _replace(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    plain = getattr(module, name)
    functools.update_wrapper(wrapper, plain).__module__ = module.__name__
    setattr(module, name, builtin := _Builtin(wrapper))
    for able in _ABILITIES:
        if plain in able:
            able.add(builtin)


def _watch_loaders(watcher: FileWatcher) -> None:
    """Wraps the loaders' methods that return before a module's code runs, so that no traceback shows a wrapper."""
    get_code, create_extension = SourceFileLoader.get_code, ExtensionFileLoader.create_module

    def read_source(loader: Any, name: str) -> Any:
        # A file that is not in sys.modules is being run by its path, perhaps for each call, and so is no module.
        watcher.importing(_absolute(loader.path), name in sys.modules, sys._getframe(1))
        return get_code(loader, name)

    def load_extension(loader: Any, spec: ModuleSpec) -> Any:
        watcher.importing(_absolute(loader.path), True, sys._getframe(1))
        return create_extension(loader, spec)

    SourceFileLoader.get_code = read_source  # type: ignore[method-assign,assignment]
    ExtensionFileLoader.create_module = load_extension  # type: ignore[method-assign,assignment]


def _watch_onnxruntime(onnxruntime: Any, watcher: FileWatcher) -> None:
    plain = onnxruntime.InferenceSession.__init__

    @functools.wraps(plain)
    def construct(session: object, path_or_bytes: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(path_or_bytes, str | os.PathLike) and (found := _absolute(path_or_bytes)):
            watcher.opening_model(found, session, sys._getframe(1))
        plain(session, path_or_bytes, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = construct
    resolve_name("gpupool.worker.onnx.libraries:guard_sessions")(onnxruntime)


def _watch_safetensors(safetensors: Any, watcher: FileWatcher) -> None:
    """Adds an `__init__` to `safe_open`, which opens its file in `__new__`. `load_file` uses that class too."""

    def note_file(_: object, filename: Any, *args: Any, **kwargs: Any) -> None:
        if found := _absolute(filename):
            watcher.reading(found, "file", sys._getframe(1))

    with suppress(AttributeError, TypeError):  # a user's module of this name, or a class that cannot be changed
        safetensors.safe_open.__init__ = note_file


def _watch_tokenizers(tokenizers: Any, watcher: FileWatcher) -> None:
    def from_file(path: Any) -> Any:
        if found := _absolute(path):
            watcher.reading(found, "file", sys._getframe(1))
        return plain(path)

    with suppress(AttributeError, TypeError):  # as above
        plain = tokenizers.Tokenizer.from_file
        tokenizers.Tokenizer.from_file = staticmethod(from_file)


# These libraries open their files in native code, and so need wrappers of their own.
_LIBRARIES: dict[str, Callable[..., None]] = {
    "onnxruntime": _watch_onnxruntime,
    "safetensors": _watch_safetensors,
    "tokenizers": _watch_tokenizers,
}

"""Pickles values so that they arrive as ordinary copies, with large arrays kept out of the stream.

Nothing here waits for a module that is being imported. A module may call the pool at its top level, and the thread
that unpickles the result would then deadlock with it.
"""

import ctypes
import dataclasses
import functools
import hashlib
import importlib
import io
import marshal
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter, mul
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from gpupool import context, ort_watch
from gpupool.protocol.host import require_memory
from gpupool.values import classes, hints
from gpupool.values.cloudpickle_internals import reduce_function_by_value, reduce_module_by_value
from gpupool.values.modules import MAIN_NAMES, goes_by_name
from gpupool.values.tensors import (
    from_ort_value,
    plain_tensor_as_array,
    reduce_tensor,
    tensor_from_array,
    torch_tensor_class,
)

# The modules whose objects only multiprocessing's own children can use.
_INHERITED_ONLY = {
    f"multiprocessing.{name}" for name in ("connection", "heap", "queues", "sharedctypes", "synchronize")
}

# The modules whose functions and classes pickles are made of. Every process has them, so they go by name.
HELPERS = {
    "cloudpickle.cloudpickle",
    *(f"gpupool.values.{name}" for name in ("classes", "hints", "pickling", "script", "tensors", "wants")),
}

CachedFunction = type(functools.cache(id))  # what `functools.cache` and `lru_cache` make

# Larger values go through shared memory. That measured faster from 10 KiB in a call, and 5 KiB in a map.
INLINE_LIMIT = 8 << 10

_mapped_inodes: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def is_from_onnxruntime(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "onnxruntime"


def reduce_special(value: Any) -> Any:
    """Reduces or refuses the few objects that pickle would get wrong. It returns NotImplemented for all others."""
    kind = type(value)
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if value is dataclasses.MISSING:  # dataclasses know it by its identity
        return find, ("dataclasses", "MISSING")
    if kind.__module__ in hints.MODULES:
        return hints.reduce_hint(value)
    if kind.__module__ in _INHERITED_ONLY:
        # A Pipe's end would pickle as a bare number, which in a worker is some other file.
        raise TypeError(
            f"a multiprocessing {kind.__name__} cannot be sent to a gpupool worker. Use the same object from "
            "multiprocessing.Manager(). To tell workers apart, use gpupool.current_worker()."
        )
    return _reduce_onnxruntime_object(value) if is_from_onnxruntime(kind) else NotImplemented


def _cache_again(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dispatch_again(registry: dict[type, Callable[..., Any]]) -> Any:
    dispatcher = functools.singledispatch(registry.pop(object))
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    return dispatcher


def _reduce_onnxruntime_object(value: Any) -> Any:
    name = type(value).__name__
    if name == "OrtValue":
        return np.asarray, (from_ort_value(value),)
    if name == "InferenceSession" and not hasattr(type(value), "__gpupool__"):
        raise TypeError(
            "an onnxruntime.InferenceSession cannot be sent to another process. Build it in the workers "
            "with `model = pool.session(path)`, and use that handle wherever you used the session. If a library "
            "builds it, call gpupool.patch() first."
        )
    if settings := ort_watch.settings_of(value):
        return _rebuild_options, (settings,)
    return NotImplemented


def _rebuild_options(settings: ort_watch.Settings) -> Any:
    """ONNX Runtime's own option object in a worker, and elsewhere gpupool's, which needs no ONNX Runtime."""
    if context.worker is None:
        return find("gpupool.model.options", "twin_of")(settings)
    return find("gpupool.worker.onnx.libraries", "rebuild_options")(settings)


class Pickled(NamedTuple):
    """A pickle, with the bytes of its large arrays beside it."""

    stream: bytes
    buffers: Sequence[Any]

    def digest(self) -> bytes:
        hasher = hashlib.sha256(self.stream)
        for buffer in self.buffers:
            hasher.update(buffer.raw())
        return hasher.digest()[:16]

    def detached(self) -> "Pickled":
        """The same pickle with buffers of its own. A new pickle's buffers are views of the value's arrays."""
        require_memory(sum(buffer.raw().nbytes for buffer in self.buffers))
        return Pickled(self.stream, [pickle.PickleBuffer(bytearray(buffer.raw())) for buffer in self.buffers])


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value for the process `recipient`, whose own classes go back to it by id alone.

    A function, class or module is *imported* if the other process finds it by its name, and *copied* if not.
    Subclasses override the `reduce_` methods, which return what `__reduce__` would, or NotImplemented.
    """

    def __init__(self, recipient: int | None = None) -> None:
        self._recipient = recipient
        self.script_classes: set[type] = set()  # the script's classes whose instances need no special reduction
        self._frames: list[bytes] = []
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(SimpleNamespace(write=self._frames.append), 5, self._buffers.append)

    def pickle(self, value: object) -> Pickled:
        self.dump(value)
        return Pickled(b"".join(self._frames), self._buffers[:])

    def start_again(self) -> None:
        """Releases everything that has been pickled so far."""
        self.memo: Any = {}
        for held in (self._frames, self._buffers, self.globals_ref):
            held.clear()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self.script_classes:
            return value.__reduce_ex__(5)  # as pickle would, after a slow look into cloudpickle's table
        if (kind is FunctionType or kind is type or kind is BuiltinFunctionType) and value.__module__ in HELPERS:
            return NotImplemented
        if kind is np.ndarray:
            return self.reduce_array(value)
        if kind is FunctionType:
            return self.reduce_imported(value) if goes_by_name(value) else self.reduce_copied_function(value)
        if kind is CodeType:
            # cloudpickle's way loses the file name, which tracebacks need. Version 2 of marshal is deterministic,
            # but cannot hold the slices that Python 3.14 has among the constants.
            return _rebuild_code, (marshal.dumps(value.replace(co_consts=()), 2), value.co_consts)
        if kind is type(ctypes.Array) and value.__bases__ == (ctypes.Array,) and not goes_by_name(value):
            return mul, (value._type_, value._length_)  # as in `ctypes.c_int * 4`
        if issubclass(kind, type):
            if not classes.is_written_in_python(value):
                reduced = super().reducer_override(value)
                return self.reduce_imported(value) if reduced is NotImplemented else reduced
            return self.reduce_imported(value) if goes_by_name(value) else self.reduce_copied_class(value)
        if kind is ModuleType:
            return self.reduce_imported(value) if goes_by_name(value) else reduce_module_by_value(value)
        if kind is np.memmap:
            return self.reduce_memmap(value)
        if kind is CachedFunction and value.__module__ in MAIN_NAMES:
            return _cache_again, (value.__wrapped__, value.cache_parameters())
        if issubclass(kind, torch_tensor_class()):
            return _reduce_tensor(value)
        return self.reduce_instance(value)

    def reduce_instance(self, value: Any) -> Any:
        kind, reduced = type(value), reduce_special(value)
        if reduced is NotImplemented and kind.__module__ in MAIN_NAMES and kind not in self.dispatch_table:
            self.script_classes.add(kind)
        return reduced

    def reduce_array(self, array: Any) -> Any:
        return self.reduce_instance(array) if array.dtype.hasobject else _reduce_array(array)

    def reduce_memmap(self, array: Any) -> Any:
        return NotImplemented

    def reduce_imported(self, value: Any) -> Any:
        return reduce_by_name(value)

    def reduce_copied_function(self, function: FunctionType) -> Any:
        if function.__globals__ is vars(functools) and hasattr(function, "registry"):  # made by `singledispatch`
            return _dispatch_again, (dict(function.registry),)
        return reduce_function_by_value(self, function)

    def reduce_copied_class(self, cls: type) -> Any:
        class_id = classes.known_id(cls)
        if class_id is not None and class_id[0] == self._recipient:
            return classes.by_id, (class_id, cls.__qualname__)
        return classes.reduce_by_value(cls)


class Reduced:
    """Unpickles as an object whose `__reduce__` had returned these."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Unpickler(pickle.Unpickler):
    """Takes an object from a half-imported module if it is there already, and does not wait for the import."""

    def __init__(self, stream: bytes, buffers: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(stream), buffers=buffers)

    def find_class(self, module: str, name: str) -> Any:
        return find(module, name)


def unpickle(pickled: Pickled) -> Any:
    return Unpickler(*pickled).load()


def find(module: str, name: str) -> Any:
    """The object called `name` in `module`, which is imported only if it does not have it yet."""
    try:
        return attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        pass
    return attrgetter(name)(importlib.import_module(module))


def has_simple_dtype(array: NDArray[Any]) -> bool:
    """Whether `dtype.str` describes the array's dtype in full."""
    dtype = array.dtype
    return dtype.kind in "fiubcUSMm" and dtype.metadata is None and dtype.isbuiltin != 2


def reduce_by_name(value: Any) -> Any:
    """Reduces an imported function or class to a call of `find`, where pickle's own way will not do.

    Pickle's way imports the module and its package, and so waits if either is being imported. It also fails for a
    module that was loaded under a dotted name with no package.
    """
    if isinstance(value, ModuleType):
        return NotImplemented
    module = value.__module__
    for name in (module, module.partition(".")[0]):
        if name not in sys.modules or getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False):
            return find, (module, value.__qualname__)
    return NotImplemented


def _rebuild_code(marshalled: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(marshalled).replace(co_consts=constants)


def _reduce_array(array: NDArray[Any]) -> tuple[Any, ...]:
    """Keeps any large array out of the stream, a strided or datetime one too. The copy is always writable."""
    dtype = array.dtype.str if has_simple_dtype(array) else array.dtype
    order: Any = "F" if array.flags.fnc else "C"
    if array.nbytes < INLINE_LIMIT:
        return _rebuild_array, (bytearray(array.tobytes(order)), dtype, array.shape, order)
    if not array.flags.forc:
        require_memory(2 * array.nbytes)
    # Not a memoryview: some Pythons crash as they collect a cycle in which one is exported, as after Ctrl-C.
    memory: Any = array.ravel(order).view(np.uint8)
    return _rebuild_array, (pickle.PickleBuffer(memory), dtype, array.shape, order)


def _reduce_tensor(tensor: Any) -> Any:
    array = plain_tensor_as_array(tensor) if type(tensor) is torch_tensor_class() else None
    return reduce_tensor(tensor) if array is None else (_rebuild_plain_tensor, _reduce_array(array)[1])


def _rebuild_plain_tensor(*array: Any) -> Any:
    return tensor_from_array(_rebuild_array(*array))


def _rebuild_array(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    # Pickle wraps our copy in a read-only view when the original was read-only.
    memory: Any = buffer.obj if type(buffer) is memoryview else buffer
    return np.ndarray(shape, dtype, memory, order=order)


def reduce_to_file(array: NDArray[Any]) -> Any:
    """Sends an `np.memmap`, or a view of one, as its place in its file, so that a worker's writes reach that file.

    It returns NotImplemented for an array that does not share its memory with a file.
    """
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or not isinstance(whole.base, mmap.mmap) or whole.mode == "c" or not array.size:
        return NotImplemented
    path = os.fspath(whole.filename or "")
    inode = _inode_if_mapped(path, whole)
    if inode is None:
        # A worker cannot open the file. It gets a read-only copy, so that a write fails and is not lost.
        return (read_only, (np.array(array),)) if array.flags.writeable else NotImplemented
    start = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    extent = path, inode, whole.offset, whole.nbytes, array.flags.writeable
    return _map_again, (extent, isinstance(array, np.memmap), array.shape, array.dtype, start, array.strides)


def _inode_if_mapped(path: str, whole: Any) -> int | None:
    """The inode at `path`, or None unless that is still the file which a memmap has mapped."""
    try:
        inode = os.stat(path).st_ino
        if whole.base not in _mapped_inodes:
            # The inode in /proc is wrong on overlayfs, so the name is used. A replaced file's name ends in "(deleted)".
            address = whole.__array_interface__["data"][0]
            with io.FileIO("/proc/self/maps") as maps:
                rows = (line.split(maxsplit=5) for line in maps.readall().splitlines())
            name = next(row[-1] for row in rows if int(row[0].partition(b"-")[2], 16) > address)
            _mapped_inodes[whole.base] = os.stat(name).st_ino
    except FileNotFoundError:
        return None
    return inode if inode == _mapped_inodes[whole.base] else None


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def _map_again(
    extent: tuple[str, int, int, int, bool], is_memmap: bool, shape: Any, dtype: Any, start: int, strides: Any
) -> NDArray[Any]:
    path, inode, offset, size, is_writable = extent
    if os.stat(path).st_ino != inode:
        raise FileNotFoundError(f"{path} has been replaced since a memmap of it was sent to this worker")
    whole = np.memmap(path, np.uint8, "r+" if is_writable else "r", offset, (size,))
    view: Any = np.ndarray.__new__(np.memmap if is_memmap else np.ndarray, shape, dtype, whole, start, strides)
    if is_memmap:
        view.__array_finalize__(whole)  # gives it the file's name and mode
    return view  # type: ignore[no-any-return]

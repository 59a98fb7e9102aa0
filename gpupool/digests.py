"""The digests that a job's folder stores. **This file is frozen:** no value may ever get another digest.

- `stamps_of` and `file_stamps` give each item's stamp.
- `digest` is for any value, and counts a function by its bytecode. Format 1 uses it throughout.
- `portable_digest` is format 2's. It counts a function by its `canonical` syntax, which every Python gives alike.
- `Format3Hasher` is the same, but that a dict's order counts.
- `source_digest` is for a module, with the user's modules that it imports.

So this file imports nothing from gpupool. gpupool.values borrows a few helpers from here, and must make a copy of any
that it needs to change. A new rule needs a new field in the manifest, unless it is for values that had no digest.

What a script takes from gpupool counts by the fixed names below, which are those of version 0.1.0, wherever the code
lies and however it is written now. The stored folders in tests/jobs hold gpupool's own objects to the few attributes
that are read here.

An object is only ever asked what pickle would ask it. Everything else is read from its type, as a `__getattr__` may
answer to any name.
"""

import ast
import copyreg
import ctypes
import dis
import functools
import hashlib
import inspect
import io
import linecache
import os
import struct
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from datetime import datetime
from enum import Enum
from functools import cached_property, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple
from zipimport import zipimporter

import cloudpickle
import msgspec
import numpy as np
from numpy.typing import NDArray

Stamps = NDArray[np.int64]  # a 64-bit digest of each item's contents, by which a later run knows it again
NO_STAMP = 0  # for a place that holds no item, or an item that cannot be read

# The module in which each of gpupool's names counts as lying. For any other name it is "gpupool".
_HOMES = {
    name: f"gpupool.{home}"
    for home, names in {
        "client.asynchronous": "acall astream",
        "client.executor": "Executor",
        "client.functions": "imap options pinned submit",
        "client.handle": "_method_arrives",
        "client.pool": "Pool",
        "client.session": "InferenceSession",
        "client.shared": "preload shared",
        "jobs.errors": "JobError",
        "jobs.run": "run_job",
        "wire.batching": "BatchedMethod Batching batched",
        "wire.context": "current_worker",
        "wire.errors": "GpuPoolError Overloaded PoolBroken RemoteError StartupError TaskTimeout WorkerLost",
        "wire.options": "ExecutionMode ExecutionOrder GraphOptimizationLevel RunOptions SessionOptions",
        "wire.recipes": "Recipe",
        "wire.tensor": "DeviceTensor",
    }.items()
    for name in names.split()
}

# The fields of gpupool's options that always count. A later one counts only where it differs from its default.
_FIELDS = {
    "BatchedMethod": "function max_batch max_wait length",
    "Batching": "max_batch max_wait pad shared",
    "RunOptions": "calls log_severity_level log_verbosity_level logid only_execute_path_to_fetches terminate",
    "SessionOptions": "calls enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse enable_profiling execution_mode "
    "execution_order graph_optimization_level inter_op_num_threads intra_op_num_threads log_severity_level "
    "log_verbosity_level logid optimized_model_filepath profile_file_prefix use_deterministic_compute "
    "use_per_session_threads",
}

_MAIN_NAMES = ("__main__", "__mp_main__")
_NOT_CODE = {"ctx", "kind", "type_comment", "type_ignores"}  # fields of a syntax tree that do not count
# Caches, and what merely says where a class was defined.
_CLASS_NOISE = {"__dict__", "__weakref__", "__module__", "__slotnames__", "_abc_impl", "__dataclass_fields__"}
_ATOMS = (type(None), bool, int, float, complex, str)
_NEVER_EXPORTS = (type, FunctionType, BuiltinFunctionType, ModuleType, tuple, frozenset, bytes, *_ATOMS)
_CachedFunction = type(functools.cache(id))
_SAMPLED_BYTES = 16 << 10


# Items and files


def stamps_of(values: list[Any]) -> Stamps:
    """A 64-bit digest of each value, or `NO_STAMP` for an exception."""
    return np.frombuffer(b"".join(map(_stamp, values)), "<i8")


def _stamp(value: Any) -> bytes:
    if isinstance(value, Exception):
        return struct.pack("<q", NO_STAMP)
    try:
        packed = _pack(value)
    except (TypeError, ValueError, OverflowError, RecursionError):  # MessagePack has no form for it
        packed = portable_digest(value).encode()
    return hashlib.blake2b(packed, digest_size=8).digest()


def _packable(value: Any) -> Any:
    """Stands in for a value of a type that MessagePack lacks."""
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return msgspec.msgpack.Ext(1, repr((value.dtype.str, value.shape)).encode() + value.tobytes())
    if isinstance(value, datetime):  # pandas has a subclass
        return value.isoformat()
    return msgspec.msgpack.Ext(2, portable_digest(value).encode())


_pack = msgspec.msgpack.Encoder(enc_hook=_packable, order="deterministic").encode


def file_digest(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamps(names: Iterable[str], paths: Iterable[str]) -> Stamps:
    """The stamps of files that are items. Each counts by its name and its bytes."""
    return stamps_of([_name_and_contents(name, path) for name, path in zip(names, paths, strict=True)])


def _name_and_contents(name: str, path: str) -> tuple[str, bytes] | OSError:
    try:
        return name, bytes.fromhex(file_digest(path)) if os.path.isfile(path) else b""  # a read would use a pipe up
    except OSError as error:
        return error


def format_1_stamps(values: list[Any]) -> Stamps:
    plain = (os.fspath(value) if isinstance(value, os.PathLike) else value for value in values)
    return np.array([int(digest(value)[:15], 16) for value in plain], np.int64)


def format_1_file_stamp(path: str) -> int:
    """A digest of the file's size, and of its first and last bytes."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return NO_STAMP
    with open(path, "rb") as file:
        start, size = file.read(_SAMPLED_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(size - _SAMPLED_BYTES, 0))
        return int(format_1_stamps([(size, start, file.read())])[0])


# Any value, in format 1


def digest(value: object) -> str:
    return Format1Hasher().hexdigest(value)


class Format1Hasher:
    """Digests a value from the name of its kind and the digests of its parts, alike in every process.

    It ignores where files lie, as a job may resume on another machine.
    """

    unordered: tuple[type, ...] = (dict, MappingProxyType, set, frozenset)  # the containers whose order does not count

    def __init__(self) -> None:
        self.modules: set[str] = set()  # those whose code the values refer to by name alone
        self.ancestors: list[int] = []  # the ids of the values that are being digested, outermost first

    def hexdigest(self, value: object) -> str:
        return self.digest(value).hex()[:32]

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        hasher = hashlib.sha256(self.kind_name(value).encode())
        if kind in (bytes, bytearray):
            hasher.update(value)
        elif kind in _ATOMS:
            hasher.update(ascii(value).encode())
        elif id(value) in self.ancestors:
            hasher.update(b"cycle %d" % self.ancestors.index(id(value)))
        else:
            self.ancestors.append(id(value))
            parts = map(self.digest, self.parts(value))
            hasher.update(b"".join(sorted(parts) if kind in self.unordered else parts))
            self.ancestors.pop()
        return hasher.digest()

    def kind_name(self, value: object) -> str:
        if isinstance(value, type) and _is_named(value, "InferenceSession"):
            return "_SessionType"
        return "InferenceSession" if _is_named(type(value), "Session") else type(value).__qualname__

    def parts(self, value: Any) -> Iterable[Any]:
        """The smaller values that make up `value`. For gpupool's own objects, those that did in version 0.1.0."""
        kind = type(value)
        if (method := _batched_method(value)) and not self.goes_by_name(value):
            return self.plain_parts(functools.wraps(value.__wrapped__)(_stored_wrapper(method, vars(value))))
        if kind.__qualname__ in _FIELDS and _is_own(kind.__module__):
            return _options(value)
        if (recipe := _shared_recipe(value)) is not None:
            return [f"{digest(recipe)}-0"]
        if _is_named(kind, "Recipe"):
            return _recipe(value)
        if _is_named(kind, "Method"):
            return [_method_arrives, (value._handle, value._name, value._settings)]
        return self.plain_parts(value)

    def plain_parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in (tuple, list, set, frozenset):
            return value  # type: ignore[no-any-return]
        if kind in (dict, MappingProxyType):
            return value.items()  # type: ignore[no-any-return]
        if any("__gpupool__" in vars(base) for base in kind.__mro__):
            return [value.__gpupool__.identity, *getattr(value, "__dict__", {}).items()]  # a session may have its own
        if kind is np.ndarray and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, value.tobytes()]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if kind is CodeType:
            return self.code(value)
        if isinstance(value, type | FunctionType):
            if not self.goes_by_name(value):
                return [value.__qualname__, *self._definition(value)]
            self.modules.add(value.__module__)
            return self.name(value)
        return _state(value)

    def goes_by_name(self, value: Any) -> bool:
        return is_importable(value)

    def name(self, value: Any) -> list[Any]:
        name = value.__qualname__
        return [name, _HOMES.get(name, "gpupool") if _is_own(value.__module__) else value.__module__]

    def code(self, code: CodeType) -> list[Any]:
        return [code.co_code, code.co_consts, code.co_names, code.co_varnames, code.co_freevars]

    def global_value(self, name: str, value: object) -> object:
        """What stands for a global that a function refers to."""
        return standard_name(name, value) or _home_if_unpicklable(name, value) or value

    def _definition(self, value: Any) -> list[Any]:
        if isinstance(value, type):
            return [value.__bases__, {name: each for name, each in vars(value).items() if name not in _CLASS_NOISE}]
        if value.__globals__ is vars(functools) and "registry" in vars(value):  # made by `singledispatch`
            return [value.registry]
        steps = (step for code in nested_codes(value.__code__) for step in dis.get_instructions(code))
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")}
        namespace = value.__globals__
        used = {name: self.global_value(name, namespace[name]) for name in sorted(names & namespace.keys())}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used, vars(value)]


def is_importable(value: Any) -> bool:
    """Whether a class or function is found again by its name, outside the script."""
    found: Any = None if value.__module__ in _MAIN_NAMES else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or value.__module__ == "builtins"


def _state(value: Any) -> list[Any]:
    """The parts of an instance: mostly what it tells pickle of itself."""
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if parts := _onnxruntime_parts(value):
        return parts
    if type(value) is _CachedFunction:
        return [value.__wrapped__]
    if type(value) is cached_property:  # before Python 3.12 it has a lock
        state = {name: each for name, each in vars(value).items() if name != "lock"}
        return [*value.__reduce_ex__(4)[:2], state, [], []]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = value.__reduce_ex__(4) if reducer is None else reducer(value)
    except Exception:
        # Only cloudpickle can say what this is. Its pickle may differ between processes.
        return [cloudpickle.dumps(value)]
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


class Settings(NamedTuple):
    """Stands for gpupool's record of one of ONNX Runtime's option objects. Its name counts too."""

    class_name: str
    attributes: dict[str, Any]
    calls: list[Any]


def _rebuild_options() -> None:
    """Stands for the function that unpickled those objects in version 0.2.0. Only its name counts."""


def _onnxruntime_parts(value: Any) -> list[Any]:
    """The parts of an OrtValue, a SessionOptions or a RunOptions, which do not pickle. Other objects have none."""
    kind = type(value)
    if str(kind.__module__).partition(".")[0] != "onnxruntime":
        return []
    if kind.__name__ == "OrtValue":
        return [np.asarray, (_array_of(value),)]
    return [_rebuild_options, (Settings(*value._gpupool_settings()),)] if hasattr(kind, "_gpupool_settings") else []


def _array_of(value: Any) -> Any:
    if not value.is_tensor() or value.data_type() != "tensor(bfloat16)" or value.device_name().lower() != "cpu":
        return value.numpy()
    import ml_dtypes  # slow to import

    memory = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.ndarray(value.shape(), ml_dtypes.bfloat16, memory)


def contents_of(module: object) -> dict[str, Any]:
    """A module's globals. `vars` would load a module that has been imported lazily."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def may_be_imported(value: object) -> bool:
    return not issubclass(type(value), _NEVER_EXPORTS) and not hasattr(type(value), "__gpupool__")


def homes_of(name: str, value: object) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The modules that have this global of the script, with its name in each: its own library's, and the others."""
    maker = str(type(value).__module__)
    package = maker.partition(".")[0]
    if not may_be_imported(value) or package in _MAIN_NAMES:
        return [], []
    libraries, others = list[tuple[str, str]](), list[tuple[str, str]]()
    for module_name, module in sys.modules.copy().items():
        contents = contents_of(module)
        exported = name if contents.get(name) is value else None
        if not exported and module_name in (package, maker):
            aliases = (key for key, each in contents.copy().items() if each is value and not key.startswith("_"))
            exported = next(aliases, None)
        if exported and module_name not in _MAIN_NAMES and "__file__" in contents:
            is_library = module_name.partition(".")[0] == package and "-packages/" in str(contents["__file__"])
            (libraries if is_library else others).append((module_name, exported))
    return libraries, others


def _home_if_unpicklable(name: str, value: object) -> tuple[str, str] | None:
    """An object that the script has imported, and that cannot be pickled, counts by its module and name."""
    libraries, others = homes_of(name, value)
    try:
        if libraries or others:
            _Trial(io.BytesIO()).dump(value)
    except Exception:
        return (libraries + others)[0]
    return None


class _Trial(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles what version 0.2.0 could send, and nothing else. Its pickles are thrown away."""

    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__ == "multiprocessing.connection":
            raise TypeError("a pipe cannot be sent")
        if type(value) is cached_property or type(value) is _CachedFunction or _onnxruntime_parts(value):
            return tuple, ()
        return super().reducer_override(value)


def standard_name(name: str, value: Any) -> tuple[str, str] | None:
    """Sentinels and the standard library's objects, such as `random.choice`, count by module and name."""
    kind = type(value)
    if kind is object:
        homes = (home for home, module in list(sys.modules.items()) if contents_of(module).get(name) is value)
        return next(((home, name) for home in homes if not home.startswith("__")), None)
    if isinstance(value, type | FunctionType | ModuleType):
        return None
    home = str(type(value.__self__ if callable(value) and hasattr(kind, "__self__") else value).__module__)
    if home == "builtins" or not (home.partition(".")[0] in sys.stdlib_module_names or home.startswith("numpy.random")):
        return None
    exports = list(contents_of(sys.modules.get(home)).items())
    return next(((home, each) for each, found in exports if found is value and not each.startswith("_")), None)


# Any value, in format 2


def portable_digest(value: object) -> str:
    return Format2Hasher().hexdigest(value)


class Format2Hasher(Format1Hasher):
    """Leaves out what differs between versions of Python, above all bytecode."""

    def kind_name(self, value: object) -> str:
        return "type" if isinstance(value, type) else super().kind_name(value)

    def parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, PurePath):
            return [str(value)]
        if issubclass(kind, Enum):
            return [kind, value._name_, value._value_]
        if method := _batched_method(value):
            return self.name(value) if self.goes_by_name(value) else [value.__wrapped__, method.length]
        if isinstance(value, type) and not self.goes_by_name(value):
            return [value.__qualname__, value.__bases__, _written_members(value)]
        return super().parts(value)

    def code(self, code: CodeType) -> list[Any]:
        return source_of(code) or super().code(code)


class Format3Hasher(Format2Hasher):
    unordered = (set, frozenset)


def _written_members(kind: type) -> dict[str, Any]:
    """What a class's author wrote, without what Python, `dataclass`, `Enum` or `NamedTuple` has added."""
    members: dict[str, Any] = {}
    added = {"_abc_impl", *(["_make", "_replace", "_asdict", *vars(kind)["_fields"]] if _is_record(kind) else [])}
    for name, member in vars(kind).items():
        if name.startswith("_") and name.endswith("_"):
            function = member.__func__ if type(member) in (classmethod, staticmethod) else member
            if name != "__call__" and (type(function) is not FunctionType or _is_generated(function)):
                continue
        elif name in added:
            continue
        members[name] = member
    if is_dataclass(kind):
        defaults = [(field.name, field.default, field.default_factory) for field in fields(kind)]
        members["fields"] = [[each for each in default if each is not MISSING] for default in defaults]
    return members


def _is_record(kind: type) -> bool:
    return issubclass(kind, tuple) and "_fields" in vars(kind)


def _is_generated(function: FunctionType) -> bool:
    """Whether Python or its standard library wrote this method of a class."""
    function = inspect.unwrap(function)
    home = str(function.__globals__.get("__name__")).partition(".")[0]
    is_made_from_text = function.__code__.co_qualname.startswith("__create_fn__") or home.startswith("namedtuple_")
    return is_made_from_text or home in sys.stdlib_module_names or function.__name__ == "__annotate__"


# gpupool's own objects


def _batched_method(value: Any) -> Any:
    """What `@batched` has noted on the function that it returns, or None for any other value."""
    is_ours = type(value) is FunctionType and _is_own(value.__globals__.get("__name__"))
    method = getattr(value, "batched", None) if is_ours else None
    return method if _is_named(type(method), "BatchedMethod") else None


def _stored_wrapper(method: Any, attributes: dict[str, Any]) -> Callable[..., Any]:
    """Stands for what `@batched` returns. It never runs, and its bytecode is in stored digests: do not edit it."""

    def call_one(self: object, item: Any, /) -> Any:
        return method.run(self, [item])[0]

    vars(call_one).update(attributes, batched=method)
    return call_one


def _options(options: Any) -> list[Any]:
    """What pickle made of these dataclasses when the format was fixed."""
    kind = type(options)
    state = {name: getattr(options, name) for name in _FIELDS[kind.__qualname__].split()}
    for field in fields(options):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.name not in state and getattr(options, field.name) != default:
            state[field.name] = getattr(options, field.name)
    return [copyreg.__newobj__, (kind,), (None, state) if "calls" in state else state, [], []]  # type: ignore[attr-defined]


def _shared_recipe(value: Any) -> Any:
    """A handle of the server's pool counts by its recipe, and not by the file that loaded it."""
    is_handle = _is_named(type(value), "Handle") or _is_named(type(value), "Session")
    return getattr(value.__gpupool__, "recipe", None) if is_handle else None


def _recipe(recipe: Any) -> list[Any]:
    """A session counts by its model, options, providers, their options, batching and warm-up."""
    factory, args, kwargs = recipe.factory, recipe.args, recipe.kwargs
    if isinstance(factory, str) and _is_own(factory):
        factory, args, kwargs = "gpupool.worker.session:LocalSession", args[:6], {}
    return [copyreg.__newobj__, (type(recipe), factory, args, kwargs), None, [], []]  # type: ignore[attr-defined]


def _method_arrives() -> None:
    """Stands for the function that unpickled a handle's method in version 0.1.0. Only its name counts."""


def _is_named(kind: type, name: str) -> bool:
    """Whether this is gpupool's own class of that name."""
    return kind.__qualname__ == name and _is_own(kind.__module__)


def _is_own(module: object) -> bool:
    return str(module).partition(".")[0] == "gpupool"


# Source code


def source_digest(trees: dict[str, ast.AST], version: int) -> str:
    """The digest of what `syntax_trees` gives, in this version of the folder's format."""
    as_text = ast.unparse if version == 1 else canonical
    sources = sorted((name, as_text(tree)) for name, tree in trees.items())
    return hashlib.sha256(repr(sources).encode()).hexdigest()


def syntax_trees(module: str) -> dict[str, ast.AST]:
    """The syntax tree of a module, and of each of the user's modules that it imports, however indirectly."""
    trees: dict[str, ast.AST] = {}
    unread = [module]
    while unread:
        name = unread.pop()
        spec = None if name in trees else find_module(name)
        path = (spec and spec.origin) or ""
        if spec is not None and path.endswith(".py") and (name == module or _is_users_module(name, path)):
            trees[name] = ast.parse(_source_bytes(spec), path)
            unread += _imports(trees[name], spec.parent or "")
    return trees


def _source_bytes(spec: Any) -> bytes:
    return spec.loader.get_data(spec.origin) if type(spec.loader) is zipimporter else Path(spec.origin).read_bytes()


def find_module(module: str) -> ModuleSpec | None:
    """Finds a module. Unlike `find_spec`, it imports no package on the way."""
    top, *rest = module.split(".")
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(f"{spec.name}.{part}", list(folders)) if spec and folders else None
    return spec


def users_modules(modules: Iterable[str]) -> list[str]:
    return sorted(name for name in modules if (spec := find_module(name)) and _is_users_module(name, spec.origin or ""))


def _is_users_module(module: str, path: str) -> bool:
    return module.partition(".")[0] not in (*sys.stdlib_module_names, "gpupool") and "-packages/" not in path


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """The absolute name of everything that a module in `package` imports, and that might be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ".".join(filter(None, [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module]))
            yield from [base, *(f"{base}.{alias.name}" for alias in node.names)] if base else []


def canonical(node: Any) -> str:
    """A syntax tree as text that is the same whatever its comments and layout, and whichever Python has read it.

    Empty fields are left out, as each version of Python adds some.
    """
    if isinstance(node, list):
        return f"[{','.join(map(canonical, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {"values": _fstring_parts(node.values)} if isinstance(node, ast.JoinedStr) else dict(ast.iter_fields(node))
    filled = sorted(name for name, value in fields.items() if name not in _NOT_CODE and value not in (None, []))
    return f"{type(node).__name__}({','.join(f'{name}={canonical(fields[name])}' for name in filled)})"


def source_of(code: CodeType) -> list[Any] | None:
    """What stands for a function's code, or None if the text that it was compiled from is not to be had."""
    linecache.checkcache(code.co_filename)
    tree, compiled = _compiled("".join(linecache.getlines(code.co_filename)))
    # Several lambdas may begin on one line.
    rivals = [each for each in compiled if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)]
    places = [place for place, each in enumerate(rivals) if _instructions(each) == _instructions(code)]
    nodes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]) == code.co_firstlineno
    ]
    return [canonical(nodes), places[0]] if places and nodes else None


@lru_cache(8)
def _compiled(source: str) -> tuple[ast.AST, list[CodeType]]:
    """A file's syntax tree, and the code of every function in it. Both are empty if it is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they were shown when it was first compiled
            tree = ast.parse(source)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # as in a notebook
            return tree, list(nested_codes(compile(tree, "", "exec", flags, dont_inherit=True)))
    except (SyntaxError, ValueError):
        return ast.parse(""), []


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def _instructions(code: CodeType) -> tuple[Any, ...]:
    constants = [_instructions(each) if isinstance(each, CodeType) else (type(each), each) for each in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


def _fstring_parts(parts: list[ast.expr]) -> list[Any]:
    """The parts of an f-string. From Python 3.12 on, its plain text may come in several, and in empty ones."""
    joined: list[Any] = []
    for part in parts:
        if not isinstance(part, ast.Constant):
            joined.append(part)
        elif joined and isinstance(joined[-1], str):
            joined[-1] += str(part.value)
        elif part.value:
            joined.append(part.value)
    return joined

"""The digests that a job's folder stores, of items and of a script's functions. None of them may ever change.

- `stamps_of` gives each item's stamp.
- `digest` is for any value, and counts a function by its bytecode. Format 1 uses it throughout.
- `portable_digest` is format 2's. It counts a function by its `canonical` syntax, which every Python gives alike.

A stored digest must not depend on gpupool's own code either. So whatever a script takes from gpupool counts by the
fixed names below, which are those of version 0.1.0, wherever it lies and however it is written now.
"""

import ast
import copyreg
import functools
import hashlib
import inspect
import linecache
import struct
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from datetime import datetime
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

import gpupool
from gpupool.batching.options import batched_method
from gpupool.values.digest import Hasher
from gpupool.values.exports import home_instead_of_copy
from gpupool.values.modules import contents_of, is_importable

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


_NOT_CODE = {"ctx", "kind", "type_comment", "type_ignores"}  # fields of a syntax tree that do not count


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


def digest(value: object) -> str:
    return StoredHasher().hexdigest(value)


class StoredHasher(Hasher):
    """The hasher of format 1. Unlike its base it ignores where files lie, as a job may resume on another machine."""

    unordered = (dict, MappingProxyType, set, frozenset)

    def kind_name(self, value: object) -> str:
        if isinstance(value, type) and _is_own(value.__module__) and value is gpupool.InferenceSession:
            return "_SessionType"
        return "InferenceSession" if _is_named(type(value), "Session") else super().kind_name(value)

    def parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is FunctionType and _is_own(value.__globals__.get("__name__")) and (method := batched_method(value)):
            if not self.goes_by_name(value):
                return super().parts(functools.wraps(value.__wrapped__)(_stored_wrapper(method, vars(value))))
        elif kind.__qualname__ in _FIELDS and _is_own(kind.__module__):
            return _options(value)
        elif (recipe := _shared_recipe(value)) is not None:
            return [f"{digest(recipe)}-0"]
        elif _is_named(kind, "Recipe"):
            return _recipe(value)
        elif _is_named(kind, "Method"):
            return [_method_arrives, (value._handle, value._name, value._settings)]
        return super().parts(value)

    def goes_by_name(self, value: Any) -> bool:
        return is_importable(value)

    def name(self, value: Any) -> list[Any]:
        name = value.__qualname__
        return [name, _HOMES.get(name, "gpupool") if _is_own(value.__module__) else value.__module__]

    def module(self, module: ModuleType) -> list[Any]:
        self.modules.add(module.__name__)
        return [module.__name__]

    def place_in_file(self, array: Any) -> list[Any]:
        return []

    def code(self, code: CodeType) -> list[Any]:
        return [code.co_code, code.co_consts, code.co_names, code.co_varnames, code.co_freevars]

    def global_value(self, name: str, value: object) -> object:
        return _standard_name(name, value) or home_instead_of_copy(name, value, unless_picklable=True) or value


def _standard_name(name: str, value: Any) -> tuple[str, str] | None:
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


def portable_digest(value: object) -> str:
    return PortableHasher().hexdigest(value)


class PortableHasher(StoredHasher):
    """The hasher of format 2. It leaves out what differs between versions of Python, above all bytecode."""

    def kind_name(self, value: object) -> str:
        return "type" if isinstance(value, type) else super().kind_name(value)

    def parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, PurePath):
            return [str(value)]
        if issubclass(kind, Enum):
            return [kind, value._name_, value._value_]
        if kind is FunctionType and _is_own(value.__globals__.get("__name__")) and (method := batched_method(value)):
            return self.name(value) if self.goes_by_name(value) else [value.__wrapped__, method.length]
        if isinstance(value, type) and not self.goes_by_name(value):
            return [value.__qualname__, value.__bases__, _written_members(value)]
        return super().parts(value)

    def code(self, code: CodeType) -> list[Any]:
        return source_of(code) or super().code(code)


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
    """Whether this is gpupool's own class of that name. Jobs may not import the client's classes."""
    return kind.__qualname__ == name and _is_own(kind.__module__)


def _is_own(module: object) -> bool:
    return str(module).partition(".")[0] == "gpupool"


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
            return tree, list(_nested(compile(tree, "", "exec", flags, dont_inherit=True)))
    except (SyntaxError, ValueError):
        return ast.parse(""), []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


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

"""Sends the part of the caller's `__main__` that a call needs, without running the script again.

Each function, class and global of `__main__` is pickled alone, as a definition named by a digest. A worker
unpickles a definition only when its digest is new, so what tasks put into an unchanged object stays there.
Functions carry no globals of their own: in a worker they all share its `__main__`.

This is the caller's side; gpupool.worker.namespace is the other.
"""

import hashlib
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from gpupool.values import classes
from gpupool.values.modules import MAIN_NAMES
from gpupool.values.pickling import Pickled, Pickler, find, imported_as

_WITHOUT_IDENTITY = {type(None), bool, int, float, complex, str, bytes, tuple, frozenset}


class Definition(NamedTuple):
    digest: bytes
    lineage: tuple[int, int]  # the same for every state of one object
    pickled: Pickled
    references: list[bytes]


class Prelude(NamedTuple):
    """What a worker needs before it can run items."""

    definitions: list[Definition]  # each after those that it refers to
    bindings: dict[str, bytes]  # names in `__main__`, and the digests of their values
    imports: list[str]  # submodules that functions reach as attributes of a package
    function: Pickled | None
    is_constant: bool = False  # the function has no state, so a worker may keep it for later calls


@dataclass(eq=False)
class Defined:
    """A definition as a worker has unpickled it."""

    value: Any
    lineage: tuple[int, int]
    pristine: Any  # what it held when it arrived
    needs: list["Defined"]  # held, so that they are still the same objects when they are sent again
    residents: set[int]  # those that it holds on to
    source: Pickled | None  # kept for a class, which is changed in place when versions alternate


defined: weakref.WeakValueDictionary[bytes, Defined] = weakref.WeakValueDictionary()


class Definitions:
    """Collects the definitions that one call, one map or one recipe refers to."""

    def __init__(self) -> None:
        # Results name these by id alone, so whoever will unpickle the results holds on to this list.
        self.classes: list[type] = []
        self._digests: dict[int, tuple[bytes, object]] = {}  # by id; the object keeps its id its own
        self._groups: list[list[object]] = []  # the definitions in progress, outermost first
        self._unbound: dict[str, object] = {}
        self._bound: set[str] = set()
        self._global_names: dict[int, str] = {}
        self._unsent = Prelude([], {}, [], None)

    def pickle(self, value: object) -> Pickled:
        try:
            pickled = _CallerPickler(self).pickle(value)
            while self._unbound:
                self._bind(*self._unbound.popitem())
        except BaseException:
            # A later value must not rely on a definition whose globals were left out.
            for partial in (self._digests, self._unbound, self._bound):
                partial.clear()
            raise
        return pickled

    def take_prelude(self, function: Pickled | None = None) -> Prelude | None:
        """What has been collected since the last time."""
        unsent = self._unsent
        if function is None and not (unsent.definitions or unsent.bindings or unsent.imports):
            return None
        self._unsent = Prelude([], {}, [], None)
        return unsent._replace(function=function)

    def want(self, name: str, value: object) -> None:
        if name not in self._bound:
            self._bound.add(name)
            self._unbound[name] = value

    def want_imports(self, modules: list[ModuleType]) -> None:
        self._unsent.imports.extend(module.__name__ for module in modules)

    def is_global(self, value: object) -> bool:
        if not self._global_names:
            self._global_names = {id(each): name for name, each in reversed(list(main_namespace().items()))}
        return id(value) in self._global_names

    def is_defined(self, value: object) -> bool:
        return id(value) in self._digests

    def is_in_progress(self, value: object) -> bool:
        return any(member is value for group in self._groups for member in group)

    def define(self, value: object) -> bytes:
        if id(value) in self._digests:
            pass
        elif self.is_global(value) and (source := imported_as(self._global_names[id(value)], value)):
            self._add(value, Pickler().pickle(_Reduced(find, source)), [])
        else:
            group = [value]
            pickled, references = self._pickle_group(group)
            if len(group) == 1:
                self._add(value, pickled, references)
            else:
                whole = self._add(group, pickled, references)
                for position, member in enumerate(group):
                    self._add(member, Pickler().pickle(_Reduced(_member, (whole, position))), [whole])
        return self._digests[id(value)][0]

    def join_cycle(self, value: object) -> None:
        """Globals that refer to each other must be one definition, or each would get a copy of the other."""
        depth = next(n for n, group in enumerate(self._groups) if any(member is value for member in group))
        members = [member for group in self._groups[depth:] for member in group]
        if depth < len(self._groups) - 1 and not any(isinstance(each, type | FunctionType) for each in members):
            self._groups[depth][:] = members
            raise _GroupGrew(self._groups[depth])

    def _pickle_group(self, group: list[object]) -> tuple[Pickled, list[bytes]]:
        self._groups.append(group)
        try:
            while True:
                pickler = _DefinitionPickler(self)
                try:
                    return pickler.pickle(group if len(group) > 1 else group[0]), pickler.references
                except _GroupGrew as grown:
                    if grown.args[0] is not group:
                        raise
        except Exception as error:
            if isinstance(group[0], type | FunctionType):
                error.add_note(f"gpupool was sending {group[0].__qualname__}, which is defined in the script.")
            raise
        finally:
            self._groups.pop()

    def _add(self, value: object, pickled: Pickled, references: list[bytes]) -> bytes:
        # The id keeps equal objects apart, and makes `cache = {}`, run again, a new definition.
        lineage = classes.origin, id(value)
        hasher = hashlib.sha256(f"{lineage}".encode() + pickled.stream)
        for buffer in pickled.buffers:
            hasher.update(buffer.raw())
        digest = hasher.digest()[:16]
        self._digests[id(value)] = digest, value
        self._unsent.definitions.append(Definition(digest, lineage, pickled, references))
        if isinstance(value, type):
            self.classes.append(value)
        return digest

    def _bind(self, name: str, value: object) -> None:
        try:
            self._unsent.bindings[name] = self.define(value)
        except Exception as error:
            error.add_note(f"gpupool was sending the global {name!r}, which the function refers to.")
            raise


class _GroupGrew(BaseException):
    """Starts a definition again, with more members."""


class _CallerPickler(Pickler):
    def __init__(self, definitions: Definitions) -> None:
        super().__init__()
        self._definitions = definitions
        self.references: list[bytes] = []

    def _refer_to(self, value: object) -> tuple[Any, ...]:
        self.references.append(self._definitions.define(value))
        return _defined_value, (self.references[-1],)

    def reduce_class(self, cls: type) -> Any:
        definitions = self._definitions
        if not definitions.is_defined(cls):
            reduced = super().reduce_class(cls)
            if reduced is NotImplemented or len(reduced) == 2 or definitions.is_in_progress(cls):
                return reduced
            definitions.define(cls)
        class_id = classes.known_id(cls)
        if class_id is None:  # a global that names an importable class
            return super().reduce_class(cls)
        if main_namespace().get(cls.__qualname__) is cls:
            definitions.want(cls.__qualname__, cls)
        return classes.by_id, (class_id, cls.__qualname__)

    def reduce_function(self, function: FunctionType) -> Any:
        definitions = self._definitions
        if function.__globals__.get("__name__") not in MAIN_NAMES:
            return super().reduce_function(function)
        name = function.__qualname__
        if function.__globals__.get(name) is function and not definitions.is_in_progress(function):
            definitions.want(name, function)
            return self._refer_to(function)
        reduced = super().reduce_function(function)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        make_function, (code, _, *arguments), (_, slots), *_ = reduced
        for name, value in slots["__globals__"].items():
            definitions.want(name, value)
        # These follow what the caller happens to have imported, so they stay out of the digest.
        definitions.want_imports(slots["_cloudpickle_submodules"])
        slots.update(__globals__={}, _cloudpickle_submodules=[])
        return make_function, (code, _Reduced(main_namespace, ()), *arguments), *reduced[2:]


class _DefinitionPickler(_CallerPickler):
    """Inside a definition, an object that is also a global stays that very object. Arguments are copies."""

    def persistent_id(self, value: Any) -> Any:
        # Unlike `reducer_override`, this is asked about dicts and lists too.
        if type(value) in _WITHOUT_IDENTITY or not self._definitions.is_global(value):
            return None
        if isinstance(value, type | FunctionType | ModuleType):
            return None
        if self._definitions.is_in_progress(value):
            self._definitions.join_cycle(value)
            return None
        return self._refer_to(value)


class _Reduced:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _defined_value(digest: bytes) -> Any:
    return defined[digest].value


def _member(group: bytes, position: int) -> Any:
    return defined[group].value[position]

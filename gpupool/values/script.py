"""Sends the part of the caller's `__main__` that a call needs, without running the script again.

Each function, class and global of `__main__` is pickled alone, as a definition named by a digest. A worker
unpickles a definition only when its digest is new, so what tasks put into an unchanged object stays there.
Functions carry no globals of their own: in a worker they all share its `__main__`.

This is the caller's side. gpupool.worker.namespace is the other, and states the rule that both keep.
"""

import hashlib
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpupool.protocol.host import require_memory
from gpupool.values import classes, identities
from gpupool.values.cloudpickle_internals import global_names, reduce_function_without_globals
from gpupool.values.exports import Export, ModuleGlobal, export_of, imported_from, workers_own
from gpupool.values.identities import ATOMS, Lineage, main_namespace
from gpupool.values.modules import MAIN_NAMES, Whereabouts, goes_by_name, survey
from gpupool.values.payloads import pickle_builtin
from gpupool.values.pickling import Pickled, Pickler, reduce_by_name, reduce_to_file

_WITHOUT_IDENTITY = ATOMS | {tuple, frozenset}
_FOUND_BY_NAME = (type, FunctionType, ModuleType)

CodeKey = tuple[str, int, str]  # names a function's code in any process: its qualified name, first line and file


class Definition(NamedTuple):
    """A function, class or global of the script, pickled by itself as it was at one moment."""

    digest: bytes
    pickled: Pickled  # for a class that is copied, the pair of the class and its attributes
    references: list[bytes]  # the digests of the definitions that it refers to
    name: str = ""  # for errors
    lineage: Lineage | None = None  # None for what cannot change, or is not a copy
    renewals: dict[int, int] | None = None  # see `Identity.renewals`
    was_inside: tuple[Lineage, Any] | None = None  # see `Identity.was_inside`
    home: ModuleGlobal | None = None  # where the script imported it from


class Group(list[Any]):
    """Globals that refer to each other in a circle, and so are pickled together."""


class Prelude(NamedTuple):
    """What a worker needs before it can run items."""

    definitions: list[Definition]  # each after those that it refers to
    bindings: dict[str, bytes | None]  # names in `__main__`, and the digests of their values; None once deleted
    imports: list[str]  # submodules that functions reach as attributes of a package
    function: Pickled | None  # or the recipe; None in a prelude that only brings what arguments need
    whereabouts: Whereabouts | None = None  # of the modules that the worker would not find by itself
    # What the script has imported from the modules that the function uses. It may change those objects.
    imported_objects: list[ModuleGlobal] | None = None
    is_constant: bool = False  # the function has no state, so a worker may keep it for later calls
    codes: frozenset[CodeKey] | None = None  # in a recipe, the script's code that it brings


# In a worker: the definitions that it has unpickled, each with a `value`.
defined: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()

_DELETED = object()  # stands for the value of a global that has been sent before, and is gone now
_sent_names: set[str] = set()  # the globals that some worker may have from this process


class Definitions:
    """Collects the definitions that one call, one map or one recipe refers to."""

    def __init__(self) -> None:
        # Results name these by id alone, so whoever will unpickle the results holds on to this list.
        self.classes: list[type] = []
        self.codes: list[CodeType] = []  # of the script's functions that have been pickled
        self._digests: dict[int, tuple[bytes, object]] = {}  # by id; the object keeps its id its own
        self._groups: list[list[object]] = []  # the definitions in progress, outermost first
        self._unbound: dict[str, object] = {}  # the globals that are wanted, and have yet to be defined
        self._wanted: set[str] = set()  # the names of those, and of all that are done
        self._modules: set[str] = set()  # those that the worker will import
        self._global_names: dict[int, str] = {}
        self._unsent = Prelude([], {}, [], None)
        self._has_sent_whereabouts = False
        self._needs_whereabouts = False  # a prelude is due for their sake, even if it has nothing else

    def pickle(self, value: object) -> Pickled:
        """Pickles a value, and collects the definitions that it refers to for the next prelude."""
        if type(value) is Copy:
            return self._adopt(value)
        try:
            pickled = _CallerPickler(self).pickle(value)
            while self._unbound:
                self._bind(*self._unbound.popitem())
        except BaseException:
            # A later value must not rely on a definition whose globals were left out.
            for partial in (self._digests, self._unbound, self._wanted):
                partial.clear()
            raise
        return pickled

    def take_prelude(self, function: Pickled | None = None) -> Prelude | None:
        """The prelude of what has been collected since the last one, or None if there is nothing to send."""
        unsent = self._unsent
        has_news = unsent.definitions or unsent.bindings or unsent.imports or self._needs_whereabouts
        return self._take(function) if has_news or function is not None else None

    def prelude_of(self, function: object) -> Prelude:
        """The prelude of a function or a recipe, with all that it refers to."""
        return self._take(self.pickle(function))

    def _take(self, function: Pickled | None) -> Prelude:
        unsent, self._unsent = self._unsent, Prelude([], {}, [], None)
        self._has_sent_whereabouts, self._needs_whereabouts = True, False
        if any(each.home for each in unsent.definitions):
            unsent.imports.extend(self._modules)  # first, so that the worker knows whether it has that module too
        objects = None if function is None else [each for module in self._modules for each in imported_from(module)]
        return Prelude(unsent.definitions, unsent.bindings, unsent.imports, function, survey.whereabouts(), objects)

    def want(self, name: str, value: object) -> None:
        """Notes that the worker needs a global. It is defined when the pickle in progress is complete."""
        if name not in self._wanted:
            self._wanted.add(name)
            self._unbound[name] = value

    def want_imports(self, modules: list[ModuleType]) -> None:
        self._unsent.imports.extend(module.__name__ for module in modules)

    def want_module(self, name: str) -> None:
        """Notes that the worker will import a module, which it may have to be told how to find."""
        if name in self._modules or name.startswith(("gpupool.", "builtins")):
            return
        self._modules.add(name)
        if not self._has_sent_whereabouts and (whereabouts := survey.whereabouts()):
            self._needs_whereabouts |= name in whereabouts.places or name.partition(".")[0] in whereabouts.places

    @property
    def global_names(self) -> dict[int, str]:
        """By id, the first name of each of the script's globals."""
        if not self._global_names:
            self._global_names = identities.names_by_id()
        return self._global_names

    def is_defined(self, value: object) -> bool:
        return id(value) in self._digests

    def is_wanted(self, value: object) -> bool:
        return any(each is value for each in self._unbound.values())

    def is_in_progress(self, value: object) -> bool:
        return any(member is value for group in self._groups for member in group)

    def define(self, value: object, name: str = "") -> bytes:
        """Makes a definition of `value`, unless it has one, and returns its digest."""
        if id(value) in self._digests:
            return self._digests[id(value)][0]
        if type(value) in ATOMS:
            return self._add(value, Pickler().pickle(value))
        kind = type(value)
        if kind.__module__ in MAIN_NAMES and not self.is_defined(kind) and not self.is_in_progress(kind):
            self.define(kind)  # first, so that a class which holds this instance refers to it, and not to a copy
            return self.define(value, name)
        name = self.global_names.get(id(value)) or name or getattr(value, "__qualname__", type(value).__name__)
        export = export_of(name, value) if id(value) in self._global_names else None
        if export is None or not export.is_library_object:
            try:
                return self._define_copy(value, name, export)
            except Exception:  # where a module has the object, the worker can use its own module's
                if export is None:
                    raise
        self.want_module(export.home[0])
        return self._add(value, Pickler().pickle(_Reduced(workers_own, (export.home, type(value).__qualname__))))

    def join_cycle(self, value: object) -> None:
        """Joins the definitions in progress from `value` inwards, which refer to each other, and starts them again.

        Apart, each would get a copy of the other. Functions and classes need no joining, as they go by name or id.
        """
        depth = next(n for n, group in enumerate(self._groups) if any(member is value for member in group))
        members = [member for group in self._groups[depth:] for member in group]
        if depth < len(self._groups) - 1 and not any(isinstance(each, type | FunctionType) for each in members):
            self._groups[depth][:] = members
            raise _GroupGrew(self._groups[depth])

    def _define_copy(self, value: object, name: str, export: Export | None) -> bytes:
        if _is_flat(value):  # spares asking about each of its entries
            return self._add(value, Pickler().pickle(value), name=name, parts=[], export=export)
        group = Group([value])
        pickled, pickler = self._pickle_group(group)
        if len(group) == 1:
            return self._add(value, pickled, pickler.references, name, pickler.parts, export)
        lineages = [identities.identity_of(member).lineage for member in group]
        whole = self._add(group, pickled, pickler.references, salt=lineages)
        for position, member in enumerate(group):
            pickled = Pickler().pickle(_Reduced(_member, (whole, position)))
            name = self.global_names.get(id(member), name)
            self._add(member, pickled, [whole], name, pickler.parts + list(map(id, group)))
        return self._digests[id(value)][0]

    def _pickle_group(self, group: list[object]) -> tuple[Pickled, "_DefinitionPickler"]:
        """Pickles the group's one member, or all of them if it grows meanwhile."""
        self._groups.append(group)
        try:
            while True:
                pickler, first = _DefinitionPickler(self, group), group[0]
                if isinstance(first, type) and _is_copied(first):
                    first = first, classes.attributes(first)
                try:
                    return pickler.pickle(group if len(group) > 1 else first), pickler
                except _GroupGrew as grown:
                    if grown.args[0] is not group:
                        raise
        except Exception as error:
            if isinstance(group[0], type | FunctionType):
                error.add_note(f"gpupool was sending {group[0].__qualname__}, which is defined in the script.")
            raise
        finally:
            self._groups.pop()

    def _add(
        self,
        value: object,
        pickled: Pickled,
        references: list[bytes] | None = None,
        name: str = "",
        parts: list[int] | None = None,
        export: Export | None = None,
        salt: object = None,
    ) -> bytes:
        """Adds a definition to the next prelude, and returns its digest, which depends on `salt` too.

        `parts` is given for an object that a worker could change. It has the ids of the definitions inside it.
        """
        definition = Definition(b"", pickled, references or [])
        if parts is not None and _is_copied(value):
            identity = identities.identity_of(value)
            if isinstance(value, type) and (class_id := classes.known_id(value)):
                self.classes.append(value)
                identity.lineage = *class_id, True
            identity.parts = parts
            definition = definition._replace(
                name=name,
                lineage=identity.lineage,
                renewals=identity.renewals(value),
                was_inside=identity.was_inside,
                home=None if export is None else export.home,
            )
            # This keeps equal objects apart, and makes `cache = {}`, run again, a new definition.
            salt = definition.lineage, definition.renewals
        hasher = hashlib.sha256(f"{salt}".encode())
        hasher.update(pickled.stream)
        for buffer in pickled.buffers:
            hasher.update(buffer.raw())
        digest = hasher.digest()[:16]
        self._digests[id(value)] = digest, value
        self._unsent.definitions.append(definition._replace(digest=digest))
        return digest

    def _bind(self, name: str, value: object) -> None:
        _sent_names.add(name)
        try:
            self._unsent.bindings[name] = None if value is _DELETED else self.define(value, name)
        except Exception as error:
            error.add_note(f"gpupool was sending the global {name!r}, which the function refers to.")
            raise

    def _adopt(self, copy: "Copy") -> Pickled:
        """The pickle of an item that was copied earlier. Its definitions join the next prelude."""
        if isinstance(copy.pickled, Exception):
            raise copy.pickled
        if copy.prelude is not None:
            self._unsent.definitions.extend(copy.prelude.definitions)
            self._unsent.bindings.update(copy.prelude.bindings)
            self._unsent.imports.extend(copy.prelude.imports)
            self._needs_whereabouts = True
            self.classes += copy.classes
        return copy.pickled


def _is_flat(value: Any) -> bool:
    """Whether a value is a built-in container of atoms alone."""
    if type(value) is dict:
        return identities.are_atoms(value.values()) and identities.are_atoms(value)
    return type(value) in (list, tuple, set, frozenset) and identities.are_atoms(value)


def _is_copied(value: Any) -> bool:
    """Whether the worker gets a copy of `value` that it could change, and not an object of its own."""
    if isinstance(value, type):
        return classes.is_written_in_python(value) and not goes_by_name(value)
    if isinstance(value, (FunctionType, ModuleType)):
        return not goes_by_name(value)
    return not hasattr(type(value), "__gpupool__")


class _GroupGrew(BaseException):
    """Starts a definition again, with more members."""


class _CallerPickler(Pickler):
    """Pickles a call's function or arguments. The script's functions and classes become references to definitions."""

    def __init__(self, definitions: Definitions) -> None:
        super().__init__()
        self._definitions = definitions
        self.references: list[bytes] = []  # the digests of the definitions that the pickle refers to
        self.parts: list[int] = []  # the ids of their objects

    def _refer_to(self, value: object) -> tuple[Any, ...]:
        self.references.append(self._definitions.define(value))
        self.parts.append(id(value))
        return _defined_value, (self.references[-1],)

    def reduce_imported(self, value: Any) -> Any:
        self._definitions.want_module(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        return reduce_by_name(value)

    def reduce_memmap(self, array: Any) -> Any:
        return reduce_to_file(array) if array.flags.writeable else NotImplemented

    def reduce_copied_class(self, cls: type) -> Any:
        definitions = self._definitions
        if not definitions.is_defined(cls):
            if definitions.is_in_progress(cls):
                return classes.reduce_by_value(cls)
            definitions.define(cls)
        if main_namespace().get(cls.__qualname__) is cls:
            definitions.want(cls.__qualname__, cls)
        return classes.by_id, (classes.known_id(cls), cls.__qualname__)

    def reduce_copied_function(self, function: FunctionType) -> Any:
        definitions, namespace = self._definitions, function.__globals__
        if namespace.get("__name__") not in MAIN_NAMES:
            return super().reduce_copied_function(function)
        identities.note_namespace(namespace)
        name = function.__qualname__
        if namespace.get(name) is function and not definitions.is_in_progress(function):
            definitions.want(name, function)
            return self._refer_to(function)
        reduced, used, submodules = reduce_function_without_globals(self, function, _script_function)
        for name in global_names(function.__code__):
            if name in used or name in _sent_names:
                definitions.want(name, used.get(name, _DELETED))
        # These follow what the caller happens to have imported, so they stay out of the digest.
        definitions.want_imports(submodules)
        definitions.codes.append(function.__code__)
        return reduced


class _DefinitionPickler(_CallerPickler):
    """Pickles a definition. An object in it that is also a global becomes a reference, so the two stay one object."""

    __slots__ = ("_apart",)  # read for every object

    def __init__(self, definitions: Definitions, group: list[object]) -> None:
        super().__init__(definitions)
        self._apart: Container[int] = definitions.global_names  # the ids of objects that may travel on their own
        # An entry travels as it did last time, inside or apart, even if a loop's variable has since come or gone.
        self._before = [identity for member in group if (identity := identities.known_identity(member))]
        were_apart = {key for identity in self._before for key in identity.parts if key in identities.known_ids}
        if were_apart:
            self._apart = were_apart.union(definitions.global_names)

    def reduce_memmap(self, array: Any) -> Any:
        return reduce_to_file(array)

    def reduce_array(self, array: Any) -> Any:
        reduced = NotImplemented if array.base is None else reduce_to_file(array)
        return super().reduce_array(array) if reduced is NotImplemented else reduced

    def persistent_id(self, value: Any) -> Any:
        # Unlike `reducer_override`, this is asked about dicts and lists too.
        if type(value) in _WITHOUT_IDENTITY or id(value) not in self._apart:
            return None
        if isinstance(value, _FOUND_BY_NAME):
            return None
        definitions = self._definitions
        if definitions.is_in_progress(value):
            definitions.join_cycle(value)
            return None
        key = id(value)
        is_apart = key in identities.known_ids or definitions.is_defined(value) or definitions.is_wanted(value)
        return self._refer_to(value) if is_apart or not any(key in each.inside for each in self._before) else None


@dataclass(slots=True)
class Copy:
    """A map's item, pickled ahead of time. `Definitions.pickle` returns that pickle, or raises what pickling did."""

    pickled: Pickled | Exception
    prelude: Prelude | None  # the definitions that no earlier item has needed
    classes: list[type]  # see `Definitions.classes`


class Copies:
    """The items of a map, copied now so that they can be sent later. They are read once, in order."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._definitions = Definitions()
        items = list(items)
        if not identities.are_atoms(items):
            stream = pickle_builtin(items)
            items = list(map(self._copy, items)) if stream is None else pickle.loads(stream)
        self._items = deque(items)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        while self._items:
            yield self._items.popleft()

    def _copy(self, item: Any) -> Any:
        kind, definitions = type(item), self._definitions
        if kind in ATOMS:
            return item
        if kind is np.ndarray and not item.dtype.hasobject:
            require_memory(item.nbytes)
            return item.copy("A")
        try:
            pickled = definitions.pickle(item).detached()
        except Exception as error:
            return Copy(error, None, [])
        if (prelude := definitions.take_prelude()) is not None:
            prelude.definitions[:] = [each._replace(pickled=each.pickled.detached()) for each in prelude.definitions]
        return Copy(pickled, prelude, definitions.classes)


class _Reduced:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def code_key(code: CodeType) -> CodeKey:
    return code.co_qualname, code.co_firstlineno, code.co_filename


def code_keys(codes: list[CodeType]) -> frozenset[CodeKey]:
    """The keys of these functions, and of those nested in them."""
    codes = list(codes)
    for code in codes:
        codes += [each for each in code.co_consts if type(each) is CodeType]
    return frozenset(map(code_key, codes))


# Pickles call these in a worker.


def _script_function(code: CodeType, closure: Any) -> FunctionType:
    return FunctionType(code, main_namespace(), None, None, closure)


def _defined_value(digest: bytes) -> Any:
    return defined[digest].value


def _member(group: bytes, position: int) -> Any:
    return defined[group].value[position]

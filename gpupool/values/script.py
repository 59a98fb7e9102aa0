"""Sends the part of the caller's `__main__` that a call needs, without running the script again.

A call's function and arguments are pickled as usual, but for the script's classes and named functions. Those, and the
globals that functions use, become definitions (gpupool.values.definitions), which a prelude brings to the worker.

This file is the caller's side. gpupool.worker.namespace is the worker's, and states the rule that both keep.
"""

import pickle
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from gpupool.protocol.host import require_memory
from gpupool.reentry import LenientLock
from gpupool.values import classes, originals
from gpupool.values.definitions import Address, Collector, in_loading_order
from gpupool.values.exports import ModuleGlobal, imported_objects
from gpupool.values.modules import Whereabouts, survey
from gpupool.values.objects import ABSENT, ATOMS, are_atoms
from gpupool.values.originals import Rebindings, Version
from gpupool.values.payloads import pickle_builtin
from gpupool.values.pickling import Pickled, Pickler, reduce_to_file
from gpupool.values.wants import ScriptPickler, Wants, is_named


class Prelude(NamedTuple):
    """What a worker needs before it can run items."""

    definitions: dict[Version, tuple[Any, ...]]  # each has the fields of a `PickledDefinition`
    # For names in `__main__`: how often the script has bound each anew, its value if any, and whether it is a guess.
    bindings: dict[str, tuple[int, Address | None, bool]]
    imports: list[str]
    whereabouts: Whereabouts | None  # of the modules that the worker would not find by itself
    rebindings: Rebindings  # of all the names that were ever sent, so that a worker knows its outdated ones
    # A prelude that only serves arguments has none of the rest.
    function: Pickled | None = None
    imported_objects: list[ModuleGlobal] | None = None  # what the script has imported from the user's modules
    is_constant: bool = False  # the same prelude will come again, so a worker may keep what it has made of it


# In a worker: the definitions that it has unpickled. See gpupool.worker.replicas.
replicas: weakref.WeakValueDictionary[Version, Any] = weakref.WeakValueDictionary()
# In a worker: the globals that it has unbound, as their values were out of date. See gpupool.worker.namespace.
withdrawn: set[str] = set()

# Without this lock, two threads could each give a new object a version, and a worker would make two copies of it.
_defining = LenientLock()


class Definitions:
    """Collects what one call, one map or one recipe needs of the script."""

    def __init__(self) -> None:
        self._wants = Wants()
        self.classes = self._wants.classes
        self.collector: Collector | None = None  # many calls need none
        self._addresses: dict[int, Address] = {}  # by id; the collector keeps the objects alive
        self._unsent = Prelude({}, {}, [], None, {})
        self._has_sent_whereabouts = self._has_adopted = False
        self._located = 0  # how many of the wanted modules `_needs_whereabouts` has looked at

    def pickle(self, value: object) -> Pickled:
        """Pickles a value, and collects the definitions that it refers to for the next prelude."""
        if type(value) is Copy:
            return self._adopt(value)
        wants = self._wants
        try:
            pickled = _CallPickler(self, wants).pickle(value)
            while wants.unbound:
                _defining.run(self._bind, *wants.unbound.pop(0), False)
            while wants.unbound_guesses:
                _defining.run(self._bind, *wants.unbound_guesses.pop(0), True)
        except BaseException:
            # A later value must not rely on a definition whose globals were left out.
            self.collector = None
            for partial in (self._addresses, wants.unbound, wants.unbound_guesses, wants.names):
                partial.clear()
            raise
        finally:
            wants.is_guessing = False
        return pickled

    def address(self, value: object, name: str) -> Address:
        if id(value) not in self._addresses:
            self.collector = self.collector or Collector(self._wants)
            self._addresses[id(value)] = _defining.run(self.collector.define, value, name, self._unsent.definitions)
        return self._addresses[id(value)]

    def take_prelude(self, function: Pickled | None = None) -> Prelude | None:
        """The prelude of what has been collected since the last one, or None if there is nothing to send."""
        unsent = self._unsent
        has_news = unsent.definitions or unsent.bindings or self._wants.submodules or self._has_adopted
        is_needed = has_news or function is not None or self._needs_whereabouts()
        return self._take(function) if is_needed else None

    def prelude_of(self, function: object) -> Prelude:
        """The prelude of a function or a recipe, with all that it refers to."""
        return self._take(self.pickle(function))

    def _needs_whereabouts(self) -> bool:
        """Whether the worker will import a module that it has to be told how to find."""
        modules = self._wants.modules
        if self._has_sent_whereabouts or self._located == len(modules):
            return False
        self._located = len(modules)
        whereabouts = survey.whereabouts()
        names = [*modules, *(name.partition(".")[0] for name in modules)]
        return whereabouts is not None and not whereabouts.places.keys().isdisjoint(names)

    def _take(self, function: Pickled | None) -> Prelude:
        wants, unsent = self._wants, self._unsent
        imports = unsent.imports + wants.submodules
        if wants.has_exports:  # the worker must import these first, to find the objects that they share with the script
            imports += sorted(wants.modules)
        self._unsent, wants.submodules = Prelude({}, {}, [], None, {}), []
        self._has_sent_whereabouts, self._has_adopted = True, False
        definitions = unsent.definitions
        if self.collector is not None and self.collector.runs_script:
            definitions = in_loading_order(definitions)
        whereabouts = survey.whereabouts()
        imported = None if function is None else imported_objects()
        return Prelude(definitions, unsent.bindings, imports, whereabouts, originals.rebindings(), function, imported)

    def _bind(self, namespace: dict[str, Any], name: str, value: object, is_guess: bool) -> None:
        """Defines a global, and adds its name to the prelude. A guess that cannot be sent is given no value."""
        if is_guess and not self._wants.names[name]:  # the name has since been bound as a certain one
            return
        self._wants.is_guessing, address = is_guess, None
        try:
            address = None if value is ABSENT else self.address(value, name)
        except Exception as error:
            if not is_guess:
                error.add_note(f"gpupool was sending the global {name!r}, which the function refers to.")
                raise
        self._unsent.bindings[name] = originals.note_binding(namespace, name, value), address, is_guess

    def _adopt(self, copy: "Copy") -> Pickled:
        """The pickle of an item that was copied earlier. Its definitions join the next prelude."""
        if isinstance(copy.pickled, Exception):
            raise copy.pickled
        if copy.prelude is not None:
            self._unsent.definitions.update(copy.prelude.definitions)
            self._unsent.bindings.update(copy.prelude.bindings)
            self._unsent.imports.extend(copy.prelude.imports)
            self._has_adopted = True
            self.classes += copy.classes
        return copy.pickled


class _CallPickler(ScriptPickler):
    """Pickles a call's function or arguments. The script's classes and named functions become references."""

    def __init__(self, definitions: Definitions, wants: Wants) -> None:
        super().__init__(wants)
        self._definitions = definitions

    def reduce_array(self, array: Any) -> Any:
        return Pickler.reduce_array(self, array)

    def reduce_memmap(self, array: Any) -> Any:
        return reduce_to_file(array) if array.flags.writeable else NotImplemented

    def reduce_copied_class(self, cls: type) -> Any:
        self._definitions.address(cls, cls.__qualname__)
        return classes.by_id, (classes.id_of(cls), cls.__qualname__)

    def reduce_copied_function(self, function: FunctionType) -> Any:
        if not is_named(function):
            return super().reduce_copied_function(function)
        originals.note_namespace(function.__globals__)
        return _replicated, self._definitions.address(function, function.__qualname__)


@dataclass(slots=True)
class Copy:
    """A map's item, pickled ahead of time. `Definitions.pickle` returns that pickle, or raises what pickling did."""

    pickled: Pickled | Exception
    prelude: Prelude | None  # the definitions that no earlier item has needed
    classes: list[Any]  # see `Wants.classes`


class Copies:
    """The items of a map, copied at once so that later changes do not reach them. They are read once, in order."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._definitions = Definitions()
        items = list(items)
        if not are_atoms(items):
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
        prelude = definitions.take_prelude()
        if prelude is not None:
            for version, (stream, buffers, *details) in prelude.definitions.items():
                prelude.definitions[version] = *Pickled(stream, buffers).detached(), *details
        return Copy(pickled, prelude, definitions.classes)


def _replicated(version: Version, part: int | None) -> Any:
    return replicas[version].part(part)

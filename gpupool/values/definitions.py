"""Cuts the script's objects into definitions. A definition is one object, pickled by itself and given a version.

A worker unpickles each version once and keeps it, with whatever tasks do to it.

1. Each global is a definition, even one that is found inside another global. So is each class.
2. Any other object is a *part* of the first definition that ever held it, which is its *owner*. Other definitions refer
   to the part, and so share it in the worker. The insides of a DataFrame are not parts: see `objects.is_opaque`.
3. A class, and a global that is a dict or a plain object, is *keyed*. The object is pickled empty, and its *entries*
   (its keys or attributes) are a second definition. Each part of an entry has a version of its own, which lasts until
   the caller changes that entry, or another entry that shares an object with it.
4. A definition gets a new version when its pickle changes, or when an object that it refers to gets a new version.
   A reference to a class is the exception, because a worker has one class object for all the versions of a class.
5. All the versions of one object have the same *lineage*.

A keyed object's entries are pickled after the pickle that led to the object. So references form cycles only through
keyed objects, and a worker can always unpickle a definition's needs before the definition.
"""

import pickle
import weakref
from collections import OrderedDict, defaultdict
from contextlib import suppress
from itertools import compress
from operator import getitem, itemgetter
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from gpupool.values import classes, objects, originals
from gpupool.values.exports import export_of, workers_own
from gpupool.values.marks import Marker
from gpupool.values.modules import MAIN_NAMES, is_library
from gpupool.values.objects import ATOMS, has_state, is_constant
from gpupool.values.originals import Layout, Marked, Original, OriginalEntries, Record, Sent, Version, owner_of, owners
from gpupool.values.pickling import Pickled, Reduced
from gpupool.values.wants import ScriptPickler, Wants

Address = tuple[Version, int | None]  # a definition, and the number of one of its parts, or None for the whole
_Place = tuple[Record, int | None]  # an address whose definition has no version yet

# The commonest types, for which `has_state` need not be called.
_NEVER_SHARED = ATOMS | {tuple, frozenset}
_ALWAYS_SHARED = {dict, list, bytearray}
# The methods that unpickling an instance may call.
_FILLING_HOOKS = {"__getattr__", "__hash__", "__new__", "__setattr__", "__setitem__", "append", "extend"}
_UNPICKLING_HOOKS = objects.PICKLE_HOOKS | _FILLING_HOOKS
_DESCRIPTIONS = {"__annotations__", "__dataclass_fields__", "__dataclass_params__"}  # they never hold an instance


class PickledDefinition(NamedTuple):
    """One version of an object. It travels as a plain tuple, which is much quicker to pickle."""

    stream: bytes
    buffers: list[Any]
    needs: list[Address]  # the pickle refers to these by position. A keyed object's last need is its entries.
    part_versions: bytes  # a pickle of `Sent.part_versions`
    lineage: object  # None for an object that cannot change
    kind: str  # see `Record.kind`
    name: str  # for errors
    export: tuple[Any, ...] | None  # the fields of an `Export`, if the script has imported the object
    runs_script: bool  # unpickling it may run the script's code, such as a `__setstate__`
    is_guessed: bool  # the call may not need the object, so a failure to unpickle it is ignored


class _Draft:
    """A definition as one call has pickled it."""

    runs_script = False
    has_state = True  # a definition with no state has its digest as its version, which is the same in every process

    def __init__(self, record: Record, subject: Any, pickled: Pickled) -> None:
        self.record, self.subject, self.pickled, self.digest = record, subject, pickled, pickled.digest()
        self.sent = record.sent
        self.version = self.sent.version
        self.places: dict[int, _Place] = {}  # the objects that the pickle refers to, by id
        self.parts: dict[int, int] = {}  # see `Layout.parts`
        self.held: object = record.value  # keeps the object and its parts alive, so that no id is reused


class _Restart(BaseException):
    """Makes `Collector.define` start again, because one of the objects must be pickled in another way."""


class _Cycle(BaseException):
    """Abandons the pickle of a part's owner, because the owner refers to the unfinished pickle that met the part."""


class Collector:
    """Makes the definitions of one call, one map or one recipe."""

    def __init__(self, wants: Wants) -> None:
        self.wants = wants
        self.global_names = originals.names_by_id()
        self.drafts: dict[Record, _Draft] = {}
        self.runs_script = False  # see `PickledDefinition.runs_script`
        self._fresh: list[_Draft] = []  # those that have no version yet
        self._open: dict[Record, int] = {}  # the unfinished pickles, each with its depth of nesting
        self._asking = 0  # how many unfinished pickles are waiting for `_part_of`

    def define(self, value: object, name: str, definitions: dict[Version, tuple[Any, ...]]) -> Address:
        """Adds to `definitions` those that an object needs, and returns where a worker will find its copy."""
        try:
            record, part = self._place(value, name)
            for draft in self._fresh:  # the list grows during the loop
                self._add_entries(draft)
            self._give_versions()
            for draft in self._fresh:
                definitions[draft.version] = self._publish(draft)
                del draft.pickled  # it may be large, and a map keeps its drafts
        except BaseException as error:
            self._discard_from(0)
            if not isinstance(error, _Restart):
                raise
            return self.define(value, name, definitions)
        self._fresh.clear()
        return self.drafts[record].version, part

    # Where an object lies

    def place_apart(self, value: object, stands_alone: bool) -> _Place | None:
        """The place of an object that a pickler has met, or None if the pickler must copy the object itself."""
        owner = owner_of(value)
        if owner in self._open:
            if self._open[owner] < self._asking:
                raise _Cycle
            return None
        return self._place(value, "") if stands_alone else self._known_place(value)

    def _place(self, value: object, name: str) -> _Place:
        """The place of an object. An object with no owner becomes a definition."""
        if is_constant(value):
            return self._draft(Original(value, name)).record, None
        while (place := self._known_place(value)) is None:
            self._draft(self._new_original(value, name))
        return place

    def _known_place(self, value: object) -> _Place | None:
        while (owner := owner_of(value)) is not None:
            if owner.value is value:
                self._draft(owner)
                if owner_of(value) is owner:  # false if the object is in a cycle that another definition has taken
                    return owner, None
            elif (part := self._part_of(owner, value)) is not None:
                return owner, part
        return None

    def _part_of(self, owner: Record, value: object) -> int | None:
        """Pickles the object's recorded owner, and returns the object's number there.

        It returns None, and corrects the record, if the owner cannot be pickled or no longer holds the object.
        """
        made, outer = len(self._fresh), self._asking
        self._asking = len(self._open)
        try:
            return self._draft(owner).parts[id(value)]
        except (Exception, _Cycle):
            owner.release([id(value)] if owner in self.drafts else [id(value), *owner.layout.parts])
            self._discard_from(made)
            return None
        finally:
            self._asking = outer

    def _discard_from(self, position: int) -> None:
        while len(self._fresh) > position:
            self.drafts.pop(self._fresh.pop().record, None)

    def _new_original(self, value: Any, name: str) -> Original:
        """Decides once how an object travels, so that giving it another name later is not a change."""
        original = Original(value, self.global_names.get(id(value), name))
        if id(value) in self.global_names:
            export = export_of(original.name, value)
            if export is not None and not export.is_workers_own:
                export = export._replace(first_mark=Marker().mark(value))
            original.export = export
            original.keep_while_global()
        if isinstance(value, type) and has_state(value):
            original.name = original.name or value.__qualname__
            original.lineage, original.is_class = classes.id_of(value), True
        with suppress(TypeError):  # the object cannot be sent, and pickling it will raise that error
            original.entries = OriginalEntries(original) if objects.is_keyed(value) else None
        original.claim([id(value)])
        return original

    # Pickles

    def _draft(self, record: Record) -> _Draft:
        if record not in self.drafts:
            self._open[record] = len(self._open)
            try:
                self._fresh.append(self._pickle(record))
            except Exception as error:
                raise _after_failure(record, error)  # noqa: B904 (it is usually the same error)
            finally:
                self._open.pop(record, None)
            self.drafts[record] = self._fresh[-1]
        return self.drafts[record]

    def _add_entries(self, draft: _Draft) -> None:
        entries = draft.record.entries
        if entries is not None:
            draft.places[id(entries)] = self._draft(entries).record, None

    def _pickle(self, record: Record) -> _Draft:
        value, export = record.value, record.export
        self.wants.has_exports |= export is not None
        is_workers_own = export is not None and export.is_workers_own
        subject: Any
        contents: Any
        if isinstance(record, OriginalEntries):
            contents, serials = record.read()
            subject = contents, serials
        elif is_workers_own:
            self.wants.module(export.home[0])
            record.entries = None
            subject = contents = Reduced(workers_own, (export.home, type(value).__qualname__))
        else:
            subject = contents = _empty(value) if record.entries else value
        if objects.is_flat(contents):  # plain pickle is quicker, as it calls no hook for each item
            draft = _Draft(record, subject, Pickled(pickle.dumps(subject, 5), ()))
        else:
            draft = self._pickle_with_references(record, subject)
        draft.has_state = not is_workers_own and bool(draft.parts or draft.places or has_state(value))
        return draft

    def _pickle_with_references(self, record: Record, subject: Any) -> _Draft:
        while True:
            made = len(self._fresh)
            pickler = _DefinitionPickler(self, record)
            draft = _Draft(record, subject, pickler.pickle(subject))
            # A definition that was made meanwhile may own an object that this pickle has copied. If so, pickle again.
            taken = {key for other in self._fresh[made:] for key in other.parts}
            if not taken or taken.isdisjoint(map(id, pickler.found)):
                break
        draft.places, draft.held = pickler.places, (draft.held, pickler.found)
        # Unpickling a keyed instance runs none of its methods, but unpickling a set that holds it calls `__hash__`.
        kinds = pickler.script_classes | {type(need.value) for need, _ in draft.places.values()}
        draft.runs_script = any(map(_has_unpickling_hooks, kinds))
        if record.entries is None:
            draft.parts = pickler.claim_parts(draft)
        elif id(record.value) in map(id, pickler.found) and not record.is_class:
            # A defaultdict whose factory refers back to it cannot be made empty first, so it travels whole.
            record.entries = None
            raise _Restart
        return draft

    # Versions

    def _give_versions(self) -> None:
        """Applies rule 4 to the fresh drafts."""
        holders = defaultdict(list)  # for each draft, the drafts that refer to it
        for draft in self._fresh:
            if not draft.has_state:
                draft.version = int.from_bytes(draft.digest)
            for need, _ in draft.places.values():
                if not need.is_class:
                    holders[self.drafts[need]].append(draft)
        suspects = objects.reached_from(filter(self._has_changed, self._fresh), holders.__getitem__)
        # Keyed objects may lie on cycles, where no order would do. So each one that may have changed counts as changed.
        for draft in suspects:
            if draft.record.entries is not None or isinstance(draft.record, OriginalEntries):
                draft.version = originals.new_version()
        for draft in filter(suspects.__contains__, self._fresh):  # these come after the drafts that they refer to
            if draft.version == draft.sent.version and self._has_changed(draft):
                draft.version = originals.new_version()
            if draft.version != draft.sent.version:
                parts, needs = self._part_versions(draft), self._need_versions(draft)
                is_first = not draft.sent.version
                draft.sent = Sent(draft.version, draft.digest, needs, parts, pickle.dumps(parts), is_first)

    def _has_changed(self, draft: _Draft) -> bool:
        return draft.digest != draft.sent.digest or self._need_versions(draft) != draft.sent.need_versions

    def _need_versions(self, draft: _Draft) -> list[object]:
        """See `Sent.need_versions`."""
        versions = []
        for need, part in draft.places.values():
            owner = self.drafts[need]
            if need.is_class:
                versions.append(need.lineage)
            else:
                versions.append(owner.sent.part_versions.get(part) or (owner.version, part))
        return versions

    def _part_versions(self, draft: _Draft) -> dict[int, Version]:
        """Applies rule 3, and returns `Sent.part_versions`."""
        record = draft.record
        if not isinstance(record, OriginalEntries) or not draft.parts:
            record.marked = Record.marked
            return dict.fromkeys(draft.parts.values(), 0)
        entries, _ = draft.subject
        stand_ins: dict[int, object] = {key: key for key in record.library_ids}
        stand_ins.update(zip(draft.places, self._need_versions(draft), strict=True))
        marker = Marker(stand_ins.get, draft.parts)
        marks = list(map(marker.mark_in_place, objects.changeable_items(entries)))
        # A part that the marker has not met was made only to be pickled, and belongs to no entry.
        positions = {key: marker.holders[key] for key in draft.parts if key in marker.holders}
        for key, position in positions.items():  # ids count too, as an equal object in another's place is a change
            marks[position] = hash((marks[position], key.to_bytes(8)))
        former = record.marked
        edited = [position for position, mark in enumerate(marks) if mark not in former.marks]
        changed = objects.reached_from(edited, marker.sharers.__getitem__)
        kept = {key: former.versions[key] for key, position in positions.items() if position not in changed}
        versions = {key: kept.get(key) or originals.new_version() for key in draft.parts}
        record.marked = Marked(set(marks), versions)
        return dict(zip(draft.parts.values(), versions.values(), strict=True))

    def _publish(self, draft: _Draft) -> tuple[Any, ...]:
        """Records that a draft is being sent, and returns the fields of its `PickledDefinition`."""
        record = draft.record
        if record.sent is not draft.sent:
            record.holds = [need for need, part in draft.places.values() if part is None]
            record.sent = draft.sent
        needs = [(self.drafts[need].version, part) for need, part in draft.places.values()]
        lineage = record.lineage if draft.has_state else None
        export = record.original.export if draft.has_state else None
        if export is not None:
            export = tuple(export._replace(is_changed=not draft.sent.is_first))
        self.runs_script |= draft.runs_script
        about = lineage, record.kind, record.name, export, draft.runs_script, self.wants.is_guessing
        return *draft.pickled, needs, draft.sent.pickled_part_versions, *about


def in_loading_order(definitions: dict[Version, tuple[Any, ...]]) -> dict[Version, tuple[Any, ...]]:
    """Moves to the end the definitions whose unpickling runs the script's code, so that the code finds its globals.

    Those are sorted as the script has defined them, because the globals that made an object come before it there.
    """
    named = {version: PickledDefinition(*fields) for version, fields in definitions.items()}
    holders = defaultdict(list)
    for version, definition in named.items():
        for need, _ in definition.needs:
            holders[need].append(version)
    late = objects.reached_from([version for version in named if named[version].runs_script], holders.__getitem__)
    positions = {name: position for position, name in enumerate(originals.main_namespace().copy())}
    ranks = {version: positions.get(named[version].name, len(positions)) for version in late}
    return {version: definitions[version] for version in sorted(named, key=lambda version: ranks.get(version, -1))}


class _DefinitionPickler(ScriptPickler):
    """Pickles one definition. An object that lies in another definition becomes a reference to it."""

    __slots__ = ("_mine", "_newcomers", "_references", "found")  # read for every object

    def __init__(self, collector: Collector, record: Record) -> None:
        super().__init__(collector.wants)
        self._collector, self._record = collector, record
        # An empty class may bring copies of its methods, which its entries then come to own. It must go on copying
        # them, or its pickle would change, and an unchanged class would get a new version.
        self._mine = weakref.ref(record.entries if record.is_class and record.entries else record)
        self.found: list[object] = []  # each copied object that could be shared, once for each time it is met
        self.places: dict[int, _Place] = {}  # see `_Draft.places`
        self._references: dict[int, int | None] = {}  # what `persistent_id` has returned, by id
        self._newcomers: set[int] = set()  # the ids of the found objects that this definition did not own before
        # The opaque objects that are being pickled, and any arrays of the user's objects inside them. Innermost last.
        self._enclosing: list[object] = []

    def persistent_id(self, value: Any) -> int | None:
        """An object's position among the needs, or None to copy it. Unlike `reducer_override`, it sees lists too."""
        if type(value) in _NEVER_SHARED:
            return None
        key = id(value)
        owner = owners.get(key)
        if owner is not self._mine and key not in self._newcomers:
            if key in self._references:
                return self._references[key]
            if type(value) not in _ALWAYS_SHARED and not has_state(value):
                return self._references.setdefault(key, None)  # the memo keeps the object alive, so its id is safe
            if self._enclosing and self._is_hidden(value):
                return None
            stands_alone = key in self._collector.global_names or (callable(value) and self._is_of_a_class(value))
            if (stands_alone or owner is not None) and key not in self._record.library_ids:
                place = self._collector.place_apart(value, stands_alone)
                if place is not None:
                    self._references[key], self.places[key] = len(self.places), place
                    return self._references[key]
            self._newcomers.add(key)
        self.found.append(value)
        return None

    def _is_hidden(self, value: object) -> bool:
        """Whether a value belongs to the insides of the opaque object that is being pickled."""
        is_data = not callable(value) and is_library(type(value).__module__)
        return is_data and objects.is_opaque(type(self._enclosing[-1]))

    def _is_of_a_class(self, value: object) -> bool:
        """Whether a value is a class or a method. A method must not become a part of an instance that holds it."""
        if type(value) is not FunctionType or isinstance(self._record.value, type):
            return isinstance(value, type)
        parent = value.__qualname__.rpartition(".")[0]
        return bool(parent) and not parent.endswith("<locals>")

    def reduce_instance(self, value: Any) -> Any:
        kind: Any = type(value)
        enclosing = self._enclosing
        shows_objects = enclosing and issubclass(kind, np.ndarray) and value.dtype.hasobject
        if (objects.is_opaque(kind) or shows_objects) and not (enclosing and enclosing[-1] is value):
            enclosing.append(value)  # pickle has no hook for the end of an object, so an `_End` follows it
            return getitem, ((value, _End(enclosing)), 0)
        if kind.__module__ in MAIN_NAMES and kind.__new__ is not object.__new__ and objects.is_keyed(value):
            return object.__new__, (kind,), vars(value)  # its own `__new__` may return another instance
        return super().reduce_instance(value)

    def reduce_copied_class(self, cls: type) -> Any:
        if cls is not self._record.value:  # the class's own pickle is unfinished, and has led back to the class
            return classes.reduce_by_value(cls)
        self._wants.classes += cls, self._record
        if originals.main_namespace().get(cls.__qualname__) is cls:
            self._wants.name(originals.main_namespace(), cls.__qualname__)
        return classes.reduce_by_value(cls, only=_needed_by_instances(cls))

    def claim_parts(self, draft: _Draft) -> dict[int, int]:
        """Makes the found objects parts of this definition, and returns `Layout.parts`.

        The last layout is reused if the pickle and the parts are the same, as finding parts is slow.
        """
        record, layout = self._record, self._record.layout
        ids = list(map(id, self.found))
        is_same = layout.digest == draft.digest and list(compress(ids, layout.is_part)) == layout.ids
        if not is_same or not layout.parts.keys().isdisjoint(self._newcomers):
            record.release(layout.parts)
            parts = self._find_parts(draft, dict(zip(ids, self.found, strict=True)))
            is_part = bytes(map(parts.__contains__, ids))
            record.layout = layout = Layout(draft.digest, is_part, list(compress(ids, is_part)), parts)
        return layout.parts

    def _find_parts(self, draft: _Draft, found: dict[int, object]) -> dict[int, int]:
        """Finds the parts. A library's own objects are not parts, nor are those that were made only to be pickled."""
        is_entries = isinstance(self._record, OriginalEntries)
        memo = self.memo.copy()
        numbers = dict(zip(memo, map(itemgetter(0), memo.values()), strict=True))
        # Temporary objects are known by their reference counts, so only `found` may hold them from here on.
        memo.clear()
        self.found.clear()
        self.start_again()
        kinds: set[Any] = set(map(type, found.values()))
        library_ids = set().union(*(found.keys() & objects.library_objects(kind).keys() for kind in kinds))
        self._record.library_ids = library_ids
        for whole in draft.subject if is_entries else [draft.subject]:
            found.pop(id(whole), None)
        for key in list(found):  # a holder comes first, so deleting it uncovers the temporaries inside
            if objects.is_held_only_by(found, key) or key in library_ids or isinstance(found[key], type):
                del found[key]
        self._record.claim(found)
        self.found += found.values()
        if is_entries:  # a worker compares entries by identity, so it must keep an unchanged tuple too
            entries, _ = draft.subject
            found |= dict.fromkeys(map(id, objects.changeable_items(entries)))
        return {key: numbers[key] for key in found if key in numbers}


class _End(NamedTuple):
    """Follows an opaque object in a pickle. Pickling it takes that object off the stack."""

    stack: list[object]

    def __reduce__(self) -> tuple[Any, ...]:
        self.stack.pop()
        return tuple, ()


def _after_failure(record: Record, error: Exception) -> BaseException:
    """What to raise when an object cannot be pickled. For an imported object, workers will use their module's own."""
    original = record.original
    if original.export is not None:
        original.export = original.export._replace(is_workers_own=True)
        return _Restart()
    if isinstance(record.value, type | FunctionType):
        error.add_note(f"gpupool was sending {record.value.__qualname__}, which is defined in the script.")
    return error


def _needed_by_instances(cls: type) -> set[str]:
    """The attributes that must come with the empty class, before its entries.

    If an attribute may hold an instance, unpickling that instance may need the class's methods and constants.
    `__new__` often looks up the class's instances, so it comes early only if pickle passes arguments to it.
    """
    attributes = classes.attributes(cls)
    data = {name for name, each in attributes.items() if name not in _DESCRIPTIONS and objects.is_data(each)}
    if all(objects.is_flat(attributes[name]) for name in data):
        return set()
    takes_arguments = hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__")
    return attributes.keys() - data - (set() if takes_arguments else {"__new__"})


def _has_unpickling_hooks(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base.__module__ in MAIN_NAMES)
    return any(vars(base)[name] for base in bases for name in vars(base).keys() & _UNPICKLING_HOOKS)


def _empty(value: Any) -> object:
    """What is pickled of a keyed object: a class itself, or else the arguments of `KeyedReplica.take_object`."""
    kind = type(value)
    if kind is defaultdict:
        return kind, (("default_factory", value.default_factory),)
    if kind is OrderedDict:
        return kind, tuple(vars(value).items())
    return value if isinstance(value, type) else () if kind is dict else (kind,)

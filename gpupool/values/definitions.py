"""Cuts the script's objects into definitions: pickles that a worker keeps for as long as their versions last.

1. Each global is a definition, even one that is found inside another. So is each class.
2. Any other object is a *part* of the first definition that ever held it. Others refer to it there, and so share it.
3. A definition gets a new version when its pickle changes, or the version of one that it refers to. A class is the
   exception: a worker changes it in place, so what refers to it stays as it is.
4. A class, and a global that is a dict or a plain object, is *keyed*. It is pickled empty, and its entries are a second
   definition. Their parts have tokens, which outlast versions until that entry changes, or one that it shares with.

Entries are pickled after the pickle that has led to them. So references form circles only through keyed objects, and a
worker can always unpickle what a definition refers to first.
"""

import pickle
import weakref
from collections import OrderedDict, defaultdict
from contextlib import suppress
from itertools import compress
from operator import itemgetter
from types import FunctionType
from typing import Any, NamedTuple

from gpupool.values import classes, objects, originals
from gpupool.values.exports import ModuleGlobal, export_of, workers_own
from gpupool.values.marks import Marker
from gpupool.values.objects import ATOMS, has_state, is_constant
from gpupool.values.originals import Entries, Layout, Original, Sent, Version, owner_of, owners
from gpupool.values.pickling import Pickled, Reduced
from gpupool.values.wants import ScriptPickler, Wants

Address = tuple[Version, int | None]  # a definition, and the number of one of its parts, or None for the whole
_Place = tuple[Original, int | None]

# The commonest types, for which `has_state` need not be asked.
_NEVER_SHARED, _ALWAYS_SHARED = ATOMS | {tuple, frozenset}, {dict, list, bytearray}
_FOR_UNPICKLING = {"__dataclass_fields__", "__eq__", "__hash__", "__new__", "__setstate__"}


class Definition(NamedTuple):
    """One version of an object. It travels as a plain tuple, which is much quicker to pickle."""

    stream: bytes
    buffers: list[Any]
    needs: list[Version]  # the pickle refers to these by position. A keyed object's last is its entries.
    numbering: bytes  # a pickle of its parts' numbers in the memo, and if it is a keyed object's entries their tokens
    lineage: object  # the same for all versions; None if a copy has no state
    kind: str  # "keyed", "entries" or "whole"
    name: str  # for errors
    home: ModuleGlobal | None  # where the script has imported it from


class _Draft:
    """A definition as one call has pickled it."""

    version: Version = 0
    has_state = True  # if not, its version is its digest, and so is the same in every process

    def __init__(self, original: Original, subject: Any, pickled: Pickled) -> None:
        self.original, self.subject, self.pickled, self.digest = original, subject, pickled, pickled.digest()
        self.places: dict[int, _Place] = {}  # by id, of the objects that it refers to
        self.parts: dict[int, int] = {}  # see `Original.layout`
        self.held: object = original.value  # so that its id, and those of its parts, stay their own


class _Again(BaseException):
    """Starts an object's definitions again, as one of them must travel another way."""


class _Circle(BaseException):
    """Gives up asking a definition for one of its parts, as it needs the pickle that is asking."""


class Collector:
    """Makes the definitions of one call, one map or one recipe."""

    def __init__(self, wants: Wants) -> None:
        self.wants = wants
        self.global_names = originals.names_by_id()
        self.drafts: dict[Original, _Draft] = {}
        self._fresh: list[_Draft] = []  # those that have no version yet
        self._open: dict[Original, int] = {}  # those whose pickle is in progress, and how many lie outside each
        self._asking = 0  # how many of those are waiting to hear whether another has a part

    def define(self, value: object, name: str, definitions: dict[Version, tuple[Any, ...]]) -> Address:
        """Adds to `definitions` those that an object needs, and returns where a worker will find its copy."""
        try:
            original, part = self._place(value, name)
            for draft in self._fresh:  # which grows meanwhile
                self._add_entries(draft)
            self._give_versions()
            for draft in self._fresh:
                definitions[draft.version] = self._publish(draft)
                del draft.pickled  # which may be large, and a map or an initializer keeps its drafts
        except BaseException as error:
            self._discard_from(0)
            if not isinstance(error, _Again):
                raise
            return self.define(value, name, definitions)
        self._fresh.clear()
        return self.drafts[original].version, part

    # Where an object lies

    def place_apart(self, value: object) -> _Place | None:
        """The place of an object that a pickle has come to, or None if it belongs in that pickle."""
        if (owner := owner_of(value)) in self._open:
            if self._open[owner] < self._asking:
                raise _Circle
            return None
        is_apart = id(value) in self.global_names or isinstance(value, type)
        return self._place(value, "") if is_apart else self._known_place(value)

    def _place(self, value: object, name: str) -> _Place:
        """The place of an object, which becomes a definition if it lies in none."""
        if is_constant(value):
            return self._draft(Original(value, name)).original, None
        while (place := self._known_place(value)) is None:
            self._draft(self._new_original(value, name))
        return place

    def _known_place(self, value: object) -> _Place | None:
        while (owner := owner_of(value)) is not None:
            if owner.value is value:
                self._draft(owner)
                if owner_of(value) is owner:  # or else it lies in a circle, which another definition has taken whole
                    return owner, None
            elif (part := self._part_of(owner, value)) is not None:
                return owner, part
        return None

    def _part_of(self, owner: Original, value: object) -> int | None:
        """The number of an object in its last owner. That may have lost it, or have had another with the same id."""
        made, outer, self._asking = len(self._fresh), self._asking, len(self._open)
        try:
            return self._draft(owner).parts[id(value)]
        except (Exception, _Circle):
            owner.release([id(value)] if owner in self.drafts else [id(value), *owner.layout.parts])
            self._discard_from(made)
            return None
        finally:
            self._asking = outer

    def _discard_from(self, position: int) -> None:
        while len(self._fresh) > position:
            self.drafts.pop(self._fresh.pop().original, None)

    def _new_original(self, value: Any, name: str) -> Original:
        """Settles how an object travels, for as long as it is known. So a loop's variable changes nothing."""
        original = Original(value, self.global_names.get(id(value), name))
        if id(value) in self.global_names:
            original.export = export_of(original.name, value)
            original.keep_while_global()
        if isinstance(value, type) and has_state(value):
            original.name = original.name or value.__qualname__
            original.lineage, original.is_class = classes.id_of(value), True
        with suppress(TypeError):  # it cannot be sent, as pickling it will say
            original.entries = Entries(original) if objects.is_keyed(value) else None
        original.claim([id(value)])
        return original

    # Pickles

    def _draft(self, original: Original) -> _Draft:
        if original not in self.drafts:
            self._open[original] = len(self._open)
            try:
                self._fresh.append(self._pickle(original))
            except Exception as error:
                raise _after_failure(original, error)  # noqa: B904 (it is mostly the same error)
            finally:
                self._open.pop(original, None)
            self.drafts[original] = self._fresh[-1]
        return self.drafts[original]

    def _add_entries(self, draft: _Draft) -> None:
        entries = draft.original.entries
        if entries is not None:
            draft.places[id(entries)] = self._draft(entries).original, None

    def _pickle(self, original: Original) -> _Draft:
        value, export = original.value, original.export
        self.wants.has_exports |= export is not None
        is_workers_own = export is not None and export.is_library_object
        subject: Any
        if isinstance(original, Entries):
            subject = original.read()
        elif is_workers_own:
            self.wants.module(export.home[0])
            original.entries, subject = None, Reduced(workers_own, (export.home, type(value).__qualname__))
        else:
            subject = _empty(value) if original.entries else value
        if objects.is_flat(subject[0] if isinstance(original, Entries) else subject):  # spares a look at each item
            draft = _Draft(original, subject, Pickled(pickle.dumps(subject, 5), ()))
        else:
            draft = self._pickle_with_references(original, subject)
        draft.has_state = not is_workers_own and bool(draft.parts or draft.places or has_state(value))
        return draft

    def _pickle_with_references(self, original: Original, subject: Any) -> _Draft:
        while True:
            made = len(self._fresh)
            pickler = _DefinitionPickler(self, original)
            draft = _Draft(original, subject, pickler.pickle(subject))
            # A definition that was made on the way may have taken an object that this pickle had copied already.
            taken = {key for other in self._fresh[made:] for key in other.parts}
            if not taken or taken.isdisjoint(map(id, pickler.found)):
                break
        draft.places, draft.held = pickler.places, (draft.held, pickler.found)
        if original.entries is None:
            draft.parts = pickler.claim_parts(draft)
        elif id(original.value) in map(id, pickler.found) and not original.is_class:  # its default factory holds it
            original.entries = None
            raise _Again
        return draft

    # Versions

    def _give_versions(self) -> None:
        holders = defaultdict(list)
        for draft in self._fresh:
            draft.version = draft.original.sent.version if draft.has_state else int.from_bytes(draft.digest)
            for need, _ in draft.places.values():
                if not need.is_class:
                    holders[self.drafts[need]].append(draft)
        changed = [each for each in self._fresh if each.has_state and each.original.sent[1:3] != self._state_of(each)]
        for draft in objects.reached_from(changed, holders.__getitem__):
            draft.version = originals.new_version()

    def _state_of(self, draft: _Draft) -> tuple[bytes, list[object]]:
        """All that its version stands for."""
        return draft.digest, [self._version_of(need) for need, _ in draft.places.values()]

    def _version_of(self, need: Original) -> object:
        return need.lineage if need.is_class else self.drafts[need].version

    def _publish(self, draft: _Draft) -> tuple[Any, ...]:
        original, sent = draft.original, draft.original.sent
        if draft.version != sent.version:
            tokens = self._tokens(draft, original) if isinstance(original, Entries) else None
            numbering = pickle.dumps((list(draft.parts.values()), tokens))
            original.holds = [need for need, part in draft.places.values() if part is None]
            original.sent = sent = Sent(draft.version, *self._state_of(draft), numbering)
        needs = [self.drafts[need].version for need, _ in draft.places.values()]
        lineage = original.lineage if draft.has_state else None
        home = original.export.home if original.export and draft.has_state else None
        kind = "keyed" if original.entries else "entries" if isinstance(original, Entries) else "whole"
        return *draft.pickled, needs, sent.numbering, lineage, kind, original.name, home

    def _tokens(self, draft: _Draft, entries: Entries) -> list[int]:
        """The tokens of the entries' parts. A changed entry's are new, as are those of any that it shares with."""
        if not draft.parts:
            entries.marked = Entries.marked
            return []
        stand_ins = {
            key: (isinstance(need, Entries) and need.marked[1].get(key)) or (self._version_of(need), part)
            for key, (need, part) in draft.places.items()
        }
        marker = Marker(({key: key for key in entries.library_ids} | stand_ins).get)
        marks = list(map(marker.mark_in_place, objects.changeable_items(draft.subject[0])))
        positions = {key: marker.holders.get(key, -1) for key in draft.parts}
        for key, position in positions.items():  # a new object in place of an equal one needs a new token
            marks[position] = hash((marks[position], key.to_bytes(8)))
        former_marks, tokens = entries.marked
        edited = [-1, *(n for n, mark in enumerate(marks) if mark not in former_marks)]
        changed = objects.reached_from(edited, marker.sharers.__getitem__)
        tokens = {key: originals.new_version() if n in changed else tokens[key] for key, n in positions.items()}
        entries.marked = set(marks), tokens
        return list(tokens.values())


class _DefinitionPickler(ScriptPickler):
    """Pickles one definition. An object that lies in another becomes a reference to that."""

    __slots__ = ("_mine", "_references", "_strangers", "found")  # read for every object

    def __init__(self, collector: Collector, original: Original) -> None:
        super().__init__(collector.wants)
        self._collector, self._original, self._mine = collector, original, weakref.ref(original)
        self.found: list[object] = []  # the objects that it has copied and that others might share, as often as met
        self.places: dict[int, _Place] = {}  # by id, those that it refers to
        self._references: dict[int, tuple[int, int | None] | None] = {}  # the same: each one's position, and its part
        self._strangers: set[int] = set()  # the ids of the found objects that it did not own before

    def persistent_id(self, value: Any) -> tuple[int, int | None] | None:
        # Unlike `reducer_override`, this is asked about dicts and lists too.
        if type(value) in _NEVER_SHARED:
            return None
        key = id(value)
        owner = owners.get(key)
        if owner is not self._mine and key not in self._strangers:
            if key in self._references:
                return self._references[key]
            if type(value) not in _ALWAYS_SHARED and not has_state(value):
                return self._references.setdefault(key, None)  # the memo keeps its id its own
            may_lie_apart = owner is not None or key in self._collector.global_names or isinstance(value, type)
            if may_lie_apart and key not in self._original.library_ids:
                place = self._collector.place_apart(value)
                if place is not None:
                    self._references[key], self.places[key] = (len(self.places), place[1]), place
                    return self._references[key]
            self._strangers.add(key)
        self.found.append(value)
        return None

    def reduce_copied_class(self, cls: type) -> Any:
        if cls is not self._original.value:  # it is in progress, and something that it needs refers back to it
            return classes.reduce_by_value(cls)
        self._wants.classes += cls, self._original
        if originals.main_namespace().get(cls.__qualname__) is cls:
            self._wants.name(originals.main_namespace(), cls.__qualname__)
        # An attribute may hold an instance, which needs these before the other attributes have arrived.
        return classes.reduce_by_value(cls, only=_FOR_UNPICKLING)

    def claim_parts(self, draft: _Draft) -> dict[int, int]:
        """Makes the objects that have been found parts of this definition, and returns their numbers."""
        original, layout, ids = self._original, self._original.layout, list(map(id, self.found))
        is_same = layout.digest == draft.digest and list(compress(ids, layout.is_part)) == layout.ids
        if not is_same or not layout.parts.keys().isdisjoint(self._strangers):
            original.release(layout.parts)
            parts = self._find_parts(draft, dict(zip(ids, self.found, strict=True)))
            is_part = bytes(map(parts.__contains__, ids))
            original.layout = layout = Layout(draft.digest, is_part, list(compress(ids, is_part)), parts)
        return layout.parts

    def _find_parts(self, draft: _Draft, found: dict[int, object]) -> dict[int, int]:
        """Leaves out a library's own objects, and those that were made only to be pickled."""
        memo = self.memo.copy()
        numbers = dict(zip(memo, map(itemgetter(0), memo.values()), strict=True))
        for holder in (memo, self.found):
            holder.clear()
        self.start_again()
        kinds: set[Any] = set(map(type, found.values()))
        library_ids = set().union(*(found.keys() & objects.library_objects(kind).keys() for kind in kinds))
        self._original.library_ids = library_ids
        viewed = {id(getattr(buffer.raw().obj, "base", None)) for buffer in draft.pickled.buffers}
        for whole in draft.subject if isinstance(self._original, Entries) else [draft.subject]:
            found.pop(id(whole), None)
        for key in list(found):  # an object comes before those that only it holds
            is_temporary = objects.is_held_only_by(found, key, others=key in viewed)
            if is_temporary or key in library_ids or isinstance(found[key], type):
                del found[key]
        self._original.claim(found)
        self.found += found.values()
        if isinstance(self._original, Entries):  # a tuple too must stay the same object for its key to be unchanged
            found |= dict.fromkeys(map(id, objects.changeable_items(draft.subject[0])))
        return {key: numbers[key] for key in found if key in numbers}


def _after_failure(original: Original, error: Exception) -> BaseException:
    """What to raise for an object that cannot be pickled. Where a module has it, a worker uses its own module's."""
    original = original.value if isinstance(original, Entries) else original
    if original.export is not None:
        original.export = original.export._replace(is_library_object=True)
        return _Again()
    if isinstance(original.value, type | FunctionType):
        error.add_note(f"gpupool was sending {original.value.__qualname__}, which is defined in the script.")
    return error


def _empty(value: Any) -> object:
    """What unpickles as a keyed object with no entries."""
    if type(value) in (defaultdict, OrderedDict):
        return Reduced(*value.__reduce__()[:3])
    if isinstance(value, type):
        return value
    return {} if type(value) is dict else Reduced(_new, (type(value),))


def _new(kind: Any) -> Any:
    return kind.__new__(kind)

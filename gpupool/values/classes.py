"""Copies the classes that travel by value, such as those of `__main__`, and keeps one identity for each.

With plain cloudpickle, an instance that comes back from a worker overwrites the methods and attributes of
the caller's own class. Here a class has an id, and only a copy is ever written to.

A copy is made as a skeleton, which has the layout of the original, and is then given its attributes. The
script's own metaclasses and `__init_subclass__` hooks do not run again, as the attributes already hold their work.
"""

import abc
import ctypes
import typing
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from itertools import count
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from gpupool import forks
from gpupool.reentry import LenientLock
from gpupool.values import hints

ClassId = tuple[int, int]  # the process that defined it, and a serial number
_Member = tuple[str, Any, tuple[Any, ...]]  # an enum member's name, its value, and the arguments of its data type

# What must be known when a class is created.
_HEADER = ("__module__", "__slots__", "__orig_bases__")
_C_LAYOUT = ("_layout_", "_pack_", "_align_", "_anonymous_", "_fields_")
_C_RECORDS = type(ctypes.Structure), type(ctypes.Union)
# What Python works out for itself.
_DERIVED = {"__dict__", "__slotnames__", "_abc_impl", "__annotate_func__", "__annotations_cache__"}
_SLOTS = (MemberDescriptorType, GetSetDescriptorType)
_ENUM_TABLES = {"_member_map_", "_member_names_", "_value2member_map_"}
_ENUM_TABLES |= {"_hashable_values_", "_unhashable_values_", "_unhashable_values_map_"}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # bits of a class's `__flags__`


# Copies whose attributes are set by `write` alone, because a worker keeps track of their versions.
versioned: weakref.WeakSet[type] = weakref.WeakSet()

# Copies are made one at a time, as making one takes the hooks off its bases for a moment.
_copying = LenientLock()
_registering: dict[ClassId, type] = {}  # a dict's `setdefault` is atomic, and a weak dictionary's is not
_serials = count()
_ids: weakref.WeakKeyDictionary[type, ClassId] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[ClassId, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakSet[type] = weakref.WeakSet()  # the classes that another process defined


def is_written_in_python(cls: type) -> bool:
    return cls.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) == _HEAP_TYPE


def is_copy(cls: type) -> bool:
    return cls in _copies


def known_id(cls: type) -> ClassId | None:
    return _ids.get(cls)


def id_of(cls: type) -> ClassId:
    """The id of a class, which gets one now if it has none."""
    class_id = _ids.get(cls) or _ids.setdefault(cls, (forks.origin, next(_serials)))
    _classes[class_id] = cls
    return class_id


def by_id(class_id: ClassId, name: str) -> type:
    cls = _classes.get(class_id)
    if cls is None:
        raise TypeError(f"the class {name} no longer exists in the process that defined it")
    return cls


def reduce_by_value(cls: type, only: Container[str] | None = None) -> tuple[Any, ...]:
    """Reduces a class with all its attributes, or with `only` those named."""
    own = vars(cls)
    needed = _HEADER + _C_LAYOUT if type(cls) in _C_RECORDS else _HEADER
    header = {name: own[name] for name in needed if name in own} | {"__qualname__": cls.__qualname__}
    if isinstance(own.get("__dict__"), property):
        header["__dict__"] = own["__dict__"]
    bases = () if typing.is_typeddict(cls) else cls.__bases__  # its metaclass adds `dict`, and refuses to be given it
    members: Mapping[str, Any] = cls.__members__ if issubclass(cls, Enum) else {}
    member_parts = [(name, member._value_, _data_arguments(member)) for name, member in members.items()]
    # `_inverted_` is a cache.
    states = {name: {k: v for k, v in vars(member).items() if k != "_inverted_"} for name, member in members.items()}
    # The classes that have been given to an abstract class's `register`.
    virtual = [each() for each in abc._get_dump(cls)[0]] if "_abc_impl" in own else []  # type: ignore[attr-defined]
    metaclass = None if type(cls) in _C_RECORDS else type(cls)  # those cannot be imported
    arguments = id_of(cls), metaclass, cls.__name__, bases, header, member_parts
    wanted = {name: value for name, value in attributes(cls).items() if only is None or name in only}
    state = wanted, states, virtual, hints.lazy_annotations(cls)
    return _skeleton, arguments, state, None, None, _fill


def attributes(cls: type) -> dict[str, Any]:
    """The class's own attributes, without those that come with its skeleton."""
    left_out = _DERIVED.union(_ENUM_TABLES, cls.__members__) if issubclass(cls, Enum) else _DERIVED
    if type(cls) in _C_RECORDS:
        fields = (name for name, value in vars(cls).items() if type(value).__name__ == "CField")
        left_out = left_out.union(_C_LAYOUT, fields)
    return {
        name: value
        for name, value in vars(cls).items()
        if name not in left_out and not (type(value) in _SLOTS and value.__objclass__ is cls)
    }


def write(cls: type, wanted: dict[str, Any], unwanted: Iterable[str] = ()) -> None:
    """Sets and deletes a copy's attributes, without running the hooks of a metaclass that is itself a copy."""
    metaclass = _library_metaclass(type(cls))
    for name in unwanted:
        metaclass.__delattr__(cls, name)
    own = vars(cls)
    for name, value in wanted.items():
        if name not in own or own[name] is not value:
            metaclass.__setattr__(cls, name, value)


def _register_copy(cls: type, class_id: ClassId) -> type:
    """Returns the class that now has this id. If threads have each made a copy at once, that is the first one."""
    _ids[cls] = class_id
    _copies.add(cls)
    first = _registering.setdefault(class_id, cls)
    cls = _classes.setdefault(class_id, first)
    _registering.pop(class_id, None)
    return cls


def _data_arguments(member: Any) -> tuple[Any, ...]:
    """The arguments that build the `int`, `str` or other object that an enum member is. They need not be its value."""
    kind: Any = member._member_type_
    if kind.__new__ is object.__new__:
        return ()
    return tuple(kind.__getnewargs__(member) if hasattr(kind, "__getnewargs__") else kind.__reduce__(member)[1])


def _skeleton(
    class_id: ClassId,
    metaclass: type | None,
    name: str,
    bases: tuple[type, ...],
    header: dict[str, Any],
    members: list[_Member],
) -> type:
    """The class with this id. If this process has none, it gets a new class with the right layout and no attributes."""
    metaclass = metaclass or type(bases[0])

    def make() -> type:
        if (cls := _classes.get(class_id)) is not None:
            return cls
        maker = _library_metaclass(metaclass)
        namespace = maker.__prepare__(name, bases)
        scaffolding = _member_scaffolding(members) if members else {}
        for key, value in (header | scaffolding).items():
            namespace[key] = value
        with _without_subclass_hooks(bases):
            cls = maker.__new__(metaclass, name, bases, namespace)
            maker.__init__(cls, name, bases, namespace)
        if members:
            write(cls, {}, {"__init__", "__new_member__"} & vars(cls).keys())
        return _register_copy(cls, class_id)

    return _copying.run(make)


def _member_scaffolding(members: list[_Member]) -> dict[str, Any]:
    """A body that gives an enum these members, whatever arguments its own constructor takes."""
    remaining = iter(members)

    def make(cls: Any, *_: object) -> Any:
        value, arguments = next(remaining)[1:]
        member = cls._member_type_.__new__(cls, *arguments)
        member._value_ = value
        return member

    return {"__new__": make, "__init__": lambda *_: None} | {name: 0 for name, _, _ in members}


def _library_metaclass(metaclass: type) -> Any:
    """The first metaclass in this one's MRO that is not a copy."""
    return next(each for each in metaclass.__mro__ if each not in _copies and issubclass(each, type))


@contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    name = "__init_subclass__"
    hooks = {
        each: vars(each)[name] for base in bases for each in base.__mro__ if each in _copies and name in vars(each)
    }
    for each in hooks:
        write(each, {}, [name])
    try:
        yield
    finally:
        for each, hook in hooks.items():
            write(each, {name: hook})


def _fill(cls: Any, state: tuple[Any, ...]) -> None:
    """Gives a skeleton its attributes. An original that has come back to its own process is left alone."""
    own, members, virtual, annotations = state
    if cls in _copies:
        if cls not in versioned:
            write(cls, own)
        if annotations:
            write(cls, {"__annotate__": hints.annotator(annotations)})
        for name, member_state in members.items():
            vars(cls.__members__[name]).update(member_state)
        for subclass in virtual:
            abc.ABCMeta.register(cls, subclass)

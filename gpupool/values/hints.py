"""Copies type hints, which pickle would look for by name in a worker's `__main__`, or would evaluate too soon.

From Python 3.14 annotations are lazy. They are sent evaluated, with a forward reference for a name that does not exist,
such as one that is imported only under TYPE_CHECKING. If they raise any other error, they are left out.
"""

import importlib
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

MODULES = {"typing", "annotationlib"}  # those whose objects go to `reduce_hint`

_annotationlib: Any = importlib.import_module("annotationlib") if sys.version_info >= (3, 14) else None
_PREFIXES = {"TypeVar": "", "TypeVarTuple": "*", "ParamSpec": "**"}


def reduce_hint(hint: Any) -> Any:
    """Reduces one of `typing`'s objects. It returns NotImplemented for those that pickle gets right."""
    kind = type(hint)
    if _annotationlib and kind is _annotationlib.ForwardRef:  # it holds all of its module's globals
        return _forward_reference, (_text_of(hint), hint.__forward_module__)
    if kind.__name__ not in ("NewType", "TypeAliasType", *_PREFIXES) or _is_imported(hint):
        return NotImplemented
    if kind is typing.NewType:
        return kind, (hint.__name__, hint.__supertype__), vars(hint)
    if kind.__name__ in _PREFIXES:
        return _reduce_variable(hint)
    meaning: list[Any] = []
    with suppress(Exception):  # its meaning is lazy, and may raise
        meaning = [hint.__value__, hint.__type_params__]
    parameters = ", ".join(_PREFIXES[type(each).__name__] + each.__name__ for each in hint.__type_params__)
    slot: list[Any] = []  # filled once the alias exists, as its meaning may refer to it
    return _alias, (hint.__name__, parameters, slot), (slot, meaning), None, None, _fill_alias


def _reduce_variable(variable: Any) -> Any:
    kind: Any = type(variable)
    options: dict[str, Any] = {}
    for name in ("bound", "constraints", "covariant", "contravariant", "infer_variance", "default"):
        with suppress(Exception):  # each kind has only some of these, and they may be lazy
            options[name] = getattr(variable, f"__{name}__")
    if kind is typing.TypeVar and not options.get("infer_variance"):
        return NotImplemented  # cloudpickle gives it one identity in all pickles
    constraints = options.pop("constraints", ())
    return partial(kind, **options), (variable.__name__, *constraints)


def with_readable_annotations(function: FunctionType) -> FunctionType:
    """The function, or if reading its annotations fails, a twin of it that has forward references in them."""
    with suppress(Exception):
        _ = function.__annotations__
        return function
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__", "__type_params__"):
        setattr(twin, name, getattr(function, name))
    twin.__annotations__ = _evaluate(function)
    return twin


def lazy_annotations(cls: type) -> dict[str, Any]:
    """The annotations of a class, unless they are among its attributes, as they always are before Python 3.14."""
    return _evaluate(cls) if _annotationlib and "__annotations__" not in vars(cls) else {}


def annotator(annotations: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    """An `__annotate__` for a copy of a class."""

    def __annotate__(format: int, /) -> dict[str, Any]:
        is_text = format == _annotationlib.Format.STRING
        return dict(_annotationlib.annotations_to_string(annotations) if is_text else annotations)

    return __annotate__


def _evaluate(owner: object) -> dict[str, Any]:
    try:
        annotations = _annotationlib.get_annotations(owner, format=_annotationlib.Format.FORWARDREF)
    except Exception:  # as `"Node" | None` raises, which is harmless while nothing evaluates it
        return {}
    texts = {name: _text_of(each) for name, each in annotations.items() if type(each) is _annotationlib.ForwardRef}
    return dict(annotations) | texts


def _text_of(reference: Any) -> str:
    return str(getattr(reference, "__resolved_str__", reference.__forward_arg__))


def _is_imported(hint: Any) -> bool:
    module = hint.__module__
    return module not in ("__main__", "__mp_main__") and getattr(sys.modules.get(module), hint.__name__, None) is hint


def _forward_reference(text: str, module: str | None) -> Any:
    return _annotationlib.ForwardRef(text, module=module)


def _alias(name: str, parameters: str, slot: list[Any]) -> Any:
    """Makes an alias by a `type` statement, as only that gives one whose meaning is lazy."""

    def meaning() -> Any:
        if not slot:
            raise NameError(f"the type alias {name} cannot be evaluated in the script")
        value, originals = slot
        own = dict(zip(originals, namespace[name].__type_params__, strict=True))
        arguments = [own[each] for each in getattr(value, "__parameters__", ()) if each in own]
        unpacked = tuple(next(iter(each)) if type(each) is typing.TypeVarTuple else each for each in arguments)
        return value[unpacked] if unpacked else own.get(value, value) if type(value) is typing.TypeVar else value

    namespace: dict[str, Any] = {"__name__": "__main__", "_meaning": meaning}
    exec(f"type {name}{f'[{parameters}]' if parameters else ''} = _meaning()", namespace)
    return namespace[name]


def _fill_alias(_: object, state: tuple[list[Any], list[Any]]) -> None:
    state[0][:] = state[1]

"""What a resident tells callers about itself, in plain records that need no ONNX Runtime to read."""

import ast
import inspect
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from gpupool.batching.layout import Layout
from gpupool.model.interface import Signature
from gpupool.protocol.messages import BatchLimits
from gpupool.values.exceptions import printable

_LONGEST_DEFAULT = 200  # characters of a default value that a signature shows


@dataclass(frozen=True)
class Batchable:
    """How the calls of one method are batched."""

    limits: BatchLimits
    layout: Layout | None = None  # for a session's `run`, the axes of its inputs
    length: list[bytes] = field(default_factory=list)  # for a `@batched` method, what `pickle_length` gave


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's diagnosis. A finding that has a `fix` is a problem."""

    text: str
    fix: str | None = None
    is_fatal: bool = True  # or else the problem is only a warning
    symptom: str | None = None  # of a warning: a pattern for the errors that it can cause

    def explains(self, error: str) -> bool:
        return self.symptom is not None and re.search(self.symptom, error, re.IGNORECASE) is not None


class _Shown(NamedTuple):
    """Stands in a signature for an annotation or a default, whose object stays in the worker."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Manual:
    """A method's docstring and signature, as text."""

    doc: str | None = None
    # Each parameter's name, kind, default and annotation, with "" for none. None if the signature is unknown.
    parameters: list[tuple[str, int, str, str]] | None = None
    returns: str = ""

    @classmethod
    def of(cls, method: Any) -> "Manual":
        doc = inspect.getdoc(method)
        doc = doc and printable(doc)
        try:
            signature = inspect.signature(method)
            parameters = [
                (each.name, int(each.kind), _default_text(each.default), _annotation_text(each.annotation))
                for each in signature.parameters.values()
            ]
            return cls(doc, parameters, _annotation_text(signature.return_annotation))
        except Exception:  # a built-in that has no signature, or a default whose `repr` fails
            return cls(doc)

    def signature(self) -> inspect.Signature:
        empty = inspect.Parameter.empty
        if self.parameters is None:
            return inspect.signature(lambda *args, **kwargs: None)
        parameters = [
            inspect.Parameter(
                name, cast(Any, kind), default=_default(default), annotation=_Shown(annotation) if annotation else empty
            )
            for name, kind, default, annotation in self.parameters
        ]
        return inspect.Signature(parameters, return_annotation=_Shown(self.returns) if self.returns else empty)


def _annotation_text(annotation: object) -> str:
    if annotation is inspect.Parameter.empty:
        return ""
    return printable(annotation if isinstance(annotation, str) else inspect.formatannotation(annotation))


def _default_text(default: object) -> str:
    """Gives a plain default's `repr`, and any other's type, as its `repr` may be huge or may wait for a GPU."""
    if default is inspect.Parameter.empty:
        return ""
    parts = default if type(default) in (tuple, list) else [default]
    is_plain = all(each is None or type(each) in (bool, int, float, str, bytes) for each in parts)  # type: ignore[attr-defined]
    if is_plain and len(repr(default)) <= _LONGEST_DEFAULT:
        return repr(default)
    return f"<{type(default).__name__}>"


def _default(text: str) -> object:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text) if text else inspect.Parameter.empty
    return _Shown(text)


@dataclass(frozen=True)
class Description:
    """All that a handle knows of its resident without making a call."""

    type_name: str
    methods: list[str]
    signature: Signature | None = None  # of an ONNX Runtime session
    batchable: dict[str, Batchable] = field(default_factory=dict)  # by method
    manuals: dict[str, Manual] = field(default_factory=dict)  # by method
    generators: tuple[str, ...] = ()  # the methods that are generator functions
    mode_setters: tuple[str, ...] = ()  # the methods whose calls must reach every worker, such as PyTorch's `eval`

    def brief(self) -> "Description":
        """Gives the description without its manuals, which would enlarge every call that carries a handle."""
        return replace(self, manuals={})

"""Python code as text that is the same whatever its comments and layout, and whichever version of Python reads it.

Stored jobs hold digests of this text, so it must never change.
"""

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

_NOT_CODE = {"ctx", "kind", "type_comment", "type_ignores"}


def canonical(node: Any) -> str:
    """Empty fields are left out, as each version of Python adds some."""
    if isinstance(node, list):
        return f"[{','.join(map(canonical, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {"values": _joined(node.values)} if isinstance(node, ast.JoinedStr) else dict(ast.iter_fields(node))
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


def _joined(parts: list[ast.expr]) -> list[Any]:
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

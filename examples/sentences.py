"""Real English sentences that need no download: those in the docstrings of Python's standard library."""

import ast
import re
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

_PROSE = re.compile(r"[A-Z][\w ,;'()-]{25,200}\.", re.ASCII)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def read_sentences(count: int) -> list[str]:
    """Up to `count` different sentences, always in the same order."""
    return list(islice(_sentences(), count))


def _sentences() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in library.glob("*/*.py") if path.parent.name not in ("test", "site-packages")]
    seen = set()
    for path in [*sorted(library.glob("*.py")), *sorted(packages)]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, _DOCUMENTED):
                for sentence in re.split(r"(?<=\.) ", " ".join((ast.get_docstring(node) or "").split())):
                    if _PROSE.fullmatch(sentence) and sentence not in seen:
                        seen.add(sentence)
                        yield sentence

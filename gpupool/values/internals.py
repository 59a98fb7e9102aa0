"""Every use of cloudpickle's private names, and of the layout of its reductions.

cloudpickle promises none of this, so setup.cfg caps it at the minor version that the tests have run with.
"""

from collections.abc import Iterable
from types import CodeType
from typing import Any

from cloudpickle import cloudpickle


def global_names(code: CodeType) -> Iterable[str]:
    """The globals that `code`, or a function nested in it, reads, assigns or deletes."""
    return cloudpickle._extract_code_globals(code)  # type: ignore[no-any-return]


def reduce_class_by_value(cls: type) -> tuple[Any, ...]:
    return cloudpickle._dynamic_class_reduce(cls)  # type: ignore[no-any-return]

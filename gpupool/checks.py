"""Helpers for the public API: the module name of its classes, and checks whose errors name the wrong option."""

import numbers
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def public(cls: Class) -> Class:
    """Makes tracebacks and pickles name a class as users import it, wherever its code lies."""
    cls.__module__ = "gpupool"
    return cls


def whole(name: str, value: Any, least: int = 1, most: int = 2**62) -> int | None:
    """Returns the option `name` as an int within those bounds. None stays None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, not {value}")
    return int(value)


def seconds(name: str, value: Any) -> float | None:
    """Returns the option `name` as a positive float. None stays None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be more than 0 seconds, not {value}")
    return float(value)

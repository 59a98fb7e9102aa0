"""Turns an item, or what a function made of it, into a feed for an ONNX model."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from gpupool.jobs.arrow import storable_copy
from gpupool.jobs.items import own_copy
from gpupool.model.interface import NodeArg, cast_if_it_fits, element_dtype

_WORDS = {"": None, "na": None, "null": None, "true": True, "false": False}  # as tables write gaps and flags


class Feeder:
    """Makes one model's feeds. If the model's only input is a row of numbers, the columns `features` may fill it."""

    def __init__(self, inputs: list[NodeArg], features: Sequence[str]) -> None:
        self._inputs = [
            (each.name, element_dtype(each.type) if each.type.startswith("tensor(") else None, len(each.shape))
            for each in inputs
        ]
        self._names = [each.name for each in inputs]
        self._width = inputs[0].shape[1] if len(inputs) == 1 and len(inputs[0].shape) == 2 else None
        self._features = features

    def feed(self, value: Any) -> dict[str, Any]:
        """Copies `value` into a feed. Each input gets the model's dtype, and a batch axis if it lacks one."""
        if type(value) is not dict and not isinstance(value, Mapping):
            if len(self._names) != 1:
                raise TypeError(
                    f"the model takes {self._names}, so a {type(value).__name__} needs a preprocess function"
                )
            value = {self._names[0]: value}
        feed = {}
        for name, dtype, rank in self._inputs:
            given = value[name] if name in value else self._from_features(name, value)
            is_ready = type(given) is np.ndarray and given.dtype is dtype and given.ndim == rank
            feed[name] = given.copy() if is_ready else _as_input(name, given, dtype, rank)
        return feed

    def _from_features(self, name: str, value: Mapping[str, Any]) -> list[Any]:
        if self._width == len(self._features) and all(column in value for column in self._features):
            return [value[column] for column in self._features]
        has_width = isinstance(self._width, int) and self._features
        advice = f"name the {self._width} that feed it with --columns, " if has_width else ""
        raise KeyError(
            f"the model takes {name!r}, but the item has only {list(value)}: "
            f"{advice}rename a column, or return it from a preprocess function"
        )


def _as_input(name: str, value: Any, dtype: np.dtype[Any] | None, rank: int) -> Any:
    """A copy of a value as an input of this dtype and rank. The dtype is None for an input that is no tensor."""
    if dtype is None:
        return own_copy(value)
    is_foreign = hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)
    array = np.array(storable_copy(value) if is_foreign else value, order="C")
    if not dtype.hasobject and array.dtype != dtype:
        is_integer = dtype.kind in "iu"
        # One float in a list makes floats of all its integers, which rounds the large ones.
        may_be_rounded = is_integer and array.dtype.kind == "f" and isinstance(value, list | tuple)
        cast = None
        if array.dtype.kind in "OU" or may_be_rounded:
            with suppress(OverflowError):
                cast = cast_if_it_fits(np.array(_numbers(name, value, dtype), dtype if is_integer else None), dtype)
        else:
            cast = cast_if_it_fits(array, dtype)
        if cast is None:
            raise ValueError(f"input {name!r} takes {dtype}, which {value!r:.60} is not")
        array = cast
    if array.ndim == rank - 1:
        return array[None]
    return array.reshape((1,) * rank) if array.size == 1 and rank else array


def _numbers(name: str, cell: Any, dtype: np.dtype[Any]) -> Any:
    """The number in a table's cell, or the numbers in a list of cells. A gap is NaN, and an integer stays exact."""
    if isinstance(cell, np.ndarray | np.generic):
        cell = cell.tolist()
    if isinstance(cell, str):
        cell = _parse(name, cell)
    if isinstance(cell, list | tuple):
        return [_numbers(name, each, dtype) for each in cell]
    if cell is None or type(cell).__name__ == "NAType":  # the gap of pandas' nullable columns
        cell = math.nan
    if isinstance(cell, int | float | Decimal):
        if dtype.kind not in "iu":
            return float(cell)
        if math.isfinite(cell) and cell == int(cell):
            return int(cell)
    raise ValueError(f"input {name!r} takes {dtype}, which {cell!s:.60} is not")


def _parse(name: str, text: str) -> Any:
    """Parses a CSV file's cell or a line of text: a gap, a flag, a number, or a list of numbers in JSON."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (Decimal, json.loads):
        with suppress(ValueError, ArithmeticError):
            return parse(text)
    raise ValueError(
        f"input {name!r} takes numbers, not the text {text!r:.60}. Write them with a decimal point and "
        "no separators, or add a preprocess function."
    )

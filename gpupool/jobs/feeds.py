"""Turns an item, or what `preprocess` made of it, into a feed for an ONNX model."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpupool.jobs.chunks import own_copy
from gpupool.jobs.tables import stored
from gpupool.model.interface import NodeArg, cast_if_it_fits, element_dtype


class Feeder:
    def __init__(self, inputs: list[NodeArg], features: Sequence[str]) -> None:
        """Together, the columns `features` may feed a model whose only input is a row of as many numbers."""
        self._inputs = [
            (each.name, element_dtype(each.type) if each.type.startswith("tensor(") else None, len(each.shape))
            for each in inputs
        ]
        self._names = [each.name for each in inputs]
        self._width = inputs[0].shape[1] if len(inputs) == 1 and len(inputs[0].shape) == 2 else None
        self._features = features

    def feed(self, value: Any) -> dict[str, Any]:
        """A copy with the model's dtypes, and with a batch axis where it lacks one."""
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
            return [_number(name, value[column]) for column in self._features]
        has_width = isinstance(self._width, int) and self._features
        advice = f"name the {self._width} that feed it with --columns, " if has_width else ""
        raise KeyError(
            f"the model takes {name!r}, but the item has only {list(value)}: "
            f"{advice}rename a column, or return it from a preprocess function"
        )


def _number(name: str, value: Any) -> Any:
    """Of a cell of a CSV file, or a line of text. It may also be a list of numbers, in JSON."""
    if not isinstance(value, str):
        return value
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(value)
    raise ValueError(
        f"input {name!r} takes numbers, not the text {value!r:.60}. Write them with a decimal point and "
        "no separators, or add a preprocess function."
    )


def _as_input(name: str, value: Any, dtype: np.dtype[Any] | None, rank: int) -> Any:
    if dtype is None:
        return own_copy(value)
    if not dtype.hasobject:
        value = _number(name, value)
    is_foreign = hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)
    array = np.array(stored(value) if is_foreign else value, order="C")
    if not dtype.hasobject and array.dtype != dtype:
        if (cast := cast_if_it_fits(array, dtype)) is None:
            raise ValueError(f"input {name!r} takes {dtype}, which {value!r:.60} is not")
        array = cast
    return array[None] if array.ndim == rank - 1 else array.reshape((1,) * rank) if array.size == 1 and rank else array

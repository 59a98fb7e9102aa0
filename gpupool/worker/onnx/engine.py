"""Replays recorded options on ONNX Runtime's own objects."""

from typing import Any

import numpy as np

from gpupool.model.options import Options


def replay(ort: Any, recorded: Options, options: Any, kept: list[Any]) -> Any:
    """Whatever ONNX Runtime will go on pointing at is added to `kept`."""

    def convert(argument: Any) -> Any:
        if isinstance(argument, list):
            return [convert(element) for element in argument]
        if isinstance(argument, np.ndarray):
            argument = ort.OrtValue.ortvalue_from_numpy(
                np.asarray(argument, argument.dtype.newbyteorder("="), order="C")
            )
        if not isinstance(argument, str | int):
            kept.append(argument)
        return argument

    for name, value in recorded.changed().items():
        setattr(options, name, type(getattr(options, name))(value))
    for method, args in recorded.calls:
        if method != "add_provider":  # those go through the same checks as any other provider
            getattr(options, method)(*map(convert, args))
    return options

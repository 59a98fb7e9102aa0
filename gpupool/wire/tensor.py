"""`DeviceTensor`: a tensor that stays in a worker's device memory between sessions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.dtypes import element_dtype


class DeviceTensor:
    """Made by `run_on_device` and `to_device`. Any session of the same worker takes it as an input.

    No later run overwrites it. Returning it to a caller downloads it, as a NumPy array.
    """

    __slots__ = ("_is_shared", "_value")

    def __init__(self, value: Any, is_shared: bool = False) -> None:
        self._value = value  # an OrtValue
        self._is_shared = is_shared  # with another library, which may still be writing to it on its own stream

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._value.shape())

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """None for a type that NumPy lacks, such as bfloat16."""
        return element_dtype(self._value.data_type())

    @property
    def device(self) -> str:
        """One of "cpu", "cuda" and "webgpu"."""
        return str(self._value.device_name()).lower()

    def numpy(self) -> NDArray[Any]:
        """Downloads a copy."""
        array: NDArray[Any] = self._value.numpy()
        return array.copy() if self.device == "cpu" else array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceTensor cannot become an array without a copy; use DLPack")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: Any = None, **_: Any) -> Any:
        self._is_shared = True
        return self._value.__dlpack__()  # a run has finished by the time it returns, so no stream need wait

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, number = self._value.__dlpack_device__()
        return kind, number

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceTensor(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

"""ONNX Runtime's IOBinding for a session in another process: it is recorded here, and replayed as a plain run."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpupool import ort_watch
from gpupool.values.tensors import array_at, copy_to_ort_value, from_ort_value, is_bfloat16

Run = Callable[[list[str], dict[str, Any]], list[Any]]


class HostValue:
    """Stands in for an OrtValue, where ONNX Runtime is not imported or no OrtValue can hold the value."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def numpy(self) -> Any:
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._value, dtype) if copy else np.asarray(self._value, dtype)

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)


def as_ort_value(output: Any) -> Any:
    is_numeric = is_bfloat16(output) or (isinstance(output, np.ndarray) and output.dtype.kind in "fiub")
    ort = ort_watch.imported()
    return copy_to_ort_value(ort, output) if ort and is_numeric else HostValue(output)


def as_input(name: str, value: Any) -> Any:
    """Gives what an OrtValue holds now as an array, which travels faster."""
    if isinstance(value, HostValue):
        return value.numpy()
    require_host(name, value.device_name())
    return from_ort_value(value)


def numpy_dtype(element_type: Any) -> np.dtype[Any]:
    """Gives the dtype for an element type, which ONNX Runtime takes as a NumPy type or the number of an ONNX one."""
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        return tensor_dtype_to_np_dtype(element_type)
    return np.dtype(element_type)  # type: ignore[no-any-return]


def require_host(name: str, device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise ValueError(
            f"{name!r} lies in this process's {device_type} memory, which the session's worker cannot reach. Use host "
            "arrays (in optimum, pass use_io_binding=False), or move the code that binds into the worker: put it in "
            "a class, and load that with gpupool.preload or pool.load."
        )


class IOBinding:
    """Records what is bound. Inputs are read at each run, and an output with no buffer comes back on the host."""

    def __init__(self, session: object) -> None:
        self._session = session
        self._inputs: dict[str, Callable[[], Any]] = {}
        self._outputs: dict[str, NDArray[Any] | None] = {}  # each output's buffer, if it is bound to one
        self._results: dict[str, Any] = {}
        self._given: dict[str, Any] = {}  # the outputs' OrtValues. As in ONNX Runtime, later runs fill them again.

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = lambda: arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_cpu_input(name, _buffer(name, device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        require_host(name, ortvalue.device_name())
        self._inputs[name] = lambda: as_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to a buffer needs an element_type and a shape")
        else:
            self._outputs[name] = _buffer(name, device_type, element_type, shape, buffer_ptr)
        self._results.pop(name, None)
        self._given.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        if isinstance(ortvalue, HostValue):
            buffer = ortvalue.numpy()
        else:
            form = ortvalue.device_name(), ortvalue.element_type(), ortvalue.shape()
            buffer = _buffer(name, *form, ortvalue.data_ptr())
        self._outputs[name], self._given[name] = buffer, ortvalue

    def synchronize_inputs(self) -> None:
        """Does nothing, as all that is bound lies in host memory."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[Any]:
        for name, output in zip(self._outputs, self._values(), strict=True):
            if name not in self._given:
                self._given[name] = as_ort_value(output)
        return [self._given[name] for name in self._outputs]

    def get_outputs_as_ortvaluevector(self) -> NoReturn:
        raise NotImplementedError("an OrtValueVector cannot leave the session's worker; use get_outputs")

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [output.copy() if isinstance(output, np.ndarray) else output for output in self._values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()
        self._given.clear()

    def _values(self) -> list[Any]:
        for name, bound in self._outputs.items():
            if bound is None and name not in self._results:
                raise RuntimeError(f"output {name!r} has no value until run_with_iobinding has been called")
        return [self._results[name] if bound is None else bound for name, bound in self._outputs.items()]

    def _replay(self, run: Run) -> None:
        if not self._outputs:
            raise ValueError("no output is bound: call bind_output for at least one")
        outputs = run(list(self._outputs), {name: read() for name, read in self._inputs.items()})
        for (name, bound), output in zip(self._outputs.items(), outputs, strict=True):
            if bound is None:
                self._results[name] = output
            elif (bound.dtype, bound.shape) == (output.dtype, output.shape):
                bound[...] = output
            else:
                raise ValueError(
                    f"output {name!r} is {output.dtype} of shape {output.shape}, but its buffer is {bound.dtype} "
                    f"of shape {bound.shape}"
                )
            if name in self._given and not _refill(self._given[name], output):
                del self._given[name]


def _refill(value: Any, output: Any) -> bool:
    """Copies an output into an OrtValue of the same shape, and returns whether it could."""
    if not value.is_tensor() or not isinstance(output, np.ndarray) or tuple(value.shape()) != output.shape:
        return False
    buffer = value.numpy() if isinstance(value, HostValue) else array_at(value.data_ptr(), output.dtype, output.shape)
    buffer[...] = output
    return True


def _buffer(name: str, device_type: str, element_type: Any, shape: Sequence[int], address: int) -> NDArray[Any]:
    require_host(name, device_type)
    if not address and all(shape):
        raise ValueError(f"{name!r} is bound to a null pointer")
    return array_at(address, numpy_dtype(element_type), tuple(map(int, shape)))

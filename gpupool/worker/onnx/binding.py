"""Runs a session so that its outputs land where they are wanted: on the device, or in given arrays."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from gpupool.model.interface import DeviceTensor
from gpupool.values.tensors import copy_to_ort_value, from_ort_value, is_bfloat16, to_ort_value
from gpupool.worker import cuda

_DLPACK_HOSTS = (1, 3)  # plain memory, and page-locked


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub"


def has_numbers(value: object) -> TypeGuard[NDArray[Any]]:
    """Whether `value` is a numeric array with at least one element, and so can have a buffer of its own."""
    return isinstance(value, np.ndarray) and is_numeric(value) and value.size > 0


def shape_key(names: Sequence[str], feed: Mapping[str, Any]) -> Hashable | None:
    """A key that is equal for runs that can use the same buffers, or None for a run that cannot use fixed buffers."""
    repeats_a_name = len({*names, *feed}) < len(names) + len(feed)
    if repeats_a_name or not all(map(has_numbers, feed.values())):
        return None
    return tuple(names), frozenset([(name, array.shape, array.dtype) for name, array in feed.items()])


def _tensor(value: Any) -> DeviceTensor:
    return DeviceTensor(value, cuda.synchronize)


def upload(ort: Any, value: Any, device: str) -> DeviceTensor:
    """Copies an array to the device. Another library's tensor that is there already is used in place."""
    if isinstance(value, DeviceTensor):
        if value.device == device:
            return value
    elif hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _DLPACK_HOSTS:
        return DeviceTensor(ort.OrtValue.from_dlpack(value.__dlpack__()), cuda.synchronize, is_shared=True)
    array = np.asarray(value)
    if not is_numeric(array) and not is_bfloat16(array):
        raise TypeError(f"only numbers and booleans can go on a device, not {array.dtype}")
    if device == "cpu" or is_bfloat16(array):  # `ortvalue_from_numpy` would give a mere view, or refuse the type
        return _tensor(copy_to_ort_value(ort, array, device))
    return _tensor(ort.OrtValue.ortvalue_from_numpy(np.asarray(array, array.dtype.newbyteorder("="), "C"), device))


def host_copy(value: Any) -> NDArray[Any]:
    """A copy of an array, a `DeviceTensor` or an OrtValue."""
    return np.array(value if isinstance(value, np.ndarray | DeviceTensor) else from_ort_value(value))


def as_inputs(feed: Mapping[str, Any], device: str) -> dict[str, Any]:
    """The feed with each `DeviceTensor` unwrapped. One on a device that the session cannot reach is downloaded."""
    inputs = dict(feed)
    for name, value in feed.items():
        if isinstance(value, DeviceTensor):
            inputs[name] = value._finished_value() if value.device in (device, "cpu") else value.numpy()
    return inputs


def run_with_bfloat16(
    ort: Any, session: Any, names: Sequence[str], inputs: Mapping[str, Any], gives_bfloat16: bool, run_options: Any
) -> list[Any]:
    """Runs a model that takes or gives bfloat16, which ONNX Runtime passes only as OrtValues.

    ONNX Runtime returns OrtValues only if every input is one, so with `gives_bfloat16` all inputs are converted.
    """
    if not gives_bfloat16:
        feed = {name: to_ort_value(ort, value) if is_bfloat16(value) else value for name, value in inputs.items()}
        return list(session.run(names, feed, run_options))
    feed = {}
    for name, value in inputs.items():
        if is_bfloat16(value) or is_numeric(value):
            feed[name] = to_ort_value(ort, value)
        elif hasattr(value, "data_ptr"):  # an OrtValue, or the native object inside one
            feed[name] = value if isinstance(value, ort.OrtValue) else ort.OrtValue(value)
        elif value is not None:
            raise TypeError(f"ONNX Runtime gives bfloat16 only where each input is a numeric tensor, unlike {name!r}")
    outputs = session.run_with_ort_values(names, feed, run_options)
    return [np.array(from_ort_value(output)) if output.has_value() else None for output in outputs]


def run_bound(
    ort: Any, session: Any, output_names: Sequence[str], feed: Mapping[str, Any], device: str, run_options: Any
) -> list[DeviceTensor]:
    """Runs the model, and leaves its outputs on the device."""
    # A new binding each time: an old one would overwrite its last outputs, and refuse a new shape.
    binding = session.io_binding()
    kept: dict[str, Any] = {}  # the binding does not keep its inputs' arrays alive
    for name, value in as_inputs(feed, device).items():
        # An array is bound as an OrtValue, since `bind_cpu_input` knows no overridable initializer.
        kept[name] = to_ort_value(ort, value) if isinstance(value, np.ndarray) else value
        binding.bind_ortvalue_input(name, kept[name])
    for name in output_names:
        binding.bind_output(name, device)
    session.run_with_iobinding(binding, run_options)
    outputs = dict(zip(dict.fromkeys(output_names), binding.get_outputs(), strict=True))
    # Outputs keep the binding alive. Its inputs would then outlive the sessions that own their memory.
    binding.clear_binding_inputs()
    # An input that is also an output comes back as a mere view of the caller's array.
    return [upload(ort, feed[name], device) if name in feed else _tensor(outputs[name]) for name in output_names]


def run_into(
    ort: Any,
    session: Any,
    output_names: Sequence[str],
    feed: Mapping[str, NDArray[Any]],
    outputs: Sequence[NDArray[Any]],
    run_options: Any,
) -> bool:
    """Runs the model into `outputs`, and says whether that worked: a provider may use a buffer of its own instead.

    Unlike an IOBinding, this copies the inputs as part of the run, with the GIL released.
    """
    inputs = [np.asarray(array, order="C") for array in feed.values()]
    feeds, fetches = ort.capi._pybind_state.OrtValueVector(), ort.capi._pybind_state.OrtValueVector()
    for vector, arrays in ((feeds, inputs), (fetches, outputs)):
        for array in arrays:
            vector.push_back(ort.OrtValue.ortvalue_from_numpy(array)._get_c_value())  # a view of the array
    on_host = [ort.OrtDevice.make("cpu", 0)._get_c_device()] * len(outputs)
    session.run_with_ortvaluevector(
        run_options or ort.RunOptions(), list(feed), feeds, list(output_names), fetches, on_host
    )
    return all(fetches[place].data_ptr() == array.ctypes.data for place, array in enumerate(outputs))

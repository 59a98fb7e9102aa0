"""Runs a session through IOBinding, so that its outputs stay on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpupool.model.interface import DeviceTensor
from gpupool.worker import cuda

_DLPACK_CPU = 1


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub"


def upload(ort: Any, value: Any, device: str) -> DeviceTensor:
    """An array is copied. Another library's tensor that is on the device already is used in place."""
    if isinstance(value, DeviceTensor):
        if value.device == device:
            return value
    elif hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != _DLPACK_CPU:
        return DeviceTensor(ort.OrtValue.from_dlpack(value.__dlpack__()), is_shared=True)
    array = np.asarray(value)
    if not is_numeric(array):
        raise TypeError(f"only numbers and booleans can go on a device, not {array.dtype}")
    # A copy of our own, as on the CPU an OrtValue is only a view of its array.
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return DeviceTensor(ort.OrtValue.ortvalue_from_numpy(array, device))


def as_inputs(feed: Mapping[str, Any], device: str) -> dict[str, Any]:
    """A session cannot reach the memory of a device that none of its providers uses."""
    if any(isinstance(value, DeviceTensor) and value._is_shared for value in feed.values()):
        cuda.synchronize()  # another library may still be writing to it, on a stream of its own
    return {
        name: (value._value if value.device in (device, "cpu") else value.numpy())
        if isinstance(value, DeviceTensor)
        else value
        for name, value in feed.items()
    }


def run_bound(
    ort: Any, session: Any, output_names: Sequence[str], feed: Mapping[str, Any], device: str, run_options: Any
) -> list[DeviceTensor]:
    # A new binding each time: an old one would overwrite its last outputs, and refuse a new shape.
    binding = session.io_binding()
    for name, value in as_inputs(feed, device).items():
        if isinstance(value, np.ndarray):
            binding.bind_cpu_input(name, np.asarray(value, order="C"))
        else:
            binding.bind_ortvalue_input(name, value)
    for name in output_names:
        binding.bind_output(name, device)
    session.run_with_iobinding(binding, run_options)
    outputs = dict(zip(dict.fromkeys(output_names), binding.get_outputs(), strict=True))
    # Outputs keep the binding alive. Its inputs would then outlive the sessions that own their memory.
    binding.clear_binding_inputs()
    # An input that is also an output comes back as a mere view of the caller's array.
    return [upload(ort, feed[name], device) if name in feed else DeviceTensor(outputs[name]) for name in output_names]

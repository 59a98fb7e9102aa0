"""A throwaway program that asks the CUDA driver how many GPUs it can see, and prints the answer as JSON.

`cuInit` spoils a process for `fork`, so no lasting process may call it for this. Asking the driver, not
NVML, lets CUDA itself interpret CUDA_VISIBLE_DEVICES.
"""

import ctypes
import json
import uuid

_STUB_LIBRARY, _NO_DEVICE = 34, 100


def probe() -> dict[str, object]:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        absent = str(error).startswith("libcuda.so.1: cannot open")
        return {"count": 0, "broken": not absent, "reason": f"the NVIDIA driver did not load ({error})"}
    count, name = ctypes.c_int(), ctypes.c_char_p()
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    cuda.cuGetErrorName(status, ctypes.byref(name))
    return {
        "count": count.value,
        "uuids": [_uuid(cuda, position) for position in range(0 if status else count.value)],
        "broken": status not in (0, _STUB_LIBRARY, _NO_DEVICE),
        "reason": f"the NVIDIA driver answered {(name.value or b'an unknown error').decode()} ({status})",
    }


def _uuid(cuda: ctypes.CDLL, position: int) -> str:
    """Returns a GPU's UUID as NVML writes it, or "" if the driver does not tell."""
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    status = cuda.cuDeviceGet(ctypes.byref(device), position) or cuda.cuDeviceGetUuid(raw, device)
    return "" if status else f"GPU-{uuid.UUID(bytes=raw.raw)}"


if __name__ == "__main__":
    print(json.dumps(probe()))

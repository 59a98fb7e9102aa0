"""A parent that has initialised CUDA, and workers that each build a GPU object that cannot be pickled.

With multiprocessing, a forked child fails in cuInit, and a spawned one cannot be sent the object.
It needs an NVIDIA GPU and its driver, and no extra.

    python examples/gpu_object.py
"""

import ctypes
import os

import gpupool


class Gpu:
    """Stands for a DALI pipeline or a TensorRT engine: it holds a pointer into the driver."""

    def __init__(self) -> None:
        self._driver, self._device = ctypes.CDLL("libcuda.so.1"), ctypes.pointer(ctypes.c_int())
        check(self._driver.cuInit(0))
        check(self._driver.cuDeviceGet(self._device, 0))  # a worker sees only its own GPU

    def describe(self) -> str:
        name = ctypes.create_string_buffer(256)
        check(self._driver.cuDeviceGetName(name, len(name), self._device.contents))
        return f"process {os.getpid()} on {name.value.decode()}"


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"CUDA error {status}")


def main() -> None:
    print("Parent:", Gpu().describe())
    with gpupool.Pool(devices="cuda") as pool:
        gpu = pool.load(Gpu)  # the class travels, and each worker builds its own object
        for answer in pool.map(lambda item: f"Item {item}: {gpu.describe()}", range(8)):
            print(answer)


if __name__ == "__main__":
    main()

"""On a real NVIDIA GPU: ResNet-50 through the pool beside an in-process loop, and page-locked uploads beside plain.

ResNet-50 runs on ONNX Runtime's CUDA provider, or else on PyTorch. The uploads need only the driver.
"""

import ctypes
import mmap
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, partial
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

import gpupool
from benchmarks import common
from benchmarks.common import Floats

GOAL = 0.97
IMAGE = (3, 224, 224)
IMAGE_BYTES = 4 * 3 * 224 * 224
PROVIDERS = {
    "cuda": [("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"})],  # the pool's default, on both sides
    "cpu": [("CPUExecutionProvider", {})],
}
_CHECKS = {
    "driver": "from benchmarks.gpu import Driver; Driver()",
    "cupy": "import cupy",
    "torch": "import torch; assert torch.cuda.is_available(), 'this PyTorch cannot use CUDA'",
    "onnxruntime": "import onnx, onnxruntime as ort; "
    "assert 'CUDAExecutionProvider' in ort.get_available_providers(), 'this ONNX Runtime has no CUDA provider'",
}


class Driver:
    """The real driver, with the first GPU's primary context current: the one that other libraries use too."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        if hasattr(self.library, "standinFault"):
            raise RuntimeError("libcuda.so.1 is the tests' stand-in")
        self.device, self.context = c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self.device), 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), self.device)
        self.call("cuCtxSetCurrent", self.context)

    def call(self, function: str, *arguments: object) -> None:
        """A plain int passes as 32 bits, so sizes and addresses need their ctypes type."""
        if status := getattr(self.library, function)(*arguments):
            name = ctypes.c_char_p()
            self.library.cuGetErrorName(status, byref(name))
            raise RuntimeError(f"{function}: {(name.value or b'unknown error').decode()} ({status})")

    def allocate(self, size: int) -> c_uint64:
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address

    def download(self, address: c_uint64, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", buffer, address, c_size_t(size))
        return buffer.raw


@cache
def why_unusable(library: str) -> str | None:
    """Asked in a child, so that this process never initialises CUDA."""
    command = [sys.executable, "-c", _CHECKS[library]]
    child = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=100)
    return (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1] if child.returncode else None


def describe_gpu() -> str:
    driver, name, version = Driver(), ctypes.create_string_buffer(256), c_int()
    driver.call("cuDeviceGetName", name, len(name), driver.device)
    driver.call("cuDriverGetVersion", byref(version))
    return f"{name.value.decode()}, driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def onnx_resnet() -> bytes:
    """The onnx package's, which has constant weights, with its batch of one freed and its logits as the output."""
    import onnx

    model = onnx.load(str(files("onnx") / "backend/test/data/light/light_resnet50.onnx"))
    graph = model.graph
    graph.output[0].name = graph.node.pop().input[0]  # equal weights would give the same softmax for every image
    (flatten,) = (node for node in graph.node if node.op_type == "Reshape")
    (shape,) = (each for each in graph.initializer if each.name == flatten.input[1])
    shape.CopyFrom(onnx.numpy_helper.from_array(np.array([-1, 2048], np.int64), shape.name))
    for value in (*(each for each in graph.input if each.name == "gpu_0/data_0"), graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return bytes(model.SerializeToString())


class TorchResnet:
    """ResNet-50 with seeded weights, as it is after batch normalisation has been folded into its convolutions."""

    def __init__(self, device: str) -> None:
        import torch

        torch.manual_seed(0)
        self._device = device
        conv, relu = partial(torch.nn.Conv2d, device=device), torch.nn.ReLU(inplace=True)
        self._stem = torch.nn.Sequential(conv(3, 64, 7, 2, 3), relu, torch.nn.MaxPool2d(3, 2, 1))
        self._blocks, channels = [], 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for position in range(count):
                stride = 2 if position == 0 and width > 64 else 1
                layers = conv(channels, width, 1), relu, conv(width, width, 3, stride, 1), relu
                shortcut = torch.nn.Identity() if position else conv(channels, 4 * width, 1, stride)
                self._blocks.append((torch.nn.Sequential(*layers, conv(width, 4 * width, 1)), shortcut))
                channels = 4 * width
        self._head = torch.nn.Linear(channels, 1000, device=device)

    def run(self, images: Floats) -> Any:
        import torch

        with torch.inference_mode():
            x = self._stem(torch.from_numpy(images).to(self._device))
            for block, shortcut in self._blocks:
                x = (block(x) + shortcut(x)).relu_()
            return self._head(x.mean((2, 3))).cpu().numpy()


RunAll = Callable[[Iterable[Floats]], Iterable[Floats]]


@contextmanager
def in_process(library: str, device: str) -> Iterator[RunAll]:
    if library == "torch":
        yield partial(map, TorchResnet(device).run)
        return
    import onnxruntime

    if device == "cuda":
        onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # the file has an unused weight
    session = onnxruntime.InferenceSession(onnx_resnet(), options, PROVIDERS[device], enable_fallback=False)
    if session.get_providers()[0] != PROVIDERS[device][0][0]:
        raise RuntimeError("the session is on the CPU: run `gpupool doctor`")
    yield partial(map, lambda images: session.run(None, {"gpu_0/data_0": images})[0])


@contextmanager
def in_pool(library: str, device: str) -> Iterator[RunAll]:
    with gpupool.Pool(1, devices=device) as pool:
        if library == "torch":
            yield partial(gpupool.imap, pool.load(TorchResnet, device).run)
            return
        options = gpupool.SessionOptions()
        options.log_severity_level = 3
        session = pool.session(onnx_resnet(), options, PROVIDERS[device])
        yield lambda batches: (logits for (logits,) in session.map({"gpu_0/data_0": each} for each in batches))


def time_resnet(way: Any, library: str, device: str, batch: int, count: int) -> tuple[float, Floats]:
    """Images a second, and each image's first logit."""
    batches = [np.random.default_rng(n).random((batch, *IMAGE), np.float32) * (n + 1) for n in range(4)]
    with way(library, device) as run_all:
        list(run_all(islice(cycle(batches), min(count, 20))))  # cuDNN chooses its algorithms, and arenas grow
        started = time.perf_counter()
        logits = [output[:, 0] for output in run_all(islice(cycle(batches), count))]
        return batch * count / (time.perf_counter() - started), np.array(logits)


def compare_resnet(library: str, device: str, batch: int, count: int, rounds: int) -> None:
    ways = {"In-process loop": in_process, "gpupool `Pool(1)`": in_pool}
    trial = partial(common.in_child, time_resnet)
    results = common.alternate({n: partial(trial, w, library, device, batch, count) for n, w in ways.items()}, rounds)
    expected = results["In-process loop"][0][1]
    for name, each in results.items():
        for _, logits in each:
            np.testing.assert_allclose(logits, expected, rtol=1e-2, atol=1e-4, equal_nan=False, err_msg=name)
    rates = {name: [rate for rate, _ in each] for name, each in results.items()}
    common.print_table(
        [f"ResNet-50, batches of {batch}, {library} on {device}", "Images a second (median)", "Range"],
        ([name, f"{statistics.median(r):,.1f}", f"{min(r):,.1f} to {max(r):,.1f}"] for name, r in rates.items()),
    )
    plain, pooled = map(statistics.median, rates.values())
    print(f"The pool reached {pooled / plain:.1%} of the loop. The goal at batch 32 is {GOAL:.0%}.\n")


def time_uploads(size: int, is_locked: bool, count: int) -> tuple[float, float]:
    """Seconds to page-lock a memfd mapping, and for the median upload from it. It leaves its memory to the exit."""
    driver = Driver()
    with open(os.memfd_create("upload"), "r+b") as file:
        os.posix_fallocate(file.fileno(), 0, size)
        segment = np.frombuffer(mmap.mmap(file.fileno(), size), np.float32)
    segment[:] = values = common.floats(size)
    host, device = c_void_p(segment.ctypes.data), driver.allocate(size)
    started = time.perf_counter()
    if is_locked:
        driver.call("cuMemHostRegister_v2", host, c_size_t(size), 0)
    to_lock, times = time.perf_counter() - started, []
    for _ in range(count):
        segment[:] = values  # as a caller would have just written it
        started = time.perf_counter()
        driver.call("cuMemcpyHtoD_v2", device, host, c_size_t(size))
        driver.call("cuCtxSynchronize")  # a copy from pageable memory may return before it has arrived
        times.append(time.perf_counter() - started)
    if is_locked:
        driver.call("cuMemHostUnregister", host)
    if driver.download(device, size) != values.tobytes():
        raise AssertionError("the device holds other bytes than were uploaded")
    return to_lock, statistics.median(times)


def compare_uploads(batches: Sequence[int], rounds: int) -> None:
    rows = []
    for size in (batch * IMAGE_BYTES for batch in batches):
        trials = {locked: partial(common.in_child, time_uploads, size, locked, 50) for locked in (False, True)}
        (_, plain), (to_lock, locked) = (np.median(each, axis=0) for each in common.alternate(trials, rounds).values())
        times = map(common.format_seconds, (plain, locked, to_lock))
        rows.append([f"{size / 1e6:.1f} MB", *times, f"{plain / locked:.2f}x"])
    common.print_table(["Upload from a memfd", "Plain", "Page-locked", "Locking it, once", "Speed-up"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="trials of each setting")
    parser.add_argument("--batch", type=int, default=32, help="images in a batch")
    parser.add_argument("--batches", type=int, default=300, help="batches in a trial")
    args = parser.parse_args(argv)
    if reason := why_unusable("driver"):
        sys.exit(f"There is no real NVIDIA GPU here, so nothing was measured: {reason}")
    print(f"{common.in_child(describe_gpu)}; {common.CORES} usable cores; Python {sys.version.split()[0]}.\n")
    for library in ("onnxruntime", "torch"):
        if not (reason := why_unusable(library)):
            compare_resnet(library, "cuda", args.batch, args.batches, args.rounds)
            break
        print(f"ResNet-50 was NOT measured on {library}: {reason}\n")
    compare_uploads(sorted({1, args.batch}), args.rounds)


if __name__ == "__main__":
    main()

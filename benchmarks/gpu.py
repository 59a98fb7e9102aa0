"""On a real NVIDIA GPU: gpupool's four goals, each with `graphs=False` and `graphs="auto"`, as met or missed.

  latency   One sentence or image at a time, in half the time of a plain loop in one process
  batches   ResNet-50 batches at 1.3 times the loop's rate, and at 95% of a run that copies nothing
  singles   Single items that the pool batches, at 1.5 times a loop that sorts and stacks them
  http      Twice the requests a second of mosec. This needs wrk, uvicorn and mosec.

Each contender keeps its best setting. Inputs are seeded noise, so with --minilm no network is needed. A missed goal is
no failure, but a wrong answer is.
"""

import ctypes
import shutil
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks import common, gpu_contenders, servers
from benchmarks.apps.gpu_models import MiniLM, Model, ResNet, assert_close
from benchmarks.apps.setting import Setting
from benchmarks.gpu_contenders import Work

GOALS = ("latency", "batches", "singles", "http")
GRAPHS: dict[str, bool | str] = {"gpupool, `graphs=False`": False, 'gpupool, `graphs="auto"`': "auto"}
LOOP, NO_COPIES, MOSEC = "Plain loop", "No copies", "mosec"
_CHECKS = {
    "driver": "from benchmarks.gpu import Driver; Driver().require_real()",
    "cupy": "import cupy",
    "torch": "import torch; assert torch.cuda.is_available(), 'this PyTorch cannot use CUDA'",
    "onnxruntime": "import onnx, onnxruntime as ort; "
    "assert 'CUDAExecutionProvider' in ort.get_available_providers(), 'this ONNX Runtime has no CUDA provider'",
}

Contender = tuple[str, str]  # a name and a setting


class Driver:
    """The driver, with the first GPU's primary context current: the one that other libraries use too."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.device, self.context = c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self.device), 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), self.device)
        self.call("cuCtxSetCurrent", self.context)

    def require_real(self) -> None:
        if hasattr(self.library, "is_cuda_emulator"):
            raise RuntimeError("libcuda.so.1 is the tests' emulator")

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
    child = subprocess.run(command, cwd=common.ROOT, capture_output=True, text=True, timeout=100)
    return (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1] if child.returncode else None


def describe_gpu() -> str:
    driver, name, version = Driver(), ctypes.create_string_buffer(256), c_int()
    driver.call("cuDeviceGetName", name, len(name), driver.device)
    driver.call("cuDriverGetVersion", byref(version))
    return f"{name.value.decode()}, driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def save_resnet(folder: str) -> str:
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
    onnx.save(model, path := f"{folder}/resnet50.onnx")
    return path


class Outcome(NamedTuple):
    work: str
    rates: dict[str, float]  # each contender's, at its best setting
    goals: dict[str, float]  # for each peer, how many times as fast gpupool should be


def report(work: str, rates: Mapping[Contender, list[float]], goals: dict[str, float]) -> Outcome:
    medians = {key: statistics.median(each) for key, each in rates.items()}
    common.print_table(
        [work, "Setting", "Items a second", "Range", "Time for each"],
        (
            [*key, f"{rate:,.1f}", f"{min(rates[key]):,.1f} to {max(rates[key]):,.1f}", common.format_seconds(1 / rate)]
            for key, rate in medians.items()
        ),
    )
    best = {name: max(rate for key, rate in medians.items() if key[0] == name) for name, _ in medians}
    return Outcome(work, best, goals)


def compare_in_process(
    title: str, work: Work, goals: dict[str, float], rounds: int, batch_sizes: Sequence[int | None] = (None,)
) -> Outcome:
    """With `batch_sizes`, the loop stacks the feeds into batches of each size, and the pool is asked to."""
    contenders = {}
    searches = work.model.searches if work.device == "cuda" else [None]
    for size in batch_sizes:
        batch = f"batch {size}" if size else ""
        for search in searches:
            setting = ", ".join(filter(None, [batch, search]))
            contenders[LOOP, setting] = common.contender(gpu_contenders.plain_loop, work, search, size)
            if NO_COPIES in goals:
                contenders[NO_COPIES, setting] = common.contender(gpu_contenders.without_copies, work, search)
        for name, graphs in GRAPHS.items():
            contenders[name, batch] = common.contender(gpu_contenders.in_pool, work, graphs, size)
    results = common.take_turns(contenders, rounds)
    expected = next(iter(results.values()))[0].samples
    for key, trials in results.items():
        for trial in trials:
            assert_close(trial.samples, expected, f"{title}: {key}")
    return report(title, {key: [trial.rate for trial in trials] for key, trials in results.items()}, goals)


def compare_over_http(model: Model, args: Namespace) -> Outcome:
    bodies = model.make_requests(min(args.images if isinstance(model, ResNet) else args.sentences, 256))
    replies = common.in_child(gpu_contenders.reply_singly, model, args.device, bodies[: servers.CHECKED])

    def check(position: int, reply: bytes) -> None:
        assert_close(np.frombuffer(reply, "f4"), np.frombuffer(replies[position], "f4"), f"request {position}")

    traffic = servers.Traffic(bodies, check, "/infer", "application/octet-stream")
    setting = partial(Setting, model.title, batch=args.batch, model_path=model.path, device=args.device)
    mosec = f"benchmarks.apps.gpu_mosec --address {servers.HOST} --port {{port}} --timeout 30000 --log-level warning"
    uvicorn = (
        f"uvicorn benchmarks.apps.gpu_asgi:App --factory --host {servers.HOST} --port {{port}} --interface asgi3 "
        "--lifespan off --no-access-log --no-proxy-headers --workers"
    )
    # mosec overlaps its host work with the GPU's by holding several copies of the model, and gpupool by web workers.
    contenders = {}
    for count in args.processes:
        contenders[MOSEC, f"{count} workers"] = servers.serve(mosec.split(), setting(count, wait_ms=1), traffic)
        for name, graphs in GRAPHS.items():
            command = [*uvicorn.split(), str(count)]
            contenders[name, f"{count} web workers"] = servers.serve(command, setting(graphs=graphs), traffic)
    results = servers.take_turns(contenders, lambda server: server.load(2, 4 * args.batch).rate, args.rounds + 1)
    return report(f"{model.title} over HTTP", {key: each[1:] for key, each in results.items()}, {MOSEC: 2})


def plan(model: Model, args: Namespace) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    """Each goal that applies to the model, and the function that measures it."""
    is_resnet = isinstance(model, ResNet)
    count, work = args.images if is_resnet else args.sentences, partial(Work, model, args.device)
    compare = partial(compare_in_process, rounds=args.rounds)
    yield "latency", partial(compare, f"{model.title}, one at a time", work(count // 8, in_turn=True), {LOOP: 2})
    if is_resnet:
        title, goals = f"{model.title}, batches of {args.batch}", {LOOP: 1.3, NO_COPIES: 0.95}
        yield "batches", partial(compare, title, work(count // args.batch, args.batch), goals)
    sizes = [args.batch] if is_resnet else [args.batch, 4 * args.batch]
    yield "singles", partial(compare, f"{model.title}, single items", work(count), {LOOP: 1.5}, batch_sizes=sizes)
    yield "http", partial(compare_over_http, model, args)


def print_goals(outcomes: Iterable[Outcome], device: str) -> None:
    def cell(ratio: float, goal: float) -> str:
        return f"{ratio:.2f}: {'met' if ratio >= goal else 'MISSED'}{'' if device == 'cuda' else ' on the CPU'}"

    common.print_table(
        ["Times as fast", "As", "Goal", *GRAPHS],
        (
            [work, peer, goal, *(cell(rates[name] / rates[peer], goal) for name in GRAPHS)]
            for work, rates, goals in outcomes
            for peer, goal in goals.items()
        ),
    )


def locate_minilm() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--goals", nargs="+", choices=GOALS, default=list(GOALS), help="to measure")
    parser.add_argument("--minilm", type=Path, metavar="FILE", help="in place of the Hub's Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--resnet", type=Path, metavar="FILE", help="in place of one with constant weights")
    parser.add_argument("--sentences", type=int, default=8192, help="in a turn, an eighth for latency; 0 for no MiniLM")
    parser.add_argument("--images", type=int, default=3200, help="the same for ResNet-50")
    parser.add_argument("--batch", type=int, default=32, help="rows in a batch; sentences also try four times this")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4], help="to try for each HTTP server")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each setting")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this benchmark out")
    args = parser.parse_args(argv)
    if any(0 < count < max(8, args.batch) for count in (args.sentences, args.images)):
        parser.error("--sentences and --images must be 0, or at least 8 and a batch")
    if args.device == "cpu":
        machine = "A trial run on the CPU, which says NOTHING of any GPU"
    elif reason := why_unusable("driver") or why_unusable("onnxruntime"):
        sys.exit(f"Nothing was measured, as that needs a real NVIDIA GPU and the CUDA provider: {reason}")
    else:
        machine = common.in_child(describe_gpu)
    print(f"{machine}; {common.CORES} usable cores; Python {sys.version.split()[0]}.\n")
    goals = set(args.goals)
    missing = [name for name in ("uvicorn", "mosec") if not find_spec(name)] + ([] if shutil.which("wrk") else ["wrk"])
    with TemporaryDirectory() as folder:
        models: list[Model] = []
        if args.sentences:
            models.append(MiniLM(str(args.minilm.absolute()) if args.minilm else locate_minilm()))
        if args.images:
            models.append(ResNet(str(args.resnet.absolute()) if args.resnet else save_resnet(folder)))
        possible = goals - {"http"} if missing else goals
        print_goals([run() for model in models for goal, run in plan(model, args) if goal in possible], args.device)
    if possible != goals:
        print(f"The HTTP goal was NOT measured, for want of {', '.join(missing)}.")


if __name__ == "__main__":
    main()

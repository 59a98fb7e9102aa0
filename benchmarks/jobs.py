"""`run_job` beside a PyTorch DataLoader loop, a multiprocessing.Pool script and fastembed, and its growth.

Each is a whole script, timed from start to exit, that writes Parquet. A ratio is the median of the rounds' ratios, as
the machine's speed drifts. The sentences repeat, as the source has about 9,000, and so do the images.

- Beside the DataLoader the model is nearly free, as on a fast GPU, so the time is that of feeding it.
- With MiniLM, each script tries a few settings on a sample first.

torch and fastembed each get an environment of their own. There, `pip install fastembed pyarrow`, or
`pip install torch onnxruntime pyarrow pillow tokenizers huggingface_hub`.
"""

import io
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
import psutil
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from PIL import Image

from benchmarks import common, usage
from benchmarks.apps import embedding
from benchmarks.common import CORES
from examples import minilm
from examples.sentences import read_sentences

BY_HAND = "multiprocessing.Pool, hand-tuned, fork"
_LONGEST_RUN = 1800  # seconds
_TRIES = 3  # of each setting, on the sample
_STEPS = ("collate", "preprocess")
_SUM_OF_TOKENS = """
    free (int64[n, length] input_ids, int64[n, length] attention_mask, int64[n, length] token_type_ids)
        => (float[n, 384] embedding) <int64[1] along = {1}> {
        kept = Mul(input_ids, attention_mask) total = ReduceSum(kept, along) number = Cast<to = 1>(total)
        embedding = MatMul(number, spread) }"""
_MEAN_COLOUR = """
    free (float[n, 3, 224, 224] pixels) => (float[n, 384] embedding) {
        colour = ReduceMean<axes = [2, 3], keepdims = 0>(pixels) embedding = MatMul(colour, spread) }"""


class Script(NamedTuple):
    python: str
    module: str
    arguments: Sequence[object]  # those after the input and the output


class Run(NamedTuple):
    seconds: float
    peak: int  # the sum of each process's peak RSS
    values: Any  # one column, in the input's order
    printed: str


def run(script: Script, source: Path, column: str) -> Run:
    with TemporaryDirectory() as folder:
        out = Path(folder, "out")
        command = [script.python, "-m", f"benchmarks.apps.{script.module}", source, out, *map(str, script.arguments)]
        peaks: dict[int, int] = {}
        started = time.perf_counter()
        with subprocess.Popen(command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                if time.perf_counter() - started > _LONGEST_RUN:
                    process.kill()
                with suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                    peaks |= usage.peak_rss(usage.family(process.pid))
                    process.wait(0.25)
            seconds, printed = time.perf_counter() - started, process.communicate()[0].decode()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        table = pq.read_table(out, columns=["index", column]).sort_by("index")
    np.testing.assert_array_equal(table["index"], np.arange(len(table)))
    values = table[column].combine_chunks()
    values = getattr(values, "storage", values)  # of a tensor column
    values = values.flatten() if hasattr(values, "flatten") else values
    return Run(seconds, sum(peaks.values()), values.to_numpy().reshape(len(table), -1), printed)


def format_ratio(runs: list[Run], others: list[Run]) -> str:
    ratios = [own.seconds / other.seconds for own, other in zip(runs, others, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def save_model(path: Path, graph: str, **weights: Any) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)
    return path


def write_lines(path: Path, count: int) -> Path:
    path.write_text("\n".join(islice(cycle(read_sentences(count)), count)) + "\n")
    return path


def write_images(folder: Path, count: int) -> Path:
    """Smooth noise of 320 by 240 pixels, which takes about as many bytes as a photograph."""
    folder.mkdir()
    random, files = np.random.default_rng(0), []
    for _ in range(min(count, 100)):
        files.append(io.BytesIO())
        Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8)).resize((320, 240)).save(files[-1], "JPEG")
    for number, file in zip(range(count), cycle(files)):
        (folder / f"{number:08}.jpg").write_bytes(file.getvalue())
    return folder


def compare_feeding(folder: Path, kind: str, count: int, args: Namespace) -> None:
    torch, workers, rounds, steps, pools = args.torch, args.loader_workers, args.rounds, args.steps, args.pools
    graph, write, batch = {"lines": (_SUM_OF_TOKENS, write_lines, 256), "JPEG files": (_MEAN_COLOUR, write_images, 32)}[
        kind
    ]
    spread = np.random.default_rng(0).random((1 if kind == "lines" else 3, 384), np.float32)
    model = save_model(folder / "free.onnx", graph, spread=spread)
    suffix = ".txt" if kind == "lines" else ""
    one, whole = (write(folder / f"{size} {kind}{suffix}", size) for size in (1, count))
    scripts = (
        {f"DataLoader loop, {workers} workers": Script(torch, "loader_job", [model, batch, workers])} if torch else {}
    )
    for step, count_of_pools in product(steps, pools):
        name = f"gpupool, `{step}`, {'one pool' if count_of_pools == 1 else 'two pools, as with a GPU'}"
        scripts[name] = Script(sys.executable, "feeding_job", [model, batch, step, count_of_pools])

    def checked(script: Script) -> Run:
        """Only the first run's vectors are kept, as they are large."""
        result = run(script, whole, "embedding")
        expected.setdefault("vectors", result.values)
        if len(result.values) != count or not np.allclose(result.values, expected["vectors"], rtol=1e-4):
            raise AssertionError(f"{script.module} gave other vectors than the first script")
        return result._replace(values=None)

    expected: dict[str, Any] = {}
    starts = {name: run(script, one, "embedding") for name, script in scripts.items()}
    runs, rows = common.alternate({name: partial(checked, script) for name, script in scripts.items()}, rounds), []
    for name, each in runs.items():
        driver = ""
        if starts[name].printed:
            driver = common.format_seconds(
                (median(float(run.printed) for run in each) - float(starts[name].printed)) / count
            )
        times = f"{median(run.seconds for run in each):.1f} s", format_ratio(each, next(iter(runs.values())))
        peak = usage.format_bytes(max(run.peak for run in each))
        rows.append([name, *times, f"{starts[name].seconds:.1f} s", driver, peak])
    header = [
        "Median time",
        "Of the first (range)",
        "For one item",
        "Driver's CPU time, a row",
        "Peak memory (sum of RSS)",
    ]
    common.print_table([f"{count:,} {kind}, a nearly free model", *header], rows)


def contenders(folder: Path, batches: Sequence[int], fastembed: str | None) -> dict[str, dict[str, Script]]:
    scripts = {
        name: {f"batch {batch}": Script(sys.executable, module, [batch, *more]) for batch in batches}
        for name, module, *more in (
            (BY_HAND, "pool_job", "fork"),
            ("gpupool `run_job`", "gpupool_job"),
            ("multiprocessing.Pool, hand-tuned, spawn", "pool_job", "spawn"),
        )
    }
    if fastembed:
        for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
            (folder / Path(name).name).symlink_to(hf_hub_download(minilm.REPOSITORY, name))
        scripts["fastembed, sorted input"] = {
            f"batch {batch}, {workers} x {CORES // workers} threads": Script(
                fastembed, "fastembed_job", [batch, folder, workers]
            )
            for batch in batches
            for workers in sorted({1, CORES})
        }
    return scripts


def compare(folder: Path, scripts: dict[str, dict[str, Script]], count: int, sample_size: int, rounds: int) -> None:
    sizes = {"one": 1, "sample": min(sample_size, count), "whole": count}
    one, sample, whole = (write_lines(folder / f"{name}.txt", size) for name, size in sizes.items())

    def forecast(script: Script) -> float:
        """Counts the start once: it would otherwise decide a short trial."""
        start = run(script, one, "embedding").seconds
        return start + (run(script, sample, "embedding").seconds - start) * count / min(sample_size, count)

    best = {}
    for name, settings in scripts.items():
        forecasts = common.alternate({key: partial(forecast, script) for key, script in settings.items()}, _TRIES)
        best[name] = min(forecasts, key=lambda key, of=forecasts: median(of[key]))
    trials = {name: partial(run, scripts[name][setting], whole, "embedding") for name, setting in best.items()}
    runs = common.alternate(trials, rounds)
    results = {name: sorted(each, key=lambda run: run.seconds)[len(each) // 2] for name, each in runs.items()}

    by_hand = results[BY_HAND]
    if len(by_hand.values) != count:
        raise AssertionError(f"{len(by_hand.values)} rows came of {count} sentences")
    rows = []
    for name, (seconds, peak, vectors, _) in results.items():
        np.testing.assert_allclose(vectors, by_hand.values, atol=1e-4, err_msg=name)
        ratio = "1.00" if name == BY_HAND else format_ratio(runs[name], runs[BY_HAND])
        rows.append([name, best[name], f"{seconds:.1f} s", ratio, usage.format_bytes(peak)])
    header = ["Best setting", "Median time", "Of the first (range)", "Peak memory (sum of RSS)"]
    common.print_table([f"MiniLM, {count:,} sentences", *header], rows)


def measure_growth(folder: Path, title: str, module: str, counts: Sequence[int]) -> None:
    model = save_model(folder / "negate.onnx", "negate (int64[n, 1] x) => (int64[n, 1] y) { y = Neg(x) }")
    runs = {count: run(Script(sys.executable, module, [count]), model, "negated") for count in counts}
    first, rows = runs[counts[0]], []
    for count, (seconds, peak, values, _) in runs.items():
        np.testing.assert_array_equal(values[:, 0], -np.arange(count))
        cost = seconds / count
        times = f"{seconds:.1f} s", common.format_seconds(cost), f"{cost * counts[0] / first.seconds:.2f}"
        rows.append([f"{count:,}", *times, usage.format_bytes(peak), f"{peak / first.peak:.2f}"])
    header = ["Time", "An item", "Of the first", "Peak memory (sum of RSS)", "Of the first"]
    common.print_table([f"Items through `run_job`, {title}", *header], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--lines", type=int, default=300_000, help="for the nearly free model; 0 leaves them out")
    parser.add_argument("--images", type=int, default=20_000, help="JPEG files for it; 0 leaves them out")
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has torch, to include the DataLoader")
    parser.add_argument("--loader-workers", type=int, default=CORES, help="the DataLoader's processes")
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=_STEPS, help="gpupool's ways to make feeds")
    parser.add_argument("--pools", type=int, nargs="+", choices=(1, 2), default=[1, 2], help="and to place the model")
    parser.add_argument("--sentences", type=int, default=20_000, help="for MiniLM; 0 leaves it out")
    parser.add_argument("--sample", type=int, default=2000, help="sentences on which each setting is tried")
    parser.add_argument("--rounds", type=int, default=9, help="runs of each script's best setting")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 32, 64], help="batch sizes to try")
    parser.add_argument("--fastembed", metavar="PYTHON", help="an interpreter that has fastembed, to include it")
    parser.add_argument("--items", type=int, nargs="*", default=[100_000, 1_000_000], help="for the trivial model")
    parser.add_argument("--masks", type=int, nargs="*", default=[100, 1000], help="rows of 4 MB")
    args = parser.parse_args(argv)
    with TemporaryDirectory() as name:
        folder = Path(name)
        if args.lines or args.sentences:
            minilm.tokenizer()  # the scripts run offline, so download it now
        for kind, count in (("lines", args.lines), ("JPEG files", args.images)):
            if count:
                compare_feeding(folder, kind, count, args)
        if args.sentences:
            embedding.model_path()
            compare(folder, contenders(folder, args.batches, args.fastembed), args.sentences, args.sample, args.rounds)
        if args.items:
            measure_growth(folder, "trivial model", "trivial_job", args.items)
        if args.masks:
            measure_growth(folder, "rows of 4 MB", "mask_job", args.masks)
    common.print_hardware("onnxruntime", "pyarrow")


if __name__ == "__main__":
    main()

"""`run_job` beside a PyTorch DataLoader loop, with a nearly free model, and beside hand-tuned scripts with MiniLM."""

import io
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
import psutil
import pyarrow.parquet as pq
from PIL import Image

from benchmarks import common, usage
from benchmarks.apps import embedding
from benchmarks.common import CORES
from examples import minilm
from examples.sentences import read_sentences

IMAGE_BATCH = 32
_LINE_BATCH = 256
_LONGEST_RUN = 1800  # seconds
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
    vectors: common.Floats  # in the input's order


def run(script: Script, source: Path | str) -> Run:
    with TemporaryDirectory() as folder:
        out = Path(folder, "out")
        command = [script.python, "-m", f"benchmarks.apps.{script.module}", source, out, *map(str, script.arguments)]
        peaks: dict[int, int] = {}
        started = time.perf_counter()
        with subprocess.Popen(command, env={**os.environ, "HF_HUB_OFFLINE": "1"}) as process:
            while process.poll() is None:
                if time.perf_counter() - started > _LONGEST_RUN:
                    process.kill()
                with suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                    peaks |= usage.peak_rss(usage.family(process.pid))
                    process.wait(0.25)
            seconds = time.perf_counter() - started
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        table = pq.read_table(out, columns=["index", "embedding"]).sort_by("index")
    np.testing.assert_array_equal(table["index"], np.arange(len(table)))
    values = table["embedding"].combine_chunks()
    values = getattr(values, "storage", values)  # of a tensor column
    return Run(seconds, sum(peaks.values()), values.flatten().to_numpy().reshape(len(table), -1))


def compare(
    title: str, scripts: dict[str, Script], one: Path | str, whole: Path | str, count: int, rounds: int
) -> None:
    """Times each script on the input `one`, of one item, and then in rounds on `whole`, of `count` items."""
    expected = None  # only the first run's vectors are kept, as they are large

    def checked(script: Script) -> tuple[float, int]:
        nonlocal expected
        seconds, peak, vectors = run(script, whole)
        if expected is None:
            expected = vectors
        if len(vectors) != count or not np.allclose(vectors, expected, rtol=1e-4, atol=1e-5):
            raise AssertionError(f"{script.module} gave other vectors than the first script")
        return seconds, peak

    starts = {name: run(script, one).seconds for name, script in scripts.items()}
    runs = common.alternate({name: partial(checked, script) for name, script in scripts.items()}, rounds)
    first_times, rows = [seconds for seconds, _ in next(iter(runs.values()))], []
    for name, each in runs.items():
        times, peaks = zip(*each, strict=True)
        ratios = np.divide(times, first_times)
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, f"{median(times):.1f} s", ratio, f"{starts[name]:.1f} s", usage.format_bytes(max(peaks))])
    common.print_table([title, "Median time", "Of the first (range)", "For one item", "Peak memory (sum of RSS)"], rows)


def save_free_model(folder: Path, graph: str, features: int) -> Path:
    """Saves a graph that reduces each item to a few features, with the weights that spread them to 384 values."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    spread = np.random.default_rng(0).random((features, 384), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(spread, "spread"))
    onnx.save(model, path := folder / "free.onnx")
    return path


def save_image_model(folder: Path) -> Path:
    return save_free_model(folder, _MEAN_COLOUR, 3)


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


def feeding_scripts(model: Path, batch: int, torch: str | None) -> dict[str, Script]:
    peer = {f"DataLoader loop, {CORES} workers": Script(torch, "loader_job", [model, batch, CORES])} if torch else {}
    return peer | {f"gpupool, `{step}`": Script(sys.executable, "feeding_job", [model, batch, step]) for step in _STEPS}


def minilm_scripts(batch: int) -> dict[str, Script]:
    return {
        "multiprocessing.Pool, hand-tuned, fork": Script(sys.executable, "pool_job", [batch]),
        "gpupool `run_job`": Script(sys.executable, "gpupool_job", [batch]),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has torch, to include the DataLoader")
    parser.add_argument("--lines", type=int, default=300_000, help="for the nearly free model; 0 leaves them out")
    parser.add_argument("--images", type=int, default=5000, help="JPEG files for it; 0 leaves them out")
    parser.add_argument("--sentences", type=int, default=4000, help="for MiniLM; 0 leaves it out")
    parser.add_argument("--batch", type=int, default=32, help="for MiniLM")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each script")
    args = parser.parse_args(argv)
    # The scripts run offline, so these are downloaded now.
    minilm.tokenizer()
    embedding.model_path()
    with TemporaryDirectory() as name:
        folder = Path(name)
        if count := args.lines:
            scripts = feeding_scripts(save_free_model(folder, _SUM_OF_TOKENS, 1), _LINE_BATCH, args.torch)
            one, whole = write_lines(folder / "one.txt", 1), write_lines(folder / "whole.txt", count)
            compare(f"{count:,} lines, a nearly free model", scripts, one, whole, count, args.rounds)
        if count := args.images:
            scripts = feeding_scripts(save_image_model(folder), IMAGE_BATCH, args.torch)
            one, whole = write_images(folder / "one", 1), write_images(folder / "whole", count)
            compare(f"{count:,} JPEG files, a nearly free model", scripts, one, whole, count, args.rounds)
        if count := args.sentences:
            one, whole = write_lines(folder / "one.txt", 1), write_lines(folder / "whole.txt", count)
            compare(f"MiniLM, {count:,} sentences", minilm_scripts(args.batch), one, whole, count, args.rounds)
    common.print_hardware("onnxruntime", "pyarrow")


if __name__ == "__main__":
    main()

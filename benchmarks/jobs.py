"""`run_job` beside a hand-tuned multiprocessing.Pool script and fastembed, and its growth with the input.

Each is a whole script, timed from start to exit, that reads a text file and writes Parquet. Each tries a few
settings on a sample first. A ratio is the median of the rounds' ratios, as the machine's speed drifts.
The sentences repeat, as the source has about 9,000.
fastembed needs an older tokenizers, and so an environment of its own: `pip install fastembed pyarrow` there.
"""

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
from typing import Any, NamedTuple

import numpy as np
import onnx
import psutil
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

from benchmarks import common, usage
from benchmarks.apps import embedding
from benchmarks.common import CORES
from examples import minilm
from examples.sentences import read_sentences

BY_HAND = "multiprocessing.Pool, hand-tuned, fork"
_LONGEST_RUN = 1800  # seconds
_TRIES = 3  # of each setting, on the sample


class Script(NamedTuple):
    python: str
    module: str
    arguments: Sequence[object]  # those after the input and the output


class Run(NamedTuple):
    seconds: float
    peak: int  # the sum of each process's peak RSS
    values: Any  # one column, in the input's order


def run(script: Script, source: Path, column: str) -> Run:
    with TemporaryDirectory() as folder:
        out = Path(folder, "out")
        command = [script.python, "-m", f"benchmarks.apps.{script.module}", source, out, *map(str, script.arguments)]
        peaks: dict[int, int] = {}
        started = time.perf_counter()
        with subprocess.Popen(command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                if time.perf_counter() - started > _LONGEST_RUN:
                    process.kill()
                with suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                    peaks |= usage.peak_rss(usage.family(process.pid))
                    process.wait(0.25)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        table = pq.read_table(out, columns=["index", column]).sort_by("index")
    np.testing.assert_array_equal(table["index"], np.arange(len(table)))
    values = table[column].combine_chunks()
    values = getattr(values, "storage", values)  # of a tensor column
    values = values.flatten() if hasattr(values, "flatten") else values
    return Run(seconds, sum(peaks.values()), values.to_numpy().reshape(len(table), -1))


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
    sentences = list(islice(cycle(read_sentences(count)), count))
    one, sample, whole = (folder / f"{name}.txt" for name in ("one", "sample", "whole"))
    for path, size in ((one, 1), (sample, sample_size), (whole, count)):
        path.write_text("\n".join(sentences[:size]) + "\n")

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
    for name, (seconds, peak, vectors) in results.items():
        np.testing.assert_allclose(vectors, by_hand.values, atol=1e-4, err_msg=name)
        ratios = [own.seconds / other.seconds for own, other in zip(runs[name], runs[BY_HAND], strict=True)]
        ratio = f"{median(ratios):.2f}" + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if name != BY_HAND else "")
        rows.append([name, best[name], f"{seconds:.1f} s", ratio, usage.format_bytes(peak)])
    header = ["Best setting", "Median time", "Of the first (range)", "Peak memory (sum of RSS)"]
    common.print_table([f"MiniLM, {count:,} sentences", *header], rows)


def measure_growth(folder: Path, counts: Sequence[int]) -> None:
    model = folder / "negate.onnx"
    text = '<ir_version: 8, opset_import: ["" : 17]> negate (int64[n, 1] x) => (int64[n, 1] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), model)
    runs = {count: run(Script(sys.executable, "trivial_job", [count]), model, "negated") for count in counts}
    first, rows = runs[counts[0]], []
    for count, (seconds, peak, values) in runs.items():
        np.testing.assert_array_equal(values[:, 0], -np.arange(count))
        cost = seconds / count
        times = f"{seconds:.1f} s", common.format_seconds(cost), f"{cost * counts[0] / first.seconds:.2f}"
        rows.append([f"{count:,}", *times, usage.format_bytes(peak), f"{peak / first.peak:.2f}"])
    header = ["Time", "An item", "Of the first", "Peak memory (sum of RSS)", "Of the first"]
    common.print_table(["Items through `run_job`, trivial model", *header], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--sentences", type=int, default=20_000, help="for MiniLM; 0 leaves it out")
    parser.add_argument("--sample", type=int, default=2000, help="sentences on which each setting is tried")
    parser.add_argument("--rounds", type=int, default=9, help="runs of each script's best setting")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 32, 64], help="batch sizes to try")
    parser.add_argument("--fastembed", metavar="PYTHON", help="an interpreter that has fastembed, to include it")
    parser.add_argument("--items", type=int, nargs="*", default=[100_000, 1_000_000], help="for the trivial model")
    args = parser.parse_args(argv)
    with TemporaryDirectory() as name:
        folder = Path(name)
        if args.sentences:
            embedding.model_path()  # the scripts run offline, so download both now
            minilm.tokenizer()
            compare(folder, contenders(folder, args.batches, args.fastembed), args.sentences, args.sample, args.rounds)
        if args.items:
            measure_growth(folder, args.items)
    common.print_hardware("onnxruntime", "pyarrow")


if __name__ == "__main__":
    main()

"""`run_job` over JPEG images in tar shards on S3, beside a DataLoader loop with webdataset, and its memory's growth.

The store is the tests' SeaweedFS (scripts/install-s3), on loopback and on the same cores. So this times the work of
reading, and not a network. Each contender is a whole script, timed from start to exit, that writes Parquet to a disk.

The DataLoader gets an environment of its own. There, `pip install torch webdataset onnxruntime pyarrow pillow`.
"""

import io
import os
import sys
import tarfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pyarrow import fs

from benchmarks import common, jobs, usage
from benchmarks.common import CORES
from benchmarks.jobs import Script
from tests.support import s3

_SAMPLES_IN_SHARD = 1000
_BATCH = 32
_MEAN_COLOUR = """
    free (float[n, 3, h, w] pixels) => (float[n, 384] embedding) {
        colour = ReduceMean<axes = [2, 3], keepdims = 0>(pixels) embedding = MatMul(colour, spread) }"""


def write_shards(images: list[bytes], count: int) -> Any:
    """Each sample is an image and a label, with the headers that webdataset's own writer gives them."""
    files, folder = fs.FileSystem.from_uri(f"s3://bucket/{count}")
    for start in range(0, count, _SAMPLES_IN_SHARD):
        shard = io.BytesIO()
        with tarfile.open(fileobj=shard, mode="w") as tar:
            for number in range(start, min(start + _SAMPLES_IN_SHARD, count)):
                for ending, contents in (("cls", b"7"), ("jpg", images[number % len(images)])):
                    member = tarfile.TarInfo(f"{number:08}.{ending}")
                    member.size, member.mtime = len(contents), 0.5
                    tar.addfile(member, io.BytesIO(contents))
        with files.open_output_stream(f"{folder}/{start:08}.tar") as file:
            file.write(shard.getvalue())
    return f"s3://{folder}"


def compare(source: Any, count: int, scripts: dict[str, Script], rounds: int) -> None:
    trials = {name: partial(jobs.run, script, source, "embedding") for name, script in scripts.items()}
    runs, rows = common.alternate(trials, rounds), []
    first = next(iter(runs.values()))
    for name, each in runs.items():
        for run in each:
            if len(run.values) != count or not np.allclose(run.values, first[0].values, rtol=1e-4):
                raise AssertionError(f"{name} gave other vectors than the first script")
        driver = f"{median(float(run.printed) for run in each):.1f} s" if each[0].printed else ""
        times = f"{median(run.seconds for run in each):.1f} s", jobs.format_ratio(each, first), driver
        rows.append([name, *times, usage.format_bytes(max(run.peak for run in each))])
    header = ["Median time", "Of the first (range)", "Driver's CPU time", "Peak memory (sum of RSS)"]
    common.print_table([f"{count:,} JPEG images in tar shards on S3, a nearly free model", *header], rows)


def measure_growth(sources: dict[int, Any], script: Script) -> None:
    peaks = {}
    for count, source in sources.items():
        run = jobs.run(script, source, "embedding")
        if len(run.values) != count:
            raise AssertionError(f"{len(run.values)} rows came of {count} samples")
        peaks[count] = run.peak
    rows = [
        [f"{count:,}", usage.format_bytes(peak), f"{peak / peaks[min(peaks)]:.2f}"] for count, peak in peaks.items()
    ]
    common.print_table(["Samples that are read, and not decoded", "Peak memory (sum of RSS)", "Of the first"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--images", type=int, default=20_000, help="samples in the shards")
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has torch, to include the DataLoader")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each script; 0 leaves them out")
    parser.add_argument("--growth", type=int, default=10, help="times as many samples, for memory; 0 leaves it out")
    args = parser.parse_args(argv)
    with TemporaryDirectory() as name, TemporaryDirectory() as data, s3.server(data) as port:
        os.environ.update(s3.environment(port))
        images = [path.read_bytes() for path in sorted(jobs.write_images(Path(name, "images"), 100).iterdir())]
        spread = np.random.default_rng(0).random((3, 384), np.float32)
        model = jobs.save_model(Path(name, "free.onnx"), _MEAN_COLOUR, spread=spread)
        source = write_shards(images, args.images)
        peer = Script(args.torch, "webdataset_job", [model, _BATCH, CORES])
        scripts = {f"DataLoader loop with webdataset, {CORES} workers": peer} if args.torch else {}
        scripts["gpupool, `preprocess`"] = Script(sys.executable, "shards_job", [model, _BATCH, "decode_sample"])
        if args.rounds:
            compare(source, args.images, scripts, args.rounds)
        if more := args.images * args.growth:
            script = Script(sys.executable, "shards_job", [model, _BATCH, "last_bytes"])
            measure_growth({args.images: source, more: write_shards(images, more)}, script)
    common.print_hardware("onnxruntime", "pyarrow")


if __name__ == "__main__":
    main()

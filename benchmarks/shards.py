"""`run_job` over JPEG images in tar shards on S3, beside a DataLoader loop with webdataset."""

import io
import os
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from pyarrow import fs

from benchmarks import common, jobs
from benchmarks.common import CORES
from benchmarks.jobs import IMAGE_BATCH, Script
from tests.support import s3

_SAMPLES_IN_SHARD = 1000


def write_shards(images: list[bytes], count: int) -> str:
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--images", type=int, default=10_000, help="samples in the shards")
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has torch, to include the DataLoader")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each script")
    args = parser.parse_args(argv)
    with TemporaryDirectory() as name, TemporaryDirectory() as data, s3.server(data) as port:
        os.environ.update(s3.environment(port))
        images = [path.read_bytes() for path in sorted(jobs.write_images(Path(name, "images"), 100).iterdir())]
        model = jobs.save_image_model(Path(name))
        peer = Script(args.torch, "webdataset_job", [model, IMAGE_BATCH, CORES])
        scripts = {f"DataLoader loop with webdataset, {CORES} workers": peer} if args.torch else {}
        scripts["gpupool, `preprocess`"] = Script(sys.executable, "shards_job", [model, IMAGE_BATCH])
        title = f"{args.images:,} JPEG images in tar shards on S3, a nearly free model"
        one, whole = write_shards(images, 1), write_shards(images, args.images)
        jobs.compare(title, scripts, one, whole, args.images, args.rounds)
    common.print_hardware("onnxruntime", "pyarrow")


if __name__ == "__main__":
    main()

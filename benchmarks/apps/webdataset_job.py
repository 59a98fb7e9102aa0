"""A hand-written loop: webdataset streams tar shards from S3 into a DataLoader, and the vectors go to Parquet.

Arguments: INPUT OUT MODEL BATCH WORKERS. The input is an s3:// folder of shards, whose samples' names are numbers.
"""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from pyarrow import fs
from torch.utils.data import DataLoader

from benchmarks.apps import images

_ROWS_IN_GROUP = 8192


@cache
def client() -> Any:
    return fs.FileSystem.from_uri("s3://bucket")[0]


def open_shard(url: str, *_: object, **__: object) -> Any:
    """This costs less than the `pipe:aws s3 cp` of webdataset's manual, which starts Python for each shard."""
    return client().open_input_stream(url.removeprefix("s3://"), buffer_size=4 << 20)


def collate(samples: list[dict[str, Any]]) -> tuple[list[str], Any]:
    pixels = torch.utils.data.default_collate(list(map(images.decode_sample, samples)))
    return [sample["__key__"] for sample in samples], pixels


def main(source: str, out: Path, model: str, batch: int, workers: int) -> None:
    files, folder = fs.FileSystem.from_uri(source)
    urls = sorted(f"s3://{file.path}" for file in files.get_file_info(fs.FileSelector(folder)))
    webdataset.gopen_schemes["s3"] = open_shard
    samples = webdataset.WebDataset(urls, shardshuffle=False, empty_check=False)
    batches = iter(DataLoader(samples, batch, num_workers=workers, collate_fn=collate))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the loader's workers need the cores
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    schema = pa.schema({"index": pa.int64(), "key": pa.string(), "embedding": pa.list_(pa.float32(), 384)})
    out.mkdir()
    keys: list[str] = []
    held: list[Any] = []

    def write() -> None:
        vectors = pa.FixedSizeListArray.from_arrays(np.concatenate(held).ravel(), 384)
        writer.write_table(pa.table([list(map(int, keys)), keys, vectors], schema=schema))
        keys.clear()
        held.clear()

    with pq.ParquetWriter(out / "part.parquet", schema, use_dictionary=False, write_statistics=False) as writer:
        for names, pixels in batches:
            if len(keys) >= _ROWS_IN_GROUP:
                write()
            keys += names
            held += session.run(None, {"pixels": np.asarray(pixels)})
        write()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))

"""A hand-written loop: a PyTorch DataLoader feeds a session, and each batch's vectors go to Parquet.

Arguments: INPUT OUT MODEL BATCH WORKERS. The input is a text file, or a folder of JPEG files.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

_ROWS_IN_GROUP = 8192


def collate_lines(lines: list[str]) -> dict[str, Any]:
    from examples import minilm

    return minilm.tokenize(lines)  # small arrays travel faster in a pipe than as tensors in shared memory


def collate_images(paths: list[str]) -> dict[str, Any]:
    from benchmarks.apps import images

    return {"pixels": torch.utils.data.default_collate([images.decode(path) for path in paths])}


def main(source: Path, out: Path, model: str, batch: int, workers: int) -> None:
    items = sorted(map(str, source.iterdir())) if source.is_dir() else source.read_text().splitlines()
    collate = collate_images if source.is_dir() else collate_lines
    batches = iter(DataLoader(items, batch, num_workers=workers, collate_fn=collate))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the loader's workers need the cores
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    schema = pa.schema({"index": pa.int64(), "key": pa.string(), "embedding": pa.list_(pa.float32(), 384)})
    out.mkdir()
    with pq.ParquetWriter(out / "part.parquet", schema, use_dictionary=False, write_statistics=False) as writer:
        start, held = 0, []
        for number, feed in enumerate(batches, 1):
            held += session.run(None, {name: np.asarray(value) for name, value in feed.items()})
            stop = min(number * batch, len(items))
            if stop - start >= _ROWS_IN_GROUP or stop == len(items):
                vectors = pa.FixedSizeListArray.from_arrays(np.concatenate(held).ravel(), 384)
                writer.write_table(pa.table([np.arange(start, stop), items[start:stop], vectors], schema=schema))
                start, held = stop, []


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))

"""Saves a peer's embeddings as Parquet, as a job would."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray


def write_embeddings(out: str, indices: NDArray[np.intp], vectors: NDArray[np.float32]) -> None:
    Path(out).mkdir()
    column = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32, copy=False).ravel(), vectors.shape[1])
    pq.write_table(pa.table({"index": indices, "embedding": column}), Path(out, "part.parquet"), use_dictionary=False)

"""fastembed, given sentences sorted by length. Arguments: TEXT OUT BATCH MODEL_FOLDER WORKERS."""

import os
import sys
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding

from benchmarks.apps.table import write_embeddings


def main(text: str, out: str, batch: int, folder: str, workers: int) -> None:
    name, threads = "sentence-transformers/all-MiniLM-L6-v2", len(os.sched_getaffinity(0)) // workers
    model = TextEmbedding(name, cache_dir=folder, threads=threads, specific_model_path=folder, local_files_only=True)
    lines = Path(text).read_text().splitlines()
    order = np.argsort([-model.token_count(line) for line in lines])
    vectors = model.embed([lines[i] for i in order], batch, parallel=workers if workers > 1 else None)
    write_embeddings(out, order, np.array(list(vectors)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4], int(sys.argv[5]))

"""A hand-tuned multiprocessing.Pool script: sorted batches, one thread per worker. Arguments: TEXT OUT BATCH."""

import multiprocessing
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.apps import embedding


@cache
def session() -> Any:
    return embedding.plain_session(1)


def embed(rows: list[list[int]]) -> NDArray[np.float32]:
    return embedding.embed_ids(session(), rows)


def main(text: str, out: str, batch: int) -> None:
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)), session) as pool:
        from benchmarks.apps.table import write_embeddings  # the workers need no pyarrow

        rows = [embedding.token_ids(line) for line in Path(text).read_text().splitlines()]
        order = np.argsort([-len(row) for row in rows])
        batches = ([rows[i] for i in order[at : at + batch]] for at in range(0, len(order), batch))
        write_embeddings(out, order, np.concatenate(list(pool.imap(embed, batches))))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))

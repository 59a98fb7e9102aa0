"""Finds the items that a shard has yet to do."""

from collections.abc import Iterator

import numpy as np

from gpupool.jobs.errors import JobError
from gpupool.jobs.inputs import Inputs, Item
from gpupool.jobs.parts import Done


def remaining(inputs: Inputs, done: Done, shard: int, shards: int) -> Iterator[Item]:
    """It yields nothing until every finished item has proved unchanged, so that versions are never mixed."""
    finished = np.flatnonzero(done.items[shard::shards])
    last = shard + shards * int(finished[-1]) if inputs.stamp and len(finished) else -1
    del finished
    waiting: list[Item] = []
    position = -1
    for item in inputs:
        position = item.position
        if position % shards != shard:
            continue
        if inputs.stamp:
            item = item._replace(stamp=inputs.stamp(item.value))
        if position >= len(done.items) or not done.items[position]:
            waiting.append(item)
        elif inputs.stamp and item.stamp != done.stamps[position]:
            raise _changed(f"item {position} ({item.key!r:.80}) is not what it was")
        if position >= last:
            yield from waiting
            waiting.clear()
    if position < last:
        raise _changed(f"they end before item {last}, which is done")


def _changed(how: str) -> JobError:
    return JobError(f"the inputs have changed: {how}. Undo the change to resume, or choose another folder.")

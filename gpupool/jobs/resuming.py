"""Finds the items that a shard has yet to do."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from gpupool.errors import JobError
from gpupool.jobs.errors import describe
from gpupool.jobs.inputs import Inputs, Item
from gpupool.jobs.parts import Done


def remaining(inputs: Inputs, done: Done, shard: int, shards: int) -> Iterator[Item]:
    """It yields nothing until the finished items have proved unchanged, so that versions are never mixed."""
    if inputs.stamp is None:
        return (item for item in inputs if item.position % shards == shard and not done.has(item.position))
    if inputs.can_repeat:
        last = _last_done(done, 0, 1)
        for _ in _verified(islice(inputs, last + 1), inputs.stamp, done, last, lambda position: False):
            pass
        mine = (item for item in inputs if item.position % shards == shard and not done.has(item.position))
        return (_stamped(item, inputs.stamp) for item in mine)
    return _verified(inputs, inputs.stamp, done, _last_done(done, shard, shards), lambda n: n % shards == shard)


def _verified(
    items: Iterable[Item], stamp: Callable[[Any], int], done: Done, last: int, is_mine: Callable[[int], bool]
) -> Iterator[Item]:
    """Checks every shard's finished items, and holds this shard's others back until `last` has passed."""
    waiting: list[Item] = []
    position = -1
    for item in items:
        position = item.position
        if done.has(position):
            if _stamped(item, stamp).stamp != done.stamps[position]:
                raise _changed(f"item {position} ({item.key!r:.80}) is not what it was")
        elif is_mine(position):
            waiting.append(_stamped(item, stamp))
        if position >= last:
            yield from waiting
            waiting.clear()
    if position < last:
        raise _changed(f"they end before item {last}, which is done")


def _last_done(done: Done, shard: int, shards: int) -> int:
    finished = np.flatnonzero(done.items[shard::shards])
    return shard + shards * int(finished[-1]) if len(finished) else -1


def _stamped(item: Item, stamp: Callable[[Any], int]) -> Item:
    try:
        return item._replace(stamp=stamp(item.value))
    except Exception as error:  # it could not be sent to a worker either
        return item._replace(value=ValueError(describe(error)))


def _changed(how: str) -> JobError:
    return JobError(f"the inputs have changed: {how}. Undo the change to resume, or choose another folder.")

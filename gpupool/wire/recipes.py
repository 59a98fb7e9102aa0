"""A recipe says how to build a resident. It has a memfd of its own, which the coordinator keeps for as
long as a new worker may need it."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from gpupool.wire import values
from gpupool.wire.definitions import Definitions, Prelude
from gpupool.wire.pickling import Pickled, Pickler, unpickle
from gpupool.wire.segment import SegmentReader, SegmentWriter


class Recipe(NamedTuple):
    factory: Callable[..., Any] | str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextmanager
def recipe_file(recipe: Recipe, definitions: Definitions) -> Iterator[int]:
    pickled = Pickler().pickle(definitions.take_prelude(definitions.pickle(recipe)))
    fd = os.memfd_create("gpupool-recipe")
    with closing(SegmentWriter(fd)) as segment:
        size = values.stored_size(pickled)
        values.store(pickled, segment.allocate(size)[1])
        os.ftruncate(fd, size)
        yield fd


def read_recipe(fd: int) -> tuple[Prelude, Pickled]:
    """The recipe's prelude, and the recipe itself, which can be unpickled once that is in force."""
    with closing(SegmentReader(fd)) as segment:
        prelude = unpickle(values.load(segment.view(0, os.fstat(fd).st_size)))
    return prelude, prelude.function

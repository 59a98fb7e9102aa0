"""A recipe says how to build a resident, or how to call an initializer or a broadcast.

It travels in a memfd of its own, which the coordinator keeps for as long as a new worker may need it.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pkgutil import resolve_name
from typing import Any, NamedTuple

from gpupool.protocol.host import create_memfd, require_memory
from gpupool.values import payloads
from gpupool.values.pickling import Pickled, Pickler
from gpupool.values.script import Definitions
from gpupool.values.segment import SegmentReader, SegmentWriter


class Recipe(NamedTuple):
    factory: Callable[..., Any] | str  # a string names it, as in "module:Class"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def build(self) -> Any:
        return self.resolve_factory()(*self.args, **self.kwargs)

    def resolve_factory(self) -> Any:
        return resolve_name(self.factory) if isinstance(self.factory, str) else self.factory


def pickle_recipe(recipe: Recipe, definitions: Definitions) -> Pickled:
    """Pickles a recipe with the definitions that it needs. Later changes to its arguments do not reach the pickle."""
    stream, buffers = Pickler().pickle(definitions.prelude_of(recipe))
    definitions.collector = None  # which holds the globals, and the pool may outlive them
    require_memory(sum(buffer.raw().nbytes for buffer in buffers))
    return Pickled(stream, [bytearray(buffer.raw()) for buffer in buffers])


@contextmanager
def recipe_file(pickled: Pickled) -> Iterator[int]:
    """A memfd that holds a pickled recipe, and is open until the block ends."""
    fd = create_memfd("gpupool-recipe")
    with closing(SegmentWriter(fd)) as segment:
        size = payloads.stored_size(pickled)
        payloads.store(pickled, segment.allocate(size)[1])
        os.ftruncate(fd, size)
        yield fd


def read_recipe(fd: int) -> Pickled:
    with closing(SegmentReader(fd)) as segment:
        return payloads.load(segment.view(0, os.fstat(fd).st_size))

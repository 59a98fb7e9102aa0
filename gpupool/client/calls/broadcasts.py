"""Calls a resident's method in every worker."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from gpupool.client.calls.encoding import Work
from gpupool.client.connection.imports import tell_of_imports
from gpupool.client.connection.logs import logger
from gpupool.protocol.messages import Broadcast, Failure, Returned
from gpupool.values.digest import Hasher
from gpupool.values.exceptions import exception_for
from gpupool.values.pickling import Pickled, unpickle
from gpupool.values.recipes import Recipe, pickle_recipe, recipe_file
from gpupool.values.script import Definitions


def call_in_all_workers(work: Work, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """Does what `gpupool.broadcast` describes."""
    if work.pin is not None or work.resident is None:
        raise ValueError("a pinned handle reaches one worker; broadcast through the original handle")
    definitions = Definitions()  # keeps alive the classes that results may be instances of
    tell_of_imports(work.connection)
    recipe = Recipe(work.method, args, dict(kwargs))
    with recipe_file(pickle_recipe(recipe, definitions)) as fd:
        key = work.connection.deposit(fd)
    # New workers repeat the last broadcast of each name. `to(dtype)` does not undo `to(device)`, so each different
    # call of a mode setter gets a name of its own.
    name = work.method + Hasher().hexdigest(recipe) if work.sets_mode else work.method
    answer = work.connection.ask(partial(Broadcast, resident=work.resident, method=name, recipe=key))
    results = []
    for index, packed in enumerate(msgspec.msgpack.decode(answer, type=list[bytes])):
        sent = msgspec.msgpack.decode(packed, type=Returned | Failure)
        try:
            if isinstance(sent, Failure):
                raise exception_for(sent)
            is_resident = not sent.stream  # the method has returned its own object
            results.append(work.keeper if is_resident else unpickle(Pickled(sent.stream, sent.buffers)))
        except Exception as error:  # raising it would tell the caller that the broadcast does not hold
            logger.warning(
                "the broadcast of %r holds, but worker %d's result could not be returned: %r", work.method, index, error
            )
            results.append(error)
    return results

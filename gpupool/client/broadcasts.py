"""Calls one method in every worker."""

from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

import msgspec

from gpupool import context
from gpupool.client.handle import remote_method
from gpupool.client.imports import tell_of_imports
from gpupool.protocol.messages import Broadcast, Failure, Returned
from gpupool.values.exceptions import exception_for
from gpupool.values.pickling import Pickled, unpickle
from gpupool.values.recipes import Recipe, pickle_recipe, recipe_file
from gpupool.values.script import Definitions

P = ParamSpec("P")
T = TypeVar("T")


def broadcast(method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
    """Calls a handle's method in every worker, ahead of waiting calls, and returns the results in the workers' order.

    A worker that starts later repeats the last broadcast of each method before it serves. If the method raises in
    any worker, so does this, and the broadcast holds in none.
    """
    remote = remote_method(method)
    if remote is None:
        if context.worker is None:
            raise TypeError(f"broadcast takes a handle's method, such as model.eval, not {method!r}")
        raise RuntimeError("in the pool's own worker, a broadcast would reach no other worker: make it from a caller")
    work, definitions = remote.work(), Definitions()  # which holds the classes that results may be instances of
    if work.pin is not None or work.resident is None:
        raise ValueError("a pinned handle reaches one worker; broadcast through the original handle")
    tell_of_imports(work.connection)
    with recipe_file(pickle_recipe(Recipe(work.method, args, kwargs), definitions)) as fd:
        key = work.connection.deposit(fd)
    answer = work.connection.ask(partial(Broadcast, resident=work.resident, method=work.method, recipe=key))
    results = []
    for packed in msgspec.msgpack.decode(answer, type=list[bytes]):
        result = msgspec.msgpack.decode(packed, type=Returned | Failure)
        if isinstance(result, Failure):
            raise exception_for(result)
        results.append(unpickle(Pickled(result.stream, result.buffers)))
    return results

"""Maps a local object's method as a handle's would be mapped, so that the same code runs in a worker."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def local_imap(
    function: Callable[[Any], Any], items: Iterable[Any], return_exceptions: bool, progress: bool
) -> Iterator[Any]:
    if progress:
        from tqdm.auto import tqdm

        items = tqdm(items)
    for item in items:
        try:
            result = function(item)
        except Exception as error:
            if not return_exceptions:
                raise
            result = error
        yield result

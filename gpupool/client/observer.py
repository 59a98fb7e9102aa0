"""Looks at this user's pools from outside, without keeping any of them alive."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from gpupool.client.connection import Connection
from gpupool.client.link import join
from gpupool.wire import door

_PATIENCE = 2.0


@contextmanager
def observe_pools() -> Iterator[tuple[list[Connection], list[str]]]:
    """A connection to each pool, and the addresses of those that did not answer."""
    with ExitStack() as stack:
        connections, silent = [], []
        for address in door.addresses():
            try:
                lifeline = door.connect(address)
                lifeline.settimeout(_PATIENCE)
                connections.append(join(lifeline, is_observer=True))
            except TimeoutError:
                silent.append(address)
            except (ConnectionError, PermissionError):
                pass  # it is just ending, or another user has only given a socket such a name
            else:
                stack.callback(connections[-1].ended.wait)
                stack.callback(connections[-1].hang_up, "the observer has finished")
        yield connections, silent


def resident_memory(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0

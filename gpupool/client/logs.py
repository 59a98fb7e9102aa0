"""Tells a pool which log records this process wants, and gives those that arrive to its handlers."""

import atexit
import logging
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpupool import context
from gpupool.forks import after_fork
from gpupool.protocol.logs import destination, propagation
from gpupool.protocol.messages import Listener, Log, Record

_MOST_WAITING = 10_000  # for handlers that are slower than the workers

_logger = logging.getLogger("gpupool")
# `logging` empties each logger's cache whenever any level changes, and has no public way to learn of that.
# So a connection's key stays in here for just as long as its pool knows the levels.
_told: dict[Any, bool] = logging.getLogger("gpupool.levels")._cache  # type: ignore[attr-defined]
_waiting: deque[Log] = deque()
_dropped: deque[None] = deque(maxlen=1)


def tell_of_levels(key: tuple[str, int], send: Callable[[Record], None]) -> None:
    """Sends this process's log levels, if they have changed. `key` is the pool's address and this caller's number
    there.
    """
    if key in _told:
        return
    _told[key] = True
    if context.worker is not None and context.worker.address == key[0]:  # its own records would go round for ever
        return
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: each.level for name, each in loggers if isinstance(each, logging.Logger) and each.level}
    levels = {name: level for name, level in levels.items() if name.isprintable()} | {"": logging.root.level}
    terminal = None
    with suppress(OSError):
        terminal = os.fsencode(os.ttyname(0))
    send(Listener(levels, logging.root.manager.disable, terminal))


def receive(message: Log, post: Callable[[Callable[[], object]], object]) -> None:
    """Queues a record. It runs on the receiver thread, so `post` passes the handlers' work to another."""
    if len(_waiting) < _MOST_WAITING:
        _waiting.append(message)
        post(_handle_next)
    else:
        _dropped.append(None)


def _handle_next() -> None:
    try:
        message = _waiting.popleft()
    except IndexError:
        return
    _handle(message)
    if _dropped and not _waiting:
        _dropped.clear()
        _logger.warning("log records from workers were dropped, as this process's handlers could not keep up")


def _handle(message: Log) -> None:
    record = logging.makeLogRecord(message.fields)
    logger = logging.getLogger(record.name)
    if not message.had_handlers and message.last_logger is None:
        logger.handle(record)
    elif not logger.disabled and logger.filter(record):
        for each in propagation(logger):
            for handler in each.handlers:
                if record.levelno >= handler.level and destination(handler) not in message.written:
                    handler.handle(record)
            if each.name == message.last_logger:
                break


@atexit.register
def _handle_the_rest() -> None:
    while _waiting:
        _handle_next()


after_fork(_waiting.clear)

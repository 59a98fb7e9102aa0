"""Tells a pool which log records this process wants, and gives those that arrive to its handlers.

Handlers run on a thread of their own, so that no handler or filter can delay a result or a callback. A process that
has made no call has no threads, so its handlers run on the thread that is loading.
"""

import logging
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

from gpupool import context
from gpupool.client.connection.threads import Background
from gpupool.exiting import at_exit
from gpupool.forks import after_fork
from gpupool.protocol.logs import destination, propagation
from gpupool.protocol.messages import Event, Joined, Listener, Log, Record

logger = logging.getLogger("gpupool")

_Message = Log | Event | logging.LogRecord

_STANDARD_FIELDS = vars(logging.LogRecord("", 0, "", 0, "", None, None)).keys()
_MOST_WAITING = 10_000  # records; further ones are dropped, if handlers are slower than the workers
_DROPPED = Event(logging.WARNING, "log records from workers were dropped, as this process's handlers could not keep up")

# `logging` empties each logger's cache whenever any level changes, and has no public way to learn of that.
# So a connection's key is put in such a cache when its pool is told the levels, and vanishes when they change.
_told: dict[Any, bool] = logging.getLogger("gpupool.levels")._cache  # type: ignore[attr-defined]
_waiting: deque[tuple[_Message, Context | None]] = deque()
_dropped: deque[tuple[Event, None]] = deque(maxlen=1)


class Logs:
    """The log records of one connection."""

    def __init__(self, pool: Joined, send: Callable[[Record], None]) -> None:
        self.thread = Background()
        self._address = pool.address
        self._key = pool.address, pool.peer
        self._send = send

    def tell_of_levels(self, has_threads: bool) -> None:
        """Sends this process's log levels, if they have changed."""
        if _told.get(self._key) is has_threads:
            return
        _told[self._key] = has_threads
        if context.worker is not None and context.worker.setup.address == self._address:
            return  # a worker that listened to its own pool would get its own records back, for ever
        loggers = list(logging.root.manager.loggerDict.items())
        levels = {name: each.level for name, each in loggers if isinstance(each, logging.Logger) and each.level}
        levels = {name: level for name, level in levels.items() if name.isprintable()} | {"": logging.root.level}
        terminal = None
        with suppress(OSError):
            terminal = os.fsencode(os.ttyname(0))
        self._send(Listener(levels, logging.root.manager.disable, terminal, has_threads))

    def receive(self, message: _Message, has_threads: bool = True, variables: Context | None = None) -> None:
        """Queues a record for the handlers. `variables` are the context variables of the call that made it."""
        if len(_waiting) >= _MOST_WAITING:
            _dropped.append((_DROPPED, None))
            return
        _waiting.append((message, variables))
        if has_threads:
            self.thread.post(_handle_on_own_thread)
        else:
            _handle_waiting(Exception)

    def run_callback(self, callback: Callable[[Any], object], value: object, log: logging.Logger = logger) -> None:
        """Calls one of the user's callbacks, and logs what it raises."""
        try:
            callback(value)
        except BaseException:
            self.log_exception("a callback raised", log)

    def log_exception(self, text: str, log: logging.Logger = logger) -> None:
        fields = {"name": log.name, "levelno": logging.ERROR, "levelname": "ERROR", "exc_info": sys.exc_info()}
        with suppress(Exception):  # from the user's factory of records
            self.receive(logging.makeLogRecord({**fields, "msg": text}))


@at_exit
def _handle_on_own_thread() -> None:
    _handle_waiting(BaseException)


def _handle_waiting(contained: type[BaseException]) -> None:
    """Gives the waiting records to their handlers. A handler's `contained` exception loses only that record."""
    while True:
        try:
            message, variables = (_waiting or _dropped).popleft()
        except IndexError:
            return
        try:
            if isinstance(message, Log) and variables is not None:
                _drop_defaults(message.fields)
                variables.copy().run(_handle, message)  # a context can be entered by only one thread at a time
            elif isinstance(message, Log):
                _handle(message)
            elif isinstance(message, Event):
                logger.log(message.level, "%s", message.message)
            else:
                logging.getLogger(message.name).handle(message)
        except contained:
            with suppress(Exception):  # as `logging` does when a handler cannot write
                traceback.print_exc()


def _drop_defaults(fields: dict[str, Any]) -> None:
    """Drops the fields that a record factory filled with defaults in the worker, so that it fills them again here."""
    defaults = vars(Context().run(logging.makeLogRecord, {}))
    for name in defaults.keys() - _STANDARD_FIELDS:
        if name in fields and str(fields[name]) == str(defaults[name]):
            del fields[name]


def _handle(message: Log) -> None:
    """Gives a worker's record to this process's handlers, except those whose destination the worker has written to."""
    record = logging.makeLogRecord(message.fields)
    origin = logging.getLogger(record.name)
    if not message.had_handlers and message.last_logger is None:
        origin.handle(record)
    elif not origin.disabled and origin.filter(record):
        for each in propagation(origin):
            for handler in each.handlers:
                if record.levelno >= handler.level and destination(handler) not in message.written:
                    handler.handle(record)
            if each.name == message.last_logger:
                break


after_fork(_waiting.clear)

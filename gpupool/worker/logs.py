"""Sends log records to the caller whose call is running, and otherwise to the pool's oldest caller.

It wraps two methods of `logging.Logger`. A handler on the root logger would not do: it would make `basicConfig`
in an initializer do nothing, and a level low enough for the callers would flood the worker's own handlers.
"""

import functools
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from gpupool.protocol.logs import destination, propagation
from gpupool.protocol.messages import Listener, Log, Run
from gpupool.values.exceptions import printable

# The budget for records, in characters. A record counts as at least `_LEAST_COST`, and so 1,000 a second can pass.
_PER_SECOND, _BURST, _LEAST_COST = 1_000_000, 5_000_000, 1000
_KEPT_FOR_WARNINGS = _BURST // 10  # records of a lower level cannot use this last part of the budget
_LONGEST_TEXT = 16_000
_NOBODY = 2**63  # a level above any record's
_FORMATTER = logging.Formatter()
# True in the main thread, and in streams and coroutines, which copy its context. False in a task's own threads.
_runs_calls = ContextVar("runs_calls", default=False)


class Forwarder:
    """Sends on the records that a caller's logging would show, within a budget. The rest are only counted."""

    def __init__(self, send: Callable[[Log], None]) -> None:
        """`send` must work from any thread."""
        self.run: Run | None = None  # the dispatch that is running
        self.dropped: dict[int, int] = {}  # by caller: how many records were over the budget since it was last told
        self._send = send
        self._listeners: dict[int, Listener] = {}  # by caller, with the oldest first
        self._least_level = _NOBODY  # the lowest level that any caller wants
        self._budget, self._counted_at = float(_BURST), time.monotonic()

    def install(self) -> None:
        _runs_calls.set(True)
        is_enabled, call_handlers = logging.Logger.isEnabledFor, logging.Logger.callHandlers
        configure = logging.basicConfig

        def is_enabled_anywhere(logger: logging.Logger, level: int) -> bool:
            if is_enabled(logger, level):
                return True
            return level >= self._least_level and self._wanted_by(logger, level) is not None

        def call_handlers_everywhere(logger: logging.Logger, record: logging.LogRecord) -> None:
            caller = self._wanted_by(logger, record.levelno)
            if caller is None:
                call_handlers(logger, record)
                return
            loggers = list(propagation(logger))
            handlers = [handler for each in loggers for handler in each.handlers]
            written = set()  # where the worker's own handlers put the record, so that the caller does not repeat it
            if handlers and is_enabled(logger, record.levelno):
                call_handlers(logger, record)
                written = {destination(handler) for handler in handlers if record.levelno >= handler.level} - {None}
            last = None if loggers[-1] is logging.root else loggers[-1].name  # where its propagation stops
            self._forward(caller, record, last, [*map(str, written)], bool(handlers))

        @functools.wraps(configure)
        def configure_if_asked(**settings: Any) -> None:
            """Ignores the bare call that `logging.warning` makes, which would add a handler for the worker's stderr."""
            if settings or not self._listeners:
                configure(**settings)

        logging.Logger.isEnabledFor = is_enabled_anywhere  # type: ignore[method-assign,assignment]
        logging.Logger.callHandlers = call_handlers_everywhere  # type: ignore[method-assign,assignment]
        logging.basicConfig = configure_if_asked

    def listen(self, listeners: dict[int, Listener]) -> None:
        self._listeners = listeners
        levels = [level for each in listeners.values() for level in each.levels.values()]
        self._least_level = min(levels, default=_NOBODY)

    def audience(self) -> list[tuple[int, Listener]]:
        """The callers that the running code works for, with what each wants to hear. A batch may have several."""
        listeners, run = self._listeners, self.run
        callers = list(listeners)[:1] if run is None else [part.segment for part in run.parts]
        return [(caller, listeners[caller]) for caller in callers if caller in listeners]

    def tell_of_dropped(self) -> None:
        while self.dropped:
            caller, count = self.dropped.popitem()
            text = f"a worker dropped {count:,} log records, as it sends at most about 1,000 a second"
            record = logging.LogRecord("gpupool", logging.WARNING, __file__, 0, text, None, None)
            self._send(Log(caller, _fields(record), None, [], False))

    def _wanted_by(self, logger: logging.Logger, level: int) -> int | None:
        """The first caller whose own logging would show a record of this logger and level."""
        if logger.disabled or level <= logger.manager.disable:
            return None
        for caller, listener in self.audience():
            if level > listener.disabled_up_to and level >= _threshold(logger.name, listener.levels):
                return caller
        return None

    def _forward(
        self, caller: int, record: logging.LogRecord, last: str | None, written: list[str], had_handlers: bool
    ) -> None:
        now = time.monotonic()
        self._budget, self._counted_at = min(self._budget + (now - self._counted_at) * _PER_SECOND, _BURST), now
        reserve = _KEPT_FOR_WARNINGS if record.levelno < logging.WARNING else 0
        if self._budget < reserve:
            self.dropped[caller] = self.dropped.get(caller, 0) + 1
            return
        try:
            fields = _fields(record)
        except Exception:  # such as arguments that do not fit the message, which logging reports and never raises
            logging.Handler().handleError(record)
            return
        self._budget -= max(sum(len(value) for value in fields.values() if type(value) is str), _LEAST_COST)
        self._send(Log(caller, fields, last, written, had_handlers, self._call_of(caller)))

    def _call_of(self, caller: int) -> int | None:
        """The number of the call that is logging. It is None in a batch, unless all its items are from one map."""
        run = self.run
        if run is None or not _runs_calls.get():
            return None
        first, *others = run.parts
        is_alone = not others and (first.map_id is not None or len(first.items) == 1)
        return run.call if is_alone and first.segment == caller else None


def _threshold(name: str, levels: dict[str, int]) -> int:
    """The level of the nearest logger that has one. A level that only the worker has set counts as the caller's too."""
    while name:
        if level := levels.get(name) or getattr(logging.root.manager.loggerDict.get(name), "level", 0):
            return level
        name = name.rpartition(".")[0]
    return levels[""]


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """The record's attributes, with its message and its traceback as text."""
    fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = _FORMATTER.formatException(record.exc_info)
    return {_text(name): _plain(value) for name, value in fields.items()}


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return value
    return _text(value)


def _text(value: object) -> str:
    text = str(value)
    if len(text) > _LONGEST_TEXT:  # a traceback's end says the most
        text = f"{text[: _LONGEST_TEXT // 2]} [...] {text[-_LONGEST_TEXT // 2 :]}"
    return printable(text)

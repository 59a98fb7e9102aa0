"""The rules that a worker and a caller share, so that a log record is written only once to each place."""

import logging
from collections.abc import Iterator

CONSOLE = "<console>"


def destination(handler: logging.Handler) -> str | None:
    """Returns the file that a handler writes to, or `CONSOLE`, or None if that cannot be told."""
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    try:
        return CONSOLE if isinstance(handler, logging.StreamHandler) and handler.stream.fileno() in (1, 2) else None
    except (AttributeError, OSError, ValueError):
        return None


def propagation(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    """Yields the loggers whose handlers get this one's records, beginning with itself."""
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None

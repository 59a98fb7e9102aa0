"""Gives each caller of a shared pool the environment variables that it has set since it chose that pool."""

import os

from gpupool.protocol.messages import Variables


class Environment:
    """This worker's `os.environ`: what it started with, and one set of changes at a time."""

    def __init__(self) -> None:
        self.changes: Variables = {}
        self._before: Variables = {}  # the values that those changes have replaced

    def change_to(self, changes: Variables) -> None:
        """Touches only the variables whose changes differ, as a factory may have set any other."""
        for name in {name for name, _ in changes.items() ^ self.changes.items()}:
            text = os.fsdecode(name)
            if name not in self.changes:
                self._before[name] = os.fsencode(os.environ[text]) if text in os.environ else None
            if (value := changes[name] if name in changes else self._before.pop(name)) is None:
                os.environ.pop(text, None)
            else:
                os.environ[text] = os.fsdecode(value)
        self.changes = changes

"""Runs a call or a resident with the environment variables that its caller has set since it joined a shared pool."""

import os

from gpupool.protocol.messages import Variables


class Environment:
    """Applies one caller's changes at a time to this worker's `os.environ`. A value of None means unset."""

    def __init__(self) -> None:
        self.changes: Variables = {}
        self._before: Variables = {}  # the values that those changes have replaced

    def change_to(self, changes: Variables) -> None:
        """Replaces the changes in force. It leaves all other variables alone, as a factory may have set them."""
        for name in {name for name, _ in changes.items() ^ self.changes.items()}:
            text = os.fsdecode(name)
            if name not in self.changes:
                self._before[name] = os.fsencode(os.environ[text]) if text in os.environ else None
            value = changes[name] if name in changes else self._before.pop(name)
            if value is None:
                os.environ.pop(text, None)
            else:
                os.environ[text] = os.fsdecode(value)
        self.changes = changes

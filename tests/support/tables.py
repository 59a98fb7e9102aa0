"""Residents whose building a test can spoil. Their module is quick to import, as many workers do so."""

import os
from pathlib import Path


class Table:
    def __init__(self, path=None):
        self.text = path and self.read(path)

    def read(self, path):
        self.text = Path(path).read_text()
        if self.text == "poison":
            os._exit(9)
        return self.text

    def look_up(self):
        return self.text


class Wrapper:
    def __init__(self, table):
        self.table = table

    def look_up(self):
        return f"[{self.table.look_up()}]"

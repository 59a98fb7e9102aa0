"""A module of the user's own. Never edit it: its digest is in the stored folders."""

import threading

GUARD = threading.Lock()  # cannot be pickled, and so counts by its name
UNSET = object()
WEIGHTS = {"first": 1}


def same(value):
    return value

"""Ways for a worker to fail, and objects that make it happen at a chosen stage."""

import ctypes
import os
import signal

from tests.support.processes import note


def fail(fault):
    if fault == "exception":
        raise ArithmeticError("planted")
    if fault == "exit":
        os._exit(7)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    while fault == "hang":
        ctypes.PyDLL(None).pause()  # in C, holding the GIL


class FailsToDecode:
    def __init__(self, fault):
        self.fault = fault

    def __reduce__(self):
        return fail, (self.fault,)


class FailsToEncode(FailsToDecode):
    def __reduce__(self):
        fail(self.fault)


def fail_before_replying(fault):
    """The item ends well, and the fault strikes before the worker has said so."""
    from unittest import mock

    mock.patch("gpupool.worker.loop._flush_output", lambda: fail(fault)).start()
    return "finished"


def logged(log, bad, fault, item):
    note(log, item)
    if item == bad:
        fail(fault)
    return item


def fail_first(log, times, fault):
    note(log)
    if len(log.read_text()) <= times:
        fail(fault)
    return "recovered"

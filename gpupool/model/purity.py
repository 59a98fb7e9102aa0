"""Finds the few sessions that have a state of their own: those with random operators, and those that use other files.

Any other session is *pure*. It can be shared, or freed and opened again, with no change to its answers.
"""

import mmap
import os
from collections.abc import Iterator

from gpupool.model.files import EXTERNAL_DATA_MARK
from gpupool.model.options import SessionOptions
from gpupool.model.structure import RANDOM

_GRAPH, _INITIALIZER = 7, 5  # the numbers of these fields, in a model and in a graph
_HAS_LENGTH = 2  # protobuf's code for a field that is not a number
_ORT_FORMAT = b"ORTM"

Contents = bytes | mmap.mmap


def uses_other_files(model: str | bytes, options: SessionOptions | None) -> bool:
    """Whether a session writes files, as when it profiles, or reads some that its model's path does not lead to."""
    if options is not None and (options.paths or options.has_own_operators):
        return True
    return isinstance(model, bytes) and EXTERNAL_DATA_MARK in model


def is_random(model: str | bytes) -> bool:
    """Whether a model may draw random numbers."""
    return _mentions(model, [*RANDOM, "Dropout", "Sampling"])


def names_a_seed(model: str | bytes) -> bool:
    return _mentions(model, ["seed"])


def _mentions(model: str | bytes, names: list[str]) -> bool:
    """Whether a model calls an operator, or anything else, by one of these names.

    The model's bytes are searched, as parsing them would copy all its weights.
    """
    if isinstance(model, bytes):
        return _holds(model, names)
    if not (os.path.isfile(model) and os.access(model, os.R_OK) and os.path.getsize(model)):
        return False  # the load will say what is wrong
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return _holds(data, names)


def _holds(data: Contents, names: list[str]) -> bool:
    """Searches for each name as its format stores a string. In an ONNX file, the weights are skipped."""
    if data[4:8] == _ORT_FORMAT:
        return any(data.find(b"\0%b\0" % name.encode()) >= 0 for name in names)
    graphs = _fields(data, _GRAPH, 0, len(data))
    weights = [place for graph in graphs for place in _fields(data, _INITIALIZER, *graph)]
    around_weights = [(0, weights[0][0]), (weights[-1][1], len(data))] if weights else [(0, len(data))]
    marks = [bytes([len(name)]) + name.encode() for name in names]
    return any(data.find(mark, *part) >= 0 for mark in marks for part in around_weights)


def _fields(data: Contents, number: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Where each field with this number starts and ends in a protobuf message. The search ends at malformed bytes."""
    while start < end <= len(data):
        tag, start = _varint(data, start)
        length, start = _varint(data, start)
        if tag >> 3 == 0 or tag & 7 not in (0, _HAS_LENGTH):
            return
        if tag & 7 == _HAS_LENGTH:
            if tag >> 3 == number and start + length <= end:
                yield start, start + length
            start += length


def _varint(data: Contents, start: int) -> tuple[int, int]:
    """A number of seven bits to the byte, and where it ends."""
    value = place = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return value, start + place + 1

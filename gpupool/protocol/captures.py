"""The note by which a pool learns that a worker died capturing a graph, so that no other dies the same way.

It is a sparse file that all of a pool's workers share. A worker sets the byte at its pid while it captures. If that is
still set when the worker is buried, the coordinator sets byte 0, which forbids captures for as long as the pool lives.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SET, _CLEAR = b"\1", b"\0"


@dataclass(frozen=True)
class CaptureNote:
    fd: int

    @classmethod
    def create(cls) -> "CaptureNote":
        return cls(os.memfd_create("gpupool-captures"))

    def are_forbidden(self) -> bool:
        return os.pread(self.fd, 1, 0) == _SET

    @contextmanager
    def capturing(self) -> Iterator[None]:
        os.pwrite(self.fd, _SET, os.getpid())
        try:
            yield
        finally:
            os.pwrite(self.fd, _CLEAR, os.getpid())

    def record_death(self, pid: int) -> bool:
        """Returns whether that worker was capturing."""
        was_capturing = os.pread(self.fd, 1, pid) == _SET
        if was_capturing:
            os.pwrite(self.fd, _CLEAR, pid)
            os.pwrite(self.fd, _SET, 0)
        return was_capturing

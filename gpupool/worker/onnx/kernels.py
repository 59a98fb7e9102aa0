"""Reads which GPUs a CUDA library has kernels for. A wheel records that nowhere but in the library itself.

A trial run could not tell as much. It needs the driver and NVIDIA's libraries to work, and they may be missing, or may
refuse an old GPU first, just when the doctor should say to install another wheel.
"""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SECTION_NAME = b".nv_fatbin\0"
_BUNDLE_MAGIC = 0xBA55ED50
_PTX = 1
_EXACT = 0x100000  # the "a" of sm_90a


class Target(NamedTuple):
    """A kind of GPU that kernels were built for."""

    capability: int  # as in 86 for 8.6
    is_ptx: bool  # source that the driver compiles, for this GPU or any later one
    is_exact: bool  # it uses features that no other GPU has

    def runs_on(self, capability: int) -> bool:
        if self.is_exact:
            return capability == self.capability
        return capability >= self.capability and (self.is_ptx or capability // 10 == self.capability // 10)


def targets_of(library: Path) -> list[Target]:
    """The GPUs that a library's kernels were built for, or none if it cannot be read.

    A few special kernels are built for fewer GPUs than the rest, so the longest list counts.
    """
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return max(_bundles(data), key=len, default=[])
    except (OSError, ValueError, IndexError, struct.error):
        return []


def _bundles(data: mmap.mmap) -> Iterator[list[Target]]:
    """The targets of each bundle of kernels. The compiler leaves one bundle for each source file."""
    at, end = _section(data)
    while at < end:
        magic, header_size, size = struct.unpack_from("<I2xHQ", data, at)
        if magic != _BUNDLE_MAGIC or not header_size:
            raise ValueError("an unknown layout")
        entry, at, targets = at + header_size, at + header_size + size, []
        while entry < at:
            kind, header_size, size, capability, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, entry)
            targets.append(Target(capability, kind == _PTX, bool(flags & _EXACT)))
            if not header_size:
                raise ValueError("an unknown layout")
            entry += header_size + size
        yield targets


def _section(data: mmap.mmap) -> tuple[int, int]:
    """Where the kernels start and end in a 64-bit ELF file."""
    table, entry_size, count, names = struct.unpack_from("<40xQ10xHHH", data)
    sections = [struct.unpack_from("<I20xQQ", data, table + n * entry_size) for n in range(count)]
    for name, start, size in sections:
        at = sections[names][1] + name
        if data[at : at + len(_SECTION_NAME)] == _SECTION_NAME:
            return start, start + size
    return 0, 0

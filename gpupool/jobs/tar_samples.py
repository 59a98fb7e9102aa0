"""Reads a tar file as WebDataset does: neighbouring members whose names differ only in their endings are one sample.

A tar file has no table of contents, so its headers are walked first. That gives bundles which only say where each
sample lies, and the worker that gets one reads its bytes. A compressed file can be read only from its start, so its
bundles carry the bytes.
"""

import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Self

from gpupool.jobs.input_files import InputFile
from gpupool.jobs.items import Bundle, bundled
from gpupool.jobs.names import is_beside_items, is_litter

Spans = dict[str, tuple[int, int]]  # by ending, where a member's bytes start and end

_SMALL_GAP = 4096  # bytes between two samples, such as headers, that are read rather than make a second request


class _Member(tarfile.TarInfo):
    """Raises for a damaged header, which tarfile would skip or take for the file's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise ValueError(f"it is no tar file, or is damaged at byte {tar.offset}: {error}") from None


def read_samples(file: InputFile) -> Iterator[Bundle]:
    fetch = None if file.codec else partial(_fetch, file)
    for bundle in bundled(_samples(file), lambda sample: sample[2], 1024):
        names, samples, _ = map(list, zip(*bundle.data, strict=True))
        yield replace(bundle, data=samples, names=names, fetch=fetch)


def _samples(file: InputFile) -> Iterator[tuple[str, dict[str, Any], int]]:
    """Each sample's name, its members by ending, and its size."""
    seen = set()
    for name, group in groupby(_members(file), lambda member: member[0]):
        members = list(group)
        sample = {ending: contents for _, ending, contents, _ in members}
        if name in seen or len(sample) < len(members):
            raise ValueError(f"the files of {name!r} are apart, or there twice. Pack them with tar --sort=name")
        seen.add(name)
        if not all(is_beside_items(f"{name}.{ending}".rstrip(".")) for ending in sample):
            yield name, sample, sum(size for *_, size in members)


def _members(file: InputFile) -> Iterator[tuple[str, str, Any, int]]:
    """Each member's sample, its ending, its bytes or else their span, and its size."""
    mode: Any = "r|" if file.codec else "r:"
    # `ignore_zeros` reads on where several tar files were joined.
    with file.open() as stream, tarfile.open(None, mode, stream, ignore_zeros=True, tarinfo=_Member) as tar:
        end, top = 0, None
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            path, end = posixpath.normpath(member.name), tar.offset
            folder, name = posixpath.split(path)
            top = top or f"{path if member.isdir() else folder}/"  # the top folder may be hidden, and is not litter
            if member.isdir() or is_litter(path.removeprefix(top)):
                continue
            if not member.isfile() or member.issparse():
                raise ValueError(f"{path} is a link or is sparse. Pack it with tar --dereference --hard-dereference")
            stem, _, ending = name.partition(".")
            span = member.offset_data, member.offset_data + member.size
            contents = tar.extractfile(member).read() if file.codec else span  # type: ignore[union-attr]
            yield posixpath.join(folder, stem), ending.lower(), contents, member.size
        if tar.offset == end:
            raise ValueError("it was cut short: a whole tar file ends in blocks of zeros")


def _fetch(file: InputFile, bundle: Bundle, _: ExitStack) -> Bundle:
    """Reads a bundle's samples, with one request for each run of neighbours."""
    samples: list[Spans] = bundle.data
    ranges: list[tuple[int, int]] = []
    holders = []  # for each sample, the range that holds it
    for sample in samples:
        start, end = min(sample.values())[0], max(sample.values())[1]
        if ranges and start - ranges[-1][1] < _SMALL_GAP:
            start = ranges.pop()[0]
        holders.append(len(ranges))
        ranges.append((start, end))
    pieces = file.read_ranges(ranges)
    items = []
    for sample, holder in zip(samples, holders, strict=True):
        piece, offset = pieces[holder], ranges[holder][0]
        items.append({ending: piece[start - offset : end - offset] for ending, (start, end) in sample.items()})
    return replace(bundle, data=items)

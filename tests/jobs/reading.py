"""Reads an input as a job's workers would, with no pool."""

import io
import tarfile
from pathlib import Path

import pytest

from gpupool.jobs.inputs import open_inputs
from gpupool.jobs.items import fetched
from gpupool.jobs.locations import locate
from gpupool.jobs.names import Format
from gpupool.jobs.plan import Plan


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return name


def tar_of(contents_by_name, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as tar:
        for name, contents in contents_by_name.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
    return file.getvalue()


def source_of(inputs, format=None, out="out", **reading):
    source = open_inputs(inputs, locate(out), Plan(format=format and Format.parse(format), **reading))
    assert source.count(0, 1, None) in (None, sum(map(len, source.bundles())))
    return source


def items(inputs, **reading):
    """The index, key and value of each."""
    source, found = source_of(inputs, **reading), []
    with fetched(list(source.bundles())) as lots:
        for bundle in (bundle for lot in lots for bundle in lot):
            values = source.rules.values(bundle)
            found += zip(bundle.indexes.tolist(), source.rules.keys(bundle, values), values, strict=True)
    return found


def keys(inputs, **reading):
    return [key for _, key, _ in items(inputs, **reading)]


def values(inputs, **reading):
    return [value for _, _, value in items(inputs, **reading)]

"""Finished items are found again in an input that has been edited. No pool runs: a row is its line in capitals."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpupool
from gpupool.jobs.folder import Folder
from gpupool.jobs.inputs import open_inputs
from gpupool.jobs.locations import locate
from gpupool.jobs.parts import Parts, RowSet
from gpupool.jobs.plan import Plan
from gpupool.jobs.resuming import Resumption
from tests.support.properties import examples

SECONDS = itertools.count()


def run(home, lines, limit=None):
    """Returns the lines that ran. Each gives a row for each of its letters, and each part has three items."""
    (home / "a.txt").write_text("\n".join(lines))
    os.utime(home / "a.txt", (0, next(SECONDS)))  # two runs may fall within one tick of the file system's clock
    folder, ran = Folder(locate(home / "out")), []
    source = open_inputs(home / "a.txt", folder.location, Plan())
    resumption = Resumption(source, Parts(folder, 3), 0, 1)
    with folder.claim.held("any"):
        folder.update(lambda manifest: manifest.update(gpupool_format=3, job={}))
        resumption.settle()
        for whole in resumption.remaining(limit):
            for bundle in (whole.take(slice(start, start + 3)) for start in range(0, len(whole), 3)):
                ledger, parts = source.rules.ledger(bundle, bundle.data, bundle.data), Parts(folder, 3)
                table = pa.Table.from_pylist(rows_of(zip(bundle.indexes.tolist(), bundle.data, strict=True)))
                parts.add(RowSet(ledger, table, False), pytest.fail)
                parts.save()
                ran += bundle.data
    return ran


def rows_of(items):
    return [{"index": index, "key": line, "letter": letter} for index, line in items for letter in line.upper()]


@examples(40)
@given(st.data())
def test_after_any_edit_and_a_kill_at_any_write_the_folder_mirrors_the_input(data):
    line = st.sampled_from(["a", "b", "cd", "ef", ""])
    before = ["first", "second", "third", *data.draw(st.lists(line, max_size=9)), "last"]
    after, added = before.copy(), data.draw(st.lists(line, max_size=4))
    if is_edited := data.draw(st.booleans()):
        after[1] = "edited"
    for each in added:
        place = data.draw(st.integers(0, len(after)))
        # A finished line's twin in the edited line's place would look like a move and a deletion, which is refused.
        is_in_its_place = is_edited and place == after.index("first") + 1
        after.insert(place, "new" if is_in_its_place or not each else each)
    with tempfile.TemporaryDirectory() as name, mock.patch("os.fsync") as fsync:
        run(home := Path(name), before)
        fsync.side_effect = [None] * data.draw(st.integers(0, 5)) + [KeyboardInterrupt]
        with contextlib.suppress(KeyboardInterrupt):
            run(home, after, limit=0)
        fsync.side_effect = None
        assert len(run(home, after)) == len(added) + is_edited
        assert gpupool.read_job(home / "out").to_pylist() == rows_of(enumerate(after))
        assert run(home, after) == []


@pytest.mark.parametrize(
    ("lines", "reason"),
    [("abd", "item 2, which is done, is gone"), ("abc", "item 3, which is done, is gone"), ("abxy", "2 of the 4")],
)
def test_results_are_never_dropped_for_items_that_have_gone_or_for_another_data_set(tmp_path, lines, reason):
    run(tmp_path, "abcd")
    with pytest.raises(gpupool.JobError, match=reason):
        run(tmp_path, lines)
    assert gpupool.read_job(tmp_path / "out").to_pylist() == rows_of(enumerate("abcd"))


def test_an_item_that_two_runs_both_wrote_is_kept_once(tmp_path):
    run(tmp_path, "abc")
    (part,) = tmp_path.glob("out/part-*")
    part.with_name("part-twin.parquet").write_bytes(part.read_bytes())
    assert len(gpupool.read_job(tmp_path / "out")) == 3
    assert (run(tmp_path, "abc"), len(pq.read_table(tmp_path / "out"))) == ([], 3)

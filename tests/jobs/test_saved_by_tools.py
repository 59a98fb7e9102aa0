"""Inputs as other tools save them give each row once, or stop the job."""

import pandas as pd
import pytest

from gpupool import JobError, run_job
from tests.jobs.conftest import DOUBLE, ONE_POOL
from tests.jobs.reading import in_a_folder_of_its_own, keys, save, tar_of, values  # noqa: F401


@pytest.mark.parametrize("text", ["a\tb\nc", "def f():\n\treturn\t1\n\nf()"])
def test_a_tsv_cell_with_tabs_and_line_breaks_is_never_split_unasked(text):
    rows = [{"text": text, "n": "1"}, {"text": "d", "n": "2"}]
    pd.DataFrame(rows).to_csv("a.tsv", sep="\t", index=False)
    with pytest.raises(JobError, match="tsv:quoted=yes"):
        values("a.tsv")
    assert values("a.tsv", format="tsv:quoted=yes") == rows


def test_stray_quotation_marks_join_no_rows_of_a_tsv_file():
    save("a.tsv", 'id\ttext\n1\t"Hello\n2\tbye"\n')
    rows = [{"id": "1", "text": '"Hello'}, {"id": "2", "text": 'bye"'}]
    assert values("a.tsv", format="tsv:quoted=no") == values("a.tsv", version=2) == rows


def test_sparks_escapes_are_refused_with_its_option():
    with pytest.raises(JobError, match="Spark does with the option escape"):
        values(save("a.csv", 'id,text\n1,"say \\"hi\\""\n'))


def test_a_delta_tables_replaced_rows_are_not_read_unasked():
    save("table/_delta_log/00000000000000000000.json", "{}")
    for name in ("old", "new"):
        pd.DataFrame({"id": [1]}).to_parquet(f"table/part-{name}.parquet")
    with pytest.raises(JobError, match="Delta table"):
        keys("table")
    assert keys("table", format="parquet") == [1, 1]


@pytest.mark.parametrize("top", ["", "set/", "home/.cache/set/", "../set/"])
def test_hidden_folders_within_a_packed_one_hold_no_samples(top):
    names = ["1.jpg", ".ipynb_checkpoints/1-checkpoint.jpg", "@eaDir/1.jpg/thumb.jpg", "more/2.jpg"]
    save("a.tar", tar_of({top + name: b"x" for name in names}))
    assert keys("a.tar", format="webdataset") == [f"{top}1", f"{top}more/2"]


def test_parts_without_headers_do_not_each_lose_a_row():
    save("set/part-0.csv", "cat,red\ndog,blue\n"), save("set/part-1.csv", "cow,red\nant,grey\n")
    with pytest.raises(JobError, match="header=none"):
        values("set")
    assert [row["0"] for row in values("set", format="csv:header=none")] == ["cat", "dog", "cow", "ant"]
    assert len(values("set", format="csv:header=1")) == len(values("set", version=2)) == 2


def test_dasks_unnamed_index_is_no_key():
    pd.DataFrame({"id": [7]}).rename_axis("__null_dask_index__").to_parquet("a.parquet", index=True)
    assert keys("a.parquet") == [7]


def test_a_folder_of_format_2_still_takes_json_for_json_lines(monkeypatch):
    def run(format, **options):
        return run_job(DOUBLE, "a.jsonl", "out", format=format, batch=1, **options, **ONE_POOL).written

    save("a.jsonl", "[1]\n[2]\n[3]\n")
    with monkeypatch.context() as patch:
        patch.setattr("gpupool.jobs.job.FORMAT_VERSION", 2)
        assert run("jsonl", limit=1) == 1
    assert run("json") == 2

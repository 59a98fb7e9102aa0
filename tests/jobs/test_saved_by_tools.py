"""Inputs as other tools save them give each row once, or stop the job."""

import pandas as pd
import pytest

from gpupool import JobError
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
    assert values("a.tsv", format="tsv:quoted=no") == values("a.tsv", is_format_2=True) == rows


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

"""A table's cells become a model's numbers."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import gpupool
from gpupool.jobs.errors import Paths
from gpupool.jobs.feeds import Feeder
from gpupool.model.interface import NodeArg
from tests.jobs.conftest import ONE_POOL
from tests.support import models

LARGE = 2**53 + 1  # which a float cannot hold


def row(kind, *cells):
    feeder = Feeder([NodeArg("x", f"tensor({kind})", ["N", len(cells)])], range(len(cells)))
    return feeder.feed(dict(enumerate(cells)))["x"][0].tolist()


def test_numbers_are_read_however_they_are_written():
    feed = Feeder([NodeArg("x", "tensor(int64)", ["N", 1])], ()).feed
    assert [feed(text)["x"].item() for text in ("3.0", "1e3", " [4]", "007", "TRUE")] == [3, 1000, 4, 7, 1]


@pytest.mark.parametrize("large", [LARGE, str(LARGE), f"{LARGE}.0", Decimal(LARGE), np.int64(LARGE)], ids=repr)
@pytest.mark.parametrize("other", [1.0, "1.0", True, Decimal("1.00")], ids=repr)
def test_a_large_integer_stays_exact_whatever_is_beside_it(large, other):
    assert row("int64", large, other) == [LARGE, 1]
    assert row("uint64", 2**63 + 1, large, other) == [2**63 + 1, LARGE, 1]


def test_gaps_flags_and_decimals_reach_a_float_input():
    found = row("float", "", None, pd.NA, "NA", "nan", "False", True, Decimal("1.50"), "-inf")
    np.testing.assert_array_equal(found, [np.nan] * 5 + [0, 1, 1.5, -np.inf])


@pytest.mark.parametrize(
    ("kind", "cell"),
    [("int64", cell) for cell in ("0.5", "1,5", "", None, 2**63, "inf", {})] + [("float", "1e39"), ("float", "yes")],
)
def test_a_cell_that_does_not_fit_its_input_is_refused(kind, cell):
    with pytest.raises(ValueError, match="input 'x' takes"):
        row(kind, cell, 1.0)


def test_a_table_gives_the_same_rows_as_a_data_frame_and_however_pandas_saved_it(tmp_path):
    prices = [Decimal("1.50"), Decimal("2.25"), None]
    frame = pd.DataFrame({"gaps": [1, np.nan, 3], "flags": [True, False, True], "prices": prices}, index=[0, 2, 7])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    files, model = Paths(map(str, sorted(tmp_path.iterdir()))), models.identity("float[N,3]")
    for name, inputs, copies in (("frame", frame, 1), ("files", files, 3)):
        gpupool.run_job(model, inputs, tmp_path / name, **ONE_POOL)
        found = gpupool.read_job(tmp_path / name).column(2).to_pylist()
        np.testing.assert_array_equal(found, [[1, 1, 1.5], [np.nan, 0, 2.25], [3, 1, np.nan]] * copies)

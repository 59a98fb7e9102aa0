"""The rows that a job writes, and their types."""

import datetime as dt
import subprocess
import threading
from contextlib import suppress
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupool
from benchmarks import usage
from gpupool.jobs import arrow
from gpupool.jobs.errors import Paths
from gpupool.jobs.feeds import Feeder
from gpupool.jobs.folder import Folder
from gpupool.jobs.locations import locate
from gpupool.jobs.parts import Parts, RowSet
from gpupool.model.interface import NodeArg
from tests.jobs.conftest import ONE_POOL, SMALL
from tests.support import models
from tests.support.processes import note, notes

SCALE = models.model_bytes("g (float[N,2] x, int64[N,1] k) => (float[N,2] y) { f = Cast<to=1>(k) y = Mul(x, f) }")


def test_columns_of_any_format_feed_the_inputs_by_name(tmp_path):
    frame, names = pd.DataFrame({"x": [[1, 2], [3, 4.5]], "k": [2, 10], "unused": [0, 0]}), []
    for kind, save in {
        "npz": lambda path: np.savez_compressed(path, x=frame["x"].tolist(), k=frame["k"].to_numpy()),
        "csv": frame.to_csv,
        "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "parquet": frame.to_parquet,
    }.items():
        names.append(str(tmp_path / f"a.{kind}"))
        save(names[-1])
    gpupool.run_job(SCALE, Paths(names), tmp_path / "out", **SMALL)
    expected = [{"index": n, "key": n, "y": [[2, 4], [30, 45]][n % 2]} for n in range(8)]
    assert pq.read_table(tmp_path / "out").to_pylist() == expected


def test_a_tables_columns_feed_one_wide_input_and_session_options_reach_the_model(tmp_path):
    (tmp_path / "a.csv").write_text("id,f1,f2,f3\na,1,2,3\na,4,5,6.5\n,,,\n,7,8,9\n")
    options = gpupool.SessionOptions(optimized_model_filepath=tmp_path / "optimised.onnx")
    model = models.identity("float[N,3]")
    summary = gpupool.run_job(model, tmp_path / "a.csv", tmp_path / "out", sess_options=options, **ONE_POOL)
    assert gpupool.read_job(tmp_path / "out").to_pydict() == {
        "index": [0, 1, 3],
        "key": ["a", "a", None],
        "y": [[1, 2, 3], [4, 5, 6.5], [7, 8, 9]],
    }
    assert (summary.blank, summary.repeated_keys, summary.missing_keys) == (1, 1, 1)
    assert "key repeats an earlier one: 1." in str(summary) and (tmp_path / "optimised.onnx").exists()
    with pytest.raises(KeyError, match="name the 3 that feed it with --columns"):
        Feeder([NodeArg("x", "tensor(float)", ["N", 3])], "abcd").feed(dict.fromkeys("abcd", 1))


def test_embeddings_are_ready_for_an_index_with_their_keys_and_kept_columns(tmp_path):
    """These are enough for the workers to encode whole parts."""
    count, vectors = 12_000, np.random.default_rng(0).random((12_000, 384), np.float32)
    source = pa.table(
        {
            "doc": pa.array(range(count), pa.uint16()),
            "price": pa.array([Decimal("1.50")] * count, pa.decimal128(9, 2)),
            "seen": pa.array([dt.datetime(2024, 5, 1)] * count, pa.timestamp("ms", "Europe/Paris")),
            "x": pa.FixedShapeTensorArray.from_numpy_ndarray(vectors),
        }
    )
    pq.write_table(source, tmp_path / "a.parquet")
    options = {"key": "doc", "keep": ["price", "seen"], **ONE_POOL}
    gpupool.run_job(models.identity("float[N,384]"), tmp_path / "a.parquet", tmp_path / "out", **options)
    table = gpupool.read_job(tmp_path / "out")
    assert table.select(["key", "price", "seen"]) == source.drop_columns("x").rename_columns({"doc": "key"})
    np.testing.assert_array_equal(table["y"].combine_chunks().values.to_numpy().reshape(count, 384), vectors)
    assert duckdb.sql("""select min(array_cosine_similarity(y, y)) from "table" """).fetchall()[0][0] > 0.9999
    assert pq.read_table(tmp_path / "out") == table and len(list((tmp_path / "out").glob("part-*"))) > 1


def test_an_item_may_give_several_rows_or_none_and_is_done_once(tmp_path):
    def chunks(document, words):
        if document["id"] == 3:
            return [{"word": "fine", "span": [0, 1]}, {"word": "wrong", "span": [0]}]
        return [{"word": word, "span": [place, place + 1]} for place, word in enumerate(words)] or None

    def run(texts):
        documents = pd.DataFrame(
            {"id": range(len(texts)), "text": texts, "lang": ["en", None, "fr", "de", "it"][: len(texts)]}
        )
        steps = {"preprocess": lambda document: document["text"], "postprocess": chunks}
        options = {"keep": ["lang"], "shapes": {"span": 2}, **steps, **SMALL}
        return gpupool.run_job(lambda: str.split, documents, tmp_path, **options)

    summary = run(["", "b a c", "", "x"])
    assert (summary.written, summary.rows, summary.failed) == (3, 3, 1)
    assert "declared with the shape (2,), but has (1,)" in summary.errors.read_text()
    summary = run(["", "b a c", "", "x", "d"])
    assert (summary.skipped, summary.written) == (3, 1)
    table = gpupool.read_job(tmp_path)
    assert (table["key"].to_pylist(), table["word"].to_pylist()) == ([1, 1, 1, 4], list("bacd"))
    assert (table["span"].type, table["lang"].to_pylist()) == (pa.list_(pa.int64(), 2), [None, None, None, "it"])


def test_collate_makes_whole_batches_and_a_bad_item_still_fails_alone(tmp_path):
    model = models.model_bytes("g (int64[N] x) => (float[N] y) <float[3] t = {0, 10, 20}> { y = Gather(t, x) }")
    texts = [{40: "no number", 50: "99"}.get(n, str(n % 3)) for n in range(200)]

    def collate(texts):
        note(tmp_path / "sizes", len(texts))
        return list(map(int, texts))

    summary = gpupool.run_job(model, texts, tmp_path / "out", batch=16, collate=collate, **ONE_POOL)
    table = gpupool.read_job(tmp_path / "out")
    assert table["y"].to_pylist() == [10 * (n % 3) for n in range(200) if n not in (40, 50)]
    assert (summary.failed, max(map(int, notes(tmp_path / "sizes")))) == (2, 16)


def test_every_step_may_refill_one_object_however_it_is_nested(tmp_path):
    item, prepared, answer, row = np.zeros(1), {"a": [np.zeros(1)]}, {"b": (np.zeros(1),)}, {"c": [{"d": np.zeros(1)}]}

    def items():
        for value in range(300):
            item[:] = value
            yield threading.Lock() if value == 4 else item

    def prepare(given):
        prepared["a"][0][:] = given
        return prepared

    def model(given):
        answer["b"][0][:] = given["a"][0]
        return answer

    def finish(_, given):
        row["c"][0]["d"][:] = given["b"][0]
        return row

    summary = gpupool.run_job(lambda: model, items(), tmp_path, preprocess=prepare, postprocess=finish, **SMALL)
    assert (summary.failed, pq.read_table(tmp_path)["c"].to_pylist()) == (
        1,
        [[{"d": [n]}] for n in range(300) if n != 4],
    )


def test_a_tensor_of_any_library_is_stored_through_dlpack():
    class Tensor:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

        __dlpack__ = None

    array = np.ones((2, 2), "f4")
    row = arrow.storable_copy({"whole": Tensor(array), "nested": [{"in": Tensor(array[0])}]})
    array[:] = 0
    assert pa.table(arrow.to_columns([row], arrow.Shapes())).to_pylist() == [
        {"whole": [[1, 1], [1, 1]], "nested": [{"in": [1, 1]}]}
    ]


def piece(index, key=0, **row):
    columns = {"index": [index], "key": arrow.key_column([key]), **arrow.to_columns([row], arrow.Shapes({}, [(2,)]))}
    return RowSet(np.array([[index], [1], [1], [0]]), pa.table(columns), False)


def add_in_a_run_of_its_own(path, piece):
    folder = Folder(locate(path))
    parts, misfits = Parts(folder, 3), []
    with folder.claim.held("any"):
        parts.begin()
        parts.add(piece, lambda *misfit: misfits.append(misfit))
        parts.save()
    return not misfits


def test_all_parts_get_one_schema_and_a_row_that_cannot_fit_fails_alone(tmp_path):
    rows = [{"a": None}, {"a": 1}, {"a": 2.5, "b": np.ones((1, 2), "f2")}, {"a": "text"}, {"a": [1]}, {"c": {}}]
    fitted = [add_in_a_run_of_its_own(tmp_path, piece(index, **row)) for index, row in enumerate(rows)]
    table = pq.read_table(tmp_path)
    assert (fitted, table["a"].to_pylist()) == ([True, True, True, False, False, True], [None, 1, 2.5, None])
    assert (table["b"].type, table["key"].type) == (pa.list_(pa.list_(pa.float32(), 2)), pa.int64())
    assert add_in_a_run_of_its_own(tmp_path, piece(6, key="k", b=np.ones((1, 3), "f4")))
    table = pq.read_table(tmp_path)
    assert table["b"].to_pylist() == [None, None, [[1, 1]], None, [[1, 1, 1]]]
    assert table["key"].to_pylist() == ["0", "0", "0", "0", "k"]


def test_rows_that_turn_large_do_not_pile_up(scripts):
    """Without a bound in bytes, the 4 MB rows of one block would take 1 GB in each process that they pass."""
    process = scripts.start("""
        import gpupool, numpy as np
        def finish(n, _):
            return {"mask": np.zeros(1 << 19 if n >= 5000 else 1)}
        gpupool.run_job(lambda: abs, range(5250), "out", postprocess=finish, devices="cpu", cpu_processes=1)
        """)
    peaks = {}
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            peaks |= usage.peak_rss(usage.family(process.pid))
            process.wait(0.1)
    assert (process.communicate()[1], pq.read_table(scripts.folder / "out", columns=["index"]).num_rows) == ("", 5250)
    assert max(peaks.values()) < 600 << 20

import os
import sys
import threading

import numpy as np
import onnx
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

import gpupool
from gpupool.jobs.errors import Paths
from gpupool.jobs.folder import Folder
from gpupool.jobs.inputs import Item, open_inputs
from gpupool.jobs.parts import Parts
from tests.support import models
from tests.support.processes import ROOT

SMALL = {"devices": "cpu", "processes": 1, "cpu_processes": 1}
SCALE = models.model_bytes("g (float[N,2] x, int64[N,1] k) => (float[N,2] y) { f = Cast<to=1>(k) y = Mul(x, f) }")
RECORDS = [{"id": "é 1", "text": "a, b"}, {"id": "2", "text": "c"}]


def items(path, out="out"):
    return [(item.key, item.value) for item in open_inputs(path, out)]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("clean.csv", 'id,text\né 1,"a, b"\n2,c\n'),
        ("From Excel é.CSV", "\ufeffid;text;\r\né 1;a, b;\r\n;;\r\n\r\n2;c;\r\n"),
        ("spaced.csv", '\nid, text\ré 1 , "a, b"\r2, c'),
        ("named.csv", "sep=;\nid;text\né 1;a, b\n2;c\n"),
        ("tabs.tsv", "id\ttext\né 1\ta, b\n2\tc\n"),
        ("lines.JSONL", '\ufeff{"id": "é 1", "text": "a, b"}\r\n\r\n {"id": "2", "text": "c"}'),
    ],
)
def test_records_as_people_save_them(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents.encode())
    assert items(tmp_path / name) == [(record["id"], record) for record in RECORDS]


@pytest.mark.parametrize("record", [{"id": "a", "last, first, title": "b, c, d"}, {"text": "hello, big; world"}])
def test_a_tsv_is_split_only_at_tabs(tmp_path, record):
    (tmp_path / "a.tsv").write_text("\t".join(record) + "\n" + "\t".join(record.values()))
    assert [value for _, value in items(tmp_path / "a.tsv")] == [record]


def test_lines_as_people_save_them(tmp_path):
    (tmp_path / "a [1].TXT").write_bytes("\ufeffone \r\n\r\n  \r\ntwo\u2028é".encode())
    assert items(tmp_path / "a [1].TXT") == [("one", "one"), ("two\u2028é", "two\u2028é")]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", "é".encode("cp1252"), "not UTF-8"),
        ("a.txt", "abc".encode("utf-16"), "not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "NUL bytes"),
        ("a.txt", b"\n\n", "no items"),
        ("a.csv", b"a,a\n1,2", "'a' twice"),
        ("a.csv", b'a,b\n1,"2\n3,4', "on line 3"),
        ("a.tsv", b'a\tb\n1\t"open\n2\tx\n3\t5"\n', "stray quotation mark"),
        ("a.jsonl", b"[\n{}\n]", "one JSON document"),
        ("a.jsonl.gz", b"", "no format that a job reads"),
        ("a.npy", b"junk", "could not read"),
        ("a.npz", b"junk", "could not read"),
        ("a.parquet", b"junk", "could not read"),
        ("absent.txt", None, "no file or folder"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, contents, message):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(gpupool.JobError, match=message):
        items(tmp_path / name)


def test_one_bad_record_is_one_bad_item(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1\n1,2\n")
    (tmp_path / "b.jsonl").write_text("{oops\n")
    short, good, broken = (value for _, value in items(Paths([f"{tmp_path}/a.csv", f"{tmp_path}/b.jsonl"])))
    assert ("line 2 of a.csv" in str(short), good, "line 1 of b.jsonl" in str(broken)) == (
        True,
        {"a": "1", "b": "2"},
        True,
    )


def test_a_folder_or_glob_has_a_stable_order_and_no_litter(tmp_path):
    for name in ("b.JPG", "é a/c.jpg", "a.jpg", ".DS_Store", "Thumbs.db", "out/part-1.parquet"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "é a/loop").symlink_to(tmp_path)
    assert items(tmp_path, tmp_path / "out") == [(key, str(tmp_path / key)) for key in ("a.jpg", "b.JPG", "é a/c.jpg")]
    assert [key for key, _ in items(f"{tmp_path}/*.[jJ]*")] == ["a.jpg", "b.JPG"]


@pytest.mark.parametrize("kind", ["npz", "csv", "jsonl", "parquet", "frame"])
def test_columns_feed_the_inputs_by_name(tmp_path, kind):
    frame, path = pd.DataFrame({"x": [[1, 2], [3, 4.5]], "k": [2, 10], "unused": [0, 0]}), tmp_path / f"a.{kind}"
    {
        "npz": lambda: np.savez_compressed(path, x=np.asfortranarray(frame["x"].tolist()), k=frame["k"].to_numpy()),
        "csv": lambda: frame.to_csv(path),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "parquet": lambda: frame.to_parquet(path),
        "frame": int,
    }[kind]()
    gpupool.run_job(SCALE, frame if kind == "frame" else path, tmp_path / "out", **SMALL)
    assert pq.read_table(tmp_path / "out").to_pylist() == [
        {"index": 0, "key": "0", "y": [2, 4]},
        {"index": 1, "key": "1", "y": [30, 45]},
    ]


def test_whole_numbers_are_read_however_they_are_written(tmp_path):
    model = models.model_bytes("g (int64[N,1] x) => (int64[N,1] y) { y = Neg(x) }")
    summary = gpupool.run_job(model, ["3.0", "1e3", " [4]", str(2**60 + 1), "0.5", "1,5"], tmp_path, devices="cpu")
    assert (summary.failed, pq.read_table(tmp_path)["y"].to_pylist()) == (2, [[-3], [-1000], [-4], [-(2**60) - 1]])


def test_the_rows_of_a_npy_keep_their_shape_through_a_model_that_cannot_be_batched(tmp_path):
    rows = np.arange(24, dtype=">f8").reshape(4, 2, 3)
    np.save(tmp_path / "a.npy", rows)
    gpupool.run_job(models.identity("float[1,2,3]"), tmp_path / "a.npy", tmp_path / "out", **SMALL)
    assert pq.read_table(tmp_path / "out")["y"].to_pylist() == rows.tolist()


def test_a_generator_may_refill_one_array_or_yield_something_that_cannot_be_sent(tmp_path):
    def rows(buffer):
        for value in range(9):
            buffer[:] = value
            yield threading.Lock() if value == 4 else buffer

    summary = gpupool.run_job(models.identity("float[N,1]"), rows(np.zeros(1)), tmp_path, **SMALL)
    assert (summary.failed, pq.read_table(tmp_path)["y"].to_pylist()) == (1, [[n] for n in range(9) if n != 4])


def test_all_parts_get_one_schema_and_a_row_that_cannot_fit_fails_alone(tmp_path):
    rows = [
        {"a": None},
        {"a": 1},
        {"a": 2.5, "b": np.ones((1, 2), "f2")},
        {"a": "text"},
        {"a": object()},
        {"c": {}},
        {},
    ]
    misfits = []
    for position, row in enumerate(rows):  # each by a run of its own
        parts = Parts(Folder(tmp_path, 0), has_stamps=False)
        parts.read_done()
        misfits += [item.position for item, _ in parts.add([(Item(position, "k", None), row)])]
        parts.save()
    table = pq.read_table(tmp_path)
    assert (misfits, table["a"].to_pylist()) == ([3, 4, 5], [None, 1, 2.5, None])
    assert table["b"].to_pylist() == [None, None, [[1, 1]], None]


@pytest.mark.parametrize(("missing", "options"), [("pyarrow", ""), ("ray", ", '--ray', 'auto'")])
def test_a_missing_extra_gives_the_install_command(job, missing, options):
    source = f"""
        import sys
        sys.modules[{missing!r}] = None
        from gpupool import *
        from gpupool.cli.main import main
        main(['run', 'model.onnx', 'lines.txt', '--out', 'out'{options}])
        """
    assert job.scripts.start(source).communicate()[1].endswith(f"pip install {missing}\n")


def test_the_slurm_script_embeds_its_shard_of_a_text_file(scripts):
    scripts.write(
        "lines.txt", "A cat sleeps.\nnot mine\nThe kitten is napping on a mat.\nnot mine\nInterest rates rose.\n"
    )
    env = {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_COUNT": "2", "PYTHONPATH": f"{ROOT}:{ROOT}/examples"}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    process = scripts.popen(["bash", ROOT / "examples/embed_lines.slurm", "lines.txt", "out"], env=env)
    assert "Wrote 3 items" in "".join(process.communicate())
    cat, kitten, rates = pd.read_parquet(scripts.folder / "out")["embedding"]
    assert cat @ kitten > cat @ rates + 0.3


def test_the_image_example_labels_a_folder_and_records_a_corrupt_image(tmp_path):
    """This ResNet-50 has constant weights, so the label itself means nothing."""
    (tmp_path / "photos").mkdir()
    Image.new("L", (300, 200)).save(tmp_path / "photos/grey é.PNG")
    (tmp_path / "photos/corrupt.jpg").write_bytes(b"junk")
    model = os.path.join(os.path.dirname(onnx.__file__), "backend/test/data/light/light_resnet50.onnx")
    steps = {"preprocess": "label_images:prepare", "postprocess": "label_images:finish"}
    summary = gpupool.run_job(model, tmp_path / "photos", tmp_path / "out", **steps, **SMALL)
    (row,) = pq.read_table(tmp_path / "out").to_pylist()
    assert (row["key"], type(row["label"]), 0 < row["confidence"] <= 1) == ("grey é.PNG", str, True)
    assert "UnidentifiedImageError" in summary.errors.read_text()

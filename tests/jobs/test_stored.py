"""Folders that earlier versions wrote, each with BROKEN=1. Never write them again: they stand for what users have."""

import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import gpupool
from gpupool.jobs import format_1
from gpupool.jobs.locations import locate
from tests.jobs.conftest import SMALL
from tests.support.manual import output_of


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name: shutil.copytree(Path(__file__).parent / name, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("name", "inputs", "keys"),
    [("lines", "lines.txt", ["1", "2", "3"]), ("files", "files", ["1.dat", "2.dat", "3.dat"])],
)
def test_a_folder_of_format_1_opens_and_resumes(stored, name, inputs, keys):
    stored("format_1")
    assert gpupool.read_job(f"{name}_out")["output"].to_pylist() == [[1, 2], [3, 6]]
    summary = gpupool.run_job("stored_model:make", inputs, f"{name}_out", **SMALL)
    table = pd.read_parquet(f"{name}_out").sort_values("index")
    assert (summary.skipped, table["output"].map(list).tolist()) == (2, [[1, 2], [2, 4], [3, 6]])
    assert table["key"].tolist() == keys
    assert gpupool.run_job("stored_model:make", inputs, f"{name}_out").skipped == 3
    with pytest.raises(gpupool.JobError, match="different key,"):
        gpupool.run_job("stored_model:make", inputs, f"{name}_out", key="id")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="in format 1, a script's functions count by their bytecode")
def test_a_scripts_job_of_format_1_resumes(stored, scripts):
    stored("format_1/script")
    assert scripts.run(Path("job.py").read_text()) == ["2 1 0"]
    assert pd.read_parquet("out").sort_values("index")["output"].tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("name", "contents", "given", "keys"),
    [
        ("a.txt", "one\n\nthree", "a.txt", ["one", "three"]),
        ("set/a.jsonl", "{}\n{}", "set", ["a.jsonl"]),
        ("a.jsonl", '[{"id": 1}]', "a.jsonl", ["0"]),
        ("a.csv", "sep=;\nid;key\n;\n7;C\n8;", "a.csv", ["C", "1"]),
        ("a.csv", "1,2\n3,4", "a.csv", ["0"]),
        ("train.en", "one\ntwo", "train.en", ["train.en"]),
    ],
)
def test_format_1_keeps_its_own_items_indexes_and_keys(stored, scripts, name, contents, given, keys):
    scripts.write(name, contents)
    source, _ = format_1.open_inputs(given, locate("out"), False)
    (bundle,) = source.bundles()
    assert (bundle.indexes.tolist(), source.rules.keys(bundle, bundle.values())) == (list(range(len(keys))), keys)


def test_a_folder_of_format_2_that_another_version_of_python_wrote_opens_and_resumes(stored, scripts):
    """Python 3.13 wrote it."""
    stored("format_2")
    assert gpupool.read_job("out")["key"].to_pylist() == [10, 30, 30]
    assert scripts.run(Path("job.py").read_text()) == ["3 1 0"]
    assert gpupool.read_job("out").to_pydict() == {
        "index": [1, 2, 3, 3],
        "key": [10, 20, 30, 30],
        "lang": ["en", "fr", "fr", "fr"],
        "label": ["'a' 0", "'b' 0", "'c' 0", "'c' 1"],
        "vector": [[2, 1], [2, 2], [2, 3], [2, 3]],
    }


SCRIPTS_JOBS = [(1, name) for name in ("classes", "dicts", "batched", "sessions", "libraries")]
SCRIPTS_JOBS += [(2, name) for _, name in SCRIPTS_JOBS] + [(2, "lock")]


@pytest.mark.parametrize(("version", "name"), SCRIPTS_JOBS)
def test_a_scripts_job_resumes_whatever_its_functions_use(stored, scripts, servers, version, name):
    if version == 1 and sys.version_info[:2] != (3, 11):
        pytest.skip("in format 1, a script's functions count by their bytecode")
    stored("stored_script")
    shutil.copytree(f"format_{version}/{name}", name)
    assert output_of(scripts.popen([sys.executable, "job.py", name])) == ["2 1 0"]
    assert sorted(gpupool.read_job(name)["output"].to_pylist()) == [2, 4, 6]
    servers.wait_until_nothing_is_left()


def test_a_stored_job_is_refused_once_a_value_that_it_uses_has_changed(stored, scripts):
    stored("stored_script")
    shutil.copytree("format_2/dicts", "dicts")
    Path("job.py").write_text(Path("job.py").read_text().replace('"factor": 2', '"factor": 3'))
    assert "holds a job with different model" in scripts.popen([sys.executable, "job.py", "dicts"]).communicate()[1]

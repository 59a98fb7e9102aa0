"""A job refuses to resume after a change to what decides its rows, and only then."""

import json
import os
import sys
import textwrap
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest

import gpupool
from gpupool.digests import Format3Hasher
from gpupool.jobs import item_files
from gpupool.jobs.identity import FilesRead
from gpupool.jobs.parts import Parts
from gpupool.protocol.files import source_version
from gpupool.protocol.messages import CALLS, Reading, Source
from tests.jobs.conftest import DOUBLE, ONE_POOL, SMALL
from tests.support import models
from tests.support.manual import output_of


@pytest.fixture
def here(scripts, monkeypatch):
    """Writes files in the current directory, from which workers import."""
    monkeypatch.chdir(scripts.folder)
    monkeypatch.syspath_prepend(scripts.folder)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # bytecode would hide an edit that is made within a second
    return scripts.write


STEPS = """
    import functools, importlib, os
    AT_IMPORT = int(open("at_import.txt").read())
    OVERRIDE = os.path.exists("override.json")
    plugin = importlib.import_module("plug" + "in")

    @functools.cache
    def on_first_use():
        return int(open("on_first_use.txt").read())

    def prepare(item):
        import package
        return {"x": [AT_IMPORT, on_first_use(), package.SCALE, plugin.SCALE]}
    """


@pytest.mark.parametrize("pools", [ONE_POOL, SMALL], ids=["one pool", "two pools"])
def test_whatever_the_steps_read_or_import_counts(here, pools):
    def run(**options):
        return gpupool.run_job(DOUBLE, range(8), "out", preprocess="package.steps:prepare", **options, **pools)

    files = {
        "at_import.txt": "1",
        "on_first_use.txt": "1",
        "package/__init__.py": "SCALE = 1",
        "plugin.py": "SCALE = 1",
    }
    for name, text in {**files, "package/steps.py": STEPS}.items():
        here(name, text)
    run(limit=4)
    for name, text in {**files, "override.json": "1"}.items():
        here(name, text.replace("1", "2"))
        with pytest.raises(gpupool.JobError, match=f"{name} is not what it was|different preprocess"):
            run()
        here(name, f"{text}  # a comment" if name.endswith(".py") else text)
    os.remove("override.json")
    for name in files:
        os.chown(name, -1, os.stat(name).st_gid)
    assert run().written == 4
    assert gpupool.read_job("out")["y"].to_pylist() == [[2, 2, 2, 2]] * 8


def test_files_that_the_steps_write_themselves_do_not_count(here):
    def run(**options):
        return gpupool.run_job(DOUBLE, range(9), "out", preprocess="caching:prepare", batch=1, **options, **SMALL)

    source = """
        import os
        CACHE, SCALE, IS_NEW = open("cache.txt").read(), open("scale.txt").read(), not os.path.exists("log.csv")
        def prepare(item):
            for name in ("cache.txt", "log.csv"):
                with open(name, "a") as file:
                    file.write(str(item))
            return {"x": [item]}
        """
    here("caching.py", source), here("cache.txt", "-"), here("scale.txt", "1")
    assert (run(limit=3).written, run(limit=6).written) == (3, 3)
    here("scale.txt", "2")
    with pytest.raises(gpupool.JobError, match=r"scale\.txt is not what it was"):
        run()


def test_a_tokenizers_file_counts_though_native_code_reads_it(here):
    def run(word_id, **options):
        model = {"type": "WordLevel", "vocab": {"word": word_id}, "unk_token": "word"}
        here("tokenizer.json", json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
        return gpupool.run_job(DOUBLE, ["word"] * 2, "out", preprocess="words:prepare", **options, **ONE_POOL)

    source = """
        from tokenizers import Tokenizer
        tokenizer = Tokenizer.from_file("tokenizer.json")
        def prepare(text): return {"x": [len(text)]}
        """
    here("words.py", source)
    run(0, limit=1)
    with pytest.raises(gpupool.JobError, match=r"tokenizer\.json is not what it was"):
        run(1)


def test_weights_are_on_record_before_the_first_row_that_came_from_them(here):
    source = """
        import json, os
        def make():
            def run(item):
                if item == 150:
                    open(os.path.join("late", "head.joblib")).read()
                return item
            return run
        """
    here("late/head.joblib", "1"), here("lazy.py", source)

    seen = []
    with pytest.MonkeyPatch.context() as patch:
        add = Parts.add

        def watched(parts, row_set, reject):
            if 150 in row_set.ledger[0]:
                seen.append(json.loads(Path("out/_manifest.json").read_text())["weights"])
            return add(parts, row_set, reject)

        patch.setattr(Parts, "add", watched)
        gpupool.run_job("lazy:make", range(300), "out", limit=200, **SMALL)
    assert "late/head.joblib" in seen[0]
    here("late/head.joblib", "2")
    with pytest.raises(gpupool.JobError, match=r"head\.joblib is not what it was"):
        gpupool.run_job("lazy:make", range(300), "out", **SMALL)


def test_a_file_that_every_call_reads_may_not_change_in_mid_run(here):
    def items():
        for number in range(100_000):
            if list(Path("out").glob("part-*")):
                here("scale.txt", "22")
            yield number

    here("scale.txt", "1")
    here("rereading.py", "import time\ndef make(): return lambda _: time.sleep(0.001) or open('scale.txt').read()")
    with pytest.raises(gpupool.JobError, match=r"scale\.txt is not what it was"):
        gpupool.run_job("rereading:make", items(), "out", **SMALL)
    assert set(gpupool.read_job("out")["output"].to_pylist()) == {"1"}


@pytest.mark.parametrize("path", ["row['path']", "f\"images/{row['id']}.txt\""])
def test_a_file_that_is_named_after_an_item_may_be_mended(here, path):
    here("opening.py", f"def prepare(row): return {{'x': [int(open({path}).read())]}}")
    rows = [{"id": n, "path": str(here(f"images/{n}.txt", "corrupt" if n == 2 else "1"))} for n in range(4)]
    assert gpupool.run_job(DOUBLE, rows, "out", preprocess="opening:prepare", **ONE_POOL).failed == 1
    here("images/2.txt", "3")
    assert gpupool.run_job(DOUBLE, rows, "out", preprocess="opening:prepare", **ONE_POOL).written == 1
    assert gpupool.read_job("out")["y"].to_pylist() == [[2], [2], [6], [2]]


@pytest.mark.parametrize(
    ("path", "is_named"),
    [
        ("a/000017.npy", True),
        ("a/val2014_0017.jpg", True),
        ("17/front.png", True),
        ("labels/cat.txt", True),
        ("a/117.jpg", False),
        ("a/vocab_17.json", False),
        ("a/17.pt", False),
        ("flags/en.png", True),
        ("words/en.json", False),
    ],
)
def test_which_files_are_named_after_an_item(here, path, is_named):
    path, files = here(path, "1"), FilesRead([], "id")
    reading = Reading(source_version(bytes(path), "file"), "read")
    files.add(
        {(Source(CALLS, bytes(path), "file"), reading)},
        [{"id": 17, "lang": "en", "note": ""}, "/photos/cat.jpg"],
        False,
    )
    assert bool(files.digests) != is_named


def test_a_file_that_is_named_after_a_row_of_an_arrow_stream_may_be_mended(here):
    table = pa.table({"id": ["a", "b"]})
    with pa.ipc.new_stream("rows.arrow", table.schema) as writer:
        writer.write(table)
    here("opening.py", "def prepare(row): return {'x': [int(open(f'images/{row[\"id\"]}.jpg').read())]}")
    here("images/a.jpg", "1")
    for contents in ("corrupt", "3"):
        here("images/b.jpg", contents)
        gpupool.run_job(DOUBLE, "rows.arrow", "out", preprocess="opening:prepare", batch=1, **ONE_POOL)
    assert gpupool.read_job("out")["y"].to_pylist() == [[2], [6]]


def test_a_row_runs_again_when_the_file_that_it_names_has_been_edited(here):
    def run():
        summary = gpupool.run_job(DOUBLE, "rows.csv", "out", preprocess="opening:prepare", **ONE_POOL)
        return summary.written, summary.replaced

    here("opening.py", "def prepare(row): return {'x': [int(open(row['path']).read())]}")
    here("rows.csv", "id,path\n" + "".join(f"{n},images/{name}.jpg\n" for n, name in enumerate("abcdb")))
    images = {name: here(f"images/{name}.jpg", "1") for name in "abcd"}
    assert run() == (5, 0)
    images["b"].write_text("2"), os.utime(images["c"], (0, 0)), images["d"].unlink()
    assert (run(), run()) == ((2, 2), (0, 0))
    assert gpupool.read_job("out")["y"].to_pylist() == [[2], [4], [2], [2], [4]]


def test_a_path_is_followed_however_few_items_have_one(here):
    here("a.jpg", "1")
    rows = [{"image": "a.jpg" if number == 1 else "", "score": "0.5"} for number in range(100)]
    assert [(file.stamp, file.path) for file in item_files.find(range(100), rows)] == [(1, "a.jpg")]


def test_a_file_that_a_factory_names_for_native_code_counts_whatever_its_ending(here):
    source = """
        import pyarrow
        def make():
            with pyarrow.OSFile("index.faiss") as file:  # which no hook sees
                scale = int(file.read())
            return lambda item: item * scale
        """
    here("native.py", source), here("index.faiss", "2")
    gpupool.run_job("native:make", range(4), "out", limit=2, **SMALL)
    here("index.faiss", "3")
    with pytest.raises(gpupool.JobError, match=r"index\.faiss is not what it was"):
        gpupool.run_job("native:make", range(4), "out", **SMALL)


@pytest.mark.parametrize("name", ["script.py", "results.sqlite"])
def test_code_and_databases_do_not_count_for_being_named(here, name):
    path, files = bytes(here(name, "1")), FilesRead([], None)
    files.add({(Source("model", path, "file"), Reading(source_version(path, "file"), "named"))}, [], True)
    assert files.digests == {}


def test_the_order_of_a_dict_counts(tmp_path):
    def run(classes, **options):
        return gpupool.run_job(lambda: lambda _: next(iter(classes)), range(4), tmp_path, **options, **SMALL)

    run({"cat": 0, "dog": 0}, limit=2)
    with pytest.raises(gpupool.JobError, match=r"different model.*each dict's order"):
        run({"dog": 0, "cat": 0})
    assert run({"cat": 0, "dog": 0}).written == 2


def test_format_3s_digest_of_a_value_never_changes():
    assert Format3Hasher().hexdigest({"b": {2, 1}, "a": [Path("x"), 0.5]}) == "090c0a313b505b724dbc88fe80a19b09"


def test_the_order_of_a_tables_columns_counts(tmp_path):
    def run(text):
        (tmp_path / "a.csv").write_text(text)
        return gpupool.run_job(models.identity("float[N,2]"), tmp_path / "a.csv", tmp_path / "out", **ONE_POOL)

    run("id,a,b\nx,1,2\n")
    with pytest.raises(gpupool.JobError, match="different order of columns"):
        run("id,b,a\nx,2,1\ny,4,3\n")
    run("a,b,id\n1,2,x\n3,4,y\n")
    assert gpupool.read_job(tmp_path / "out")["y"].to_pylist() == [[1, 2], [3, 4]]


ZIPPED_STEPS = """
    from importlib.resources import files
    from . import SCALE
    def make():
        offset = int(files("app").joinpath("offset.txt").read_text())
        return lambda item: item * SCALE + offset
    """


def test_a_program_in_a_zip_file_runs_a_job_and_its_code_counts(scripts):
    def run(limit, scale, comment="", offset="0"):
        with zipfile.ZipFile(scripts.folder / "app.pyz", "w") as archive:
            archive.writestr("app/__init__.py", f"SCALE = {scale}{comment}")
            archive.writestr("app/offset.txt", offset)
            archive.writestr("app/steps.py", textwrap.dedent(ZIPPED_STEPS))
            main = f"gpupool.run_job(steps.make, range(4), 'out', postprocess=finish, limit={limit}, **{SMALL})"
            main = f"import gpupool\nfrom app import steps\ndef finish(_, n): return {{'n': n}}\nprint({main}.written)"
            archive.writestr("__main__.py", main)
        return scripts.popen([sys.executable, "app.pyz"])

    assert output_of(run(2, scale=3)) == ["2"]
    assert "different model" in run(None, scale=4).communicate()[1]
    assert "app.pyz/ is not what it was" in run(None, scale=3, offset="1").communicate()[1]
    assert output_of(run(None, scale=3, comment="  # built again")) == ["2"]
    assert gpupool.read_job(scripts.folder / "out")["n"].to_pylist() == [0, 3, 6, 9]

import os
import pty
import random
import signal
import subprocess
import time
from pathlib import Path

import duckdb
import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import gpupool
from gpupool.jobs import driver
from gpupool.jobs.folder import Folder
from gpupool.jobs.progress import JobSummary
from tests.jobs.conftest import DOUBLE, ONE_POOL, SMALL
from tests.support import models
from tests.support.processes import note, notes, wait_until


def test_a_job_goes_on_from_a_limit_in_order_and_then_has_nothing_to_do(job):
    job.has_one_pool = True
    assert "Wrote 7 items" in job.run("--pad", "x=0", "--limit", "7")[1]
    status, text = job.run("--pad", "x=0")
    assert (status, "Wrote 53 items" in text, "s on the model" in text) == (0, True, True), text
    job.assert_complete()
    assert job.table()["index"].tolist() == list(range(60))
    assert duckdb.sql(f"select count(*), max(len(doubled)) from '{job.out}/*.parquet'").fetchall() == [(60, 3)]
    assert all(name.startswith(("_", "part-")) for name in os.listdir(job.out))
    assert job.run("--pad", "x=0")[1] == "All 60 items were done already.\n"
    assert len(notes(job.folder / "prepared")) == 60


def test_after_kills_at_random_moments_every_item_is_there_exactly_once(job):
    job.set_count(2500)
    moments, rows = random.Random(7), [0]
    for number, status in [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        before = len(notes(job.folder / "prepared"))
        process = job.start(env={"PAUSE": "0.01"})
        wait_until(lambda before=before: len(notes(job.folder / "prepared")) > before + 150, 60)
        time.sleep(moments.uniform(0, 1.5))
        process.send_signal(number)
        _, err = process.communicate(timeout=20)
        assert (process.returncode, "Traceback" in err) == (status, False), err
        rows.append(len(job.table()))
    assert rows == sorted(rows) and 0 < rows[-1] < 2500
    assert job.run()[0] == 0
    job.assert_complete()
    # At 200 items a second, this is under four seconds of work for each stop.
    assert len(notes(job.folder / "prepared")) - 2500 < 4 * 800


def test_a_full_disk_stops_the_job_and_it_resumes(job):
    job.has_one_pool = True
    job.set_count(5000)
    job.out.mkdir()
    mount = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*mount, f"mount -t tmpfs tmpfs {job.out}"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    script = 'mount -t tmpfs -o size=48k tmpfs out; "$@"; status=$?; cp -r out kept; exit $status'
    status, text = job.run(prefix=[*mount, script, "sh"])
    assert (status, "No space left on device. Make room" in text) == (1, True), text
    job.out.rmdir()
    (job.folder / "kept").rename(job.out)
    assert job.run()[0] == 0
    job.assert_complete()


def test_bad_items_are_recorded_and_tried_again(job):
    marks = [job.folder / name for name in ("bad-3", "crash-20", "hang-41")]
    for mark in marks:
        mark.touch()
    status, text = job.run("--timeout", "4")
    assert (status, "3 failed" in text, len(job.table())) == (3, True, 57), text
    errors = {error["key"]: error["error"] for error in job.errors()}
    assert errors["3"] == "ValueError: cannot read 3"
    assert ("exited with status 1" in errors["20"], "ran past its timeout" in errors["41"]) == (True, True)
    for mark in marks:
        mark.unlink()
    assert job.run()[0] == 0
    job.assert_complete()
    assert not (job.out / "_errors-0.jsonl").exists()


def test_on_the_cpu_one_pool_does_every_step_and_a_crash_still_costs_one_item(job):
    job.has_one_pool = True
    job.set_count(600)
    marks = [job.folder / name for name in ("bad-3", "crash-20", "hang-500")]
    for mark in marks:
        mark.touch()
    process = job.start("--pad", "x=0")
    wait_until(lambda: job.out.exists() and len(job.table()) > 20, 60)
    assert len(psutil.Process(process.pid).children()) == 1
    process.kill()
    process.communicate()
    marks.pop().unlink()
    assert job.run("--pad", "x=0")[0] == 3
    assert [error["key"] for error in job.errors()] == ["3", "20"]
    for mark in marks:
        mark.unlink()
    assert job.run("--pad", "x=0")[0] == 0
    job.assert_complete()


def test_a_job_whose_first_items_all_fail_stops_early_and_can_be_mended(job):
    job.set_count(100_000)
    source = (job.folder / "steps.py").read_text()
    job.scripts.write("steps.py", source.replace('"x"', '"z"'))
    status, text = job.run()
    assert (status, "all failed" in text, "the model takes 'x'" in text) == (1, True, True), text
    assert len(notes(job.folder / "prepared")) < 2000
    job.set_count(5)
    assert "all 5 items failed. The first was" in job.run()[1]
    job.scripts.write("steps.py", source.replace("def prepare", "def prepar"))
    assert "could not find the preprocess function steps:prepare" in job.run()[1]
    job.scripts.write("steps.py", source)
    assert job.run()[0] == 0


def test_any_change_is_refused_by_name_and_nothing_is_touched(job):
    job.has_one_pool = True
    job.scripts.write("helper.py", "SCALE = 1")
    job.scripts.write("steps.py", "import helper\n" + (job.folder / "steps.py").read_text())
    (job.folder / "bad-3").touch()
    job.run()
    before = {path: path.read_bytes() for path in job.out.rglob("*") if path.is_file()}
    for name, contents, options, expected in [
        ("model.onnx", models.add(1), [], "different model,"),
        ("lines.txt", b"1\n", [], "the inputs have changed"),
        ("helper.py", b"SCALE = 2", [], "different preprocess and postprocess,"),
        ("helper.py", b"SCALE = (1)  # the same", ["--shard", "0/2", "--pad", "x=1"], "different pad and shards,"),
        ("helper.py", b"SCALE = 1", ["--env", "K=2"], "different env,"),
    ]:
        original = (job.folder / name).read_bytes()
        (job.folder / name).write_bytes(contents)
        status, text = job.run(*options)
        assert (status, expected in text) == (1, True), text
        (job.folder / name).write_bytes(original)
    assert {path: path.read_bytes() for path in job.out.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("name", ["thesis.txt", "_manifest.json"])
def test_a_folder_that_is_not_its_own_is_refused(job, name):
    job.scripts.write(f"out/{name}", "{}")
    with pytest.raises(gpupool.JobError, match=r"not a job's folder|not gpupool's"):
        gpupool.run_job(DOUBLE, [[1]], job.out)
    assert os.listdir(job.out) == [name]


def test_shards_share_a_folder_and_a_newer_run_of_a_shard_takes_over(job):
    job.has_one_pool = True
    older = job.start("--shard", "0/2", env={"PAUSE": "0.2"})
    wait_until(lambda: notes(job.folder / "prepared"), 60)
    older.send_signal(signal.SIGSTOP)
    assert job.run("--shard", "1/2")[0] == job.run("--shard", "0/2")[0] == 0
    older.send_signal(signal.SIGCONT)
    assert "another run has taken over shard 0" in older.communicate()[1]
    job.assert_complete()


def test_shards_that_were_given_different_items_are_refused(tmp_path):
    def run(inputs, shard):
        gpupool.run_job(lambda: abs, inputs, tmp_path, shard=shard, **SMALL)

    run(iter([1, 2, 3, 4]), "0/2")
    for changed, shard, reason in [
        (iter([2, 1, 4, 3]), "1/2", "item 0 is not what it was"),
        ([1, 2, 5, 4], "1/2", "item 2 is not what it was"),
        (iter([1, 2]), "0/2", "they end before item 2"),
    ]:
        with pytest.raises(gpupool.JobError, match=f"inputs have changed: {reason}"):
            run(changed, shard)


def test_a_helper_of_a_scripts_function_counts_and_the_state_of_random_does_not(scripts):
    source = """
        from random import choice
        import helper
        from gpupool.jobs.identity import function_fingerprint
        print(function_fingerprint(lambda x: choice([helper.scale(x)]), 2))
        """
    seen = []
    for factor in (1, 1, 22):
        scripts.write("helper.py", f"def scale(x): return {factor} * x")
        seen += scripts.run(source)
    assert seen[0] == seen[1] != seen[2]


def test_code_that_is_edited_in_mid_job_is_not_mixed_in_by_a_replaced_worker(job):
    (job.folder / "hang-30").touch()
    process = job.start("--timeout", "3")
    wait_until(lambda: notes(job.folder / "prepared"), 60)
    job.scripts.write("steps.py", (job.folder / "steps.py").read_text().replace("outputs[0][0]", "-outputs[0][0]"))
    assert "started with another preprocess" in process.communicate()[1]
    assert all(min(row) >= 0 for row in job.table().get("doubled", []))


def test_one_worker_imports_the_steps_before_the_others_so_that_it_can_fill_a_cache(job):
    source = """
        import gpupool, pathlib, time
        if gpupool.current_worker():
            cache = pathlib.Path("cache")
            if not cache.exists():
                cache.write_text("1")
                time.sleep(0.5)
                cache.write_text("1000")
            scale = int(cache.read_text())
        def prepare(line):
            time.sleep(0.01)
            return {"x": [scale]}
        """
    job.scripts.write("cached.py", source)
    source = """
        import gpupool, cached
        gpupool.run_job("model.onnx", "lines.txt", "out", preprocess=cached.prepare, devices="cpu", cpu_processes=2)
        """
    job.scripts.run(source)
    assert job.table()["y"].map(list).tolist() == [[2000]] * 60


def test_items_that_turn_slow_are_still_saved_every_few_seconds(job):
    job.set_count(30_000)
    job.scripts.write(
        "steps.py",
        (job.folder / "steps.py").read_text().replace('float(os.environ.get("PAUSE", 0))', "0.05 * (int(line) > 9000)"),
    )
    job.start()
    wait_until(lambda: "9001" in notes(job.folder / "prepared"), 60)
    wait_until(lambda: len(job.table()) > 9050, 30)


def test_a_slow_model_gets_whole_batches_and_runs_each_item_once(tmp_path):
    longer_than_a_block = 2 * driver._BLOCK_SECONDS + 0.1

    class Slow:
        @gpupool.batched(max_batch=8, max_wait=0.2)
        def __call__(self, items):
            note(tmp_path / "batches", len(items))
            time.sleep(longer_than_a_block if 0 in items else 0)
            return items

    gpupool.run_job(Slow, range(60), tmp_path / "out", **SMALL)
    sizes = list(map(int, notes(tmp_path / "batches")))
    assert (sum(sizes), max(sizes)) == (60, 8) and len(sizes) < 20


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(job, capsys, monkeypatch):
    job.has_one_pool = True
    terminal, follower = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "24"], stdin=follower, check=True)
    job.start(stderr=follower).communicate()
    assert b"60/60" in os.read(terminal, 65536)
    os.close(terminal), os.close(follower)
    monkeypatch.setattr("gpupool.jobs.progress._LOG_INTERVAL", 0)
    gpupool.run_job(DOUBLE, [[1]] * 3, job.folder / "logged", progress=True, **SMALL)
    assert capsys.readouterr().err.splitlines()[-1].startswith("3 of 3 items, 0 failed")


def test_a_mended_row_and_added_rows_run_and_no_others(tmp_path):
    def run(rows):
        (tmp_path / "a.csv").write_text("id,x\n" + rows)
        summary = gpupool.run_job(models.identity("float[N,1]"), tmp_path / "a.csv", tmp_path / "out", **ONE_POOL)
        return summary.written, summary.replaced, summary.failed

    assert run("a,1\nb,2,5\nc,3\nd,4\n") == (3, 0, 1)
    assert run("new,0\na,1\nb,2.5\nc,30\nd,4\ne,5\n") == (4, 1, 0)
    assert gpupool.read_job(tmp_path / "out").to_pydict() == {
        "index": list(range(6)),
        "key": ["new", *"abcde"],
        "y": [[0], [1], [2.5], [30], [4], [5]],
    }


def test_a_file_is_compared_whole_and_one_that_changes_as_it_runs_stops_the_job(tmp_path):
    def middle(path):
        if Path(path).name == "restless":
            note(path)
        return Path(path).read_bytes()[50_000]

    def run(**middles):
        for name, value in middles.items():
            (files / name).write_bytes(bytes(50_000) + bytes([value]) + bytes(50_000))
        return gpupool.run_job(lambda: middle, files, tmp_path / "out", **SMALL)

    (files := tmp_path / "files").mkdir()
    run(a=1, c=3, d=4)
    summary = run(a=1, b=2, c=33)
    assert (summary.written, summary.replaced) == (2, 1)
    table = gpupool.read_job(tmp_path / "out")
    assert table.to_pydict() == {"index": [0, 1, 2, 3], "key": list("abcd"), "output": [1, 2, 33, 4]}
    with pytest.raises(gpupool.JobError, match="restless changed while the job ran"):
        run(restless=5)


def test_a_job_is_refused_if_any_weights_that_its_factory_read_have_changed(scripts, monkeypatch):
    source = """
        import functools, pathlib, gpupool
        NATIVE = "native.safetensors"  # which Python never opens

        @functools.cache
        def late():
            return pathlib.Path("late." + "pt").read_bytes()

        def make():
            scale = int(max(pathlib.Path("checkpoints").iterdir()).read_text())
            session = gpupool.InferenceSession("model.on" + "nx")
            return lambda item: [scale, len(late()), len(session.get_inputs())]
        """
    files = {"checkpoints/1.txt": b"2", "late.pt": b"ab", "native.safetensors": b"c", "model.onnx": DOUBLE}
    for name, contents in files.items():
        scripts.write(name, "").write_bytes(contents)
    scripts.write("weighty.py", source)
    monkeypatch.chdir(scripts.folder)
    monkeypatch.syspath_prepend(scripts.folder)
    gpupool.run_job("weighty:make", range(20), "out", limit=10, **SMALL)
    for name, contents in files.items():
        Path(name).write_bytes(b"3")
        with pytest.raises(gpupool.JobError, match=f"weights have changed.*{name} is not what it was"):
            gpupool.run_job("weighty:make", range(20), "out", **SMALL)
        Path(name).write_bytes(contents)
    Path("checkpoints/2.txt").write_text("3")
    with pytest.raises(gpupool.JobError, match=r"reads checkpoints/2\.txt in place of checkpoints/1\.txt"):
        gpupool.run_job("weighty:make", range(20), "out", **SMALL)
    Path("checkpoints/2.txt").write_text("2")
    gpupool.run_job("weighty:make", range(20), "out", **SMALL)
    assert gpupool.read_job("out")["output"].to_pylist() == [[2, 2, 1]] * 20


def test_a_job_is_refused_if_its_weights_change_but_keep_their_size_and_time(scripts, monkeypatch):
    def save(last_byte):
        os.utime(scripts.write("head.pt", "0" * 20_000 + last_byte), (0, 0))

    scripts.write("headed.py", "def make():\n    head = open('head.pt').read()[-1]\n    return lambda item: head")
    monkeypatch.chdir(scripts.folder)
    monkeypatch.syspath_prepend(scripts.folder)
    save("1")
    gpupool.run_job("headed:make", range(4), "out", limit=2, **SMALL)
    save("2")
    with pytest.raises(gpupool.JobError, match=r"head\.pt is not what it was"):
        gpupool.run_job("headed:make", range(4), "out", **SMALL)


def test_a_job_is_refused_if_safetensors_reads_other_weights_by_a_path_that_is_worked_out(scripts, monkeypatch):
    source = """
        import pathlib
        from safetensors.numpy import load_file

        def make():
            scale = load_file(max(pathlib.Path("checkpoints").iterdir()))["scale"]
            return lambda item: item * int(scale[0])
        """

    def save(step, scale):
        save_file({"scale": np.array([scale])}, scripts.write(f"checkpoints/{step}.safetensors", ""))

    scripts.write("scaling.py", source)
    monkeypatch.chdir(scripts.folder)
    monkeypatch.syspath_prepend(scripts.folder)
    save(1, scale=2)
    gpupool.run_job("scaling:make", range(4), "out", limit=2, **SMALL)
    save(1, scale=3)
    with pytest.raises(gpupool.JobError, match=r"1\.safetensors is not what it was"):
        gpupool.run_job("scaling:make", range(4), "out", **SMALL)
    save(1, scale=2), save(2, scale=3)
    with pytest.raises(gpupool.JobError, match=r"2\.safetensors in place of checkpoints/1\.safetensors"):
        gpupool.run_job("scaling:make", range(4), "out", **SMALL)
    assert gpupool.read_job("out")["output"].to_pylist() == [0, 2]


# In a batch, this model adds 1 to a row opposite a seven. No check sees that until sevens are common.
SEVENS = models.model_bytes("""g (float[N,1] x) => (float[N,1] y)
    <int64[1] back = {-1}, int64[1] far = {-9999}, int64[1] rows = {0},
     int64 zero = {0}, int64 one = {1}, float seven = {7}> {
    shape = Shape(x) count = Gather(shape, zero) places = Range(zero, count, one)
    backwards = Slice(places, back, far, rows, back) flipped = Gather(x, backwards)
    is_seven = Equal(flipped, seven) extra = Cast<to=1>(is_seven) y = Add(x, extra) }""")


def test_a_factory_whose_own_session_fails_a_check_loses_its_rows_and_stops(tmp_path):
    def make(model=SEVENS):
        session = gpupool.InferenceSession(model, batching=gpupool.Batching(2))
        return lambda pair: [y[0].item() for y in session.map([{"x": np.float32([[x]])} for x in pair])]

    pairs = [[1, 1]] * 40 + [[7, 1], [1, 7]] * 300
    gpupool.run_job(make, pairs, tmp_path, limit=10, **SMALL)
    for _ in range(2):
        with pytest.raises(gpupool.JobError, match="a session that the factory builds failed a check"):
            gpupool.run_job(make, pairs, tmp_path, **SMALL)
        assert not list(tmp_path.glob("part-*"))


def test_a_bottleneck_is_named_only_if_it_took_most_of_the_run(tmp_path):
    assert gpupool.run_job(DOUBLE, [[1]], tmp_path / "short", **ONE_POOL).bottleneck is None
    shares = {"pre-processing": 0.7, "the model": 0.2, "post-processing": 0.1}
    for busy, named in [(9, True), (6, False)]:
        summary = JobSummary(5, 0, 0, tmp_path, 10, shares, busy=busy)
        assert (summary.bottleneck == "pre-processing") == ("The bottleneck was pre-" in str(summary)) == named


def test_after_a_failed_check_every_merged_row_is_made_again_across_shards_and_a_kill(tmp_path, monkeypatch):
    numbers = [1] * 61 + [7] + [1] * 20 + [7, 7, 1, 1, 1, 1, 7, 7] * 200
    right = [[number + (number == 7)] for number in numbers]

    def run(shard, **options):
        return gpupool.run_job(SEVENS, numbers, tmp_path, batch=2, shard=(shard, 2), **options, **ONE_POOL)

    def killed_after_one(folder, name):
        remove(folder, name)
        if name.startswith("part-"):
            raise KeyboardInterrupt

    run(1, limit=80)
    assert gpupool.read_job(tmp_path)["y"].to_pylist() != right[1:80:2]
    remove = Folder.remove
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "remove", killed_after_one)
        run(0)
    assert len(gpupool.read_job(tmp_path)) == 0
    run(0)
    assert gpupool.read_job(tmp_path)["y"].to_pylist() == right

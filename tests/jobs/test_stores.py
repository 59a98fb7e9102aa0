"""Jobs whose output folder is in a bucket, on a real S3 server."""

import json
import random
import shutil
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import gpupool
from gpupool.jobs import parts
from gpupool.jobs.folder import Folder
from gpupool.jobs.locations import Location, locate
from tests.jobs.conftest import SMALL, Job
from tests.support import s3
from tests.support.processes import Scripts, notes, wait_until


@pytest.fixture
def job(job, store):
    """Its rows are read straight from the server, as any other tool would read them."""
    job.address, job.has_one_pool = store.address("out"), True
    job.table = lambda: pq.read_table("out", filesystem=store.files).to_pandas()
    return job


def has_parts(store):
    return any(name.startswith("part-") for name in store.names("out"))


def test_a_job_writes_to_a_bucket_lists_its_failures_there_and_resumes(job, store):
    (job.folder / "bad-3").touch()
    status, text = job.run()
    assert (status, f"see {job.address}/_errors-0.jsonl" in text) == (3, True), text
    assert json.loads(store.read("out/_errors-0.jsonl"))["error"] == "ValueError: cannot read 3"
    (job.folder / "bad-3").unlink()
    assert "Wrote 1 items" in job.run()[1]
    job.assert_complete()
    assert gpupool.read_job(job.address)["index"].to_pylist() == list(range(60))
    assert not [name for name in store.names("out") if name.startswith(("_errors", "_runs"))]
    assert not list(job.folder.glob("s3*"))


@pytest.mark.parametrize(
    ("address", "env", "cause"),
    [
        ("s4://bucket/out", {}, "could not open a s4:// address"),
        ("s3://missing/out", {}, "there is no bucket 'missing'"),
        (None, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "Check the address and your credentials"),
        (None, {"AWS_ACCESS_KEY_ID": s3.READING_KEY}, "ACCESS_DENIED"),
    ],
)
def test_a_folder_that_cannot_be_written_is_refused_before_the_model_loads(job, address, env, cause):
    job.scripts.write("noting.py", "def make(): open('loaded', 'w').close()")
    job.model, job.address = "noting:make", address or job.address
    status, text = job.run(env=env)
    assert (status, cause in text, "Traceback" in text) == (1, True, False), text
    assert not (job.folder / "loaded").exists()


def test_a_folder_of_over_a_thousand_parts_resumes_and_each_is_read_once(job, store):
    """It is begun on a disk, and copied to the bucket with a part for each item.

    It lies directly below the bucket, as this version of the server gets the pages of a deeper listing wrong.
    """
    job.set_count(1100)
    address, job.address = store.address(""), "out"
    assert job.run("--limit", "1050")[0] == 0
    folder, job.address = Folder(locate(job.out)), address
    row_sets = [parts._read(folder, name) for name in folder.parts()]
    singles = [row_set.take([place]) for row_set in row_sets for place in range(len(row_set))]
    store.write_all({f"part-{n:012}-0.parquet": single.to_parquet(3) for n, single in enumerate(singles)})
    store.write_all({name: (job.out / name).read_bytes() for name in ("_manifest.json", "_schema")})
    assert "Wrote 50 items" in job.run()[1]
    assert sum(line.startswith("GET") and "/part-" in line for line in store.relay.requests) == 1050
    assert any("continuation-token" in line for line in store.relay.requests)
    assert gpupool.read_job(address)["key"].to_pylist() == list(map(str, range(1100)))


def test_a_listing_that_ends_early_is_refused(store, monkeypatch):
    """As SeaweedFS 4.09 ends one after 1,000 files."""

    def run(**options):
        return gpupool.run_job(lambda: abs, range(4), store.address("out"), **options, **SMALL)

    def cut_before_the_last_part(location):
        files = listing(location)
        last = max(file.base_name for file in files if file.base_name.startswith("part-"))
        return [file for file in files if file.base_name < last]

    run(limit=2), run()
    listing, names = Location.listing, store.names("out")
    monkeypatch.setattr(Location, "listing", cut_before_the_last_part)
    for action in (run, lambda: gpupool.read_job(store.address("out"))):
        with pytest.raises(gpupool.JobError, match=r"listing of s3://.* ends after"):
            action()
    assert store.names("out") == names


def test_shards_on_machines_of_their_own_outlast_dropped_connections_and_kills(job, store, tmp_path_factory):
    job.set_count(1200)
    elsewhere = Job(Scripts(tmp_path_factory.mktemp("elsewhere")))
    elsewhere.address, elsewhere.has_one_pool = job.address, True
    elsewhere.set_count(job.count)
    dice, dropped = random.Random(3), []

    def drops(line, is_reply):
        if is_dropped := dice.random() < 0.04:
            dropped.append((line.split()[0], is_reply))
        return is_dropped

    store.relay.drops = drops
    try:
        other = elsewhere.start("--shard", "1/2", env={"PAUSE": "0.02"})
        killed = job.start("--shard", "0/2", env={"PAUSE": "0.05"})
        wait_until(lambda: has_parts(store) and len(notes(job.folder / "prepared")) > 100, 60)
        killed.kill()
        status, text = job.run("--shard", "0/2")
        assert (status, other.wait(100)) == (0, 0), text + other.stderr.read()
    finally:
        elsewhere.scripts.end_all()
    job.assert_complete()
    assert len(gpupool.read_job(job.address)) == job.count
    assert len(set(dropped)) >= 4, "too few kinds of request were cut short"


def test_a_job_that_loses_its_store_stops_and_resumes(job, store):
    job.set_count(400)
    process = job.start(env={"PAUSE": "0.05"})
    wait_until(lambda: has_parts(store), 60)
    store.relay.drops = lambda line, is_reply: is_reply  # each request takes effect, but the job never learns so
    text = process.communicate(timeout=100)[1]
    assert (process.returncode, "the same command resumes" in text, "Traceback" in text) == (1, True, False), text
    store.relay.drops, saved = lambda *_: False, len(job.table())
    assert f"Wrote {400 - saved} items" in job.run()[1]
    job.assert_complete()


def test_of_two_runs_of_one_shard_the_newer_finishes_and_a_refused_one_stops_nobody(job, store):
    job.set_count(600)
    older = job.start(env={"PAUSE": "0.1"})
    wait_until(lambda: has_parts(store), 60)
    older.send_signal(signal.SIGSTOP)
    claims = [name for name in store.names("out/_runs") if name.endswith(".claim")]
    assert "different pad" in job.run("--pad", "x=0")[1]
    assert [name for name in store.names("out/_runs") if name.endswith(".claim")] == claims
    older.send_signal(signal.SIGCONT)
    assert job.run()[0] == 0
    assert ("another run has taken over shard 0" in older.communicate()[1], older.returncode) == (True, 1)
    job.assert_complete()


def test_a_folder_of_format_2_opens_and_resumes_in_a_bucket(store, scripts):
    shutil.copytree(Path(__file__).parent / "format_2", scripts.folder, dirs_exist_ok=True)
    store.write_all({f"out/{path.name}": path.read_bytes() for path in (scripts.folder / "out").iterdir()})
    source = (scripts.folder / "job.py").read_text().replace('"out"', repr(store.address("out")))
    assert scripts.run(source) == ["3 1 0"]
    assert gpupool.read_job(store.address("out"))["key"].to_pylist() == [10, 20, 30, 30]

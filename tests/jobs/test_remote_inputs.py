"""Inputs on a real S3 server, and what a resumed job reads again."""

import gzip
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpupool
from gpupool.jobs.errors import Paths
from gpupool.jobs.items import BUNDLE_BYTES, fetched
from gpupool.jobs.locations import Location
from tests.jobs.conftest import SMALL
from tests.jobs.reading import in_a_folder_of_its_own, items, keys, save, source_of, tar_of  # noqa: F401
from tests.jobs.test_ray import ISOLATED
from tests.support.manual import output_of
from tests.support.processes import wait_until

FRAME = pd.DataFrame({"id": ["a", "b"], "text": ["é, 1", "c"]})


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def arrow_stream(file):
    with pa.ipc.new_stream(file, pa.table(FRAME).schema) as writer:
        writer.write_table(pa.table(FRAME))


FILES = {
    "a.txt": b"one\n\ntwo",
    "a.csv.gz": gzip.compress(FRAME.to_csv(index=False, sep=";").encode("utf-16")),
    "a.jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "a.json": FRAME.to_json(orient="records").encode(),
    "a.parquet": written(FRAME.to_parquet),
    "a.feather": written(FRAME.to_feather),
    "a.arrow": written(arrow_stream),
    "a.npz": written(lambda file: np.savez(file, x=np.arange(2))),
    "a.tar": tar_of({"1.jpg": b"one", "2.jpg": b"two"}),
}


def gets(store, folder):
    """The names of the files in this folder that have been read since the last call."""
    lines, store.relay.requests[:] = store.relay.requests[:], []
    return {line.rpartition("/")[2] for line in lines if line.startswith("GET") and f"/{folder}/" in line}


def test_a_file_in_a_store_gives_the_items_that_it_gives_on_a_disk(store):
    store.write_all({f"set/day=01/50% {name}": contents for name, contents in FILES.items()})
    for name, contents in FILES.items():
        save(f"set/day=01/50% {name}", contents)
        given, format = f"set/**/*{name}", {"a.tar": "webdataset", "a.npz": "npz"}.get(name)
        found = items(store.address(given), format=format)
        assert (found, len(found)) == (items(given, format=format), 2)


def test_a_listing_of_many_pages_has_the_order_and_the_gaps_of_a_disks(store):
    """It lists the test's top folder, as SeaweedFS 4.09 gives only the first page of any deeper one."""
    names = [f"{number % 3}/{number}.jpg" for number in range(1100)]
    store.write_all(dict.fromkeys([*names, ".hidden/1.jpg", "README.md", "out/part-1.parquet"], b"x"))

    def listed(*given):
        source = source_of(Paths(map(store.address, given)), out=store.address("out"))
        return [name for bundle in source.bundles() for name in bundle.names]

    assert listed("") == listed("**/*.jpg") == sorted(names)
    assert listed("2/?.jpg", "0/0.jpg") == ["2/2.jpg", "2/5.jpg", "2/8.jpg", "0/0.jpg"]
    for absent in ("ou", "2/*.png"):
        with pytest.raises(gpupool.JobError, match=r"there is no file or folder s3://bucket/"):
            listed(absent)
    with pytest.raises(gpupool.JobError, match="all be in one bucket"):
        keys(Paths([store.address("2"), save("a.jpg", b"\0")]))


def test_reads_that_lose_their_connections_give_the_same_items(store):
    samples = {f"{number}.bin": os.urandom(100_000) for number in range(60)}
    address, replies = store.write("a.tar", tar_of(samples)), itertools.count()
    dropped = []

    def drops(line, is_reply):
        if is_reply and line.startswith("GET") and len(dropped) < 4 and next(replies) % 30 == 5:
            dropped.append(line)
            return True
        return False

    store.relay.drops = drops
    assert [value["bin"] for _, _, value in items(address, format="webdataset")] == list(samples.values())
    assert len(dropped) == 4


@pytest.mark.parametrize("lost", range(4))
def test_a_reply_that_ends_within_its_headers_neither_empties_a_file_nor_changes_it(store, lost):
    source, replies = source_of(store.write("a.txt", "line\n" * 3)), itertools.count()
    store.relay.cut_at = len(b"HTTP/1.1 200 OK\r\n")
    store.relay.drops = lambda line, is_reply: is_reply and next(replies) == lost
    try:
        assert sum(map(len, source.bundles())) == 3
    except gpupool.JobError as error:
        assert "cut short" in str(error)
    assert next(replies) > lost


def test_a_reply_that_ends_within_its_headers_gives_no_empty_copy(store):
    store.write("set/a.jpg", b"picture")
    (bundle,), replies = source_of(store.address("set")).bundles(), itertools.count()
    store.relay.cut_at = len(b"HTTP/1.1 200 OK\r\n")
    store.relay.drops = lambda line, is_reply: is_reply and next(replies) == 0
    try:
        with fetched([bundle]) as lots:
            assert Path(next(lots)[0].data[0]).read_bytes() == b"picture"
    except gpupool.JobError as error:
        assert "cut short" in str(error)


def test_a_file_that_is_replaced_in_its_store_gives_no_more_items(store):
    bundles = source_of(store.write("a.txt", "old line\n" * 600_000)).bundles()
    next(bundles)
    store.write("a.txt", "new line\n" * 600_000)
    with pytest.raises(gpupool.JobError, match=r"a\.txt changed while the job ran"):
        for bundle in bundles:
            assert set(bundle.values()) == {"old line"}


def test_a_remote_file_reaches_the_function_as_a_local_copy_that_does_not_outlast_its_block(
    store, tmp_path, monkeypatch
):
    def measure(path):
        if Path(path).name == "07.jpg" and not (tmp_path / "was killed").exists():
            (tmp_path / "was killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        held = sum(os.path.getsize(each) for each in Path(tempfile.gettempdir()).rglob("*.jpg") if each.exists())
        return {"end": "/".join(Path(path).parts[-2:]), "first": Path(path).read_bytes()[0], "held": held}

    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    store.write_all({f"set/cat/{number:02}.jpg": bytes([number]) * (1 << 20) for number in range(60)})

    def run():
        return gpupool.run_job(lambda: dict, store.address("set"), "out", preprocess=measure, **SMALL)

    assert run().written == 60
    table = gpupool.read_job("out").to_pydict()
    assert table["key"] == table["end"] == [f"cat/{number:02}.jpg" for number in range(60)]
    assert table["first"] == list(range(60))
    assert max(table["held"]) <= (16 << 20) + BUNDLE_BYTES
    assert not list((tmp_path / "temporary").rglob("*.jpg"))
    assert ".jpg" not in json.dumps(json.loads(Path("out/_manifest.json").read_text()).get("weights"))
    gets(store, "cat")
    assert (run().skipped, gets(store, "cat")) == (60, set())
    store.write("set/cat/03.jpg", b"\xff")
    assert (run().replaced, gets(store, "cat")) == (1, {"03.jpg"})
    assert gpupool.read_job("out")["first"][3].as_py() == 255


def test_a_store_that_fails_stops_the_job_and_fails_no_item(store):
    store.write_all({f"set/{number}.jpg": b"x" for number in range(2)})
    store.relay.drops = lambda line, is_reply: line.endswith("/1.jpg")
    with pytest.raises(gpupool.JobError, match=r"could not read s3://bucket/.*/1\.jpg"):
        gpupool.run_job(lambda: os.path.getsize, store.address("set"), "out", **SMALL)
    assert not list(Path("out").glob("_errors*"))


@pytest.mark.parametrize("format", ["webdataset", "text"])
def test_resuming_reads_only_the_files_that_changed_or_are_unfinished(store, format):
    def write(name, *texts):
        tar = tar_of({f"{name}{place}.txt": text.encode() for place, text in enumerate(texts)})
        store.write(f"set/{name}", tar if format == "webdataset" else "\n\n".join(texts))

    def run(**options):
        gets(store, "set")
        steps = {"preprocess": lambda item: item if format == "text" else item["txt"].decode(), **options, **SMALL}
        summary = gpupool.run_job(lambda: str.upper, store.address("set"), "out", format=format, **steps)
        return summary.written, gets(store, "set") - {"a"}  # the start of the first is read, for its columns

    write("a", *(f"a{number}" for number in range(100)))
    for name in "bdef":
        write(name, f"{name}0", f"{name}1")
    run(limit=105)
    assert run() == (3, {"e", "f"})
    assert run() == (0, set())
    write("c", "new"), write("d", "d0", "edited")
    assert run() == (2, {"c", "d"})
    outputs = gpupool.read_job("out")["output"].to_pylist()
    assert outputs[100:] == ["B0", "B1", "NEW", "D0", "EDITED", "E0", "E1", "F0", "F1"]


def test_workers_read_the_shards_and_each_shard_of_a_job_gets_its_own_samples(store, monkeypatch):
    for shard in range(3):
        store.write(f"set/{shard}.tar", tar_of({f"{shard}-{n}.bin": bytes([n]) * 9000 for n in range(100)}))
    store.relay.requests.clear()
    here = []
    monkeypatch.setattr(Location, "open", recording(Location.open, here))
    for shard in range(2):
        options = {"format": "webdataset", "preprocess": lambda sample: sample["bin"], "shard": (shard, 2), **SMALL}
        gpupool.run_job(lambda: max, store.address("set"), store.address("out"), **options)
    table = gpupool.read_job(store.address("out")).to_pydict()
    assert table["key"] == [f"{shard}-{n}" for shard in range(3) for n in range(100)]
    assert table["output"] == list(range(100)) * 3
    assert here.count("2.tar") <= 1  # the second run knows where the first one's samples end


def recording(function, names):
    return lambda location: names.append(os.path.basename(location.path)) or function(location)


SHARDS_JOB = """
    import sys, time, gpupool

    def prepare(sample):
        time.sleep(0.01)
        return sample["txt"].decode()

    def run(folder, **options):
        gpupool.run_job(lambda: int, folder, "out", format="webdataset", preprocess=prepare, devices="cpu", **options)
    """


def numbered_shards(count):
    names = [range(100 * shard, 100 * shard + 100) for shard in range(count)]
    return {f"set/{shard}.tar": tar_of({f"{n}.txt": b"%d" % n for n in each}) for shard, each in enumerate(names)}


def test_a_job_over_shards_that_was_killed_goes_on_without_the_finished_ones(store, scripts):
    store.write_all(numbered_shards(9))
    scripts.write("job.py", SHARDS_JOB + "run(sys.argv[1], processes=1, cpu_processes=1)")
    command = [sys.executable, "job.py", store.address("set")]
    process = scripts.popen(command)
    out = scripts.folder / "out"
    wait_until(lambda: list(out.glob("part-*")) and len(gpupool.read_job(out)) >= 300, 60)
    process.kill()
    process.wait()
    gets(store, "set")
    output_of(scripts.popen(command))
    assert gpupool.read_job(scripts.folder / "out")["output"].to_pylist() == list(range(900))
    assert not gets(store, "set") & {"1.tar", "2.tar"}


@pytest.mark.timeout(240)
def test_rays_workers_look_through_shards_and_read_them(scripts):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray needs a network namespace with only loopback, which needs unshare and iproute2")
    for name, contents in numbered_shards(3).items():
        save(scripts.folder / name, contents)
    start = "import ray; ray.init('local', num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)"
    scripts.write("job.py", f"{SHARDS_JOB}{start}; run('set', ray='auto')")
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled"}
    process = scripts.popen([*ISOLATED, sys.executable, "job.py"], env=env)
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert gpupool.read_job(scripts.folder / "out")["output"].to_pylist() == list(range(300))

"""Tar files of samples and Arrow files, whose items the workers read. Nothing here starts a pool."""

import gzip
import io
import pickle
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpupool
from gpupool.jobs.inputs import open_inputs
from gpupool.jobs.items import fetched
from gpupool.jobs.locations import locate
from gpupool.jobs.plan import Plan
from tests.jobs.reading import in_a_folder_of_its_own, items, keys, save, source_of, tar_of, values  # noqa: F401

LONG = "é" * 90
MEMBERS = {"./a/1.JPG": b"one", "./a/._1.JPG": b"x", "./a/1.seg.png": b"", "README.md": b"x", f"{LONG}.jpg": b"two"}
SAMPLES = [(0, "a/1", {"jpg": b"one", "seg.png": b""}), (1, LONG, {"jpg": b"two"})]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz"])
def test_a_sample_is_its_members_bytes_by_ending(name, format):
    whole = tar_of(MEMBERS, format)
    save(f"set/{name}", whole if name == "a.tar" else gzip.compress(whole))
    save("set/README.md", "About"), save("set/sizes.json", "{}")
    assert items("set", format="webdataset") == SAMPLES
    assert values("set", format="webdataset", columns=("jpg",)) == [{"jpg": b"one"}, {"jpg": b"two"}]
    with pytest.raises(gpupool.JobError, match="Use --format webdataset or --format paths"):
        items(f"set/{name}")


def test_tar_files_that_were_joined_are_read_to_the_end():
    save("a.tar", tar_of({"1.id": b"7"}) + tar_of({"2.id": b"8"}))
    assert keys("a.tar", format="webdataset") == ["1", "2"]


def test_a_sample_keeps_its_members_whatever_it_or_its_folder_is_named():
    save("a.tar", tar_of({"../.set/license.jpg": b"1", "../.set/license.txt": b"2", "LICENSE": b"3"}))
    assert items("a.tar", format="webdataset") == [(0, "../.set/license", {"jpg": b"1", "txt": b"2"})]


def link():
    file, member = io.BytesIO(), tarfile.TarInfo("b.jpg")
    member.type, member.linkname = tarfile.LNKTYPE, "a.jpg"
    with tarfile.open(fileobj=file, mode="w") as tar:
        tar.addfile(member)
    return file.getvalue()


WHOLE = tar_of({"1.jpg": b"one", "2.jpg": b"two"})


@pytest.mark.parametrize("ending", ["tar", "tgz"])
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (WHOLE[:1024], "cut short"),
        (WHOLE[:1100], "damaged at byte 1024"),
        (WHOLE[:1537], "unexpected end of data"),
        (WHOLE[:1024] + b"x" + WHOLE[1025:], "damaged at byte 1024"),
        (b"junk" * 1000, "no tar file"),
        (tar_of({"1.jpg": b"", "2.jpg": b"", "1.cls": b""}), "'1' are apart.*--sort=name"),
        (link(), "b.jpg is a link"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tar_file_never_gives_only_some_of_its_samples(contents, message, ending):
    save(f"a.{ending}", contents if ending == "tar" else gzip.compress(contents))
    with pytest.raises(gpupool.JobError, match=message):
        items(f"a.{ending}", format="webdataset")


def save_arrow(name, table, writer=pa.ipc.new_stream, **options):
    with writer(save(name, ""), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table, max_chunksize=3)


TABLE = pa.table({"id": list("abcdefg"), "image": [{"bytes": bytes([n]) * 20_000, "path": None} for n in range(7)]})


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("has_dictionary", [False, True])
def test_an_arrow_files_rows_are_items(writer, compression, has_dictionary):
    table = TABLE.set_column(0, "id", TABLE["id"].dictionary_encode()) if has_dictionary else TABLE
    save_arrow("a.arrow", table, writer, compression=compression)
    assert items("a.arrow") == [(index, row["id"], row) for index, row in enumerate(TABLE.to_pylist())]
    assert items(save("a.arrow.gz", gzip.compress(Path("a.arrow").read_bytes()))) == items("a.arrow")
    save("a.arrow", Path("a.arrow").read_bytes()[:-20])
    with pytest.raises(gpupool.JobError, match=r"could not read .*a\.arrow"):
        items("a.arrow")


def test_a_folder_that_datasets_saved_is_read_without_its_caches():
    for name in ("data-00000-of-00002", "data-00001-of-00002", "cache-0123456789abcdef"):
        save_arrow(f"set/train/{name}.arrow", TABLE)
    for name in ("dataset_dict.json", "train/state.json", "train/dataset_info.json"):
        save(f"set/{name}", "{}")
    assert keys("set") == list("abcdefg" * 2)


@pytest.mark.parametrize("format", ["webdataset", "arrow"])
def test_a_bundle_travels_without_its_bytes_and_any_part_of_it_can_be_fetched(format):
    save("a.tar", tar_of({f"{row['id']}.bin": row["image"]["bytes"] for row in TABLE.to_pylist()}))
    save_arrow("a.arrow", TABLE)
    name = "a.tar" if format == "webdataset" else "a.arrow"
    sent = pickle.dumps(next(source_of(name, format=format).bundles()).take(np.array([0, 2])))
    assert len(sent) < 2000
    with fetched([pickle.loads(sent)]) as lots:
        assert next(lots)[0].values() == values(name, format=format)[0:3:2]
    save(name, Path(name).read_bytes() + bytes(512))
    with pytest.raises(gpupool.JobError, match="changed while the job ran"), fetched([pickle.loads(sent)]) as lots:
        next(lots)


def test_a_worker_that_looks_through_a_shard_never_returns_its_rows():
    for name, writer in {"a": pa.ipc.new_stream, "b": pa.ipc.new_file, "c": pa.ipc.new_stream}.items():
        save_arrow(f"set/{name}.arrow", TABLE, writer)
    source, surveys = open_inputs("set", locate("out"), Plan()), []
    with ThreadPoolExecutor(1) as worker:

        def call(*args):
            surveys.append(worker.submit(*args))
            return surveys[-1]

        with source.helped_by(call, 2):
            assert np.concatenate([bundle.indexes for bundle in source.bundles()]).tolist() == list(range(21))
    assert [len(pickle.dumps(survey.result())) < 5000 for survey in surveys] == [True, True]

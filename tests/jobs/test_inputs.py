"""Reading a job's input. Nothing here starts a pool."""

import bz2
import datetime as dt
import gzip
import lzma
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupool
from gpupool.digests import stamps_of
from gpupool.jobs.errors import Paths
from gpupool.jobs.file_readers import Format
from gpupool.jobs.inputs import ReadOptions, open_inputs

RECORDS = [{"id": "é 1", "text": "a, b"}, {"id": "2", "text": "c"}]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return name


def source_of(inputs, format=None, **reading):
    source = open_inputs(inputs, Path("out"), ReadOptions(format and Format.parse(format), **reading))
    assert source.count(0, 1, None) == sum(map(len, source.bundles()))
    return source


def items(inputs, **reading):
    """The index, key and value of each."""
    source, found = source_of(inputs, **reading), []
    for bundle in source.bundles():
        values = source.labels.values(bundle)
        found += zip(bundle.indexes.tolist(), source.labels.keys(bundle, values), values, strict=True)
    return found


def values(inputs, **reading):
    return [value for _, _, value in items(inputs, **reading)]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("clean.csv", 'id,text\né 1,"a, b"\n2,c\n'),
        ("From Excel é.CSV", "\ufeffid;text;\r\né 1;a, b;\r\n\r\n2;c;\r\n;;\r\n"),
        ("spaced.csv", '\nid, text\ré 1 , "a, b"\r2, c'),
        ("named.csv", "sep=;\nid;text\né 1;a, b\n2;c\n"),
        ("pipes.csv", "id|text\né 1|a, b\n2|c\n"),
        ("title.csv", 'My export\nid,text\né 1,"a, b"\n2,c\n'),
        ("titles.csv", "My export, of May;\nby me;\n;\nid;text\né 1;a, b\n2;c\n"),
        ("tabs.tsv", "id\ttext\né 1\ta, b\n2\tc\n"),
        ("quoted.tsv", 'Title\n\n"id"\t"text"\n"é 1"\t"a, b"\n2\tc\n'),
        ("commas.tsv", 'id,text\né 1,"a, b"\n2,c\n'),
        ("lines.JSONL", '\ufeff{"id": "é 1", "text": "a, b"}\r\n\r\n {"id": "2", "text": "c"}'),
    ],
)
def test_records_as_people_save_them(name, contents):
    assert items(save(name, contents)) == [(index, record["id"], record) for index, record in enumerate(RECORDS)]


@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("a.tsv", "n\tlast, first\na\tb, c", [{"n": "a", "last, first": "b, c"}]),
        ("a.tsv", "text\nhello, big; world", [{"text": "hello, big; world"}]),
        ("a.tsv", 'n\tt\n1\t"Hi" she said\n2\t"b"', [{"n": "1", "t": '"Hi" she said'}, {"n": "2", "t": '"b"'}]),
        ("a.tsv", 'n\tt\n1\t"open\n2\t5"\n', [{"n": "1", "t": '"open'}, {"n": "2", "t": '5"'}]),
        ("a.tsv", 'n\tt\n1\t"two\n""lines"""\n', [{"n": "1", "t": 'two\n"lines"'}]),
        ("a.csv", 'n;"Name, first, last"\n1;Ann', [{"n": "1", "Name, first, last": "Ann"}]),
        ("a.csv", "a;b\n1,5;2,5\n3,5;4,5\n", [{"a": "1,5", "b": "2,5"}, {"a": "3,5", "b": "4,5"}]),
        ("a.csv", ",text\n0,a\n", [{"": "0", "text": "a"}]),
        ("a.jsonl", "[1, 2]", [[1, 2]]),
    ],
)
def test_cells_are_split_where_their_author_meant(name, contents, expected):
    assert values(save(name, contents)) == expected


def test_a_format_names_what_the_file_does_not():
    assert values(save("train.en", "one\ntwo"), format="text") == ["one", "two"]
    assert values(save("a.csv", "1.5,2\n3,4"), format="csv:header=none") == [
        {"0": "1.5", "1": "2"},
        {"0": "3", "1": "4"},
    ]
    assert values("a.csv", format="csv:header=1") == [{"1.5": "3", "2": "4"}]
    assert values(save("b.dat", "x,y,z\na b\n1 2"), format="CSV:header=2:sep= ") == [{"a": "1", "b": "2"}]
    assert values("a.csv", format="paths") == [os.path.abspath("a.csv")]


def test_an_index_is_the_place_in_the_source_and_what_is_skipped_is_counted():
    save("a [1].TXT", "\ufeffone \r\n\r\n  \r\ntwo\u2028é\n\n")
    both = Paths(["a [1].TXT", save("b.txt", "six"), "b.txt"])
    assert items(both) == [(0, "one", "one"), (3, "two\u2028é", "two\u2028é"), (5, "six", "six")]
    assert (source_of(both).blank, source_of(both).ignored_files) == (3, 1)
    save("a.csv", 'text\none\n""\n  \n""\nfour\n')
    assert [index for index, _, _ in items("a.csv")] == pd.read_csv("a.csv").dropna().index.tolist() == [0, 3]
    assert source_of("a.csv").blank == 3


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", "é".encode("cp1252"), "not UTF-8"),
        ("a.txt", "abc".encode("utf-16"), "not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "NUL bytes"),
        ("a.txt", b"\n\n", "no items"),
        ("a.txt.gz", gzip.compress(os.urandom(99).hex().encode())[:-20], "could not read"),
        ("a.csv", b"a,a\n1,2", "'a' twice"),
        ("a.csv", b'a,b\n1,"2\n3,4', "begins on line 2"),
        ("a.csv", b"1.5,2.5\n4,5", "csv:header=none"),
        ("a.csv", b"Who,,What\nid,name,text\n1,a,b", "leaves some out"),
        ("a.csv", b"Report\n\ntext\na", "may be a title"),
        ("a.csv", b"id,Key\n1,C major", "which column is the key, 'id' or 'Key'"),
        ("a.tsv", b'a\tb\n1\t"open\nx\ty\tz"\n', "stray quotation mark"),
        ("a.jsonl", b"[\n{}\n]", "one JSON document"),
        ("a.jsonl", b'[{"a": 1}, {"a": 2}]\n', "one JSON document"),
        ("a.json", b'{\n"a": 1\n}', "--format paths"),
        ("train.en", b"one\n", "Name it with --format"),
        ("a.xlsx", b"PK\0", "no format that a job reads"),
        ("a.npy", b"junk", "could not read"),
        ("a.npz", b"junk", "could not read"),
        ("a.parquet", b"junk", "could not read"),
        ("absent.txt", None, "no file or folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(name, contents, message):
    with pytest.raises(gpupool.JobError, match=message):
        items(name if contents is None else save(name, contents))


def test_one_bad_record_is_one_bad_item():
    short, good, broken = values(Paths([save("a.csv", "a,b\n1\n1,2\n3,4"), save("b.jsonl", "{oops\n")]))[:2] + values(
        "b.jsonl"
    )
    assert ("line 2 of a.csv" in str(short), "line 1 of b.jsonl" in str(broken)) == (True, True)
    assert good == {"a": "1", "b": "2"}


def test_a_folder_or_glob_of_shards_is_one_data_set_however_they_are_compressed():
    codecs = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    codecs[".zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
    for number, (suffix, compress) in enumerate(codecs.items()):
        first, second = (compress(b'{"id": %d}\n' % (2 * number + each)) for each in range(2))
        save(f"shards/{number}.jsonl{suffix}", first + second)
    save("shards/README.md", "About"), save("shards/.0.jsonl.crc", "x")
    expected = [(number, number, {"id": number}) for number in range(10)]
    assert items("shards") == items("shards/*.jsonl*") == expected
    assert source_of("shards").ignored_files == 2
    save("shards/labels.csv", "a\n1")
    with pytest.raises(gpupool.JobError, match=r"such as 0.jsonl and labels.csv.*--format jsonl"):
        items("shards")
    assert items("shards", format="jsonl") == expected


def test_sparks_parquet_has_its_partitions_and_dates_and_only_named_columns_are_read():
    end = dt.datetime(9999, 12, 31)
    for folder in ("year=2023/city=S%C3%A3o", "year=2024/city=__HIVE_DEFAULT_PARTITION__", "_temporary"):
        table = pa.table({"id": [7], "until": pa.array([end], pa.timestamp("us")), "large": ["x"]})
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        pq.write_table(table, save(f"set/{folder}/part-0.snappy.parquet", ""), **options)
    save("set/_SUCCESS", "")
    row = {"id": 7, "until": end, "large": "x"}
    assert values("set") == [row | {"year": 2023, "city": "São"}, row | {"year": 2024, "city": None}]
    bundle = next(source_of("set", columns=("until",), keep=("year",)).bundles())
    assert set(bundle.data.column_names) - {"city"} == {"id", "until", "year"}
    with pytest.raises(gpupool.JobError, match="no column 'txt'; its columns are"):
        items("set", columns=("txt",))
    save("text/lang=en/part-0.csv", "a\nb"), save("text/lang=fr/part-0.csv", "a\nc")
    assert values("text") == [{"a": "b", "lang": "en"}, {"a": "c", "lang": "fr"}]


def test_data_whose_name_begins_like_a_licence_is_not_left_out():
    for name in ("cars.txt", "license_plates.txt", "readmes.txt", "LICENSE.txt", "Licence", "README.md"):
        save(f"set/{name}", name)
    assert values("set") == ["cars.txt", "license_plates.txt", "readmes.txt"]
    save("photos/labels.csv", "a\nb"), save("photos/license_1.jpg", b"\0"), save("photos/license_2.jpg", b"\0")
    assert source_of("photos").format == Format("paths")


def test_a_globs_items_stay_the_same_when_a_second_folder_comes_to_match():
    save("set/day=1/a.csv", "a\nb"), save("set/day=1/a.jpg", b"\0")
    rows, files = items("set/*/*.csv"), items("set/**/*.jpg")
    assert (rows[0][2], files[0][1]) == ({"a": "b", "day": 1}, "day=1/a.jpg")
    save("set/day=2/a.csv", "a\nc"), save("set/day=2/a.jpg", b"\0")
    assert (items("set/*/*.csv")[:1], items("set/**/*.jpg")[:1]) == (rows, files)


def test_text_that_arrow_holds_as_views_can_be_cut_into_blocks():
    """A polars data frame arrives so."""
    text = pa.string_view()
    nested = pa.struct({"tags": pa.large_list(text), "pair": pa.list_(text, 1), "raw": pa.binary_view()})
    rows = [{"id": each, "more": {"tags": [each], "pair": [each], "raw": b"x"}} for each in "abc"]
    table = pa.Table.from_pylist(rows, pa.schema({"id": text, "more": nested}))
    pq.write_table(table, "a.parquet")
    for inputs in (table, "a.parquet"):
        assert next(source_of(inputs).bundles()).take(slice(1, None)).values() == rows[1:]


def test_no_key_is_invented_and_every_shard_must_have_it():
    save("set/a.csv", "id,key\na,C\n,D\n2,E")
    assert [key for _, key, _ in items("set", key="id")] == ["a", None, "2"]
    save("set/b.csv", "ID,key\nb,F")
    with pytest.raises(gpupool.JobError, match=r"b\.csv has no column 'id'"):
        items("set", key="id")


def test_a_folder_or_glob_of_other_files_has_a_stable_order_and_no_litter(tmp_path):
    for name in ("b.JPG", "é a/c.jpg", "a.jpg", "notes.txt", ".DS_Store", "Thumbs.db", "out/part-1.parquet"):
        save(name, b"\0")
    (tmp_path / "é a/loop").symlink_to(tmp_path)
    keys = ["a.jpg", "b.JPG", "notes.txt", "é a/c.jpg"]
    assert items(tmp_path) == [(index, key, str(tmp_path / key)) for index, key in enumerate(keys)]
    assert [key for _, key, _ in items("*.[jJ]*")] == ["a.jpg", "b.JPG"]
    assert values("a.jpg") == [str(tmp_path / "a.jpg")]


@pytest.mark.parametrize("order", "CF")
def test_large_rows_are_read_a_few_at_a_time(order):
    rows = np.arange(3 << 19, dtype=">f4").reshape(3, 2, -1).copy(order)
    np.save("a.npy", rows), np.savez("a.npz", x=rows, id=np.arange(3))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(rows.astype("f4", order="C"))
    pq.write_table(pa.table({"x": tensors}), "a.parquet", use_dictionary=False)
    for name in ("a.npy", "a.npz", "a.parquet"):
        assert max(map(len, source_of(name).bundles())) <= 2
        np.testing.assert_array_equal([value if name == "a.npy" else value["x"] for value in values(name)], rows)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_bundle_may_end_anywhere_in_a_line(monkeypatch, end):
    for size in range(1, 12):
        monkeypatch.setattr("gpupool.jobs.file_readers._BUNDLE_BYTES", size)
        assert [each[:2] for each in items(save("a.txt", f"ab{end}{end}é{end}c"))] == [(0, "ab"), (2, "é"), (3, "c")]
        assert values(save("a.csv", f'a,b{end}1,"x{end}y"{end}2,z')) == [
            {"a": "1", "b": f"x{end}y"},
            {"a": "2", "b": "z"},
        ]


def test_a_file_that_changes_while_it_is_read_gives_no_more_items():
    bundles = source_of(save("a.txt", "old line\n" * 100_000)).bundles()
    next(bundles)
    save("a.txt", "new line\n" * 100_000)
    with pytest.raises(gpupool.JobError, match=r"a\.txt changed while the job ran"):
        next(bundles)


def test_stamps_tell_items_apart_and_never_change():
    samples = ["1", 1, 1.0, b"1", [1], {"a": 1, "b": None}, np.ones(1), np.ones(1, "f"), 2**70, Path("1"), {1: 2}]
    stamps = stamps_of(samples).tolist()
    assert len(set(stamps)) == len(samples) and stamps_of([{"b": None, "a": 1}])[0] == stamps[5]
    assert sum(stamps) == 34614343256721010745

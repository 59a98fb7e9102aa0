"""Reading a job's input."""

import bz2
import datetime as dt
import gzip
import lzma
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpupool
from gpupool.digests import stamps_of
from gpupool.jobs.errors import Paths
from gpupool.jobs.names import Format
from tests.jobs.conftest import SMALL
from tests.jobs.reading import in_a_folder_of_its_own, items, keys, save, source_of, values  # noqa: F401
from tests.support.properties import examples

RECORDS = [{"id": "é 1", "text": "a, b"}, {"id": "2", "text": "c"}]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("clean.csv", 'id,text\né 1,"a, b"\n2,c\n'),
        ("From Excel é.CSV", "\ufeffid;text;\r\né 1;a, b;\r\n\r\n2;c;\r\n;;\r\n"),
        ("spaced.csv", '\nid, text\ré 1 , "a, b"\r2, c'),
        ("named.csv", "sep=;\nid;text\né 1;a, b\n2;c\n"),
        ("pipes.csv", "id|text\né 1|a, b\n2|c\n"),
        ("title.csv", 'My export\nid,text\né 1,"a, b"\n2,c\n'),
        ("doubled.csv", 'id,text\r\r\né 1,"a, b"\r\r\n2,c\r\r\n'),
        ("array.json", '[\n {"id": "é 1", "text": "a, b"},\n {"id": "2", "text": "c"}\n]'),
        ("one line.json", '[{"id": "é 1", "text": "a, b"}, {"id": "2", "text": "c"}]'),
        ("lines.json", '{"id": "é 1", "text": "a, b"}\n{"id": "2", "text": "c"}'),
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
        ("a.tsv", 'n\tt\n1\t"two\n""lines"""\n', [{"n": "1", "t": 'two\n"lines"'}]),
        ("a.csv", 'n;"Name, first, last"\n1;Ann', [{"n": "1", "Name, first, last": "Ann"}]),
        ("a.csv", "a;b\n1,5;2,5\n3,5;4,5\n", [{"a": "1,5", "b": "2,5"}, {"a": "3,5", "b": "4,5"}]),
        ("a.csv", ",text\n0,a\n", [{"": "0", "text": "a"}]),
        ("a.jsonl", "[1, 2]", [[1, 2]]),
        ("a.json", "[[1, 2], [3, 4]]", [[1, 2], [3, 4]]),
        ("a.json", "[1, 2]\n[3, 4]", [[1, 2], [3, 4]]),
        ("a.csv", "text\nHome | BBC\nSport | CNN", [{"text": "Home | BBC"}, {"text": "Sport | CNN"}]),
        ("a.csv", "t\nFine\nI came; I saw\nOh; no", [{"t": "Fine"}, {"t": "I came; I saw"}, {"t": "Oh; no"}]),
        ("a.csv", "n\nNaN\n1\n2", [{"n": "NaN"}, {"n": "1"}, {"n": "2"}]),
        ("a.csv", "file.name,Why not?\na.jpg,It broke.", [{"file.name": "a.jpg", "Why not?": "It broke."}]),
        ("a.csv", "Why not?\nNo time\nWhy ask?", [{"Why not?": "No time"}, {"Why not?": "Why ask?"}]),
        ("a.csv", "a; b\nc\nd", [{"a; b": "c"}, {"a; b": "d"}]),
        ("a.txt", "Well, no\nWell, yes\n", ["Well, no", "Well, yes"]),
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
        ("a.txt", b"a\n" * 200_000 + "é".encode("cp1252"), "line 200001 is not UTF-8.*text:encoding=cp1252"),
        ("a.csv", "a\r\né".encode("cp1252"), "line 2 is not UTF-8.*csv:encoding=cp1252"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        ("a.txt", "abc".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.txt", b"\n\n", "no items"),
        ("a.txt.gz", gzip.compress(os.urandom(99).hex().encode())[:-20], "could not read"),
        ("a.csv", b"a,a\n1,2", "'a' twice"),
        ("a.csv", b'a,b\n1,"2\n3,4', "begins on line 2"),
        ("a.csv", b"1.5,2.5\n4,5", "csv:header=none"),
        ("a.csv", b"id,Key\n1,C major", "which column is the key, 'id' or 'Key'"),
        ("a.tsv", b'a\tb\n1\t"open\nx\ty\tz"\n', "stray quotation mark"),
        ("a.jsonl", b"[\n{}\n]", "one JSON document"),
        ("a.jsonl", b'[{"a": 1}, {"a": 2}]\n', "one JSON document"),
        ("a.json", b'{\n"a": 1\n}', "--format paths"),
        ("a.json", b'{"data": [\n{"a": 1}\n]}', "one JSON document"),
        ("a.json", b'[\n{"a": 1},\n{oops}]', "line 3"),
        ("train.en", b"one\n", "Name it with --format"),
        ("a.xlsx", b"PK\0", "Save its sheet as CSV"),
        ("a.npy", b"junk", "could not read"),
        ("a.npz", b"junk", "could not read"),
        ("a.parquet", b"junk", "could not read"),
        ("", None, "name is empty"),
        ("absent.txt", None, "no file or folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(name, contents, message):
    with pytest.raises(gpupool.JobError, match=message):
        items(name if contents is None else save(name, contents))


@pytest.mark.parametrize(
    ("name", "contents", "advice", "last"),
    [
        ("a.csv", "Report, May\n\nid,text\n1,a", "csv:header=1:sep=,", {"Report": "1", "May": "a"}),
        ("a.csv", "Report:,Sales\r\n,\r\nid,text\r\n1,a", "csv:header=1:sep=,", {"Report:": "1", "Sales": "a"}),
        ("a.csv", 'Reviews\r\n""\r\ntext\r\na', "csv:header=1:sep=,", {"Reviews": "a"}),
        ("a.csv", "Export, of May;\nby me;\n;\nid;text\n1;a, b\n2;c", "csv:header=4:sep=;", {"id": "2", "text": "c"}),
        ("a.csv", "Who,,What\nid,name,text\n1,a,b", "csv:header=2:sep=,", {"id": "1", "name": "a", "text": "b"}),
        ("a.csv", "tags\nred;blue\ngreen;pink", "csv:header=2:sep=;", {"red": "green", "blue": "pink"}),
        ("a.csv", "tags\nred;blue\ngreen;pink", "csv:header=1:sep=,", {"tags": "green;pink"}),
        ("a.csv", "text\nWell, no\nOh, yes", "csv:header=1:sep=;", {"text": "Oh, yes"}),
        ("a.csv", "Report:,Sales\nid,text\n1,a\n2,b", "csv:header=1:sep=,", {"Report:": "2", "Sales": "b"}),
        ("a.csv", "1,good film\n2,fine", "csv:header=none", {"0": "2", "1": "fine"}),
        ("a.csv", "img1.jpg,cat\nimg20.jpg,dog", "csv:header=none", {"0": "img20.jpg", "1": "dog"}),
        ("a.csv", "a/cat.JPG\nb/dog.jpg", "csv:header=none", {"0": "b/dog.jpg"}),
        ("a.csv", "s3://b/one,cat\ns3://b/two,dog", "csv:header=none", {"0": "s3://b/two", "1": "dog"}),
        ("a.csv", "Ann,a@x.example\nBo,b@y.test", "csv:header=none", {"0": "Bo", "1": "b@y.test"}),
        ("a.csv", "A cat sleeps.\nRates rose in May.", "csv:header=none", {"0": "Rates rose in May."}),
        ("a.csv", "apple,red\nlime,green\ncherry,red", "csv:header=none", {"0": "cherry", "1": "red"}),
        ("a.csv", "sep=;\n2024-01-02;a\n2024-11-30;b", "csv:header=none", {"0": "2024-11-30", "1": "b"}),
        ("a.csv", "name;price, EUR\na;1,5", "csv:sep=;", {"name": "a", "price, EUR": "1,5"}),
        ("a.txt", "id\ttext\r\n007\tgood\r\n", "tsv", {"id": "007", "text": "good"}),
        ("a.txt", "id;text\n007;good\n", "csv", {"id": "007", "text": "good"}),
        ("a.txt", "id\ttext\r\n007\tgood\r\n", "text", "007\tgood"),
        ("a.json", '{"data": [1, 2]}', "jsonl", {"data": [1, 2]}),
        ("a.jsonl", '[{"a": 1}, {"a": 2}]', "json", {"a": 2}),
    ],
)
def test_a_file_with_two_readings_is_refused_and_the_option_that_is_named_reads_it(name, contents, advice, last):
    with pytest.raises(gpupool.JobError, match=rf"[ ']{re.escape(advice)}([ '.]|$)"):
        items(save(name, contents))
    assert values(name, format=advice)[-1] == last


@examples(150)
@given(st.data())
def test_a_table_that_pandas_saved_is_read_whole_or_refused(data):
    cell = st.text('ab1 ,;|\t"\n', min_size=1, max_size=5).map(str.strip).filter(bool)
    names = data.draw(st.sampled_from([["text"], ["text", "note"], ["n", "text", "note"]]))
    rows = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys(names, cell)), min_size=1, max_size=5))
    pd.DataFrame(rows).to_csv("a.csv", index=False, sep=data.draw(st.sampled_from(",;|\t" if names[1:] else ",")))
    try:
        found = values("a.csv")
    except gpupool.JobError as error:
        assert "--format 'csv:" in str(error) or "stray quotation mark" in str(error)
    else:
        assert found == rows


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252", "utf-16-be"])
def test_text_is_decoded_as_its_mark_or_the_option_says(encoding):
    option = f":encoding={encoding}" if encoding in ("cp1252", "utf-16-be") else ""
    texts = {"text": "é€\nb", "csv": "a\né€", "jsonl": '{"a": "é€"}', "json": '["é€"]'}
    found = [
        values(save("a.gz", gzip.compress(text.encode(encoding))), format=name + option) for name, text in texts.items()
    ]
    assert found == [["é€", "b"], [{"a": "é€"}], [{"a": "é€"}], ["é€"]]


@pytest.mark.parametrize("text", ["csv:encoding=klingon", "csv:encoding=hex", "parquet:encoding=utf-8", "text:sep=;"])
def test_a_formats_wrong_option_is_refused(text):
    with pytest.raises(ValueError, match="encoding"):
        Format.parse(text)


def test_partitions_keep_their_zeros_and_large_numbers_and_lose_their_escapes():
    save(f"set/zip=01234/n={2**70}/a%20b=x%2Fy%3D1%25/day=-3/0.csv", "text\na")
    save("set/zip=1234/n=1/a%20b=100%/day=0/0.csv", "text\nb")
    assert values("set") == [
        {"text": "a", "zip": "01234", "n": str(2**70), "a b": "x/y=1%", "day": -3},
        {"text": "b", "zip": "1234", "n": "1", "a b": "100%", "day": 0},
    ]


@pytest.mark.parametrize("way", ["frame", "table", "to_parquet", "to_feather"])
def test_pandas_index_is_the_key_if_it_is_named_and_is_never_a_feature(way):
    def saved(index):
        frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": [4, 5, 6]}, index=index)
        if way.startswith("to_"):
            getattr(frame, way)(name := f"a.{way.removeprefix('to_')}")
            return name
        return frame if way == "frame" else pa.table(frame)

    for index, expected in [
        (pd.RangeIndex(1001, 1007, 2, name="row"), [1001, 1003, 1005]),
        (pd.Index(list("xyz"), name="name"), list("xyz")),
        (pd.Index([0, 2, 7]), [0, 1, 2]),
    ]:
        assert (keys(saved(index)), source_of(saved(index)).rules.features) == (expected, ("a", "b"))
    levels = saved(pd.MultiIndex.from_arrays([[1, 1, 2], list("xyz")], names=["day", "shop"]))
    with pytest.raises(gpupool.JobError, match="which column is the key, 'day' or 'shop'"):
        items(levels)
    assert source_of(levels, key="shop").rules.features == ("a", "b")


def test_an_image_folders_descriptions_and_litter_are_no_items():
    images = ["train/_DSC1.jpg", "train/license.jpg"]
    others = ["README.md", "LICENSE", "train/metadata.jsonl", "train/a.jpg:Zone.Identifier", "train/Icon\r"]
    others += ["train/@eaDir/a.jpg", "$RECYCLE.BIN/a.jpg", "train/Thumbs.db", "__MACOSX/train/._a.jpg"]
    for name in images + others:
        save(f"set/{name}", b"\0")
    assert keys("set") == keys("set/**/*") == keys("set", format="paths") == images
    assert (source_of("set").ignored_files, keys("set/README.md", format="paths")) == (len(others), ["README.md"])


def test_a_file_whose_name_is_not_utf_8_or_has_brackets_is_read():
    save(os.fsdecode(b"set [1]/caf\xe9.txt"), "a")
    assert values("set [1]") == values("set [1]/*.txt") == ["a"]


def test_a_folder_of_format_2_goes_on_with_the_items_that_it_began_with():
    def old(inputs):
        return values(inputs, version=2)

    assert old(save("a.csv", "Export, of May;\nby me;\n;\nid;text\n1;a, b\n2;c"))[-1] == {"id": "2", "text": "c"}
    assert old(save("b.csv", "1,good\n2,bad")) == [{"1": "2", "good": "bad"}]
    assert old(save("set/month=01/a.csv", "a\nb") and "set") == [{"a": "b", "month": 1}]
    pd.DataFrame({"a": [1]}, index=pd.RangeIndex(5, 6, name="id")).to_parquet("a.parquet")
    assert items("a.parquet", version=2) == [(0, 0, {"a": 1})]
    save("photos/README.md", "x"), save("photos/a.jpg", b"\0")
    assert keys("photos", version=2) == ["README.md", "a.jpg"]


def test_json_files_that_are_named_one_by_one_may_be_arrays_or_lines():
    both = Paths([save("a.json", "1\n2"), save("b.json", "[3, 4]")])
    assert (values(both), source_of(both).format) == ([1, 2, 3, 4], None)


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
        monkeypatch.setattr("gpupool.jobs.input_files._TEXT_BYTES", size)
        assert [each[:2] for each in items(save("a.txt", f"ab{end}{end}é{end}c"))] == [(0, "ab"), (2, "é"), (3, "c")]
        assert values(save("a.csv", f'a,b{end}1,"x{end}y"{end}2,z')) == [
            {"a": "1", "b": f"x{end}y"},
            {"a": "2", "b": "z"},
        ]


def test_a_file_that_changes_while_it_is_read_gives_no_more_items():
    bundles = source_of(save("a.txt", "old line\n" * 600_000)).bundles()
    next(bundles)
    save("a.txt", "new line\n" * 600_000)
    with pytest.raises(gpupool.JobError, match=r"a\.txt changed while the job ran"):
        for bundle in bundles:
            assert set(bundle.values()) == {"old line"}


def test_stamps_tell_items_apart_and_never_change():
    samples = ["1", 1, 1.0, b"1", [1], {"a": 1, "b": None}, np.ones(1), np.ones(1, "f"), 2**70, Path("1"), {1: 2}]
    stamps = stamps_of(samples).tolist()
    assert len(set(stamps)) == len(samples) and stamps_of([{"b": None, "a": 1}])[0] == stamps[5]
    assert sum(stamps) == 34614343256721010745


@pytest.mark.parametrize("inputs", ["set/a.txt", "set"])
def test_a_chown_while_a_job_runs_or_between_runs_changes_nothing(inputs):
    def prepare(item):
        os.chown("set/a.txt", -1, os.getgid())
        return item

    save("set/a.txt", "line\n" * 3), save("set/b.jpg", b"\0"), save("set/c.jpg", b"\0")
    first, second = (gpupool.run_job(lambda: len, inputs, "out", preprocess=prepare, **SMALL) for _ in range(2))
    assert (first.written, second.written, second.skipped) == (3, 0, 3)


def test_a_formats_options_may_be_added_for_a_file_that_came_later():
    save("set/a.csv", "id\na")
    gpupool.run_job(lambda: len, "set", "out", **SMALL)
    save("set/b.csv", "id\né".encode("cp1252"))
    with pytest.raises(gpupool.JobError, match="csv:encoding=cp1252"):
        gpupool.run_job(lambda: len, "set", "out", **SMALL)
    gpupool.run_job(lambda: len, "set", "out", format="csv:encoding=cp1252", **SMALL)
    assert gpupool.read_job("out")["key"].to_pylist() == ["a", "é"]

import pickle

import pytest

import gpupool
from gpupool.jobs.locations import locate


def test_a_path_and_a_file_address_are_one_place_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a: 50%.txt").write_text("here")
    for name in ("a: 50%.txt", "~/a: 50%.txt", f"file://{tmp_path}/a: 50%.txt", tmp_path / "a: 50%.txt"):
        location = pickle.loads(pickle.dumps(locate(name)))
        assert (location.is_local, str(location), location.open().read()) == (True, f"{tmp_path}/a: 50%.txt", b"here")


def test_an_address_is_taken_as_written_and_works_in_a_worker(store):
    names = ["a b.txt", "50%25.txt", "what?.txt", "#1.txt", "é.txt"]
    store.write_all({f"in/{name}": name for name in names})
    locations = [locate(store.address(f"in/{name}")) for name in names]
    assert list(map(str, locations)) == [store.address(f"in/{name}") for name in names]
    assert {each.base_name for each in locate(store.address("in/")).listing()} == set(names)
    assert locate(store.address("nothing")).listing() == []
    with gpupool.Pool(1, devices="cpu") as pool:
        assert pool.map(lambda each: each.open().read(), locations) == [name.encode() for name in names]


def test_an_address_may_have_keys_and_options_which_are_never_shown(store, monkeypatch):
    address = store.write("a.txt", "here")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    location = locate(address.replace("//", "//writer:not-a-secret@") + "?region=us-east-1")
    assert (str(location), location.open().read()) == (address, b"here")
    assert "secret" not in repr(location)


def test_a_wrong_scheme_bucket_or_key_is_named(store, monkeypatch):
    with pytest.raises(gpupool.JobError, match="could not open a s4:// address") as refusal:
        locate("s4://name:hidden@bucket/out")
    assert "hidden" not in str(refusal.value)
    with pytest.raises(gpupool.JobError, match="no bucket 'missing' for s3://missing/out"):
        locate("s3://missing/out")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(gpupool.JobError, match=r"could not reach s3://bucket/out.*credentials.*ACCESS_DENIED"):
        locate("s3://bucket/out")

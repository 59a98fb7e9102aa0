"""Runs that meet in one folder, with one of them paused or killed at each request that it makes. No pool runs."""

import threading
from contextlib import suppress
from dataclasses import replace
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupool
from gpupool.jobs import claims
from gpupool.jobs.claims import Displaced
from gpupool.jobs.folder import Folder
from gpupool.jobs.locations import locate
from gpupool.jobs.parts import INDEX, Parts, without_doubles
from tests.jobs.conftest import SMALL
from tests.jobs.test_output import piece

ITEMS = 6  # of two shards. The even ones give integers, and the odd ones floats, which need a wider schema.


class Killed(BaseException):
    pass


class Interrupted:
    """A file system that calls `meanwhile` before one of its requests. Once that has raised, nothing gets through."""

    def __init__(self, files, request, meanwhile):
        self._files, self._left, self._meanwhile = files, request, meanwhile
        self._is_stopped = self.has_been_interrupted = False

    def __getattr__(self, name):
        self._step()
        return getattr(self._files, name)

    def _step(self):
        if threading.current_thread() is threading.main_thread():
            if self._is_stopped:
                raise Killed
            self._left -= 1
            if self._left == -1:
                self._is_stopped = self.has_been_interrupted = True
                self._meanwhile()
                self._is_stopped = False
        elif self._is_stopped:
            raise OSError("a paused process shows no life")


class SlowToMove(Interrupted):
    """Is interrupted only within a move, when it has read the draft and has yet to put the copy in place."""

    def __getattr__(self, name):
        return getattr(self._files, name)

    def move(self, draft, path):
        with self._files.open_input_file(draft) as file:
            contents = file.read()
        self._step()
        with self._files.open_output_stream(path) as file:
            file.write(contents)
        self._files.delete_file(draft)


def run(location, shard, saved, edition="same"):
    folder = Folder(location, shard)
    parts = Parts(folder, 3)
    with folder.claim.held(edition):
        folder.update(lambda manifest: manifest.update(gpupool_format=3, job={}))
        done = parts.renumber(without_doubles)[INDEX]
        parts.begin()
        for index in sorted(set(range(shard, ITEMS, 2)).difference(done)):
            parts.add(piece(index, a=index + 0.5 if shard else index), pytest.fail)
            parts.save()
            saved.add(index)


def parts_of(location):
    return [pq.read_table(pa.py_buffer((location / name).open().read())) for name in Folder(location).parts()]


def assert_each_once(location, saved):
    """As any tool would read the folder."""
    indexes = [index for part in parts_of(location) for index in part["index"].to_pylist()]
    assert len(indexes) == len(set(indexes)) and saved <= set(indexes)


def assert_whole(location):
    assert_each_once(location, set(range(ITEMS)))
    assert {part["a"].type for part in parts_of(location)} == {pa.float64()}
    assert gpupool.read_job(str(location))["a"].to_pylist() == [0, 1.5, 2, 3.5, 4, 5.5]
    assert (location / "_runs").listing() == []


@pytest.fixture(params=["disk", "store"])
def folders(request, store, tmp_path, monkeypatch):
    """Pairs of a request's number and a new folder. A store is slower, and so gets only some of the numbers."""
    monkeypatch.setattr(claims, "_ABANDONED_AFTER", 0.02)
    if request.param == "disk":
        return ((number, locate(tmp_path / str(number))) for number in count())
    root = locate(store.address("out"))
    return ((number, root / str(number)) for number in count(0, 5))


@pytest.mark.parametrize("event", ["a kill", "its twin", "the other shard"])
@pytest.mark.parametrize("shard", [0, 1])
def test_no_saved_row_is_lost_or_doubled_whenever_a_run_meets(folders, event, shard):
    for request, location in folders:
        saved = set()

        def meanwhile(location=location, saved=saved):
            if event == "a kill":
                raise Killed
            run(location, shard if event == "its twin" else 1 - shard, saved)

        if shard == 1 and event != "the other shard":  # so that this run has parts to widen
            run(location, 0, saved)
        files = Interrupted(location.files, request, meanwhile)
        with suppress(Killed, Displaced):
            run(replace(location, files=files), shard, saved)
        assert_each_once(location, saved)
        for each in (1 - shard, shard):
            run(location, each, saved)
        assert_whole(location)
        if not files.has_been_interrupted:
            break
    assert request > 30


@pytest.mark.parametrize("other", [0, 1], ids=["its twin", "the other shard"])
def test_a_move_that_a_store_finishes_late_leaves_each_row_once_in_one_schema(tmp_path, monkeypatch, other):
    monkeypatch.setattr(claims, "_ABANDONED_AFTER", 0.02)
    for move in (2, 3, 4):  # those of the part, after the manifest's and the schema's
        location, saved = locate(tmp_path / str(move)), set()
        files = SlowToMove(location.files, move, lambda location=location, saved=saved: run(location, other, saved))
        with suppress(Displaced):
            run(replace(location, files=files), 0, saved)
        assert files.has_been_interrupted
        assert gpupool.read_job(str(location))["index"].to_pylist() == sorted(saved)
        if other == 0:
            run(location, 1, saved)
        assert_whole(location)


def test_runs_that_ask_for_the_lock_at_once_each_get_it_alone(folders, monkeypatch):
    monkeypatch.setattr(claims, "_ABANDONED_AFTER", 20)
    _, location = next(folders)

    def add_one(shard):
        folder = Folder(location, shard)
        with folder.claim.held("same"):
            for _ in range(3):
                folder.update(lambda manifest: manifest.update(gpupool_format=3, job={}, n=manifest.get("n", 0) + 1))

    threads = [threading.Thread(target=add_one, args=(shard,)) for shard in range(6)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert Folder(location).manifest()["n"] == 18


def test_a_lock_that_is_held_for_long_is_not_taken_for_abandoned(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_ABANDONED_AFTER", 3.0)
    holder, saved = Folder(locate(tmp_path), 0), set()
    waiter = threading.Thread(target=run, args=(holder.location, 1, saved))
    with holder.claim.held("same"), holder.claim.locked():
        waiter.start()
        waiter.join(5)
        assert (waiter.is_alive(), saved) == (True, set())
        holder.claim.wait_for_lock()  # which would raise if it had been displaced
    waiter.join()
    assert saved == {1, 3, 5}


def test_a_run_on_another_input_displaces_every_shard(tmp_path):
    older = Folder(locate(tmp_path), 0)
    with older.claim.held("old"):
        run(older.location, 1, set(), edition="new")
        with pytest.raises(Displaced, match="another job or input"):
            older.claim.write("part-0.parquet", b"rows")
    assert "part-0.parquet" not in older.parts()


def test_a_job_removes_the_doubles_in_a_part_that_arrives_after_it_has_taken_over(tmp_path):
    out, late = tmp_path / "out", tmp_path / "late"

    def model(item):
        if item == 5:
            late.rename(out / "part-late.parquet")
        return item

    gpupool.run_job(lambda: model, range(8), out, limit=4, **SMALL)
    next(out.glob("part-*")).rename(late)
    for kind in ("claim", "draft-0"):  # as a run leaves them that is killed while a store copies its draft
        (out / f"_runs/1-0-same-killed.{kind}").touch()
    assert gpupool.run_job(lambda: model, range(8), out, **SMALL).written == 8
    assert not late.exists() and sorted(pq.read_table(out)["output"].to_pylist()) == list(range(8))

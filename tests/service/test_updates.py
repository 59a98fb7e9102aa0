"""Changing one resident while the pool serves: `broadcast`, `reload(handle)`, and a shared pool's initializer."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import gpupool
from tests.support import models
from tests.support.processes import in_pool, pool_pids, wait_until


class ExitsWhenPickled:
    def __reduce__(self):
        sys.exit("while pickling")


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("no number",)


class Scorer:
    def __init__(self, path=None):
        self.version = None if path is None else int(path.read_text())
        self.history = []

    def set_threshold(self, value, fail_in=None):
        self.history.append(value)
        if fail_in in (gpupool.current_worker().index, "all"):
            raise KeyError("no such threshold")
        return gpupool.current_worker().index, np.full(3, value)

    def set_adapter(self, name):
        self.history.append(name)

    def state(self):
        return self.version, self.history

    def count(self):
        yield from [self.version] * 3

    def set_and_return(self, value, make):
        self.history.append(value)
        return make() if gpupool.current_worker().index else "fine"

    def set_in_steps(self, *values):
        for value in values:
            self.history.append(value)
            yield value

    def wait_for(self, path):
        wait_until(path.exists)

    def use(self, other):
        self.other = other

    def die(self):
        os._exit(1)


@pytest.fixture
def two():
    with gpupool.Pool(2, devices="cpu") as pool:
        yield pool


@contextmanager
def traffic(call):
    """Gives each of three callers' answers, in order."""
    stop = threading.Event()

    def keep_calling():
        answers = [call()]
        while not stop.wait(0.001):
            answers.append(call())
        return [*answers, call()]

    with ThreadPoolExecutor(3) as threads:
        futures, found = [threads.submit(keep_calling) for _ in range(3)], []
        try:
            yield found
        finally:
            stop.set()
        found += [future.result() for future in futures]


def test_a_broadcast_reaches_every_worker_and_replacements_get_each_methods_last(two):
    scorer = two.load(Scorer)
    with traffic(lambda: len(scorer.state()[1])) as seen:
        results = gpupool.broadcast(scorer.set_threshold, 1)
        gpupool.broadcast(scorer.set_adapter, name="french")
        gpupool.broadcast(scorer.set_threshold, 2)
    assert [(index, array.tolist(), array.flags.writeable) for index, array in results] == [
        (index, [1, 1, 1], True) for index in (0, 1)
    ]
    assert all(answers == sorted(answers) and answers[-1] == 3 for answers in seen)
    os.kill(pool_pids(two)[2], signal.SIGKILL)
    wait_until(lambda: two.stats().restarts)
    assert gpupool.broadcast(scorer.state) == [(None, [1, "french", 2]), (None, ["french", 2])]


def test_a_broadcast_from_the_pools_own_worker_is_refused_and_changes_nothing(two):
    scorer = two.load(Scorer)
    with pytest.raises(RuntimeError, match="make it from a caller"):
        two.apply(lambda own: gpupool.broadcast(own.set_adapter, "new"), (scorer,))
    assert gpupool.broadcast(scorer.state) == [(None, [])] * 2


def test_a_broadcast_that_fails_halfway_holds_in_no_worker(two):
    scorer = two.load(Scorer)
    gpupool.broadcast(scorer.set_threshold, 1)
    for fail_in in (1, "all"):
        with pytest.raises(KeyError, match="no such threshold"):
            gpupool.broadcast(scorer.set_threshold, 2, fail_in=fail_in)
        assert scorer.state() == (None, [1])
        assert gpupool.broadcast(scorer.state) == [(None, [1])] * 2
    pids = pool_pids(two)
    with pytest.raises(TypeError, match="value"):
        gpupool.broadcast(scorer.set_threshold)
    assert pool_pids(two) == pids
    with pytest.raises(gpupool.WorkerLost, match="exited with status 1"):
        gpupool.broadcast(scorer.die)
    assert scorer.state() == (None, [1])
    with pytest.raises(TypeError, match="a handle's method"):
        gpupool.broadcast(abs, 1)


def test_a_broadcast_whose_result_cannot_travel_holds_and_does_not_raise(two, caplog):
    scorer, pids = two.load(Scorer), pool_pids(two)
    causes = {threading.Lock: "cannot pickle", ExitsWhenPickled: "while pickling", FailsToUnpickle: "no number"}
    for value, (make, cause) in enumerate(causes.items()):
        fine, error = gpupool.broadcast(scorer.set_and_return, value, make)
        assert fine == "fine" and isinstance(error, Exception) and cause in str(error)
        assert "holds, but worker 1's result" in caplog.messages[-1] and cause in caplog.messages[-1]
    assert gpupool.broadcast(scorer.state) == [(None, [0, 1, 2])] * 2
    assert pool_pids(two) == pids
    gpupool.broadcast(scorer.set_and_return, 3, threading.Lock)
    two.reload()
    assert gpupool.broadcast(scorer.state) == [(None, [3])] * 2


def test_a_broadcast_runs_a_generator_to_its_end_and_so_does_its_repeat(two):
    scorer = two.load(Scorer)
    assert list(map(list, gpupool.broadcast(scorer.set_in_steps, 1, 2))) == [[1, 2]] * 2
    two.reload(scorer)
    assert gpupool.broadcast(scorer.state) == [(None, [1, 2])] * 2


def test_a_broadcast_ends_when_a_reload_overtakes_it(two, tmp_path):
    scorer = two.load(Scorer)
    busy = [gpupool.submit(scorer.wait_for, tmp_path / "go") for _ in range(2)]
    wait_until(lambda: all(call.running() for call in busy))
    with ThreadPoolExecutor(1) as threads, two:
        sent = threads.submit(gpupool.broadcast, scorer.set_threshold, 1)
        two.reload()
        (tmp_path / "go").touch()
        assert [index for index, _ in sent.result(60)] == [0, 1]
        assert gpupool.broadcast(scorer.state) == [(None, [1])] * 2


def test_a_resident_is_needed_only_while_a_broadcast_with_it_is_repeated():
    with gpupool.Pool(1, devices="cpu") as pool:
        service, old, new = (pool.load(Scorer) for _ in range(3))
        gpupool.broadcast(service.use, old)
        gpupool.broadcast(service.use, new)
        pool.unload(old)
        pool.unload(new)
        assert pool.apply(count_scorers) == 2
        pool.reload()
        assert pool.apply(count_scorers) == 2


def test_one_session_is_reloaded_under_traffic_and_a_bad_file_keeps_the_old(two, tmp_path, caplog):
    path = tmp_path / "model.onnx"
    path.write_bytes(models.add(1))
    session, other = two.session(path, batching=gpupool.Batching(4), name="adder"), two.load(Scorer)
    gpupool.broadcast(other.set_adapter, "kept")
    pids = pool_pids(two)
    with traffic(lambda: session.run(None, {"x": np.zeros(1, "f4")})[0].item()) as seen:
        for amount in (2, 3):
            path.write_bytes(models.add(amount))
            two.reload(session)
            assert session.run(None, {"x": [0]})[0] == amount
        path.write_bytes(b"junk")
        with pytest.raises(gpupool.StartupError, match="INVALID_PROTOBUF"):
            two.reload(session)
    assert all(answers == sorted(answers) and answers[-1] == 3 for answers in seen)
    assert two.stats().by_resident["adder"].calls == sum(map(len, seen)) + 2
    path.write_bytes(models.model_bytes("g (float[N] z) => (float[N] y) { y = Neg(z) }"))
    two.reload(session)
    assert (session.get_inputs()[0].name, session.run(None, {"z": [1]})[0]) == ("z", -1)
    assert (pool_pids(two), other.state(), caplog.messages) == (pids, (None, ["kept"]), [])


def count_scorers():
    return sum(type(each) is Scorer for each in gc.get_objects())


def test_a_reload_repeats_broadcasts_and_leaves_pins_and_streams_their_version(tmp_path):
    path = tmp_path / "weights"
    path.write_text("1")
    with gpupool.Pool(1, devices="cpu") as pool:
        scorer = pool.load(Scorer, path)
        gpupool.broadcast(scorer.set_adapter, "french")
        with gpupool.pinned(scorer) as one:
            one.set_adapter("private")
            stream = scorer.count()
            path.write_text("2")
            pool.reload(scorer)
            assert (scorer.state(), one.state()) == ((2, ["french"]), (1, ["french", "private"]))
            assert list(stream) == [1, 1, 1]
        assert pool.apply(count_scorers) == 1
        user = pool.load(dict, scorer=scorer)
        with pytest.raises(ValueError, match="dict holds on to Scorer"):
            pool.reload(scorer)
        pool.unload(user)


def test_a_broadcast_takes_the_scripts_classes_and_wakes_a_sleeping_pool(scripts):
    lines = in_pool(
        scripts,
        """
        import dataclasses
        from tests.support.processes import wait_until
        @dataclasses.dataclass
        class Setting:
            value: int
        class Model:
            async def use(self, setting):
                self.setting = setting
                return setting
            def value(self):
                return self.setting.value
        """,
        """
        model = pool.load(Model)
        send = lambda: gpupool.broadcast(model.use, Setting(3)) == [Setting(3)]
        for step in (send, lambda: pool.reload(model), model.value):
            wait_until(lambda: not pool.stats().workers)
            print(step(), pool.ready())
        """,
        "1, idle_timeout=0.1",
    )
    assert lines == ["True True", "None True", "3 True"]


def test_a_shared_pool_has_an_initializer_and_keeps_counting_and_reloading_its_models(scripts):
    scripts.write(
        "app.py",
        """
        import os, pathlib, gpupool
        def set_up(value):
            os.environ["SETTING"] = value
        class Model:
            def __init__(self, path):
                self.text = os.environ["SETTING"] + pathlib.Path(path).read_text()
        def inside():
            return first.text
        pool = gpupool.shared(initializer=set_up, initargs=["v"])
        first = pool.load(Model, "first")
        """,
    )
    lines = scripts.run(
        """
        import pathlib, gpupool
        first, second = pathlib.Path("first"), pathlib.Path("second")
        first.write_text("1"), second.write_text("1")
        import app
        print(app.pool is gpupool.shared(initializer=app.set_up, initargs=["v"]), app.first.text)
        first.write_text("2")
        app.pool.reload(app.first)
        pid = app.pool.stats().coordinator_pid
        model = app.pool.load(app.Model, "second")
        print(app.first.text, app.pool.apply(app.inside), app.pool.stats().coordinator_pid == pid)
        second.write_text("2")
        model = app.pool.load(app.Model, "second")  # which needs a new pool
        first.write_text("3")
        app.pool.reload()
        print(app.first.text, model.text, app.pool.stats().completed)
    """,
        ["second has changed"],
    )
    assert lines == ["True v1", "v2 v2 True", "v3 v2 5"]

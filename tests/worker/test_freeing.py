"""Sessions leave a full device, or when they are idle, and come back as they were."""

import logging
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

import gpupool
from gpupool.worker.health import is_out_of_memory
from tests.model.external import save_with_external_data
from tests.support import models
from tests.support.processes import kill_workers, wait_until

MIB = 1 << 20
ROOM_FOR_FIVE = 28  # MiB, for sessions of `heavy(n)`
# The arena then takes what is asked of it, so a session's size is known.
EXACT = [("CUDAExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
NOISE = "g (float[N] x) => (float[N] y) {{ y = RandomUniformLike{}(x) }}"


def heavy(factor, mib=5):
    """A model with so many MiB of weights. It multiplies the sum of each row by `factor`, which it repeats."""
    model = models.model("g (float[N,256] x) => (float[N,M] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((256, mib * 1024), factor, "f4"), "w"))
    return model.SerializeToString()


def product(session, value=1, rows=1):
    (y,) = session.run(None, {"x": np.full((rows, 256), value, "f4")})
    (answer,) = np.unique(y)
    return answer / 256


def added(session):
    return session.run(None, {"x": np.zeros(1, "f4")})[0][0]


def loaded(pool):
    return [name for name, each in pool.stats().by_resident.items() if each.loaded_in and name != "functions"]


def reloads(pool):
    return sum(each.reload_time.count for each in pool.stats().by_resident.values())


def wait_until_freed(pool, but=()):
    wait_until(lambda: loaded(pool) == list(but), explain=lambda: f"still loaded: {loaded(pool)}")


def replace_file(path, contents):
    path.with_name("next").write_bytes(contents)
    path.with_name("next").replace(path)


class Pipeline:
    def __init__(self, model):
        self.session = gpupool.InferenceSession(model)

    def run(self, *arguments):
        return self.session.run(*arguments)

    def keep_output(self):
        (self.kept,) = self.session.run_on_device(None, {"x": np.zeros(1, "f4")})

    def take_output(self):
        return vars(self).pop("kept").numpy()[0]

    def bind(self):
        self.binding = self.session.io_binding()


def slow_down_loads(seconds):
    from gpupool.worker.onnx.engine import Engine

    build = Engine._build
    Engine._build = lambda *args, **kwargs: time.sleep(seconds) or build(*args, **kwargs)


@pytest.fixture
def idling():
    with gpupool.Pool(1, devices="cpu", unload_after=0.05) as pool:
        yield pool


# When idle


def test_an_idle_session_gives_its_memory_back_and_returns_at_its_next_call(idling, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(heavy(3, mib=64))
    idling.apply(added, [idling.session(models.add(1))])  # so that all has been imported
    worker = psutil.Process(idling.stats().workers[0].pid)
    before = worker.memory_info().rss
    session = idling.session(path, name="heavy")
    for turn in range(1, 4):
        wait_until_freed(idling)
        assert worker.memory_info().rss < before + 16 * MIB
        # In one task, as sessions are freed only between calls.
        answer, held = idling.apply(lambda: (product(session), psutil.Process().memory_info().rss))
        assert (answer, reloads(idling)) == (3, turn) and held > before + 60 * MIB
    assert idling.stats().by_resident["heavy"].reload_time.seconds > 0


def test_a_session_in_use_stays_while_an_idle_one_leaves_a_busy_worker():
    with gpupool.Pool(1, devices="cpu", unload_after=3) as pool:
        idle, busy = pool.session(models.add(1), name="idle"), pool.session(models.add(2), name="busy")
        for _ in busy.map({"x": [0]} for _ in iter(lambda: "idle" in loaded(pool), False)):
            pass
        assert (loaded(pool), reloads(pool), added(idle)) == (["busy"], 0, 1)


def test_threads_get_right_answers_while_sessions_come_and_go():
    with gpupool.Pool(1, devices="cpu", threads=2, unload_after=1e-4) as pool, ThreadPoolExecutor(4) as threads:
        sessions = [pool.session(heavy(n, mib=1)) for n in range(3)]
        order = random.Random(0).choices(range(3), k=150)
        assert list(threads.map(lambda n: product(sessions[n], rows=32), order)) == order
        assert reloads(pool) > 10 and pool.stats().restarts == 0


def test_a_freed_session_comes_back_from_the_version_that_it_had(idling, tmp_path):
    replaced, deleted, split = (tmp_path / f"{name}.onnx" for name in ("replaced", "deleted", "split"))
    replaced.write_bytes(models.add(1))
    deleted.write_bytes(models.add(2))
    save_with_external_data(split, "weights", first=3)
    sessions = [*map(idling.session, (replaced, deleted, split, models.add(4))), idling.load(Pipeline, replaced)]
    wait_until_freed(idling)
    replace_file(replaced, models.add(10))
    deleted.unlink()
    replace_file(tmp_path / "weights", bytes(4000))
    for turn in (1, 2):
        wait_until_freed(idling)
        assert (list(map(added, sessions)), reloads(idling)) == ([1, 2, 3, 4, 1], 5 * turn)
    idling.reload(sessions[0])
    wait_until_freed(idling)
    assert (added(sessions[0]), added(sessions[4]), idling.stats().restarts) == (10, 1, 0)


def test_a_file_that_is_overwritten_in_place_is_never_served_by_mistake(idling, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(models.add(1))
    session = idling.session(path, name="model")
    wait_until_freed(idling)
    path.write_bytes(models.add(2))
    with pytest.raises(gpupool.StartupError, match=r"model\.onnx was overwritten .* Call reload"):
        added(session)
    idling.reload(session)
    assert idling.apply(lambda: (added(session), path.write_bytes(models.add(3)))[0]) == 2
    _later = idling.session(models.add(4))
    wait_until_freed(idling, but=["model"])  # it could not come back
    assert added(session) == 2


class ReusesOptions:
    def __init__(self):
        model = models.model("g (float[N] x) => (float[N] y) { y = Add(x, k) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1]), "k"))
        options, k = gpupool.SessionOptions(), np.float32([2])
        self.sessions = [gpupool.InferenceSession(model.SerializeToString(), options)]
        options.add_initializer("k", k)
        self.sessions.append(gpupool.InferenceSession(model.SerializeToString(), options))

    def are_loaded(self):
        return [session._engine.is_loaded for session in self.sessions]

    def answers(self):
        return list(map(added, self.sessions))


def test_a_freed_session_comes_back_with_the_options_that_it_had(idling):
    resident = idling.load(ReusesOptions)
    _later = idling.session(models.add(1))
    wait_until_freed(idling)
    assert (resident.are_loaded(), resident.answers()) == ([False, True], [1, 2])


def runs_of_a_batch(session):
    from unittest import mock

    with mock.patch.object(session._engine, "run", wraps=session._engine.run) as run:
        outputs = list(session.map([{"x": np.float32([n])} for n in range(4)]))
    assert [y[0] for (y,) in outputs] == [1, 2, 3, 4]
    return run.call_count


def test_a_freed_session_is_not_proved_again(idling):
    session = idling.session(models.add(1), batching=gpupool.Batching())
    assert idling.apply(runs_of_a_batch, [session]) > 2
    wait_until_freed(idling)
    before = reloads(idling)
    assert (idling.apply(runs_of_a_batch, [session]), reloads(idling)) == (1, before + 1)


def test_a_session_stays_while_something_depends_on_it(idling, tmp_path):
    profiling = gpupool.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    _held = (
        idling.session(models.add(1), profiling, name="profiles"),
        idling.session(models.model_bytes(NOISE.format("<seed = 1.0>")), name="seeded"),
    )
    bound, chained = idling.load(Pipeline, models.add(2)), idling.load(Pipeline, models.add(3))
    idling.label(bound, "bound"), idling.label(chained, "chained")
    bound.bind(), chained.keep_output()
    _later = idling.session(models.add(4))
    wait_until_freed(idling, but=["profiles", "seeded", "bound", "chained"])
    assert chained.take_output() == 3
    wait_until_freed(idling, but=["profiles", "seeded", "bound"])


def test_a_random_session_does_not_repeat_its_numbers_after_it_was_freed(idling):
    session, drawn = idling.session(models.model_bytes(NOISE.format("")), name="noise"), set()
    for _ in range(4):
        wait_until_freed(idling)
        drawn.add(added(session))
    assert len(drawn) == 4
    idling.apply(lambda: (added(session), __import__("onnxruntime").set_seed(1)))
    _later = idling.session(models.add(1))
    wait_until_freed(idling, but=["noise"])


def test_loading_again_has_startup_timeout_and_not_the_calls():
    with gpupool.Pool(1, devices="cpu", unload_after=0.05, timeout=1, startup_timeout=10) as pool:
        session = pool.session(models.add(1), name="model")
        pool.apply(slow_down_loads, [1.5])
        wait_until_freed(pool)
        assert added(session) == 1
        stats = pool.stats().by_resident["model"]
        assert stats.reload_time.seconds > 1.5 and stats.model_time.seconds < 1
        pool.apply(slow_down_loads, [60])
        wait_until_freed(pool)
        with pytest.raises(gpupool.TaskTimeout, match=r"startup_timeout \(10 s\) to load its session again"):
            added(session)
        assert added(session) == 1


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), ("5", TypeError)])
def test_unload_after_must_be_a_time(value, error):
    with pytest.raises(error, match="unload_after must be"):
        gpupool.Pool(unload_after=value)


# When the device is full


def load_heavy(pool, folder, count, **options):
    for n in range(count):
        (folder / f"{n}.onnx").write_bytes(heavy(n))
    return [pool.session(folder / f"{n}.onnx", providers=EXACT, name=str(n), **options) for n in range(count)]


@pytest.mark.gpu
def test_twelve_sessions_share_room_for_five_while_workers_are_killed(emulator, tmp_path):
    def call_at_random(seed):
        choose = random.Random(seed)
        for _ in range(25):
            n, value = choose.randrange(12), choose.randrange(1, 100)
            assert product(sessions[n], value) == n * value

    with gpupool.Pool(env=emulator.env("0,1", mib=ROOM_FOR_FIVE), retries=5) as pool, ThreadPoolExecutor(8) as threads:
        sessions = load_heavy(pool, tmp_path, 12, batching=gpupool.Batching(4))
        assert loaded(pool) == ["7", "8", "9", "10", "11"]
        callers = [threads.submit(call_at_random, seed) for seed in range(8)]
        for kills in range(3):
            wait_until(lambda: pool.stats().completed > 30 + 40 * kills, 120)  # noqa: B023
            victims = [worker.pid for worker in pool.stats().workers if worker.state in ("busy", "idle")]
            os.kill(victims[kills % len(victims)], signal.SIGKILL)
        for caller in callers:
            caller.result()
        stats = pool.stats()
        assert (stats.restarts, stats.failed, stats.failed_residents, stats.completed) == (3, 0, {}, 200)
        assert reloads(pool) > 12 and {session.why_unbatched() for session in sessions} == {None}


@pytest.mark.gpu
def test_the_least_recently_used_makes_room_for_a_load_and_for_a_run(emulator, tmp_path):
    with gpupool.Pool(env=emulator.env(mib=ROOM_FOR_FIVE)) as pool:
        sessions = load_heavy(pool, tmp_path, 6, graphs=True)
        assert loaded(pool) == ["1", "2", "3", "4", "5"]
        assert [product(sessions[1], value) for value in range(8)] == list(range(8))
        assert (product(sessions[0]), loaded(pool)) == (0, ["0", "1", "3", "4", "5"])
        assert (product(sessions[5], rows=450), loaded(pool)) == (5, ["0", "1", "5"])  # its output takes 9 MiB
        assert [product(sessions[n], value) for n in (2, 3, 4, 1) for value in range(8)][-8:] == list(range(8))
        kill_workers(pool)
        assert (list(map(product, sessions)), pool.stats().restarts) == (list(range(6)), 1)


@pytest.mark.gpu
def test_what_cannot_fit_alone_fails_with_that_cause_and_the_others_come_back(emulator, tmp_path):
    with gpupool.Pool(env=emulator.env(mib=ROOM_FOR_FIVE)) as pool:
        sessions = load_heavy(pool, tmp_path, 2)
        with pytest.raises(gpupool.StartupError, match="The device is out of memory"):
            pool.session(heavy(1, mib=8), providers=[("CUDAExecutionProvider", {"gpu_mem_limit": MIB})])
        assert loaded(pool) == ["0", "1"]  # freeing them would not have helped
        with pytest.raises(gpupool.StartupError, match="does not fit"):
            pool.session(heavy(1, mib=ROOM_FOR_FIVE + 1))
        pool.apply(os.putenv, ["CUDA_EMU_MIB", "1"])  # as if another program had taken the rest
        with pytest.raises(gpupool.RemoteError) as caught:
            product(sessions[1])
        assert is_out_of_memory(caught.value)
        pool.apply(os.putenv, ["CUDA_EMU_MIB", str(ROOM_FOR_FIVE)])
        assert (list(map(product, sessions)), pool.stats().restarts) == ([0, 1], 0)


class LibrarysOwn:
    def __init__(self, model):
        import onnxruntime

        self.run = onnxruntime.InferenceSession(model, providers=EXACT).run


@pytest.mark.gpu
def test_sessions_make_room_for_any_other_resident(emulator, tmp_path):
    with gpupool.Pool(env=emulator.env(mib=ROOM_FOR_FIVE)) as pool:
        residents = [*load_heavy(pool, tmp_path, 5), pool.load(LibrarysOwn, heavy(5, mib=12))]
        kill_workers(pool)
        assert (list(map(product, residents)), pool.stats().restarts) == (list(range(6)), 1)


@pytest.mark.gpu
def test_two_gpus_come_to_hold_different_models(emulator, tmp_path, caplog):
    with gpupool.Pool(env=emulator.env("0,1", mib=ROOM_FOR_FIVE)) as pool:
        sessions, counts = load_heavy(pool, tmp_path, 8), []
        for _ in range(6):
            assert list(map(product, sessions)) == list(range(8))
            counts.append(reloads(pool))
        assert counts[-1] == counts[-3] and len(loaded(pool)) == 8
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

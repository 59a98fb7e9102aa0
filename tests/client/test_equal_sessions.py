"""Equal sessions in one pool are one copy."""

import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import gpupool
from gpupool.model import purity
from tests.support import models
from tests.support.processes import Gate, wait_until

CPU = "CPUExecutionProvider"
NOISE = "g (float[N] x) => (float[N] y) {{ y = RandomUniformLike{}(x) }}"


def added(session):
    return session.run(None, {"x": np.zeros(1, "f4")})[0][0]


def copies(pool):
    return len(pool.stats().residents)


@pytest.fixture(params=["private", "shared"])
def either(request):
    is_shared = request.param == "shared"
    with gpupool.shared(f"equal-{os.getpid()}", devices="cpu") if is_shared else gpupool.Pool(1, devices="cpu") as pool:
        yield pool


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(models.add(1))
    return tmp_path / "model.onnx"


def test_twenty_connections_share_one_copy_and_its_batches(either, path, tmp_path):
    with gpupool.patch(batching=gpupool.Batching(), pool=either), ThreadPoolExecutor(4) as threads:
        sessions = list(threads.map(lambda _: onnxruntime.InferenceSession(path), range(20)))
    gate = Gate(tmp_path)
    either.submit(gate)
    gate.arrived()
    calls = [gpupool.submit(each.run, None, {"x": np.float32([n])}) for n, each in enumerate(sessions)]
    wait_until(lambda: either.stats().queued == 20)
    gate.open()
    assert [call.result()[0][0] for call in calls] == list(range(1, 21))
    assert (copies(either), either.stats().batches.sizes) == (1, {20: 1})


def test_the_copy_lives_until_the_last_of_its_objects_has_gone(either, path):
    unloaded, dropped = either.session(path), either.session(f"{path.parent}/./{path.name}", gpupool.SessionOptions())
    last = either.session(path)
    for _ in range(2):
        either.unload(unloaded)
    with pytest.raises(ValueError, match="has been unloaded"):
        added(unloaded)
    del dropped
    gc.collect()
    assert (added(last), copies(either)) == (1, 1)
    del last
    wait_until(lambda: copies(either) == 0)
    assert added(either.session(path)) == 1


def test_the_copy_goes_with_connections_that_come_and_go_on_several_threads(path):
    with gpupool.Pool(1, devices="cpu") as pool, ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: added(pool.session(path)), range(200))) == {1}
        wait_until(lambda: copies(pool) == 0)


def test_a_pickled_handle_unloads_only_its_own_share(path):
    with gpupool.Pool(1, devices="cpu") as pool:
        first, second = pool.session(path), pool.session(path)
        pool.unload(pickle.loads(pickle.dumps(second)))
        pool.unload(second)
        assert (added(first), pool.apply(added, [first])) == (1, 1)
        pool.unload(first)
        assert copies(pool) == 0


def test_each_object_keeps_its_attributes_and_providers_and_the_last_name_counts(either, path):
    first, second = either.session(path, name="first"), either.session(path)
    first.tag, second.tag = 1, 2
    assert (either.apply(lambda: (first.tag, second.tag)), either.stats().residents) == ((1, 2), ["first"])
    third = either.session(path, name="third")
    assert either.stats().residents == ["third"]
    second.set_providers([CPU])
    fourth = either.session(path, providers=[(CPU, {})])
    assert (copies(either), second.tag, list(map(added, (first, second, third, fourth)))) == (2, 2, [1] * 4)


def test_sessions_that_differ_or_have_a_state_stay_apart(either, path, tmp_path):
    profiling = gpupool.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    seeded = models.model_bytes(NOISE.format("<seed = 1.0>"))
    sessions = [
        either.session(path),
        either.session(path, gpupool.SessionOptions(logid="another")),
        either.session(path, batching=gpupool.Batching()),
        *(either.session(path, profiling) for _ in range(2)),
        *(either.session(seeded) for _ in range(2)),
    ]
    assert copies(either) == 7 and added(sessions[-1]) == added(sessions[-2]) != added(sessions[-1])


def test_a_load_gets_the_file_as_it_is_now_and_a_reload_reaches_every_equal_session(either, path):
    first, second = either.session(path), either.session(path)
    path.write_bytes(models.add(2))
    either.reload(first)
    third = either.session(path)
    assert (added(first), added(second), added(third), copies(either)) == (2, 2, 2, 1)
    path.write_bytes(models.add(3))
    assert (added(either.session(path)), added(first)) == (3, 2)
    path.unlink()
    with pytest.raises(gpupool.StartupError, match="no model file"):
        either.session(path)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_load_gets_the_file_as_it_is_now_while_the_workers_sleep(path, is_shared):
    options = {"devices": "cpu", "idle_timeout": 0.2}
    with gpupool.shared(f"asleep-{os.getpid()}", **options) if is_shared else gpupool.Pool(1, **options) as pool:
        _first = pool.session(path)
        wait_until(lambda: not pool.stats().workers)
        path.write_bytes(models.model_bytes("g (float[N] z) => (float[N] y) { y = Neg(z) }"))
        second = pool.session(path)
        assert (second.get_inputs()[0].name, second.run(None, {"z": [1]})[0][0]) == ("z", -1)
        wait_until(lambda: not pool.stats().workers)
        path.write_bytes(b"no model")
        with pytest.raises(gpupool.StartupError):
            added(pool.session(path))
        if not is_shared:
            path.unlink()
            with pytest.raises(gpupool.StartupError, match="no model file"):
                pool.session(path)


def test_two_programs_in_a_named_pool_share_a_copy_whatever_other_variables_they_set(scripts, path, monkeypatch):
    with gpupool.shared(name := f"programs-{os.getpid()}", devices="cpu") as pool:
        session = pool.session(path)
        source = f"""
            import gpupool
            pool = gpupool.shared({name!r})
            session = pool.session("model.onnx")
            print(session.run(None, {{"x": [1]}})[0][0], len(pool.stats().residents), pool.stats().coordinator_pid)
            """
        pid = pool.stats().coordinator_pid
        assert scripts.run(source) == [f"2.0 1 {pid}"]
        monkeypatch.setenv("SET_IN_BETWEEN", "1")
        assert (added(pool.session(path)), added(session), copies(pool)) == (1, 1, 1)
        assert pool.stats().coordinator_pid == pid


def test_random_operators_are_found_wherever_they_are_but_not_among_the_weights(tmp_path):
    plain = models.model("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    words = np.frombuffer(b"\x0cRandomNormal\x04seed", "u1")
    plain.graph.initializer.extend(onnx.numpy_helper.from_array(words, name) for name in "ab")
    in_function = models.model(
        """g (float[N] x) => (float[N] y) <float k = {1}> { y = local.noise(x) }
        <domain: "local", opset_import: ["": 18]> noise (a) => (b) { b = Bernoulli<seed = 1.0>(a) }""",
        '"": 18, "local": 1',
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = converted = str(tmp_path / "noise.ort")
    onnxruntime.InferenceSession(noise := models.model_bytes(NOISE.format("")), options, [CPU])
    found = [
        (purity.is_random(model), purity.names_a_seed(model))
        for model in (plain.SerializeToString(), in_function.SerializeToString(), noise, converted)
    ]
    assert found == [(False, False), (True, True), (True, False), (True, False)]
    rubbish = np.random.default_rng(0)
    assert not any(purity.is_random(rubbish.bytes(size)) for size in range(300))

"""A session outlives its files, as in ONNX Runtime."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import gpupool
from tests.model.external import save_with_external_data
from tests.support import models
from tests.support.processes import kill_workers, pool_pids, wait_until, wait_until_gone

BRANCHING = """g (float[N] x) => (float[N] y) { c = Constant<value = bool {1}>()
    y = If<then_branch = a () => (float[N] z) { z = Add(x, k) },
    else_branch = b () => (float[N] w) { w = Neg(x) }>(c) }"""


class Pipeline:
    def __init__(self, path):
        self.session = gpupool.InferenceSession(path)

    def run(self, *arguments):
        return self.session.run(*arguments)


def answer(session):
    return session.run(None, {"x": np.zeros(1, "f4")})[0][0]


def deleted_files(pool):
    links = map(os.path.realpath, Path(f"/proc/{pool_pids(pool)[0]}/fd").iterdir())
    return [link for link in links if link.endswith("(deleted)") and "/model" in link]


def test_every_kind_of_session_is_built_again_after_its_files_are_deleted(tmp_path):
    folder, scratch = tmp_path / "models", tmp_path / "scratch"
    scratch.mkdir()
    save_with_external_data(folder / "split.onnx", "inner/weights", first=2)
    (folder / "plain.onnx").write_bytes(models.add(1))
    branching = models.model(BRANCHING)
    branching.graph.node[1].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(np.float32([3]), "k"))
    onnx.save(branching, folder / "branching.onnx", save_as_external_data=True, location="k", size_threshold=0)
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(folder / "converted.ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.InferenceSession(models.add(4), options, ["CPUExecutionProvider"])
    save_with_external_data(tmp_path / "stays.onnx", "models/weights", first=5)
    with gpupool.Pool(1, devices="cpu", env={"TMPDIR": scratch}) as pool:
        sessions = [pool.session(folder / "plain.onnx", batching=gpupool.Batching())]
        sessions += [pool.session(folder / name) for name in ("split.onnx", "branching.onnx", "converted.ort")]
        sessions += [pool.session(tmp_path / "stays.onnx"), pool.load(Pipeline, folder / "plain.onnx")]
        shutil.rmtree(folder)
        for replace_workers in (kill_workers, gpupool.Pool.reload, kill_workers):
            replace_workers(pool)
            assert list(map(answer, sessions)) == [1, 2, 3, 4, 5, 1]
        assert (sessions[0].why_unbatched(), list(scratch.iterdir())) == (None, [])
        assert deleted_files(pool)
        for session in sessions:
            pool.unload(session)
        wait_until(lambda: not deleted_files(pool))


def test_a_kept_model_is_the_last_one_loaded_and_gives_way_to_a_new_file(tmp_path):
    path = tmp_path / "model.onnx"

    def save(amount):
        with tempfile.NamedTemporaryFile(dir=tmp_path, delete=False) as file:
            file.write(models.add(amount))
        os.replace(file.name, path)

    save(1)
    with gpupool.Pool(2, devices="cpu") as pool:
        session = pool.session(path)
        save(2)
        pool.reload(session)
        path.unlink()
        with pytest.raises(gpupool.StartupError, match="no model file"):
            pool.reload(session)
        kill_workers(pool)
        wait_until(lambda: [worker.state for worker in pool.stats().workers] == ["idle"] * 2)
        assert (answer(session), pool.stats().restarts, len(deleted_files(pool))) == (2, 2, 1)
        save(3)
        _, victim, other = pool_pids(pool)
        os.kill(victim, 9)
        wait_until_gone([other])
        assert answer(session) == 3
        wait_until(lambda: not deleted_files(pool))


def test_a_new_model_is_never_given_the_old_ones_weights(tmp_path):
    path = tmp_path / "model.onnx"
    save_with_external_data(path, "weights")
    with gpupool.Pool(1, devices="cpu") as pool:
        session = pool.session(path)
        Path(shutil.copy(path, tmp_path / "next")).replace(path)
        (tmp_path / "weights").unlink()
        with pytest.raises(gpupool.StartupError, match="weights"):
            pool.reload()
        assert answer(session) == 0

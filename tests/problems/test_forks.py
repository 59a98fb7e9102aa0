"""A process that was forked after its parent used CUDA cannot use it."""

import multiprocessing

import numpy as np
import pytest

import gpupool
from tests.support import models

pytestmark = pytest.mark.gpu

CUDA = "CUDAExecutionProvider"


def load_plainly():
    import onnxruntime

    session = onnxruntime.InferenceSession(models.add(1), providers=[CUDA], enable_fallback=False)
    assert session.get_providers()[0] == CUDA
    return session


def predict(value):
    """Loads the model itself, so that nothing of the parent's session is to blame."""
    try:
        return load_plainly().run(None, {"x": np.array([value], "f4")})[0].item()
    except Exception as error:
        return str(error)


def test_after_the_parent_has_used_cuda_a_forked_child_gets_error_3_and_a_worker_answers(scripts, emulator):
    def parent():
        own = predict(1)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forked = pool.apply(predict, [2])
        with gpupool.Pool(1) as pool:
            return own, forked, pool.apply(predict, [2]), pool.stats().workers[0].pid

    own, forked, pooled, worker = scripts.call(parent, env=emulator.env())
    assert (own, pooled) == (2, 3)
    assert "CUDA failure 3: initialization error" in forked
    assert [event.pid == worker for event in emulator.events("compute")] == [False, True]

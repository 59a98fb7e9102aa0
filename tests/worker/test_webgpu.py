"""What is particular to the WebGPU provider, over a software Vulkan driver. No real GPU."""

import re

import numpy as np
import pytest

import gpupool
from tests.support import models
from tests.support.processes import run_example

WEBGPU = "WebGpuExecutionProvider"


def test_a_chain_of_models_keeps_its_tensors_on_the_device(scripts, webgpu_env):
    (line,) = run_example(scripts, "model_chain.py", WEBGPU, env=webgpu_env | {"CUDA_VISIBLE_DEVICES": ""})
    assert float(re.fullmatch(r"64 calls from 8 threads on webgpu, within (.*) of NumPy", line)[1]) < 1e-3


def test_its_own_option_turns_graphs_on_and_they_outlast_device_outputs(webgpu_env):
    """On CUDA, a run that leaves its outputs on the device ends the replays."""
    with gpupool.Pool(1, devices="cpu", env=webgpu_env) as pool:
        session = pool.session(models.add(1), providers=[(WEBGPU, {"enableGraphCapture": "1"})])
        on_device = pool.apply(lambda: [session.run_on_device(None, {"x": [n]})[0] for n in range(5)])
        assert [y.item() for y in on_device] == [1, 2, 3, 4, 5]
        for value in range(8):
            for size in (3, 1, 2):
                assert session.run(None, {"x": np.full(size, value, "f4")})[0].tolist() == [value + 1] * size
        assert pool.apply(lambda: session._engine._graphs.replays) >= 3 * 3


def test_webgpu_with_no_adapter_is_an_error_unless_the_cpu_is_allowed():
    with gpupool.Pool(1, devices="cpu", env={"VK_DRIVER_FILES": "/nonexistent"}) as pool:
        assert pool.session(models.add(1), providers=[WEBGPU, "CPUExecutionProvider"]).run(None, {"x": [1]})[0] == 2
        with pytest.raises(gpupool.StartupError, match="WebGPU found no adapter"):
            pool.session(models.add(1), providers=[WEBGPU])

"""The onnxruntime-gpu wheel on a machine with no NVIDIA driver and none of its libraries."""

import ctypes.util

import onnxruntime
import pytest
from click.testing import CliRunner

import gpupool
from gpupool.cli.main import main
from tests.support import models

pytestmark = pytest.mark.skipif(
    onnxruntime.package_name != "onnxruntime-gpu" or ctypes.util.find_library("cuda") is not None,
    reason="this needs the onnxruntime-gpu wheel and no driver, as .ci/run sets up",
)


def test_asking_for_cuda_with_no_driver_gives_the_loaders_reason_and_the_fix():
    with gpupool.Pool(1) as pool, pytest.raises(gpupool.StartupError) as caught:
        pool.session(models.add(1), providers=["CUDAExecutionProvider"])
    assert "libcuda.so.1: cannot open shared object file" in str(caught.value)
    assert "Fix: Install the NVIDIA driver" in str(caught.value)


@pytest.mark.parametrize(
    ("providers", "reason", "fix"),
    [
        (None, "libcudnn.so.9: cannot open", "pip install 'onnxruntime-gpu[cuda,cudnn]'"),
        (
            ["TensorrtExecutionProvider", "CPUExecutionProvider"],
            "libnvinfer.so.10: cannot open",
            "pip install 'tensorrt",
        ),
    ],
)
def test_a_gpu_with_no_libraries_gives_the_loaders_reason_and_the_fix(driver, providers, reason, fix):
    with gpupool.Pool(env=driver.env("0")) as pool, pytest.raises(gpupool.StartupError) as caught:
        pool.session(models.add(1), providers=providers)
    assert reason in str(caught.value) and f"Fix: {fix}" in str(caught.value)


def test_a_provider_added_through_the_options_does_not_slide_either(driver):
    options = gpupool.SessionOptions()
    options.add_provider("CUDAExecutionProvider", {})
    with gpupool.Pool(env=driver.env("0")) as pool, pytest.raises(gpupool.StartupError, match="did not start"):
        pool.session(models.add(1), options)


def test_the_doctor_finds_an_old_driver_and_missing_libraries(driver):
    result = CliRunner().invoke(main, ["doctor"], env=driver.env("0", version=11080))
    assert result.exit_code == 1
    assert "PROBLEM The driver supports CUDA 11.8" in result.stdout and "libcudnn.so.9: cannot open" in result.stdout

"""The onnxruntime-gpu wheel on a machine with no NVIDIA driver and none of its libraries."""

import ctypes.util
import subprocess

import onnxruntime
import pytest
from click.testing import CliRunner

import gpupool
from gpupool.cli.main import main
from gpupool.worker import cuda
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
            "libnvonnxparser.so.10: cannot open",
            "pip install 'tensorrt-cu13==10.*'",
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


def test_the_doctor_gives_the_command_for_a_driver_below_580(driver):
    text = CliRunner().invoke(main, ["doctor"], env=driver.env("0", version=12080)).stdout
    assert "Fix: Update the driver to 580 or later, or: pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.*'" in text


@pytest.mark.parametrize(("capability", "has_kernels"), [(70, False), (87, True), (90, True), (100, False)])
def test_the_doctor_compares_the_gpu_with_the_kernels_in_the_wheel(driver, capability, has_kernels):
    text = CliRunner().invoke(main, ["doctor"], env=driver.env("0", capability=capability)).stdout
    problem = f"PROBLEM This wheel has no kernels for the GPU's compute capability, {capability / 10}. It has them for"
    assert (
        f"ok      This wheel has kernels for compute capability {capability / 10}" if has_kernels else problem
    ) in text


def test_cudnn_is_optional_for_cuda_but_not_for_tensorrt(driver, tmp_path):
    """Empty libraries stand for the toolkit's."""
    for name in cuda.toolkit_libraries(13):
        subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / name], check=True)
    env = driver.env("0")
    env["LD_LIBRARY_PATH"] += f":{tmp_path}"
    result = CliRunner().invoke(main, ["doctor"], env=env)
    assert result.exit_code == 0 and "note    The CUDA 13 libraries load. Some operators" in result.stdout
    text = CliRunner().invoke(main, ["doctor", "--provider", cuda.TENSORRT], env=env).stdout
    assert "PROBLEM NVIDIA's libraries did not load: libcudnn.so.9" in text

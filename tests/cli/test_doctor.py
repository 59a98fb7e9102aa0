import sys
from pathlib import Path

import pytest

import gpupool
from gpupool.worker.onnx.kernels import Target, targets_of
from tests.cli.test_pools import command
from tests.support import models

BOTH = "onnxruntime and onnxruntime-gpu are both installed"
REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"


@pytest.fixture
def doctor(monkeypatch):
    def doctor(*arguments, env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        result = command("doctor", *arguments)
        return result.exit_code, result.stdout

    return doctor


def test_a_sound_machine_with_no_gpu(doctor, tmp_path):
    (tmp_path / "model.onnx").write_bytes(models.add(1))
    status, text = doctor(tmp_path / "model.onnx", env={"CUDA_VISIBLE_DEVICES": ""})
    assert status == 0
    for expected in ("cores", "Workers will use the CPU", "from the onnxruntime wheel", "1 on CPUExecutionProvider"):
        assert expected in text


def test_gpus_with_the_cpu_wheel(doctor, driver):
    status, text = doctor(env=driver.env("4,6"))
    assert (status, "cuda:4 is Emulated GPU 4" in text, "cuda:6 is Emulated GPU 6" in text) == (1, True, True)
    assert "has no CUDAExecutionProvider.\n        Fix: pip uninstall -y onnxruntime && pip install" in text


def test_clashing_wheels_get_the_same_diagnosis_from_the_doctor_and_the_error(doctor, driver, scripts, monkeypatch):
    """Only the record of the second wheel is made up, as pip leaves it when the CPU wheel overwrites it."""
    scripts.write("onnxruntime_gpu-1.0.dist-info/METADATA", "Name: onnxruntime-gpu\nVersion: 1.0\n")
    scripts.write("onnxruntime_gpu-1.0.dist-info/top_level.txt", "onnxruntime\n")
    monkeypatch.syspath_prepend(scripts.folder)
    with gpupool.Pool(env=driver.env("0")) as pool, pytest.raises(gpupool.StartupError) as caught:
        pool.session(models.add(1))
    for text in (str(caught.value), doctor(env=driver.env("0"))[1]):
        assert BOTH in text and REINSTALL in text


def test_a_broken_driver_and_a_missing_model(doctor, driver):
    status, text = doctor("absent.onnx", env=driver.env("0", init_status=803))
    assert (status, "SYSTEM_DRIVER_MISMATCH" in text, "no model file at" in text) == (1, True, True)


def test_it_lists_the_nodes_that_land_on_the_cpu(doctor, webgpu_env, tmp_path):
    graph = "g (float[2,2] x) => (float y) { n = Neg(x) y = Det(n) }"
    (tmp_path / "model.onnx").write_bytes(models.model_bytes(graph))
    status, text = doctor(tmp_path / "model.onnx", "--provider", "WebGpuExecutionProvider", env=webgpu_env)
    assert (status, "note    These nodes land on the CPU: Det (1)." in text) == (0, True), text


def test_a_driver_below_580_is_given_the_last_wheel_for_cuda_12(doctor, driver):
    assert "&& pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.*'" in doctor(env=driver.env("0", version=12080))[1]


@pytest.mark.parametrize(
    ("target", "capabilities"),
    [(Target(80, False, False), [80, 86]), (Target(90, False, True), [90]), (Target(90, True, False), [90, 91, 100])],
)
def test_which_gpus_can_run_a_kernel(target, capabilities):
    assert [each for each in (75, 80, 86, 90, 91, 100) if target.runs_on(each)] == capabilities


def test_a_library_with_no_readable_kernels_proves_nothing(tmp_path):
    (tmp_path / "short").write_bytes(b"\x7fELF")
    assert [targets_of(path) for path in (Path(sys.executable), tmp_path / "short", tmp_path / "absent")] == [[]] * 3

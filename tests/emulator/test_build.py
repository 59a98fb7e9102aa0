"""Building the emulator, and the scripts that must not be fooled by it."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.emulator import build
from tests.support.processes import ROOT

REFUSAL = "libcuda.so.1 is the tests' emulator"


@pytest.mark.usefixtures("emulator")
def test_it_is_built_once_for_each_version_of_its_sources_and_never_by_halves(tmp_path, monkeypatch):
    sources, cache = shutil.copytree(build.SOURCES, tmp_path / "src"), tmp_path / "cache"
    monkeypatch.setattr(build, "SOURCES", sources)
    monkeypatch.setattr(build, "cuda_provider", lambda: None)
    compile_one, compiled = build._compile, []
    monkeypatch.setattr(build, "_compile", lambda name, *rest: compiled.append(name) or compile_one(name, *rest))
    with ThreadPoolExecutor(4) as threads:
        (built,) = set(threads.map(build.libraries, [cache] * 4))
    assert (compiled, built.toolkit, (built.driver / "libcuda.so.1").exists()) == (["libcuda.so.1"], None, True)
    (sources / "driver/broken.c").write_text("nonsense")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?s)could not be built.*broken\.c"):
            build.libraries(cache)


@pytest.mark.parametrize(
    "command",
    [[ROOT / "scripts/gpu-check"], [ROOT / "scripts/gpu-check", "--here"], [sys.executable, "-m", "benchmarks.gpu"]],
    ids=["gpu-check", "gpu-check --here", "benchmark"],
)
def test_nothing_takes_it_for_a_gpu(scripts, emulator, command):
    process = scripts.popen(command, env=emulator.env() | {"PYTHON": sys.executable})
    out, err = process.communicate(timeout=100)
    assert (process.returncode, out, REFUSAL in err) == (1, "", True), err


@pytest.mark.parametrize(("marks", "status"), [(["skip"], 1), (["skip", "timeout(9)"], 0)])
def test_a_run_can_be_told_to_fail_if_every_test_skips(scripts, marks, status):
    tests = [f"@pytest.mark.{mark}\ndef test_{n}(): pass\n" for n, mark in enumerate(marks)]
    scripts.write("test_some.py", "".join(["import pytest\n", *tests]))
    pytest_command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--numprocesses=1", "--fail-if-all-skip"]
    process = scripts.popen(pytest_command)
    out, _ = process.communicate(timeout=100)
    assert (process.returncode, "Every test was skipped" in out) == (status, bool(status)), out

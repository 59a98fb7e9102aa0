"""The README's examples, run outside the checkout from each way of installing."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import numpy as np
import pytest

import gpupool
from tests.support.manual import blocks, output_of, promised_output, start_commands
from tests.support.processes import ROOT


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_examples(scripts, way):
    source, site = scripts.folder / "source", scripts.folder / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if way == "wheel":
        scripts.write("source/build/lib/gpupool/deleted.py", "")  # as an install of an older commit leaves it
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scripts.folder, source], check=True)
        (target,) = scripts.folder.glob("*.whl")
        with zipfile.ZipFile(target) as wheel:
            assert "gpupool/py.typed" in wheel.namelist()
            assert "gpupool/deleted.py" not in wheel.namelist()
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *step.split()], cwd=source, check=True, capture_output=True)
        target = f"git+file://{source}"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, target], check=True)
    shutil.rmtree(source)

    # -S leaves out the editable install, and the dependencies come from PYTHONPATH.
    python, env = [sys.executable, "-S"], {"PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}
    _installation, job = blocks(ROOT / "README.md", "sh")
    examples = blocks(ROOT / "README.md", "python")
    running_job = start_commands(scripts, job, [*python, site / "bin/gpupool"], env=env)
    running = [scripts.popen([*python, "-c", f"{each}\nprint(gpupool.__file__)"], env=env) for each in examples]
    assert len(examples) == 2
    for example, process in zip(examples, running, strict=True):
        assert output_of(process) == [*promised_output(example), str(site / "gpupool/__init__.py")]
    output_of(running_job)
    (hidden,) = gpupool.read_job(scripts.folder / "vectors")["last_hidden_state"].to_pylist()
    assert np.shape(hidden) == (3, 384)

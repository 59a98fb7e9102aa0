"""The README's first example, run outside the checkout from each way of installing."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.processes import ROOT


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_first_example(scripts, way):
    source, site = scripts.folder / "source", scripts.folder / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scripts.folder, source], check=True)
        (target,) = scripts.folder.glob("*.whl")
        with zipfile.ZipFile(target) as wheel:
            assert "gpupool/py.typed" in wheel.namelist()
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *step.split()], cwd=source, check=True, capture_output=True)
        target = f"git+file://{source}"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, target], check=True)
    shutil.rmtree(source)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    script = scripts.write("example.py", f"{example}\nprint(gpupool.__file__)")
    # -S leaves out the editable install, and the dependencies come from PYTHONPATH.
    process = scripts.popen(
        [sys.executable, "-S", script], env={"PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}
    )
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert out.splitlines() == [*re.findall(r"# prints (.*)", example), str(site / "gpupool/__init__.py")]

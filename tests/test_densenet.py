"""examples/densenet.py with no GPU. It needs only the `test` extra, so it also runs on the onnxruntime-gpu wheel."""

import sys

from tests.support.processes import ROOT


def test_densenet_gives_its_expected_outputs_where_there_is_no_gpu(scripts):
    process = scripts.popen([sys.executable, ROOT / "examples/densenet.py"], env={"CUDA_VISIBLE_DEVICES": ""})
    assert process.communicate(timeout=100) == ("1000 scores as expected, from CPUExecutionProvider\n", "")
    assert process.returncode == 0

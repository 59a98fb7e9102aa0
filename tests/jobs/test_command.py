"""The command line, and the examples that use it."""

import os
import sys

import onnx
import pyarrow as pa
import pytest
from click.testing import CliRunner
from PIL import Image

import gpupool
from gpupool.cli.run import run
from tests.jobs.conftest import SMALL
from tests.support.processes import ROOT


@pytest.fixture
def invoke(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return lambda *words: CliRunner().invoke(run, [*words, "in.txt", "--out", "out"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("m.onnx --shard 2/2", "shard must be I/N"),
        ("m.onnx --devices gpu", "auto, cuda, cpu"),
        ("m.onnx --timeout -1", "--timeout"),
        ("m.onnx --limit 0", "--limit"),
        ("m.onnx --format xml", "format must be one of"),
        ("m.onnx --format csv:header=0", "header=none"),
        ("m.onnx --format jsonl:sep=,", "other texts take only"),
        ("m.onnx --keep id,index", "the job's own column"),
        ("m.onnx --shape y=wide", "embedding=384"),
        ("m.onnx --shape y=0", "must be a size"),
        ("m.onnx --env =1", "needs a name"),
        ("m.onnx --provider CUDAExecutionProvider:fast", "NAME=VALUE"),
        ("m.onnx --session-option speed=1", "no option 'speed'"),
        ("m.onnx --session-option execution_mode=quick", "ort_parallel"),
        ("m.onnx --ray auto --cpu-processes 2", "for one machine"),
        ("m.onnx --ray auto --devices 0", "Ray says which GPUs"),
        ("m.onnx --collate a:b --pad x=0", "takes the place of"),
        ("os:getcwd --batch 4", "for an ONNX model"),
        ("os:getcwd --preprocess prepare", "module:function"),
    ],
)
def test_a_wrong_command_line_exits_2(invoke, words, cause):
    result = invoke(*words.split())
    assert (result.exit_code, cause.lower() in result.output.lower()) == (2, True), result.output


def test_providers_and_session_options_are_read_from_the_command_line(invoke, monkeypatch):
    given = {}
    monkeypatch.setattr(gpupool, "run_job", lambda *_, **options: given.update(options) or sys.exit(0))
    invoke(
        *["m.onnx", "--provider", "TensorrtExecutionProvider:trt_profile_min_shapes=a:1x2,b:1x2,trt_fp16_enable=1"],
        *["--provider", "CPUExecutionProvider", "--session-option", "graph_optimization_level=ort_enable_basic"],
        *["--session-option", "enable_mem_pattern=false", "--session-option", "inter_op_num_threads=2"],
        *["--session-option", "session.disable_prepacking=1", "--shape", "boxes=Nx4", "--keep", "a,b"],
    )
    expected = gpupool.SessionOptions(graph_optimization_level=1, enable_mem_pattern=False, inter_op_num_threads=2)
    expected.add_session_config_entry("session.disable_prepacking", "1")
    tensorrt = {"trt_profile_min_shapes": "a:1x2,b:1x2", "trt_fp16_enable": "1"}
    assert given["providers"] == [("TensorrtExecutionProvider", tensorrt), "CPUExecutionProvider"]
    assert (given["sess_options"], given["shapes"], given["keep"]) == (expected, {"boxes": [None, 4]}, ["a", "b"])


@pytest.mark.parametrize(("missing", "options"), [("pyarrow", ""), ("ray", ", '--ray', 'auto'")])
def test_a_missing_extra_gives_the_install_command(job, missing, options):
    source = f"""
        import sys
        sys.modules[{missing!r}] = None
        from gpupool import *
        from gpupool.cli.main import main
        main(['run', 'model.onnx', 'lines.txt', '--out', 'out'{options}])
        """
    assert job.scripts.start(source).communicate()[1].endswith(f"pip install {missing}\n")


def test_the_slurm_script_embeds_its_shard_of_a_text_file(scripts):
    scripts.write(
        "lines.txt", "A cat sleeps.\nnot mine\nThe kitten is napping on a mat.\nnot mine\nInterest rates rose.\n"
    )
    env = {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_COUNT": "2", "PYTHONPATH": f"{ROOT}:{ROOT}/examples"}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    process = scripts.popen(["bash", ROOT / "examples/embed_lines.slurm", "lines.txt", "out"], env=env)
    assert "Wrote 3 items" in "".join(process.communicate())
    table = gpupool.read_job(scripts.folder / "out")
    assert (table["index"].to_pylist(), table["embedding"].type) == ([0, 2, 4], pa.list_(pa.float32(), 384))
    cat, kitten, rates = table.to_pandas()["embedding"]
    assert cat @ kitten > cat @ rates + 0.3


def test_the_image_example_labels_a_folder_and_records_a_corrupt_image(tmp_path):
    """This ResNet-50 has constant weights, so the label itself means nothing."""
    (tmp_path / "photos").mkdir()
    Image.new("L", (300, 200)).save(tmp_path / "photos/grey é.PNG")
    (tmp_path / "photos/corrupt.jpg").write_bytes(b"junk")
    model = os.path.join(os.path.dirname(onnx.__file__), "backend/test/data/light/light_resnet50.onnx")
    steps = {"preprocess": "label_images:prepare", "postprocess": "label_images:finish"}
    summary = gpupool.run_job(model, tmp_path / "photos", tmp_path / "out", **steps, **SMALL)
    (row,) = gpupool.read_job(tmp_path / "out").to_pylist()
    assert (row["key"], type(row["label"]), 0 < row["confidence"] <= 1) == ("grey é.PNG", str, True)
    assert "UnidentifiedImageError" in summary.errors.read_text()

"""Finding a model's external data, and loading models from a cache that is laid out as the Hub's client does it."""

import errno
import hashlib
import os
import shutil
from itertools import pairwise
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from huggingface_hub import constants
from onnx import helper, numpy_helper

import gpupool
from gpupool.model.files import download, external_data_names
from tests.model.external import save_with_external_data
from tests.support import models

OLD, NEW = "a" * 40, "b" * 40


def external(name):
    tensor = onnx.TensorProto(name=name, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=name)
    tensor.external_data.add(key="offset", value="0")
    return tensor


@pytest.mark.parametrize("location", ["weights é.bin", "w" * 200, "folder/weights"])
def test_external_data_is_found_and_metadata_is_not_taken_for_it(tmp_path, location):
    save_with_external_data(tmp_path / "model.onnx", location)
    assert external_data_names(tmp_path / "model.onnx") == [location]


def test_external_data_is_found_wherever_a_tensor_can_be(tmp_path):
    def graph(name, nodes=(), **more):
        return helper.make_graph(nodes, name, [], [], [external(name)], **more)

    def sparse(name):
        return helper.make_sparse_tensor(external(f"{name} values"), external(f"{name} indices"), [4])

    nested = graph("branch", [helper.make_node("Loop", [], [], body=graph("body"))])
    node = helper.make_node(
        "Any", [], [], a=external("attribute"), b=[external("listed")], c=[nested], d=sparse("attribute")
    )
    function = helper.make_function(
        "own",
        "f",
        [],
        [],
        [helper.make_node("Constant", [], ["y"], value=external("function"))],
        [],
        attribute_protos=[helper.make_attribute("k", external("default"))],
    )
    model = helper.make_model(graph("main", [node], sparse_initializer=[sparse("sparse")]), functions=[function])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert external_data_names(tmp_path / "model.onnx") == [
        *("attribute", "attribute indices", "attribute values", "body", "branch", "default", "function"),
        *("listed", "main", "sparse indices", "sparse values"),
    ]


def test_weights_that_look_like_external_data_are_not(tmp_path):
    model = models.model("g (float[N] x) => (float[N] y) { y = Identity(x) }")
    model.graph.initializer.append(numpy_helper.from_array(np.frombuffer(external("w").SerializeToString(), "u1")))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert external_data_names(tmp_path / "model.onnx") == []


def test_files_that_are_not_onnx_name_no_external_data(tmp_path):
    save_with_external_data(tmp_path / "model.onnx")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.InferenceSession(tmp_path / "model.onnx", options, ["CPUExecutionProvider"])
    converted = (tmp_path / "model.ort").read_bytes()
    assert b"location" in converted
    for contents in (converted, b"", b"location", (tmp_path / "model.onnx").read_bytes()[:-3]):
        (tmp_path / "other").write_bytes(contents)
        assert external_data_names(tmp_path / "other") == []


def test_only_a_model_that_may_have_external_data_is_parsed_and_onnxruntime_stays_out(scripts):
    (scripts.folder / "whole.onnx").write_bytes(models.add(1))
    save_with_external_data(scripts.folder / "split.onnx", "weights")
    source = """
        import sys
        from gpupool.model.files import external_data_names
        for name in ("whole.onnx", "split.onnx"):
            print(external_data_names(name), "onnx" in sys.modules, "onnxruntime" in sys.modules)
        """
    assert scripts.run(source) == ["[] False False", "['weights'] True False"]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a commit of owner/model into a cache, which the Hub's client then reads with no network."""
    cache = tmp_path / "hub"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(commit=OLD, ref="main", first=0, kind="models", location="model.onnx_data", shared_blobs=True):
        repository = cache / f"{kind}--owner--model"
        folder = repository / "snapshots" / commit / "onnx"
        save_with_external_data(folder / "model.onnx", location, first)
        for file in (folder / "model.onnx", folder / location):
            checksum = hashlib.sha256(file.read_bytes()).hexdigest()
            chain = [file, repository / "blobs" / checksum]
            chain += [cache / "blobs" / checksum[:8] / checksum] if shared_blobs else []
            for link, target in pairwise(chain):
                target.parent.mkdir(parents=True, exist_ok=True)
                link.replace(target)
                link.symlink_to(os.path.relpath(target, link.parent))
        (repository / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / ref).write_text(commit)
        return folder

    return publish


def first_weight(pool, address):
    return pool.session(address).run(None, {"x": [0]})[0][0]


@pytest.mark.parametrize("shared_blobs", [False, True])
@pytest.mark.parametrize("location", ["model.onnx_data", "folder/weights"])
def test_a_hub_model_with_external_data_loads(pool, publish, location, shared_blobs):
    publish(first=7, location=location, shared_blobs=shared_blobs)
    assert first_weight(pool, "hf://owner/model/onnx/model.onnx") == 7


@pytest.mark.parametrize(
    ("repository", "kind", "ref"),
    [
        ("models/owner/model", "models", "main"),
        ("datasets/owner/model", "datasets", "main"),
        ("spaces/owner/model@v1.0", "spaces", "v1.0"),
        ("owner/model@refs/pr/1", "models", "refs/pr/1"),
        ("owner/model@refs%2Fpr%2F1", "models", "refs/pr/1"),
        ("owner/model@team%2Fbranch", "models", "team/branch"),
        (f"owner/model@{NEW}", "models", "other"),
    ],
)
def test_every_form_of_address_finds_its_own_commit(pool, publish, repository, kind, ref):
    publish(OLD)
    publish(NEW, ref, first=7, kind=kind)
    assert first_weight(pool, f"hf://{repository}/onnx/model.onnx") == 7


def test_a_branch_that_moves_during_a_download_mixes_no_commits(pool, publish, monkeypatch):
    publish(OLD, first=7)
    real, fetched = huggingface_hub.hf_hub_download, []

    def download_then_move(*args, **kwargs):
        fetched.append(real(*args, **kwargs))
        if len(fetched) == 1:
            publish(NEW, first=8)
        return fetched[-1]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_then_move)
    assert first_weight(pool, "hf://owner/model/onnx/model.onnx") == 7
    assert [Path(path).parts[-3] for path in fetched] == [OLD, OLD]


def test_gathered_files_take_no_space_and_follow_a_fresh_download(publish):
    weights = publish() / "model.onnx_data"
    gathered = Path(download("hf://owner/model/onnx/model.onnx")).with_name(weights.name)
    assert gathered.samefile(weights) and not gathered.is_symlink()
    Path(shutil.copy(weights, weights.with_name("again"))).replace(weights.resolve())
    download("hf://owner/model/onnx/model.onnx")
    assert gathered.samefile(weights)
    assert sorted(os.listdir(gathered.parent)) == ["model.onnx", "model.onnx_data"]


def test_a_read_only_cache_gives_its_own_path(publish, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    folder = publish()
    monkeypatch.setattr(os, "link", refuse)
    assert download("hf://owner/model/onnx/model.onnx") == str(folder / "model.onnx")


@pytest.mark.parametrize("location", ["../weights", "/weights", "a/../../weights"])
def test_external_data_outside_the_models_folder_is_refused(publish, location):
    model = helper.make_model(helper.make_graph([], "g", [], [], [external(location)]))
    (publish() / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(gpupool.StartupError, match="lies outside its folder"):
        download("hf://owner/model/onnx/model.onnx")


def test_a_wrong_address_is_named(publish):
    publish()
    for address in ("hf://", "hf://owner", "hf://owner/model", "hf://owner/model@/a", "hf://buckets/owner/name/a"):
        with pytest.raises(ValueError, match="is not of the form hf://owner/repo/file"):
            download(address)
    with pytest.raises(gpupool.StartupError, match="could not download hf://owner/model/absent"):
        download("hf://owner/model/absent")

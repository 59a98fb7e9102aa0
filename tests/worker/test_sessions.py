import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from minilm import MODEL, pool_tokens, tokenize
from onnx import helper, numpy_helper

import gpupool
from gpupool.model.files import download
from tests.model.external import save_with_external_data
from tests.support import models

X = np.array([1, 2], np.float32)


@pytest.fixture(scope="module")
def add_one(pool):
    return pool.session(models.add(1))


def test_it_runs_and_describes_itself_as_onnxruntime_does(pool, add_one):
    plain = ort.InferenceSession(models.add(1), providers=["CPUExecutionProvider"])
    for method in ("get_inputs", "get_outputs"):
        ours, theirs = (getattr(session, method)()[0] for session in (add_one, plain))
        assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)
    assert (add_one.get_providers(), add_one.get_modelmeta().graph_name) == (plain.get_providers(), "add")
    assert add_one.run(None, {"x": X})[0].tolist() == [2, 3]
    assert gpupool.submit(add_one.run, ["y"], input_feed={"x": X}).result()[0].tolist() == [2, 3]
    assert [y[0] for (y,) in add_one.map({"x": X * value} for value in range(50))] == list(range(1, 51))


@pytest.mark.parametrize("batching", [None, gpupool.Batching(2)])
def test_an_empty_list_of_output_names_means_all_of_them(pool, batching):
    session, feed = pool.session(models.add(1), batching=batching), {"x": X[:1]}
    assert [y.tolist() for (y,) in [session.run([], feed), *session.map([feed] * 4, [])]] == [[2]] * 5


def test_in_its_own_pool_it_is_a_local_session(pool, add_one):
    def use():
        ((y,),) = add_one.map([{add_one.get_inputs()[0].name: X}])
        return isinstance(add_one, gpupool.InferenceSession), type(add_one).__name__, y.tolist()

    assert pool.apply(use) == (True, "LocalSession", [2, 3])


def test_minilm_gives_what_it_gives_in_one_process(pool):
    feeds = [tokenize(["A cat sleeps.", "The kitten is napping on a mat."]), tokenize(["Interest rates rose."])]
    session, plain = pool.session(MODEL), ort.InferenceSession(download(MODEL), providers=["CPUExecutionProvider"])
    outputs = [hidden for (hidden,) in session.map(feeds)]
    for feed, hidden in zip(feeds, outputs, strict=True):
        np.testing.assert_allclose(hidden, plain.run(None, feed)[0], atol=1e-5)
    cat, kitten, rates = np.concatenate(list(map(pool_tokens, feeds, outputs)))
    assert cat @ kitten > cat @ rates + 0.3
    pool.unload(session)


def test_neither_results_nor_errors_load_onnxruntime_in_the_caller(scripts):
    scripts.write("own.py", "import onnxruntime\nclass Refusal(Exception): pass\ndef make(): raise Refusal('no')")
    (scripts.folder / "add.onnx").write_bytes(models.add(1))
    source = """
        import os, sys, numpy as np, gpupool
        with gpupool.Pool(1, devices="cpu") as pool:
            session = pool.session("add.onnx")
            session.get_inputs(), session.get_modelmeta(), session.run(None, {"x": np.ones(2, "f4")})
            error = gpupool.submit(session.run, None, {"x": np.ones((2, 2), "f4")}).exception()
            print(type(error).__name__, error.type_name, "Invalid rank" in error.message, "in run" in error.traceback)
            try:
                pool.load("own:make")
            except gpupool.StartupError as error:
                print(error.__cause__)
            for pid in (os.getpid(), pool.stats().coordinator_pid):
                print("onnxruntime" in open(f"/proc/{pid}/maps").read())
        """
    assert scripts.run(source) == ["RemoteError InvalidArgument True True", "Refusal: no", "False", "False"]


@pytest.mark.parametrize(
    ("onnx_type", "value", "expected"),
    [
        ("float[N]", X.astype(">f4"), [1, 2]),
        ("float[N]", np.arange(100_000, dtype=">f4"), list(range(100_000))),
        ("float[N]", [1, 2.5], [1, 2.5]),
        ("float[N]", np.arange(100_000, dtype="f4")[::-3], list(range(100_000))[::-3]),
        ("float[N,M]", np.arange(20_000, dtype="f4").reshape(2, -1).T, [[n, n + 10_000] for n in range(10_000)]),
        ("float[N]", np.empty(0, "f4"), []),
        ("float", np.float32(3), 3),
        ("int32[N]", [1, 2], [1, 2]),
        ("bool[N]", np.array([True, False]), [True, False]),
        ("float16[N]", X.astype("f2"), [1, 2]),
        ("string[N]", np.array(["é".encode(), b"long enough"]), ["é", "long enough"]),
        ("string[N]", np.array([b"a", "b"], object), ["a", "b"]),
        ("string[N]", np.array(["é", "bc"], ">U2"), ["é", "bc"]),
        ("string[N]", ["a", ""], ["a", ""]),
        ("float[N]", ort.OrtValue.ortvalue_from_numpy(X), [1, 2]),
    ],
    ids=range(15),
)
def test_a_tensor_in_any_form_is_read_correctly(pool, onnx_type, value, expected):
    assert pool.session(models.identity(onnx_type)).run(None, {"x": value})[0].tolist() == expected


def test_sequences_maps_and_optionals(pool):
    (sequence,) = pool.session(models.identity("seq(float[N])")).run(
        None, {"x": [X.astype(">f4"), np.ones(9000, "f4")]}
    )
    assert [array.sum() for array in sequence] == [3, 9000]

    optional = pool.session(models.identity("optional(float[N])"))
    assert optional.run(None, {"x": None}) == [None]
    assert optional.run(None, {"x": X})[0].tolist() == [1, 2]

    zip_map = "g (float[N,2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[4,7]>(x) }"
    assert pool.session(models.model_bytes(zip_map)).run(None, {"x": X[None]}) == [[{4: 1.0, 7: 2.0}]]

    from_map = "g (map(int64, float) x) => (float[1,2] y) { y = ai.onnx.ml.DictVectorizer<int64_vocabulary=[4,7]>(x) }"
    assert pool.session(models.model_bytes(from_map)).run(None, {"x": {7: 0.5}})[0].tolist() == [[0, 0.5]]


def test_a_sparse_output(pool):
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(X, "y"), numpy_helper.from_array(np.array([1, 5])), [2, 3]
    )
    output = helper.make_sparse_tensor_value_info("y", onnx.TensorProto.FLOAT, [2, 3])
    graph = helper.make_graph([], "g", [], [output], sparse_initializer=[sparse])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()
    (ours,), (theirs,) = pool.session(model).run(None, {}), ort.InferenceSession(model).run(None, {})
    assert (ours.values().tolist(), ours.dense_shape()) == ([1, 2], [2, 3])
    assert ours.get_coo_data().indices().tolist() == theirs.get_coo_data().indices().tolist()


@pytest.mark.parametrize(
    ("onnx_type", "names", "feed", "message"),
    [
        ("float[N]", None, {"z": X}, r"no input named 'z'; its inputs are \['x'\]"),
        ("float[N]", None, {}, r"Required inputs \(\['x'\]\) are missing"),
        ("float[N]", None, [X], "input_feed must be a dict"),
        ("float[N]", ["z"], {"x": X}, "Invalid output name: ?z"),
        ("float[N]", "y", {"x": X}, r"must be a list, such as \['y'\]"),
        ("float[3]", None, {"x": X}, r"(?s)invalid dimensions for input: x.*Expected: 3"),
        ("float[N]", None, {"x": np.ones(2)}, "Input 'x' is float64, but the model takes float32"),
        ("float[N]", None, {"x": np.ma.masked_less(X, 2)}, "masked elements"),
        ("int64[N]", None, {"x": [1.5]}, "input 'x' takes int64"),
        ("int8[N]", None, {"x": [300]}, "input 'x' takes int8"),
        ("string[N]", None, {"x": [b"\xff"]}, "not UTF-8"),
        ("string[N]", None, {"x": np.array([None])}, "holds a NoneType"),
    ],
)
def test_a_wrong_feed_is_named(pool, onnx_type, names, feed, message):
    with pytest.raises((ValueError, TypeError, gpupool.RemoteError), match=message):
        pool.session(models.identity(onnx_type)).run(names, feed)


@pytest.mark.parametrize(
    ("contents", "message"), [(None, "there is no model file at"), (b"junk", "INVALID_PROTOBUF"), (b"", "graph")]
)
def test_a_missing_or_corrupt_model_is_named(pool, add_one, tmp_path, contents, message):
    path = tmp_path / "model.onnx"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(gpupool.StartupError, match=message) as caught:
        pool.session(path)
    assert str(path) in str(caught.value)
    assert add_one.run(None, {"x": X})[0].tolist() == [2, 3]


def test_external_data_and_a_path_relative_to_where_the_caller_now_is(pool, tmp_path, monkeypatch):
    save_with_external_data(tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    assert pool.session("model.onnx").run(None, {"x": X[:1]})[0][-1] == 1000


def test_options_are_replayed_in_the_worker(pool):
    options = gpupool.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("N", 2)
    options.add_initializer("k", np.array(10, ">f4"))
    session = pool.session(models.add(1), options)

    def read_back():
        real = session._engine.session.get_session_options()
        spinning = real.get_session_config_entry("session.intra_op.allow_spinning")
        return real.intra_op_num_threads, int(real.graph_optimization_level), spinning

    assert pool.apply(read_back) == (3, 1, "0")
    assert (session.get_inputs()[0].shape, session.run(None, {"x": X})[0].tolist()) == ([2], [11, 12])
    with pytest.raises(gpupool.RemoteError, match="terminate flag"):
        session.run(None, {"x": X}, gpupool.RunOptions(terminate=True))


@pytest.mark.parametrize(("asked", "expected"), [(None, "0"), ("1", "1")])
def test_a_cpu_session_spins_only_if_its_options_ask_for_that(pool, asked, expected):
    key, options = "session.intra_op.allow_spinning", gpupool.SessionOptions()
    if asked:
        options.add_session_config_entry(key, asked)
    session = pool.session(models.add(1), options)
    assert pool.apply(lambda: session._engine.session.get_session_options().get_session_config_entry(key)) == expected


def test_graphs_mean_nothing_on_the_cpu(pool):
    session = pool.session(models.add(1), graphs=True)
    assert session.run(None, {"x": [1]})[0] == 2
    assert pool.apply(lambda: session._engine._graphs is None)


def test_a_session_uses_the_pools_thread_count():
    with gpupool.Pool(1, devices="cpu", threads=3) as pool:
        session = pool.session(models.add(1))
        assert pool.apply(lambda: session._engine.session.get_session_options().intra_op_num_threads) == 3


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_our_options_have_the_same_settings_and_defaults_as_onnxruntimes(name):
    ours, theirs = getattr(gpupool, name)(), getattr(ort, name)()
    settings = {key: value for key in dir(theirs) if key[0] != "_" and not callable(value := getattr(theirs, key))}
    assert {key: type(value)(getattr(ours, key)) for key, value in settings.items()} == settings
    with pytest.raises(AttributeError, match="no option 'log_level'"):
        ours.log_level = 1
    with pytest.raises(TypeError, match="logid must be of type str"):
        ours.logid = 1


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="onnxruntime-extensions has no wheel for this Python")
def test_a_real_custom_op_library(pool):
    find = "import onnxruntime_extensions as e; print(e.get_library_path())"
    library = subprocess.run([sys.executable, "-c", find], capture_output=True, text=True, check=True).stdout.strip()
    graph = "g (string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }"
    model = models.model(graph, '"": 18, "ai.onnx.contrib": 1').SerializeToString()
    with pytest.raises(gpupool.StartupError, match="StringUpper"):
        pool.session(model)
    options = gpupool.SessionOptions()
    options.register_custom_ops_library(os.path.relpath(library))
    assert pool.session(model, options).run(None, {"x": ["abc"]})[0].tolist() == ["ABC"]


def test_onnxruntimes_own_session_is_refused_with_the_fix(pool):
    live = ort.InferenceSession(models.add(1))
    for future in (pool.submit(id, live), pool.submit(lambda: live)):
        assert "pool.session(path)" in str(future.exception(timeout=0))


def test_a_cpu_worker_uses_the_cpu_only_if_the_providers_allow_it(pool):
    both = pool.session(models.add(1), providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert both.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(gpupool.StartupError, match="This worker has no GPU"):
        pool.session(models.add(1), providers=["CUDAExecutionProvider"])
    with pytest.raises(gpupool.StartupError, match="no provider called 'CudaProvider'"):
        pool.session(models.add(1), providers=["CudaProvider"])


@pytest.mark.parametrize(
    "providers", [None, ["CUDAExecutionProvider", "CPUExecutionProvider"], ort.get_available_providers()]
)
def test_a_gpu_worker_never_slides_to_the_cpu(driver, providers):
    with gpupool.Pool(env=driver.env("0")) as pool, pytest.raises(gpupool.StartupError, match="onnxruntime-gpu"):
        pool.session(models.add(1), providers=providers)

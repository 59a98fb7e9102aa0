"""A pool's session, used in the ways that libraries use ONNX Runtime's."""

import contextlib
import inspect
import os
import pickle
import queue

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import gpupool
from gpupool.client.handles.binding import IOBinding
from gpupool.values.digest import Hasher
from tests.support import models
from tests.support.processes import wait_until

CPU = "CPUExecutionProvider"
X = np.array([1, 2], np.float32)
TWO_OUTPUTS = models.model_bytes("g (float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Add(x, x) }")
HALF = np.array([1.5, -2, 3], ml_dtypes.bfloat16)


@pytest.fixture(scope="module")
def session(pool):
    return pool.session(TWO_OUTPUTS)


@pytest.fixture(params=["in the caller", "in a worker"])
def anywhere(request, pool):
    return pool.apply if request.param == "in a worker" else lambda function: function()


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_it_has_every_public_attribute_of_onnxruntimes_session(pool, session):
    plain = ort.InferenceSession(TWO_OUTPUTS, providers=[CPU])
    names = public(plain)
    assert names - public(gpupool.InferenceSession) == set()
    assert pool.apply(lambda: [name for name in names if not hasattr(session, name)]) == []
    assert public(ort.IOBinding) - public(IOBinding) == set()
    for theirs, ours in ((plain, session), (plain.io_binding(), session.io_binding())):
        for name in public(theirs):
            wanted, taken = (list(inspect.signature(getattr(each, name)).parameters) for each in (theirs, ours))
            if taken[-2:] == ["args", "kwargs"]:  # which take the rest, so only those before them must agree
                taken[-2:] = wanted[len(taken) - 2 :]
            assert taken[: len(wanted)] == wanted, name


def test_a_binding_reads_its_inputs_at_each_run_and_fills_its_buffers(session, anywhere):
    def bind():
        x, z = X.copy(), np.zeros(2, "f4")
        binding, seen = session.io_binding(), []
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
        binding.bind_output("y")
        for _ in range(2):
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            seen += z.tolist(), binding.copy_outputs_to_cpu()[1].tolist()
            x += 10
        value, owned = ort.OrtValue.ortvalue_from_numpy(X.copy()), ort.OrtValue.ortvalue_from_shape_and_type([2], "f4")
        binding.clear_binding_outputs()
        binding.bind_ortvalue_input("x", value)
        binding.bind_ortvalue_output("y", owned)
        binding.bind_output("z")
        value.update_inplace(3 * X)
        session.run_with_iobinding(binding)
        outputs = binding.get_outputs()
        assert all(isinstance(output, ort.OrtValue) for output in outputs)
        return [*seen, owned.numpy().tolist(), outputs[1].numpy().tolist()]

    assert anywhere(bind) == [[2, 4], [-1, -2], [22, 24], [-11, -12], [-3, -6], [6, 12]]


def test_a_wrong_binding_is_refused_with_the_way_out(pool, session):
    binding, small = session.io_binding(), np.zeros(1, "f4")
    for bind in (binding.bind_input, binding.bind_output):
        with pytest.raises(ValueError, match=r"cuda memory.*gpupool\.preload"):
            bind("x", "cuda", 0, np.float32, [2], 0x7F00_0000_0000)
    binding.bind_cpu_input("x", X)
    with pytest.raises(ValueError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_output("y", "cpu", 0, np.float32, [1], small.ctypes.data)
    with pytest.raises(ValueError, match=r"shape \(2,\), but its buffer is float32 of shape \(1,\)"):
        session.run_with_iobinding(binding)
    with pytest.raises(ValueError, match="the session whose io_binding"):
        pool.session(TWO_OUTPUTS).run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match="only in the session's own workers"):
        session.set_ep_dynamic_options({})


def test_other_ways_to_run(session, anywhere):
    def run():
        (z,) = session.run_with_ort_values(["z"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})
        calls = queue.Queue()
        session.run_async(["y"], {"x": X}, lambda *args: calls.put(args), "mine")
        (y,), data, no_error = calls.get(timeout=20)
        session.run_async(None, {"x": X[None]}, lambda *args: calls.put(args), None)
        nothing, _, error = calls.get(timeout=20)
        return isinstance(z, ort.OrtValue), z.numpy().tolist(), y.tolist(), data, no_error, nothing, "rank" in error

    assert anywhere(run) == (True, [2, 4], [-1, -2], "mine", "", [], True)


def test_an_array_outlives_the_ort_value_that_it_was_taken_from(session):
    binding, ran, bound = session.io_binding(), [], []
    for size in (2, 64, 64, 64, 0, 100_000, 100_000):
        x = np.full(size, len(ran), "f4")
        ran.append(session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(x)})[0].numpy())
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        bound.append(binding.get_outputs()[0].numpy())
    for arrays in (ran, bound):
        assert [set(array.tolist()) for array in arrays] == [{0}, {-1}, {-2}, {-3}, set(), {-5}, {-6}]


def test_an_output_that_was_taken_once_is_filled_again_by_later_runs(session, anywhere):
    def run():
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        (y,) = binding.get_outputs()
        binding.bind_cpu_input("x", X + 10)
        session.run_with_iobinding(binding)
        return y.numpy().tolist()

    assert anywhere(run) == [-11, -12]


def test_what_it_was_built_from_can_be_read_and_its_providers_changed(pool, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(models.add(1))
    options = gpupool.SessionOptions(intra_op_num_threads=2)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = pool.session(path, options, [CPU], name="adder", enable_fallback=False)
    session.disable_fallback()
    assert (session._model_path, session._model_bytes, session.get_session_options()) == (str(path), None, options)
    assert [node.op_type for node in session.get_provider_graph_assignment_info()[0].get_nodes()] == ["Add"]
    with pytest.raises(gpupool.StartupError, match="no GPU"):
        session.set_providers(["CUDAExecutionProvider"])
    assert session.get_providers() == [CPU]
    session.set_providers(["AzureExecutionProvider", CPU])
    assert session.get_providers() == ["AzureExecutionProvider", CPU]
    assert (session.run(None, {"x": X})[0].tolist(), session.get_session_options()) == ([2, 3], options)
    with pytest.raises(RuntimeError, match="call set_providers in a caller"):
        pool.apply(lambda: session.set_providers([CPU]))
    with pytest.raises(TypeError, match="no option 'provider'"):
        pool.session(path, provider=CPU)


def test_disabled_optimizers_reach_the_worker(pool, tmp_path):
    model = models.model_bytes("g (float[N] x) => (float[N] y) <float k = {1}> { n = Neg(k) y = Add(x, n) }")

    def nodes(**keywords):
        options = gpupool.SessionOptions(optimized_model_filepath=tmp_path / "out.onnx", graph_optimization_level=1)
        pool.session(model, options, **keywords)
        return [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node]

    assert (nodes(), nodes(disabled_optimizers=["ConstantFolding"])) == (["Add"], ["Neg", "Add"])


def test_onnxruntimes_own_options_arrive_whole(pool):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("made.up", "yes")
    options.add_free_dimension_override_by_name("N", 2)
    options.add_initializer("k", ort.OrtValue.ortvalue_from_numpy(np.array(10, "f4")))
    session = pool.session(models.add(1), options)
    assert (session.get_inputs()[0].shape, session.run(None, {"x": X})[0].tolist()) == ([2], [11, 12])

    def use(given):
        own = ort.InferenceSession(models.add(1), given, [CPU])
        both = session._engine.session.get_session_options(), given
        entries = [(each.get_session_config_entry("made.up"), int(each.graph_optimization_level)) for each in both]
        return entries, own.run(None, {"x": X})[0].tolist()

    assert pool.apply(use, [options]) == ([("yes", 1)] * 2, [11, 12])

    assert pool.apply(lambda given: given, [options]).get_session_config_entry("made.up") == "yes"
    assert Hasher().hexdigest(ort.SessionOptions()) == Hasher().hexdigest(ort.SessionOptions())
    assert Hasher().hexdigest(ort.SessionOptions()) != Hasher().hexdigest(options)

    run_options = ort.RunOptions()
    assert session.run(None, {"x": X}, run_options)[0].tolist() == [11, 12]
    run_options.terminate = True
    with pytest.raises(ort_errors.Fail, match="terminate flag"):
        session.run(None, {"x": X}, run_options)
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    with pytest.raises(ValueError, match="is refused"):
        session.run(None, {"x": X}, run_options)


def test_options_that_cannot_be_known_or_repeated_are_refused(pool):
    options = ort.SessionOptions()
    options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
    with pytest.raises(TypeError, match="set_provider_selection_policy cannot be repeated"):
        pool.session(TWO_OUTPUTS, options)
    with pytest.raises(TypeError, match=r"cannot be read back.*gpupool\.SessionOptions"):
        pool.session(TWO_OUTPUTS, ort.InferenceSession(TWO_OUTPUTS, providers=[CPU]).get_session_options())


def test_errors_are_caught_by_onnxruntimes_classes_and_by_gpupools(pool, session, tmp_path):
    with pytest.raises(ort_errors.InvalidArgument, match="Invalid rank") as caught:
        session.run(None, {"x": X[None]})
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value)), pool.apply(lambda e: e, [caught.value])):
        assert isinstance(error, gpupool.RemoteError) and isinstance(error, ort_errors.InvalidArgument)
        assert error.type_name == "InvalidArgument"
    for model, kind in ((b"junk", ort_errors.InvalidProtobuf), (tmp_path / "none.onnx", ort_errors.NoSuchFile)):
        with pytest.raises(kind) as caught:
            pool.session(model)
        assert isinstance(caught.value, gpupool.StartupError)


def cast(source, target):
    number = onnx.TensorProto.DataType.Value(target.upper())
    return models.model_bytes(f"g ({source}[N] x) => ({target}[N] y) {{ y = Cast<to={number}>(x) }}")


def test_bfloat16_goes_in_and_comes_out(pool):
    takes = pool.session(cast("bfloat16", "float"))
    gives = pool.session(cast("float", "bfloat16"), batching=gpupool.Batching())
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(HALF.view("u2"), onnx.TensorProto.BFLOAT16)
    for given in (HALF, HALF.tolist(), np.repeat(HALF, 2)[::2], value):
        assert takes.run(None, {"x": given})[0].tolist() == [1.5, -2, 3]
    for count in (0, 1, 9000):
        (y,) = gives.run(None, {"x": np.tile(HALF, count).astype("f4")})
        assert (y.dtype, y.tolist()) == (HALF.dtype, HALF.tolist() * count)
    assert "bfloat16" in gives.why_unbatched()
    for step in (takes, gives, takes):
        (value,) = step.run_with_ort_values(None, {"x": value})
    assert value.numpy().tolist() == [1.5, -2, 3]

    def on_device():
        (half,) = gives.run_on_device(None, {"x": [1.5, -2, 3]})
        return [half, *(takes.run_on_device(None, {"x": x})[0] for x in (half, HALF, takes.to_device(HALF)))]

    assert [each.tolist() for each in pool.apply(on_device)] == [[1.5, -2, 3]] * 4
    with pytest.raises(ort_errors.InvalidArgument, match="the model takes bfloat16"):
        takes.run(None, {"x": X})


def test_a_subclass_keeps_its_constructor_methods_and_attributes_and_needs_no_onnxruntime(scripts):
    (scripts.folder / "add.onnx").write_bytes(models.add(1))
    source = """
        import pickle, sys, gpupool

        class Scaled(gpupool.InferenceSession):
            def __init__(self, path, factor):
                self.factor = factor
                super().__init__(path)

            def run(self, names, feed):
                return super().run(names, feed)[0].item() * self.factor

        def use(session):
            return type(session).__name__, session.run(None, {"x": [1]})

        session, pool = Scaled("add.onnx", 10), gpupool.shared()
        with gpupool.pinned(session) as pinned:
            print(*use(session), *use(pinned), *use(pickle.loads(pickle.dumps(session))))
        print(*pool.apply(use, [session]), *pool.apply(lambda: use(Scaled("add.onnx", 3))))
        print(isinstance(session, gpupool.InferenceSession), isinstance(gpupool.InferenceSession("add.onnx"), Scaled))
        binding = session.io_binding()
        binding.bind_cpu_input("x", [5]), binding.bind_output("y"), session.run_with_iobinding(binding)
        print(binding.get_outputs()[0].numpy(), "onnxruntime" in sys.modules)
        """
    lines = ["Scaled 20.0 Scaled 20.0 Scaled 20.0", "Scaled 20.0 Scaled 6.0", "True False", "[6.] False"]
    assert scripts.run(source, env={"GPUPOOL_PROCESSES": "1"}) == lines


def test_a_provider_that_no_longer_exists_is_passed_over_with_a_warning(pool, caplog):
    assert pool.session(TWO_OUTPUTS, providers=["RetiredExecutionProvider", CPU]).get_providers() == [CPU]
    wait_until(lambda: "no provider called 'RetiredExecutionProvider'" in caplog.text)


def test_set_seed_reaches_the_sessions_that_are_made_after_it(scripts):
    source = """
        import gpupool, onnxruntime
        from tests.support.models import model_bytes
        model = model_bytes("g (float[N] x) => (float[N] y) { y = RandomNormalLike(x) }")
        with gpupool.Pool(1, devices="cpu") as pool:
            for seed in (7, 8, 7):
                onnxruntime.set_seed(seed)
                for session in (onnxruntime.InferenceSession(model), pool.session(model)):
                    print(session.run(None, {"x": [1.0, 1.0]})[0])
        """
    plain, pooled = (lines := scripts.run(source))[::2], lines[1::2]
    assert pooled == plain and plain[0] == plain[2] != plain[1]


def test_a_session_writes_its_files_where_its_caller_was(pool, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.enable_profiling, options.log_severity_level = "quick.onnx", True, 3
    with contextlib.chdir(tmp_path):
        session = pool.session(TWO_OUTPUTS, options)
    assert {"quick.onnx", os.path.basename(session.end_profiling())} <= set(os.listdir(tmp_path))


@pytest.mark.parametrize("names_folder", [False, True])
def test_a_model_given_as_bytes_finds_its_external_data_where_its_caller_was(pool, tmp_path, names_folder):
    model, options = models.model("g (float[512] x) => (float[512] y) { y = Add(x, w) }"), ort.SessionOptions()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(512, 2, "f4"), "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w.bin")
    if names_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
    with contextlib.chdir(tmp_path):
        session = pool.session((tmp_path / "model.onnx").read_bytes(), options)
    assert set(session.run(None, {"x": np.ones(512, "f4")})[0]) == {3}


def test_a_servers_processes_share_a_session_whatever_their_seeds(scripts):
    source = """
        import os, gpupool, onnxruntime
        from tests.support.models import add
        pool = gpupool.shared()
        child = os.fork()
        onnxruntime.set_seed(os.getpid())
        session = gpupool.InferenceSession(add(1))
        session.run(None, {"x": [1]})
        if not child:
            os._exit(0)
        assert os.wait()[1] == 0
        print(len(pool.stats().residents))
        """
    assert scripts.run(source) == ["1"]


@pytest.mark.parametrize(("kind", "largest"), [("float16", 6e4), ("bfloat16", 3e38), ("float", 3e38)])
def test_a_list_is_refused_if_a_value_would_become_infinite(pool, kind, largest):
    session = pool.session(models.identity(f"{kind}[N]"))
    (fitting,) = session.run(None, {"x": [largest, -np.inf, np.nan]})
    np.testing.assert_allclose(fitting.astype(float), [largest, -np.inf, np.nan], rtol=0.01)
    for value in (2 * largest, -2 * int(largest)):
        with pytest.raises(ValueError, match="some of the values given are not of that type"):
            session.run(None, {"x": [1, value]})

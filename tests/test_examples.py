"""The examples, with no real GPU: on the CPU, the stand-in driver, and WebGPU over a software Vulkan driver."""

import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import audio
import demo
import model_chain
import numpy as np
import onnx
import pytest
import transcribe
from sentences import read_sentences

import gpupool
from tests.support import models
from tests.support.processes import ROOT, libraries

WEBGPU = "WebGpuExecutionProvider"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def run_example(scripts, name, *arguments, env):
    process = scripts.popen([sys.executable, ROOT / "examples" / name, *arguments], env=env)
    out, err = process.communicate(timeout=100)
    assert process.returncode == 0, f"{out}\n{err}"
    return out.splitlines()


def test_the_demo_replaces_a_killed_worker_with_no_loss_and_finds_a_sentence_that_is_there(scripts):
    query = read_sentences(40)[30]
    lines = run_example(scripts, "demo.py", query, "--count", "40", "--seconds", "0", env=NO_GPU)
    workers, rates, kill, search = "\n".join(lines).split("\n\n")
    assert len(re.findall(r"^ +[1-9][\d,]*  (plain loop|gpupool),", rates, re.MULTILINE)) == 3
    victim = re.search(r"SIGKILL to worker \d+ \(process (\d+)\)", kill)[1]
    before, after = (set(re.findall(r"process (\d+) on cpu", text)) for text in (workers, kill))
    assert before - after == {victim} and len(after) == len(before)
    assert "all 40 vectors equal" in rates and "all 40 vectors equal" in kill
    assert search.splitlines()[1] == f"  1.00  {query}"


def test_the_demo_fails_if_a_vector_is_wrong():
    vectors = np.eye(3, dtype=np.float32)
    for wrong in (vectors[::-1], vectors * np.nan):
        with pytest.raises(SystemExit, match="differ"):
            demo.require_equal(wrong, vectors)


def test_the_index_lists_each_program_and_each_says_what_it_needs():
    listed = set(re.findall(r"\]\(([\w.]+)\)", (ROOT / "examples/README.md").read_text()))
    sources = {path.name: path.read_text() for path in (ROOT / "examples").glob("*.*") if path.suffix != ".md"}
    helpers = {f"{name}.py" for source in sources.values() for name in re.findall(r"^from (\w+)", source, re.MULTILINE)}
    assert listed == sources.keys() - helpers
    assert not [name for name in listed if "needs" not in sources[name][:400]]


def test_workers_build_a_gpu_object_after_their_parent_has_initialised_cuda(scripts, driver):
    lines = run_example(scripts, "gpu_object.py", env=driver.env("2,5"))
    (parent, _), *answers = (re.fullmatch(r".*: process (\d+) on Stand-in (.*)", line).groups() for line in lines)
    assert len(answers) == 8 and {gpu for _, gpu in answers} <= {"2", "5"}
    first, _probe, *workers = driver.initialisers()
    assert first == int(parent) and len(set(workers) - {first}) == 2
    assert {int(pid) for pid, _ in answers} <= set(workers)


def test_multiprocessing_can_neither_build_nor_send_that_object(scripts, driver):
    source = """
        import multiprocessing
        from gpu_object import Gpu

        gpu = Gpu()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            for call in ((Gpu,), (Gpu.describe, [gpu])):
                try:
                    pool.apply(*call)
                except Exception as error:
                    print(error)
        """
    forked, sent = scripts.run(source, env=driver.env() | {"PYTHONPATH": f"{ROOT}:{ROOT / 'examples'}"})
    assert forked == "CUDA error 3" and "_FuncPtr" in sent


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def watch_inputs(whisper):
    """The types in which the decoder is given its cache and the encoded audio, once there is a cache."""
    run, seen = whisper.decoder.run_on_device, set()

    def watched(names, feed):
        if feed["use_cache_branch"][0]:
            seen.update(type(feed[name]) for name in ["encoder_hidden_states", *whisper.cache_names])
        return run(names, feed)

    whisper.decoder.run_on_device, whisper.seen = watched, lambda: seen


def test_ten_threads_transcribe_speech_with_one_copy_of_whisper():
    with gpupool.Pool(1, devices="cpu") as gpu, gpupool.Pool(2, devices="cpu") as cpus:
        # Spoken in the model's pool, so that the other can be seen never to load ONNX Runtime.
        recordings = gpu.apply(audio.synthesise, [audio.SENTENCES])
        whisper = gpu.load(transcribe.Whisper)
        gpu.apply(watch_inputs, [whisper])
        texts = transcribe.transcribe_all(recordings, whisper, cpus)
        assert len(texts) == transcribe.THREADS == 10
        assert texts == [whisper(audio.log_mel(recording)) for recording in recordings]
        assert list(map(words, texts)) == list(map(words, audio.SENTENCES))
        assert gpu.apply(lambda: whisper.seen()) == {gpupool.DeviceTensor}
        assert cpus.stats().completed == 10
        workers = gpu.stats().workers + cpus.stats().workers
        assert ["onnxruntime_pybind" in libraries(worker.pid) for worker in workers] == [True, False, False]


class Copies:
    """Notes each copy between host and device that this worker asks of ONNX Runtime's Python API, by shape."""

    def __init__(self):
        import onnxruntime as ort

        self._seen = []

        def on_host(value):
            return not isinstance(value, ort.OrtValue) or value.device_name().lower() == "cpu"

        def up(*values):
            return [("up", tuple(v.shape() if isinstance(v, ort.OrtValue) else v.shape)) for v in values if on_host(v)]

        def down(*values):
            return [("down", tuple(value.shape())) for value in values if not on_host(value)]

        def made(_, array, device="cpu", *rest):
            return up(array) if device != "cpu" else []

        def ran_bound(_, session, binding, *rest):
            return [("down", tuple(value.shape())) for value in binding.get_outputs() if on_host(value)]

        def ran(outputs, session, names, feed, *rest):
            return up(*feed.values()) + [("down", output.shape) for output in outputs]

        def unexpected(name):
            return lambda *_: [(name, ())]

        self._spy(ort.OrtValue, "ortvalue_from_numpy", made)
        self._spy(ort.OrtValue, "numpy", lambda _, value: down(value))
        self._spy(ort.IOBinding, "bind_cpu_input", lambda _, binding, name, array: up(array))
        self._spy(ort.IOBinding, "bind_ortvalue_input", lambda _, binding, name, value: up(value))
        self._spy(ort.InferenceSession, "run_with_iobinding", ran_bound)
        self._spy(ort.InferenceSession, "run", ran)
        for owner, name in [
            (ort.OrtValue, "update_inplace"),
            (ort.IOBinding, "bind_input"),
            (ort.IOBinding, "copy_outputs_to_cpu"),
            (ort.InferenceSession, "run_with_ort_values"),
            (ort, "copy_tensors"),
        ]:
            self._spy(owner, name, unexpected(name))

    def _spy(self, owner, name, copies):
        original = getattr(owner, name)

        def spied(*args):
            result = original(*args)
            self._seen += copies(result, *args)
            return result

        setattr(owner, name, spied)

    def take(self):
        seen, self._seen = self._seen, []
        return Counter(seen)


class ChainThroughTheHost(model_chain.Chain):
    def __call__(self, x):
        for session, weights in zip(self.sessions, model_chain.WEIGHTS, strict=True):
            (x,) = session.run(["y"], {"x": x, "weights": weights})
        return x


def count_copies(webgpu_env, factory, inputs):
    """Those made while the chain is built, and those made while 8 threads call it."""
    with gpupool.Pool(1, devices="cpu", env=webgpu_env) as pool, ThreadPoolExecutor(model_chain.THREADS) as threads:
        copies = pool.load(Copies)
        chain = pool.load(factory, [WEBGPU])
        at_start = copies.take()
        for x, y in zip(inputs, threads.map(chain, inputs), strict=True):
            np.testing.assert_allclose(y, model_chain.in_numpy(x), atol=1e-4)
        return at_start, copies.take()


def test_a_chain_copies_only_its_input_and_output_and_its_constants_once(webgpu_env):
    inputs = model_chain.make_inputs(32)
    at_start, in_calls = count_copies(webgpu_env, model_chain.Chain, inputs)
    assert at_start == Counter(("up", weights.shape) for weights in model_chain.WEIGHTS)
    assert in_calls == Counter(copy for x in inputs for copy in [("up", x.shape), ("down", (len(x), 10))])


def test_the_count_catches_a_chain_that_uses_plain_run(webgpu_env):
    _, in_calls = count_copies(webgpu_env, ChainThroughTheHost, model_chain.make_inputs(1) * 8)
    between_stages = [(way, (1, width)) for way in ("down", "up") for width in model_chain.WIDTHS[1:-1]]
    constants = [("up", weights.shape) for weights in model_chain.WEIGHTS]
    assert in_calls == dict.fromkeys([("up", (1, 64)), *between_stages, *constants, ("down", (1, 10))], 8)


def test_no_copy_hides_inside_the_chains_graphs(webgpu_env, tmp_path):
    def operators_as_run(model):
        options = gpupool.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        providers = set(gpupool.InferenceSession(model, options, [WEBGPU])._engine.nodes_by_provider())
        return providers, [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]

    partly_on_cpu = models.model_bytes("g (float[N, 2, 2] x) => (float[N] y) { a = Neg(x) b = Det(a) y = Neg(b) }")
    with gpupool.Pool(1, devices="cpu", env=webgpu_env) as pool:
        *stages, (_, control) = pool.map(operators_as_run, [*model_chain.MODELS, partly_on_cpu])
    assert {"MemcpyToHost", "MemcpyFromHost"} <= set(control)
    for providers, operators in stages:
        assert providers == {WEBGPU} and not any("Memcpy" in name for name in operators)


def test_the_chain_example_runs_as_a_script(scripts, webgpu_env):
    (line,) = run_example(scripts, "model_chain.py", WEBGPU, env=webgpu_env | NO_GPU)
    assert float(re.fullmatch(r"64 calls from 8 threads on webgpu, within (.*) of NumPy", line)[1]) < 1e-3

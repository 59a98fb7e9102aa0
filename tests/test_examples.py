"""The examples, with no real GPU: on the CPU and the emulated driver. tests/problems/ has the chain of models."""

import re

import audio
import demo
import numpy as np
import pytest
import transcribe
from sentences import read_sentences

import gpupool
from tests.support.processes import ROOT, libraries, run_example

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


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
    (parent, _), *answers = (re.fullmatch(r".*: process (\d+) on Emulated GPU (.*)", line).groups() for line in lines)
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

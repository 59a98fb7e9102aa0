"""Models on the GPU behind gunicorn: preloaded, through a fault, and under load."""

from concurrent.futures import ThreadPoolExecutor

import minilm
import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from sentences import read_sentences

from gpupool.worker.onnx import staging
from tests.support import models
from tests.support.processes import ROOT, libraries
from tests.support.wheels import STAGES_OUTPUTS

pytestmark = pytest.mark.gpu

# The cure is one changed word.
ADDING_APP = """
    import json, os
    import numpy as np
    import {package}

    session = {package}.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])

    def app(environ, start_response):
        answer = dict(web=os.getpid())
        if environ["PATH_INFO"] != "/health":
            try:
                answer["y"] = session.run(None, dict(x=np.array([environ["QUERY_STRING"]], "f4")))[0].item()
            except Exception as error:
                answer["error"] = str(error)
        start_response("200 OK", [])
        return [json.dumps(answer).encode()]
    """


@pytest.fixture
def serve(servers, emulator):
    def serve(package, *arguments):
        servers.scripts.write("app.py", ADDING_APP.format(package=package))
        (servers.folder / "model.onnx").write_bytes(models.add(1))
        return servers.gunicorn(*arguments, env=emulator.env())

    return serve


def ask(server, values):
    with ThreadPoolExecutor(4) as clients:
        return list(clients.map(lambda value: server.get(f"/?{value}"), values))


def test_a_plain_session_that_gunicorn_preloads_fails_with_error_3(serve, emulator):
    server = serve("onnxruntime", "--workers=2", "--preload")
    assert all("CUDA failure 3: initialization error" in answer["error"] for answer in ask(server, range(20)))
    assert (emulator.initialisers(), emulator.events("compute")) == ([server.process.pid], [])


def test_gpupools_session_that_gunicorn_preloads_answers_from_one_process_on_the_gpu(serve, emulator):
    server = serve("gpupool", "--workers=2", "--preload")
    answers = ask(server, range(20))
    assert [answer.get("y") for answer in answers] == list(range(1, 21))
    kernels = emulator.events("compute")
    assert (len(kernels), len({kernel.pid for kernel in kernels}), emulator.errors()) == (20, 1, [])
    assert not any("libcuda" in libraries(pid) for pid in {server.process.pid, *(each["web"] for each in answers)})


def test_after_error_700_a_plain_session_fails_every_request_while_its_server_looks_healthy(serve, emulator):
    server = serve("onnxruntime", "--threads=4")
    assert server.get("/?1")["y"] == 2
    emulator.inject_fault()
    assert "CUDA failure 700" in server.get("/?1")["error"]
    assert all("error" in answer for answer in ask(server, range(20)))  # on a new thread, cuBLAS fails first
    assert server.answers("/health")


def test_through_error_700_gpupool_answers_every_request_from_a_new_process(serve, emulator):
    server = serve("gpupool", "--threads=4")
    first = server.get("/?1")
    emulator.inject_fault()
    answers = ask(server, range(20))
    assert answers == [{"web": first["web"], "y": value + 1} for value in range(20)]
    (broken,) = {event.pid for event in emulator.events("error") if event.details[0] == "700"}
    kernels = emulator.events("compute")
    assert kernels[0].pid == broken != kernels[-1].pid


EMBEDDING_APP = """
    import json
    import gpupool
    from minilm import MODEL, pool_tokens, tokenize

    padding = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], 0)
    session = gpupool.InferenceSession(MODEL, batching=gpupool.Batching(8, pad=padding))

    def embed(text):
        feed = tokenize([text])
        return pool_tokens(feed, session.run(None, feed)[0])[0].tolist()

    def report():
        stats = gpupool.shared().stats()
        return dict(
            providers=session.get_providers(),
            why_unbatched=session.why_unbatched(),
            workers=[worker.pid for worker in stats.workers],
            batches=stats.batches.count,
            mean_rows=stats.batches.mean_rows,
            troubles=stats.failed + stats.restarts + stats.batches.failed_checks,
        )

    def app(environ, start_response):
        answer = embed(json.load(environ["wsgi.input"])) if environ["PATH_INFO"] == "/embed" else report()
        start_response("200 OK", [])
        return [json.dumps(answer).encode()]
    """


@pytest.mark.timeout(300)
def test_minilm_serves_sentences_under_gunicorn_staged_and_batched_with_the_cpus_answers(servers, emulator):
    on_cpu = onnxruntime.InferenceSession(hf_hub_download(minilm.REPOSITORY, "onnx/model.onnx"))
    sentences = read_sentences(160)
    feeds = [minilm.tokenize([sentence]) for sentence in sentences]
    expected = [minilm.pool_tokens(feed, on_cpu.run(None, feed)[0])[0] for feed in feeds]

    servers.scripts.write("app.py", EMBEDDING_APP)
    env = emulator.env() | {"PYTHONPATH": f"{ROOT}:{ROOT / 'examples'}"}
    server = servers.gunicorn("--workers=2", "--threads=12", "--preload", env=env)
    with ThreadPoolExecutor(24) as clients:
        embeddings = list(clients.map(lambda sentence: server.get("/embed", sentence), sentences))
    np.testing.assert_allclose(embeddings, expected, atol=1e-5)

    report = server.get("/report")
    assert (report["providers"][0], report["why_unbatched"]) == ("CUDAExecutionProvider", None)
    assert (report["troubles"], emulator.errors()) == (0, [])
    assert [*{kernel.pid for kernel in emulator.events("compute")}] == report["workers"]
    # Each run downloads one output. Its inputs, the token ids, are too small to be worth staging.
    outputs = [copy for copy in emulator.copies() if copy.source == "device" != copy.target]
    assert report["mean_rows"] > 2 and report["batches"] <= len(outputs)  # the others are the proofs' runs
    staged = [copy for copy in outputs if copy.target == "page-locked" and copy.size >= staging.SMALLEST]
    # The first run of each shape is plain, and so is one for whose output no block is idle yet.
    assert len(staged) >= 3 if STAGES_OUTPUTS else not staged

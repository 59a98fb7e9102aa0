"""rapidocr, fastembed and Piper, unmodified, in a web app that has never heard of gpupool."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from minilm import REPOSITORY
from voice import download_voice

from tests.cli.test_pools import command

APP = """
    import gc, json, os, time
    import numpy as np
    import onnxruntime
    from fastembed import TextEmbedding
    from PIL import Image, ImageDraw, ImageFont
    from piper import PiperVoice, SynthesisConfig
    from rapidocr import RapidOCR

    reader = RapidOCR()
    embedder = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path="minilm", cache_dir="minilm")
    voice = PiperVoice.load(os.environ["VOICE"])

    def answer():
        image = Image.new("RGB", (320, 64), "white")
        ImageDraw.Draw(image).text((12, 12), "Shared models", "black", ImageFont.load_default(32))
        (speech,) = voice.synthesize("Hi.", SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
        return {
            "text": reader(np.array(image)).txts,
            "vectors": [vector.tolist() for vector in embedder.embed(["A cat sleeps.", "Rates rose again today."])],
            "speech": speech.audio_float_array.tolist(),
        }

    def own_sessions():
        return sum(type(each) is onnxruntime.InferenceSession for each in gc.get_objects())

    def app(environ, start_response):
        body = {}
        if environ["PATH_INFO"] != "/health":
            # Each web worker keeps its request until all three have one.
            open(f"web-{os.getpid()}", "w").close()
            deadline = time.monotonic() + 50
            while sum(name.startswith("web-") for name in os.listdir()) < 3 and time.monotonic() < deadline:
                time.sleep(0.02)
            body = {**answer(), "web": os.getpid(), "own_sessions": own_sessions()}
        start_response("200 OK", [])
        return [json.dumps(body).encode()]
    """


@pytest.mark.timeout(300)
def test_three_web_workers_share_one_copy_of_each_model_and_answer_as_without_gpupool(scripts, servers):
    scripts.write("app.py", APP)
    (scripts.folder / "minilm").mkdir()
    for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
        (scripts.folder / "minilm" / Path(name).name).symlink_to(hf_hub_download(REPOSITORY, name))
    env = {"VOICE": download_voice(), "GPUPOOL_DEVICES": "cpu"}
    plain = scripts.popen(
        [sys.executable, "-c", "import app, json; print(json.dumps([app.answer(), app.own_sessions()]))"], env
    )
    out, err = plain.communicate(timeout=100)
    assert plain.returncode == 0, err
    expected, session_count = json.loads(out)
    assert " ".join(expected["text"]) == "Shared models" and session_count == 5

    options = "-c", "python:gpupool.gunicorn", "--workers", 3, "--preload", "--timeout", 100
    server = servers.gunicorn(*options, env={**env, "GPUPOOL_PATCH": "1", "ORT_DISABLE_TELEMETRY": None})
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(server.get, ["/"] * 3))
    assert len({answer["web"] for answer in answers}) == 3
    for answer in answers:
        assert (answer["text"], answer["own_sessions"]) == (expected["text"], 0)
        for key in ("vectors", "speech"):
            np.testing.assert_allclose(answer[key], expected[key], atol=1e-4)
    assert len(servers.with_command("gpupool.worker.main")) == 1
    assert resident_count(servers) == session_count
    assert server.stop() == 0
    servers.wait_until_nothing_is_left()


def resident_count(servers):
    (coordinator,) = servers.with_command("gpupool.coordinator.main")
    (report,) = json.loads(command("status", "--json", coordinator).stdout)
    return len(report["residents"])

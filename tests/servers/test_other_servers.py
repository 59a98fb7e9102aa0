import struct
from contextlib import suppress
from http.client import HTTPException

import numpy as np
import pytest

from tests.servers.test_gunicorn import assert_one_copy, from_each_web_worker
from tests.support import models
from tests.support.processes import ROOT, notes, wait_until


def test_uvicorns_spawned_workers_share_one_load(servers):
    server = servers.start("-m", "uvicorn", "--host", "127.0.0.1", "--port", "{port}", "--workers", 4, "app:asgi")
    wait_until(lambda: len(notes(servers.folder / "imports")) == 4, 60)
    assert_one_copy(servers, from_each_web_worker(server, 2))
    server.stop()
    servers.wait_until_nothing_is_left()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_celerys_prefork_children_share_one_load(servers, start_method):
    servers.scripts.write(
        "tasks.py",
        f"""
        import os, celery
        from app import model, note
        app = celery.Celery(broker="filesystem://")
        app.conf.broker_transport_options = dict.fromkeys(["data_folder_in", "data_folder_out"], "queue")
        app.conf.worker_pool_start_method, app.conf.worker_proc_alive_timeout = {start_method!r}, 60
        @app.task
        def answer():
            note("answers", f"{{os.getpid()}} {{model.answer(0.2)['worker']}}")
        @celery.signals.worker_ready.connect
        def start(**_):
            for _ in range(4): answer.delay()
        """,
    )
    (servers.folder / "queue").mkdir()
    arguments = ["-m", "celery", "-A", "tasks", "worker", "-c", 2, "--max-tasks-per-child", 1, "--without-mingle"]
    server = servers.start(*arguments, "--without-gossip", ready=None)
    wait_until(lambda: len(notes(servers.folder / "answers")) == 4, 60, servers.output)
    children, workers = zip(*map(str.split, notes(servers.folder / "answers")), strict=True)
    assert (len(set(children)), list(set(workers))) == (4, servers.loads())
    assert len(notes(servers.folder / "imports")) >= (1 if start_method == "fork" else 5)
    assert len(servers.with_command("gpupool.coordinator")) == 1
    server.stop()
    servers.wait_until_nothing_is_left()


@pytest.mark.parametrize("kind", ["Worker", "SpawnWorker"])
def test_rqs_jobs_share_one_load(servers, redis_url, kind):
    servers.scripts.write(
        "jobs.py",
        """
        import os
        from app import model, note
        def answer():
            note("answers", f"{os.getpid()} {model.answer(0)['worker']}")
        """,
    )
    servers.scripts.run(f"""
        import redis, rq
        for _ in range(3):
            rq.Queue(connection=redis.Redis.from_url({redis_url!r})).enqueue("jobs.answer")
        """)
    options = "--url", redis_url, "--worker-class", f"rq.{kind}", "--burst"
    server = servers.start("-m", "rq.cli", "worker", *options, ready=None)
    wait_until(lambda: "done, quitting" in servers.output(), 60, servers.output)
    server.signal("KILL")  # RQ can take a minute to unsubscribe from Redis
    children, workers = zip(*map(str.split, notes(servers.folder / "answers")), strict=True)
    assert (len(set(children)), list(set(workers))) == (3, servers.loads())
    assert "second pool" not in servers.output()
    servers.wait_until_nothing_is_left()


def test_flasks_reloader_loads_once_and_follows_an_edit(servers):
    source = """
        import sys, flask, gpupool
        class Model:
            def answer(self): return {answer}
        model, session = gpupool.preload(Model), gpupool.InferenceSession("model.onnx")
        app = flask.Flask(__name__)
        app.get("/health")(lambda: dict(answer=model.answer(), added=session.run(None, dict(x=[0]))[0].item()))
        app.run("127.0.0.1", int(sys.argv[1]), use_reloader=True)
        """
    servers.scripts.write("web.py", source.format(answer=1))
    server = servers.start("web.py", "{port}")
    assert (server.get("/health"), len(servers.with_command("gpupool.worker"))) == ({"answer": 1, "added": 1}, 1)
    (servers.folder / "model.onnx").write_bytes(models.add(2))

    def edited():
        servers.scripts.write("web.py", source.format(answer=2)) if "reloading" not in servers.output() else None
        with suppress(OSError, HTTPException):  # a request that the reloader catches in flight fails
            return server.get("/health").get("answer") == 2

    wait_until(edited, 60, servers.output)
    assert server.get("/health")["added"] == 2


def test_the_embedding_example(servers):
    server = servers.gunicorn("--chdir", ROOT / "examples", "-w", 2, app="embedding_service:app")
    texts = ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
    cat, kitten, rates = (np.array(server.get("/embed", {"text": text})["embedding"]) for text in texts)
    assert cat @ kitten > cat @ rates + 0.3
    assert (server.get("/embed", [1]), len(server.get("/embed", {"text": "a " * 5000})["embedding"])) == (
        {"status": 400},
        384,
    )


def test_the_speech_example_streams_wav_in_voices_that_leave_and_come_back(servers):
    voices = ["en_US-ljspeech-medium", "en_US-john-medium"]
    env = {"VOICES": ",".join(voices), "IDLE_SECONDS": "1"}
    server = servers.gunicorn(
        "--chdir", ROOT / "examples", "--preload", "-w", 2, "-k", "asgi", app="speech_service:app", env=env
    )
    wait_until(lambda: server.get("/voices") == {voice: {"loaded": 0, "reloads": 0} for voice in voices})
    for voice in voices:
        with server.open(f"/speak?voice={voice}&text=Hello+there.+This+is+a+second+sentence.") as response:
            assert (response.headers["Content-Type"], response.chunked) == ("audio/wav", True)
            header, samples = response.read(44), np.frombuffer(response.read(), "<i2")
        assert (header[:4], header[8:12], struct.unpack_from("<I", header, 24)) == (b"RIFF", b"WAVE", (22050,))
        assert 1.5 < len(samples) / 22050 < 8 and samples.std() > 500
        assert server.get("/voices")[voice]["reloads"] > 0
    assert server.get("/speak?voice=nobody&text=Hi") == {"status": 404}

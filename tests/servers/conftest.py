import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support import models
from tests.support.processes import ROOT

APP = """
    import json, os, pathlib, time
    import gpupool
    import helper
    from tests.support.processes import Gate, note

    class Model:
        def __init__(self, path):
            self.session = gpupool.InferenceSession(path)
            self.flavour = os.environ.get("FLAVOUR")
            note("loads", os.getpid())

        def answer(self, pause):
            Gate(pathlib.Path.cwd())() if pause == "held" else time.sleep(float(pause or 0))
            added = self.session.run(None, {"x": [0]})[0].item()
            return dict(added=added, helper=helper.VERSION, flavour=self.flavour, worker=os.getpid(), user=os.geteuid())

    model = gpupool.preload(Model, "model.onnx")
    if gpupool.current_worker() is None:
        note("imports", os.getpid())

    def reply(answer):
        return json.dumps({**answer, "web": os.getpid(), "master": os.getppid()}).encode()

    def app(environ, start_response):
        answer = {} if environ["PATH_INFO"] == "/health" else model.answer(environ["QUERY_STRING"])
        start_response("200 OK", [])
        return [reply(answer)]

    async def asgi(scope, receive, send):
        if scope["type"] == "http":
            pause = scope["query_string"].decode()
            answer = {} if scope["path"] == "/health" else await gpupool.acall(model.answer, pause)
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": reply(answer)})
    """


@pytest.fixture(autouse=True)
def app(scripts):
    scripts.write("app.py", APP)
    scripts.write("helper.py", "VERSION = 1")
    (scripts.folder / "model.onnx").write_bytes(models.add(1))


@pytest.fixture(scope="session")
def gunicorn_23(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gunicorn23")
    subprocess.run(
        [sys.executable, "-m", "pip", "-q", "install", "--no-deps", "-t", folder, "gunicorn==23.*"], check=True
    )
    return f"{folder}:{ROOT}"


@pytest.fixture(params=["latest", "23"])
def version(request):
    return request.getfixturevalue("gunicorn_23") if request.param == "23" else None


@pytest.fixture
def redis_url(servers):
    program = shutil.which("redis-server", path=f"{ROOT / '.venv-redis/bin'}:{os.environ['PATH']}")
    if program is None:
        pytest.skip("there is no redis-server: scripts/install-redis installs one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = servers.scripts.popen([program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""])
    assert any("Ready to accept connections" in line for line in process.stdout)
    return f"redis://127.0.0.1:{port}"

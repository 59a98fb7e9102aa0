import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import models
from tests.support.processes import ROOT, Gate, is_alive, libraries, notes, wait_until, wait_until_at_rest

PRELOAD = pytest.mark.parametrize("preload", [["--preload"], []], ids=["preload", "plain"])


def from_each_web_worker(server, count):
    answers = {}

    def gather():
        with ThreadPoolExecutor(8) as threads:
            answers.update((answer["web"], answer) for answer in threads.map(server.get, ["/?0.02"] * 8))
        return len(answers) >= count

    wait_until(gather, 60)
    return list(answers.values())


def assert_one_copy(servers, answers):
    assert {(answer["added"], str(answer["worker"])) for answer in answers} == {(1, *servers.loads())}
    for pid in {answer[role] for answer in answers for role in ("web", "master")}:
        assert "onnxruntime" not in libraries(pid) and "libcuda" not in libraries(pid)


def assert_stops_cleanly(servers, server):
    assert server.stop() == 0
    servers.wait_until_nothing_is_left()
    assert "Traceback" not in servers.output(), servers.output()


@PRELOAD
@pytest.mark.parametrize("kind", ["sync", "gthread", "gevent", "asgi"])
def test_four_web_workers_share_one_load(servers, preload, kind):
    server = servers.gunicorn("-w", 4, "-k", kind, *preload, app="app:asgi" if kind == "asgi" else "app:app")
    wait_until(lambda: len(notes(servers.folder / "imports")) == (1 if preload else 4), 60, servers.output)
    assert_one_copy(servers, from_each_web_worker(server, 2))
    assert_stops_cleanly(servers, server)


@PRELOAD
def test_recycling_hup_ttin_and_ttou_neither_fail_a_request_nor_load_again(servers, preload, version):
    server = servers.gunicorn("-w", 1, "--max-requests", 5, *preload, version=version)
    answers = []
    for name in (None, "HUP", "TTIN", "TTOU"):
        if name:
            server.signal(name)
        answers += [server.get() for _ in range(8)]
    assert len({answer["web"] for answer in answers}) >= 6
    assert (len(servers.loads()), {answer["added"] for answer in answers}) == (1, {1})
    assert_stops_cleanly(servers, server)


def test_a_graceful_stop_finishes_the_call_in_flight(servers):
    server, gate = servers.gunicorn("--preload"), Gate(servers.folder)
    with ThreadPoolExecutor(2) as threads:
        held = threads.submit(server.get, "/?held")
        gate.arrived()
        stopped = threads.submit(assert_stops_cleanly, servers, server)
        wait_until(lambda: "Handling signal: term" in servers.output())
        wait_until_at_rest(*servers.with_command("gunicorn"), *servers.with_command("gpupool.coordinator"))
        gate.open()
    assert held.result()["added"] == 1
    stopped.result()


@pytest.mark.parametrize("early", ["", "from gevent import monkey; monkey.patch_all()"], ids=["late", "early"])
def test_a_call_does_not_block_the_gevent_hub(servers, early):
    servers.scripts.write("patched.py", f"{early}\nfrom app import app")
    server, gate = servers.gunicorn("-k", "gevent", "--preload", app="patched:app"), Gate(servers.folder)
    with ThreadPoolExecutor(1) as threads:
        held = threads.submit(server.get, "/?held")
        gate.arrived()
        healthy = {server.get("/health")["web"] for _ in range(20)}
        gate.open()
    assert healthy == {held.result()["web"]}
    assert_stops_cleanly(servers, server)


@pytest.mark.parametrize("change", ["model", "helper"])
@pytest.mark.parametrize("way", ["restart", "USR2", "HUP"])
def test_new_web_workers_never_get_the_old_version(servers, change, way):
    arguments = ["-w", 2, *(["--preload"] if way == "USR2" else [])]
    server = servers.gunicorn(*arguments)
    old = {answer["web"] for answer in from_each_web_worker(server, 2)}
    if change == "model":
        (servers.folder / "model.onnx").write_bytes(models.add(22))
    else:
        servers.scripts.write("helper.py", "VERSION = 22")
    if way == "restart":
        server.stop()
        server = servers.gunicorn(*arguments)
    else:
        server.signal(way)
    new = wait_until(lambda: [a for a in from_each_web_worker(server, 1) if a["web"] not in old], 60)
    assert {answer["added" if change == "model" else "helper"] for answer in new} == {22}
    if way == "USR2":
        server.stop()
    wait_until(lambda: not is_alive(int(servers.loads()[0])), 20)  # not the 30 s of a web worker's restart
    assert (server.get()["worker"], len(servers.loads())) == (new[0]["worker"], 2)


SETTINGS_MODEL = """
    import functools, os, pathlib

    class Settings(dict):
        __getattr__ = dict.get

    class Model:
        def __init__(self, settings):
            self.settings, self.variable = settings, os.environ.get("LATE")

        @functools.cached_property
        def lazy(self):
            return pathlib.Path("lazy").read_text()

        def answer(self):
            return dict(argument=self.settings["value"], variable=self.variable, lazy=self.lazy)
    """

SETTINGS_APP = """
    import json, os, pathlib, gpupool
    from model import Model, Settings

    gpupool.shared()
    os.environ["LATE"] = pathlib.Path("variable").read_text()
    model = gpupool.preload(Model, Settings(value=pathlib.Path("argument").read_text()))

    def app(environ, start_response):
        start_response("200 OK", [])
        return [json.dumps(dict(model.answer(), web=os.getpid())).encode()]
    """


def test_a_changed_setting_reaches_the_app_after_one_hup(servers):
    servers.scripts.write("model.py", SETTINGS_MODEL)
    servers.scripts.write("app.py", SETTINGS_APP)
    names = "argument", "variable", "lazy"
    for name in names:
        servers.scripts.write(name, "old")
    server = servers.gunicorn()
    for name in names:
        before = server.get()
        servers.scripts.write(name, "new")
        server.signal("HUP")
        wait_until(lambda before=before: not is_alive(before["web"]))
        assert (before[name], server.get()[name]) == ("old", "new")


@PRELOAD
def test_a_model_that_cannot_load_stops_the_server_at_boot(servers, preload):
    (servers.folder / "model.onnx").write_bytes(b"junk")
    assert servers.gunicorn("-w", 2, *preload, ready=None).process.wait(60) != 0
    assert "INVALID_PROTOBUF" in servers.output()
    servers.wait_until_nothing_is_left()


def test_a_killed_pool_fails_calls_in_flight_and_the_next_call_starts_another(servers, version):
    server = servers.gunicorn("-w", 2, "--preload", version=version)
    with ThreadPoolExecutor(1) as threads:
        held = threads.submit(server.get, "/?held")
        Gate(servers.folder).arrived()
        os.kill(*servers.with_command("gpupool.coordinator"), signal.SIGKILL)
        assert held.result(60) == {"status": 500}
    assert {str(answer["worker"]) for answer in from_each_web_worker(server, 2)} == {servers.loads()[1]}
    assert server.stop() == 0
    servers.wait_until_nothing_is_left()


def test_a_load_that_outlasts_the_web_workers_timeout_is_not_thrown_away(servers):
    source = (servers.folder / "app.py").read_text().replace('note("loads"', 'time.sleep(3); note("loads"')
    servers.scripts.write("app.py", source)
    server = servers.gunicorn("--preload", "--timeout", 2)
    os.kill(*servers.with_command("gpupool.coordinator"), signal.SIGKILL)
    wait_until(lambda: server.answers("/") and "added" in server.get(), 40)
    assert len(servers.loads()) == 2


def test_daemon(servers, version):
    server = servers.gunicorn("-w", 2, "--preload", "--daemon", version=version)
    answers = from_each_web_worker(server, 2)
    assert_one_copy(servers, answers)
    os.kill(answers[0]["master"], signal.SIGTERM)
    servers.wait_until_nothing_is_left()


def test_check_config_leaves_nothing(servers, version):
    assert servers.gunicorn("--check-config", version=version, ready=None).process.wait(60) == 0
    assert len(servers.loads()) == 1
    servers.wait_until_nothing_is_left()  # which is sooner than the 30 s of a web worker's restart


def open_to_all(paths):
    """A command prefix under which any user can reach `paths`, in a private mount namespace."""
    script, hidden = ["set -e"], set()
    for fd, path in enumerate(paths, 3):
        closed = next((p for p in reversed(path.parents) if not p.stat().st_mode & 1), None)
        if closed is not None:
            script.insert(1, f"exec {fd}< {shlex.quote(str(path))}")
            script += [f"mount -t tmpfs -o mode=755 tmpfs {shlex.quote(str(closed))}"] * (closed not in hidden)
            script += [
                f"mkdir -p {shlex.quote(str(path))}",
                f"mount -c --bind /proc/self/fd/{fd} {shlex.quote(str(path))}",
            ]
            hidden.add(closed)
    return ["unshare", "--mount", "sh", "-c", "; ".join([*script, 'cd "$PWD"', 'exec "$@"']), "sh"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
@pytest.mark.parametrize(
    ("arguments", "pools"), [([], 1), (["--preload"], 2), (["--preload", "-c", "python:gpupool.gunicorn"], 1)]
)
def test_the_model_runs_as_the_web_workers_user(servers, arguments, pools):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    servers.folder.chmod(0o777)
    for name in ("loads", "imports"):
        (servers.folder / name).touch()
        (servers.folder / name).chmod(0o666)
    prefix = open_to_all([Path(sys.base_prefix), ROOT, Path(sys.prefix), servers.folder])
    server = servers.gunicorn("-w", 2, "--user", "nobody", *arguments, prefix=prefix)
    answers = from_each_web_worker(server, 2)
    assert {(answer["user"], str(answer["worker"])) for answer in answers} == {(65534, servers.loads()[-1])}
    wait_until(lambda: len(servers.with_command("gpupool.worker")) == pools)
    assert servers.output().count("differs from the running one in the user") == pools - 1
    assert_stops_cleanly(servers, server)


def test_one_app_with_two_values_of_a_variable_gets_two_models(servers):
    first, second = (servers.gunicorn(env={"FLAVOUR": flavour}) for flavour in ("plain", "mint"))
    assert (first.get()["flavour"], second.get()["flavour"]) == ("plain", "mint")


@pytest.mark.parametrize("pool", ["gpupool.shared()", "gpupool.shared('same name')"])
def test_two_apps_never_get_each_others_model(servers, pool):
    source = (servers.folder / "app.py").read_text().replace("gpupool.preload", f"{pool}.load")
    running = []
    for number in (5, 6):
        servers.scripts.write(f"{number}/app.py", source)
        servers.scripts.write(f"{number}/helper.py", f"VERSION = {number}")
        (servers.folder / f"{number}/model.onnx").write_bytes(models.add(number))
        running.append(servers.gunicorn("--chdir", number))
    assert [(server.get()["added"], server.get()["helper"]) for server in running] == [(5, 5), (6, 6)]


CUDA_APP = """
    import ctypes, json, gpupool

    class Model:
        def __init__(self):
            self.cuda = ctypes.CDLL("libcuda.so.1")
            self.cuda.cuInit(0)

        def run(self):
            return self.cuda.cuInit(0)

    model = {model}

    def app(environ, start_response):
        start_response("200 OK", [])
        return [json.dumps(dict(cuda_error=model.run())).encode()]
    """


@pytest.mark.parametrize(("model", "error"), [("Model()", 3), ("gpupool.preload(Model)", 0)])
def test_one_changed_line_cures_cuda_error_3(servers, driver, model, error):
    """With the emulated driver alone. tests/problems/ has the same with a model."""
    servers.scripts.write("app.py", CUDA_APP.format(model=model))
    server = servers.gunicorn("-w", 2, "--preload", "-c", "python:gpupool.gunicorn", env=driver.env("0"))
    assert server.get() == {"cuda_error": error}
    assert ("initialised CUDA in gunicorn's master" in servers.output()) == bool(error)

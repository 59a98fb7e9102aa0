"""Programs other than plain Python that a pool is started from."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

import gpupool
from tests.support import models
from tests.support.processes import notes, wait_until
from tests.support.servers import Server

APP = """
    import json, os, sys
    from onnxruntime import InferenceSession
    from tests.support.processes import note

    session = InferenceSession("model.onnx")
    note("imports", os.getpid())

    def application(environ, start_response):
        start_response("200 OK", [])
        (y,) = session.run(None, {"x": [1.0] * 100_000})
        is_pooled = hasattr(session, "why_unbatched")
        return [json.dumps([y.mean().item(), is_pooled, os.getpid(), sys.executable]).encode()]
    """
PATCHED = """
    import sys, gpupool
    gpupool.patch()
    from app import application, session
    session.run(None, {"x": [1.0] * 100_000})  # to warm it up
    assert len(sys._current_frames()) == 1
    """


@pytest.fixture
def app(scripts):
    scripts.write("app.py", APP)
    (scripts.folder / "model.onnx").write_bytes(models.add(1))


def test_gunicorn_patches_with_no_changed_line_and_no_preload(app, servers):
    options = "-c", "python:gpupool.gunicorn", "--workers", 3
    server = servers.gunicorn(*options, app="app:application", env={"GPUPOOL_PATCH": "1", "GPUPOOL_DEVICES": "cpu"})
    wait_until(lambda: len(notes(servers.folder / "imports")) == 3, 60, servers.output)
    assert server.get()[:2] == [2, True]
    assert len(servers.with_command("gpupool.worker.main")) == 1
    assert server.stop() == 0
    servers.wait_until_nothing_is_left()


def test_a_mistyped_switch_is_refused(scripts):
    process = scripts.start("import gpupool.gunicorn", env={"GPUPOOL_PATCH": "yes"})
    assert "GPUPOOL_PATCH must be 1 or 0" in process.communicate(timeout=60)[1]


def test_uwsgi_forks_web_workers_and_replaces_them(app, scripts, servers):
    scripts.write("patched.py", PATCHED)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--http-socket 127.0.0.1:{port} --module patched --master --processes 2 --need-app --die-on-term"
    command = [Path(sys.executable).with_name("uwsgi"), *options.split(), "--virtualenv", sys.prefix]
    with open(servers.log, "w") as log:
        env = {"TEST_SERVER": str(scripts.folder), "GPUPOOL_DEVICES": "cpu"}
        server = Server(scripts.popen(command, env, stdout=log, stderr=log), port)
    wait_until(server.answers, 60, servers.output)
    (worker,) = servers.with_command("gpupool.worker.main")
    seen = set()
    while len(seen) < 3:  # of which one has replaced another
        mean, is_pooled, web, executable = server.get()
        assert (mean, is_pooled, Path(executable).name) == (2, True, "uwsgi") and web not in seen
        seen.add(web)
        os.kill(web, signal.SIGKILL)
        wait_until(lambda web=web: not os.path.exists(f"/proc/{web}"))
    assert servers.with_command("gpupool.worker.main") == [worker]
    answering = set()  # a web worker that is only just starting would miss uWSGI's own signal to stop
    wait_until(lambda: answering.add(server.get()[2]) or len(answering) == 2, 30, servers.output)
    assert server.stop() == 0
    servers.wait_until_nothing_is_left()


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="after such a fork, Python's own locks can crash threads")
def test_a_fork_that_ran_no_hooks_is_noticed_by_every_thread(scripts):
    source = """
        import os, sys
        from concurrent.futures import ThreadPoolExecutor
        import gpupool
        from tests.support.uwsgi import fork_from_c

        with gpupool.Pool(1, devices="cpu") as pool:
            text = pool.load(str, "text")
            for use in (lambda _: text.upper(), lambda _: pool.apply(str.upper, ["text"]), None):
                if not (pid := fork_from_c()):
                    if use:
                        print(*set(ThreadPoolExecutor(4).map(use, range(20))), flush=True)
                    sys.exit()  # through `__exit__` and atexit, which must leave the parent's pool alone
                print(os.waitpid(pid, 0)[1], text.title(), flush=True)
        """
    assert scripts.run(source) == ["TEXT", "0 Text", "TEXT", "0 Text", "0 Text"]


def test_a_resident_outlives_its_parents_handle_while_a_fork_that_ran_no_hooks_has_it(scripts):
    source = """
        import os, sys
        import gpupool
        from tests.support.processes import wait_until
        from tests.support.uwsgi import fork_from_c

        with gpupool.Pool(1, devices="cpu") as pool:
            inherited, (wait, go) = pool.load(str, "text"), os.pipe()
            if not (pid := fork_from_c()):
                os.read(wait, 1)
                print(inherited.upper(), flush=True)
                sys.exit()
            if "LOADS_MORE" in os.environ:
                pool.load(str, "the child never had this one")
            del inherited
            pool.apply(int)  # which comes after any unloading
            os.write(go, b".")
            print(os.waitpid(pid, 0)[1])
            wait_until(lambda: len(pool.stats().residents) == 1)
        """
    assert scripts.run(source) == scripts.run(source, env={"LOADS_MORE": "1"}) == ["TEXT", "0"]


def test_a_python_that_lacks_memfd_create_runs_pools(scripts):
    scripts.write("site/sitecustomize.py", "import os\nvars(os).pop('memfd_create', None)  # as in conda's builds")
    source = """
        import os, gpupool
        for pool in (gpupool.Pool(1, devices="cpu"), gpupool.shared(devices="cpu")):
            with pool:
                print(pool.apply(lambda: hasattr(os, "memfd_create")), len(pool.load(bytes, 1).join([b"x" * 99_999])))
        """
    path = os.pathsep.join([str(scripts.folder / "site"), *sys.path])
    assert scripts.run(source, env={"PYTHONPATH": path}) == ["False 99999"] * 2


@pytest.mark.parametrize("start", [gpupool.Pool, gpupool.shared])
def test_a_frozen_program_is_told_at_once(monkeypatch, start):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(gpupool.StartupError, match="frozen program"):
        start(devices="cpu")


def test_a_host_with_no_interpreter_is_told_what_to_set(monkeypatch, tmp_path):
    for name, value in {"executable": "/bin/true", "exec_prefix": tmp_path, "base_exec_prefix": tmp_path}.items():
        monkeypatch.setattr(sys, name, str(value))
    with pytest.raises(gpupool.StartupError, match=r"no Python to start workers with.*py-sys-executable"):
        gpupool.Pool(1, devices="cpu")


def test_a_django_apps_resident_can_use_its_models(scripts):
    scripts.write("settings.py", "INSTALLED_APPS = ['notes']")
    scripts.write("notes/__init__.py", "")
    scripts.write("notes/models.py", "from django.db.models import *\nclass Note(Model): text = TextField()")
    scripts.write("notes/ml.py", "from notes.models import Note\ndef shout(note): return Note(text=note.text.upper())")
    source = """
        import django, gpupool
        django.setup()
        from notes.ml import Note, shout
        print(gpupool.shared(initializer=django.setup, devices="cpu").apply(shout, [Note(text="hello")]).text)
        """
    assert scripts.run(source, env={"DJANGO_SETTINGS_MODULE": "settings"}) == ["HELLO"]


def test_a_pin_and_a_stream_are_refused_after_a_fork_that_ran_no_hooks(scripts):
    source = """
        import os, gpupool
        from tests.support.uwsgi import fork_from_c

        with gpupool.Pool(1, devices="cpu") as pool, gpupool.pinned(pool.load(lambda: lambda: (yield 1))) as pinned:
            stream = pinned()
            for use in (pinned, stream.__next__):
                if not (pid := fork_from_c()):
                    try:
                        use()
                    except gpupool.PoolBroken as error:
                        print("before a fork" in str(error), flush=True)
                    os._exit(0)
                os.waitpid(pid, 0)
            print(*stream)
        """
    assert scripts.run(source) == ["True", "True", "1"]

"""Real servers on loopback, which a test starts and stops."""

import json
import os
import signal
import socket
import sys
import urllib.error
import urllib.request
from contextlib import suppress

import psutil

from tests.support.processes import is_alive, notes, wait_until


class Servers:
    def __init__(self, scripts):
        self.scripts = scripts
        self.folder = scripts.folder
        self.log = scripts.folder / "server.log"

    def start(self, *arguments, prefix=(), env=None, ready="/health"):
        """`{port}` in an argument is a free port. Returns once `ready` answers."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [*prefix, sys.executable, *(str(argument).format(port=port) for argument in arguments)]
        with open(self.log, "a") as log:
            process = self.scripts.popen(
                command, stdout=log, stderr=log, env={"TEST_SERVER": str(self.folder), **(env or {})}
            )
        server = Server(process, port)
        if ready:
            wait_until(lambda: server.answers(ready) or process.poll(), 60, self.output)
            assert not process.returncode, self.output()
        return server

    def gunicorn(self, *arguments, app="app:app", version=None, **options):
        if version is not None:
            options["env"] = {**options.get("env", {}), "PYTHONPATH": version}
        else:
            arguments = ("--no-control-socket", *arguments)
        return self.start("-m", "gunicorn", "-b", "127.0.0.1:{port}", *arguments, app, **options)

    def output(self):
        return self.log.read_text()

    def loads(self):
        return notes(self.folder / "loads")

    def processes(self):
        """All that this test's servers have started, the detached ones too: each inherits the test's marker."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_SERVER") == str(self.folder) and is_alive(process.pid):
                    found.append(process)
        return found

    def with_command(self, text):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process.pid] if text in " ".join(process.cmdline()) else []
        return found

    def wait_until_nothing_is_left(self, timeout=10):
        wait_until(lambda: not self.processes(), timeout, lambda: [p.cmdline()[:4] for p in self.processes()])

    def end_all(self):
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)

    def get(self, path="/", body=None):
        try:
            with self.open(path, body) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return {"status": error.code}

    def answers(self, path="/health"):
        try:
            return self.get(path) is not None
        except OSError:
            return False

    def signal(self, name):
        os.kill(self.process.pid, getattr(signal, f"SIG{name}"))

    def stop(self):
        self.signal("TERM")
        return self.process.wait(40)

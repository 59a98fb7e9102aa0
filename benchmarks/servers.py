"""Starts an HTTP server on loopback, checks its answers, loads it with wrk, and ends all its processes."""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import common, usage
from benchmarks.apps import embedding
from benchmarks.apps.setting import Setting
from benchmarks.common import K, T
from examples.sentences import read_sentences

HOST = "127.0.0.1"
CONNECTIONS = 32
_CHECKED = 64
_PR_SET_CHILD_SUBREAPER = 36
_WRK_SCRIPT = """
local requests, position = {}, 0

function init(args)
  for body in io.lines(args[1]) do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body))
  end
end

function request()
  position = position % #requests + 1
  return requests[position]
end

function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Load(NamedTuple):
    rate: float
    median: float  # seconds
    p99: float


@dataclass(frozen=True)
class Traffic:
    """Real sentences of 5 to 40 tokens, and the right embeddings of the first few."""

    texts: list[str]
    vectors: common.Floats

    @classmethod
    def make(cls) -> "Traffic":
        if not shutil.which("wrk"):
            sys.exit("This benchmark needs wrk, the load generator: apt-get install wrk")
        texts = [text for text in read_sentences(1000) if 5 <= len(embedding.token_ids(text)) <= 40]
        np.random.default_rng(0).shuffle(texts)
        return cls(texts, common.in_child(_embed_singly, texts[:_CHECKED]))


@dataclass(frozen=True)
class Server:
    port: int
    folder: Path
    traffic: Traffic
    others: set[psutil.Process]  # this benchmark's processes from before the server

    def processes(self) -> list[psutil.Process]:
        return [process for process in usage.family() if process not in self.others]

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def ask(self, text: str) -> Any:
        with closing(HTTPConnection(HOST, self.port, timeout=30)) as connection:
            connection.request("POST", "/embed", _body(text).encode(), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"status {response.status}: {response.read()!r}")
            return json.load(response)

    def is_up(self) -> bool:
        with suppress(OSError):
            return bool(self.ask(self.traffic.texts[0]))
        return False

    def check(self) -> None:
        """Asks concurrently, so that batches form and a shifted answer would show. This also warms up."""
        texts = self.traffic.texts[:_CHECKED]
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            for text, vector, reply in zip(texts, self.traffic.vectors, threads.map(self.ask, texts), strict=True):
                if "embedding" in reply:
                    np.testing.assert_allclose(np.frombuffer(b64decode(reply["embedding"]), "f4"), vector, atol=1e-4)
                elif reply != {"text": text}:
                    raise AssertionError(f"the no-op model answered {reply} to {text!r}")

    def load(self, seconds: int, connections: int = CONNECTIONS) -> Load:
        (self.folder / "load.lua").write_text(_WRK_SCRIPT)
        (self.folder / "bodies").write_text("\n".join(map(_body, self.traffic.texts)))
        options = f"-t 1 -c {connections} -d {seconds} --timeout 30 -s load.lua"
        command = ["wrk", *options.split(), f"http://{HOST}:{self.port}/embed", "--", "bodies"]
        output = subprocess.check_output(command, cwd=self.folder, text=True, timeout=seconds + 30)
        count, microseconds, median, p99, errors = map(float, output.splitlines()[-1].split())
        if errors or not count:
            raise AssertionError(f"requests failed under load:\n{output}")
        return Load(count / microseconds * 1e6, median / 1e6, p99 / 1e6)


@contextmanager
def serve(arguments: Sequence[str], setting: Setting, traffic: Traffic) -> Iterator[Server]:
    """Runs `python -m ARGUMENTS`, with a free port in place of `{port}`."""
    # A process that detaches itself stays a descendant, so it is measured and ended with the rest.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        server = Server(_free_port(), Path(folder), traffic, set(usage.family()))
        command = [sys.executable, "-m", *(argument.format(port=server.port) for argument in arguments)]
        environment = {**os.environ, **setting.environment(), "HF_HUB_OFFLINE": "1", "TMPDIR": folder}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            common.wait_until(lambda: process.poll() is not None or server.is_up(), 60, 0.1)
            server.check()
            yield server
        except Exception as error:
            error.add_note(f"{' '.join(arguments)} with {setting} wrote:\n{server.log()[-3000:]}")
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            while left := server.processes():
                for each in left:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()
                psutil.wait_procs(left, 1)


def take_turns(
    servers: Mapping[K, AbstractContextManager[Server]], measure: Callable[[Server], T], rounds: int
) -> dict[K, list[T]]:
    """Starts them all, and stops each but for its turn. Short turns keep a drifting machine from favouring one."""

    def send(number: int, processes: list[psutil.Process]) -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def turn(server: Server, processes: list[psutil.Process]) -> T:
        send(signal.SIGCONT, processes)
        result = measure(server)
        server.ask(server.traffic.texts[0])  # which waits out what the load has left in the queue
        send(signal.SIGSTOP, processes)
        return result

    with ExitStack() as stack:
        trials: dict[K, Callable[[], T]] = {}
        for key, starting in servers.items():
            server = stack.enter_context(starting)
            processes = server.processes()
            stack.callback(send, signal.SIGCONT, processes)
            send(signal.SIGSTOP, processes)
            trials[key] = partial(turn, server, processes)
        return common.alternate(trials, rounds)


def _body(text: str) -> str:
    return json.dumps({"text": text})


def _embed_singly(texts: list[str]) -> common.Floats:
    session = embedding.plain_session(1)
    return np.concatenate([embedding.embed(session, [text]) for text in texts])


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])

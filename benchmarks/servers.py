"""Starts an HTTP server on loopback, checks its answers, loads it with wrk, and ends all its processes."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from benchmarks import common, usage
from benchmarks.apps.setting import Setting
from benchmarks.common import K, T

HOST = "127.0.0.1"
CONNECTIONS = 32
CHECKED = 64
_PR_SET_CHILD_SUBREAPER = 36
_WRK_SCRIPT = """
local requests, position = {}, 0

function init(args)
  local bodies = io.open("bodies", "rb")
  for size in io.lines("sizes") do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = args[1]}, bodies:read(tonumber(size))))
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
    """The requests that a server is sent, over and over."""

    bodies: list[bytes]
    check: Callable[[int, bytes], None]  # raises if the reply to one of the first CHECKED bodies is wrong
    path: str = "/embed"
    content_type: str = "application/json"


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

    def ask(self, position: int = 0) -> bytes:
        it = self.traffic
        with closing(HTTPConnection(HOST, self.port, timeout=30)) as connection:
            connection.request("POST", it.path, it.bodies[position], {"Content-Type": it.content_type})
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"status {response.status}: {response.read()!r}")
            return response.read()

    def is_up(self) -> bool:
        with suppress(OSError):
            return bool(self.ask())
        return False

    def check(self) -> None:
        """Asks concurrently, so that batches form and a shifted answer would show. This also warms up."""
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            for position, reply in enumerate(threads.map(self.ask, range(len(self.traffic.bodies))[:CHECKED])):
                self.traffic.check(position, reply)

    def load(self, seconds: int, connections: int = CONNECTIONS) -> Load:
        (self.folder / "load.lua").write_text(_WRK_SCRIPT)
        (self.folder / "bodies").write_bytes(b"".join(self.traffic.bodies))
        (self.folder / "sizes").write_text("\n".join(str(len(body)) for body in self.traffic.bodies))
        options = f"-t 1 -c {connections} -d {seconds} --timeout 30 -s load.lua"
        address = f"http://{HOST}:{self.port}{self.traffic.path}"
        command = ["wrk", *options.split(), address, "--", self.traffic.content_type]
        output = subprocess.check_output(command, cwd=self.folder, text=True, timeout=seconds + 30)
        count, microseconds, median, p99, errors = map(float, output.splitlines()[-1].split())
        if errors or not count:
            raise AssertionError(f"requests failed under load:\n{output}")
        return Load(count / microseconds * 1e6, median / 1e6, p99 / 1e6)


@contextmanager
def serve(
    arguments: Sequence[str], setting: Setting, traffic: Traffic, python: str = sys.executable
) -> Iterator[Server]:
    """Runs `python -m ARGUMENTS`, with a free port in place of `{port}`."""
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk, the load generator: apt-get install wrk")
    # A process that detaches itself stays a descendant, so it is measured and ended with the rest.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        server = Server(_free_port(), Path(folder), traffic, set(usage.family()))
        command = [python, "-m", *(argument.format(port=server.port) for argument in arguments)]
        environment = {**os.environ, **setting.environment(), "HF_HUB_OFFLINE": "1", "TMPDIR": folder}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            common.wait_until(lambda: process.poll() is not None or server.is_up(), 60, 0.1)
            server.check()
            yield server
        except Exception as error:
            error.add_note(f"{' '.join(arguments)} with {setting} wrote:\n{server.log()[-10_000:]}")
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
            for region in Path("/dev/shm").glob(f"{server.folder.name}-*"):  # Triton's, which a kill leaves behind
                region.unlink()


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
        server.ask()  # which waits out what the load has left in the queue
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


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])

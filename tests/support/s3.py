"""A real S3 server on loopback, and a relay in front of it that can drop connections.

S3 clients look up a metadata address and a bucket's region unless they are told not to. `environment` tells them.
"""

import json
import os
import secrets
import shutil
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pyarrow import fs

from tests.support.processes import ROOT, wait_until

KEY, READING_KEY, SECRET = "writer", "reader", "not-a-secret"
_PORTS = [f"-{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def program():
    return shutil.which("weed", path=f"{ROOT / '.venv-s3/bin'}:{os.environ['PATH']}")


def environment(port):
    """The variables under which an S3 client talks to this port on loopback, and to nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def server(folder):
    """Runs SeaweedFS with its data in `folder`, and gives its S3 port. It has one bucket, named `bucket`."""
    with ExitStack() as probes:
        ports = [probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in _PORTS]
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in ((KEY, ["Admin", "Read", "List", "Write"]), (READING_KEY, ["Read", "List"]))
    ]
    Path(folder, "keys.json").write_text(json.dumps({"identities": identities}))
    # An empty volume for the bucket. The server would wait ten seconds from its start before it made one.
    Path(folder, "bucket_1.dat").write_bytes(b"\x03" + bytes(7))
    Path(folder, "bucket_1.idx").touch()
    command = [program(), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3", "-s3.config=keys.json", "-s3.port.iceberg=0", "-s3.localSocket=s3", "-filer.localSocket=filer"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=1000", "-volume.max=100", "-volume.minFreeSpace=0"]
    command += [f"{option}={port}" for option, port in zip(_PORTS, ports, strict=True)]
    log, port = Path(folder, "log"), ports[_PORTS.index("-s3.port")]
    with open(log, "w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: process.poll() is not None or _makes_bucket(port), 60, log.read_text)
            assert process.poll() is None, log.read_text()
            yield port
        finally:
            process.kill()


def _makes_bucket(port):
    """Whether the server is ready. It listens a moment before it can serve."""
    try:
        socket.create_connection(("127.0.0.1", port)).close()  # pyarrow would try a closed port for seconds
        _client(port).create_dir("bucket/first")
    except OSError:
        return False
    return True


def _client(port):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    options = {"region": "us-east-1", "allow_bucket_creation": True, "allow_delayed_open": True}
    return fs.S3FileSystem(access_key=KEY, secret_key=SECRET, endpoint_override=f"http://127.0.0.1:{port}", **options)


class Store:
    """A test's own folder on the server. Its methods go straight there, and `env` leads through `relay`."""

    def __init__(self, port, relay):
        self.relay, self.env = relay, environment(relay.port)
        self._root = f"bucket/{secrets.token_hex(4)}"
        self.files = fs.SubTreeFileSystem(self._root, _client(port))

    def address(self, name):
        return f"s3://{self._root}/{name}"

    def write(self, name, contents):
        with self.files.open_output_stream(name, compression=None) as file:
            file.write(contents.encode() if isinstance(contents, str) else contents)
        return self.address(name)

    def write_all(self, contents_by_name):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(self.write, contents_by_name, contents_by_name.values()))

    def read(self, name):
        with self.files.open_input_file(name) as file:
            return file.read()

    def names(self, folder):
        found = self.files.get_file_info(fs.FileSelector(folder, allow_not_found=True, recursive=True))
        return sorted(each.path.removeprefix(f"{folder}/") for each in found if each.is_file)


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to the server.

    `requests` has the first line of each request. A test may set `drops(line, is_reply)`, which is asked before each
    piece of a request or of its reply is passed on. If it returns True, half the piece goes, and the connection ends.
    """

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self._server_port = self.server_address[1], server_port
        self.requests = []
        self.drops = lambda line, is_reply: False
        self.cut_at = None  # how many bytes go, in place of half
        self._connections = []
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def finish_request(self, client, _):
        line = ""

        def pump(source, sink, is_reply):
            nonlocal line
            with suppress(OSError):
                while piece := source.recv(1 << 18):
                    if not is_reply and piece.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                        line = piece.partition(b" HTTP/")[0].decode()
                        self.requests.append(line)
                    if self.drops(line, is_reply):
                        sink.sendall(piece[: self.cut_at or len(piece) // 2])
                        break
                    sink.sendall(piece)
            _cut(source, sink)

        with socket.create_connection(("127.0.0.1", self._server_port)) as upstream:
            self._connections.append(client)
            for each in (client, upstream):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=pump, args=(upstream, client, True))
            replies.start()
            pump(client, upstream, False)
            replies.join()

    def server_close(self):
        self.shutdown()
        _cut(*self._connections)
        super().server_close()


def _cut(*connections):
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

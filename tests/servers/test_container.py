"""The example image's command, with its manifest's probes. It runs on the CPU, and in no container."""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import ROOT, wait_until
from tests.support.servers import Server

CONTAINER = ROOT / "examples/container"
SENTENCE = {"text": "A cat sleeps."}


@pytest.fixture
def start(servers):
    """Copies what the Dockerfile copies into its working directory, and runs its command there."""
    dockerfile = (CONTAINER / "Dockerfile").read_text().splitlines()
    _, *files, _ = next(line for line in dockerfile if line.startswith("COPY examples/")).split()
    for file in files:
        (servers.folder / Path(file).name).write_bytes((ROOT / file).read_bytes())
        (servers.folder / Path(file).name).chmod((ROOT / file).stat().st_mode)
    command = yaml.safe_load(dockerfile[-1].removeprefix("CMD "))

    def start(**variables):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "GUNICORN_CMD_ARGS": f"--bind=127.0.0.1:{port}",
            "PROMETHEUS_MULTIPROC_DIR": str(servers.folder / "metrics"),
            "GPUPOOL_DEVICES": "cpu",
            "TEST_SERVER": str(servers.folder),
            "CELERY_BROKER_URL": None,
        }
        with open(servers.log, "a") as log:
            server = Server(servers.scripts.popen(command, stdout=log, stderr=log, env=env | variables), port)
        wait_until(lambda: is_ready(server), 90, servers.output)
        return server

    return start


def is_ready(server):
    deployment, _ = yaml.safe_load_all((CONTAINER / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    return all(server.answers(path) and server.get(path) == {"ready": True} for path in paths)


def metric(server, name, **labels):
    with server.open("/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    (value,) = (sample.value for sample in samples if labels.items() <= sample.labels.items())
    return value


def test_web_and_celery_share_one_model_and_one_scrape_counts_both(servers, start, redis_url):
    server = start(CELERY_BROKER_URL=redis_url, CELERY_RESULT_BACKEND=redis_url)
    vectors = [server.get("/embed", SENTENCE)["embedding"] for _ in range(3)]
    send = f"""
        import celery
        with celery.Celery(broker={redis_url!r}, backend={redis_url!r}) as tasks:
            print(tasks.send_task("embed", [{SENTENCE["text"]!r}]).get(60))
        """
    assert servers.scripts.run(send) == [str(vectors[0])] and len(vectors[0]) == 384
    assert len(servers.with_command("gpupool.coordinator")) == 1
    assert metric(server, "gpupool_resident_calls_total", pool="embeddings", resident="embedder") == 4
    assert [metric(server, "sentences_embedded_total", source=source) for source in ("web", "celery")] == [3, 1]
    assert server.stop() == 0
    servers.wait_until_nothing_is_left()


def test_probes_alone_bring_back_a_killed_pool_and_sigterm_lets_a_request_finish(servers, start):
    server = start()
    (coordinator,) = servers.with_command("gpupool.coordinator")
    os.kill(coordinator, signal.SIGKILL)
    wait_until(lambda: set(servers.with_command("gpupool.coordinator")) - {coordinator} or not is_ready(server))
    wait_until(lambda: is_ready(server), 60, servers.output)

    (worker,) = servers.with_command("gpupool.worker")
    os.kill(worker, signal.SIGSTOP)  # which holds the request in the pool
    with ThreadPoolExecutor(1) as thread:
        request = thread.submit(server.get, "/embed", SENTENCE)
        wait_until(lambda: metric(server, "gpupool_running") + metric(server, "gpupool_queued") == 1)
        server.signal("TERM")
        wait_until(lambda: "Handling signal: term" in servers.output())
        os.kill(worker, signal.SIGCONT)
        assert len(request.result()["embedding"]) == 384
    assert server.process.wait(40) == 0
    servers.wait_until_nothing_is_left()

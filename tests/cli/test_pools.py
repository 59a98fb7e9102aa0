import json
import os
import re
import signal

import pytest
from click.testing import CliRunner
from prometheus_client import CollectorRegistry

import gpupool
from gpupool.cli.main import main
from gpupool.prometheus import PoolCollector
from tests.support import models
from tests.support.processes import Gate, pool_pids, wait_until


def command(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def served(tmp_path):
    path = tmp_path / "[bold]model.onnx"
    path.write_bytes(models.add(1))
    with gpupool.Pool(2, devices="cpu") as pool:
        session = pool.session(path)
        session.run(None, {"x": [0]})
        yield pool, session, path


def test_status_shows_workers_residents_and_load(served, tmp_path):
    pool, session, path = served
    gate, pid = Gate(tmp_path), pool_pids(pool)[0]
    pool.submit(gate)
    gate.arrived()
    (report,) = [each for each in json.loads(command("status", "--json").stdout) if each["coordinator_pid"] == pid]
    assert (report["residents"], report["running"], report["callers"]) == ([f"a session of {path}"], 1, 1)
    assert sorted(round(worker["busy_share"]) for worker in report["workers"]) == [0, 1]
    assert all(worker["memory"] > 10**7 for worker in report["workers"]) and report["latency"]["p99"] > 0
    pool.label(session, "[bold]adder")
    text = command("status", pid).stdout
    assert text.count("Pool ") == 1 and f"Pool {pid}:" in text and "[bold]adder" in text and "limited" not in text
    assert re.search(r"worker \d has been running Gate for [1-9]\d*\.\d s", text)
    assert "no pool 'absent' is running" in command("status", "absent").stderr


def test_status_names_a_queue_only_while_there_is_one(tmp_path):
    with gpupool.Pool(1, devices="cpu") as pool:
        table, gate, pid = pool.load(dict), Gate(tmp_path), pool_pids(pool)[0]
        pool.submit(gate)
        gate.arrived()
        calls = [gpupool.submit(table.get, 1) for _ in range(20)]
        assert "limited by the queue, behind other work" in " ".join(command("status", pid).stdout.split())
        gate.open()
        calls[-1].result()
        assert "limited" not in command("status", pid).stdout


def test_status_does_not_wait_for_a_frozen_pool_or_ask_it_about_another(served):
    with gpupool.shared(name := f"thawed-{os.getpid()}", devices="cpu") as other:
        pid = other.stats().coordinator_pid
        os.kill(pool_pids(served[0])[0], signal.SIGSTOP)
        assert "does not answer" in command("status").stderr
        for called in (name, pid):
            result = command("status", called)
            assert f"Shared pool {pid}: {name}" in result.stdout and not result.stderr


def test_a_private_pool_goes_by_its_program(served):
    stats = served[0].stats()
    assert f"Pool {stats.coordinator_pid}:" in command("status", "--", stats.name).stdout


def test_reload(served):
    pool, session, path = served
    pid = pool_pids(pool)[0]
    path.write_bytes(models.add(2))
    assert command("reload", pid).stdout.startswith(f"Reloaded pool {pid}")
    path.write_bytes(b"junk")
    refused = command("reload", pid)
    assert (refused.exit_code, "INVALID_PROTOBUF" in refused.stderr) == (1, True)
    assert session.run(None, {"x": [0]})[0] == 2
    assert "no pool 'absent' is running" in command("reload", "absent").stderr


def test_reload_of_one_resident(served):
    pool, session, path = served
    pids = pool_pids(pool)
    pool.label(session, "adder")
    path.write_bytes(models.add(2))
    assert command("reload", pids[0], "--resident", "adder").stdout.startswith("Reloaded adder in pool")
    assert (session.run(None, {"x": [0]})[0], pool_pids(pool)) == (2, pids)
    assert "no resident 'absent'" in command("reload", pids[0], "--resident", "absent").stderr


def test_the_prometheus_collector(served):
    pool, registry = served[0], CollectorRegistry()
    registry.register(PoolCollector(pool))
    value = registry.get_sample_value
    assert (value("gpupool_up"), value("gpupool_completed_total")) == (1, 1)
    assert value("gpupool_worker_memory_bytes", {"worker": "1", "device": "cpu"}) > 10**7
    assert value("gpupool_latency_seconds", {"quantile": "0.95"}) > 0
    pool.terminate()
    assert value("gpupool_up") == 0


def test_status_and_prometheus_show_what_is_loaded_and_count_the_reloads():
    def sample(metric, name):
        return registry.get_sample_value(f"gpupool_resident_{metric}", {"pool": "it", "resident": name})

    with gpupool.Pool(1, devices="cpu", unload_after=0.05) as pool:
        (registry := CollectorRegistry()).register(PoolCollector({"it": pool}))
        session, _table = pool.session(models.add(1), name="adder"), pool.load(dict)
        for _ in range(2):
            wait_until(lambda: sample("loaded", "adder") == 0)
            session.run(None, {"x": [0]})
        wait_until(lambda: sample("loaded", "adder") == 0)
        assert (sample("loaded", "dict"), sample("reload_seconds_count", "adder")) == (1, 2)
        text = command("status", pool_pids(pool)[0]).stdout
        assert f"adder is loaded in no worker; reloads: 2, in {sample('reload_seconds_sum', 'adder'):.2f} s" in text
        assert "dict is loaded" not in text

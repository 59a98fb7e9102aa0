"""What `stats()`, Prometheus and `ready()` say of a pool and of each resident."""

import os
import signal
import time
import uuid

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import gpupool
from gpupool.cli.advice import Watched, what_limits
from gpupool.coordinator.core.stats import Meter
from gpupool.prometheus import PoolCollector
from gpupool.protocol.stats import FUNCTIONS
from tests.support import models
from tests.support.processes import Gate, pool_pids, wait_until


class Model:
    def nap(self, seconds):
        time.sleep(seconds)

    def echo(self, value):
        return value

    def hold(self, gate):
        gate()

    def die(self):
        os._exit(1)

    @gpupool.batched(max_batch=8)
    def invert(self, items):
        return [1 / item for item in items]


@pytest.fixture
def one():
    with gpupool.Pool(1, devices="cpu", max_pending=4) as pool:
        yield pool


def test_each_resident_has_its_own_counts_and_times(one, tmp_path):
    slow, bulky = one.load(Model), one.load(Model)
    session = one.session(models.add(1), batching=gpupool.Batching(4), name="adder")
    assert list(one.stats().by_resident) == ["functions", "Model", "Model #2", "adder"]
    one.label(slow, "slow")
    one.label(bulky, "bulky")
    one.submit(gate := Gate(tmp_path))
    gate.arrived()
    naps = [gpupool.submit(slow.nap, 0.06) for _ in range(3)]
    wait_until(lambda: one.stats().queued == 3)
    gate.open()
    for future in naps:
        future.result()
    bulky.echo(np.ones(5_000_000))
    assert len(list(session.map([{"x": np.ones(1, "f4")}] * 8))) == 8
    one.map(abs, range(99))
    found = one.stats().by_resident
    assert {name: each.calls for name, each in found.items()} == {"functions": 100, "slow": 3, "bulky": 1, "adder": 8}
    assert (found["slow"].model_time.buckets[0.05], found["slow"].model_time.count) == (0, 3)
    assert (
        found["slow"].queue_time.seconds > 0.15 and found["slow"].copy_time.seconds < found["slow"].model_time.seconds
    )
    assert found["bulky"].copy_time.seconds > found["bulky"].model_time.seconds
    adder = found["adder"]
    assert (adder.queue_time.count, adder.mean_rows * adder.model_time.count) == (8, pytest.approx(8))
    assert max(adder.batch_sizes) == adder.max_batch == 4
    assert adder.copy_time.seconds > 0 and found["functions"].model_time.count == 100
    one.unload(bulky)
    assert "bulky" not in one.stats().by_resident


def test_errors_are_counted_by_kind_and_once_each(one, tmp_path):
    model, session, gate = one.load(Model), one.session(models.add(1), name="adder"), Gate(tmp_path)
    results = list(gpupool.imap(model.invert, [0, 1, 2, 0, 4, 5, 6, 7] * 2, return_exceptions=True))
    assert sum(isinstance(result, ZeroDivisionError) for result in results) == 4
    for call in (lambda: model.nap("long"), lambda: session.run(None, {}), model.die):
        with pytest.raises((TypeError, ValueError, gpupool.WorkerLost)):
            call()
    with pytest.raises(gpupool.TaskTimeout):
        gpupool.options(model.nap, timeout=0.05)(30)
    gpupool.submit(model.hold, gate)
    gate.arrived()
    waiting = [gpupool.submit(model.echo, n) for n in range(4)]
    with pytest.raises(gpupool.Overloaded):
        model.echo(4)
    assert waiting[0].cancel()
    stats = one.stats()
    own = stats.by_resident["Model"]
    assert own.errors == {"raised": 5, "lost": 1, "timeout": 1, "overloaded": 1, "cancelled": 1}
    assert (own.calls, own.queued, own.running) == (21, 3, 1)
    assert (stats.by_resident["adder"].errors, stats.workers[0].running) == ({"raised": 1}, "Model: hold")


def counted(queue, copies, model, rows=None, runs=10, queued=0, running=0, reloads=0):
    meter = Meter()
    meter.reloads.add(60, reloads)
    meter.queue.add(queue, runs), meter.copies.add(copies, runs), meter.model.add(model, runs)
    if rows:
        meter.batch_sizes[rows], meter.max_batch = runs, 32
    return meter.read(queued, running, [0])


def advice(own, other=None, name="own", seconds=100, busy=1.0):
    residents = {name: own, "other": other or counted(0, 0, 0)}
    return what_limits(name, own, Watched(seconds, 1, busy, residents))


@pytest.mark.parametrize(
    ("own", "other", "limit", "setting"),
    [
        (counted(0, 1, 9), 0, "the model", "graphs="),
        (counted(0, 1, 9, reloads=1), 0, "the model", "graphs="),
        (counted(0, 1, 9, reloads=2), 0, "reloads", "unload_after="),
        (counted(0, 9, 1), 0, "copies", "outputs"),
        (counted(50, 1, 9), 0, "small batches", "batching="),
        (counted(50, 1, 9, rows=2), 0, "small batches", "max_wait="),
        (counted(50, 1, 9, rows=16), 0, "the queue", "processes="),
        (counted(50, 1, 9, rows=32), 0, "the queue", "max_batch="),
        (counted(50, 1, 9, rows=2), 90, "the queue", "priority="),
    ],
)
def test_the_advice_names_the_limit_and_a_setting(own, other, limit, setting):
    line = advice(own, counted(0, 0, other))
    assert line.startswith(limit) and setting in line


@pytest.mark.parametrize(
    ("own", "limit"),
    [(counted(0, 1, 9), "the time"), (counted(0, 9, 1), "copies of"), (counted(50, 1, 9), "the queue")],
)
def test_plain_functions_get_no_advice_about_models(own, limit):
    line = advice(own, name=FUNCTIONS)
    assert line.startswith(limit) and "model" not in line and "batch" not in line


def test_there_is_no_advice_that_the_numbers_do_not_show():
    assert advice(counted(0, 1, 9, runs=1)) is None  # a first call
    assert advice(counted(50, 1, 9, rows=2), busy=0.1) is None  # max_wait
    assert advice(counted(0, 0, 0, runs=0, queued=5), busy=0) is None  # workers that are loading
    assert advice(counted(6e-5, 1e-5, 1e-6, runs=5000), seconds=0.5, busy=0.7) is None  # a lone caller's loop
    assert advice(counted(1e-5, 5e-5, 1e-6)) is None  # what any call costs
    idle = {"own": counted(0, 0, 0, runs=0)}
    assert what_limits("own", counted(50, 1, 9), Watched(0.5, 1, 0, idle)) is None  # a queue that is over


def test_calls_that_outlast_the_watching_count():
    waiting, running = counted(0, 0, 0, runs=0, queued=2), counted(0, 0, 0, runs=0, queued=2, running=1)
    assert "behind other work" in advice(waiting, running)
    assert "processes=" in advice(running)


def test_several_pools_are_exported_at_once(pool, one):
    one.label(model := one.load(Model), 'the "model"')
    model.invert(2), pool.apply(abs, (1,))
    together, apart = CollectorRegistry(auto_describe=True), CollectorRegistry(auto_describe=True)
    together.register(PoolCollector({"fast": pool, "slow": one}))
    text = generate_latest(together).decode()
    families = [family.name for family in text_string_to_metric_families(text)]
    assert len(families) == len(set(families)) > 15
    value, labels = together.get_sample_value, {"pool": "slow", "resident": 'the "model"'}
    assert value("gpupool_resident_calls_total", labels) == value("gpupool_completed_total", {"pool": "slow"}) == 1
    assert value("gpupool_resident_errors_total", {**labels, "kind": "raised"}) == 0
    assert value("gpupool_resident_batch_rows_bucket", {**labels, "le": "1.0"}) == 1
    for stage in ("queue", "copy", "model"):
        assert value(f"gpupool_resident_{stage}_seconds_bucket", {**labels, "le": "+Inf"}) == 1
    apart.register(PoolCollector(pool))
    apart.register(PoolCollector(one))
    assert apart.get_sample_value("gpupool_up") == apart.get_sample_value("gpupool_up", {"pool": "pool 2"}) == 1


def test_a_collector_starts_no_pool_and_ready_does(scripts):
    lines = scripts.run("""
        import os, psutil, gpupool
        from tests.support.processes import wait_until, wait_until_at_rest
        from gpupool.prometheus import PoolCollector
        from prometheus_client import REGISTRY
        REGISTRY.register(PoolCollector())
        up = lambda: REGISTRY.get_sample_value("gpupool_up")
        print(up(), psutil.Process().children())
        pool = gpupool.shared()
        pool.label(table := pool.load(dict, a=1), "table")
        print(up())
        os.kill(pool.stats().coordinator_pid, 9)
        wait_until(lambda: not up())
        wait_until_at_rest()
        print(up(), [child for child in psutil.Process().children() if child.status() != "zombie"])
        wait_until(pool.ready)
        print(up(), pool.stats().residents)
    """)
    assert lines == ["None []", "1", "0 []", "1 ['table']"]


def test_gpus_are_matched_by_uuid_and_read_by_another_process(driver, tmp_path, monkeypatch):
    rows = [f"GPU-{uuid.UUID(f'e{n}' * 16)}, {n}00, 8000, {use}" for n, use in ((5, "[N/A]"), (2, 40))]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    (tmp_path / "nvidia-smi").chmod(0o755)
    with gpupool.Pool(env=driver.env("2,5")) as pool:
        monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
        assert pool.stats().gpus == []
        monkeypatch.setenv("PATH", str(tmp_path))
        found = [(gpu.device, gpu.memory_used, gpu.utilization) for gpu in pool.stats().gpus]
        assert found == [("cuda:2", 200 << 20, 0.4), ("cuda:5", 500 << 20, None)]
        registry = CollectorRegistry()
        registry.register(PoolCollector({"a": pool}))
        assert (
            registry.get_sample_value("gpupool_gpu_memory_total_bytes", {"pool": "a", "device": "cuda:5"}) == 8000 << 20
        )


def test_ready_waits_behind_no_call_and_for_no_frozen_pool(tmp_path):
    gate, restart = Gate(tmp_path), Gate(tmp_path, "restart")
    restart.open()
    with gpupool.Pool(1, restart, devices="cpu") as pool:
        pool.submit(gate)
        (worker,) = gate.arrived()
        wait_until(pool.ready)  # while its only worker is held
        (tmp_path / "restart.open").unlink()
        os.kill(worker, signal.SIGKILL)
        restart.arrived(2)
        assert not pool.ready()
        restart.open()
        wait_until(pool.ready)
        os.kill(coordinator := pool_pids(pool)[0], signal.SIGSTOP)
        assert not pool.ready()
        os.kill(coordinator, signal.SIGCONT)
        wait_until(pool.ready)
    assert not pool.ready()


@pytest.mark.parametrize(("name", "error"), [(3, TypeError), ("", ValueError), ("a\nb", ValueError)])
def test_a_bad_name_is_refused(pool, name, error):
    with pytest.raises(error, match="name must be"):
        pool.session(models.add(1), name=name)

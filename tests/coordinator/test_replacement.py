"""Workers that are replaced on purpose, and the bound on the queue."""

import atexit
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import gpupool
from tests.support import models
from tests.support.processes import Gate, note, notes, pool_pids, wait_until, wait_until_at_rest, wait_until_gone


@pytest.mark.parametrize("way", ["apply_async", "map_async"])
def test_maxtasksperchild_holds_after_close(way, tmp_path, caplog):
    caplog.set_level(logging.INFO, "gpupool")
    pool = gpupool.Pool(1, lambda: atexit.register(note, tmp_path / "exits"), (), 2, devices="cpu")
    if way == "map_async":
        results = [pool.map_async(lambda _: os.getpid(), range(10))]
    else:
        results = [pool.apply_async(lambda: [os.getpid()]) for _ in range(10)]
    pool.close()
    pool.join()
    pids = [pid for result in results for pid in result.get(0)]
    assert (len(pids), len(set(pids)), len(notes(tmp_path / "exits"))) == (10, 5, 5)
    wait_until(lambda: "it has run its 2 tasks" in caplog.text)


def test_a_worker_over_max_memory_is_replaced_between_calls():
    class Hoarder(list):
        def __call__(self, item):
            self.append(bytes([1]) * 5_000_000)
            return item, len(self)

    with gpupool.Pool(1, devices="cpu", max_memory=100_000_000) as pool:
        results = list(gpupool.imap(pool.load(Hoarder), range(40)))
    assert [item for item, _ in results] == list(range(40))
    assert 5 < max(held for _, held in results) <= 20


def test_idle_workers_exit_and_a_call_brings_them_back():
    with gpupool.Pool(2, devices="cpu", idle_timeout=0.3) as pool:
        resident = pool.load(dict, a=1)
        pids = pool_pids(pool)[1:]
        wait_until(lambda: not pool.stats().workers)
        wait_until_gone(pids)
        assert not any(pool.stats().workers for _ in range(200))
        assert resident.get("a") == 1


def test_an_idle_pool_does_not_wake():
    with gpupool.Pool(1, devices="cpu", timeout=0.5) as pool:
        pool.apply(abs, [1])
        processes = [psutil.Process(pid) for pid in pool_pids(pool)]

        def switches():
            return [process.num_ctx_switches() for process in processes]

        wait_until(lambda: switches() == (time.sleep(1) or switches()))


def test_a_reload_drops_no_call_and_a_bad_one_keeps_the_old_model(tmp_path):
    path, stop = tmp_path / "model.onnx", []
    path.write_bytes(models.add(1))
    with gpupool.Pool(2, devices="cpu") as pool, ThreadPoolExecutor(3) as threads:
        session = pool.session(path)

        def load(answers):
            deadline = time.monotonic() + 120
            while not stop and time.monotonic() < deadline:
                answers.append(session.run(None, {"x": [0]})[0][0])
                time.sleep(0.002)
            return answers

        seen = [[], [], []]
        loads = [threads.submit(load, answers) for answers in seen]
        try:
            wait_until(lambda: all(seen))
            assert session.get_modelmeta().graph_name == "add"
            old = pool_pids(pool)[1:]
            path.write_bytes(models.add(2).replace(b"add", b"new"))
            pool.reload()
            assert (session.run(None, {"x": [0]})[0], session.get_modelmeta().graph_name) == (2, "new")
            wait_until_gone(old)
            path.write_bytes(b"junk")
            with pytest.raises(gpupool.StartupError, match="INVALID_PROTOBUF"):
                pool.reload()
            assert session.run(None, {"x": [0]})[0] == 2
            wait_until(lambda: all(2 in answers for answers in seen))
        finally:
            stop.append(True)
        for answers in (future.result() for future in loads):
            assert answers == sorted(answers) and set(answers) == {1, 2}
        wait_until(lambda: len(pool.stats().workers) == 2)


def test_a_reload_lets_a_running_call_finish(tmp_path):
    gate = Gate(tmp_path)
    with gpupool.Pool(1, devices="cpu") as pool:
        running, staged = pool.submit(gate, "old"), pool.submit(os.getpid)
        (old,) = gate.arrived()
        pool.reload()
        assert staged.result() != old
        gate.open()
        assert running.result() == "old"


def test_residents_that_hold_on_to_each_other_are_freed_when_both_are_unloaded():
    with gpupool.Pool(1, devices="cpu") as pool:
        first, second = pool.load(list), pool.load(list)
        gpupool.broadcast(first.append, second)
        gpupool.broadcast(second.append, first)
        pool.unload(first)
        assert list(pool.stats().by_resident)[1:] == ["list", "list #2"]  # a new worker would need both
        pool.unload(second)
        wait_until(lambda: not list(pool.stats().by_resident)[1:])


def test_the_first_worker_builds_a_resident_before_the_others_begin(tmp_path):
    log, cache = tmp_path / "log", tmp_path / "cache"

    def build():
        note(log, "found" if cache.exists() else "wrote")
        if not cache.exists():
            time.sleep(0.5)
            cache.touch()

    with gpupool.Pool(4, devices="cpu") as pool:
        handle = pool.load(build)
        cache.unlink()
        pool.reload()
        del handle
    assert notes(log) == ["wrote", "found", "found", "found"] * 2


def test_one_worker_builds_a_session_before_the_others(tmp_path):
    gate = Gate(tmp_path)

    class Held:
        def __array__(self, *_, **__):
            return gate(np.ones((1, 1), "f4"))

    model = models.model_bytes("g (float[N,L] x) => (float[N,L] y) { y = Neg(x) }")
    with ThreadPoolExecutor() as threads, gpupool.Pool(2, devices="cpu") as pool:
        loading = threads.submit(pool.session, model, warmup={"x": Held()})
        others = set(pool_pids(pool)) - set(gate.arrived())
        wait_until_at_rest(*others)
        assert len(notes(tmp_path / "gate.arrivals")) == 1
        gate.open()
        assert loading.result().run(None, {"x": [[2]]})[0] == -2


def test_single_calls_beyond_max_pending_are_refused_and_maps_wait(tmp_path):
    gate = Gate(tmp_path)
    with gpupool.Pool(1, devices="cpu", max_pending=2) as pool, gpupool.Pool(1, devices="cpu") as other:
        handle = pool.load(lambda: abs)
        futures = [pool.submit(gate, value) for value in range(3)]
        gate.arrived()
        with pytest.raises(gpupool.Overloaded, match="2 calls are already waiting"):
            pool.submit(abs, 1).result()
        with pytest.raises(gpupool.Overloaded):
            other.apply(handle, [1])
        mapped = pool.map_async(abs, range(100), 1)
        gate.open()
        assert ([future.result() for future in futures], mapped.get(), handle(-1)) == ([0, 1, 2], list(range(100)), 1)

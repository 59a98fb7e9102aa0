"""A resident that cannot be built again fails alone, and comes back when it can."""

import os
from contextlib import closing
from itertools import pairwise

import pytest
from prometheus_client import CollectorRegistry

import gpupool
from gpupool import StartupError
from gpupool.coordinator.core.state import SERVING
from gpupool.coordinator.core.supervisor import BUILD_ATTEMPTS
from gpupool.prometheus import PoolCollector
from gpupool.protocol import messages as m
from tests.cli.test_pools import command
from tests.coordinator.simulation import World
from tests.support.processes import kill_workers, pool_pids, wait_until
from tests.support.tables import Table, Wrapper


@pytest.fixture
def path(tmp_path):
    (tmp_path / "table").write_text("one")
    return tmp_path / "table"


@pytest.mark.parametrize(("way", "workers"), [("factory", 2), ("broadcast", 1), ("crash", 1)])
def test_a_resident_fails_alone_with_its_cause_and_a_reload_brings_it_back(path, way, workers, caplog):
    cause = "exited with status 9" if way == "crash" else "No such file"
    with gpupool.Pool(workers, devices="cpu") as pool:
        table = pool.load(Table, None if way == "broadcast" else path)
        if way == "broadcast":
            gpupool.broadcast(table.read, path)
        wrapper, other = pool.load(Wrapper, table), pool.load(list, [7])
        path.write_text("poison") if way == "crash" else path.unlink()
        kill_workers(pool)
        waiting = gpupool.submit(table.look_up)
        assert (other.copy(), pool.map(abs, [-1]), pool.load(dict, a=1).get("a")) == ([7], [1], 1)
        uses = [waiting.result, table.look_up, wrapper.look_up, lambda: pool.apply(Table.look_up, [table])]
        uses += [lambda: gpupool.broadcast(table.look_up), lambda: pool.reload(table)]
        for use in uses:
            with pytest.raises(StartupError, match=cause):
                use()
        stats = pool.stats()
        assert (list(stats.failed_residents), stats.lost_devices, pool.ready()) == (["Table"], [], False)
        assert cause in stats.failed_residents["Table"]
        wait_until(lambda: "serves without Table" in caplog.text)
        path.write_text("two")
        pool.reload(table)
        assert (table.look_up(), wrapper.look_up()) == ("two", "[two]")
        assert gpupool.broadcast(table.look_up) == ["two"] * workers
        assert (pool.stats().failed_residents, pool.ready()) == ({}, True)


def test_a_new_broadcast_mends_a_resident_whose_last_one_cannot_be_repeated(path):
    with gpupool.Pool(2, devices="cpu") as pool:
        table = pool.load(Table)
        gpupool.broadcast(table.read, path)
        newer = path.rename(path.with_name("newer"))
        kill_workers(pool)
        wait_until(lambda: pool.stats().failed_residents)
        with pytest.raises(FileNotFoundError, match="absent"):
            gpupool.broadcast(table.read, path.with_name("absent"))
        with pytest.raises(StartupError, match="No such file"):  # and no answer from before any broadcast
            table.look_up()
        assert gpupool.broadcast(table.read, newer) == ["one"] * 2
        assert (table.look_up(), pool.stats().failed_residents) == ("one", {})


def test_a_failure_is_shown_holds_no_reload_up_and_ends_by_itself(path):
    with gpupool.Pool(1, devices="cpu") as pool:
        table, registry = pool.load(Table, path), CollectorRegistry()
        registry.register(PoolCollector(pool))
        path.unlink()
        kill_workers(pool)
        wait_until(lambda: registry.get_sample_value("gpupool_failed_residents") == 1)
        assert "Table has failed: as it built Table" in command("status", pool_pids(pool)[0]).stdout
        pool.reload()
        worker = pool.apply(os.getpid)
        path.write_text("two")
        wait_until(pool.ready)
        assert (table.look_up(), pool.apply(os.getpid)) == ("two", worker)


def test_a_web_worker_can_start_while_one_of_its_models_has_failed(scripts, path):
    scripts.write(
        "models.py",
        """
        import pathlib, gpupool
        table = gpupool.preload(pathlib.Path.read_text, pathlib.Path("table"))
        other = gpupool.preload(list, [7])
        def look_up(): return table.upper()
        """,
    )
    source = """
        import logging, os, subprocess, sys, gpupool, models, pytest
        logging.disable()
        pool = gpupool.shared()
        if is_first := os.path.exists("table"):
            os.remove("table")
            pool.submit(os._exit, 1).exception()
        for use in (models.table.upper, lambda: pool.apply(models.look_up)):
            with pytest.raises(gpupool.StartupError, match="No such file"):
                use()
        print(models.other.copy(), pool.stats().coordinator_pid, flush=True)
        if is_first:
            subprocess.run([sys.executable, __file__], check=True)
        """
    first, later = scripts.run(source)
    assert first == later and first.startswith("[7]")


# On the core's pretend clock


def with_a_spoiled_resident(seats, **limits):
    world = World(seats, **limits)
    caller = world.core.owner
    (bad, _), (good, _) = world.load(caller), world.load(caller)
    world.settle(until=world.now)
    world.unbuildable.add(bad)
    return world, caller, bad, good


def outcomes(world, caller, *residents):
    items = [world.submit(caller, resident=resident).items[0] for resident in residents]
    world.settle(until=world.now + 2)
    return ["answered" if world.answers[item] == item else world.answers[item] for item in items]


def test_attempts_that_raise_cost_no_worker():
    world, caller, bad, good = with_a_spoiled_resident(1)
    with closing(world):
        next(iter(world.workers.values())).die()
        assert outcomes(world, caller, bad, good) == ["startup", "answered"]
        world.settle(until=world.now + 1000)
        assert world.spawned == 1 + BUILD_ATTEMPTS


def test_attempts_that_kill_their_workers_grow_rare():
    world, _, bad, _ = with_a_spoiled_resident(1)
    with closing(world):
        next(iter(world.workers.values())).die()
        world.settle(until=world.now + 2)
        moments = []
        while len(moments) < 8:
            world.now = world.wake_at
            world.step()
            (worker,) = world.workers.values()
            assert (type(worker.inbox[-1]), worker.inbox[-1].resident) == (m.Build, bad)
            moments.append(world.now)
            worker.die()
            world.settle(until=world.now + 2)
        pauses = [round(later - earlier) for earlier, later in pairwise(moments)]
        assert pauses == sorted(pauses) and pauses[0] < 30 < pauses[-2] == pauses[-1]


def test_while_another_worker_has_the_resident_it_serves_and_the_lost_seat_comes_back():
    world, caller, bad, good = with_a_spoiled_resident(2)
    with closing(world):
        next(iter(world.workers.values())).die()
        world.settle(until=world.now + 60)
        assert outcomes(world, caller, bad, good) == ["answered"] * 2
        assert [seat.lost is None for seat in world.core.supervisor.seats] == [False, True]
        world.unbuildable.clear()
        world.settle()
        assert [worker.state is SERVING for worker in world.core.workers.values()] == [True, True]
        assert not any(seat.lost for seat in world.core.supervisor.seats)


def test_once_no_worker_has_the_resident_the_others_get_every_seat():
    world, caller, bad, good = with_a_spoiled_resident(2)
    with closing(world):
        for worker in list(world.workers.values()):
            worker.die()
            world.settle(until=world.now + 60)
        assert outcomes(world, caller, bad, good) == ["startup", "answered"]
        assert [worker.state is SERVING for worker in world.core.workers.values()] == [True, True]


def test_a_call_that_wakes_the_pool_waits_for_a_new_attempt():
    world, caller, bad, good = with_a_spoiled_resident(1, idle_timeout=3.0)
    with closing(world):
        for expected in ("startup", "startup", "answered"):
            world.settle()
            assert not world.workers
            if expected == "answered":
                world.unbuildable.clear()
            assert outcomes(world, caller, bad, good) == [expected, "answered"]

"""However the owner or the coordinator ends, nothing is left."""

import os
import signal
import subprocess
import threading

import pytest

import gpupool
from tests.support.faults import fail
from tests.support.processes import Gate, libraries, notes, pool_pids, wait_until, wait_until_gone

OWNER = """
    import os, subprocess, time, numpy as np, gpupool
    from tests.support.faults import fail
    from tests.support.processes import note, pool_pids
    def work(array):
        note("pids", subprocess.Popen(["sleep", "100"]).pid)
        fail("hang")
    with gpupool.Pool(2, devices="cpu") as pool:
        if {forks} and os.fork() == 0:
            os.close(1), os.close(2), os.read(0, 1), os._exit(0)
        print(*pool_pids(pool), flush=True)
        pool.map(work, [np.ones(10**6)] * 9)
    """


def start_owner(scripts, forks=False):
    owner = scripts.start(OWNER.format(forks=forks), start_new_session=True, stdin=subprocess.PIPE)
    pids = [int(pid) for pid in owner.stdout.readline().split()]
    wait_until(lambda: len(notes(scripts.folder / "pids")) == 2)
    return owner, pids + [int(pid) for pid in notes(scripts.folder / "pids")]


def test_ctrl_c_gives_one_traceback_and_leaves_nothing(scripts):
    owner, pids = start_owner(scripts)
    os.killpg(owner.pid, signal.SIGINT)
    _, err = owner.communicate(timeout=30)
    assert err.count("Traceback") == 1 and err.endswith("KeyboardInterrupt\n")
    wait_until_gone(pids)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_owner_takes_everything_with_it_though_its_fork_lives(scripts, number):
    owner, pids = start_owner(scripts, forks=True)
    owner.send_signal(number)
    wait_until_gone(pids)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_coordinator_takes_everything_with_it(scripts, number):
    owner, pids = start_owner(scripts)
    os.kill(pids[0], number)
    wait_until_gone(pids)
    assert "PoolBroken: the pool has ended" in owner.communicate(timeout=30)[1]


def test_a_broken_pool_frees_its_shared_memory_though_the_owner_keeps_it(tmp_path):
    gate = Gate(tmp_path)
    pool = gpupool.Pool(1, devices="cpu")
    pool.apply(bytes, [10**6])
    future = pool.submit(gate, bytes(10**6))
    gate.arrived()
    assert "memfd:gpupool" in libraries("self")
    os.kill(pool_pids(pool)[0], signal.SIGKILL)
    for call in (future.result, pool.stats, lambda: pool.map(abs, [1]), lambda: pool.load(dict)):
        with pytest.raises(gpupool.PoolBroken):
            call()
    wait_until(lambda: "memfd:gpupool" not in libraries("self"))
    pool.terminate()


def test_a_call_made_before_the_coordinators_death_is_noticed_does_not_block(monkeypatch):
    with gpupool.Pool(1, devices="cpu") as pool:
        connection, sent = pool._link.connection(), threading.Event()
        end = connection.end
        monkeypatch.setattr(connection, "end", lambda failure: sent.wait(30) and end(failure))
        os.kill(pool_pids(pool)[0], signal.SIGKILL)
        wait_until(lambda: not connection._dealers.send(b"\x80"))
        future = pool.submit(abs, 1)
        sent.set()
        assert isinstance(future.exception(20), gpupool.PoolBroken)


def test_terminate_ends_a_pool_whose_coordinator_is_frozen():
    with gpupool.Pool(1, devices="cpu") as pool:
        pids = pool_pids(pool)
        os.kill(pids[0], signal.SIGSTOP)
        future = pool.submit(fail, "hang")
    assert isinstance(future.exception(0), gpupool.PoolBroken)
    wait_until_gone(pids)


def test_ctrl_c_during_start_up_leaves_nothing(scripts):
    source = """
        import gpupool, pathlib
        from tests.support.processes import Gate
        gpupool.Pool(1, Gate(pathlib.Path.cwd()), devices="cpu")
        """
    owner = scripts.start(source)
    pids = Gate(scripts.folder).arrived()
    owner.send_signal(signal.SIGINT)
    assert owner.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
    wait_until_gone(pids)


def test_a_script_that_never_closes_its_pool_exits_cleanly(scripts):
    source = """
        import atexit, gpupool
        from tests.support.processes import pool_pids
        pool = gpupool.Pool(1, atexit.register, [print, "worker exits"], devices="cpu")
        print(*pool_pids(pool), flush=True)
        """
    pids, last = scripts.run(source, env={"PYTHONWARNINGS": "error", "PYTHONDEVMODE": "1"})
    assert last == "worker exits"
    wait_until_gone([int(pid) for pid in pids.split()], timeout=0)


def test_a_file_that_a_worker_leaves_open_in_a_global_is_flushed(scripts):
    """It would not be if the worker took a short cut to its exit, such as `gc.freeze` or `os._exit`."""
    source = """
        import gpupool
        def start():
            global log
            log = open("log", "w")
        def work(text):
            log.write(text)
        with gpupool.Pool(1, start, devices="cpu") as pool:
            pool.map(work, "abc")
        print(open("log").read())
        """
    assert scripts.run(source) == ["abc"]


def test_workers_ignore_ctrl_c(tmp_path):
    with gpupool.Pool(1, devices="cpu") as pool:
        future = pool.submit(gate := Gate(tmp_path), "done")
        os.kill(*gate.arrived(), signal.SIGINT)
        gate.open()
        assert future.result() == "done"

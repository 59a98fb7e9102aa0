"""GPU assignment, against the emulated driver. None of this runs on a real GPU."""

import os
import signal

import pytest

import gpupool
from tests.support.processes import Gate, libraries, pool_pids, wait_until


def seen_by_workers(pool, folder, *names):
    gate, count = Gate(folder, os.urandom(4).hex()), len(pool.stats().workers)
    futures = [pool.submit(lambda: gate((gpupool.current_worker(), *map(os.getenv, names)))) for _ in range(count)]
    gate.arrived(count)
    gate.open()
    return [row[1:] for row in sorted((future.result() for future in futures), key=lambda row: row[0].index)]


@pytest.mark.parametrize(
    ("visible", "options", "entries"),
    [
        ("4,6", {}, ["4", "6"]),
        ("4,6", {"devices": [1]}, ["6"]),
        ("4,6", {"devices": "cuda", "processes": 3}, ["4", "6", "4"]),
        ("GPU-e3e3,MIG-GPU-11aa/1/0", {}, ["GPU-e3e3", "MIG-GPU-11aa/1/0"]),
        ("5,-1,6", {}, ["5"]),
        ("", {"processes": 1}, [""]),
        ("-1", {"processes": 1}, [""]),
    ],
)
def test_each_worker_sees_only_its_own_gpu(driver, tmp_path, visible, options, entries):
    with gpupool.Pool(env=driver.env(visible), **options) as pool:
        assert seen_by_workers(pool, tmp_path, "CUDA_VISIBLE_DEVICES") == [(entry,) for entry in entries]
        assert [w.device for w in pool.stats().workers] == [f"cuda:{e}" if e else "cpu" for e in entries]


@pytest.mark.parametrize(("visible", "count"), [("MIG-a, MIG-b,MIG-c", 3), ("MIG-a,MIG-b,-1,MIG-c", 2)])
def test_each_mig_slice_gets_a_worker_though_an_old_driver_shows_only_one(driver, visible, count):
    with gpupool.Pool(env=driver.env(visible, version=12040)) as pool:
        assert [w.device for w in pool.stats().workers] == ["cuda:MIG-a", "cuda:MIG-b", "cuda:MIG-c"][:count]


@pytest.mark.parametrize(
    ("visible", "settings", "options", "message"),
    [
        ("4,6", {}, {"devices": [2]}, "position 2, but the visible GPUs are at positions 0 to 1.*'4,6'"),
        ("", {}, {"devices": "cuda"}, "needs a GPU, but none is visible.*NO_DEVICE"),
        ("0", {"init_status": 803}, {}, r"SYSTEM_DRIVER_MISMATCH \(803\).*devices='cpu'"),
        ("0", {"init_status": -1}, {"startup_timeout": 0.5}, "did not answer within startup_timeout"),
    ],
)
def test_a_gpu_that_cannot_be_had_is_an_error(driver, visible, settings, options, message):
    with pytest.raises(gpupool.StartupError, match=message):
        gpupool.Pool(env=driver.env(visible, **settings), **options)


def test_only_a_throwaway_process_asks_the_driver(driver, scripts):
    lines = scripts.run(
        """
        import os, gpupool
        with gpupool.Pool() as pool:
            stats = pool.stats()
            print(*[worker.device for worker in stats.workers])
            print(os.getpid(), stats.coordinator_pid, *[worker.pid for worker in stats.workers])
        """,
        env=driver.env(None, gpus=3),
    )
    assert lines[0] == "cuda:0 cuda:1 cuda:2"
    (probe,) = driver.initialisers()
    assert str(probe) not in lines[1].split()


def test_a_cpu_pool_never_touches_the_driver(driver):
    with gpupool.Pool(1, devices="cpu", env=driver.env()) as pool:
        assert not any("libcuda" in libraries(pid) for pid in pool_pids(pool))
    assert driver.initialisers() == []


def test_a_replacement_has_the_same_index_and_gpu(driver, tmp_path):
    environment = dict(os.environ)
    with gpupool.Pool(env=driver.env("3,5,7")) as pool:
        victim = pool.stats().workers[1].pid
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: [w.state for w in pool.stats().workers if w.pid != victim] == ["idle"] * 3)
        assert seen_by_workers(pool, tmp_path, "CUDA_VISIBLE_DEVICES") == [("3",), ("5",), ("7",)]
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        ("", {}, "1 1 1"),
        ("1, threads=3", {"OMP_NUM_THREADS": "7"}, "1 3 3"),
        ("2", {"OMP_NUM_THREADS": "7"}, "2 1 7"),
        ("1, threads=3, env={'OMP_NUM_THREADS': '5'}", {}, "1 3 5"),
    ],
)
def test_thread_counts_follow_the_affinity_mask_and_the_user(scripts, arguments, env, expected):
    source = f"""
        import os, gpupool
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with gpupool.Pool({arguments + "," * bool(arguments)} devices="cpu") as pool:
            print(len(pool.stats().workers), *pool.map(os.getenv, ["ORT_INTRA_OP_NUM_THREADS", "OMP_NUM_THREADS"]))
        """
    assert scripts.run(source, env={"OMP_NUM_THREADS": None, **env}) == [expected]


OUTRANKING_OMP = ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"]


@pytest.mark.parametrize(
    ("arguments", "exported", "expected"),
    [
        ("1", {"OMP_NUM_THREADS": "1"}, "1 None None None"),
        ("1, env={'OMP_NUM_THREADS': '1'}", {}, "1 None None None"),
        ("1, threads=1", dict.fromkeys(OUTRANKING_OMP, "2"), "1 None None None"),
        ("1", {"OMP_NUM_THREADS": "2"} | dict.fromkeys(OUTRANKING_OMP, "1"), "1 1 1 1"),
    ],
)
def test_no_variable_outranks_omp_num_threads_but_the_users_own(scripts, arguments, exported, expected):
    source = f"""
        import ctypes, os, gpupool

        def threads_of_openblas():
            import numpy
            (path,) = {{line.split()[-1] for line in open("/proc/self/maps") if "openblas" in line}}
            return ctypes.CDLL(path).scipy_openblas_get_num_threads64_()

        with gpupool.Pool({arguments}, devices="cpu") as pool:
            print(pool.apply(threads_of_openblas), *pool.map(os.getenv, {OUTRANKING_OMP}))
        """
    assert scripts.run(source, env=dict.fromkeys(["OMP_NUM_THREADS", *OUTRANKING_OMP]) | exported) == [expected]


@pytest.mark.parametrize(("setting", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_says_otherwise(scripts, setting, expected):
    source = "import os, gpupool; print(gpupool.Pool(1, devices='cpu').apply(os.getenv, ['ORT_DISABLE_TELEMETRY']))"
    assert scripts.run(source, env={"ORT_DISABLE_TELEMETRY": setting, "CI": None}) == [expected]

"""Too few descriptors, threads or memory give an error that names the limit, and never abort or hang."""

import errno
import logging
from unittest import mock

import numpy as np

import gpupool
from gpupool.reentry import NO_THREAD
from tests.support import models
from tests.support.processes import wait_until

# Each attempt is a forked process's first call, with a little more room than the last, until three succeed.
SQUEEZE = """
    import os, resource, signal, threading, warnings, numpy as np, gpupool, psutil

    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # from Python 3.12, at each fork

    def leave_descriptors(free):
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        held = []
        try:
            while True:
                held.append(os.eventfd(0))
        except OSError:
            for fd in held[:free]:
                os.close(fd)

    def leave_address_space(steps):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (steps << 24) + (1 << 20), -1))

    def leave_threads(free):
        leave_address_space(0)  # for stacks, as root has no limit on threads
        try:
            while True:
                threading.Thread(target=threading.Event().wait).start()
        except RuntimeError:
            leave_address_space(free)

    with gpupool.Pool(1, devices="cpu") as pool:
        handle, statuses = pool.load(dict), []
        while statuses.count(0) < 3:
            if not (pid := os.fork()):
                signal.alarm(30)
                {limit}(len(statuses))
                try:
                    assert handle.get(0, np.ones(9999)).sum() == 9999
                except (OSError, MemoryError, gpupool.PoolBroken) as error:
                    print(error, flush=True)
                    os._exit(3)
                os._exit(0)
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            assert statuses[-1] in (0, 3), statuses
"""


def test_a_first_call_with_too_few_descriptors_names_the_limit(scripts):
    errors = scripts.run(SQUEEZE.format(limit="leave_descriptors"))
    assert len(errors) > 10 and all("open file; raise the limit with `ulimit -n`" in each for each in errors)


def test_a_first_call_with_no_room_for_threads_or_mappings_names_the_limit(scripts):
    errors = scripts.run(SQUEEZE.format(limit="leave_threads"))
    assert (
        NO_THREAD in errors[0] and "no room in memory" in errors[-1] and all("`ulimit -v`" in each for each in errors)
    )


def test_a_pool_that_lacks_descriptors_to_start_names_the_limit(scripts):
    source = """
        import os, resource, gpupool

        Pool, held = gpupool.Pool, []
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        try:
            while True:
                held.append(os.eventfd(0))
        except OSError:
            pass
        for free in (0, 2, 2, 4):
            for _ in range(free):
                os.close(held.pop())
            try:
                Pool(1, devices="cpu")
            except OSError as error:
                print("`ulimit -n`" in str(error))
    """
    assert scripts.run(source) == ["True"] * 4


def test_a_map_that_cannot_have_its_thread_raises_and_leaves_the_pool_joinable():
    with gpupool.Pool(1, devices="cpu") as pool:
        with mock.patch("_thread.start_new_thread", side_effect=RuntimeError("can't start new thread")):
            np.testing.assert_raises_regex(OSError, "ulimit -u", pool.imap, abs, [1])
        pool.close()
        pool.join()


def refuse_threads():
    refuse = mock.Mock(side_effect=OSError(errno.EAGAIN, NO_THREAD))
    mock.patch.multiple("gpupool.worker.pipeline", start_thread=refuse, _WORTH_ASSISTING=0).start()


def test_a_worker_that_cannot_have_an_assistant_does_all_itself(caplog):
    model = models.model_bytes("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    with gpupool.Pool(1, refuse_threads, devices="cpu") as pool, caplog.at_level(logging.WARNING):
        results = pool.session(model).map([{"x": np.float32([n])} for n in range(50)])
        assert [y[0] for (y,) in results] == [-n for n in range(50)]
        wait_until(lambda: NO_THREAD in caplog.text)
        assert pool.stats().restarts == 0

"""CPython's own tests of an executor, pointed at gpupool.Executor. Run it with unittest."""

import functools
import unittest

from test.test_concurrent_futures import executor, test_as_completed, test_wait

import gpupool
from tests.support.processes import wait_until


def import_the_tests():
    """Their functions are timed, so no call may have to import them first."""


class Ours:
    """The tests share one executor, which each leaves idle."""

    executor_type = staticmethod(functools.partial(gpupool.Executor, devices="cpu"))
    worker_count = 3

    def setUp(self):
        self.executor = shared_executor()

    def tearDown(self):
        wait_until(lambda: not ((stats := shared_executor().pool.stats()).queued or stats.running))


@functools.cache
def shared_executor():
    return Ours.executor_type(Ours.worker_count, initializer=import_the_tests)


class ExecutorTests(Ours, executor.ExecutorTest, unittest.TestCase):
    def test_shutdown_race_issue12456(self):
        self.executor = self.executor_type(self.worker_count)
        super().test_shutdown_race_issue12456()


class WaitTests(Ours, test_wait.WaitTests, unittest.TestCase):
    pass


class AsCompletedTests(Ours, test_as_completed.AsCompletedTests, unittest.TestCase):
    pass

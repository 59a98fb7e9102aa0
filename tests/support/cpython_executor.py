"""CPython's own tests of an executor, pointed at gpupool.Executor. Run it with unittest."""

import functools

from test.test_concurrent_futures import executor, test_as_completed, test_wait, util

import gpupool


class Ours(util.ExecutorMixin):
    executor_type = staticmethod(functools.partial(gpupool.Executor, devices="cpu"))
    worker_count = 3


class ExecutorTests(Ours, executor.ExecutorTest, util.BaseTestCase):
    pass


class WaitTests(Ours, test_wait.WaitTests, util.BaseTestCase):
    pass


class AsCompletedTests(Ours, test_as_completed.AsCompletedTests, util.BaseTestCase):
    pass

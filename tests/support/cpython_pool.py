"""CPython's own tests of multiprocessing.Pool, pointed at gpupool.Pool. Run it with unittest."""

import functools
import unittest

from test import _test_multiprocessing

import gpupool


class PoolTests(_test_multiprocessing._TestPool, unittest.TestCase):
    TYPE = "processes"
    Pool = staticmethod(functools.partial(gpupool.Pool, devices="cpu"))
    test_make_pool = test_resource_warning = None  # these two read private members

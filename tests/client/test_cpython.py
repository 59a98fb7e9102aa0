import importlib.util
import re
import sys

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("test._test_multiprocessing"), reason="this Python has no test suite")
def test_cpythons_pool_tests_pass(scripts):
    # In a process of their own, as importing them changes multiprocessing's global state.
    _, report = scripts.popen([sys.executable, "-m", "unittest", "tests.support.cpython_pool"]).communicate()
    assert report.endswith("\nOK\n"), report
    assert int(re.search(r"Ran (\d+) tests", report)[1]) >= 23

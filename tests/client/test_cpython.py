import importlib.util
import re
import sys

import pytest


@pytest.mark.parametrize(
    ("ours", "theirs", "count"), [("pool", "_test_multiprocessing", 23), ("executor", "test_concurrent_futures", 20)]
)
def test_cpythons_own_tests_pass(scripts, ours, theirs, count):
    if not importlib.util.find_spec(f"test.{theirs}"):
        pytest.skip("this Python has no test suite")
    # In a process of their own, as importing them changes multiprocessing's global state.
    _, report = scripts.popen([sys.executable, "-m", "unittest", f"tests.support.cpython_{ours}"]).communicate()
    assert report.endswith("\nOK\n"), report
    assert int(re.search(r"Ran (\d+) tests", report)[1]) >= count

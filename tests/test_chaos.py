import sys


def test_a_short_chaos_run_loses_and_leaks_nothing(scripts):
    options = "--calls 10000 --worker-kills 8 --caller-kills 2 --checkpoints 2 --callers 3 --workers 2 --heavy-blocks 1"
    process = scripts.popen([sys.executable, "-m", "benchmarks.chaos", *options.split()])
    out, err = process.communicate()
    assert process.returncode == 0, f"{out}\n{err}"

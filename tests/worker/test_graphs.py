"""Graph capture, on the CUDA provider over the emulated device. No real GPU."""

import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpupool
from gpupool.worker.onnx import graphs, staging
from gpupool.worker.onnx.engine import Engine
from tests.emulator import break_context
from tests.support import models
from tests.support.processes import note, notes, wait_until
from tests.support.wheels import RUNTIME, needs_cuda_graphs

pytestmark = [pytest.mark.gpu, needs_cuda_graphs]

CUDA = "CUDAExecutionProvider"
WARMUP = [{"x": [0]}] * graphs.SIGHTINGS
BRANCHES = "then_branch = t () => (float[N] a) { a = Neg(x) }, else_branch = e () => (float[N] b) { b = Abs(x) }"


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module, module_emulator):
    with gpupool.Pool(env=module_emulator.env()) as pool:
        yield pool


class Adder:
    """Calls a session that adds 1, each time with new data, and checks every answer."""

    def __init__(self, graphs=True, warm=()):
        self.engine = Engine(models.add(1), gpupool.SessionOptions(), {}, graphs)
        self.graphs, self.value = self.engine._graphs, 0
        for size in warm:
            self.engine.warm_up(["y"], {"x": np.zeros(size, "f4")})

    def __call__(self, *sizes, step=1, run_options=None):
        """A letter for each call: r if a replay answered it, and p if a plain run did."""
        ways = ""
        for size in sizes:
            self.value, before = (self.value + 5 * step) % 13, self.graphs.replays
            (y,) = self.engine.run(["y"], {"x": np.full(size, self.value, "f4")}, run_options)
            assert y.tolist() == [self.value + 1] * size
            ways += "r" if self.graphs.replays > before else "p"
        return ways

    def spoil(self):
        """Makes each graph read a buffer that no call fills."""
        for graph in self.graphs._graphs.values():
            graph.inputs["x"] = self.engine.to_device(np.zeros(graph.forms[0][0], "f4"))._value


@pytest.mark.parametrize("options", [{"graphs": True}, {"providers": [(CUDA, {"enable_cuda_graph": True})]}])
def test_each_call_gets_its_own_answer(pool, module_emulator, options):
    module_emulator.forget()
    graph = "g (float[N] x, float[1] k) => (float[N] y, float[N] z) { y = Mul(x, k) z = Neg(y) }"
    session, kept = pool.session(models.model_bytes(graph), **options), []
    for value in range(1, 9):
        for size in (3, 1, 2):
            kept.append((session.run(["z"], {"x": np.full(size, value, "f4"), "k": [size]})[0], value, size))
    assert all(z.tolist() == [-value * size] * size for z, value, size in kept)
    assert pool.apply(lambda: session._engine._graphs.replays) >= 3 * 3
    assert (len(module_emulator.events("end-capture")), module_emulator.errors()) == (3, [])
    assert len(module_emulator.events("launch-graph")) >= 3 * 3
    on_device = pool.apply(lambda: [session.run_on_device(["y"], {"x": [n], "k": [2]})[0] for n in range(5)])
    assert [y.item() for y in on_device] == [0, 2, 4, 6, 8]


def test_graphs_are_off_by_default_and_when_told_so(pool):
    for options in ({}, {"providers": [(CUDA, {"enable_cuda_graph": True})], "graphs": False}):
        session = pool.session(models.add(1), **options)
        assert session.run(None, {"x": [1]})[0] == 2
        assert pool.apply(lambda session: session._engine._graphs is None, [session])


def test_shapes_that_recur_are_captured_and_not_the_first_or_the_rare(pool):
    def work():
        add = Adder()
        for _ in range(graphs.SIGHTINGS):
            add(*range(2, graphs.LATEST_RUNS + 3))
        return add(*[1] * 6), len(add.graphs._graphs)

    assert pool.apply(work) == ("pppprr", 1)


def test_warming_up_captures_at_once_and_only_new_data_earns_trust(pool):
    def work():
        add = Adder(warm=[4])
        return add(4, 4, step=0), add(4, 4)

    assert pool.apply(work) == ("pp", "pr")


def test_a_graph_is_checked_again_after_the_first_other_shape_and_after_each_larger_one(pool):
    def work():
        add = Adder(warm=[4])
        return add(4, 4), add(2, 4, 4), add(3, 4), add(9, 4, 4), add(10, run_options=gpupool.RunOptions()) + add(4, 4)

    assert pool.apply(work) == ("pr", "ppr", "pr", "ppr", "ppr")


def test_a_run_that_failed_does_not_count_as_the_largest(pool):
    def work():
        add = Adder(warm=[4, 2])
        with pytest.raises(Exception, match="Unexpected input data type"):
            add.engine.run(["y"], {"x": np.ones(99)})
        return add(4, 4, 9, 4, 4)

    assert pool.apply(work) == "prppr"


@pytest.mark.parametrize(("before", "after"), [((), ()), ((4, 4), (2,)), ((4, 2, 4, 4), (9,))])
def test_a_wrong_replay_never_answers(pool, before, after):
    def work():
        add = Adder(warm=[4])
        add(*before)
        add.spoil()
        gpupool.context.worker.warnings.clear()
        add(*after)
        return add(4, 4, 4), list(gpupool.context.worker.warnings)

    ways, (warning,) = pool.apply(work)
    assert ways == "ppp" and warning.startswith("graph capture is off for one input shape")


@pytest.mark.parametrize(("bound", "value"), [("MOST_GRAPHS", 2), ("MOST_BYTES", 2 * 4 * (8 + 7))])
def test_graphs_are_bounded(pool, bound, value):
    def work():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(graphs, bound, value)
            add = Adder(warm=[8, 7, 6])
            return [add(8, 7, 6) for _ in range(5)][-1]

    assert pool.apply(work) == "rrp"


@pytest.mark.parametrize(("slow", "last"), [("run", "r"), ("run_with_iobinding", "p")])
def test_auto_keeps_a_graph_only_if_it_is_faster(pool, slow, last):
    def work():
        add = Adder("auto", warm=[4])
        method = getattr(add.engine.session, slow)
        setattr(add.engine.session, slow, lambda *args: time.sleep(0.3) or method(*args))
        return add(*[4] * (graphs.TIMINGS + 2))

    assert pool.apply(work) == "p" * graphs.TIMINGS + 2 * last


def test_another_thread_runs_plainly(pool):
    def work():
        add = Adder(warm=[4])
        with ThreadPoolExecutor(1) as other:
            return add(4, 4), other.submit(add, 4, 4).result()

    assert pool.apply(work) == ("pr", "pp")


@pytest.mark.parametrize(
    ("graph", "feed", "answer", "reason"),
    [
        (f"(float[N] x, bool c) => (float[N] y) {{ y = If(c) <{BRANCHES}> }}", {"c": True}, [-2], "control flow"),
        ("(float[1,1] x) => (float y) { n = Neg(x) y = Det(n) }", {"x": [[2]]}, -2, "ONNX Runtime refuses it"),
        ("(float[N] x) => (int64[1,M] y) { n = Neg(x) y = NonZero(n) }", {}, [[0]], "NonZero operator"),
        ("(float[N] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }", {"s": [1, 1]}, [[2]], "inputs on the CPU"),
        ("(float[N] x) => (int64[1] s, float[N] y) { y = Neg(x) s = Shape(x) }", {}, [1], "outputs on the CPU"),
    ],
)
def test_a_model_that_cannot_be_captured_runs_plainly_and_says_why(pool, caplog, graph, feed, answer, reason):
    session = pool.session(models.model_bytes(f"g {graph}"), graphs=True)
    assert [session.run(None, {"x": [2], **feed})[0].tolist() for _ in range(5)] == [answer] * 5
    assert session.get_providers()[0] == CUDA
    wait_until(lambda: any("graph capture is off" in text and reason in text for text in caplog.messages))


def test_a_bad_model_fails_with_its_own_error(pool):
    with pytest.raises(gpupool.StartupError, match="PROTOBUF"):
        pool.session(b"no model", graphs=True)


@pytest.mark.parametrize(
    ("key", "value", "is_refused_without_graphs"),
    [
        ("gpu_graph_id", "1", False),
        ("memory.enable_memory_arena_shrinkage", "cpu:0", False),
        ("disable_synchronize_execution_providers", "1", True),
    ],
)
def test_run_options_that_would_break_a_graph_or_skip_the_wait_are_refused(pool, key, value, is_refused_without_graphs):
    capturing, plain = pool.session(models.add(1), graphs=True), pool.session(models.add(1))
    options = gpupool.RunOptions()
    options.add_run_config_entry(key, value)

    def with_onnx_runtimes_own(method):
        import onnxruntime

        own = onnxruntime.RunOptions()
        assert [capturing.run(None, {"x": [n]}, own)[0] for n in range(2)] == [1, 2]
        own.add_run_config_entry(key, value)
        getattr(capturing, method)(None, {"x": [1]}, own)

    for session in [capturing, *[plain] * is_refused_without_graphs]:
        with pytest.raises(ValueError, match=f"{key} is refused"):
            session.run(None, {"x": [1]}, options)
    for method in ("run", "run_on_device"):
        with pytest.raises(ValueError, match=f"{key} is refused"):
            pool.apply(with_onnx_runtimes_own, [method])
    if not is_refused_without_graphs:
        assert plain.run(None, {"x": [1]}, options)[0] == 2


def fail_to_capture(how, log):
    import onnxruntime

    run_with_iobinding = onnxruntime.InferenceSession.run_with_iobinding

    def fail(session, *args):
        note(log, os.getpid())
        if how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "spoil":
            session.run = lambda *_: 1 / 0
        if how == "break":
            break_context(700)
            return run_with_iobinding(session, *args)
        raise RuntimeError("CUDA failure 901")

    onnxruntime.InferenceSession.run_with_iobinding = fail


@pytest.mark.parametrize(
    ("how", "warmup", "restarts"),
    [("raise", None, 0), ("crash", None, 1), ("crash", WARMUP, 1), ("break", WARMUP, 1), ("spoil", None, 1)],
)
def test_the_pool_goes_on_without_graphs_after_a_capture_has_failed(emulator, tmp_path, caplog, how, warmup, restarts):
    with gpupool.Pool(1, fail_to_capture, [how, tmp_path / "log"], env=emulator.env()) as pool:
        session = pool.session(models.add(1), graphs=True, warmup=warmup)
        assert [session.run(None, {"x": [n]})[0].item() for n in range(12)] == list(range(1, 13))
        assert (len(notes(tmp_path / "log")), pool.stats().restarts) == (1, restarts)
        wait_until(lambda: ("workers died while it captured" if restarts else "as it failed") in caplog.text)


def test_one_workers_death_in_a_capture_spares_the_others(emulator, tmp_path):
    with gpupool.Pool(2, fail_to_capture, ["crash", tmp_path / "log"], env=emulator.env("0,1")) as pool:
        session = pool.session(models.add(1), graphs=True)
        assert [session.run(None, {"x": [n]})[0].item() for n in range(20)] == list(range(1, 21))
        assert len(notes(tmp_path / "log")) == 1


def test_graphs_give_way_on_a_full_device_and_cost_no_call_or_worker(emulator, caplog):
    with gpupool.Pool(env=emulator.env()) as pool:
        session, size = pool.session(models.add(1), graphs=True), 1 << 20
        for n in range(8):
            assert (session.run(None, {"x": np.full(size, n, "f4")})[0] == n + 1).all()
            pool.apply(os.putenv, ["CUDA_EMU_MIB", "0"])  # the arena now has all that plain runs need
        assert (pool.stats().restarts, set(emulator.errors())) == (0, {2})
        wait_until(lambda: "graph capture is off, as a run found no memory" in caplog.text)


def test_freeing_a_session_gives_its_graphs_buffers_back_to_the_device(emulator):
    def free_bytes():
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        assert ctypes.CDLL(RUNTIME).cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0
        return free.value

    def work(size):
        add = Adder(warm=[size])
        ways, engine = add(size, size), add.engine
        del add
        assert (ways, engine.free()) == ("pr", True)
        return free_bytes()

    with gpupool.Pool(env=emulator.env()) as pool:
        assert pool.apply(work, [4]) == pool.apply(work, [1 << 20])


def test_a_cuda_replay_fills_page_locked_memory_and_device_outputs_end_replays(emulator):
    def work():
        add, size = Adder(), staging.SMALLEST // 4
        for n in range(8):
            (y,) = add.engine.run(["y"], {"x": np.full(size, n, "f4")}, uses_staging=True)
            assert (y == n + 1).all()
        seen = add.graphs.replays, staging.is_page_locked(y), add(size)
        add.engine.run_on_device(["y"], {"x": y})
        return *seen, add(size, size)

    with gpupool.Pool(env=emulator.env()) as pool:
        assert pool.apply(work) == (4, True, "r", "pp")
    assert emulator.errors() == []

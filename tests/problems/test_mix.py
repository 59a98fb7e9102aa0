"""Every trouble at once, in an order that a seed picks. With MIX_SEEDS=50 it tries that many seeds."""

import os
import random
import signal
from collections import Counter

import numpy as np
import onnxruntime
import pytest

import gpupool
from gpupool.worker.health import is_out_of_memory
from gpupool.worker.onnx import staging
from tests.support import models
from tests.support.wheels import HAS_CUDA_GRAPHS

pytestmark = pytest.mark.gpu

WIDTH = 8
WEIGHTS = ", ".join(str(value) for value in np.linspace(-1, 1, WIDTH * WIDTH).round(3))
# Split, Concat and MatMul use scratch memory, which a graph must not outlive.
NETWORK = f"""g (float[N,L,8] x, float[N,L,8] gain) => (float[N,L,8] y, float[N,L,8] z)
    <float[8,8] w = {{{WEIGHTS}}}, int64[2] widths = {{3, 5}}> {{
        product = Mul(x, gain)  left, right = Split<axis=2>(product, widths)  swapped = Concat<axis=2>(right, left)
        mixed = MatMul(swapped, w)  y = Tanh(mixed)  z = Sub(y, x) }}"""

LENGTHS = [5, 5, 5, 16, 16, 17, 17, 40, 2100]  # the last is long enough to be staged
BUCKET_OF_17 = 24
HUGE = (1, 150_000, WIDTH)  # which needs more than the device's arena has taken by then
FULL, KILL, FAULT = "a full device", "a killed worker", "error 700"
MIB = 256


def fewest_replays(sessions):
    graphs = [session._engine._graphs for session in sessions]  # a full device frees a session, with its graphs
    return min(each.replays if each else 0 for each in graphs)


class Mix:
    def __init__(self, seed, pool, emulator):
        self.choose, self.draw = random.Random(seed), np.random.default_rng(seed)
        self.pool, self.emulator = pool, emulator
        model = models.model_bytes(NETWORK)
        quiet = onnxruntime.SessionOptions()
        quiet.log_severity_level = 4  # or each bad call would print its error
        self.on_cpu = onnxruntime.InferenceSession(model, quiet, ["CPUExecutionProvider"])
        batchings = [None, gpupool.Batching(4, pad={"x": 0, "gain": 0})]
        self.sessions = [pool.session(model, quiet, batching=batching, graphs=True) for batching in batchings]
        self.seen = Counter()

    def good_feed(self, shape):
        return {name: self.draw.random(shape, "f4") for name in ("x", "gain")}

    def any_feed(self):
        feed = self.good_feed((self.choose.choice([1, 1, 2, 3]), self.choose.choice(LENGTHS), WIDTH))
        x, gain = feed.values()
        # An input is missing, has the wrong type, or has a shape that fails only once the run has begun.
        bad = [{"x": x}, {"x": x, "gain": gain.astype("f8")}, {"x": x, "gain": np.concatenate([gain, gain], axis=1)}]
        return self.choose.choice([feed] * 24 + bad)

    def check(self, feed, outcome, may_lack_memory):
        try:
            expected = self.on_cpu.run(None, feed)
        except Exception:
            assert isinstance(outcome, ValueError | gpupool.RemoteError), outcome
            self.seen["bad call"] += 1
            return
        if isinstance(outcome, Exception):
            assert may_lack_memory and is_out_of_memory(outcome), outcome
            self.seen["out of memory"] += 1
        else:
            np.testing.assert_allclose(outcome, expected, atol=1e-5, strict=True)
            self.seen["right answer"] += 1

    def take_turn(self, troubles):
        """Single calls and a map, with these troubles while they run."""
        feeds, mapped_feeds = [self.any_feed() for _ in range(40)], [self.any_feed() for _ in range(30)]
        if FULL in troubles:
            self.pool.apply(os.putenv, ["CUDA_EMU_MIB", "0"])  # as if another program had taken the rest
            for each in (feeds, mapped_feeds):
                each.insert(self.choose.randrange(len(each)), self.good_feed(HUGE))
        worker = self.pool.apply(os.getpid)
        futures = [gpupool.submit(self.choose.choice(self.sessions).run, None, feed) for feed in feeds]
        if FAULT in troubles:
            self.emulator.inject_fault()
        mapped = self.choose.choice(self.sessions).map(mapped_feeds, return_exceptions=True)
        self.seen["cancellation"] += sum(future.cancel() for future in self.choose.sample(futures, 8))
        kill_at = self.choose.randrange(10) if KILL in troubles else None
        for position, (feed, future) in enumerate(zip(feeds, futures, strict=True)):
            if position == kill_at:
                os.kill(worker, signal.SIGKILL)
            if not future.cancelled():
                self.check(feed, future.exception() or future.result(), FULL in troubles)
        for feed, outcome in zip(mapped_feeds, mapped, strict=True):
            self.check(feed, outcome, FULL in troubles)
        self.pool.apply(os.putenv, ["CUDA_EMU_MIB", str(MIB)])
        self.seen["replay"] += self.pool.apply(fewest_replays, [self.sessions])
        self.seen[FAULT] += 700 in self.emulator.errors()
        self.seen["staged input"] += any(
            copy.source == "page-locked" and copy.size >= staging.SMALLEST for copy in self.emulator.copies()
        )

    def call_alone(self):
        """With no others to merge with, a call is padded only to fill its bucket."""
        feed = self.good_feed((1, 17, WIDTH))
        self.emulator.forget()
        self.check(feed, self.sessions[1].run(None, feed), may_lack_memory=False)
        self.seen["bucket"] += any(copy.size == BUCKET_OF_17 * WIDTH * 4 for copy in self.emulator.copies())


@pytest.mark.parametrize("seed", range(int(os.environ.get("MIX_SEEDS", 2))))
def test_any_mix_of_shapes_and_troubles_gets_the_cpus_answers(emulator, seed):
    # A worker that is killed in a capture ends the pool's graphs, so the kills come after the other troubles' turns.
    early, late = [{FULL}, {FAULT}, set(), set()], [{KILL}, {FULL}, {FULL, KILL}, {FAULT}]
    for troubles in (early, late):
        random.Random(seed).shuffle(troubles)
    # With odd seeds, a copy lands when its simulated time has passed, and not only when somebody waits for it.
    timing = {"on_time": 1, "gb_per_s": 2} if seed % 2 else {}
    with gpupool.Pool(env=emulator.env(mib=MIB, kernel_us=100, **timing), retries=3) as pool:
        mix = Mix(seed, pool, emulator)
        # A calm start lets graphs earn trust, and the calm end shows that nothing stays broken.
        for troubles in [set(), set(), set(), *early, *late, set()]:
            mix.take_turn(troubles)
            mix.call_alone()
        stats = pool.stats()
        assert (stats.restarts, stats.batches.failed_checks, mix.sessions[1].why_unbatched()) == (4, 0, None)
    assert stats.batches.mean_rows > 1 and stats.batches.padding_share > 0
    ingredients = {"right answer", "bad call", "cancellation", "out of memory", "bucket", "staged input", FAULT}
    assert set(+mix.seen) == ingredients | ({"replay"} if HAS_CUDA_GRAPHS else set())

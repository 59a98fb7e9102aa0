import os
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minilm import MODEL, tokenize
from sentences import read_sentences
from voice import download_voice

import gpupool
from gpupool import Batching
from tests.support import models
from tests.support.memory import completed_at_rest
from tests.support.processes import Gate, note, notes, wait_until
from tests.support.properties import examples

GATHER = """g (int64[N,L] ids, float[1] scale) => (float[N,L] each, float[N] total) <float[4] table = {0, 1, 10, 100}> {
    found = Gather(table, ids) each = Mul(found, scale)
    axes = Constant<value_ints=[1]>() total = ReduceSum<keepdims=0>(each, axes) }"""
ONE = np.ones(1, "f4")


def feed(*rows, scale=1):
    return {"ids": np.array(rows), "scale": ONE * scale}


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module):
    with gpupool.Pool(1, devices="cpu") as pool:
        yield pool


@contextmanager
def held(pool, folder):
    """Keeps the one worker busy, so that the calls made meanwhile wait together."""
    gate = Gate(folder, os.urandom(4).hex())
    pool.submit(gate)
    gate.arrived()
    yield
    pool.stats()
    gate.open()


def together(pool, folder, method, calls):
    with held(pool, folder):
        futures = [gpupool.submit(method, *call) for call in calls]
    return [future.exception() or future.result() for future in futures]


def run_batch(session, *feeds):
    """In the session's worker."""
    return session._runs.answers([(None, each) for each in feeds])


def watched(pool, batching):
    """A session that is past its checks, and a function that gives the shapes that its model has seen since."""
    apart = gpupool.SessionOptions(logid=str(uuid.uuid4()))
    session = pool.session(models.model_bytes(GATHER), apart, batching=batching)

    def watch():
        run_batch(session, feed([1]), feed([2]))
        if batching.pad:
            run_batch(session, *[feed([1] * length) for length in range(1, 18)])  # which have every remainder
        run, session.seen = session._engine.session.run, []
        session._engine.session.run = lambda names, inputs, *_: (
            session.seen.append(inputs["ids"].shape) or run(names, inputs)
        )

    pool.apply(watch)
    return session, lambda: pool.apply(lambda: sorted(session.seen))


def test_one_bad_call_in_eight_fails_alone(pool, tmp_path):
    session, seen = watched(pool, Batching(shared=["scale"]))
    results = together(pool, tmp_path, session.run, [(None, feed([99 if n == 5 else n % 4])) for n in range(8)])
    assert "out of data bounds" in str(results.pop(5))
    assert [total.item() for _, total in results] == [0, 1, 10, 100, 0, 10, 100]
    assert (8, 1) in seen() and len(seen()) == 7


@pytest.mark.parametrize(("pad", "shapes"), [(None, [(2, 5), (2, 9)]), ({"ids": 0}, [(4, 9)])])
def test_lengths_are_grouped_and_padded_only_where_pad_says(pool, tmp_path, pad, shapes):
    session, seen = watched(pool, Batching(pad=pad, shared=["scale"]))
    results = together(pool, tmp_path, session.run, [(None, feed([2] * length)) for length in (5, 9, 5, 9)])
    assert [(each.shape, total.item()) for each, total in results] == [((1, 5), 50), ((1, 9), 90)] * 2
    assert seen() == shapes


def test_the_model_never_sees_more_than_max_batch(pool, tmp_path):
    session, seen = watched(pool, Batching(max_batch=8, shared=["scale"]))
    feeds = [feed(*[[n % 4] for n in range(rows)]) for rows in (5, 5, 20)]
    results = together(pool, tmp_path, session.run, [(None, each) for each in feeds])
    assert [total.tolist() for _, total in results] == [([0, 1, 10, 100] * 5)[:rows] for rows in (5, 5, 20)]
    assert [rows for rows, _ in seen()] == [4, 5, 5, 8, 8]


def test_calls_merge_only_if_shared_inputs_and_output_names_are_equal(pool, tmp_path):
    session, seen = watched(pool, Batching(shared=["scale"]))
    with held(pool, tmp_path):
        futures = [gpupool.submit(session.run, None, feed([1], scale=scale)) for scale in (2, 3, 2)]
        futures += [gpupool.submit(session.run, output_names=None, input_feed=feed([1], scale=3))]
        futures += [gpupool.submit(session.run, ["total"], feed([1], scale=2))]
        cancelled = gpupool.submit(session.run, None, feed([1], scale=2))
        assert cancelled.cancel()
    assert [future.result()[-1].item() for future in futures] == [2, 3, 2, 3, 2]
    assert seen() == [(1, 1), (2, 1), (2, 1)]


def test_a_list_is_batched_by_length_in_the_sessions_own_worker_too(pool):
    session, seen = watched(pool, Batching(max_batch=4, pad={"ids": 0}, shared=["scale"]))
    lengths = [5, 90, 6, 91] * 3

    def run():
        list(session.map([feed([1])]))  # it reads ahead only once it knows how large the results are
        results = list(session.map([feed([2] * length) for length in lengths]))
        return [(each.shape[1], total.item(), each.base) for each, total in results]

    assert pool.apply(run) == [(length, 10 * length, None) for length in lengths]
    assert {shape for shape in seen() if shape[0] > 1} == {(4, 6), (2, 6), (4, 91), (2, 91)}


def test_feeds_of_one_shape_in_a_list_stay_apart_by_shared_input(pool):
    session = pool.session(models.model_bytes(GATHER), batching=Batching(shared=["scale"]))
    feeds = [feed([1], scale=scale) for scale in (2, 3) * 3]
    assert pool.apply(lambda: [total.item() for _, total in session.map(feeds)]) == [2, 3] * 3
    assert pool.apply(lambda: session.merger.refusal) is None


def test_a_feed_of_another_dtype_in_a_list_does_not_break_up_the_batch(pool):
    model = models.model_bytes("g (int64[N,L] ids) => (int64[N,L] each) { each = Add(ids, ids) }")
    session = pool.session(model, batching=Batching())
    feeds = [{"ids": np.array([[n]], "i4" if n == 3 else "i8")} for n in range(6)]

    def run():
        list(session.map(feeds[:2]))  # its check
        with mock.patch.object(session._engine, "session", wraps=session._engine.session) as watched:
            results = list(session.map(feeds, return_exceptions=True))
        return "int32" in str(results.pop(3)), [each.item() for (each,) in results], watched.run.call_count

    assert pool.apply(run) == (True, [0, 2, 4, 8, 10], 2)


def test_results_that_turn_out_large_are_not_all_made_ahead_of_their_turn(pool):
    session, _ = watched(pool, Batching(max_batch=4, shared=["scale"]))

    def rows_run_for_the_first_twenty():
        with mock.patch("gpupool.batching.packing.HELD_BYTES", 10_000):
            list(session.map([feed([1])]))
            session.seen.clear()
            list(islice(session.map([feed([1] * (500 + n % 20)) for n in range(80)]), 20))
        return sum(rows for rows, _ in session.seen)

    assert 20 < pool.apply(rows_run_for_the_first_twenty) < 35


@st.composite
def calls(draw):
    rows, length = draw(st.integers(0, 7)), draw(st.integers(0, 4))
    ids = np.array(draw(st.lists(st.integers(0, 3), min_size=rows * length, max_size=rows * length)), "i8")
    ids = ids.reshape(rows, length)
    ids = draw(st.sampled_from([ids] * 6 + [ids + 50, ids.astype("f4"), ids.ravel(), ids.astype(">i8"), ids.tolist()]))
    inputs = {"ids": ids, "scale": ONE * draw(st.integers(1, 2))}
    inputs = draw(st.sampled_from([inputs] * 8 + [{"ids": ids}, {**inputs, "extra": ONE}]))
    return draw(st.sampled_from([None, None, ["total"], ["total", "each"], ["absent"]])), inputs


def test_any_mix_of_calls_gets_its_unbatched_answers(pool, tmp_path):
    plain = pool.session(models.model_bytes(GATHER))
    merged = pool.session(models.model_bytes(GATHER), batching=Batching(4, pad={"ids": 0}, shared=["scale"]))

    def summary(result):
        return type(result) if isinstance(result, Exception) else [(a.dtype, a.shape, a.tolist()) for a in result]

    def map_in_worker(session, names, feeds):
        return [str(summary(result)) for result in session.map(feeds, names, return_exceptions=True)]

    @examples(40)
    @given(st.lists(calls(), min_size=2, max_size=14))
    def check(mix):
        expected, got = (together(pool, tmp_path, session.run, mix) for session in (plain, merged))
        assert list(map(summary, got)) == list(map(summary, expected))
        names, feeds = mix[0][0], [inputs for _, inputs in mix]
        expected, got = (pool.apply(map_in_worker, (session, names, feeds)) for session in (plain, merged))
        assert got == expected

    check()
    assert pool.apply(lambda: (merged.merger.refusal, bool(merged.merger.verdict.used))) == (None, True)


@pytest.mark.parametrize(("max_batch", "rows"), [(4, range(10)), (1, range(3)), (4, [1, 1, 1, 1, 9])])
def test_a_call_that_cannot_be_split_safely_runs_whole(pool, max_batch, rows):
    graph = "g (float[N,1] x) => (float[N,1] y) { a = Constant<value_ints=[0]>() m = ReduceMean(x, a) y = Sub(x, m) }"
    session, x = pool.session(models.model_bytes(graph), batching=Batching(max_batch)), np.array(rows, "f4")[:, None]
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x - x.mean(), atol=1e-6)


def test_padding_that_only_shows_when_there_is_much_of_it_is_caught(pool, tmp_path):
    graph = """g (float[N,L] x) => (float[N,1] y) { a = Constant<value_ints=[1]>()
        e = Exp(x) s = ReduceSum(e, a) t = ReduceSum(x, a) y = Div(s, t) }"""
    session = pool.session(models.model_bytes(graph), batching=Batching(pad={"x": 0}))
    for lengths in ((16_000, 15_990), (30, 2)):
        results = together(pool, tmp_path, session.run, [(None, {"x": np.ones((1, n), "f4")}) for n in lengths])
        assert [y.item() for (y,) in results] == pytest.approx([np.e] * 2, rel=1e-4)
    assert "padded row did not match" in str(pool.apply(lambda: session.merger.verdict.refuted))


def test_a_model_that_fails_only_as_a_batch_runs_singly(pool, tmp_path, caplog):
    graph = """g (float[N,2] x) => (float[N,2] y) { s = Shape(x) k = Constant<value_ints=[1,2]>()
        t = Min(s, k) r = Reshape(x, t) y = Add(x, r) }"""
    session = pool.session(models.model_bytes(graph), batching=Batching())
    results = together(pool, tmp_path, session.run, [(None, {"x": np.full((1, 2), n, "f4")}) for n in range(3)])
    assert [y[0, 0] for (y,) in results] == [0, 2, 4]
    wait_until(lambda: "calls that ran alone failed as a batch" in caplog.text)


def test_calls_made_with_different_globals_do_not_share_a_batch(scripts):
    source = """
        import pathlib, gpupool
        from tests.support.processes import Gate
        class Item:
            def scale(self): return SCALE
        class Model:
            @gpupool.batched
            def run(self, items): return [item.scale() for item in items]
        with gpupool.Pool(1, devices="cpu") as pool:
            model, futures = pool.load(Model), []
            pool.submit(gate := Gate(pathlib.Path.cwd()))
            gate.arrived()
            for SCALE in (1, 2, 3):
                futures.append(gpupool.submit(model.run, Item()))
            print(pool.stats().queued)
            gate.open()
            print([future.result() for future in futures])
        """
    assert scripts.run(source) == ["3", "[1, 2, 3]"]


def test_processes_whose_large_globals_differ_do_not_share_a_batch(scripts):
    source = """
        import os, numpy as np, gpupool
        class Item:
            def scale(self): return TABLE[0]
        class Model:
            @gpupool.batched(max_batch=2, max_wait=10)
            def run(self, items): return [item.scale() for item in items]
        with gpupool.Pool(1, devices="cpu") as pool:
            model = pool.load(Model)
            for n in (1, 2):
                if not os.fork():
                    TABLE = np.full(5000, n)
                    os._exit(int(model.run(Item())))
            print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)))
        """
    assert scripts.run(source) == ["[1, 2]"]


def test_a_shared_input_may_be_optional(pool):
    model = models.model_bytes("g (float[N] x, optional(float[2]) k) => (float[N] y) { y = Neg(x) }")
    session = pool.session(model, batching=Batching(shared=["k"]))
    assert session.run(None, {"x": np.ones(1, "f4")})[0].tolist() == [-1]


def test_a_batched_map_bounds_the_results_that_it_holds(pool):
    class Inflater:
        @gpupool.batched(max_batch=4)
        def __call__(self, items):
            return [np.zeros(8_000_000, "u1") for _ in items]

    before, results = pool.stats().completed, gpupool.imap(pool.load(Inflater), range(1000))
    next(results)
    assert completed_at_rest(pool) - before < 45
    results.close()


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (GATHER, {}, r"input 'scale' .* has no batch axis.*shared=\['scale'\]"),
        ("g (float[N] x) => (float y) { y = ReduceSum<keepdims=0>(x) }", {}, "output 'y' mixes the rows"),
        (download_voice, {"shared": ["scales"]}, "output 'output' is random"),
        (lambda: MODEL.replace("model.onnx", "model_quantized.onnx"), {}, "dynamically quantised"),
    ],
    ids=range(4),
)
def test_a_model_that_cannot_be_batched_runs_singly_and_says_why(pool, caplog, model, options, reason):
    model = model() if callable(model) else models.model_bytes(model)
    assert re.search(reason, pool.session(model, batching=Batching(**options)).why_unbatched())
    wait_until(lambda: re.search(f"will run singly, as .*{reason}", caplog.text))


@pytest.mark.parametrize(
    ("options", "mistake"),
    [
        ({"pad": {"id": 0}}, "pad names 'id', but the model's inputs are"),
        ({"pad": {"ids": 0.5}}, "pad cannot fill 'ids' with 0.5"),
        ({"pad": {"scale": 0}}, "input 'scale' .* has no dimension of varying size to pad"),
        ({"shared": ["ids", "scale"]}, "at least one input must not be shared"),
    ],
)
def test_an_option_that_does_not_fit_the_model_raises(pool, options, mistake):
    with pytest.raises(gpupool.StartupError, match=mistake):
        pool.session(models.model_bytes(GATHER), batching=Batching(**options))


@pytest.mark.parametrize(
    "options", [{"max_batch": 0}, {"max_wait": -1}, {"max_wait": 1e9}, {"pad": 0}, {"shared": "x"}]
)
def test_a_wrong_batching_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Batching(**options)


def test_ragged_minilm_requests_are_batched_by_length():
    feeds = [tokenize([sentence]) for sentence in read_sentences(400)]
    with gpupool.Pool(1, devices="cpu") as pool:
        session = pool.session(MODEL, batching=Batching(pad=dict.fromkeys(feeds[0], 0)))
        outputs = list(session.map(feeds))
        batches = pool.stats().batches
        for each, (hidden,) in list(zip(feeds, outputs, strict=True))[::20]:
            np.testing.assert_allclose(hidden, session.run(None, each)[0], atol=1e-4)
        assert pool.apply(lambda: session.merger.refusal) is None
    assert batches.mean_rows > 4 and max(batches.sizes) <= 32 and 0 < batches.padding_share < 0.25


def test_whispers_encoder(pool, tmp_path):
    session = pool.session("hf://Xenova/whisper-tiny/onnx/encoder_model.onnx", batching=Batching(2))
    random = np.random.default_rng(0)
    mix = [(["last_hidden_state"], {"input_features": random.random((1, 80, 3000), "f4")}) for _ in range(2)]
    before = pool.stats().batches.sizes.get(2, 0)
    results = together(pool, tmp_path, session.run, mix)
    np.testing.assert_allclose(results[1][0], session.run(*mix[1])[0], atol=2e-3)
    assert (pool.stats().batches.sizes[2] - before, pool.apply(lambda: session.merger.refusal)) == (1, None)
    pool.unload(session)


class Words:
    def __init__(self, log=None):
        self.log = log

    @gpupool.batched(max_batch=8, length=len)
    def shout(self, words):
        if self.log:
            note(self.log, " ".join(map(str, words)))
        if "crash" in words:
            os._exit(1)
        if "hang" in words:
            time.sleep(100)
        if "gpu" in words:
            raise RuntimeError("CUDA failure 700")
        return [word.upper() for word in words if word != "drop"]

    @gpupool.batched
    def __call__(self, items):
        return [(item, len(items), os.getpid()) for item in items]

    @gpupool.batched(max_batch=4, max_wait=30)
    def patient(self, items):
        return [len(items)] * len(items)

    @gpupool.batched(max_wait=0.2)
    def brief(self, items):
        return [len(items)] * len(items)


@pytest.mark.parametrize(
    ("word", "kind", "message"),
    [
        ("drop", ValueError, "returned 0 results for 1 items"),
        ("crash", gpupool.WorkerLost, "exited with status 1"),
        ("hang", gpupool.TaskTimeout, "timeout"),
        ("gpu", RuntimeError, "CUDA failure 700"),
        (7, AttributeError, "int"),
    ],
)
def test_one_bad_item_of_a_method_fails_alone_even_if_it_kills_its_worker(pool, tmp_path, word, kind, message):
    words = pool.load(Words, tmp_path / "log")
    items = ["a", "bb", word, "ccc", "dddd", "e"]
    shout = gpupool.options(words.shout, timeout=2 if word == "hang" else None)
    results = together(pool, tmp_path, shout, [(item,) for item in items])
    error = results.pop(2)
    assert (type(error), message in str(error), results) == (kind, True, ["A", "BB", "CCC", "DDDD", "E"])
    assert max(len(line.split()) for line in notes(tmp_path / "log")) >= 5
    pool.unload(words)


def test_a_batched_method_takes_one_item_everywhere(pool):
    words = pool.load(Words)
    assert Words().shout("a") == pool.apply(lambda: words.shout("a")) == words.shout("a") == "A"
    results = list(gpupool.imap(words, [np.full(5000, n) for n in range(300)]))
    assert [item[0] for item, _, _ in results] == list(range(300))
    assert max(size for _, size, _ in results) > 8


def test_calls_from_threads_and_other_pools_merge_and_max_wait_holds_no_other_call(pool):
    words = pool.load(Words)
    with gpupool.Pool(2, devices="cpu") as others, ThreadPoolExecutor(1) as threads:
        futures = [others.submit(words.patient, 1), others.submit(words.patient, 1), threads.submit(words.patient, 1)]
        wait_until(lambda: pool.stats().queued == 3)
        assert words.brief(1) == 1
        assert [words.patient(1), *(future.result() for future in futures)] == [4] * 4

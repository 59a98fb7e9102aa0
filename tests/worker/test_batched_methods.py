"""What `@batched` takes and refuses, its `length`, and batches that fail for their size."""

import sys

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

import gpupool
from gpupool.batching.packing import RowLimit
from gpupool.prometheus import PoolCollector
from tests.support import models
from tests.support.processes import wait_until
from tests.worker.test_batching import held


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module):
    with gpupool.Pool(1, devices="cpu") as pool:
        yield pool


# Generators


def steps(self, prompts):
    yield prompts


async def awaited_steps(self, prompts):
    yield prompts


@pytest.mark.parametrize("method", [steps, awaited_steps])
def test_a_generator_is_refused_at_its_definition_with_the_way_to_stream(method):
    with pytest.raises(TypeError, match=r"is a generator.*Generating step by step"):
        gpupool.batched(method)


def test_a_method_may_return_a_generator_expression_but_not_another_methods_steps():
    class Model:
        doubled = gpupool.batched(lambda self, items: (2 * item for item in items))
        hidden = gpupool.batched(lambda self, items: steps(self, items))

    assert Model().doubled(4) == 8
    with pytest.raises(TypeError, match="not a generator"):
        Model().hidden("a")


class Speller:
    @gpupool.batched
    def spell(self, words):
        return [(letter for letter in word) for word in words]

    @gpupool.batched
    def itself(self, items):
        return [self] * len(items)


def test_a_result_that_stays_in_the_worker_is_the_same_whether_or_not_others_wait(pool, tmp_path):
    speller = pool.load(Speller)
    with gpupool.pinned(speller) as mine, gpupool.pinned(speller) as yours:
        with held(pool, tmp_path):
            streams = [gpupool.submit(mine.spell, "ab"), gpupool.submit(yours.spell, "cd")]
            selves = [gpupool.submit(speller.itself, n) for n in range(2)]
        assert ["".join(each.result()) for each in streams] == ["ab", "cd"]
    assert [repr(each.result()) for each in selves] == [repr(speller)] * 2
    assert ["".join(letters) for letters in gpupool.imap(pool.load(Speller).spell, ["ab", "cd"] * 32)] == [
        "ab",
        "cd",
    ] * 32


# Keywords


class Scaler:
    @gpupool.batched
    def scale(self, items, by=1, plus=0):
        return [(item * (by() if callable(by) else by) + plus, len(items)) for item in items]


def test_calls_merge_where_their_keywords_are_equal(pool, tmp_path):
    keywords = [{}, {"by": 2, "plus": 1}, {"by": 3}, {"plus": 1, "by": 2}, {}, {"by": 3.0}, {"by": 2, "plus": 1}]
    keywords += [{"by": lambda: 5}, {"by": lambda: 6}, {"by": np.array(7)}, {"by": np.array(7)}, {"by": np.array(8)}]
    scaler = pool.load(Scaler)
    with held(pool, tmp_path):
        futures = [gpupool.submit(scaler.scale, 10, **each) for each in keywords]
    values, sizes = zip(*(future.result() for future in futures), strict=True)
    assert values == (10, 21, 30, 21, 10, 30, 21, 50, 60, 70, 70, 80)
    assert sizes == (2, 3, 1, 3, 2, 1, 3, 1, 1, 2, 2, 1)
    assert Scaler().scale(10, by=2) == pool.apply(lambda: scaler.scale(10, by=2)) == (20, 1)


@pytest.mark.parametrize(
    ("args", "keywords", "mistake"),
    [((1, 2), {}, "is @batched"), ((), {"items": 1}, "is @batched"), ((1,), {"times": 2}, "keyword argument 'times'")],
)
def test_wrong_arguments_are_named(pool, tmp_path, args, keywords, mistake):
    scaler = pool.load(Scaler)
    with held(pool, tmp_path):
        futures = [gpupool.submit(scaler.scale, *args, **keywords) for _ in range(2)]
    for future in futures:
        with pytest.raises(TypeError, match=mistake):
            future.result()


# Lengths


def test_a_length_that_raises_is_logged_once_and_calls_still_merge(pool, caplog):
    class Model:
        @gpupool.batched(max_batch=8, length=lambda text: len(text.tokens))
        def sizes(self, texts):
            return [len(texts)] * len(texts)

    assert max(gpupool.imap(pool.load(Model).sizes, ["a"] * 64)) == 8
    (record,) = caplog.records
    assert "length" in record.message and "has no attribute 'tokens'" in record.message


WORKERS_MODULE = """
import re, threading, gpupool, workers_library

WORD, LOCK = re.compile(r"\\w+"), threading.Lock()

def split(text): return WORD.findall(text)
def named(text): return len(split(text))
def with_library(text): return workers_library.count(text)
def with_lock(text): return LOCK and len(text)

class Model:
    @gpupool.batched(max_batch=4, length={length})
    def longest(self, texts):
        return [max(map(len, texts))] * len(texts)
"""


@pytest.mark.parametrize(
    ("length", "lacks"),
    [
        ("named", None),
        ("lambda text: named(text)", None),
        ("workers_library.count", None),
        ("with_library", "workers_library"),
        ("with_lock", "workers_module"),
    ],
)
def test_a_caller_imports_nothing_for_a_length(tmp_path, monkeypatch, caplog, length, lacks):
    (tmp_path / "workers_module.py").write_text(WORKERS_MODULE.format(length=length))
    (tmp_path / "workers_library.py").write_text("def count(text): return len(text)")
    monkeypatch.syspath_prepend(tmp_path)
    with gpupool.Pool(1, devices="cpu") as pool:
        model = pool.load("workers_module:Model")
        with held(pool, tmp_path):
            futures = [gpupool.submit(model.longest, text) for text in ("a", "a " * 99, "b", "b " * 99)]
        assert [future.result() for future in futures] == ([198] * 4 if lacks else [1, 198, 1, 198])
    assert not sys.modules.keys() & {"workers_module", "workers_library"}
    assert [f"it needs {lacks}" in record.message for record in caplog.records] == [True] * bool(lacks)


# Batches that fail for their size


class Cramped:
    def __init__(self, room):
        self.room, self.failures = room, 0

    def set_room(self, room):
        self.room = room

    @gpupool.batched(max_batch=16)
    def size(self, items):
        if len(items) > self.room or "bad" in items:
            self.failures += 1
            raise MemoryError("no room for this batch")
        return [len(items)] * len(items)


@pytest.mark.parametrize("room", [1, 5])
def test_batches_that_fail_for_their_size_are_logged_once_counted_and_made_smaller(pool, caplog, room):
    model, before = pool.load(Cramped, room), pool.stats()
    assert max(gpupool.imap(model.size, range(2000))) <= room
    stats = pool.stats()
    assert model.failures < 60 and stats.batches.too_large > before.batches.too_large and stats.failed == before.failed
    (registry := CollectorRegistry()).register(PoolCollector({"a": pool}))
    assert registry.get_sample_value("gpupool_batches_too_large_total", {"pool": "a"}) == stats.batches.too_large
    wait_until(lambda: caplog.records)
    messages = [record.message for record in caplog.records]
    assert len(messages) == len(set(messages)) <= 2 and "MemoryError: no room for this batch" in messages[0]


def test_batches_grow_again_once_there_is_room(pool):
    model = pool.load(Cramped, 2)
    assert max(gpupool.imap(model.size, range(32))) <= 2
    model.set_room(16)
    assert max(gpupool.imap(model.size, range(2000))) == 16


def test_a_bad_call_makes_no_batch_smaller(pool, caplog):
    model, before = pool.load(Cramped, 16), pool.stats().batches.too_large
    results = list(gpupool.imap(model.size, [*range(20), "bad", *range(43)], return_exceptions=True))
    assert [place for place, result in enumerate(results) if isinstance(result, MemoryError)] == [20]
    assert (pool.stats().batches.too_large, caplog.records) == (before, [])


def cramp(session):
    """In its worker, lets a session run out of memory above four rows, and count how often."""
    run, session.failures = session._engine.run, 0

    def cramped(names, feed, *args, **kwargs):
        if len(feed["x"]) > 4:
            session.failures += 1
            raise RuntimeError("CUDA failure 2: out of memory")
        return run(names, feed, *args, **kwargs)

    session._engine.run = cramped


@pytest.mark.parametrize("is_in_worker", [False, True])
def test_a_session_that_runs_out_of_memory_goes_on_with_smaller_batches(pool, caplog, is_in_worker):
    session = pool.session(models.add(1 + is_in_worker), batching=gpupool.Batching(16))
    pool.apply(cramp, [session])
    before = pool.stats().batches

    def answers():
        return [y.item() for (y,) in session.map([{"x": np.full(1, n, "f4")} for n in range(1000)])]

    assert (pool.apply(answers) if is_in_worker else answers()) == [n + 1 + is_in_worker for n in range(1000)]
    assert pool.apply(lambda: session.failures) < 30 and session.why_unbatched() is None
    after = pool.stats().batches
    assert after.too_large > before.too_large and after.failed_checks == before.failed_checks
    wait_until(lambda: "for now: RuntimeError: CUDA failure 2: out of memory" in caplog.text)


def test_a_limit_that_is_doubled_too_soon_waits_longer_the_next_time():
    limit, waits = RowLimit(), []
    for _ in range(3):
        limit.lower(8, "no room")
        waits.append(0)
        while limit.rows == 4:
            limit.note_success()
            waits[-1] += 1
    assert waits[0] < waits[1] < waits[2] and limit.rows == 8

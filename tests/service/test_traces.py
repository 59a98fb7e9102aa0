"""Calls as spans of the real OpenTelemetry SDK. Its provider can be set only once, so each test has a process."""

import asyncio
import importlib.util
import json
import logging
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gpupool
from tests.support import models
from tests.support.processes import Gate, in_pool, wait_until

pytestmark = pytest.mark.skipif(importlib.util.find_spec("opentelemetry") is None, reason="needs OpenTelemetry")


class Spans:
    """Sets tracing up, and finds the spans that have ended."""

    def __init__(self):
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        trace.set_tracer_provider(self.provider)
        self.inside = trace.get_tracer("shop").start_as_current_span

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def awaited(self, name, count=1):
        wait_until(lambda: len(self.named(name)) >= count, explain=self.exporter.get_finished_spans)
        return self.named(name)


def traced(body):
    """Makes a test that runs `body(spans, pool)` in a new process."""

    def test(scripts):
        scripts.run(f"""
            import gpupool, {__name__} as tests
            with gpupool.Pool(1, devices="cpu") as pool:
                tests.{body.__name__}.body(tests.Spans(), pool)
        """)

    test.body = body
    return test


def own(span):
    return {name.removeprefix("gpupool."): value for name, value in span.attributes.items()}


def current(_=None):
    from opentelemetry import trace

    ids = trace.get_current_span().get_span_context()
    return ids.trace_id, ids.span_id, ids.trace_flags.sampled, dict(ids.trace_state)


def ids_of(span):
    return span.context.trace_id, span.context.span_id, True, {}


class Model:
    where = staticmethod(current)

    def nap(self, seconds):
        time.sleep(seconds)
        return current()

    async def later(self):
        await asyncio.sleep(0)
        return current()

    def words(self, count, then=None):
        for _ in range(count):
            yield self.nap(0.01)
        if then:
            raise then

    def invert(self, number):
        return 1 / number

    def die(self):
        os._exit(1)

    @gpupool.batched(max_batch=4)
    def together(self, items):
        time.sleep(0.02)
        return [1 / item for item in items]


@traced
def test_a_call_is_a_span_of_the_current_trace_and_the_worker_is_inside_it(spans, pool):
    pool.label(model := pool.load(Model), "voice")
    session, gate = pool.session(models.add(1), name="adder"), Gate(Path.cwd())

    def keep_the_next_call_waiting():
        wait_until(lambda: pool.stats().queued)
        time.sleep(0.3)
        gate.open()

    with spans.inside("request") as request:
        seen = {"current": pool.apply(current), "later voice": model.later()}
        ahead = pool.submit(gate)
        gate.arrived()
        threading.Thread(target=keep_the_next_call_waiting).start()
        seen["nap voice"] = model.nap(0.05)
        assert session.run(None, {"x": np.ones(1, "f4")})[0] == 2
    for name in [*seen, "run adder"]:
        (span,) = spans.named(name)
        assert span.parent == request.context and seen.get(name, ids_of(span)) == ids_of(span)
    (span,) = spans.named("nap voice")
    found = own(span)
    assert [found[name] for name in ("resident", "worker", "device", "batch_size")] == ["voice", 0, "cpu", 1]
    assert found["queue_seconds"] > 0.1 and found["model_seconds"] >= 0.05
    assert found["queue_seconds"] + found["model_seconds"] < (span.end_time - span.start_time) / 1e9
    assert own(spans.named("run adder")[0])["model_seconds"] > 0
    assert own(spans.awaited("Gate")[0])["model_seconds"] >= 0.3 and ahead.done()  # which nobody has asked for


@traced
def test_each_call_of_a_batch_has_its_own_span_and_its_own_wait(spans, pool):
    model, gate = pool.load(Model), Gate(Path.cwd())

    async def request(place, number):
        await asyncio.to_thread(wait_until, lambda: pool.stats().queued == place)
        with spans.inside(f"request {number}"):
            return await gpupool.acall(model.together, number)

    async def main():
        results = asyncio.gather(*map(request, range(3), [1, 2, 4]))
        await asyncio.to_thread(wait_until, lambda: pool.stats().queued == 3)
        gate.open()
        return await results

    pool.submit(gate)
    gate.arrived()
    assert asyncio.run(main()) == [1, 0.5, 0.25]
    by_parent = {span.parent.span_id: own(span) for span in spans.named("together Model")}
    found = [by_parent[spans.named(f"request {number}")[0].context.span_id] for number in (1, 2, 4)]
    assert [each["batch_size"] for each in found] == [3] * 3 and len({each["model_seconds"] for each in found}) == 1
    assert found[0]["queue_seconds"] > found[1]["queue_seconds"] > found[2]["queue_seconds"]


@traced
def test_a_call_that_fails_in_any_way_ends_its_span_with_the_error(spans, pool):
    model, gate = pool.load(Model), Gate(Path.cwd())
    logging.getLogger("gpupool").disabled = True  # it tells of the lost worker

    async def give_up():
        await asyncio.wait_for(gpupool.acall(model.later), 0.05)

    def fails(kind, call, *args):
        with pytest.raises(kind):
            call(*args)
        span = spans.exporter.get_finished_spans()[-1]
        assert not span.status.is_ok and span.events[0].name == "exception"
        return span.name, span.attributes["error.type"]

    assert fails(ZeroDivisionError, model.invert, 0) == ("invert Model", "ZeroDivisionError")
    assert fails(gpupool.WorkerLost, model.die) == ("die Model", "WorkerLost")
    assert fails(TypeError, model.invert, threading.Lock()) == ("invert", "TypeError")
    pool.submit(gate)
    gate.arrived()
    assert fails(gpupool.Overloaded, gpupool.options(model.nap, queue_timeout=0.01), 0) == ("nap Model", "Overloaded")
    assert fails(TimeoutError, asyncio.run, give_up()) == ("later", "CancelledError")
    pool.terminate()
    assert spans.awaited("Gate")[0].attributes["error.type"] == "PoolBroken"


@traced
def test_a_map_is_one_span_with_its_totals(spans, pool):
    model = pool.load(Model)
    with spans.inside("request") as request:
        seen = {"map current": pool.map(current, range(500))}
        seen["map nap Model"] = list(gpupool.imap(model.nap, (0.01 for _ in range(20))))
        list(gpupool.imap(model.together, [1] * 40))
        list(gpupool.imap(model.invert, [1, 0, 2, 0], return_exceptions=True))
    for name, results in seen.items():
        (span,) = spans.named(name)
        assert span.parent == request.context and results == [ids_of(span)] * len(results) and span.status.is_ok
        assert (own(span)["items"], own(span)["runs"], own(span)["errors"]) == (len(results), len(results), 0)
    assert own(spans.named("map nap Model")[0])["model_seconds"] >= 0.2
    batches = own(spans.named("map together Model")[0])
    assert batches["batch_size"] == round(40 / batches["runs"]) > 1
    (span,) = spans.named("map invert Model")
    assert (own(span)["errors"], own(span)["error.type"]) == (2, "ZeroDivisionError")
    assert len(spans.exporter.get_finished_spans()) == 5

    next(gpupool.imap(model.where, range(10**6)))
    assert spans.awaited("map where Model")[0].status.is_ok
    with gpupool.Pool(2, devices="cpu") as two:
        both = two.map_async(gate := Gate(Path.cwd()), range(2), 1)
        gate.arrived(2)
        gate.open()
        both.get()
    assert own(spans.awaited("map Gate")[0])["workers"] == (0, 1)


@traced
def test_a_stream_is_one_span_until_it_is_over(spans, pool):
    model = pool.load(Model)

    async def read():
        return [each async for each in gpupool.astream(model.words, 5)]

    for reading in (lambda: list(model.words(5)), lambda: asyncio.run(read())):
        spans.exporter.clear()
        seen = reading()
        (span,) = spans.exporter.get_finished_spans()
        assert (span.name, seen) == ("words Model", [ids_of(span)] * 5) and own(span)["model_seconds"] >= 0.05

    spans.exporter.clear()
    with pytest.raises(KeyError):
        list(model.words(1, KeyError()))
    stream = model.words(5)
    next(stream)
    assert [span.status.is_ok for span in spans.named("words Model")] == [False]
    del stream
    assert spans.awaited("words Model", 2)[1].status.is_ok


@traced
def test_a_trace_that_is_not_sampled_reaches_the_worker_with_its_state_and_makes_no_span(spans, pool):
    from opentelemetry import propagate

    headers = {"traceparent": f"00-{'f' * 32}-{'1' * 16}-00", "tracestate": "shop=7,other=x"}
    with spans.inside("request", propagate.extract(headers)):
        trace_id, _, is_sampled, state = pool.apply(current)
    assert (trace_id, is_sampled, state) == (2**128 - 1, False, {"shop": "7", "other": "x"})
    assert not spans.exporter.get_finished_spans()


@traced
def test_an_exporter_that_blocks_or_raises_costs_no_result(spans, pool):
    from opentelemetry.sdk.trace import SpanProcessor

    freed, logged = threading.Event(), []

    class Awkward(SpanProcessor):
        def on_end(self, span):
            if span.name == "abs" and freed.wait():
                raise SystemExit

    logging.getLogger("gpupool").addFilter(lambda record: logged.append(record.getMessage()))
    spans.provider.add_span_processor(Awkward())
    assert [pool.submit(abs, -n).result() for n in range(5)] == [*range(5)]
    assert pool.apply(len, ["four"]) == 4
    freed.set()
    wait_until(lambda: logged == ["a span could not be ended"] * 5)


def test_a_workers_own_spans_are_children_and_are_exported_before_it_exits(scripts):
    definitions = """
        import os
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

        def set_up():
            out = open(f"spans-{os.getpid()}", "w")
            exporter = ConsoleSpanExporter(out=out, formatter=lambda span: span.to_json(None) + "\\n")
            (provider := TracerProvider()).add_span_processor(BatchSpanProcessor(exporter))
            trace.set_tracer_provider(provider)

        def work():
            with trace.get_tracer("shop").start_as_current_span("tokenise"):
                pass

        set_up()
        """
    in_pool(scripts, definitions, "pool.apply(work)", "1, set_up")
    found = [json.loads(line) for file in scripts.folder.glob("spans-*") for line in file.read_text().splitlines()]
    child, parent = sorted(found, key=lambda span: span["name"])
    assert (child["name"], parent["name"], child["parent_id"]) == ("tokenise", "work", parent["context"]["span_id"])


def test_nothing_imports_opentelemetry_for_a_program_that_has_not_set_it_up(scripts):
    body = """
        print(pool.apply(has_it), pool.map(has_it, [0]), has_it())
        import opentelemetry.trace
        print(pool.apply(has_it), pool.map(has_it, [0]))
        """
    definitions = "import sys\ndef has_it(_=None): return 'opentelemetry' in sys.modules"
    assert in_pool(scripts, definitions, body) == ["False [False] False", "False [False]"]

"""An empty call after rests of several lengths, and the time from import to the first result, with one worker.

In a tight loop the caches are warm and the pool polls. Between a web server's requests neither is so.
With --tracing, it shows what gpupool adds to a call beyond the cost of an OpenTelemetry span.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from benchmarks import common
from benchmarks.peers import GpuPool, Peer, Settings, StandardPool

RESTS = {"In a loop": 0.0, "After 2 ms": 0.002, "After 20 ms": 0.02}
START = "From import to first result"
_STARTS = {
    GpuPool: "import gpupool; pool = gpupool.Pool(1, devices='cpu')",
    StandardPool: "import multiprocessing; pool = multiprocessing.get_context('spawn').Pool(1)",
}
_IDENTITY = '<ir_version: 8, opset_import: ["": 18]> same (float[1] x) => (float[1] y) { y = Identity(x) }'
_ATTRIBUTES: dict[str, str | float] = {
    "gpupool.resident": "dict",
    "gpupool.worker": 0,
    "gpupool.device": "cpu",
    "gpupool.batch_size": 1,
    "gpupool.queue_seconds": 1e-5,
    "gpupool.copy_seconds": 1e-5,
    "gpupool.model_seconds": 1e-5,
}


def seconds_to_start(kind: type[Peer]) -> float:
    program = (
        f"import time; began = time.perf_counter(); {_STARTS[kind]}; "
        "assert pool.apply(abs, (-1,)) == 1; print(time.perf_counter() - began); pool.terminate()"
    )
    return float(common.start_python(program, stdout=subprocess.PIPE, cwd=sys.prefix).communicate()[0])


@contextmanager
def with_pool(kind: type[Peer], duration: float) -> Iterator[Callable[[], dict[str, float]]]:
    def turn() -> dict[str, float]:
        call = partial(peer.call, abs, -1)
        times = {name: common.median_seconds(call, 1, duration, rest) for name, rest in RESTS.items()}
        return times | {START: seconds_to_start(kind)}

    with closing(kind(Settings())) as peer:
        yield turn


def compare_tracing(rounds: int, duration: float) -> None:
    """Has one pool make each call's span in some turns. In the others it knows nothing of an equal one, made here."""
    import onnx.parser
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    import gpupool

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    tracer = trace.get_tracer("benchmark")

    def in_span(call: Callable[[], object]) -> object:
        span = tracer.start_span("call", kind=trace.SpanKind.CLIENT)
        result = call()
        span.set_attributes(_ATTRIBUTES)
        span.end()
        return result

    def turn(call: Callable[[], object], rest: float, is_pools_span: bool) -> float:
        exporter.clear()
        if not is_pools_span:
            del sys.modules[trace.__name__]  # by which gpupool knows of OpenTelemetry
        seconds = common.median_seconds(call if is_pools_span else partial(in_span, call), 1, duration, rest)
        sys.modules[trace.__name__] = trace
        (kind,) = {(span.name == "call", len(span.attributes or ())) for span in exporter.get_finished_spans()}
        assert kind == (not is_pools_span, len(_ATTRIBUTES))
        return seconds

    def row(label: str, call: Callable[[], object], rest: float) -> list[str]:
        trials = {is_pools_span: partial(turn, call, rest, is_pools_span) for is_pools_span in (True, False)}
        traced, plain = common.alternate(trials, rounds).values()
        ratio = statistics.median(ours / other for ours, other in zip(traced, plain, strict=True))
        return [label, *(common.format_seconds(statistics.median(each)) for each in (traced, plain)), f"{ratio:.2f}"]

    with gpupool.Pool(1, devices="cpu") as pool:
        table, feed = pool.load(dict, key=1), {"x": np.ones(1, np.float32)}
        session = pool.session(onnx.parser.parse_model(_IDENTITY).SerializeToString())
        calls = {"A method": lambda: table.get("key"), "A session": lambda: session.run(None, feed)[0].item()}
        rows = [row(f"{kind}, {name.lower()}", calls[kind], RESTS[name]) for kind in calls for name in RESTS]
    common.print_table(["", "Traced by gpupool", "Inside an equal span", "Ratio"], rows)
    common.print_hardware()


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="turns of each pool")
    parser.add_argument("--seconds", type=float, default=0.25, help="for one figure in one turn")
    common.add_baseline_option(parser)
    parser.add_argument("--tracing", action="store_true", help="measure the cost of tracing instead")
    args = parser.parse_args(argv)
    if args.tracing:
        compare_tracing(args.rounds, args.seconds)
        return
    with common.versions(args.baseline) as versions:
        pools = {each.name: common.contender(with_pool, GpuPool, args.seconds, version=each) for each in versions}
        pools[StandardPool.name] = common.contender(with_pool, StandardPool, args.seconds)
        turns = common.take_turns(pools, args.rounds)

    def row(key: str) -> list[str]:
        ours, *others = (statistics.median(turn[key] for turn in each) for each in turns.values())
        cells = [f"{common.format_seconds(other)} ({ours / other:.2f})" for other in others]
        return [key, common.format_seconds(ours), *cells]

    common.print_table(["", *turns], map(row, [*RESTS, START]))
    print("In brackets: gpupool's time as a share of the other's.\n")
    common.print_hardware()


if __name__ == "__main__":
    main()

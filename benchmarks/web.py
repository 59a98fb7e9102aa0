"""Four gunicorn web workers: their rate and memory with MiniLM, and their rate with a model that does nothing."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from benchmarks import common, usage
from benchmarks.apps.gunicorn_hooks import READY
from benchmarks.apps.setting import Setting
from benchmarks.common import K
from benchmarks.servers import HOST, Server, Traffic, serve, take_turns
from benchmarks.texts import Texts

WEB_WORKERS = 4
WORKER_KINDS = {"sync": "-k sync", "gthread": "-k gthread --threads 8"}
# Each server's title, its app's variant, and its options for gunicorn.
MINILM_SERVERS = {
    "plain": ("A session per web worker", "local", ""),
    "plain-preload": ("Plain `--preload` (fails with CUDA)", "local", "--preload"),
    "gpupool": ("gpupool", "gpupool", ""),
    "gpupool-preload": ("gpupool with `--preload`", "gpupool", "--preload"),
}


@contextmanager
def gunicorn(app: str, options: str, setting: Setting, traffic: Traffic) -> Iterator[Server]:
    if setting.variant == "dirty":
        options += f" --dirty-app benchmarks.apps.wsgi:NoOp --dirty-workers {setting.workers}"
    command = (
        f"gunicorn -b {HOST}:{{port}} -w {WEB_WORKERS} -c python:benchmarks.apps.gunicorn_hooks "
        f"--no-control-socket {options} benchmarks.apps.wsgi:{app}()"
    )
    with serve(command.split(), setting, traffic) as server:
        if not common.wait_until(lambda: server.log().count(READY) >= WEB_WORKERS, 60, 0.1):
            raise TimeoutError("not every web worker started")
        yield server


def median_rates(servers: Mapping[K, AbstractContextManager[Server]], rounds: int) -> dict[K, float]:
    results = take_turns(servers, lambda server: server.load(1).rate, rounds)
    return {key: statistics.median(each) for key, each in results.items()}


def compare_minilm(traffic: Traffic, names: Sequence[str], seconds: int, rounds: int) -> None:
    starts = {
        title: partial(gunicorn, "minilm_app", options, Setting(variant), traffic)
        for title, variant, options in (MINILM_SERVERS[name] for name in names)
    }
    sizes = {}
    for title, start in starts.items():
        with start() as server:
            server.load(seconds)
            sizes[title] = usage.pss(server.processes())
    rates = median_rates({title: start() for title, start in starts.items()}, rounds)
    first = next(iter(starts))
    common.print_table(
        [
            f"MiniLM, {WEB_WORKERS} sync web workers",
            "Requests a second",
            "Of the first",
            "Memory (PSS)",
            "Of the first",
        ],
        (
            [
                *(title, f"{rates[title]:,.0f}", f"{rates[title] / rates[first]:.0%}"),
                *(usage.format_bytes(size), f"{size / sizes[first]:.0%}"),
            ]
            for title, size in sizes.items()
        ),
    )


def compare_no_op(traffic: Traffic, kinds: Sequence[str], sizes: Sequence[int], rounds: int) -> None:
    settings = [Setting("local"), *(Setting(variant, size) for variant in ("dirty", "gpupool") for size in sizes)]
    rows = []
    for kind in kinds:
        options = WORKER_KINDS[kind]
        rates = median_rates({each: gunicorn("no_op_app", options, each, traffic) for each in settings}, rounds)
        dirty, pooled = (max(rates[Setting(variant, size)] for size in sizes) for variant in ("dirty", "gpupool"))
        rows.append([f"`{options}`", *(f"{rate:,.0f}" for rate in rates.values()), f"{pooled / dirty:.2f}"])
    columns = [f"{name} of {size}" for name in ("Dirty pool", "gpupool") for size in sizes]
    common.print_table(["No-op model, requests a second", "In the web worker", *columns, "gpupool / dirty, best"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=2, help="of load before memory is measured")
    parser.add_argument("--rounds", type=int, default=5, help="seconds of load on each setting")
    parser.add_argument(
        "--minilm", nargs="*", choices=MINILM_SERVERS, default=list(MINILM_SERVERS), help="servers, or none"
    )
    parser.add_argument(
        "--no-op", nargs="*", choices=WORKER_KINDS, default=["sync"], help="kinds of web worker, or none"
    )
    parser.add_argument("--pool-sizes", type=int, nargs="+", default=[1, 2], help="for the no-op model")
    args = parser.parse_args(argv)
    texts = Texts()
    if args.minilm:
        compare_minilm(texts.to_embed(), args.minilm, args.seconds, args.rounds)
    if args.no_op:
        compare_no_op(texts.to_echo(), args.no_op, args.pool_sizes, args.rounds)
    common.print_hardware("onnxruntime", "gunicorn")


if __name__ == "__main__":
    main()

"""Four gunicorn web workers: memory with MiniLM, and requests a second with a no-op model.

Memory is the PSS of all the server's processes, the pool's included, after load. The load comes from wrk
(`apt-get install wrk`), at 32 connections on the same cores.
"""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from benchmarks import common, usage
from benchmarks.apps.gunicorn_hooks import READY
from benchmarks.apps.setting import Setting
from benchmarks.servers import HOST, Server, Traffic, serve, take_turns

WEB_WORKERS = 4
WORKER_KINDS = {"sync": "-k sync", "gthread, 8 threads": "-k gthread --threads 8"}
POOL_SIZES = (1, 2)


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


def compare_memory(traffic: Traffic, seconds: int) -> None:
    servers = {
        "A session per web worker": ("local", ""),
        "Plain `--preload` (fails with CUDA)": ("local", "--preload"),
        "gpupool": ("gpupool", ""),
        "gpupool with `--preload`": ("gpupool", "--preload"),
    }
    results = {}
    for name, (variant, options) in servers.items():
        with gunicorn("minilm_app", options, Setting(variant), traffic) as server:
            results[name] = server.load(seconds).rate, usage.pss(server.processes())
    _, most = results["A session per web worker"]
    common.print_table(
        [f"MiniLM, {WEB_WORKERS} sync web workers", "Requests a second", "Memory (PSS)", "Of a session per worker"],
        (
            [name, f"{rate:,.0f}", usage.format_bytes(size), f"{size / most:.0%}"]
            for name, (rate, size) in results.items()
        ),
    )


def compare_no_op(traffic: Traffic, rounds: int) -> None:
    settings = [Setting("local"), *(Setting(variant, size) for variant in ("dirty", "gpupool") for size in POOL_SIZES)]
    rows = []
    for kind, options in WORKER_KINDS.items():
        servers = {setting: gunicorn("no_op_app", options, setting, traffic) for setting in settings}
        results = take_turns(servers, lambda server: server.load(1).rate, rounds)
        rates = {setting: statistics.median(each) for setting, each in results.items()}
        dirty, pooled = (max(rates[Setting(variant, size)] for size in POOL_SIZES) for variant in ("dirty", "gpupool"))
        rows.append([kind, *(f"{rate:,.0f}" for rate in rates.values()), f"{pooled / dirty:.2f}"])
    columns = [f"{name} of {size}" for name in ("Dirty pool", "gpupool") for size in POOL_SIZES]
    common.print_table(["No-op model, requests a second", "In the web worker", *columns, "gpupool / dirty, best"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=3, help="of load before memory is measured")
    parser.add_argument("--rounds", type=int, default=9, help="seconds of load on each no-op setting")
    args = parser.parse_args(argv)
    traffic = Traffic.make()
    compare_memory(traffic, args.seconds)
    compare_no_op(traffic, args.rounds)
    common.print_hardware("onnxruntime", "gunicorn")


if __name__ == "__main__":
    main()

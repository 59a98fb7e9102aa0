"""MiniLM over HTTP: gpupool behind uvicorn, beside mosec, LitServe and Triton."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from benchmarks import common
from benchmarks.apps.setting import Setting
from benchmarks.common import CORES
from benchmarks.servers import CONNECTIONS, HOST, Load, Server, serve, take_turns
from benchmarks.texts import Texts

COMMANDS = {
    "gpupool": f"uvicorn benchmarks.apps.asgi:App --factory --host {HOST} --port {{port}} --loop uvloop "
    "--http httptools --interface asgi3 --lifespan off --no-access-log --no-proxy-headers",
    "mosec": f"benchmarks.apps.mosec_server --address {HOST} --port {{port}} --timeout 30000 --log-level warning",
    "LitServe": "benchmarks.apps.litserve_server {port}",
    "Triton": "benchmarks.apps.triton_server {port}",
}
# Each server's fastest setting on two cores, and the others that --search tries.
FASTEST = {
    "gpupool": Setting("tokens", CORES, 16),
    "mosec": Setting("", CORES, 4, 1),
    "LitServe": Setting("", CORES, 8, 1),
    "Triton": Setting("", CORES, 4),
}
OTHERS = {
    "gpupool": [
        *(Setting(variant, CORES, 8) for variant in ("tokens", "text", "feed")),
        Setting("tokens", CORES, 4),
        Setting("tokens", 1, 8),
    ],
    "mosec": [*(Setting("", CORES, batch, 1) for batch in (2, 8, 16)), Setting("", CORES), Setting("", 1, 8, 1)],
    "LitServe": [Setting("", CORES, 4, 1), Setting("zmq", CORES, 4, 1), Setting("zmq", CORES), Setting("zmq", 1, 8, 1)],
    "Triton": [*(Setting("", CORES, batch) for batch in (1, 2, 8, 16)), Setting("", CORES, 4, 1), Setting("", 1, 8)],
}
PACKAGES = {"gpupool": "uvicorn", "mosec": "mosec", "LitServe": "litserve"}

Start = Callable[[str, Setting], AbstractContextManager[Server]]


class Trial(NamedTuple):
    loaded: Load
    lone: float  # median seconds


def start_server(texts: Texts, triton_python: str, name: str, setting: Setting) -> AbstractContextManager[Server]:
    if name == "Triton":
        return serve(COMMANDS[name].split(), setting, texts.to_embed_in_triton(), triton_python)
    return serve(COMMANDS[name].split(), setting, texts.to_embed())


def measure(seconds: int, server: Server) -> Trial:
    # The lone caller goes first, as load leaves requests in the server's queue.
    lone = server.load(1, connections=1).median
    return Trial(server.load(seconds), lone)


def describe(setting: Setting) -> str:
    shape = f"{setting.workers} x {setting.threads} threads, batch {setting.batch}"
    return ", ".join(filter(None, [shape, setting.wait_ms and f"wait {setting.wait_ms} ms", setting.variant]))


def search(name: str, start: Start, rounds: int) -> Setting:
    """Prints the rate of each of a server's settings, and returns the fastest."""
    servers = {setting: start(name, setting) for setting in (FASTEST[name], *OTHERS[name])}
    trials = take_turns(servers, lambda server: server.load(1).rate, rounds)
    rates = {setting: statistics.median(each) for setting, each in trials.items()}
    rows = ([describe(setting), f"{rate:,.0f}"] for setting, rate in rates.items())
    common.print_table([f"Settings of {name}", "Requests a second"], rows)
    return max(rates, key=rates.__getitem__)


def compare(best: dict[str, Setting], start: Start, seconds: int, rounds: int) -> None:
    servers = {name: start(name, setting) for name, setting in best.items()}
    medians = {
        name: [statistics.median(column) for column in zip(*((*it.loaded, it.lone) for it in each), strict=True)]
        for name, each in take_turns(servers, partial(measure, seconds), rounds).items()
    }
    our_rate, *_, our_lone = next(iter(medians.values()))
    ratio = f"{next(iter(best))} / this"
    header = ["Workers", "Requests a second", ratio, "Median", "p99", "Lone caller", ratio]
    common.print_table(
        [f"MiniLM, {CONNECTIONS} connections", *header],
        (
            [
                *(name, describe(best[name]), f"{rate:,.0f}", f"{our_rate / rate:.2f}"),
                *map(common.format_seconds, (median, p99, lone)),
                f"{our_lone / lone:.2f}",
            ]
            for name, (rate, median, p99, lone) in medians.items()
        ),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=2, help="of load in one trial")
    parser.add_argument("--rounds", type=int, default=5, help="trials of each server")
    parser.add_argument("--search", action="store_true", help="first find each server's fastest setting here")
    parser.add_argument("--servers", nargs="+", choices=PACKAGES, default=list(PACKAGES), help="to run")
    parser.add_argument("--triton", metavar="PYTHON", help="add Triton, from the environment of this Python")
    args = parser.parse_args(argv)
    names = args.servers + (["Triton"] if args.triton else [])
    start = partial(start_server, Texts(), args.triton)
    settings = {name: search(name, start, args.rounds) if args.search else FASTEST[name] for name in names}
    compare(settings, start, args.seconds, args.rounds)
    common.print_hardware("onnxruntime", *(PACKAGES[name] for name in args.servers))


if __name__ == "__main__":
    main()

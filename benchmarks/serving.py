"""MiniLM over HTTP, 5 to 40 tokens a request: gpupool beside mosec and LitServe.

Each server tries a few settings briefly, and its fastest is then measured afresh. The load comes from wrk
(`apt-get install wrk`) on the same cores: 32 connections for the rate, and one for a lone caller's latency.
gpupool is behind uvicorn, and is sent the text or the tokens for a @batched method, or a feed for a session.
"""

import statistics
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from benchmarks import common
from benchmarks.apps.setting import Setting
from benchmarks.common import CORES
from benchmarks.servers import CONNECTIONS, HOST, Load, Server, Traffic, serve, take_turns

COMMANDS = {
    "gpupool": f"uvicorn benchmarks.apps.asgi:App --factory --host {HOST} --port {{port}} --loop uvloop "
    "--http httptools --interface asgi3 --lifespan off --no-access-log --no-proxy-headers",
    "mosec": f"benchmarks.apps.mosec_server --address {HOST} --port {{port}} --timeout 30000 --log-level warning",
    "LitServe": "benchmarks.apps.litserve_server {port}",
}
SETTINGS = {
    "gpupool": [Setting("tokens", CORES, 4), Setting("tokens", CORES, 8), Setting("tokens", CORES, 16)],
    "mosec": [Setting("", CORES, 4, 1), Setting("", CORES, 8, 1), Setting("", CORES)],
    "LitServe": [Setting("zmq", CORES, 4, 1), Setting("", CORES, 8, 1)],
}
MORE_SETTINGS = {
    "gpupool": [Setting("text", CORES, 8), Setting("feed", CORES, 8), Setting("tokens", 1, 8)],
    "mosec": [Setting("", CORES, 2, 1), Setting("", CORES, 16, 1), Setting("", 1, 8, 1), Setting("", 1)],
    "LitServe": [Setting("", CORES, 4, 1), Setting("zmq", CORES), Setting("zmq", 1, 8, 1), Setting("zmq", 1)],
}


class Trial(NamedTuple):
    loaded: Load
    lone: float  # median seconds


def start(name: str, setting: Setting, traffic: Traffic) -> AbstractContextManager[Server]:
    return serve(COMMANDS[name].split(), setting, traffic)


def measure(seconds: int, server: Server) -> Trial:
    # The lone caller goes first, as load leaves requests in the server's queue.
    lone = server.load(1, connections=1).median
    return Trial(server.load(seconds), lone)


def describe(setting: Setting) -> str:
    shape = f"{setting.workers} x {setting.threads} threads, batch {setting.batch}"
    return ", ".join(filter(None, [shape, setting.wait_ms and f"wait {setting.wait_ms} ms", setting.variant]))


def try_settings(settings: dict[str, list[Setting]], traffic: Traffic, rounds: int) -> dict[str, Setting]:
    best, rows = {}, []
    for name, candidates in settings.items():
        servers = {setting: start(name, setting, traffic) for setting in candidates}
        results = take_turns(servers, partial(measure, 1), rounds)
        trials = {key: sorted(each, key=lambda trial: trial.loaded.rate)[rounds // 2] for key, each in results.items()}
        best[name] = max(trials.items(), key=lambda pair: pair[1].loaded.rate)[0]
        for setting, trial in trials.items():
            rows.append([name, describe(setting), f"{trial.loaded.rate:,.0f}", common.format_seconds(trial.lone)])
    common.print_table(["Settings tried", "Workers", "Requests a second", "Lone caller"], rows)
    return best


def compare(best: dict[str, Setting], traffic: Traffic, seconds: int, rounds: int) -> None:
    servers = {name: start(name, setting, traffic) for name, setting in best.items()}
    medians = {
        name: [statistics.median(column) for column in zip(*((*it.loaded, it.lone) for it in each), strict=True)]
        for name, each in take_turns(servers, partial(measure, seconds), rounds).items()
    }
    our_rate, *_, our_lone = medians["gpupool"]
    header = ["Workers", "Requests a second", "gpupool / this", "Median", "p99", "Lone caller", "gpupool / this"]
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
    parser.add_argument("--tries", type=int, default=3, help="seconds of load on each setting")
    parser.add_argument("--seconds", type=int, default=2, help="of load in one trial")
    parser.add_argument("--rounds", type=int, default=11, help="trials of each server's best setting")
    parser.add_argument("--more-settings", action="store_true", help="try about twice as many")
    args = parser.parse_args(argv)
    traffic = Traffic.make()
    settings = {name: each + MORE_SETTINGS[name] if args.more_settings else each for name, each in SETTINGS.items()}
    compare(try_settings(settings, traffic, args.tries), traffic, args.seconds, args.rounds)
    common.print_hardware("onnxruntime", "uvicorn", "mosec", "litserve")


if __name__ == "__main__":
    main()

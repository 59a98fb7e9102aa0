"""MiniLM over HTTP, 5 to 40 tokens a request: gpupool beside mosec, LitServe and Triton.

Each server tries a few settings briefly, and its fastest is then measured afresh. The load comes from wrk
(`apt-get install wrk`) on the same cores: 32 connections for the rate, and one for a lone caller's latency.
gpupool is behind uvicorn, and is sent the text or the tokens for a @batched method, or a feed for a session.

Triton runs the same code in its Python backend, with its dynamic batcher. It needs an environment of its own:
    pip install nvidia-pytriton 'numpy<2' onnxruntime tokenizers
"""

import statistics
from argparse import ArgumentTypeError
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
SETTINGS = {
    "gpupool": [Setting("tokens", CORES, 4), Setting("tokens", CORES, 8), Setting("tokens", CORES, 16)],
    "mosec": [Setting("", CORES, 4, 1), Setting("", CORES, 8, 1), Setting("", CORES)],
    "LitServe": [Setting("zmq", CORES, 4, 1), Setting("", CORES, 8, 1)],
    "Triton": [Setting("", CORES, 4), Setting("", CORES, 8), Setting("", CORES, 4, 1)],
}
MORE_SETTINGS = {
    "gpupool": [Setting("text", CORES, 8), Setting("feed", CORES, 8), Setting("tokens", 1, 8)],
    "mosec": [Setting("", CORES, 2, 1), Setting("", CORES, 16, 1), Setting("", 1, 8, 1), Setting("", 1)],
    "LitServe": [Setting("", CORES, 4, 1), Setting("zmq", CORES), Setting("zmq", 1, 8, 1), Setting("zmq", 1)],
    "Triton": [Setting("", CORES, 2), Setting("", CORES, 16), Setting("", 1, 8), Setting("", CORES)],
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


def parse_setting(text: str) -> tuple[str, Setting]:
    name, *values = text.split(",")
    if name not in COMMANDS or not 2 <= len(values) <= 4 or not all(each.isdigit() for each in values[:3]):
        raise ArgumentTypeError(f"{text!r} is not SERVER,WORKERS,BATCH[,WAIT_MS[,VARIANT]], such as mosec,2,8,1")
    variant = values[3] if len(values) > 3 else "tokens" if name == "gpupool" else ""
    return name, Setting(variant, *map(int, values[:3]))


def try_settings(settings: dict[str, list[Setting]], start: Start, rounds: int) -> dict[str, Setting]:
    best, rows = {name: candidates[0] for name, candidates in settings.items()}, []
    for name, candidates in settings.items():
        if len(candidates) == 1:
            continue
        servers = {setting: start(name, setting) for setting in candidates}
        results = take_turns(servers, partial(measure, 1), rounds)
        trials = {key: sorted(each, key=lambda trial: trial.loaded.rate)[rounds // 2] for key, each in results.items()}
        best[name] = max(trials.items(), key=lambda pair: pair[1].loaded.rate)[0]
        for setting, trial in trials.items():
            rows.append([name, describe(setting), f"{trial.loaded.rate:,.0f}", common.format_seconds(trial.lone)])
    if rows:
        common.print_table(["Settings tried", "Workers", "Requests a second", "Lone caller"], rows)
    return best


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
    parser.add_argument("--tries", type=int, default=3, help="seconds of load on each setting")
    parser.add_argument("--seconds", type=int, default=2, help="of load in one trial")
    parser.add_argument("--rounds", type=int, default=11, help="trials of each server's best setting")
    parser.add_argument("--more-settings", action="store_true", help="try about twice as many")
    parser.add_argument("--servers", nargs="+", choices=PACKAGES, default=list(PACKAGES), help="to run")
    parser.add_argument("--triton", metavar="PYTHON", help="add Triton, from the environment of this Python")
    parser.add_argument(
        "--settings",
        nargs="+",
        type=parse_setting,
        default=[],
        metavar="SERVER,WORKERS,BATCH[,WAIT_MS[,VARIANT]]",
        help="to try in place of that server's usual ones. A server with one setting has no tries.",
    )
    args = parser.parse_args(argv)
    settings = {
        name: [setting for server, setting in args.settings if server == name]
        or SETTINGS[name] + (MORE_SETTINGS[name] if args.more_settings else [])
        for name in args.servers + (["Triton"] if args.triton else [])
    }
    if absent := {name for name, _ in args.settings} - settings.keys():
        parser.error(f"--settings names {', '.join(sorted(absent))}, which --servers or --triton must add")
    start = partial(start_server, Texts(), args.triton)
    compare(try_settings(settings, start, args.tries), start, args.seconds, args.rounds)
    common.print_hardware("onnxruntime", *(PACKAGES[name] for name in args.servers))


if __name__ == "__main__":
    main()

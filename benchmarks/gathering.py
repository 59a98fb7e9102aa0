"""Requests a second over HTTP beside mosec, on a SIMULATED device where any batch takes 10 ms. No GPU is used."""

import statistics
from collections.abc import Sequence

from benchmarks import common
from benchmarks.apps.setting import FLAT_BATCH, FLAT_SECONDS, Setting
from benchmarks.servers import CHECKED, Server, Traffic, serve, take_turns
from benchmarks.serving import COMMANDS

GPUPOOL = COMMANDS["gpupool"].replace("apps.asgi", "apps.flat_asgi").split()
MOSEC = COMMANDS["mosec"].replace("mosec_server", "flat_mosec").split()


def check_echo(position: int, reply: bytes) -> None:
    if int(reply) != position:
        raise AssertionError(f"request {position} got {reply!r}")


def compare(waits: Sequence[int], connections: Sequence[int], seconds: int, rounds: int) -> None:
    def rates(server: Server) -> list[float]:
        return [server.load(seconds, count).rate for count in connections]

    traffic = Traffic([b"%d" % number for number in range(CHECKED)], check_echo, "/echo")
    mosecs = {wait: serve(MOSEC, Setting(wait_ms=wait), traffic) for wait in waits}
    trials, rows = take_turns({"gpupool": serve(GPUPOOL, Setting(), traffic), **mosecs}, rates, rounds), []
    for place, count in enumerate(connections):
        rate = {key: statistics.median(trial[place] for trial in each) for key, each in trials.items()}
        ideal, best_wait = min(count, FLAT_BATCH) / FLAT_SECONDS, max(waits, key=rate.__getitem__)
        ours, theirs = rate["gpupool"], rate[best_wait]
        mosec = f"{theirs:,.0f} (wait {best_wait} ms)"
        rows.append([count, f"{ours:,.0f}", f"{ours / ideal:.0%}", mosec, f"{ours / theirs:.2f}"])
    header = ["Connections (simulated device)", "Requests a second", "Of the ideal", "mosec's best", "gpupool / mosec"]
    common.print_table(header, rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--connections", type=int, nargs="+", default=[1, 8, 24, 48], help="counts to try")
    parser.add_argument("--waits", type=int, nargs="+", default=[1, 2, 3], help="for mosec, in milliseconds")
    parser.add_argument("--seconds", type=int, default=1, help="of load in one trial")
    parser.add_argument("--rounds", type=int, default=3, help="trials of each load")
    args = parser.parse_args(argv)
    compare(args.waits, args.connections, args.seconds, args.rounds)
    common.print_hardware("uvicorn", "mosec")


if __name__ == "__main__":
    main()

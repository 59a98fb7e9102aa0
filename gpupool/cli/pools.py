"""`gpupool status` and `gpupool reload`."""

import dataclasses
import json
import time
from contextlib import suppress
from typing import Any

import click
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from gpupool.client.connection import Connection
from gpupool.client.deadlock import pool_stats
from gpupool.client.link import observe_pools
from gpupool.errors import GpuPoolError, PoolBroken
from gpupool.protocol.host import resident_memory
from gpupool.protocol.messages import Reload
from gpupool.protocol.stats import PoolStats

Report = dict[str, Any]


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every two seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each refresh.")
def status(watch: bool, as_json: bool) -> None:
    """List this user's pools."""
    console = Console(highlight=False)
    while True:
        reports = _measure(2.0 if watch else 0.5)
        if as_json:
            click.echo(json.dumps(reports))
        else:
            if watch:
                console.clear()
            console.print(Group(*map(_render, reports)) if reports else "This user has no pool running.")
        if not watch:
            return


@click.command()
@click.argument("pool", required=False)
@click.option("--all", "everything", is_flag=True, help="Reload every shared pool.")
def reload(pool: str | None, everything: bool) -> None:
    """Replace a pool's workers without dropping a call.

    POOL is a name or a coordinator's pid, as `gpupool status` shows them. It may be left out when there is one
    shared pool.
    """
    with observe_pools() as (connections, _):
        chosen = {
            connection: stats
            for connection, stats in _all_stats(connections).items()
            if (stats.is_shared if pool is None else pool in (stats.name, str(stats.coordinator_pid)))
        }
        if not chosen:
            raise click.ClickException(f"no {'shared pool' if pool is None else f'pool {pool!r}'} is running")
        if len(chosen) > 1 and pool is None and not everything:
            pids = ", ".join(str(stats.coordinator_pid) for stats in chosen.values())
            raise click.ClickException(f"several shared pools are running ({pids}): name one, or pass --all")
        for connection, stats in chosen.items():
            try:
                connection.ask(Reload)
            except (GpuPoolError, ValueError) as error:
                raise click.ClickException(f"pool {stats.coordinator_pid} was not reloaded: {error}") from None
            click.echo(f"Reloaded pool {stats.coordinator_pid} ({stats.name})")


def _all_stats(connections: list[Connection]) -> dict[Connection, PoolStats]:
    found = {}
    for connection in connections:
        with suppress(PoolBroken):
            found[connection] = pool_stats(connection)
    return found


def _measure(seconds: float) -> list[Report]:
    """The busy share is of these `seconds`."""
    with observe_pools() as (connections, silent):
        before = {w.pid: w.busy_seconds for stats in _all_stats(connections).values() for w in stats.workers}
        started = time.monotonic()
        time.sleep(seconds)
        reports = [dataclasses.asdict(stats) for stats in _all_stats(connections).values()]
    elapsed = time.monotonic() - started
    for address in silent:
        click.echo(f"The pool at {address} does not answer.", err=True)
    for worker in (worker for report in reports for worker in report["workers"]):
        worker["busy_share"] = min(max((worker["busy_seconds"] - before.get(worker["pid"], 0)) / elapsed, 0), 1)
        worker["memory"] = resident_memory(worker["pid"])
    return sorted(reports, key=lambda report: report["coordinator_pid"])


def _render(report: Report) -> Group:
    kind = "Shared pool" if report["is_shared"] else "Pool"
    batches = report["batches"]
    counts = ("callers", "queued", "running", "completed", "failed", "restarts")
    lines = {
        "residents": ", ".join(report["residents"]),
        "latency": "  ".join(f"{rank} {seconds * 1000:.1f} ms" for rank, seconds in report["latency"].items()),
        "batches": batches["count"]
        and f"{batches['count']:,}, of {batches['mean_rows']:.1f} rows on average and "
        f"{max(batches['sizes'])} at most; {batches['padding_share']:.0%} padding",
        "lost devices": ", ".join(report["lost_devices"]),
    }
    table = Table("worker", "pid", "device", "state", "busy", "completed", "memory", box=None, pad_edge=False)
    for w in report["workers"]:
        share, memory = f"{w['busy_share']:.0%}", f"{w['memory'] / 1e6:,.0f} MB"
        table.add_row(
            *map(Text, map(str, (w["index"], w["pid"], w["device"], w["state"], share, w["completed"], memory)))
        )
    return Group(
        Text(f"{kind} {report['coordinator_pid']}: {report['name']}", style="bold"),
        Text("  ".join(f"{name} {report[name]:,}" for name in counts)),
        *(Text(f"{name}: {text}") for name, text in lines.items() if text),
        table,
        "",
    )

"""`gpupool status` and `gpupool reload`."""

import dataclasses
import json
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import starmap
from typing import Any

import click
import msgspec

from gpupool.cli.advice import Watched, what_limits
from gpupool.client.connection.connection import Connection
from gpupool.client.monitoring import observe_pools, pool_stats
from gpupool.errors import GpuPoolError, PoolBroken
from gpupool.protocol import control
from gpupool.protocol.host import resident_memory
from gpupool.protocol.messages import Reload
from gpupool.protocol.stats import FUNCTIONS, PoolStats, ResidentStats

Report = dict[str, Any]  # a pool's statistics, or a part of them, as `--json` prints them


@click.command(short_help="Show the pools that are running, and what limits them.")
@click.argument("pool", required=False)
@click.option("--watch", is_flag=True, help="Refresh every two seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables, on one line for each refresh.")
def status(pool: str | None, watch: bool, as_json: bool) -> None:
    """Show the pools that you have running on this machine: their workers, their calls, and what limits each model.

    POOL picks one, by the name or the number that this command shows. Residents are the models and other objects
    that the workers have loaded. A resident's rows and times are means: rows in a batch, time in the queue, time for
    copies, and time in the model.
    """
    while True:
        reports = _measure(pool, 2.0 if watch else 0.5)
        if pool is not None and not reports and not watch:
            raise click.ClickException(f"no pool {pool!r} is running")
        if as_json:
            click.echo(json.dumps(reports))
        else:
            if watch:
                click.clear()
            lines = [line for report in reports for line in _lines(report)]
            click.echo("\n".join(lines) or "This user has no pool running.")
        if not watch:
            return


@click.command(short_help="Load new code and weights, without dropping a call.")
@click.argument("pool", required=False)
@click.option("--all", "everything", is_flag=True, help="Reload the pools of all your servers.")
@click.option(
    "--resident",
    metavar="NAME",
    help="Keep the workers, and load only this model again. `gpupool status` shows the names.",
)
def reload(pool: str | None, everything: bool, resident: str | None) -> None:
    """Replace a pool's workers without dropping a call, so that they load the code and weights that are on disk now.

    POOL is the name or the number that `gpupool status` shows. It may be left out when exactly one server's pool,
    which that command calls a shared pool, is running.
    """
    with observe_pools(_addresses(pool)) as (connections, _):
        chosen = {
            connection: stats
            for connection, stats in _all_stats(connections).items()
            if (stats.is_shared if pool is None else _is_called(stats, pool))
        }
        if not chosen:
            wanted = "shared pool" if pool is None else f"pool {pool!r}"
            raise click.ClickException(f"no {wanted} is running")
        if resident is not None:
            chosen = {connection: stats for connection, stats in chosen.items() if resident in stats.by_resident}
            if not chosen:
                raise click.ClickException(f"there is no resident {resident!r}: `gpupool status` shows their names")
        if len(chosen) > 1 and pool is None and not everything:
            pids = ", ".join(str(stats.coordinator_pid) for stats in chosen.values())
            raise click.ClickException(f"several shared pools are running ({pids}): name one, or pass --all")
        for connection, stats in chosen.items():
            try:
                connection.ask(partial(Reload, resident=resident))
            except (GpuPoolError, ValueError) as error:
                raise click.ClickException(f"pool {stats.coordinator_pid} was not reloaded: {error}") from None
            what = f"{resident} in pool" if resident else "pool"
            click.echo(f"Reloaded {what} {stats.coordinator_pid} ({stats.name})")


def _addresses(name: str | None) -> list[str]:
    """The pools to ask. With a name, no other pool is asked, as a frozen pool would hold the command up."""
    return [address for address in control.addresses() if not name or control.may_be_called(address, name)]


def _all_stats(connections: list[Connection]) -> dict[Connection, PoolStats]:
    """The statistics of each pool that is still running, and that this version of gpupool can read."""
    found = {}
    for connection in connections:
        try:
            found[connection] = pool_stats(connection)
        except PoolBroken:
            pass
        except msgspec.DecodeError:
            click.echo(f"The pool at {connection.address} runs another version of gpupool.", err=True)
    return found


def _is_called(stats: PoolStats, name: str) -> bool:
    return name in (stats.name, str(stats.coordinator_pid))


def _measure(name: str | None, seconds: float) -> list[Report]:
    """Watches the pools for some seconds, and reports on each. `name` picks one."""
    with observe_pools(_addresses(name)) as (connections, silent):
        before = {each: stats for each, stats in _all_stats(connections).items() if not name or _is_called(stats, name)}
        started = time.monotonic()
        time.sleep(seconds)
        after = _all_stats(list(before))
    elapsed = time.monotonic() - started
    for address in silent:
        click.echo(f"The pool at {address} does not answer, or runs another version of gpupool.", err=True)
    reports = [_report(before[connection], stats, elapsed) for connection, stats in after.items()]
    return sorted(reports, key=lambda report: report["coordinator_pid"])


def _report(before: PoolStats, stats: PoolStats, elapsed: float) -> Report:
    """A pool's statistics, with the means and the advice that follow from their change since `before`.

    A resident that has had no calls meanwhile gets its means from the pool's whole life.
    """
    report: Report = dataclasses.asdict(stats) | {"gpus": [dataclasses.asdict(gpu) for gpu in stats.gpus]}
    busy_before = {worker.pid: worker.busy_seconds for worker in before.workers}
    for worker in report["workers"]:
        busy_seconds = worker["busy_seconds"] - busy_before.get(worker["pid"], 0)
        worker["busy_share"] = min(max(busy_seconds / elapsed, 0), 1)
        worker["memory"] = resident_memory(worker["pid"])
    recent: dict[str, ResidentStats] = {
        name: each.plus(before.by_resident[name], times=-1) if name in before.by_resident else each
        for name, each in stats.by_resident.items()
    }
    shares = [worker["busy_share"] for worker in report["workers"]]
    watched = Watched(elapsed, len(shares), sum(shares) / max(len(shares), 1), recent)
    for name, resident in report["by_resident"].items():
        own = recent[name] if recent[name].model_time.count > 0 else stats.by_resident[name]
        resident["limited_by"] = what_limits(name, stats.by_resident[name], watched)
        resident["means"] = {
            "rows": own.mean_rows,
            "queue": own.queue_time.mean,
            "copies": own.copy_time.mean,
            "model": own.model_time.mean,
        }
    return report


def _lines(report: Report) -> Iterator[str]:
    """Yields the text that `gpupool status` prints for one pool."""
    kind = "Shared pool" if report["is_shared"] else "Pool"
    yield click.style(f"{kind} {report['coordinator_pid']}: {report['name']}", bold=True)
    counts = ("callers", "queued", "running", "completed", "failed", "restarts")
    yield "  ".join(f"{name} {report[name]:,}" for name in counts)
    if latency := report["latency"]:
        yield "latency: " + "  ".join(f"{rank} {seconds * 1000:.1f} ms" for rank, seconds in latency.items())
    batches = report["batches"]
    if batches["count"]:
        rows = f"{batches['mean_rows']:.1f} rows on average and {max(batches['sizes'])} at most"
        yield f"batches: {batches['count']:,}, of {rows}; {batches['padding_share']:.0%} padding"
    if report["lost_devices"]:
        yield "lost devices: " + ", ".join(report["lost_devices"])
    for name, cause in report["failed_residents"].items():
        yield f"{name} has failed: {cause}"
    yield from map(_gpu_line, report["gpus"])
    yield from _table("worker pid device state busy completed memory", map(_worker_row, report["workers"]))
    for worker in report["workers"]:
        if worker["running"]:
            verb = "running" if worker["state"] == "busy" else "loading"
            yield f"worker {worker['index']} has been {verb} {worker['running']} for {worker['running_seconds']:.1f} s"
    yield from _resident_lines(report)
    yield ""


def _resident_lines(report: Report) -> Iterator[str]:
    residents = {
        name: each
        for name, each in report["by_resident"].items()
        if name != FUNCTIONS or each["calls"] or each["queued"] or each["running"]
    }
    if residents:
        header = "resident calls errors queued rows queue copies model"
        yield from _table(header, starmap(_resident_row, residents.items()))
    seats = {worker["index"] for worker in report["workers"]}
    for name, resident in residents.items():
        loaded_in, reloads = resident["loaded_in"], resident["reload_time"]
        if set(loaded_in) != seats or reloads["seconds"]:
            where = ", ".join(f"worker {index}" for index in loaded_in) or "no worker"
            yield f"{name} is loaded in {where}; reloads: {sum(reloads['counts']):,}, in {reloads['seconds']:.2f} s"
        if resident["limited_by"]:
            yield f"{name} is limited by {resident['limited_by']}"


def _table(header: str, rows: Iterable[Iterable[object]]) -> Iterator[str]:
    cells = [header.split(), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _worker_row(worker: Report) -> list[object]:
    share, memory = f"{worker['busy_share']:.0%}", f"{worker['memory'] / 1e6:,.0f} MB"
    return [worker["index"], worker["pid"], worker["device"], worker["state"], share, worker["completed"], memory]


def _resident_row(name: str, resident: Report) -> list[object]:
    errors = ", ".join(f"{count:,} {kind}" for kind, count in resident["errors"].items()) or 0
    means = resident["means"]
    times = [f"{means[stage] * 1000:.1f} ms" for stage in ("queue", "copies", "model")]
    return [name, f"{resident['calls']:,}", errors, resident["queued"], f"{means['rows'] or 1:.1f}", *times]


def _gpu_line(gpu: Report) -> str:
    used, total, share = gpu["memory_used"], gpu["memory_total"], gpu["utilization"]
    memory = "memory unknown" if used is None or total is None else f"{used / 1e9:.1f} of {total / 1e9:.1f} GB"
    return f"{gpu['device']}: {memory}" + ("" if share is None else f", {share:.0%} in use")

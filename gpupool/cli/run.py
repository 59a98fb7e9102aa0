"""`gpupool run`."""

import json
import os
import signal
import sys
from typing import Any

import click

import gpupool
from gpupool.client.settings import parse_devices
from gpupool.jobs.errors import Paths

SOME_ITEMS_FAILED = 3


class _Terminated(KeyboardInterrupt):
    pass


def _pairs(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    if wrong := [pair for pair in given if "=" not in pair]:
        raise click.BadParameter(f"{wrong[0]!r} is not of the form NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given) or None


@click.command()
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DIR", help="The folder for the Parquet parts.")
@click.option("--preprocess", metavar="MODULE:FN", help="Turns an item into a feed.")
@click.option("--postprocess", metavar="MODULE:FN", help="Turns an item and its outputs into a row.")
@click.option("--outputs", metavar="NAMES", help="The outputs to compute, with commas between them.")
@click.option("--batch", type=click.IntRange(1), help="The most rows in a batch.  [default: 32]")
@click.option("--pad", metavar="NAME=VALUE", multiple=True, callback=_pairs, help="An input's fill value.")
@click.option("--provider", "providers", multiple=True, help="An execution provider, in order of preference.")
@click.option("--shard", metavar="I/N", help="Do only part I of N, counting from 0.")
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster.")
@click.option("--devices", default="auto", show_default=True, help="auto, cuda, cpu, or GPU positions such as 0,1.")
@click.option("--processes", type=click.IntRange(1), help="Workers that hold the model.")
@click.option("--cpu-processes", type=click.IntRange(1), help="Workers for pre- and post-processing.")
@click.option("--threads", type=click.IntRange(1), help="Compute threads for each of the model's workers.")
@click.option("--env", metavar="NAME=VALUE", multiple=True, callback=_pairs, help="A variable for the workers.")
@click.option("--timeout", type=float, help="Seconds that one item or batch may take in any one step.")
@click.option("--startup-timeout", type=float, help="Seconds for a worker to start or load the model.")
@click.option("--retries", type=click.IntRange(0), help="Further attempts after the model's worker is lost.")
@click.option("--max-memory", type=click.IntRange(1), help="Bytes beyond which a worker is replaced.")
@click.option("--maxtasksperchild", type=click.IntRange(1), help="Items or batches after which a worker is replaced.")
def run(model: str, inputs: tuple[str, ...], out: str, **options: Any) -> None:
    """Run MODEL over a data set, and write one row for each item. The same command again resumes.

    MODEL is an ONNX file, hf://owner/repo/file, or module:factory. An INPUT is a .txt, .jsonl, .csv, .parquet,
    .npy or .npz file, or a folder or glob of files.

    The exit status is 0 when all is done, 3 if some items failed, and 1 if the job could not go on.
    """
    sys.path.insert(0, os.getcwd())
    signal.signal(signal.SIGTERM, _terminate)
    options = {name: value for name, value in options.items() if value not in (None, ())}
    try:
        options["devices"] = parse_devices("--devices", options["devices"])
        if "outputs" in options:
            options["outputs"] = [name.strip() for name in options["outputs"].split(",")]
        if "pad" in options:
            options["pad"] = {name: _number_or_text(value) for name, value in options["pad"].items()}
        summary = gpupool.run_job(model, Paths(inputs), out, progress=True, **options)
    except (gpupool.GpuPoolError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt as stop:
        click.echo("Stopped. Run the same command again to resume.", err=True)
        raise SystemExit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)) from None
    click.echo(summary)
    raise SystemExit(SOME_ITEMS_FAILED if summary.failed else 0)


def _terminate(*_: object) -> None:
    raise _Terminated


def _number_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value

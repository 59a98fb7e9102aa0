"""`gpupool run`."""

import json
import os
import re
import signal
import sys
from enum import Enum
from typing import Any

import click

import gpupool
from gpupool.client.settings import parse_devices
from gpupool.jobs.errors import Paths, WrongOption

SOME_ITEMS_FAILED = 3


class _Terminated(KeyboardInterrupt):
    pass


def _pairs(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    if wrong := [pair for pair in given if "=" not in pair]:
        raise click.BadParameter(f"{wrong[0]!r} is not of the form NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given) or None


def _names(_: click.Context, option: click.Parameter, given: str | None) -> list[str] | None:
    return None if given is None else [name.strip() for name in given.split(",")]


def _env(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    if any(pair.startswith("=") for pair in given):
        raise click.BadParameter("a variable needs a name")
    return _pairs(context, option, given)


def _pad(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    return {name: _number_or_text(value) for name, value in (_pairs(context, option, given) or {}).items()} or None


def _shapes(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    shapes = {name: text.lower().split("x") for name, text in (_pairs(context, option, given) or {}).items()}
    if not all(size.isdecimal() or size == "n" for sizes in shapes.values() for size in sizes):
        raise click.BadParameter("write a shape as in embedding=384, mask=64x64 or boxes=Nx4")
    return {name: [None if size == "n" else int(size) for size in sizes] for name, sizes in shapes.items()} or None


def _providers(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[Any] | None:
    providers: list[Any] = []
    for name, _, text in (each.partition(":") for each in given):
        # A value may have commas, as TensorRT's shapes do.
        settings = _pairs(context, option, tuple(re.split(r",(?=\w+=)", text))) if text else None
        providers.append((name, settings) if settings else name)
    return providers or None


def _session_options(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    if (pairs := _pairs(context, option, given)) is None:
        return None
    options = gpupool.SessionOptions()
    for name, text in pairs.items():
        kind = type(getattr(options, name, None))
        try:
            if "." in name:
                options.add_session_config_entry(name, text)
            elif issubclass(kind, Enum) and not text.isdecimal():
                setattr(options, name, kind[click.Choice(list(kind.__members__), False).convert(text, option, context)])
            elif kind in (bool, int, str) or issubclass(kind, Enum):
                setattr(
                    options, name, {bool: click.BOOL, str: click.STRING}.get(kind, click.INT)(text, option, context)
                )
            else:
                raise ValueError(f"SessionOptions has no option {name!r}")
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
    return options


def _devices(_: click.Context, option: click.Parameter, given: str) -> str | list[int]:
    try:
        return parse_devices("it", given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_SECONDS = click.FloatRange(0, min_open=True)


@click.command()
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DIR", help="The folder for the Parquet parts.")
@click.option("--preprocess", metavar="MODULE:FN", help="Turns an item into a feed.")
@click.option("--collate", metavar="MODULE:FN", help="In its place, turns a list of items into one feed.")
@click.option("--postprocess", metavar="MODULE:FN", help="Turns an item and its outputs into its rows.")
@click.option("--format", help="text, jsonl, csv, tsv, parquet, npy, npz or paths.  [default: from the names]")
@click.option("--key", metavar="COLUMN", help="The column that names each item.  [default: key or id]")
@click.option("--keep", metavar="COLUMNS", callback=_names, help="Columns to copy to the output.")
@click.option("--columns", metavar="COLUMNS", callback=_names, help="Read only these, besides --key and --keep.")
@click.option("--limit", type=click.IntRange(1), help="Do only the first items. A later run goes on from there.")
@click.option("--outputs", metavar="NAMES", callback=_names, help="The outputs to compute, with commas between them.")
@click.option("--shape", "shapes", metavar="COLUMN=SIZES", multiple=True, callback=_shapes, help="As in vector=384.")
@click.option("--batch", type=click.IntRange(1), help="The most rows in a batch.  [default: 32]")
@click.option("--pad", metavar="NAME=VALUE", multiple=True, callback=_pad, help="An input's fill value.")
@click.option(
    "--provider",
    "providers",
    metavar="NAME[:OPTION=VALUE,...]",
    multiple=True,
    callback=_providers,
    help="An execution provider, in order of preference.",
)
@click.option(
    "--session-option",
    "sess_options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_session_options,
    help="An attribute of SessionOptions, or a config entry.",
)
@click.option("--shard", metavar="I/N", help="Do only part I of N, counting from 0.")
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster.")
@click.option(
    "--devices", default="auto", callback=_devices, help="auto (the default), cuda, cpu, or GPU positions such as 0,1."
)
@click.option("--processes", type=click.IntRange(1), help="Workers that hold the model.")
@click.option("--cpu-processes", type=click.IntRange(1), help="Workers for pre- and post-processing.")
@click.option("--threads", type=click.IntRange(1), help="Compute threads for each of the model's workers.")
@click.option("--env", metavar="NAME=VALUE", multiple=True, callback=_env, help="A variable for the workers.")
@click.option("--timeout", type=_SECONDS, help="Seconds that one item or batch may take in any one step.")
@click.option("--startup-timeout", type=_SECONDS, help="Seconds for a worker to start or load the model.")
@click.option("--retries", type=click.IntRange(0), help="Further attempts after the model's worker is lost.")
@click.option("--max-memory", type=click.IntRange(1), help="Bytes beyond which a worker is replaced.")
@click.option("--maxtasksperchild", type=click.IntRange(1), help="Items or batches after which a worker is replaced.")
def run(model: str, inputs: tuple[str, ...], out: str, **options: Any) -> None:
    """Run MODEL over a data set, and write each item's rows. The same command again resumes.

    MODEL is an ONNX file, hf://owner/repo/file, or module:factory. An INPUT is a .txt, .jsonl, .csv, .parquet,
    .npy or .npz file, plain or compressed, or a folder or glob of such files or of others, which are passed as paths.

    The exit status is 0 when all is done, 3 if some items failed, 1 if the job could not go on, and 2 if the command
    line is wrong.
    """
    sys.path.insert(0, os.getcwd())
    signal.signal(signal.SIGTERM, _terminate)
    options = {name: value for name, value in options.items() if value is not None}
    try:
        summary = gpupool.run_job(model, Paths(inputs), out, progress=True, **options)
    except WrongOption as error:
        raise click.UsageError(str(error)) from None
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

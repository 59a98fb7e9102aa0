"""`gpupool run`."""

import json
import os
import re
import signal
import sys
from enum import Enum
from functools import partial
from typing import Any

import click

import gpupool
from gpupool.client.settings import parse_devices
from gpupool.jobs.errors import Paths, WrongOption

SOME_ITEMS_FAILED = 3


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a job as Ctrl-C does."""


# These callbacks turn an option's text into the value that `run_job` takes, or into None if it was not given.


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
                members = click.Choice(list(kind.__members__), case_sensitive=False)
                setattr(options, name, kind[members.convert(text, option, context)])
            elif kind in (bool, int, str) or issubclass(kind, Enum):
                parse = {bool: click.BOOL, str: click.STRING}.get(kind, click.INT)
                setattr(options, name, parse(text, option, context))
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


_count = partial(click.option, type=click.IntRange(1), metavar="N")
_seconds = partial(click.option, type=click.FloatRange(0, min_open=True), metavar="SECONDS")


@click.command(short_help="Run a model over a data set, into Parquet files.")
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DIR", help="A new folder, or this job's own. It may be s3://BUCKET/DIR.")
@click.option("--preprocess", metavar="MODULE:FN", help="FN(item) returns the model's inputs, as a dict by name.")
@click.option("--collate", metavar="MODULE:FN", help="In place of --preprocess, FN(items) returns a whole batch.")
@click.option("--postprocess", metavar="MODULE:FN", help="FN(item, outputs) returns a dict, a list of dicts, or None.")
@click.option(
    "--format",
    metavar="NAME",
    help="text, jsonl, json, csv, tsv, parquet, arrow, webdataset, npy or npz; or paths, to make each file one item. "
    "It may have options, as in 'csv:header=3:sep=;:encoding=cp1252'.  [default: from the files' names]",
)
@click.option("--key", metavar="COLUMN", help="The input's column that names each item.  [default: key or id]")
@click.option("--keep", metavar="A,B", callback=_names, help="Columns of the input to copy to the output.")
@click.option("--columns", metavar="A,B", callback=_names, help="Read only these columns, besides --key and --keep.")
@_count("--limit", help="Do only the first N items. A later run goes on from there.")
@click.option("--outputs", metavar="A,B", callback=_names, help="The model's outputs to compute.  [default: all]")
@click.option(
    "--shape",
    "shapes",
    metavar="COLUMN=SIZES",
    multiple=True,
    callback=_shapes,
    help="Store an output column as lists of fixed size, as in embedding=384 or boxes=Nx4. Repeatable.",
)
@_count("--batch", help="The most rows in a batch.  [default: 32]")
@click.option(
    "--pad",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_pad,
    help="Pad the model's input NAME with VALUE, so that items of different lengths can share a batch. Repeatable.",
)
@click.option(
    "--provider",
    "providers",
    metavar="NAME[:OPTION=VALUE,...]",
    multiple=True,
    callback=_providers,
    help="An execution provider, such as TensorrtExecutionProvider. Repeat it in order of preference.",
)
@click.option(
    "--session-option",
    "sess_options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_session_options,
    help="An attribute of SessionOptions, or a config entry if NAME has a dot. Repeatable.",
)
@click.option("--shard", metavar="I/N", help="Do only the items whose index % N is I. All shards use one --out.")
@click.option("--ray", metavar="ADDRESS", help="Run on the Ray cluster at this address, which may be auto.")
@click.option(
    "--devices",
    metavar="WHICH",
    default="auto",
    callback=_devices,
    help="Where the model runs: auto, cuda, cpu, or GPU positions such as 0,1.  [default: auto]",
)
@_count("--processes", help="Workers that hold the model.  [default: one for each GPU, or else for each core]")
@_count("--cpu-processes", help="Workers for pre- and post-processing, without --ray.  [default: one for each core]")
@_count("--threads", help="Compute threads for each of the model's workers.")
@click.option(
    "--env",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_env,
    help="Set this in the workers' environment. Repeatable.",
)
@_seconds("--timeout", help="Fail an item or batch that takes longer in any one step.")
@_seconds("--startup-timeout", help="The longest that a worker may take to start or load the model.")
@_count("--retries", type=click.IntRange(0), help="Further attempts at an item whose model's worker has died.")
@_count("--max-memory", metavar="BYTES", help="Replace a worker whose memory has grown past this.")
@_count("--maxtasksperchild", help="Replace each of the model's workers after N items or batches.")
def run(model: str, inputs: tuple[str, ...], out: str, **options: Any) -> None:
    """Run MODEL on each item of a data set, and write the results as Parquet files. After any stop, the same command
    resumes.

    MODEL is an ONNX file, hf://owner/repo/file, or module:factory for a Python object that is called with each item.

    An INPUT is a file, a folder or a quoted glob, on a disk or at an address such as s3://bucket/folder. In .txt,
    .jsonl, .json, .csv, .tsv, .parquet, .arrow, .npy and .npz files, each line or row is an item. Any other file, such
    as an image, is one item, which your functions get as a local path.

    \b
    For example, with the functions prepare and finish in ./steps.py:
      gpupool run model.onnx lines.txt --out results \\
        --preprocess steps:prepare --postprocess steps:finish

    Without --preprocess, an item's columns feed the model's inputs of the same names. Without --postprocess, the
    model's outputs are the row. In Python, gpupool.read_job(DIR) gives the rows as a table.

    One pool holds the model, and another runs your functions. --env, --startup-timeout and --max-memory apply to both.

    The exit status is 0 when all is done, 3 if some items failed, 1 if the job could not go on, and 2 if the command
    line is wrong. It is 130 after Ctrl-C, and 143 after SIGTERM.
    """
    sys.path.insert(0, os.getcwd())  # for the user's MODULE:FN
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

"""The public functions: `run_job` checks a job's options and runs it, and `read_job` reads its folder as a table."""

import errno
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpupool.errors import JobError
from gpupool.jobs.errors import WrongOption, import_extra
from gpupool.jobs.progress import JobSummary
from gpupool.model.options import SessionOptions

if TYPE_CHECKING:
    import pyarrow


def run_job(
    model: Any,
    inputs: str | os.PathLike[str] | Iterable[Any],
    out: str | os.PathLike[str],
    *,
    preprocess: Callable[..., Any] | str | None = None,
    collate: Callable[..., Any] | str | None = None,
    postprocess: Callable[..., Any] | str | None = None,
    format: str | None = None,
    key: str | None = None,
    keep: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    limit: int | None = None,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, int | Sequence[int | None]] | None = None,
    batch: int | None = None,
    pad: Mapping[str, Any] | None = None,
    providers: Sequence[Any] | None = None,
    sess_options: SessionOptions | None = None,
    shard: str | tuple[int, int] = (0, 1),
    ray: str | None = None,
    cpu_processes: int | None = None,
    progress: bool = False,
    **pool_options: Any,
) -> JobSummary:
    """Runs `model` on each input and writes its rows to `out`. The same call again resumes.

    Args:
        model: An ONNX model, or a factory (a callable or "module:name") whose result is called with each item.
        inputs: A file, folder or glob, on a disk or in an object store, or any iterable with a fixed order.
        out: The folder for the Parquet files: a path, or an address such as s3://bucket/folder. It must
            be new, empty, or this same job's.
        preprocess: `preprocess(item)` returns a feed. Without it, arrays and columns feed the inputs by name.
        collate: In place of `preprocess`, `collate(items)` returns one feed with a row for each item.
        postprocess: `postprocess(item, outputs)` returns a row as a dict, a list of rows, or None. Without it, the
            outputs are the row.
        format: "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "webdataset", "npy" or "npz", with any
            options, as in "csv:header=3:encoding=cp1252". With "paths", each file is one item.
        key: The input's column that becomes the output's `key`. By default one named key or id.
        keep: Columns of the input to copy to the output.
        columns: The only columns to read, besides the key and those that are kept.
        limit: Does only the input's first items. A later run may go on from there.
        outputs: The names of the outputs to compute.
        shapes: By column of the output, the shape of its tensors, as in `{"embedding": 384, "boxes": (None, 4)}`.
            Such a column holds lists of fixed size.
        batch: The most rows in a batch: by default 32, if the model can be batched.
        pad: The fill value of each input whose length may differ, so that items of any length can share a batch.
        providers: The execution providers, as for `InferenceSession`.
        sess_options: The session's options, as for `InferenceSession`.
        shard: "I/N" or (I, N) does only the items whose index leaves I when divided by N.
        ray: The address of a Ray cluster to run on.
        cpu_processes: Workers for pre- and post-processing. By default one per usable core.
        progress: Whether to show the job's progress on stderr.
        pool_options: Options for the model's `Pool`, such as `devices`, `processes` and `timeout`.

    Returns:
        A summary of this run. An item that fails raises nothing, so check the summary's `failed`.

    Raises:
        JobError: The job was refused, or could not go on.
    """
    import_extra("pyarrow", "jobs")  # only now, so that `help(gpupool)` works without it
    from gpupool.jobs.job import Job
    from gpupool.jobs.locations import locate
    from gpupool.jobs.names import Format
    from gpupool.jobs.plan import Plan

    index, shards = _parse_shard(shard)
    is_import_name = isinstance(model, str) and ":" in model and "/" not in model and not os.path.exists(model)
    is_factory = callable(model) or is_import_name
    if is_factory and (outputs or pad or batch or providers or sess_options):
        raise WrongOption(
            "outputs, batch, pad, providers and session options are for an ONNX model; a factory's method uses @batched"
        )
    if collate and (preprocess or pad or is_factory):
        raise WrongOption("collate makes an ONNX model's whole batch, and so takes the place of preprocess and pad")
    for name, value in (("batch", batch), ("limit", limit)):
        if value is not None and value < 1:
            raise WrongOption(f"{name} must be at least 1, not {value}")
    if ray and cpu_processes:
        raise WrongOption("cpu_processes is for one machine: on Ray, each of the cluster's CPUs prepares items")
    if ray and not isinstance(pool_options.get("devices", "auto"), str):
        raise WrongOption("on Ray, devices must be auto, cuda or cpu: Ray says which GPUs a job gets")
    if own := {"index", "key"}.intersection(_names("keep", keep)):
        raise WrongOption(f"keep cannot have {min(own)!r}, which is the job's own column. Make it the key instead.")
    plan = Plan(
        model=model,
        is_factory=is_factory,
        preprocess=preprocess,
        collate=collate,
        postprocess=postprocess,
        outputs=list(_names("outputs", outputs)) or None,
        batch=batch,
        pad={name: np.asarray(fill).tolist() for name, fill in pad.items()} if pad else None,
        providers=list(providers) if providers else None,
        sess_options=sess_options,
        shapes={name: _shape(name, shape) for name, shape in (shapes or {}).items()},
        format=Format.parse(format) if format else None,
        key=key,
        keep=_names("keep", keep),
        columns=_names("columns", columns),
        limit=limit,
        shard=index,
        shards=shards,
        ray=ray,
        cpu_processes=cpu_processes,
        progress=progress,
        pool_options=pool_options,
    )
    folder = locate(out)
    try:
        return Job(plan, inputs, folder).run()
    except OSError as error:
        advice = ""
        if not folder.is_local:
            advice = " Once the store can be reached and written to, the same command resumes."
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = " Make room, and run the same command again to resume."
        raise JobError(f"the job in {folder} stopped: {error}.{advice}") from error


def read_job(folder: str | os.PathLike[str]) -> "pyarrow.Table":
    """The rows of a job's output folder, as one Arrow table in the input's order."""
    import_extra("pyarrow", "jobs")
    from gpupool.jobs.folder import Folder
    from gpupool.jobs.locations import locate
    from gpupool.jobs.parts import read_folder

    return read_folder(Folder(locate(folder)))


def _parse_shard(shard: str | tuple[int, int]) -> tuple[int, int]:
    parts = [str(part).strip() for part in (shard.split("/") if isinstance(shard, str) else shard)]
    if len(parts) != 2 or not all(map(str.isdecimal, parts)) or int(parts[0]) >= int(parts[1]):
        raise WrongOption(f"shard must be I/N with I from 0 to N-1, not {shard!r}")
    return int(parts[0]), int(parts[1])


def _names(option: str, names: Sequence[str] | None) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"{option} must be a list, such as [{names!r}]")
    return tuple(dict.fromkeys(() if names is None else names))


def _shape(name: str, shape: int | Sequence[int | None]) -> tuple[int | None, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not sizes or not all(size is None or (isinstance(size, int | np.integer) and size > 0) for size in sizes):
        raise WrongOption(f"the shape of {name!r} must be a size, or sizes such as (None, 384), not {shape!r}")
    return tuple(size and int(size) for size in sizes)

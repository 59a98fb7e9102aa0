"""`run_job`: a model over a data set, into a folder of Parquet parts."""

import errno
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gpupool.errors import JobError
from gpupool.jobs.digests import digest
from gpupool.jobs.engines import local_engine, ray_engine
from gpupool.jobs.errors import Paths, import_extra
from gpupool.jobs.fingerprints import function_fingerprint, model_fingerprint
from gpupool.jobs.folder import Folder
from gpupool.jobs.progress import JobSummary, Progress
from gpupool.jobs.steps import Function, Plan


def run_job(
    model: Any,
    inputs: str | os.PathLike[str] | Iterable[Any],
    out: str | os.PathLike[str],
    *,
    preprocess: Function = None,
    postprocess: Function = None,
    outputs: Sequence[str] | None = None,
    batch: int | None = None,
    pad: Mapping[str, Any] | None = None,
    providers: Sequence[Any] | None = None,
    shard: str | tuple[int, int] = (0, 1),
    ray: str | None = None,
    cpu_processes: int | None = None,
    progress: bool = False,
    **pool_options: Any,
) -> JobSummary:
    """Runs `model` on each input and writes one row for each to `out`. The same call again resumes.

    Args:
        model: An ONNX model, or a factory (a callable or "module:name") whose result is called with each item.
        inputs: A data file, a folder, a glob, or any iterable with a fixed order.
        preprocess: `preprocess(item)` returns a feed. Without it, arrays and columns feed the inputs by name.
        postprocess: `postprocess(item, outputs)` returns a row as a dict. Without it, the outputs are the row.
        outputs: The names of the outputs to compute.
        batch: The most rows in a batch: by default 32, if the model can be batched.
        pad: The fill value of each input whose length may differ.
        shard: "I/N" or (I, N) does only the items whose index leaves I when divided by N.
        ray: The address of a Ray cluster to run on.
        cpu_processes: Workers for pre- and post-processing. By default one per usable core.
        pool_options: For the model's `Pool`.

    An item that fails is recorded and counted in the summary. `JobError` is for a job that cannot go on.
    """
    import_extra("pyarrow", "jobs")  # only now, so that `help(gpupool)` works without it
    from gpupool.jobs.driver import HOPELESS_AFTER, Driver
    from gpupool.jobs.inputs import open_inputs
    from gpupool.jobs.parts import Parts
    from gpupool.jobs.resuming import remaining

    index, shards = _parse_shard(shard)
    is_factory = callable(model) or (
        isinstance(model, str) and ":" in model and "/" not in model and not os.path.exists(model)
    )
    if isinstance(outputs, str):
        raise TypeError(f"outputs must be a list, such as [{outputs!r}]")
    if is_factory and (outputs or pad or batch or providers):
        raise JobError("outputs, batch, pad and providers are for an ONNX model; a factory's method uses @batched")
    if batch is not None and batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    pad = {name: np.asarray(fill).tolist() for name, fill in pad.items()} if pad else None
    if ray and cpu_processes:
        raise JobError("cpu_processes is for one machine: on Ray, each of the cluster's CPUs prepares items")
    fingerprints = {
        "model": function_fingerprint(model) if is_factory else model_fingerprint(model),
        "preprocess": function_fingerprint(preprocess),
        "postprocess": function_fingerprint(postprocess),
    }
    names, providers = list(outputs) if outputs else None, list(providers) if providers else None
    plan = Plan(model, is_factory, preprocess, postprocess, names, batch, pad, providers, pool_options, fingerprints)
    folder = Folder(Path(out).expanduser().absolute(), index)
    try:
        source = open_inputs(inputs, folder.path, shards > 1)
        # Only what changes the results is compared. Devices, batch sizes and the like may differ between runs.
        job: dict[str, Any] = {
            **fingerprints,
            "inputs": source.fingerprint,
            "outputs": names,
            "pad": pad,
            "shards": shards,
        }
        job["env"] = digest(dict(pool_options["env"])) if pool_options.get("env") else None
        given = {
            "model": _name(model),
            "inputs": _name(inputs),
            "batch": batch,
            "providers": plan.providers and repr(plan.providers),
        }
        with folder.claimed(job, given):
            parts = Parts(folder, has_stamps=source.stamp is not None)
            done = parts.read_done()
            items = remaining(source, done, index, shards)
            first = next(items, None)
            total = None if source.total is None else len(range(index, source.total, shards))
            skipped = int(done.items[index::shards].sum())
            if first is None:
                folder.errors.unlink(missing_ok=True)
                return Progress(total, skipped, False).summary(folder.errors)
            earlier_failures = folder.errors.read_bytes().count(b"\n") if folder.errors.exists() else 0
            patience = None if done.items.any() else HOPELESS_AFTER + 4 * earlier_failures
            if progress and total is not None:
                print(f"{total:,} {source.kind}", file=sys.stderr)
            with (
                ray_engine(plan, ray) if ray else local_engine(plan, cpu_processes) as engine,
                open(folder.errors, "w") as errors,
            ):
                if progress and engine.unbatched_because:
                    print(f"Items run one at a time, as {engine.unbatched_because}.", file=sys.stderr)
                with closing(Progress(total, skipped, progress)) as meter:
                    Driver(engine, parts, errors, meter, patience).run(chain([first], items))
            if not meter.failed:
                folder.errors.unlink()
            return meter.summary(folder.errors)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = " Make room, and run the same command again to resume." if is_full else ""
        raise JobError(f"the job in {folder.path} stopped: {error}.{advice}") from error


def _parse_shard(shard: str | tuple[int, int]) -> tuple[int, int]:
    parts = [str(part).strip() for part in (shard.split("/") if isinstance(shard, str) else shard)]
    if len(parts) != 2 or not all(map(str.isdecimal, parts)) or int(parts[0]) >= int(parts[1]):
        raise ValueError(f"shard must be I/N with I from 0 to N-1, not {shard!r}")
    return int(parts[0]), int(parts[1])


def _name(given: Any) -> Any:
    if isinstance(given, Paths):
        return list(given[:20])
    return os.fspath(given) if isinstance(given, str | os.PathLike) else type(given).__name__

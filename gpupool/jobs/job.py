"""One run of a job: agrees with the folder on what the job is, finds what is missing, and has the driver do it.

If a check of batching fails, rows that came from batches may be wrong. The manifest first gains `unbatched`, and
only then are their parts removed, so that the next run completes the removal after a kill. From then on, every run
in that folder runs its items singly.
"""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gpupool.digests import NO_STAMP, digest, portable_digest
from gpupool.errors import JobError
from gpupool.jobs import format_1
from gpupool.jobs.driver import HOPELESS_AFTER, Driver
from gpupool.jobs.engines import Inspection, local_engine, ray_engine
from gpupool.jobs.file_readers import PATHS, Format
from gpupool.jobs.folder import FORMAT_VERSION, Folder, Manifest, ShardIsBusy
from gpupool.jobs.identity import function_fingerprint, model_fingerprint, record_weights, require_same_weights
from gpupool.jobs.inputs import ReadOptions, Source, as_paths, open_inputs
from gpupool.jobs.items import Bundle
from gpupool.jobs.parts import INDEX, MergedRowsAreWrong, Parts
from gpupool.jobs.progress import JobSummary, Progress
from gpupool.jobs.resuming import Resumption
from gpupool.jobs.steps import Plan

_logger = logging.getLogger("gpupool")


@dataclass(frozen=True)
class RunSettings:
    """The options of `run_job` that neither the workers nor the manifest know of."""

    limit: int | None
    ray: str | None
    cpu_processes: int | None
    shows_progress: bool


class Job:
    """A job in its folder. The constructor opens the input, and refuses a folder that holds another job's results."""

    def __init__(
        self, plan: Plan, inputs: Any, out: Path, reading: ReadOptions, shards: int, settings: RunSettings
    ) -> None:
        self._out, self._shards, self._settings = out, shards, settings
        self._started = time.monotonic()
        self._remade = 0  # items whose rows were removed because a check of batching failed
        folder = Folder(out)
        manifest = folder.manifest()
        stored = manifest if manifest and _has_results(folder, manifest) else None
        version = stored["gpupool_format"] if stored else FORMAT_VERSION
        fingerprints = {
            "model": function_fingerprint(plan.model, version) if plan.is_factory else model_fingerprint(plan.model),
            "preprocess": function_fingerprint(plan.preprocess, version),
            "collate": function_fingerprint(plan.collate, version),
            "postprocess": function_fingerprint(plan.postprocess, version),
        }
        self._source, of_inputs = self._open(inputs, reading, stored)
        labels = self._source.labels
        features = reading.columns or [n for n in self._source.column_names if n not in (labels.key, *labels.keep)]
        self._plan = replace(plan, version=version, fingerprints=fingerprints, labels=labels, features=features)
        self._manifest = self._new_manifest(inputs, reading, of_inputs)
        if stored:
            self._require_same_job(stored)

    def _new_manifest(self, inputs: Any, reading: ReadOptions, of_inputs: dict[str, Any]) -> Manifest:
        """The manifest that this job would write. Its `job` has all that changes the results, and is compared."""
        plan, paths = self._plan, as_paths(inputs)
        env, calls = plan.pool_options.get("env"), plan.sess_options.calls if plan.sess_options else []
        initializers = [call for call in calls if "initializer" in call[0]]
        job = {
            **plan.fingerprints,
            **of_inputs,
            "keep": reading.keep or None,
            "columns": reading.columns or None,
            "outputs": plan.outputs,
            "shapes": plan.shapes or None,
            "pad": plan.pad,
            "shards": self._shards,
            "env": digest(dict(env)) if env else None,
            "initializers": portable_digest(initializers) if initializers else None,
        }
        given = {
            "model": str(plan.model) if isinstance(plan.model, str | Path) else type(plan.model).__name__,
            "inputs": list(paths[:20]) if paths else type(inputs).__name__,
            "batch": plan.batch,
            "providers": plan.providers and repr(plan.providers),
        }
        as_read_back: Manifest = json.loads(json.dumps({"gpupool_format": plan.version, "job": job, "given": given}))
        return as_read_back

    def _open(self, inputs: Any, reading: ReadOptions, stored: Manifest | None) -> tuple[Source, dict[str, Any]]:
        """The source, and the manifest's fields for it. A stored job's format and key need not be given again."""
        if stored and stored["gpupool_format"] == 1:
            source, fingerprint = format_1.open_inputs(inputs, self._out, self._shards > 1)
            format = None if reading.format == source.format else reading.format
            return source, {"inputs": fingerprint, "format": format and str(format), "key": reading.key}
        if stored and as_paths(inputs) and stored["job"]["format"]:
            reading = replace(reading, format=reading.format or Format.parse(stored["job"]["format"]))
        if stored and reading.format != Format(PATHS):
            reading = replace(reading, key=reading.key or stored["job"]["key"])
        source = open_inputs(inputs, self._out, reading)
        return source, {"format": source.format and str(source.format), "key": source.labels.key}

    def run(self, shard: int) -> JobSummary:
        """Does what is missing of one shard."""
        summary = self._run_until_right(shard)
        # A shard that ended before a check failed has lost its merged rows, and nobody else would make them again.
        for other in _unfinished_shards(Folder(self._out).manifest() or {}):
            if other != shard and self._source.can_repeat and self._settings.limit is None:
                with suppress(ShardIsBusy):
                    more = self._run_until_right(other)
                    errors = summary.errors if summary.failed else more.errors
                    summary = replace(summary, failed=summary.failed + more.failed, errors=errors)
        return replace(summary, remade=self._remade, seconds=time.monotonic() - self._started)

    def _run_until_right(self, shard: int) -> JobSummary:
        """Runs a shard, and runs it again without batches if a check of batching fails."""
        folder = Folder(self._out, shard)
        try:
            return self._run(folder)
        except MergedRowsAreWrong:
            _logger.warning("a check of batching has failed, so the rows that came from batches are made again, singly")
            with folder.locked():
                self._remove_merged_rows(folder)
            if not self._source.can_repeat:
                raise JobError(
                    "a check of batching failed, and the rows that came from batches were removed. These inputs can be "
                    "read only once: run the job again to make those rows singly."
                ) from None
            return self._run(folder)

    def _run(self, folder: Folder) -> JobSummary:
        source, limit = self._source, self._settings.limit
        total = source.count(folder.shard, self._shards, limit)
        parts = Parts(folder, self._plan.version)
        resumption = Resumption(source, folder, parts, self._shards)
        with self._claimed(folder, parts, resumption) as is_unbatched:
            items = resumption.remaining(limit)
            first = next(items, None)
            is_shown = self._settings.shows_progress and first is not None
            if is_shown and total is not None:
                print(f"{total:,} {source.kind}", file=sys.stderr)
            progress = Progress(total, resumption.done(limit))
            if first is not None:
                plan = replace(self._plan, batch=1) if is_unbatched else self._plan
                self._drive(plan, folder, parts, progress, chain([first], items), resumption.has_results)
            source.require_unchanged()
            with folder.updating() as manifest:
                if "unbatched" in manifest and not is_unbatched:  # another shard has removed this one's rows
                    raise MergedRowsAreWrong
                if limit is None and folder.shard in _unfinished_shards(manifest):
                    manifest["unbatched"]["unfinished"].remove(folder.shard)
            if not progress.failed and (first is not None or limit is None):
                folder.errors.unlink(missing_ok=True)
        notes = np.concatenate([resumption.notes, *parts.notes])
        notes.sort()  # equal keys have equal notes, which are now neighbours
        missing = int(np.count_nonzero(notes == NO_STAMP))
        return replace(
            progress.summary(folder.errors),
            rows=parts.rows,
            replaced=resumption.replaced,
            blank=source.blank,
            ignored_files=source.ignored_files,
            missing_keys=missing,
            repeated_keys=int(np.count_nonzero(notes[1:] == notes[:-1])) - max(missing - 1, 0),
        )

    @contextmanager
    def _claimed(self, folder: Folder, parts: Parts, resumption: Resumption) -> Iterator[bool]:
        """Holds the shard, having brought the folder in line with this job and its input.

        It gives True if a check of batching has ever failed in this folder.
        """
        folder.path.mkdir(parents=True, exist_ok=True)
        resumption.prepare()
        edition = self._source.edition()
        if folder.parts():
            require_same_weights((folder.manifest() or {}).get("weights", {}))
        with ExitStack() as stack:
            with folder.locked():
                stack.enter_context(folder.claimed())
                manifest, has_other_runs = folder.manifest(), folder.has_other_runs()
                # With no results there is nothing to mix, so a job that failed at once can simply be mended.
                if manifest and (has_other_runs or _has_results(folder, manifest)):
                    self._require_same_job(manifest)
                    if has_other_runs and manifest.get("edition", edition) != edition:
                        raise JobError(f"another shard of {folder.path} is running on different inputs right now")
                else:
                    folder.record(manifest := self._manifest)
                if "unbatched" in manifest:
                    self._remove_merged_rows(folder)
                resumption.settle()
                parts.begin()
                with folder.updating() as recorded:
                    recorded["edition"] = edition
            yield "unbatched" in manifest

    def _require_same_job(self, recorded: Manifest) -> None:
        job = self._manifest["job"]
        if changed := [name for name in job if job[name] != recorded["job"].get(name)]:
            raise JobError(
                f"{self._out} holds a job with different {' and '.join(changed)}, and results must not be mixed. "
                "Undo the change to resume it, or choose another folder."
            )

    def _remove_merged_rows(self, folder: Folder) -> None:
        """Removes every shard's rows that came from batches. Call it under the folder's lock."""
        parts = Parts(folder, self._plan.version)
        merged = parts.merged()
        ledgers = [ledger for path, ledger in parts.ledgers().items() if path in merged]
        shards = {shard for ledger in ledgers for shard in np.unique(ledger[INDEX] % self._shards).tolist()}
        with folder.updating() as manifest:
            manifest["unbatched"] = {"unfinished": sorted({*shards, *_unfinished_shards(manifest)})}
        for path in merged:
            path.unlink()
        self._remade += sum(ledger.shape[1] for ledger in ledgers)

    def _drive(
        self, plan: Plan, folder: Folder, parts: Parts, progress: Progress, items: Iterator[Bundle], has_results: bool
    ) -> None:
        """Starts the engine, and takes the items through it."""
        settings = self._settings
        earlier_failures = folder.errors.read_bytes().count(b"\n") if folder.errors.exists() else 0
        # Each run gets further than the last, in case the input only begins with bad items.
        patience = None if has_results else HOPELESS_AFTER + 4 * earlier_failures

        def verify(inspection: Inspection) -> None:
            if inspection.has_failed_check:
                with folder.locked():  # before the pools are stopped, which takes a while
                    self._remove_merged_rows(folder)
                raise MergedRowsAreWrong
            if inspection.weights:
                with folder.updating() as manifest:
                    record_weights(manifest.setdefault("weights", {}), inspection.weights)

        starting = ray_engine(plan, settings.ray) if settings.ray else local_engine(plan, settings.cpu_processes)
        with starting as engine:
            if settings.shows_progress and engine.unbatched_because:
                print(f"Items run one at a time, as {engine.unbatched_because}.", file=sys.stderr)
            verify(engine.inspect())
            progress.start(settings.shows_progress)
            with open(folder.errors, "w") as errors, closing(progress):
                Driver(engine, parts, plan.labels, errors, progress, patience, verify).run(items)
            verify(engine.inspect())


def _has_results(folder: Folder, manifest: Manifest) -> bool:
    """Whether the folder has rows, or had some that are being made again."""
    return bool(folder.parts()) or "unbatched" in manifest


def _unfinished_shards(manifest: Manifest) -> list[int]:
    """The shards that lost rows to a failed check of batching, and have not yet made them again."""
    return list(manifest.get("unbatched", {}).get("unfinished", []))

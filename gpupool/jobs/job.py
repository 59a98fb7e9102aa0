"""One run of a job: checks that the folder holds this job, finds the missing items, and has the driver run them.

If a check of batching fails, rows that came from batches may be wrong. The manifest first gains `unbatched`, and
only then are their parts removed, so that the next run completes the removal after a kill. From then on, every run
in that folder runs its items singly. `unbatched.unfinished` lists the shards that still have rows to make again.
"""

import json
import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpupool.digests import NO_STAMP, digest, portable_digest
from gpupool.errors import JobError
from gpupool.jobs import format_1, identity
from gpupool.jobs.claims import Displaced
from gpupool.jobs.driver import Driver
from gpupool.jobs.engines import Inspection, local_engine, ray_engine
from gpupool.jobs.file_readers import Outline
from gpupool.jobs.folder import FORMAT_VERSION, Folder, Manifest
from gpupool.jobs.inputs import Dataset, as_paths, open_inputs
from gpupool.jobs.items import Bundle
from gpupool.jobs.locations import Location
from gpupool.jobs.names import PATHS, Format
from gpupool.jobs.parts import INDEX, MergedRowsAreWrong, Parts, without_doubles
from gpupool.jobs.plan import Plan
from gpupool.jobs.progress import JobSummary, Progress
from gpupool.jobs.resuming import Resumption

_logger = logging.getLogger("gpupool")
_OUTLINES = msgspec.msgpack.Decoder(dict[int, Outline])
_SECRETS = re.compile(r"(?<=://)[^/]*@|\?\w+=.*")  # the parts of an address that may hold a key or a password


class Job:
    """A job in its folder. The constructor opens the input, and refuses a folder that holds another job's results."""

    def __init__(self, plan: Plan, inputs: Any, out: Location) -> None:
        self._out = out
        self._started = time.monotonic()
        self._remade = 0  # items whose rows were removed because a check of batching failed
        self._outlines_saved = 0  # how many of the input files' outlines the folder has
        folder = Folder(out)
        manifest = folder.manifest()
        stored = manifest if manifest and _has_results(folder, manifest) else None
        version = stored["gpupool_format"] if stored else FORMAT_VERSION
        fingerprint = partial(identity.function_fingerprint, version=version)
        fingerprints = {"model": fingerprint(plan.model) if plan.is_factory else identity.model_fingerprint(plan.model)}
        for role in ("preprocess", "collate", "postprocess"):
            fingerprints[role] = fingerprint(getattr(plan, role))
        plan = replace(plan, version=version, fingerprints=fingerprints)
        self._dataset, input_fields = _open(plan, inputs, out, stored)
        self._plan = replace(plan, rules=self._dataset.rules)
        self._manifest = self._new_manifest(inputs, input_fields)
        if stored:
            self._require_same_job(stored)
            identity.require_same_files(stored.get("weights", {}))

    def _new_manifest(self, inputs: Any, input_fields: dict[str, Any]) -> Manifest:
        """The manifest that this job would write.

        Its `job` has every option that changes the results, and `features` the order of the input's columns. Later
        runs compare both. `given` is only for people to read.
        """
        plan, paths = self._plan, as_paths(inputs)
        env = plan.pool_options.get("env")
        option_calls = plan.sess_options.calls if plan.sess_options else []
        initializers = [call for call in option_calls if "initializer" in call[0]]  # weights that the options supply
        job = {
            **plan.fingerprints,
            **input_fields,
            "keep": plan.keep or None,
            "columns": plan.columns or None,
            "outputs": plan.outputs,
            "shapes": plan.shapes or None,
            "pad": plan.pad,
            "shards": plan.shards,
            "env": digest(dict(env)) if env else None,
            "initializers": portable_digest(initializers) if initializers else None,
        }
        given = {
            "model": str(plan.model) if isinstance(plan.model, str | Path) else type(plan.model).__name__,
            "inputs": [_SECRETS.sub("", name) for name in paths[:20]] if paths else type(inputs).__name__,
            "batch": plan.batch,
            "providers": plan.providers and repr(plan.providers),
        }
        features = list(map(str, plan.rules.features))
        manifest = {"gpupool_format": plan.version, "job": job, "features": features, "given": given}
        return dict(json.loads(json.dumps(manifest)))  # as it would be read back

    def _require_same_job(self, recorded: Manifest) -> None:
        job, earlier = self._manifest["job"], recorded["job"]
        changed = [name for name in job if job[name] != earlier.get(name)]
        # A format's options may be added later, as for a new file. The stamps show whether they change any item.
        if _format_name(job) == _format_name(earlier):
            changed = [name for name in changed if name != "format"]
        now, then = self._manifest["features"], recorded.get("features", ())
        if [name for name in now if name in then] != [name for name in then if name in now]:
            changed.append("order of columns")
        if changed:
            is_from_script = any("modules" in (self._plan.fingerprints.get(role) or ()) for role in changed)
            note = " A script's function counts with the values that it uses, and each dict's order."
            raise JobError(
                f"{self._out} holds a job with different {' and '.join(changed)}, and results must not be mixed. "
                f"Undo the change to resume it, or choose another folder.{note if is_from_script else ''}"
            )

    def run(self) -> JobSummary:
        """Runs the items of the plan's shard that the folder lacks."""
        summary, folder = self._run_until_right(self._plan.shard), Folder(self._out)
        # A failed check also removes the rows of shards that have ended, so this run makes those rows again.
        for other in _unfinished_shards(folder.manifest() or {}):
            has_ended = other != self._plan.shard and other not in folder.claim.shards_claimed()
            if has_ended and self._dataset.can_repeat and self._plan.limit is None:
                with suppress(Displaced):
                    more = self._run_until_right(other)
                    errors = summary.errors if summary.failed else more.errors
                    summary = replace(summary, failed=summary.failed + more.failed, errors=errors)
        return replace(summary, remade=self._remade, seconds=time.monotonic() - self._started)

    def _run_until_right(self, shard: int) -> JobSummary:
        """Runs a shard, and runs it again without batches if a check of batching fails."""
        try:
            return self._run(Folder(self._out, shard))
        except MergedRowsAreWrong:
            _logger.warning("a check of batching has failed, so the rows that came from batches are removed")
            if not self._dataset.can_repeat and not self._plan.is_factory:
                raise JobError(
                    "a check of batching failed, and the rows that came from batches were removed. These inputs can be "
                    "read only once: run the job again to make those rows singly."
                ) from None
        return self._run(Folder(self._out, shard))

    def _run(self, folder: Folder) -> JobSummary:
        plan, dataset = self._plan, self._dataset
        with suppress(msgspec.DecodeError):  # the saved outlines only save time
            saved = folder.read(folder.outlines, lambda file: _OUTLINES.decode(file.read())) or {}
            dataset.outlines |= {file.origin: saved[file.origin] for file in dataset.files if file.origin in saved}
        self._outlines_saved = len(dataset.outlines)
        parts = Parts(folder, plan.version)
        resumption = Resumption(dataset, parts, folder.shard, plan.shards)
        total = dataset.count(folder.shard, plan.shards, plan.limit)  # it skips the files that were just read
        with folder.claim.held(digest([self._manifest["job"], dataset.edition])[:8]):
            is_unbatched = self._adopt_folder(folder, parts)
            resumption.settle()
            parts.begin()
            items = resumption.remaining(plan.limit)
            progress = Progress(total, resumption.done(plan.limit))
            if (first := next(items, None)) is not None:
                if plan.progress and total is not None:
                    print(f"{total:,} {dataset.kind}", file=sys.stderr)
                plan = replace(plan, batch=1) if is_unbatched else plan
                self._drive(plan, folder, parts, progress, chain([first], items), resumption.has_results)
            dataset.require_unchanged()
            self._save_outlines(folder, growth=1.0)
            if folder.claim.has_cut_off_a_write:
                parts.renumber(without_doubles)
            folder.update(partial(self._note_finished, folder.shard, is_unbatched))
            if not progress.failed and (first is not None or plan.limit is None):
                folder.remove(folder.errors)
        key_digests = np.concatenate([resumption.key_digests, *parts.key_digests])
        key_digests.sort()  # so that those of equal keys are neighbours
        missing = int(np.count_nonzero(key_digests == NO_STAMP))
        errors = self._out / folder.errors
        return replace(
            progress.summary(Path(errors.path) if errors.is_local else str(errors)),
            rows=parts.rows,
            replaced=resumption.replaced,
            blank=dataset.blank,
            ignored_files=dataset.ignored_files,
            missing_keys=missing,
            repeated_keys=int(np.count_nonzero(key_digests[1:] == key_digests[:-1])) - max(missing - 1, 0),
        )

    def _save_outlines(self, folder: Folder, growth: float) -> None:
        """Keeps the outlines of the input's files for later runs, if their number has grown by this factor."""
        dataset = self._dataset
        if len(dataset.outlines) > growth * self._outlines_saved:
            folder.claim.write(folder.outlines, msgspec.msgpack.encode(dataset.outlines))
            self._outlines_saved = len(dataset.outlines)

    def _adopt_folder(self, folder: Folder, parts: Parts) -> bool:
        """Records this job in the folder, and returns whether a check of batching has ever failed there."""

        def adopt(manifest: Manifest) -> None:
            is_same = all(manifest.get(name) == self._manifest[name] for name in ("gpupool_format", "job", "features"))
            if manifest and _has_results(folder, manifest):
                self._require_same_job(manifest)
            elif not is_same or folder.claim.shards_claimed() == {folder.shard}:
                manifest.clear()  # there is nothing to mix, so a job that failed at once can simply be mended
                manifest.update(self._manifest)

        manifest = folder.update(adopt)
        folder.mark_end()
        if "unbatched" not in manifest:
            return False
        if any(footer.is_merged for footer in parts.footers().values()):
            self._remove_merged_rows(folder, parts)
        if self._plan.is_factory:
            raise JobError(
                f"a session that the factory builds failed a check of batching, so the rows in {self._out} were "
                "removed. Build it without `batching`, and choose another folder."
            )
        return True

    def _note_finished(self, shard: int, is_unbatched: bool, manifest: Manifest) -> None:
        """Takes the shard off the manifest's list of those that have rows to make again."""
        if "unbatched" in manifest and not is_unbatched:  # another shard has removed this one's rows
            raise MergedRowsAreWrong
        if self._plan.limit is None and shard in _unfinished_shards(manifest):
            manifest["unbatched"]["unfinished"].remove(shard)

    def _remove_merged_rows(self, folder: Folder, parts: Parts) -> None:
        """Removes every shard's rows that came from batches."""
        with folder.claim.locked():
            merged = {name: footer.ledger[INDEX] for name, footer in parts.footers().items() if footer.is_merged}
            shards = {shard for indexes in merged.values() for shard in np.unique(indexes % self._plan.shards).tolist()}
            unfinished = sorted({*shards, *_unfinished_shards(folder.manifest() or {})})
            folder.update(lambda manifest: manifest.update(unbatched={"unfinished": unfinished}))
            for name in merged:
                folder.remove(name)
        self._remade += sum(map(len, merged.values()))

    def _drive(
        self, plan: Plan, folder: Folder, parts: Parts, progress: Progress, items: Iterator[Bundle], has_results: bool
    ) -> None:
        """Starts the engine, and takes the items through it."""
        recorded: dict[str, identity.FileDigest] = {}  # the files that this run has compared with the manifest's

        def verify(inspection: Inspection) -> None:
            if inspection.has_failed_check:
                self._remove_merged_rows(folder, parts)
                raise MergedRowsAreWrong
            if not inspection.files.items() <= recorded.items():
                folder.update(lambda manifest: identity.record(manifest.setdefault("weights", {}), inspection.files))
                recorded.update(inspection.files)
            self._save_outlines(folder, growth=1.05)

        with ray_engine(plan) if plan.ray else local_engine(plan) as engine:
            if plan.progress and engine.unbatched_because:
                print(f"Items run one at a time, as {engine.unbatched_because}.", file=sys.stderr)
            progress.start(plan.progress, engine.workers())
            with closing(progress), self._dataset.helped_by(engine.call, engine.workers()):
                Driver(engine, folder, parts, plan.rules, progress, has_results, verify).run(items)


def _open(plan: Plan, inputs: Any, out: Location, stored: Manifest | None) -> tuple[Dataset, dict[str, Any]]:
    """Opens the dataset, and gives the manifest's fields for it. A stored job's format and key are the defaults."""
    if plan.version < 3 and plan.format == Format("json"):  # in those releases, "json" meant JSON lines
        plan = replace(plan, format=Format("jsonl"))
    if plan.version == 1:
        dataset, fingerprint = format_1.open_inputs(inputs, out, plan.shards > 1)
        format = None if plan.format == dataset.format else plan.format
        return dataset, {"inputs": fingerprint, "format": format and str(format), "key": plan.key}
    if stored and as_paths(inputs) and stored["job"]["format"]:
        plan = replace(plan, format=plan.format or Format.parse(stored["job"]["format"]))
    if stored and plan.format != Format(PATHS):
        plan = replace(plan, key=plan.key or stored["job"]["key"])
    dataset = open_inputs(inputs, out, plan)
    return dataset, {"format": dataset.format and str(dataset.format), "key": dataset.rules.key}


def _format_name(job: dict[str, Any]) -> str:
    return str(job.get("format")).partition(":")[0]


def _has_results(folder: Folder, manifest: Manifest) -> bool:
    """Whether the folder has rows, or had some that are being made again."""
    return bool(folder.parts()) or "unbatched" in manifest


def _unfinished_shards(manifest: Manifest) -> list[int]:
    """The shards that lost rows to a failed check of batching, and have not yet made them again."""
    return list(manifest.get("unbatched", {}).get("unfinished", []))

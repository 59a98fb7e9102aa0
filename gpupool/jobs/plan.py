"""What a job is, as its workers need to know it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gpupool
from gpupool.errors import JobError
from gpupool.jobs.chunks import Labels
from gpupool.jobs.fingerprints import on_disk
from gpupool.jobs.folder import FORMAT_VERSION
from gpupool.jobs.tables import Shape

Function = Callable[..., Any] | str | None


@dataclass(frozen=True)
class Plan:
    model: Any
    is_factory: bool
    preprocess: Function
    collate: Function
    postprocess: Function
    outputs: list[str] | None
    batch: int | None
    pad: dict[str, Any] | None
    providers: list[Any] | None
    sess_options: gpupool.SessionOptions | None
    shapes: dict[str, Shape]  # that the user has declared
    pool_options: dict[str, Any]
    # From the folder and the input:
    version: int = FORMAT_VERSION
    fingerprints: dict[str, Any] = field(default_factory=dict)
    labels: Labels = field(default_factory=Labels)
    features: Sequence[str] = ()  # the columns that are neither the key nor kept

    @property
    def max_batch(self) -> int:
        return self.batch or 32

    @property
    def may_merge(self) -> bool:
        """Whether the pool is to make batches of the items' feeds."""
        return not self.is_factory and self.collate is None and self.batch != 1

    def require_unchanged(self) -> None:
        for role, now in on_disk(self.fingerprints, self.model, self.version).items():
            if now != self.fingerprints[role]:
                raise JobError(f"a worker has started with another {role} than the job did. Undo the change to resume.")

    def load_model(self, pool: gpupool.Pool) -> tuple[Any, str | None]:
        """The model's handle, and why it is not batched, if it is not."""
        if self.is_factory:
            return pool.load(self.model), None
        if not self.may_merge:
            return pool.session(self.model, self.sess_options, self.providers), None
        batching = gpupool.Batching(self.max_batch, pad=self.pad)
        session = pool.session(self.model, self.sess_options, self.providers, batching=batching)
        reason = session.why_unbatched()
        return session, reason and reason.partition(". ")[0]

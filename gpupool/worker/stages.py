"""How a resident offers a method in three stages, so that the host's work can overlap with the device's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from gpupool.description import Description
from gpupool.protocol.messages import Overlap, Verdict
from gpupool.values.payloads import Merged


class Stages(ABC):
    """One method, as prepare, run and finish. It runs no code of the user's, and it is safe to repeat.

    Arguments may be read-only views of a caller's segment. `prepare` and `finish` may be called on another
    thread while a run is under way, and what is prepared may never be run.
    """

    overlap: Overlap
    verdict: Verdict | None = None  # on its batches, if it checks them
    last_run_seconds = float("inf")  # kept by the pipeline

    @abstractmethod
    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Makes one call ready to run."""

    @abstractmethod
    def prepare_batch(self, calls: list[Any] | Merged) -> Any:
        """Makes a batch ready to run, from each call's arguments or from those that a caller has merged."""

    @abstractmethod
    def run(self, prepared: Any, restart_clock: Callable[[], object]) -> Any:
        """Does the device's work, without the GIL. Each run of the model gets a `timeout` of its own."""

    @abstractmethod
    def finish(self, ran: Any) -> Any:
        """The call's result. For a batch it is `Merged`, or a list with each call's result."""


class StagedResident(ABC):
    """A resident that has methods with stages. The worker knows no more of it than this."""

    _stages: dict[str, Stages]

    @abstractmethod
    def _describe(self, methods: list[str]) -> Description:
        """What its handles get to know."""


def stages_of(resident: object) -> dict[str, Stages]:
    """By method. It asks the resident's class, as a user's object may answer anything."""
    return resident._stages if StagedResident in type(resident).__mro__ else {}  # type: ignore[attr-defined]

"""Says of each call which others it can be batched with. The coordinator sees only this, never the values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpupool.wire.description import Batchable
from gpupool.wire.messages import Spread, Trait
from gpupool.wire.pickling import Pickled, unpickle

_MAX_LENGTH = 1 << 40


@dataclass
class Batcher:
    """For one method of one resident."""

    described: Batchable

    @cached_property
    def _length(self) -> Callable[[Any], int] | None:
        return None if self.described.length is None else unpickle(Pickled(self.described.length, ()))

    def arrange(self, spread: Spread, item: Any) -> tuple[Spread, Any]:
        """Calls merge only in one form, however their arguments were written."""
        if self.described.layout is not None and spread in (Spread.FULL, Spread.STAR):
            args, kwargs = item if spread is Spread.FULL else (item, {})
            given = dict(zip(("output_names", "input_feed", "run_options"), args, strict=False)) | kwargs
            is_plain = len(given) == len(args) + len(kwargs) and given.pop("run_options", None) is None
            if is_plain and given.keys() == {"output_names", "input_feed"}:
                return Spread.STAR, (given["output_names"], given["input_feed"])
        return spread, item

    def trait(self, spread: Spread, item: Any) -> Trait | None:
        """None is for a call that runs alone. So a wrong one is never merged, and gets its own error."""
        layout = self.described.layout
        try:
            if layout is None:
                length = 1 if self._length is None else int(self._length(item))
                return (0, 1, min(max(length, 1), _MAX_LENGTH)) if spread is Spread.ONE else None
            names, feed = item
            if spread is not Spread.STAR or not isinstance(feed, Mapping) or isinstance(names, str):
                return None
            trait = layout.trait(names, {name: _as_array(value) for name, value in feed.items()})
        except Exception:
            return None
        return trait if trait is not None and trait[1] <= self.described.limits.max_batch else None


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, list | int | float) else value

"""Runs the calls of a batch as one run, in one of a few shapes where the session is on a device.

No answer comes from a merged, padded or split run until `proofs.py` has shown that way to be safe for the outputs
that are asked for. Until then, and for good if a proof fails, a plainer way gives the answers. After that, one call
now and then is also run alone, and if it differs then calls run singly.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from gpupool import context
from gpupool.batching.layout import ROWS, Axes, Forms, Layout, Sizes
from gpupool.batching.merging import Empty, cut, merge, totals_of
from gpupool.batching.packing import length_bucket, row_bucket
from gpupool.protocol.messages import MERGING, Verdict
from gpupool.values.payloads import Merged
from gpupool.worker.health import broke_device, is_out_of_memory
from gpupool.worker.onnx.comparing import difference
from gpupool.worker.onnx.proofs import Feed as Feed
from gpupool.worker.onnx.proofs import Outputs as Outputs
from gpupool.worker.onnx.proofs import Prover, Refuted, RunModel, Undecided, misfit

T = TypeVar("T")

_SPOT_CHECK_EVERY = 32
_ATTEMPTS_BEFORE_WARNING = 4


class Batch(NamedTuple):
    """Calls that are ready to run as one."""

    names: Sequence[str]  # of the outputs
    feed: Feed
    sizes: list[Sizes]  # of each call
    totals: Sizes  # of the feed, which a bucket makes larger than its calls need


@dataclass
class _Proved:
    """What is known of the calls that ask for one list of outputs."""

    padding_claim: str  # the verdict's name for the claim that padding leaves these outputs as they are
    axes: list[Axes] | None = None  # of the outputs, once rows are proved not to affect each other
    padding: float = 0.0  # the most that has proved harmless, as a share of a call's own length
    checked: set[tuple[bool, bool]] = field(default_factory=set)  # the kinds of batch that have passed a spot check
    attempts: Counter[str] = field(default_factory=Counter)  # by claim: the batches that have come while it is unproved


class Merger:
    """Merges, pads and splits one session's calls, as far as that has been proved safe.

    Several threads may use it at once. None waits for another's proof, as its timeout would run meanwhile.
    """

    def __init__(self, layout: Layout, max_batch: int, on_cpu: bool) -> None:
        self.forms = Forms(layout)
        self.verdict = Verdict()
        self._layout = layout
        self._max_batch = max_batch
        self._on_cpu = on_cpu
        self._proved: dict[tuple[str, ...], _Proved] = {}
        self._batches = 0
        self._unfit: set[Sizes] = set()  # buckets that the model refuses, as when they pass its longest input

    @property
    def refusal(self) -> str | None:
        """Why calls now run singly, or None while they may merge."""
        return self.verdict.refuted.get(MERGING)

    # Preparing

    def merge(self, names: Sequence[str], feeds: list[Feed], empty: Empty) -> Batch | None:
        """Merges calls into memory from `empty`, or gives None if they cannot run as one."""
        forms = [self.forms.of(names, feed) for feed in feeds]
        kinds = {None if form is None else form.key.kind for form in forms}
        if self.refusal is not None or len(kinds) > 1 or None in kinds:
            return None
        sizes = [form.sizes for form in forms if form]
        totals = self._bucket(names, totals_of(sizes))
        return Batch(names, merge(self._layout, feeds, sizes, totals, empty), sizes, totals)

    def adopt(
        self, names: Sequence[str], feed: Feed, merged: Merged, page_locked: Callable[[Feed], Feed], empty: Empty
    ) -> Batch | None:
        """Takes on a batch that a caller has merged, or gives None if the session no longer merges in that way."""
        form, layout = self.forms.of(names, feed), self._layout
        if self.refusal is not None or form is None or merged.axes != layout.axes_of(merged.names):
            return None
        if not layout.can_pad(names) and len({size[1:] for size in merged.sizes}) > 1:
            return None
        totals = self._bucket(names, form.sizes)
        feed = page_locked(feed) if totals == form.sizes else merge(layout, [feed], [form.sizes], totals, empty)
        return Batch(names, feed, merged.sizes, totals)

    def fill_bucket(self, names: Sequence[str], feed: Feed, empty: Empty) -> Batch | None:
        """Rounds one call up to its bucket, or gives None if it should run as it is."""
        form = None if self._on_cpu or self.refusal else self.forms.of(names, feed)
        if form is None or form.key.rows > self._max_batch or self._bucket(names, form.sizes) == form.sizes:
            return None
        return self.merge(names, [feed], empty)

    def buckets_up_to(self, names: Sequence[str], feed: Feed) -> Iterator[Feed]:
        """A feed for each bucket that calls no longer than this one can fall in, made from its first row."""
        form = None if self._on_cpu else self.forms.of(names, feed)
        if form is None:
            return
        rows = {row_bucket(count, self._max_batch) for count in range(1, self._max_batch + 1)}
        lengths = [{size} for size in self._bucket(names, form.sizes)[1:]]
        if len(lengths) == 1 and self._may_pad(names):  # with several, their combinations would be too many
            lengths[0].update(length_bucket(length) for length in range(2, form.sizes[1]))
        for totals in extremes_first(product(rows, *lengths), math.prod):
            size = (1, *map(min, form.sizes[1:], totals[1:]))
            yield merge(self._layout, self._calls(feed, [size]), [size], totals, np.empty)

    def _bucket(self, names: Sequence[str], exact: Sizes) -> Sizes:
        """The sizes to run at. A device gets few, as it plans afresh for each shape and replays those that recur."""
        if self._on_cpu:
            return exact
        lengths = map(length_bucket, exact[1:]) if self._may_pad(names) else exact[1:]
        bucket = (row_bucket(exact[ROWS], self._max_batch), *lengths)
        return exact if bucket in self._unfit else bucket

    def _may_pad(self, names: Sequence[str]) -> bool:
        return self._layout.can_pad(names) and self._known(names).padding_claim not in self.verdict.refuted

    def _known(self, names: Sequence[str]) -> _Proved:
        key = tuple(names)
        return self._proved.get(key) or self._proved.setdefault(key, _Proved(f"padding for {list(names)}"))

    # Running

    def run(self, batch: Batch, run_model: RunModel) -> Merged | list[Outputs]:
        """Runs a batch in the fastest way that is proved safe. The outputs are still merged, or else listed by call."""
        known = self._known(batch.names)
        padding = math.prod(batch.totals[1:]) / min([math.prod(size[1:]) for size in set(batch.sizes)]) - 1
        if self.refusal is not None or not (known.axes or self._prove_rows(known, batch, run_model)):
            return self._each_alone(batch, run_model)
        if padding and (
            known.padding_claim in self.verdict.refuted
            or not (known.padding or self._prove_padding(known, batch, run_model))
        ):
            return self._each_length_apart(batch, run_model)
        kind = len(batch.sizes) > 1, padding > 0  # whether it is merged, and whether it is padded
        is_first = kind not in known.checked
        # If the first padded batch goes wrong, padding is to blame. If a later one does, merging may be too.
        claim = known.padding_claim if padding and is_first else MERGING
        try:
            merged = self._run_merged(known, batch, run_model)
            self._batches += 1
            # A little padding can hide in rounding what a lot would show, and some faults show only on some data.
            if is_first or padding > 2 * known.padding or self._batches % _SPOT_CHECK_EVERY == 0:
                self._spot_check(batch, merged, padding > 0, run_model)
                known.checked.add(kind)
                known.padding = max(padding, known.padding)
        except Refuted as reason:
            self._refute(claim, str(reason))
            return self.run(batch, run_model)
        except Exception as error:
            if not is_first or broke_device(error):
                raise
            alone = self._each_alone(batch, run_model)  # which raises if the fault is a call's
            if not is_out_of_memory(error):
                self._refute(claim, f"calls that ran alone failed as a batch: {error}")
            return alone
        if (known.padding_claim if padding else MERGING) not in self.verdict.used:
            self.verdict.used |= {MERGING, known.padding_claim} if padding else {MERGING}
            context.report(self.verdict)
        return merged

    def run_call(self, names: Sequence[str], feed: Feed, run_model: RunModel) -> Outputs:
        """Runs one call. If it has more rows than `max_batch`, it is split and joined again."""
        most, form = self._max_batch, None if self.refusal else self.forms.of(names, feed)
        if form is None or (rows := form.key.rows) <= most:
            return run_model(names, feed)
        known, lengths = self._known(names), form.sizes[1:]
        axes = known.axes or self._prove_rows(known, Batch(names, feed, [form.sizes], form.sizes), run_model)
        parts: list[Outputs] = []
        for start in range(0, rows if axes else 0, most):
            exact = (min(most, rows - start), *lengths)
            part, totals = self._rows(feed, start, start + most), self._bucket(names, exact)
            if totals != exact:
                part = merge(self._layout, [part], [exact], totals, np.empty)
            # The last row counts as a call of its own, so that a spot check has one to run alone.
            sizes = [(count, *lengths) for count in (exact[ROWS] - 1, 1) if count]
            parts += by_call(self.run(Batch(names, part, sizes, totals), run_model))
        if not axes or self.refusal is not None:  # rows that mix cannot be split either
            return run_model(names, feed)
        columns = zip(axes, zip(*parts, strict=True), strict=True)
        return [np.concatenate(pieces, its_axes.index(ROWS)) for its_axes, pieces in columns]

    def _run_merged(self, known: _Proved, batch: Batch, run_model: RunModel) -> Merged:
        try:
            outputs = run_model(batch.names, batch.feed)
        except Exception as error:
            if batch.totals == totals_of(batch.sizes) or broke_device(error):
                raise
            merged = self._run_merged(known, self._exact(batch), run_model)
            if not is_out_of_memory(error):
                self._unfit.add(batch.totals)  # only now, as the fault might have been a call's
            return merged
        assert known.axes is not None
        if problem := misfit(batch.names, outputs, known.axes, batch.totals):
            raise Refuted(problem)
        return Merged(outputs, known.axes, batch.sizes)

    def _each_alone(self, batch: Batch, run_model: RunModel, places: Sequence[int] | None = None) -> list[Outputs]:
        return [run_model(batch.names, feed) for feed in self._calls(batch.feed, batch.sizes, places)]

    def _each_length_apart(self, batch: Batch, run_model: RunModel) -> list[Outputs]:
        """Runs a padded batch without its padding. Calls of equal lengths still merge."""
        groups: dict[Sizes, list[int]] = {}
        for place, size in enumerate(batch.sizes):
            groups.setdefault(size[1:], []).append(place)
        outputs: dict[int, Outputs] = {}
        for lengths, places in groups.items():
            feeds, sizes = self._calls(batch.feed, batch.sizes, places), [batch.sizes[place] for place in places]
            totals = (self._bucket(batch.names, totals_of(sizes))[ROWS], *lengths)
            if [totals] == sizes:
                outputs[places[0]] = run_model(batch.names, feeds[0])
            else:
                group = Batch(batch.names, merge(self._layout, feeds, sizes, totals, np.empty), sizes, totals)
                outputs.update(zip(places, by_call(self.run(group, run_model)), strict=True))
        return [outputs[place] for place in range(len(batch.sizes))]

    def _exact(self, batch: Batch) -> Batch:
        """The same calls as a batch that is not rounded up to a bucket."""
        feeds, totals = self._calls(batch.feed, batch.sizes), totals_of(batch.sizes)
        return Batch(batch.names, merge(self._layout, feeds, batch.sizes, totals, np.empty), batch.sizes, totals)

    def _calls(self, feed: Feed, sizes: list[Sizes], places: Sequence[int] | None = None) -> list[Feed]:
        """The feeds that a merged one was made of."""
        merged = Merged(list(feed.values()), self._layout.axes_of(feed), sizes)
        return [dict(zip(feed, arrays, strict=True)) for arrays in cut(merged, places)]

    def _rows(self, feed: Feed, start: int, stop: int) -> Feed:
        return {name: array[start:stop] if name in self._layout.inputs else array for name, array in feed.items()}

    # Checking

    def _prove_rows(self, known: _Proved, batch: Batch, run_model: RunModel) -> list[Axes] | None:
        prover = Prover(self._layout, batch.names, run_model, self._on_cpu)

        def prove() -> list[Axes]:
            try:
                return prover.prove_rows(batch.feed)  # at the bucket's lengths, which the device will see again
            except Undecided:
                if len({size[1:] for size in [batch.totals, *batch.sizes]}) == 1:
                    raise
                return prover.prove_rows(self._calls(batch.feed, batch.sizes, [0])[0])

        known.axes = self._try_proof(known, MERGING, prove) or known.axes
        return known.axes

    def _prove_padding(self, known: _Proved, batch: Batch, run_model: RunModel) -> float:
        places = sorted(range(len(batch.sizes)), key=lambda place: math.prod(batch.sizes[place][1:]))
        prover, shortest = Prover(self._layout, batch.names, run_model, self._on_cpu), batch.sizes[places[0]]

        def prove() -> Sizes:
            assert known.axes is not None
            return prover.prove_padding(
                self._calls(batch.feed, batch.sizes, places), shortest, batch.totals, known.axes
            )

        if longer := self._try_proof(known, known.padding_claim, prove):
            known.padding = math.prod(longer[1:]) / math.prod(shortest[1:]) - 1
        return known.padding

    def _try_proof(self, known: _Proved, claim: str, prove: Callable[[], T]) -> T | None:
        """Gives a proof's result, or None. An undecided one is tried again at the 2nd, 4th, 8th batch and so on."""
        known.attempts[claim] = attempt = known.attempts[claim] + 1
        try:
            return prove() if attempt.bit_count() == 1 else None
        except Refuted as reason:
            self._refute(claim, str(reason))
        except Undecided as reason:
            if attempt >= _ATTEMPTS_BEFORE_WARNING:
                context.warn(f"a session goes without {claim} until that is proved safe. So far, {reason}")
        return None

    def _spot_check(self, batch: Batch, merged: Merged, is_padded: bool, run_model: RunModel) -> None:
        """Runs one of a batch's most padded calls alone, and compares. Successive checks take those calls in turn."""
        lengths = [math.prod(size[1:]) for size in batch.sizes]
        least = min(lengths)
        places = [place for place, length in enumerate(lengths) if length == least]
        place = places[(self._batches // _SPOT_CHECK_EVERY - 1) % len(places)]
        (alone,) = self._each_alone(batch, run_model, [place])
        if problem := difference(cut(merged, [place])[0], alone, self._on_cpu):
            raise Refuted(f"a {'padded' if is_padded else 'merged'} batch did not match its calls run alone: {problem}")

    def _refute(self, claim: str, reason: str) -> None:
        self.verdict.refuted = {claim: reason} | self.verdict.refuted
        context.report(self.verdict)
        fate = "run singly" if claim == MERGING else "merge only with calls of equal length"
        context.warn(f"calls to a session will {fate} from now on, as {reason}")


def extremes_first(items: Iterable[T], size: Callable[[T], int]) -> list[T]:
    """The order for a warm-up: the largest, the smallest, and then the rest.

    An arena then grows only once. TensorRT builds an engine at each new minimum or maximum, and so builds only two.
    """
    ordered = sorted(items, key=size)
    return ordered[-1:] + ordered[:-1]


def by_call(outputs: Merged | list[Outputs]) -> list[Outputs]:
    return cut(outputs) if isinstance(outputs, Merged) else outputs

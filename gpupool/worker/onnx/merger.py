"""Runs the calls of a batch as one run, in one of a few shapes where the session is on a device.

No answer comes from a merged, padded or split run until `proofs.py` has shown that way to be safe for the outputs
that are asked for. Until then, and for good if a proof fails, a plainer way gives the answers. What is proved or
refuted is a *claim*: either that calls may merge, or that one list of outputs may be padded. The coordinator passes a
refuted claim on to every worker, until a reload.

A proof cannot try every value and length. So before a batch is answered, a *spot check* runs one of its calls again
alone and compares. It does so for:

- the first batch of each kind: merged or not, and padded or not;
- a batch with over twice the padding that has been checked so far;
- the first padded call whose length leaves each remainder of 16;
- every 32nd batch, at a length that has not been checked if there is one.

If a spot check fails, that batch and all later calls run singly. Only if it fails on the first padded batch is padding
alone given up.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpupool import context
from gpupool.batching.layout import ROWS, Form, Forms, Layout, Sizes, totals_of
from gpupool.batching.merging import Empty, cut, cut_copies, merge
from gpupool.batching.packing import length_bucket, row_bucket
from gpupool.model.options import RunOptions
from gpupool.protocol.messages import MERGING, Verdict
from gpupool.values.payloads import Merged
from gpupool.worker.health import broke_device, is_out_of_memory
from gpupool.worker.onnx.comparing import Columns, difference
from gpupool.worker.onnx.proofs import Feed, Outputs, Prover, Refuted, RunModel, Undecided, misfit

T = TypeVar("T")

_SPOT_CHECK_EVERY = 32
_STRIDE = 16  # a padded call is checked if it is the first whose length leaves its remainder of this
_MOST_LENGTHS = 4096  # that are remembered as checked
_CALLS_NOTED = 8  # of a checked batch, to show the usual size of each column
_ATTEMPTS_BEFORE_WARNING = 4


class Batch(NamedTuple):
    """Calls that are ready to run as one. A lone call is a batch of one."""

    names: Sequence[str]  # of the outputs
    feed: Feed
    sizes: Sequence[Sizes] = ()  # of each call; none for a call that runs just as it was given
    totals: Sizes = ()  # of the feed, which a bucket makes larger than its calls need
    run_options: Any = None


@dataclass
class _Proved:
    """What is known of the calls that ask for one list of outputs."""

    padding_claim: str  # the verdict's name for the claim that padding leaves these outputs as they are
    columns: Columns | None = None  # of the outputs, once rows are proved not to affect each other
    padding: float = 0.0  # the most padding that has proved harmless, as a share of a call's own length
    checked: set[tuple[bool, bool]] = field(default_factory=set)  # the kinds of batch that have passed a spot check
    lengths: set[Sizes] = field(default_factory=set)  # of the calls that have passed a spot check
    remainders: set[tuple[int, int]] = field(default_factory=set)  # of the padded ones among them, by dimension
    attempts: Counter[str] = field(default_factory=Counter)  # by claim: the batches that have come while it is unproved


class Merger:
    """Merges, pads and splits one session's calls, as far as that has been proved safe.

    Several threads may use a merger at once. No thread waits for another's proof, as its timeout would run meanwhile.
    """

    def __init__(self, layout: Layout, max_batch: int, on_cpu: bool) -> None:
        self.forms = Forms(layout)
        self.verdict = Verdict()
        self._layout = layout
        self.max_batch = max_batch
        self._on_cpu = on_cpu
        self._proved: dict[tuple[str, ...], _Proved] = {}
        self._batches = 0  # how many have run merged
        self._unfit: set[Sizes] = set()  # buckets that the model refuses, as when they pass its longest input

    @property
    def refusal(self) -> str | None:
        """Why calls now run singly, or None while they may merge."""
        return self.verdict.refuted.get(MERGING)

    # Preparing

    def merge(
        self, names: Sequence[str], feeds: list[Feed], empty: Empty, forms: Sequence[Form | None] = ()
    ) -> Batch | None:
        """Merges calls into memory from `empty`, or gives None if each call should run just as it was given."""
        if self.refusal is not None:
            return None
        forms = forms or [self.forms.of(names, feed) for feed in feeds]
        sizes = [form.sizes for form in forms if form]
        if len(sizes) < len(feeds) or len({form.key.kind for form in forms if form}) > 1:
            return None
        if len(feeds) == 1 and sizes[0][ROWS] > self.max_batch:
            return Batch(names, feeds[0], sizes, sizes[0])  # `run` splits it
        totals = self._totals(names, sizes)
        return None if [totals] == sizes else self._merged(names, feeds, sizes, totals, empty)

    def adopt(self, names: Sequence[str], feed: Feed, merged: Merged) -> Batch | None:
        """Accepts a batch that a caller has merged, or gives None if this session would not merge it in that way."""
        form, layout = self.forms.of(names, feed), self._layout
        if form is None or merged.axes != layout.axes_of(merged.names):
            return None
        if not layout.can_pad(names) and len({size[1:] for size in merged.sizes}) > 1:
            return None
        return Batch(names, feed, merged.sizes, form.sizes) if form.sizes == self._totals(names, merged.sizes) else None

    def buckets_up_to(self, names: Sequence[str], feed: Feed) -> Iterator[Feed]:
        """For a warm-up: a feed for each bucket up to the length of this `feed`, made from its first row."""
        form = None if self._on_cpu else self.forms.of(names, feed)
        if form is None:
            return
        rows = {row_bucket(count, self.max_batch) for count in range(1, self.max_batch + 1)}
        lengths = [{size} for size in self._totals(names, [form.sizes])[1:]]
        if len(lengths) == 1 and self._may_pad(names):  # several padded dimensions would have too many combinations
            lengths[0].update(length_bucket(length) for length in range(2, form.sizes[1]))
        for totals in extremes_first(product(rows, *lengths), math.prod):
            size = (1, *map(min, form.sizes[1:], totals[1:]))
            yield merge(self._layout, self._calls(feed, [size]), [size], totals, np.empty)

    def _totals(self, names: Sequence[str], sizes: Sequence[Sizes]) -> Sizes:
        """The sizes at which these calls run as one: a bucket on a device, unless the model has refused it."""
        totals = self._layout.totals(sizes, may_pad=not self._on_cpu and self._may_pad(names))
        return totals_of(sizes) if totals in self._unfit else totals

    def _merged(
        self, names: Sequence[str], feeds: list[Feed], sizes: Sequence[Sizes], totals: Sizes, empty: Empty = np.empty
    ) -> Batch:
        return Batch(names, merge(self._layout, feeds, sizes, totals, empty), sizes, totals)

    def _may_pad(self, names: Sequence[str]) -> bool:
        return self._layout.can_pad(names) and self._known(names).padding_claim not in self.verdict.refuted

    def _known(self, names: Sequence[str]) -> _Proved:
        key = tuple(names)
        return self._proved.get(key) or self._proved.setdefault(key, _Proved(f"padding for {list(names)}"))

    # Running

    def run(self, batch: Batch, run_model: RunModel) -> Merged | list[Outputs]:
        """Runs a batch in the fastest way that is proved safe. The outputs are still merged, or else listed by call."""
        known = self._known(batch.names)
        if self.refusal is not None:
            return self._each_alone(batch, run_model)
        columns = known.columns or self._prove_rows(known, batch, run_model)
        if columns is None:
            return self._each_alone(batch, run_model)
        if len(batch.sizes) == 1 and batch.totals[ROWS] > self.max_batch:
            return [self._in_parts(batch, columns, run_model)]
        padding = _length(batch.totals) / min(map(_length, set(batch.sizes))) - 1  # of the shortest call
        if padding and not self._is_padding_proved(known, columns, batch, run_model):
            return self._each_length_apart(batch, run_model)
        kind = len(batch.sizes) > 1, padding > 0  # whether the batch is merged, and whether it is padded
        is_first = kind not in known.checked
        # If the first padded batch goes wrong, padding is to blame. If a later one does, merging may be too.
        claim = known.padding_claim if padding and is_first else MERGING
        try:
            merged = self._run_merged(columns, batch, run_model)
            self._batches += 1
            # A little padding can hide in rounding what a lot would show, and some faults show only on some data.
            for place in self._to_check(known, batch, is_first or padding > 2 * known.padding):
                self._spot_check(known, columns, batch, merged, place, run_model)
                known.padding = max(padding, known.padding)
            known.checked.add(kind)
        except Refuted as reason:
            self._refute(claim, str(reason))
            return self.run(batch, run_model)
        except Exception as error:
            if not is_first or broke_device(error) or is_out_of_memory(error):
                raise  # the batch is then halved
            alone = self._each_alone(batch, run_model)  # which raises if the fault is a call's
            self._refute(claim, f"calls that ran alone failed as a batch: {error}")
            return alone
        used = {MERGING, known.padding_claim} if padding else {MERGING}
        if not used <= self.verdict.used:
            self.verdict.used |= used
            context.report(self.verdict)
        return merged

    def _in_parts(self, call: Batch, columns: Columns, run_model: RunModel) -> Outputs:
        """Splits a call that has more rows than `max_batch`, and joins its outputs again."""
        (rows, *lengths), most = call.totals, self.max_batch
        parts: list[Outputs] = []
        for start in range(0, rows, most):
            size = (min(most, rows - start), *lengths)
            feed = call.feed | {name: call.feed[name][start : start + most] for name in self._layout.inputs}
            totals = self._totals(call.names, [size])
            if totals != size:
                feed = merge(self._layout, [feed], [size], totals, np.empty)
            # The last row counts as a call of its own, so that a spot check has one to run alone.
            sizes = [(count, *lengths) for count in (size[ROWS] - 1, 1) if count]
            parts += by_call(self.run(Batch(call.names, feed, sizes, totals), run_model))
            if self.refusal is not None:  # rows that mix cannot be split either
                return run_model(call.names, call.feed)
        pieces = zip(*parts, strict=True)
        return [np.concatenate(arrays, axes.index(ROWS)) for arrays, axes in zip(pieces, columns.axes, strict=True)]

    def _run_merged(self, columns: Columns, batch: Batch, run_model: RunModel) -> Merged:
        """Runs a batch as one. If it was rounded up to a bucket and fails, it runs again at its exact sizes."""
        try:
            outputs = run_model(batch.names, batch.feed)
        except Exception as error:
            if batch.totals == totals_of(batch.sizes) or broke_device(error):
                raise
            calls = self._calls(batch.feed, batch.sizes)
            exact = self._merged(batch.names, calls, batch.sizes, totals_of(batch.sizes))
            merged = self._run_merged(columns, exact, run_model)
            if is_out_of_memory(error):
                context.warn(
                    "a session had no memory for a rounded-up batch, and ran it again as it was. Lower max_batch."
                )
            else:
                self._unfit.add(batch.totals)  # the exact batch has run, so the bucket was at fault, and no call
            return merged
        if problem := misfit(batch.names, outputs, columns.axes, batch.totals):
            raise Refuted(problem)
        return Merged(outputs, columns.axes, list(batch.sizes))

    def _each_alone(self, batch: Batch, run_model: RunModel) -> list[Outputs]:
        return [run_model(batch.names, feed) for feed in self._calls(batch.feed, batch.sizes)]

    def _each_length_apart(self, batch: Batch, run_model: RunModel) -> list[Outputs]:
        """Runs a padded batch without its padding. Calls of equal lengths still merge."""
        groups: dict[Sizes, list[int]] = {}
        for place, size in enumerate(batch.sizes):
            groups.setdefault(size[1:], []).append(place)
        outputs: dict[int, Outputs] = {}
        for places in groups.values():
            feeds, sizes = self._calls(batch.feed, batch.sizes, places), [batch.sizes[place] for place in places]
            totals = self._layout.totals(sizes, may_pad=False)
            if [totals] == sizes:
                outputs[places[0]] = run_model(batch.names, feeds[0])
            else:
                ran = self.run(self._merged(batch.names, feeds, sizes, totals), run_model)
                outputs.update(zip(places, by_call(ran, cut_copies), strict=True))
        return [outputs[place] for place in range(len(batch.sizes))]

    def _calls(self, feed: Feed, sizes: Sequence[Sizes], places: Sequence[int] | None = None) -> list[Feed]:
        """The feeds that a merged one was made of."""
        merged = Merged(list(feed.values()), self._layout.axes_of(feed), list(sizes))
        return [dict(zip(feed, arrays, strict=True)) for arrays in cut(merged, places)]

    # Checking

    def _prove_rows(self, known: _Proved, batch: Batch, run_model: RunModel) -> Columns | None:
        prover = Prover(self._layout, batch.names, run_model, self._on_cpu)

        def prove() -> Columns:
            try:
                return prover.prove_rows(batch.feed)  # at the bucket's lengths, which the device will see again
            except Undecided:
                if all(size[1:] == batch.totals[1:] for size in batch.sizes):
                    raise
                # The model may have rejected the padding, so the first call is tried without it.
                return prover.prove_rows(self._calls(batch.feed, batch.sizes, [0])[0])

        known.columns = self._try_proof(known, MERGING, prove) or known.columns
        return known.columns

    def _is_padding_proved(self, known: _Proved, columns: Columns, batch: Batch, run_model: RunModel) -> bool:
        """Whether padding is proved safe. If that is still open, the proof is tried on the batch's shortest call."""
        if known.padding_claim in self.verdict.refuted:
            return False
        if known.padding:
            return True
        prover, shortest = Prover(self._layout, batch.names, run_model, self._on_cpu), min(batch.sizes, key=_length)

        def prove() -> Sizes:
            (call,) = self._calls(batch.feed, batch.sizes, [batch.sizes.index(shortest)])
            return prover.prove_padding(call, shortest, batch.totals, columns)

        if longer := self._try_proof(known, known.padding_claim, prove):
            known.padding = _length(longer) / _length(shortest) - 1
        return known.padding > 0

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

    def _to_check(self, known: _Proved, batch: Batch, is_needed: bool) -> Iterator[int]:
        """The places of the calls that get a spot check. With `is_needed`, the most padded call is among them."""
        sizes, turn = batch.sizes, self._batches // _SPOT_CHECK_EVERY - 1
        if is_needed:
            yield min(reversed(range(len(sizes))), key=lambda place: _length(sizes[place]))
        elif self._batches % _SPOT_CHECK_EVERY == 0:  # a new length if there is one, and otherwise each place in turn
            order = [(turn + step) % len(sizes) for step in range(len(sizes))]
            yield min(order, key=lambda place: (sizes[place][1:] in known.lengths, _length(sizes[place])))
        for size in dict.fromkeys(sizes):
            if size[1:] != batch.totals[1:] and not _remainders(size) <= known.remainders:
                yield sizes.index(size)

    def _spot_check(
        self, known: _Proved, columns: Columns, batch: Batch, merged: Merged, place: int, run_model: RunModel
    ) -> None:
        """Runs one call of a batch alone, and raises `Refuted` if that gives other outputs."""
        size = batch.sizes[place]
        is_padded = size[1:] != batch.totals[1:]
        (feed,) = self._calls(batch.feed, batch.sizes, [place])
        alone = run_model(batch.names, feed, RunOptions())  # a run with options is never captured as a graph
        for outputs in cut(merged, range(min(len(batch.sizes), _CALLS_NOTED))):
            columns.note(outputs)
        if problem := difference(cut(merged, [place])[0], alone, self._on_cpu, columns):
            raise Refuted(f"a {'padded' if is_padded else 'merged'} batch did not match its calls run alone: {problem}")
        if len(known.lengths) >= _MOST_LENGTHS:
            known.lengths.clear()
        known.lengths.add(size[1:])
        if is_padded:
            known.remainders |= _remainders(size)

    def _refute(self, claim: str, reason: str) -> None:
        self.verdict.refuted = {claim: reason} | self.verdict.refuted
        context.report(self.verdict)
        fate = "run singly" if claim == MERGING else "merge only with calls of equal length"
        context.warn(f"calls to a session will {fate} from now on, as {reason}")


def _length(size: Sizes) -> int:
    return math.prod(size[1:])


def _remainders(size: Sizes) -> set[tuple[int, int]]:
    return {(dimension, length % _STRIDE) for dimension, length in enumerate(size[1:])}


def extremes_first(items: Iterable[T], size: Callable[[T], int]) -> list[T]:
    """The order for a warm-up: the largest, the smallest, and then the rest.

    An arena then grows only once. TensorRT builds an engine at each new minimum or maximum, and so builds only two.
    """
    ordered = sorted(items, key=size)
    return ordered[-1:] + ordered[:-1]


def by_call(outputs: Merged | list[Outputs], cut: Callable[[Merged], list[Outputs]] = cut) -> list[Outputs]:
    """The outputs of each call, from what `Merger.run` gave."""
    return cut(outputs) if isinstance(outputs, Merged) else outputs

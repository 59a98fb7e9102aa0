"""Runs the calls of a batch as one run, in one of a few shapes where the session is on a device.

No answer comes from a merged, padded or split run until `proofs.py` has shown that way to be safe for the outputs
that are asked for. Until then, and for good if a proof fails, a plainer way gives the answers. After that, a call
is also run alone now and then, or when its length is of a new kind. If it differs, calls run singly.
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
from gpupool.worker.onnx.proofs import Feed as Feed
from gpupool.worker.onnx.proofs import Outputs as Outputs
from gpupool.worker.onnx.proofs import Prover, Refuted, RunModel, Undecided, misfit

T = TypeVar("T")

_SPOT_CHECK_EVERY = 32
_STRIDE = 16  # a padded call is checked if it is the first whose length leaves its remainder of this
_MOST_LENGTHS = 4096  # that are remembered as checked
_ROWS_NOTED = 8  # of a checked batch, to show the usual size of each column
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
    padding: float = 0.0  # the most that has proved harmless, as a share of a call's own length
    checked: set[tuple[bool, bool]] = field(default_factory=set)  # the kinds of batch that have passed a spot check
    lengths: set[Sizes] = field(default_factory=set)  # of the calls that have passed one
    remainders: set[tuple[int, int]] = field(default_factory=set)  # of the padded ones among them, by dimension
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

    def merge(
        self, names: Sequence[str], feeds: list[Feed], empty: Empty, forms: Sequence[Form | None] = ()
    ) -> Batch | None:
        """Merges calls into memory from `empty`, or gives None if each should run just as it is."""
        if self.refusal is not None:
            return None
        forms = forms or [self.forms.of(names, feed) for feed in feeds]
        sizes = [form.sizes for form in forms if form]
        if len(sizes) < len(feeds) or len({form.key.kind for form in forms if form}) > 1:
            return None
        if len(feeds) == 1 and sizes[0][ROWS] > self._max_batch:
            return Batch(names, feeds[0], sizes, sizes[0])
        totals = self._totals(names, sizes)
        return None if [totals] == sizes else self._merged(names, feeds, sizes, totals, empty)

    def adopt(self, names: Sequence[str], feed: Feed, merged: Merged) -> Batch | None:
        """Takes on a batch that a caller has merged, or gives None if the session no longer merges in that way."""
        form, layout = self.forms.of(names, feed), self._layout
        if form is None or merged.axes != layout.axes_of(merged.names):
            return None
        if not layout.can_pad(names) and len({size[1:] for size in merged.sizes}) > 1:
            return None
        return Batch(names, feed, merged.sizes, form.sizes) if form.sizes == self._totals(names, merged.sizes) else None

    def buckets_up_to(self, names: Sequence[str], feed: Feed) -> Iterator[Feed]:
        """A feed for each bucket that calls no longer than this one can fall in, made from its first row."""
        form = None if self._on_cpu else self.forms.of(names, feed)
        if form is None:
            return
        rows = {row_bucket(count, self._max_batch) for count in range(1, self._max_batch + 1)}
        lengths = [{size} for size in self._totals(names, [form.sizes])[1:]]
        if len(lengths) == 1 and self._may_pad(names):  # with several, their combinations would be too many
            lengths[0].update(length_bucket(length) for length in range(2, form.sizes[1]))
        for totals in extremes_first(product(rows, *lengths), math.prod):
            size = (1, *map(min, form.sizes[1:], totals[1:]))
            yield merge(self._layout, self._calls(feed, [size]), [size], totals, np.empty)

    def _totals(self, names: Sequence[str], sizes: Sequence[Sizes]) -> Sizes:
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
        if self.refusal is not None or not (columns := known.columns or self._prove_rows(known, batch, run_model)):
            return self._each_alone(batch, run_model)
        if len(batch.sizes) == 1 and batch.totals[ROWS] > self._max_batch:
            return [self._in_parts(batch, columns, run_model)]
        padding = _length(batch.totals) / min(map(_length, set(batch.sizes))) - 1
        if padding and (
            known.padding_claim in self.verdict.refuted
            or not (known.padding or self._prove_padding(known, columns, batch, run_model))
        ):
            return self._each_length_apart(batch, run_model)
        kind = len(batch.sizes) > 1, padding > 0  # whether it is merged, and whether it is padded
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
        if (known.padding_claim if padding else MERGING) not in self.verdict.used:
            self.verdict.used |= {MERGING, known.padding_claim} if padding else {MERGING}
            context.report(self.verdict)
        return merged

    def _in_parts(self, call: Batch, columns: Columns, run_model: RunModel) -> Outputs:
        """Splits a call that has more rows than `max_batch`, and joins its outputs again."""
        (rows, *lengths), most = call.totals, self._max_batch
        parts: list[Outputs] = []
        for start in range(0, rows, most):
            size = (min(most, rows - start), *lengths)
            feed, totals = self._rows(call.feed, start, start + most), self._totals(call.names, [size])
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
                self._unfit.add(batch.totals)  # only now, as the fault might have been a call's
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

    def _rows(self, feed: Feed, start: int, stop: int) -> Feed:
        return {name: array[start:stop] if name in self._layout.inputs else array for name, array in feed.items()}

    # Checking

    def _prove_rows(self, known: _Proved, batch: Batch, run_model: RunModel) -> Columns | None:
        prover = Prover(self._layout, batch.names, run_model, self._on_cpu)

        def prove() -> Columns:
            try:
                return prover.prove_rows(batch.feed)  # at the bucket's lengths, which the device will see again
            except Undecided:
                if len({size[1:] for size in [batch.totals, *batch.sizes]}) == 1:
                    raise
                return prover.prove_rows(self._calls(batch.feed, batch.sizes, [0])[0])

        known.columns = self._try_proof(known, MERGING, prove) or known.columns
        return known.columns

    def _prove_padding(self, known: _Proved, columns: Columns, batch: Batch, run_model: RunModel) -> float:
        prover, shortest = Prover(self._layout, batch.names, run_model, self._on_cpu), min(batch.sizes, key=_length)

        def prove() -> Sizes:
            (call,) = self._calls(batch.feed, batch.sizes, [batch.sizes.index(shortest)])
            return prover.prove_padding(call, shortest, batch.totals, columns)

        if longer := self._try_proof(known, known.padding_claim, prove):
            known.padding = _length(longer) / _length(shortest) - 1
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

    def _to_check(self, known: _Proved, batch: Batch, is_needed: bool) -> Iterator[int]:
        """The places of the calls that are to run alone too. With `is_needed`, the most padded one is among them."""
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
        """Runs one call of a batch alone, and compares. With run options, its shape is not captured as a graph."""
        (feed,), size = self._calls(batch.feed, batch.sizes, [place]), batch.sizes[place]
        alone, is_padded = run_model(batch.names, feed, RunOptions()), size[1:] != batch.totals[1:]
        for outputs in cut(merged, range(min(len(batch.sizes), _ROWS_NOTED))):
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
    return cut(outputs) if isinstance(outputs, Merged) else outputs

"""Compares a folder's finished items with the input as it is now, and finds those that a shard has yet to do.

An item is known by its stamp, a digest of its contents. So a file's rows are found again after others were put
before them. Equal items have equal rows, so it does not matter which of them gets which. While its file is
untouched, an item's *origin* leads to the stamp that the folder has for it, and so it is not read again.

A finished item that has moved gets its new index, and one that was edited runs again. The run is refused if a finished
item is gone, if half of them have changed, or if any has changed in an input of Python objects.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from gpupool.digests import NO_STAMP, Stamps
from gpupool.errors import JobError
from gpupool.jobs.inputs import Dataset
from gpupool.jobs.items import Bundle, Indexes, PathRules, fetched, first_items
from gpupool.jobs.parts import DROPPED, INDEX, KEY_DIGEST, ORIGIN, STAMP, Ledger, Parts, without_doubles


class Resumption:
    """Says which of one shard's items are done. Call `settle` under a claim, before `done` and `remaining`."""

    def __init__(self, dataset: Dataset, parts: Parts, shard: int, shards: int) -> None:
        """Raises if the input has changed too much. No claim is taken yet, so a refused run stops no other."""
        self._dataset, self._parts, self._shard, self._shards = dataset, parts, shard, shards
        self._ledger = parts.ledger()  # all the folder's finished items
        self._is_done: NDArray[np.bool_] = np.zeros(0, bool)  # by index
        self._stamps: Stamps = np.array([NO_STAMP])  # of the input, by index. The last stands for all later ones.
        self._has_all_stamps = False
        self.replaced = 0  # items that were done, and have changed
        self._places(self._ledger)

    def settle(self) -> None:
        """Renumbers the finished items that have moved, and removes those that have changed."""
        self._ledger = self._parts.renumber(self._places, is_keyed_by_index=self._dataset.rules.key is None)
        if outdated := [stamp for footer in self._parts.footers().values() for stamp in footer.outdated]:
            self.replaced += int(np.isin(self._ledger[STAMP], outdated).sum())
            self._ledger = self._parts.renumber(
                lambda now: np.where(np.isin(now[STAMP], outdated), DROPPED, now[INDEX])
            )
        self._is_done = np.zeros(self._ledger[INDEX].max(initial=-1) + 2, bool)  # the last stands for all later ones
        self._is_done[self._ledger[INDEX]] = True

    @property
    def has_results(self) -> bool:
        return bool(self._ledger.shape[1])

    @property
    def key_digests(self) -> Stamps:
        """The key digests of the items that the folder held when this run began."""
        return self._ledger[KEY_DIGEST]  # type: ignore[no-any-return]

    def done(self, limit: int | None) -> int:
        """How many of the first `limit` items are this shard's, and are finished."""
        if limit is None or not self._dataset.can_repeat or not self.has_results:
            return int(self._is_done[:limit][self._shard :: self._shards].sum())
        bundles = first_items(self._dataset.bundles(lambda _: False), limit)
        return sum(int((self._is_mine(bundle) & self._has(bundle)).sum()) for bundle in bundles)

    def remaining(self, limit: int | None) -> Iterator[Bundle]:
        """Those of the first `limit` items that are this shard's, and are not finished."""

        def missing(bundle: Bundle) -> Indexes:
            return np.flatnonzero(self._is_mine(bundle) & ~self._has(bundle))

        dataset = self._dataset
        bundles = dataset.bundles(lambda bundle: len(missing(bundle)) > 0) if dataset.can_repeat else self._verified()
        for bundle in first_items(bundles, limit):
            if len(places := missing(bundle)):
                yield bundle.take(places)

    def _is_mine(self, bundle: Bundle) -> NDArray[np.bool_]:
        return bundle.indexes % self._shards == self._shard  # type: ignore[no-any-return]

    def _has(self, bundle: Bundle) -> NDArray[np.bool_]:
        return self._is_done.take(bundle.indexes, mode="clip")

    def _verified(self) -> Iterator[Bundle]:
        """The bundles of an input that can be read only once, such as a generator. It compares their stamps as it goes.

        No bundle is given out until all this shard's finished items have matched. To save memory, a bundle that waits
        keeps only the values of its unfinished items.
        """
        stamps = np.zeros(len(self._is_done), np.int64)
        stamps[self._ledger[INDEX]] = self._ledger[STAMP]
        mine = self._ledger[INDEX][self._ledger[INDEX] % self._shards == self._shard]
        last, reached = mine.max(initial=-1), -1
        waiting: list[Bundle] = []
        for bundle in self._dataset.bundles():
            is_done, reached = self._has(bundle), bundle.indexes[-1]
            changed = bundle.indexes[is_done & (stamps.take(bundle.indexes, mode="clip") != bundle.stamps)]
            if len(changed):
                raise _changed(f"item {changed[0]} is not what it was")
            is_needed = self._is_mine(bundle) & ~is_done
            values = [value if needed else None for value, needed in zip(bundle.data, is_needed, strict=True)]
            waiting.append(Bundle(bundle.indexes, values, bundle.size, stamps=bundle.stamps))
            if reached >= last:
                yield from waiting
                waiting.clear()
        if reached < last:
            raise _changed(f"they end before item {last}, which is done")

    def _current_stamps(self, ledger: Ledger) -> Stamps:
        """The input's stamps by index. Unfinished items are stamped only if a finished one has changed or moved."""
        for is_all in (False, True):
            if not self._has_all_stamps and (self._stamps.take(ledger[INDEX], mode="clip") != ledger[STAMP]).any():
                self._stamps, self._has_all_stamps = _find_stamps(self._dataset, ledger, is_all), is_all
        return self._stamps

    def _places(self, ledger: Ledger) -> Indexes:
        """Each finished item's index in today's input, or `DROPPED` if it has changed or is in the folder twice."""
        old, done, places = ledger[INDEX], ledger[STAMP], without_doubles(ledger)
        if not done.any() or not self._dataset.can_repeat:  # format 1 compares data files whole
            return places
        stamps = self._current_stamps(ledger)
        is_in_place = stamps.take(old, mode="clip") == done
        places[~is_in_place] = DROPPED
        lost = np.flatnonzero(places == DROPPED)
        if not len(lost):
            return places
        is_free = stamps != NO_STAMP  # by index, whether it holds an item that no finished one has matched
        is_free[places[places != DROPPED]] = False
        if self._dataset.may_be_edited:
            places[lost] = _pair(done[lost], stamps, np.flatnonzero(is_free))
            is_free[places[places != DROPPED]] = False
        # A finished item that is found nowhere was edited, if an unmatched item is in its place. If not, it is gone.
        is_orphan = (places == DROPPED) & ~is_in_place
        self.replaced = int(is_orphan.sum())
        if self.replaced:
            gone = old[is_orphan & ~is_free.take(_expected_places(old, places), mode="clip")]
            if len(gone):
                raise _changed(f"item {gone.min()}, which is done, is gone or cannot be read")
            if not self._dataset.may_be_edited:
                raise _changed(f"item {old[is_orphan].min()} is not what it was")
            if 2 * self.replaced >= len(old):
                raise _changed(f"{self.replaced:,} of the {len(old):,} finished items are not what they were")
        return places


def _find_stamps(dataset: Dataset, ledger: Ledger, is_all: bool) -> Stamps:
    """The stamps of all the input's items, or of those at the ledger's indexes. `NO_STAMP` follows the last."""
    rules, order, last = dataset.rules, np.argsort(ledger[ORIGIN]), ledger[INDEX].max()
    origins, known = ledger[ORIGIN, order], ledger[STAMP, order]
    is_wanted = np.full(last + 2, is_all)  # by index
    is_wanted[ledger[INDEX]] = True

    def recall(bundle: Bundle) -> tuple[Stamps, Indexes]:
        """The stamps that the ledger has, and the places of the items that must be read."""
        own = rules.origins(bundle)
        places = np.searchsorted(origins, own).clip(max=len(origins) - 1)
        stamps = np.where((origins[places] == own) & (own != NO_STAMP), known[places], NO_STAMP)
        return stamps, np.flatnonzero((stamps == NO_STAMP) & is_wanted.take(bundle.indexes, mode="clip"))

    def stamp(bundle: Bundle) -> tuple[Indexes, Stamps]:
        stamps, unknown = recall(bundle)
        if len(unknown):
            with fetched([bundle.take(unknown)]) as arrivals:
                (rest,) = next(arrivals)
                stamps[unknown] = rules.stamps(rest, rules.values(rest))
        return bundle.indexes, stamps

    def bundles() -> Iterator[Bundle]:
        for bundle in dataset.bundles(lambda bundle: len(recall(bundle)[1]) > 0):
            yield bundle
            if bundle.indexes[-1] >= last and not is_all:
                return

    # `threads.map` takes all the bundles at once, so it is used only for paths, whose bundles are small.
    with ThreadPoolExecutor(4) as threads:
        found = list((threads.map if isinstance(rules, PathRules) else map)(stamp, bundles()))
    stamps = np.full(found[-1][0][-1] + 2 if found else 1, NO_STAMP, np.int64)
    for indexes, some in found:
        stamps[indexes] = some
    return stamps


def _ranks(values: Stamps) -> Indexes:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks


def _pair(wanted: Stamps, stamps: Stamps, free: Indexes) -> Indexes:
    """For each wanted stamp, one of the `free` indexes that has that stamp, or `DROPPED`. No index is given twice."""
    free = np.append(free[np.argsort(stamps[free], kind="stable")], len(stamps) - 1)  # the last index matches nothing
    found = free.take(np.searchsorted(stamps[free[:-1]], wanted) + _ranks(wanted), mode="clip")
    return np.where(stamps[found] == wanted, found, DROPPED)


def _expected_places(old: Indexes, places: Indexes) -> Indexes:
    """The index at which to expect each finished item after an edit of the input.

    An insertion moves all later items alike, so an item moves as far as the last one before it that was found again.
    """
    found = np.flatnonzero(places != DROPPED)
    found = found[np.argsort(old[found])]
    shifts: Indexes = np.append(0, (places - old)[found])
    return old + shifts[np.searchsorted(old[found], old)]


def _changed(how: str) -> JobError:
    return JobError(f"the inputs have changed: {how}. Undo the change to resume, or choose another folder.")
